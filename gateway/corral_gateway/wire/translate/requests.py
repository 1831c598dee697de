"""Translating /api/chat and /api/generate into requests for a completion."""

from corral_gateway.errors import GatewayError
from corral_gateway.wire import ollama, openai
from corral_gateway.wire.body import Fields, encode, get
from corral_gateway.wire.dialect import Destination, Outbound, ParsedRequest
from corral_gateway.wire.translate import settings
from corral_gateway.wire.translate.messages import Message, openai_messages, openai_tools, read_messages
from corral_gateway.wire.translate.replies import ChatReply, GenerateReply, TranslatedReply


def chat(request: ParsedRequest, to: Destination) -> Outbound | bytes:
    messages = read_messages(request.fields)
    if not messages:
        return ChatReply(request).without_text("unload" if ollama.CHAT.unloads(request) else "load")
    _reject_fields(request, "_debug_render_only")
    tools = openai_tools(request.fields)
    return _chat_completion(request, to, ChatReply, messages, {"tools": tools} if tools else {})


def generate(request: ParsedRequest, to: Destination) -> Outbound | bytes:
    fields = request.fields
    prompt = get(fields, "prompt", str)
    if not prompt:
        return GenerateReply(request).without_text("unload" if ollama.GENERATE.unloads(request) else "load")
    # /v1/completions has a suffix, but llama.cpp drops it without a word.
    _reject_fields(request, "template", "context", "suffix", "_debug_render_only")
    if get(fields, "raw", bool):
        _reject_fields(
            request, "system", "images", "format", "think", "logprobs", when=" together with 'raw'"
        )
        # Without the null, some servers stop after 16 tokens.
        body = {"prompt": prompt, "max_tokens": None} | _common(request, to)
        return Outbound(openai.COMPLETIONS.path, encode(body), GenerateReply(request))
    messages = [Message("user", prompt, images=get(fields, "images", list[str]) or [])]
    if system := get(fields, "system", str):
        messages.insert(0, Message("system", system))
    return _chat_completion(request, to, GenerateReply, messages, {})


def _chat_completion(
    request: ParsedRequest,
    to: Destination,
    reply: type[TranslatedReply],
    messages: list[Message],
    extra: Fields,
) -> Outbound:
    body = _common(request, to) | {"messages": openai_messages(messages)} | extra
    body |= settings.response_format(request.fields) | settings.reasoning(request.fields, to)
    alternatives = settings.top_logprobs(request.fields)
    if alternatives is not None:
        # Asked for no alternatives, llama.cpp gives no logprobs at all.
        body |= {"logprobs": True, "top_logprobs": max(alternatives, 1)}
    prefill = messages[-1].content if messages[-1].role.lower() == "assistant" else ""
    return Outbound(openai.CHAT.path, encode(body), reply(request, alternatives, prefill))


def _common(request: ParsedRequest, to: Destination) -> Fields:
    body = {"model": to.model, "stream": request.stream} | settings.sampling(request.fields, to)
    return body | {"stream_options": {"include_usage": True}} if request.stream else body


def _reject_fields(request: ParsedRequest, *names: str, when: str = "") -> None:
    for name in names:
        if get(request.fields, name, object):
            raise GatewayError(
                400,
                f"model '{request.model}' runs on an OpenAI-style server, which cannot take '{name}'{when}",
            )
