"""What /api/chat and /api/generate do for a `Writer`: render the prompt, run the model, parse its text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tests.lab.fake_ollama import prompts
from tests.lab.fake_ollama.context import Context
from tests.lab.fake_ollama.parsers import ThinkingParser, ToolParser
from tests.lab.fake_ollama.prompts import Body
from tests.lab.fake_ollama.replies import OllamaWire, Refusal, Usage
from tests.lab.fake_ollama.writer import Writer, generate, text_of, token_ids, tokenize


@dataclass
class Part:
    """What one line of a reply carries."""

    content: str = ""
    thinking: str = ""
    calls: Sequence[Body] = ()


class Generation:
    def __init__(self, writer: Writer, wire: OllamaWire, context: Context) -> None:
        self._writer, self._wire, self._context, self._body = writer, wire, context, wire.body
        body, can_think = wire.body, bool(writer.template.opens_thinking)
        if body.get("think") and not can_think:
            raise Refusal(400, f'"{body["model"]}" does not support thinking')
        if body.get("raw") and any(map(body.get, ("template", "system", "context"))):
            raise Refusal(400, "raw mode does not support template, system, or context")
        self._thinks = can_think and body.get("think") is not False
        self._tools = (body.get("tools") or ()) if wire.chat else ()
        messages = prompts.messages_of(body)
        self._images = [image for message in messages for image in message.get("images") or ()]
        self.prompt, self._written = self._render(messages), ""

    def rendering(self) -> Body:
        """The reply to `_debug_render_only`."""
        count = {"image_count": len(self._images)} if self._images else {}
        return self._wire.line("") | {"_debug_info": {"rendered_template": self.prompt, **count}}

    def run(self) -> tuple[list[Part], Usage]:
        """The last part is that of the line which ends the reply."""
        context, whole = self._context, self._count(self.prompt)
        read = context.fit(whole, bool(self._images))
        prompt = self.prompt if read == whole else self.prompt[whole - read :]
        stops = context.controls.options.get("stop") or ()
        chunks, count, reason = generate(self._writer.rest(prompt, self._images), context.limit(read), stops)
        self._written = "".join(chunks)
        return [*self._parse(chunks)], Usage(read, count, reason)

    def lines(self, parts: list[Part], usage: Usage) -> list[Body]:
        *first, last = parts
        ending = self._with(self._wire.plain(last.content, usage), last)
        if not (self._wire.chat or self._body.get("raw")):
            ending["context"] = token_ids(self.prompt + self._written)
        return [*(self._with(self._wire.line(part.content), part) for part in first), ending]

    def plain(self, parts: list[Part], usage: Usage) -> Body:
        content, thinking = "".join(p.content for p in parts), "".join(p.thinking for p in parts)
        return self.lines([Part(content, thinking, [call for p in parts for call in p.calls])], usage)[0]

    def _with(self, line: Body, part: Part) -> Body:
        fields = {"thinking": part.thinking, "tool_calls": part.calls}
        line.get("message", line).update((name, value) for name, value in fields.items() if value)
        return line

    def _count(self, prompt: str) -> int:
        return len(tokenize(prompt)) + prompts.IMAGE_TOKENS * len(self._images)

    def _render(self, messages: list[Body]) -> str:
        body = self._body
        if body.get("raw"):
            return body["prompt"]
        before = text_of(body.get("context") or ())
        if body.get("template"):
            return before + body["template"].replace("{{ .Prompt }}", body["prompt"])
        for first in range(len(messages)):
            kept = [m for at, m in enumerate(messages) if at >= first or m["role"] == "system"]
            prompt = self._writer.template.render(kept, self._tools, self._thinks)
            if not self._context.controls.truncate or self._count(prompt) <= self._context.size:
                break
        return before + prompt

    def _parse(self, chunks: list[str]) -> Iterator[Part]:
        thinking = ThinkingParser(self.prompt) if self._thinks else None
        tools = ToolParser(self._writer.template.tool_tag, self._tools) if self._tools else None
        for chunk in chunks:
            part = Part(chunk)
            if thinking:
                part.thinking, part.content = thinking.add(chunk)
            if tools:
                part.content, part.calls = tools.add(part.content)
            # Only /api/generate sends a line for a chunk that a parser has kept.
            if part.content or part.thinking or part.calls or not self._wire.chat:
                yield part
        yield Part(tools.rest() if tools else "")
