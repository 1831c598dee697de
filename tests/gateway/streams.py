"""What servers send in each dialect, for tests that need a stream with known text and counts."""

import json

PROMPT_TOKENS = 11


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def data(**fields):
    return b"data: %s\n\n" % compact(fields)


def event(kind, **fields):
    return b"event: %s\n" % kind.encode() + data(type=kind, **fields)


def ollama_chat(texts, model="m"):
    lines = [{"message": {"role": "assistant", "content": text}, "done": False} for text in texts]
    counts = {"prompt_eval_count": PROMPT_TOKENS, "eval_count": len(texts)}
    last = {"message": {"role": "assistant", "content": ""}, "done": True, **counts}
    return [compact({"model": model} | line) + b"\n" for line in [*lines, last]]


def openai_chat(texts, model="m"):
    usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": len(texts)}
    chunks = [data(model=model, choices=[{"index": 0, "delta": {"content": text}}]) for text in texts]
    return [*chunks, data(model=model, choices=[], usage=usage), b"data: [DONE]\n\n"]


def responses(texts, model="m", end="response.completed"):
    usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": len(texts)}
    response = {"metadata": {"model": "not this one"}, "model": model, "output": [], "error": None}
    return [
        event("response.created", response=response | {"usage": None}),
        *[event("response.output_text.delta", delta=text) for text in texts],
        event(end, response=response | {"usage": usage}),
    ]


def messages(texts, model="m"):
    """As from Ollama, whose opening count is a guess."""
    opening = {"model": model, "content": [], "usage": {"input_tokens": 1, "output_tokens": 0}}
    usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": len(texts)}
    return [
        event("message_start", message=opening),
        event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *[
            event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})
            for text in texts
        ],
        event("content_block_stop", index=0),
        event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage),
        event("message_stop"),
    ]


def transcription(texts, model="m"):
    usage = {"type": "tokens", "input_tokens": PROMPT_TOKENS, "output_tokens": len(texts)}
    deltas = [data(type="transcript.text.delta", delta=text) for text in texts]
    return [*deltas, data(type="transcript.text.done", text="".join(texts), usage=usage)]


BY_PATH = {
    "/api/chat": ollama_chat,
    "/v1/chat/completions": openai_chat,
    "/v1/responses": responses,
    "/v1/messages": messages,
    "/v1/audio/transcriptions": transcription,
}
