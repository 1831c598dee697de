"""Finding the request that makes Ollama go on with an answer, if one is provably right."""

import math

import msgspec
from msgspec import Raw

from corral_gateway.errors import CannotResume, UpstreamError
from corral_gateway.wire import ollama
from corral_gateway.wire.body import NULL, Fields, decode_object, encode, get, get_object
from corral_gateway.wire.continuation.base import Ask, CutAnswer
from corral_gateway.wire.continuation.ollama_splice import OllamaSplice
from corral_gateway.wire.continuation.scanners import SpanningStops, ThinkingSplitter
from corral_gateway.wire.continuation.templates import (
    ModelFormat,
    Tags,
    continues,
    opens_thinking,
    usual_tags,
)
from corral_gateway.wire.dialect import Outbound, Reply, max_output
from corral_gateway.wire.ollama import Line, OllamaReply

_UNSET = (NULL, Raw(b'""'), Raw(b"[]"), Raw(b"false"))
_KEPT_IN_RAW = ("model", "options", "keep_alive", "shift", "logprobs", "top_logprobs")
# As raw, but the last line has its `context`. With any `context`, Ollama leaves out the model's own messages.
_VERBATIM = {"template": "{{ .Prompt }}", "context": []}
_MOST_SPACE_TOKENS = 4


class _Rendering(msgspec.Struct):
    rendered_template: str = ""
    image_count: int = 0


class _Rendered(msgspec.Struct):
    rendering: _Rendering = msgspec.field(default_factory=_Rendering, name="_debug_info")


class _Request(msgspec.Struct):
    """A request for the rest of the answer."""

    path: str
    fields: Fields
    splitter: ThinkingSplitter | None = None


class OllamaAnswer(CutAnswer):
    """It goes on from its raw prompt, which skips Ollama's parsers, or as a last assistant message."""

    def __init__(self, original: Outbound, reply: Reply, model: ModelFormat) -> None:
        self._path, self._reply, self._model = original.path, reply, model
        self._fields: Fields = decode_object(original.body)
        self._options = get_object(self._fields, "options")
        self._thinking, self._text = reply.transcript.read()
        self._is_chat, self._is_raw = original.path == ollama.CHAT.path, self._has("raw")
        self._thinks = model.thinks and self._fields.get("think") != Raw(b"false")
        self._has_parser = model.has_parser and not self._is_raw
        self._is_parsed_by_template = not (self._has_parser or (model.is_jinja and self._is_chat))
        # Only a client of /api/generate itself gets a `context`.
        self._returns_context = not (self._is_chat or self._is_raw) and type(reply) is OllamaReply
        self._check()

    def _check(self) -> None:
        has_tools = self._has("tools")
        if self._has("logprobs") and (has_tools or self._thinks or not self._is_parsed_by_template):
            raise CannotResume("unsupported", "its logprobs can run ahead of its text")
        if not (self._thinking or self._text):
            return
        if self._has("format"):
            raise CannotResume("format", "its format's grammar would start anew")
        if self._returns_context and self._has_parser:
            raise CannotResume("template", "this model's raw answer would lack its `context`")
        if has_tools and not self._text:
            raise CannotResume("template", "it had tools, and was still thinking")
        if has_tools and not self._model.has_tool_tag:
            raise CannotResume("template", "the model's template has no tag that tells a tool call from text")

    async def continuation(self, ask: Ask) -> Outbound | bytes:
        original = _Request(self._path, self._fields)
        rendering = await self._render(ask, self._fields) if self._thinking or self._text else None
        # No cut stream has told the prompt's size. The server keeps what it reads here for the rest.
        start = (await self._first_token(ask, original))[0]
        request = await self._request(ask, rendering, start) if rendering else original
        stops = SpanningStops(get(self._options, "stop", list[str]) or (), self._text or self._thinking)
        splice = OllamaSplice(self._reply, self._is_chat, start, stops, request.splitter)
        splice.must_close = not self._is_parsed_by_template
        options = self._options
        if (limit := self._token_limit()) < math.inf or stops.may_match:
            left = limit - splice.count_sent(*await self._first_token(ask, request))
            if left < 1:
                return splice.end_here("length")
            options = options | {"num_predict": int(left)} if left < math.inf else options
        return Outbound(request.path, encode(request.fields | {"options": options}), splice)

    async def _request(self, ask: Ask, rendering: _Rendering, start: Line) -> _Request:
        prompt, may_be_raw = rendering.rendered_template, not (self._has("tools") or rendering.image_count)
        if (self._has_parser or not may_be_raw) and (request := await self._as_last_message(ask, prompt)):
            return request
        if not may_be_raw:
            raise CannotResume("template", "the model's template does not continue a last assistant message")
        return await self._from_prompt(ask, prompt, start)

    async def _as_last_message(self, ask: Ask, prompt: str) -> _Request | None:
        if not (self._is_chat and self._text) or self._model.is_jinja:
            return None
        fields = self._fields | {"messages": self._messages(), "truncate": False}
        # With `think` off no parser can take text for thinking, but a template may then render otherwise.
        candidates = [fields | {"think": False}, fields] if self._thinks else [fields]
        if self._has_parser and self._model.thinks and not self._thinks:
            candidates.append(fields | {"think": True})  # qwen3.5 repeats its empty thinking only then
        for candidate in candidates:
            longer = (await self._render(ask, candidate)).rendered_template
            if continues(prompt, longer, self._thinking, self._text):
                return _Request(self._path, candidate)
        return None

    def _messages(self) -> list[Raw | Fields]:
        *earlier, last = get(self._fields, "messages", list[Raw]) or [NULL]
        fields, answer = (
            get_object({"message": last}, "message"),
            {"role": "assistant", "content": self._text},
        )
        if get(fields, "role", str) == "assistant" and not self._thinking:  # the client wrote its start
            return [*earlier, fields | {"content": (get(fields, "content", str) or "") + self._text}]
        return [*earlier, last, answer | {"thinking": self._thinking} if self._thinking else answer]

    async def _from_prompt(self, ask: Ask, prompt: str, start: Line) -> _Request:
        first = (await self._first_token(ask, self._raw(prompt)))[0]
        if first.prompt_eval_count != start.prompt_eval_count:  # as when its first token is added once more
            raise CannotResume("template", "the server reads the rendered prompt otherwise than the request")
        tags = self._tags(prompt)
        is_open = tags is not None and opens_thinking(prompt, tags)
        if not (self._thinking or is_open):
            return self._raw(prompt + self._text)
        if tags is None:
            raise CannotResume("template", "the model's thinking tags are not known")
        # Ollama drops the space after each tag, so the model is asked what it puts there.
        prompt = await self._spaced(ask, prompt if is_open else prompt + tags.opening)
        prompt += self._thinking
        if not self._text:
            return self._raw(prompt, ThinkingSplitter(tags.closing, trims=self._has_parser))
        if self._has_parser:  # which drops the space before the closing tag too
            prompt = await self._spaced(ask, prompt)
        return self._raw(await self._spaced(ask, prompt + tags.closing) + self._text)

    def _tags(self, prompt: str) -> Tags | None:
        if not self._thinks:
            return None
        return self._model.template_tags if self._is_parsed_by_template else usual_tags(prompt)

    def _raw(self, prompt: str, splitter: ThinkingSplitter | None = None) -> _Request:
        fields = {name: self._fields[name] for name in _KEPT_IN_RAW if name in self._fields}
        fields |= {"prompt": prompt, "think": False, "truncate": False}
        fields |= _VERBATIM if self._returns_context else {"raw": True}
        return _Request(ollama.GENERATE.path, fields, splitter)

    async def _spaced(self, ask: Ask, prompt: str) -> str:
        """The prompt with the white space that the model writes next, which may be several tokens."""
        for _ in range(_MOST_SPACE_TOKENS):
            token = (await self._first_token(ask, self._raw(prompt)))[0].response
            prompt += token.removesuffix(token.lstrip())
            if not token.isspace():
                break
        return prompt

    async def _render(self, ask: Ask, fields: Fields) -> _Rendering:
        body = await ask(self._path, self._for_one_token(fields) | {"_debug_render_only": True})
        try:
            rendering = msgspec.json.decode(body, type=_Rendered).rendering
        except ValueError:
            rendering = _Rendering()
        if not rendering.rendered_template:
            raise CannotResume("unsupported", "its server does not render prompts")
        return rendering

    async def _first_token(self, ask: Ask, request: _Request) -> tuple[Line, bytes]:
        """The server's likeliest next token, with its count of the prompt: parsed, and as it came."""
        body = await ask(request.path, self._for_one_token(request.fields))
        try:
            line = msgspec.json.decode(body, type=Line)
        except ValueError:
            raise UpstreamError(502, "it sent a malformed reply") from None
        if not line.prompt_eval_count:
            raise CannotResume("unsupported", "its server does not count prompts")
        return line, body

    def _for_one_token(self, fields: Fields) -> Fields:
        # Without `keep_alive`, which if 0 would unload the model between these calls.
        options = self._options | {"num_predict": 1, "temperature": 0}
        return fields | {"stream": False, "keep_alive": None, "options": options}

    def _token_limit(self) -> float:
        asked = self._options.get("num_predict", NULL)
        return max_output(Raw(encode(self._model.num_predict)) if asked == NULL else asked)

    def _has(self, name: str) -> bool:
        return self._fields.get(name, NULL) not in _UNSET
