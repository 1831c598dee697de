"""Finding the request that makes llama.cpp or vLLM go on with an answer, if one is provably right."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from corral_gateway.errors import CannotResume, UpstreamError
from corral_gateway.wire import openai
from corral_gateway.wire.body import Fields, decode_object
from corral_gateway.wire.continuation.base import Ask, CutAnswer, read_reply, with_answer
from corral_gateway.wire.continuation.openai_splice import OpenAISplice
from corral_gateway.wire.continuation.scanners import SpanningStops
from corral_gateway.wire.continuation.templates import continues, continues_thinking
from corral_gateway.wire.dialect import Outbound
from corral_gateway.wire.frames import FrameSplitter, event_data
from corral_gateway.wire.openai_chunks import Chunk, ChunkReader
from corral_gateway.wire.slices import encode_pieces
from corral_pool.probe import EngineName

# With any of these, the stream is not the one text that the model wrote, or the server counts from its start.
_UNSUPPORTED = (
    "echo",
    "suffix",
    "logprobs",
    "n_probs",
    "prompt_logprobs",
    "return_token_ids",
    "min_tokens",
    "thinking_budget_tokens",
    "thinking_token_budget",
    "truncate_prompt_tokens",
    "use_beam_search",
)
_CHOICE_COUNTS = ("n", "n_cmpl", "best_of")
_GRAMMARS = (
    "grammar",
    "json_schema",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
)
# The first of these that a request has is the one that its server obeys.
_LIMITS: dict[EngineName, tuple[str, ...]] = {
    "llamacpp": ("n_predict", "max_completion_tokens", "max_tokens"),
    "vllm": ("max_completion_tokens", "max_tokens"),
}
_VLLM_COMPLETION_TOKENS = 16  # its limit on /v1/completions, unless the request has `max_tokens`
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


class _Prompt(msgspec.Struct):
    prompt: str


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Rendering(NamedTuple):
    prompt: str
    tokens: int | None  # where other code rendered it than a chat's, so that the counts must be compared


class _Sample(NamedTuple):
    """A server's plain reply of one token."""

    body: bytes
    prompt_tokens: int
    thinking: str
    text: str


class OpenAIAnswer(CutAnswer):
    """A completion goes on from a longer prompt, and a chat as a last assistant message."""

    def __init__(self, original: Outbound, reply: ChunkReader, engine: EngineName) -> None:
        self._path, self._reply, self._engine = original.path, reply, engine
        self._is_chat = original.path == openai.CHAT.path
        self._fields: Fields = decode_object(original.body)
        self._size = sum(map(len, original.pieces))
        self._thinking, self._text = reply.transcript.read()
        self._check()

    def _check(self) -> None:
        get = self._get
        for name in _UNSUPPORTED:
            # On /v1/completions, `logprobs: 0` still asks for those of the chosen tokens.
            if get(name) or (name == "logprobs" and type(get(name)) is int):
                raise CannotResume("unsupported", f"its request had `{name}`")
        if any(get(name) not in (None, 1) for name in _CHOICE_COUNTS):
            raise CannotResume("unsupported", "its request was for several choices")
        if get("include_reasoning") is False:
            raise CannotResume("unsupported", "its thinking was left out of the stream")
        if not (self._is_chat or isinstance(get("prompt"), str)):
            raise CannotResume("unsupported", "its prompt was not one text")
        if not (self._thinking or self._text):
            return
        is_free_text = get("response_format") in (None, {"type": "text"})
        is_forced = get("tools") and get("tool_choice") not in (None, "auto", "none")
        if is_forced or not is_free_text or any(get(name) is not None for name in _GRAMMARS):
            raise CannotResume("format", "its format's grammar would start anew")
        # vLLM's parsers do not read the start of an answer, except to see whether its thinking has ended.
        if self._engine == "vllm" and get("tools") and get("tool_choice") != "none":
            raise CannotResume("template", "it had tools, and the server's parser would start anew")
        if self._engine == "vllm" and not self._text:
            raise CannotResume("template", "it was still thinking, and the server's parser would start anew")

    async def continuation(self, ask: Ask) -> Outbound | bytes:
        # No cut stream has told the prompt's size. The server keeps what it reads here for the rest.
        start = await self._sample(ask, self._fields)
        if not (self._thinking or self._text):
            fields, sample = self._fields, start
        elif self._is_chat:
            fields, sample = await self._as_last_message(ask, start)
        else:
            fields = self._fields | {"prompt": self._get("prompt") + self._text}
            sample = await self._sample(ask, fields)
        sent = max(sample.prompt_tokens - start.prompt_tokens, 0)
        splice = OpenAISplice(self._reply, self._is_chat, start.body, sent, self._stops())
        left = self._token_limit() - sent
        if left < 1 or self._reply.has_choice_ended:
            return splice.end_here("length")
        return Outbound(self._path, encode_pieces(self._limited(fields, left), self._size), splice)

    async def _as_last_message(self, ask: Ask, start: _Sample) -> tuple[Fields, _Sample]:
        original = await self._render(ask, self._fields)
        for messages in self._conversations():
            fields = self._fields | _CONTINUE | {"messages": messages}
            longer = await self._render(ask, fields)
            if self._continues(original.prompt, longer.prompt):
                break
        else:
            raise CannotResume("template", "the model's template does not continue a last assistant message")
        sample = await self._sample(ask, fields)
        if (original.tokens, longer.tokens) not in (
            (None, None),
            (start.prompt_tokens, sample.prompt_tokens),
        ):
            raise CannotResume("template", "the server reads the rendered prompt otherwise than the request")
        await self._check_parser(ask, fields, sample)
        return fields, sample

    def _conversations(self) -> Iterator[list[Raw | Fields]]:
        """The messages with the answer so far, in each way that a template might render as it was written."""
        # A template may itself write the white space that came before the closing tag.
        for thinking in dict.fromkeys([self._thinking.rstrip(), self._thinking]):
            thoughts = {"reasoning_content": thinking, "reasoning": thinking} if thinking else {}
            if messages := with_answer(self._fields, self._text, thoughts):
                yield messages

    def _continues(self, prompt: str, longer: str) -> bool:
        if not self._text:
            return continues_thinking(prompt, longer, self._thinking)
        has_all_thinking = self._thinking in longer[len(prompt) :]
        return has_all_thinking and continues(prompt, longer, self._thinking, self._text)

    async def _check_parser(self, ask: Ask, fields: Fields, sample: _Sample) -> None:
        """Streams one token, to see that the server sends only what is new, and as the right kind."""
        thinking, text = _streamed(await ask(self._path, self._for_one_token(fields) | {"stream": True}))
        if thinking if self._text else text:
            raise CannotResume("template", "the server would mix up its thinking and its text")
        if self._engine != "llamacpp":
            return

        start: str = fields["messages"][-1]["content"]

        # A plain reply has all that llama.cpp's parser has read, so it shows that this read the start too.
        def agrees(plain: _Sample) -> bool:
            if self._text:
                return plain.text == start + text
            return plain.thinking == self._thinking + thinking

        # The first sample was made with a colder cache, which can tip the choice between two tokens.
        if not (agrees(sample) or agrees(await self._sample(ask, fields))):
            raise CannotResume("template", "the server's parser would not go on where it stopped")

    async def _render(self, ask: Ask, fields: Fields) -> _Rendering:
        if self._engine == "llamacpp":
            return _Rendering(read_reply(await ask("/apply-template", fields), _Prompt).prompt, None)
        tokens = read_reply(await ask("/tokenize", fields), _Tokens).tokens
        text = read_reply(await ask("/detokenize", {"model": fields["model"], "tokens": tokens}), _Prompt)
        return _Rendering(text.prompt, len(tokens))

    async def _sample(self, ask: Ask, fields: Fields) -> _Sample:
        body = await ask(self._path, self._for_one_token(fields))
        chunk = read_reply(body, Chunk)
        if not (chunk.choices and chunk.usage and chunk.usage.prompt_tokens):
            raise CannotResume("unsupported", "its server does not count prompts")
        return _Sample(body, chunk.usage.prompt_tokens, *_said([chunk]))

    def _for_one_token(self, fields: Fields) -> Fields:
        kept = {name: value for name, value in fields.items() if name not in ("stream_options", "stop")}
        return self._limited(kept, 1) | {"stream": False, "temperature": 0}

    def _limited(self, fields: Fields, tokens: float) -> Fields:
        if tokens == math.inf:
            return fields
        names = {"max_tokens", *(name for name in _LIMITS[self._engine] if name in fields)}
        return fields | dict.fromkeys(names, int(tokens))

    def _token_limit(self) -> float:
        if self._engine == "vllm" and not self._is_chat and "max_tokens" not in self._fields:
            return _VLLM_COMPLETION_TOKENS
        given = (self._get(name) for name in _LIMITS[self._engine])
        limit = next((each for each in given if isinstance(each, int | float)), -1)
        return math.inf if limit < 0 else max(limit, 1)  # llama.cpp writes one token for a limit of 0

    def _stops(self) -> SpanningStops:
        stop = self._get("stop")
        stops = [each for each in (stop if isinstance(stop, list) else [stop]) if isinstance(each, str)]
        return SpanningStops(stops, self._text)

    def _get(self, name: str) -> Any:
        """A field of any type, since the first server has taken it as it is."""
        try:
            return msgspec.json.decode(self._fields.get(name, b"null"))
        except ValueError:
            raise CannotResume("unsupported", f"its request's `{name}` could not be read") from None


def _streamed(body: bytes) -> tuple[str, str]:
    events = map(event_data, FrameSplitter(ChunkReader.frame_end).feed(body))
    chunks = [read_reply(data, Chunk) for data in events if data not in (b"", b"[DONE]")]
    if not any(choice.read_finish_reason() for chunk in chunks for choice in chunk.choices or ()):
        raise UpstreamError(502, "its answer ended early")
    return _said(chunks)


def _said(chunks: list[Chunk]) -> tuple[str, str]:
    """The thinking and the text."""
    messages = [choice.read_message() for chunk in chunks for choice in chunk.choices or ()]
    try:
        return "".join(m.read_thinking() for m in messages), "".join(m.read_text() for m in messages)
    except ValueError:
        raise UpstreamError(502, "it sent a malformed reply") from None
