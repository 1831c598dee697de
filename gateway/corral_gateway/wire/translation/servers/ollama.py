"""Writing requests for Ollama's /api, and reading its replies."""

from typing import Any

import msgspec
from msgspec import Raw

from corral_gateway.wire import ollama
from corral_gateway.wire.body import Fields
from corral_gateway.wire.dialect import Count, Destination, Outbound, ParsedRequest, error_text
from corral_gateway.wire.envelope import Envelope
from corral_gateway.wire.ollama import Line, OllamaReply
from corral_gateway.wire.ollama_controls import with_controls
from corral_gateway.wire.openai_chunks import Logprob
from corral_gateway.wire.slices import encode_pieces
from corral_gateway.wire.translation.canonical import (
    NO_TEXT,
    Answer,
    AnswerWriter,
    Embedding,
    Ending,
    Generation,
    Message,
    ToolCall,
    VectorWriter,
)
from corral_gateway.wire.translation.servers.vectors import VectorReply
from corral_gateway.wire.translation.values import parse_arguments, present

# Levels beyond Ollama's own scale. It judges any other name itself.
_NEAREST_LEVELS: dict[object, str] = {"minimal": "low", "xhigh": "max", "ultra": "max"}


def generate(
    request: ParsedRequest, to: Destination, generation: Generation, writer: AnswerWriter
) -> Outbound:
    fields: Fields = {"stream": request.stream, "options": generation.options}
    if generation.form == "chat":
        path, fields["messages"] = ollama.CHAT.path, _messages(generation.messages)
    else:
        path, fields["prompt"] = ollama.GENERATE.path, generation.messages[-1].content
        if generation.suffix != NO_TEXT:
            fields["suffix"] = generation.suffix
    # Ollama has no tool_choice, so it is offered fewer tools. Its own /v1 accepts a name that no tool has.
    if generation.tools and generation.tool_choice.mode != "none":
        fields["tools"] = [
            {
                "type": "function",
                "function": present(name=tool.name, description=tool.description, parameters=tool.parameters),
            }
            for tool in generation.chosen_tools() or generation.tools
        ]
    if generation.output_format:
        fields["format"] = generation.output_format
    # Without `think`, a model that can think does.
    think = generation.think
    if think is False or (think and (generation.must_think or "thinking" in to.capabilities)):
        fields["think"] = _NEAREST_LEVELS.get(think, think)
    if generation.top_logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": generation.top_logprobs}
    if generation.render_only:
        fields["_debug_render_only"] = True
    return Outbound(path, _body(path, fields, request, to), _GenerationReply(request, writer))


def embed(request: ParsedRequest, to: Destination, embedding: Embedding, writer: VectorWriter) -> Outbound:
    path, fields = ollama.EMBED.path, present(input=embedding.inputs, dimensions=embedding.dimensions)
    return Outbound(path, _body(path, fields, request, to), _EmbedReply(request, writer))


def _body(path: str, fields: Fields, request: ParsedRequest, to: Destination) -> list[bytes | memoryview]:
    return encode_pieces(
        with_controls(path, {"model": to.name_on_ollama(request), **fields}, to), request.size
    )


def _messages(messages: list[Message]) -> list[Fields]:
    written = []
    tool_names: dict[str, str] = {}  # by a call's id, as some templates name the tool in its result
    for message in messages:
        out: Fields = {"role": message.role, "content": message.content}
        if message.thinking != NO_TEXT:
            out["thinking"] = message.thinking
        if message.media:
            out["images"] = message.media
        if message.tool_calls:
            tool_names.update((call.id, call.name) for call in message.tool_calls)
            out["tool_calls"] = [
                present(id=call.id, function={"name": call.name, "arguments": call.arguments})
                for call in message.tool_calls
            ]
        if message.role == "tool":
            # A name is given out once, or many results could multiply a long one.
            name = message.tool_name or tool_names.pop(message.tool_call_id, "")
            out |= present(tool_name=name, tool_call_id=message.tool_call_id)
        written.append(out)
    return written


class _Function(msgspec.Struct):
    name: str = ""
    arguments: Raw = Raw()


class _Call(msgspec.Struct):
    function: _Function
    id: str = ""


_calls = msgspec.json.Decoder(list[_Call] | None)
_logprobs = msgspec.json.Decoder(list[Logprob] | None)


class _GenerationReply(OllamaReply):
    def __init__(self, request: ParsedRequest, writer: AnswerWriter) -> None:
        super().__init__(request, request.model)
        self._writer, self._stream = writer, request.stream

    def read_frame(self, frame: bytes) -> bytes:
        if not frame:
            return b""
        line = self.read_line(frame)
        if self.failure:
            return b""
        message = line.message
        if line.done or message.thinking or message.tool_calls or line.thinking or line.logprobs:
            self.finished = False  # until the client's last frames are written
            try:
                answer = _answer(line)
            except ValueError:
                self.transcript.rule_out("failed", "a part of it could not be read")
                raise
            out = self._writer.events(answer) + (self._writer.end(_ending(line)) if line.done else b"")
            self.finished = line.done
            return out
        text = message.content or line.response
        return self._writer.text(text) if text else b""

    def read_plain(self, body: bytes) -> bytes:
        line = self.read_line(body)
        out, self.plain_type = self._writer.plain(_answer(line), _ending(line), stream=self._stream)
        return out


def _answer(line: Line) -> Answer:
    message = line.message
    answer = Answer(message.content or line.response, message.thinking or line.thinking)
    if message.tool_calls:
        answer.tool_calls = [
            ToolCall(call.id, call.function.name, parse_arguments(str(call.function.arguments, "utf-8")))
            for call in _calls.decode(message.tool_calls) or ()
        ]
    if line.logprobs:
        answer.logprobs = _logprobs.decode(line.logprobs) or ()
    return answer


def _ending(line: Line) -> Ending:
    return Ending(
        line.done_reason or ("stop" if line.done else None),
        line.prompt_eval_count,
        line.eval_count,
        line.prompt_eval_cached_count,
        debug_info=line.debug_info or None,
    )


class _Embeddings(msgspec.Struct):
    embeddings: list[Raw] = []
    prompt_eval_count: Count | None = None
    error: Any = None
    load_duration: int = 0


_embeddings = msgspec.json.Decoder(_Embeddings)


class _EmbedReply(VectorReply):
    def read_vectors(self, envelope: Envelope) -> list[Raw]:
        reply = _embeddings.decode(envelope.json)
        if reply.error is not None:
            self.failure = error_text(reply.error)
        self.usage.prompt = reply.prompt_eval_count
        self.usage.report_load(reply.load_duration)
        return reply.embeddings
