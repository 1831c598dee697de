"""Writing requests for an OpenAI-style server's chat completions, completions and embeddings."""

import msgspec

from corral_gateway.errors import GatewayError
from corral_gateway.wire import openai
from corral_gateway.wire.body import NULL, Fields, decode_object
from corral_gateway.wire.dialect import Destination, Outbound, ParsedRequest
from corral_gateway.wire.slices import encode_pieces
from corral_gateway.wire.translation.canonical import (
    ANY_JSON,
    NO_TEXT,
    AnswerWriter,
    Embedding,
    Generation,
    Tool,
    VectorWriter,
)
from corral_gateway.wire.translation.servers.openai_messages import write_messages
from corral_gateway.wire.translation.servers.openai_reply import CompletionReply, EmbeddingsReply
from corral_gateway.wire.translation.values import decode_text, invalid

# Few servers know a level above high. They judge any other name themselves.
_NEAREST_LEVELS = {"max": "high", "ultra": "high"}
# llama.cpp lets plain text through for json_object, and for an empty schema.
_ANY_OBJECT = {"type": "object", "additionalProperties": True}


class _Sampling(msgspec.Struct, omit_defaults=True):
    """Ollama's sampling options. The others say how to load a model, which such a server has settled."""

    num_predict: float | None = None
    seed: int | float | None = None
    top_k: float | None = None
    repeat_last_n: float | None = None
    temperature: float | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: list[str] | None = None


def generate(
    request: ParsedRequest, to: Destination, generation: Generation, writer: AnswerWriter
) -> Outbound:
    # /v1/completions has a suffix, but llama.cpp drops it without a word.
    if generation.suffix != NO_TEXT or generation.render_only:
        name = "_debug_render_only" if generation.render_only else "suffix"
        raise GatewayError(
            400, f"model '{request.model}' runs on an OpenAI-style server, which cannot take '{name}'"
        )
    body = {"model": to.model, "stream": request.stream} | _sampling(generation.options | to.options)
    if request.stream:
        body["stream_options"] = {"include_usage": True}
    messages = generation.messages
    if generation.form == "raw":
        # Without the null, some servers stop after 16 tokens.
        body = {"prompt": messages[-1].content, "max_tokens": None} | body
        return Outbound(
            openai.COMPLETIONS.path, encode_pieces(body, request.size), CompletionReply(request, writer)
        )
    # A chat front end's placeholder for the answer. llama.cpp would take it for the answer's start.
    while len(messages) > 1 and messages[-1].role == "assistant" and messages[-1].is_empty():
        messages.pop()
    body["messages"] = write_messages(messages)
    body |= _tools(generation) | _response_format(generation) | _reasoning(generation.think, to)
    if generation.top_logprobs is not None:
        # Asked for no alternatives, llama.cpp gives no logprobs at all.
        body |= {"logprobs": True, "top_logprobs": max(generation.top_logprobs, 1)}
    prefill = decode_text(messages[-1].content) if messages and messages[-1].role == "assistant" else ""
    reply = CompletionReply(request, writer, generation.top_logprobs, prefill)
    return Outbound(openai.CHAT.path, encode_pieces(body, request.size), reply)


def embed(request: ParsedRequest, to: Destination, embedding: Embedding, writer: VectorWriter) -> Outbound:
    body = {"model": to.model, "input": embedding.inputs, "encoding_format": "float"}
    return Outbound(
        openai.EMBEDDINGS.path, encode_pieces(body, request.size), EmbeddingsReply(request, writer, embedding)
    )


def _sampling(options: Fields) -> Fields:
    try:
        out: Fields = msgspec.to_builtins(msgspec.convert(options, _Sampling))
    except msgspec.ValidationError as error:
        raise invalid("options", str(error)) from None
    for name in out.keys() & {"num_predict", "seed", "top_k", "repeat_last_n"}:
        out[name] = int(out[name])
    if (longest := out.pop("num_predict", 0)) > 0:
        out["max_tokens"] = longest
    if out.get("seed") == -1:  # Ollama's word for a random one
        del out["seed"]
    if "repeat_penalty" in out:
        out["repetition_penalty"] = out["repeat_penalty"]  # vLLM's name
    return out


def _tools(generation: Generation) -> Fields:
    if not generation.tools:
        return {}
    choice, tools = generation.tool_choice, generation.chosen_tools()
    if not tools:
        raise invalid("tool_choice", "it names no function in 'tools'")
    out: Fields = {"tools": [_tool(tool) for tool in tools]}
    if choice.mode != "auto":
        out["tool_choice"] = choice.mode
    if choice.parallel is not None:
        out["parallel_tool_calls"] = choice.parallel
    return out


def _tool(tool: Tool) -> Fields:
    # Go's clients write out the parts that they did not set.
    written = decode_object(tool.parameters) if tool.parameters else {}
    given = {name: value for name, value in written.items() if value not in (NULL, NO_TEXT)}
    parameters = {"type": "object", "properties": {}} | given
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def _response_format(generation: Generation) -> Fields:
    if (wanted := generation.output_format) is None:
        return {}
    schema = _ANY_OBJECT if wanted == ANY_JSON or not decode_object(wanted) else wanted
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "response", "schema": schema}}}


def _reasoning(think: bool | str | None, to: Destination) -> Fields:
    if think is None:
        return {}
    effort = (
        _NEAREST_LEVELS.get(think, think) if isinstance(think, str) else to.think_level if think else "none"
    )
    # llama.cpp ignores reasoning_effort, and leaves the choice to the model's template.
    template: Fields = {"enable_thinking": bool(think)} | ({"reasoning_effort": effort} if think else {})
    return {"reasoning_effort": effort, "chat_template_kwargs": template}
