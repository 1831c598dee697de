"""Finding the request that makes Ollama go on with an answer, if one is provably right."""

import math

import msgspec
from msgspec import Raw

from corral_gateway.errors import CannotResume
from corral_gateway.wire import ollama
from corral_gateway.wire.body import NULL, Fields, decode_object, encode, get, get_object
from corral_gateway.wire.continuation.base import Ask, CutAnswer, read_reply, with_answer
from corral_gateway.wire.continuation.ollama_splice import OllamaSplice
from corral_gateway.wire.continuation.scanners import SpanningStops, ThinkingSplitter
from corral_gateway.wire.continuation.templates import (
    ModelFormat,
    Tags,
    continues,
    may_be_markup,
    opens_thinking,
    usual_tags,
)
from corral_gateway.wire.dialect import Outbound, Reply, max_output
from corral_gateway.wire.ollama import Line, OllamaReply
from corral_gateway.wire.slices import encode_pieces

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
    awaits_tag: bool = False  # it passes a new thinking parser


class OllamaAnswer(CutAnswer):
    """It goes on from its raw prompt, which skips Ollama's parsers, or as a last assistant message."""

    def __init__(self, original: Outbound, reply: Reply, model: ModelFormat) -> None:
        self._path, self._reply, self._model = original.path, reply, model
        self._fields: Fields = decode_object(original.body)
        self._size = sum(map(len, original.pieces))
        self._options = get_object(self._fields, "options")
        self._thinking, self._text = reply.transcript.read()
        self._is_chat = original.path == ollama.CHAT.path
        self._is_raw = self._has("raw") and not self._is_chat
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
        splice = OllamaSplice(
            self._reply,
            self._is_chat,
            start,
            stops,
            request.splitter,
            must_close=not self._is_parsed_by_template,
            awaits_tag=request.awaits_tag,
        )
        options = self._options
        if (limit := self._token_limit()) < math.inf or stops.may_match:
            left = limit - splice.count_sent(*await self._first_token(ask, request))
            if left < 1:
                return splice.end_here("length")
            options = options | {"num_predict": int(left)} if left < math.inf else options
        return Outbound(
            request.path, encode_pieces(request.fields | {"options": options}, self._size), splice
        )

    async def _request(self, ask: Ask, rendering: _Rendering, start: Line) -> _Request:
        prompt, may_be_raw = rendering.rendered_template, not (self._has("tools") or rendering.image_count)
        if (self._has_parser or not may_be_raw) and (request := await self._as_last_message(ask, prompt)):
            return request
        if may_be_raw:
            return await self._from_prompt(ask, prompt, start)
        if not rendering.image_count and (request := await self._with_markup(ask, prompt, start)):
            return request
        raise CannotResume("template", "the model's template does not continue a last assistant message")

    async def _as_last_message(self, ask: Ask, prompt: str) -> _Request | None:
        if not (self._is_chat and self._text) or self._model.is_jinja:
            return None
        # With `think` off no parser can take text for thinking, but a template may then render otherwise.
        changes: list[Fields] = [{"think": False}, {}] if self._thinks else [{}]
        if self._has_parser and self._model.thinks and not self._thinks:
            changes.append({"think": True})  # qwen3.5 repeats its empty thinking only then
        for change in changes:
            longer, request = await self._chat(ask, self._thinking, self._text, change)
            if continues(prompt, longer, self._thinking, self._text):
                return request
        return None

    async def _with_markup(self, ask: Ask, prompt: str, start: Line) -> _Request | None:
        """A last message whose content also has what the template leaves out, as Qwen3's empty thinking."""
        if not self._is_parsed_by_template:
            return None
        longer, _ = await self._chat(ask, "", self._text, {})
        if not longer.endswith(self._text):
            return None
        head, wanted = longer.removesuffix(self._text), (await self._from_prompt(ask, prompt, start)).fields
        longer, request = await self._chat(ask, "", wanted["prompt"].removeprefix(head), {})
        return request if longer == wanted["prompt"] else None

    async def _chat(self, ask: Ask, thinking: str, text: str, change: Fields) -> tuple[str, _Request | None]:
        """The chat with this as its last message, and the prompt that it renders as."""
        if not (messages := with_answer(self._fields, text, {"thinking": thinking} if thinking else {})):
            return "", None
        fields = self._fields | change | {"messages": messages, "truncate": False}
        awaits_tag = self._is_parsed_by_template and change.get("think", self._thinks)
        longer = (await self._render(ask, fields)).rendered_template
        return longer, _Request(self._path, fields, awaits_tag=awaits_tag)

    async def _from_prompt(self, ask: Ask, prompt: str, start: Line) -> _Request:
        first = (await self._first_token(ask, self._raw(prompt)))[0]
        if first.prompt_eval_count != start.prompt_eval_count:  # as when its first token is added once more
            raise CannotResume("template", "the server reads the rendered prompt otherwise than the request")
        tags = self._tags(prompt, first.response)
        is_open = tags is not None and opens_thinking(prompt, tags)
        if not (self._thinking or is_open or self._began_with_markup(first.response, tags)):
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

    def _began_with_markup(self, first_token: str, tags: Tags | None) -> bool:
        """Whether a parser has dropped the answer's start, such as the tags of an empty thinking."""
        token = first_token.strip()
        if token and self._text.lstrip().startswith(token):
            return False
        if self._is_parsed_by_template:
            return bool(tags and token and tags.opening.startswith(token))
        return (self._has_parser or self._model.thinks) and may_be_markup(first_token)

    def _tags(self, prompt: str, first_token: str) -> Tags | None:
        if not self._thinks:
            return None
        if self._is_parsed_by_template:
            return self._model.template_tags
        return usual_tags(prompt) or usual_tags(first_token)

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
        rendering = read_reply(body, _Rendered).rendering
        if not rendering.rendered_template:
            raise CannotResume("unsupported", "its server does not render prompts")
        return rendering

    async def _first_token(self, ask: Ask, request: _Request) -> tuple[Line, bytes]:
        """The server's likeliest next token, with its count of the prompt: parsed, and as it came."""
        body = await ask(request.path, self._for_one_token(request.fields))
        line = read_reply(body, Line)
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
