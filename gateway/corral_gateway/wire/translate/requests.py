"""/api/chat and /api/generate as requests for a completion."""

from corral_gateway.errors import Refusal
from corral_gateway.wire import ollama, openai
from corral_gateway.wire.body import Fields, encode, get
from corral_gateway.wire.dialect import Ask, Destination, Outbound
from corral_gateway.wire.translate import settings
from corral_gateway.wire.translate.messages import Message, openai_messages, openai_tools, read_messages
from corral_gateway.wire.translate.replies import ChatReply, GenerateReply, TranslatedReply


def chat(ask: Ask, to: Destination) -> Outbound | bytes:
    messages = read_messages(ask.fields)
    if not messages:
        return ChatReply(ask).without_text("unload" if ollama.CHAT.unloads(ask) else "load")
    _refuse(ask, "_debug_render_only")
    tools = openai_tools(ask.fields)
    return _chat_completion(ask, to, ChatReply, messages, {"tools": tools} if tools else {})


def generate(ask: Ask, to: Destination) -> Outbound | bytes:
    fields = ask.fields
    prompt = get(fields, "prompt", str)
    if not prompt:
        return GenerateReply(ask).without_text("unload" if ollama.GENERATE.unloads(ask) else "load")
    # /v1/completions has a suffix, but llama.cpp drops it without a word.
    _refuse(ask, "template", "context", "suffix", "_debug_render_only")
    if get(fields, "raw", bool):
        _refuse(ask, "system", "images", "format", "think", "logprobs", when=" together with 'raw'")
        # Without the null, some servers stop after 16 tokens.
        body = {"prompt": prompt, "max_tokens": None} | _common(ask, to)
        return Outbound(openai.COMPLETIONS.path, encode(body), GenerateReply(ask))
    messages = [Message("user", prompt, images=get(fields, "images", list[str]) or [])]
    if system := get(fields, "system", str):
        messages.insert(0, Message("system", system))
    return _chat_completion(ask, to, GenerateReply, messages, {})


def _chat_completion(
    ask: Ask, to: Destination, reply: type[TranslatedReply], messages: list[Message], extra: Fields
) -> Outbound:
    body = _common(ask, to) | {"messages": openai_messages(messages)} | extra
    body |= settings.response_format(ask.fields) | settings.reasoning(ask.fields, to)
    alternatives = settings.top_logprobs(ask.fields)
    if alternatives is not None:
        # Asked for no alternatives, llama.cpp gives no logprobs at all.
        body |= {"logprobs": True, "top_logprobs": max(alternatives, 1)}
    begun = messages[-1].content if messages[-1].role.lower() == "assistant" else ""
    return Outbound(openai.CHAT.path, encode(body), reply(ask, alternatives, begun))


def _common(ask: Ask, to: Destination) -> Fields:
    body = {"model": to.model, "stream": ask.stream} | settings.sampling(ask.fields, to)
    return body | {"stream_options": {"include_usage": True}} if ask.stream else body


def _refuse(ask: Ask, *names: str, when: str = "") -> None:
    for name in names:
        if get(ask.fields, name, object):
            raise Refusal(
                400, f"model '{ask.model}' runs on an OpenAI-style server, which cannot take '{name}'{when}"
            )
