"""A request and its reply, in no dialect. All translation passes through these.

Texts, images, schemas and vectors stay the JSON that they came as, so they are copied but never decoded.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from msgspec import Raw, Struct

from corral_gateway.wire.body import Fields
from corral_gateway.wire.dialect import Dialect
from corral_gateway.wire.openai_chunks import Logprob

Text = Raw  # a JSON string, with its quotes
NO_TEXT = Raw(b'""')
ANY_JSON = Raw(b'"json"')  # an output format that has no schema


class ToolCall(Struct, gc=False):
    id: str  # empty if the dialect gave none
    name: str
    arguments: Raw  # a JSON object


class Message(Struct, gc=False):
    role: str  # in lower case
    content: Text = NO_TEXT
    thinking: Text = NO_TEXT
    media: Sequence[Text] = ()  # images and sounds, in base64
    tool_calls: Sequence[ToolCall] = ()
    # A tool's result names its call by either of these, or by neither.
    tool_call_id: str = ""
    tool_name: str = ""

    def is_empty(self) -> bool:
        return self.content == NO_TEXT and self.thinking == NO_TEXT and not (self.media or self.tool_calls)


class Tool(Struct, gc=False):
    name: str
    description: Text
    parameters: Raw | None  # a JSON schema


class ToolChoice(Struct, frozen=True):
    mode: str = "auto"  # or "none", or "required"
    name: str = ""  # the one tool that is required
    parallel: bool | None = None


class Generation(Struct, gc=False):
    """A request for text."""

    messages: list[Message]
    options: Fields  # under Ollama's names, which routes use too
    # A "prompt" is one user message, after at most one system message. A "raw" one gets no template.
    form: Literal["chat", "prompt", "raw"] = "chat"
    suffix: Text = NO_TEXT
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    output_format: Raw | None = None  # a JSON schema, or ANY_JSON
    think: bool | str | None = None  # or a level
    must_think: bool = True  # whether `think` is an error on a model that cannot
    top_logprobs: int | None = None  # alternatives for each token; None for no logprobs at all
    render_only: bool = False  # Ollama's `_debug_render_only`

    def chosen_tools(self) -> Sequence[Tool]:
        """All tools, or those with the choice's name. Ollama and llama.cpp cannot be told that name."""
        name = self.tool_choice.name
        return [tool for tool in self.tools if tool.name == name] if name else self.tools


class Embedding(Struct, gc=False):
    """A request for vectors."""

    inputs: list[Text]
    dimensions: int | None = None
    normalised: bool = True


class Ending(Struct, gc=False):
    """The last event of an answer. What the server did not report is None."""

    reason: str | None  # "stop", also after tool calls; "length"; "content_filter"; "load"; "unload"
    prompt_tokens: int | None = None  # cached ones included
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    prompt_nanoseconds: int | None = None
    completion_nanoseconds: int | None = None
    debug_info: Raw | None = None


class Answer(Struct, gc=False):
    """The events of a plain reply, or of one chunk, put together."""

    text: str = ""
    thinking: str = ""
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[Logprob] = ()


class AnswerWriter(ABC):
    """Writes one answer in a client's dialect. Each event of a stream is a method that returns its frames."""

    dialect: Dialect

    @abstractmethod
    def text(self, text: str, logprobs: Sequence[Logprob] = ()) -> bytes: ...

    @abstractmethod
    def thinking(self, text: str, logprobs: Sequence[Logprob] = ()) -> bytes: ...

    @abstractmethod
    def tool_calls(self, calls: Sequence[ToolCall]) -> bytes:
        """Takes calls that are whole."""

    @abstractmethod
    def end(self, ending: Ending) -> bytes: ...

    @abstractmethod
    def whole(self, answer: Answer, ending: Ending) -> bytes:
        """The body of a reply that is not streamed."""

    def keep_alive(self, comment: bytes) -> bytes:
        """Shows that the server is still working. It adds nothing to the answer."""
        return comment

    def events(self, answer: Answer) -> bytes:
        """The frames for a part of the answer that may hold several events."""
        out, logprobs = b"", answer.logprobs
        if answer.thinking:
            out, logprobs = self.thinking(answer.thinking, logprobs), ()
        if answer.text or logprobs:
            out += self.text(answer.text, logprobs)
        return out + self.tool_calls(answer.tool_calls) if answer.tool_calls else out

    def plain(self, answer: Answer, ending: Ending, *, stream: bool) -> tuple[bytes, bytes]:
        """The body and content type for a server's plain reply. The client may have asked for a stream."""
        if stream:
            return self.events(answer) + self.end(ending), self.dialect.stream_type
        return self.whole(answer, ending), self.dialect.json_type


class VectorWriter(ABC):
    """Writes embeddings in a client's dialect."""

    reads_numbers = False  # otherwise it only copies each vector, and may be given a placeholder

    @abstractmethod
    def vectors(self, vectors: list[Raw], prompt_tokens: int | None) -> bytes:
        """Takes each vector as a JSON list of numbers."""
