"""One prompt as each generating route takes it, and the prompt tokens in each kind of reply."""

import json
import re

TOOL = {"name": "weather", "description": "The weather in a city", "parameters": {"type": "object"}}
CHAT_ROUTES = ("/api/chat", "/v1/chat/completions", "/v1/responses", "/v1/messages")
ROUTES = (*CHAT_ROUTES, "/api/generate", "/v1/completions")


def body(path, text, model="m", *, stream=False, longest=None, tools=(), **fields):
    fields |= {"model": model, "stream": stream}
    if path in ("/api/generate", "/v1/completions"):
        fields["prompt"] = text
    elif path == "/v1/responses":
        fields["input"] = text
    else:
        fields["messages"] = [{"role": "user", "content": text}]
    if tools:
        fields["tools"] = [_tool(path, tool) for tool in tools]
    if stream and "completions" in path:
        fields["stream_options"] = {"include_usage": True}
    if path.startswith("/api/"):
        return fields | {"options": fields.get("options", {}) | ({"num_predict": longest} if longest else {})}
    if longest or path == "/v1/messages":
        fields["max_output_tokens" if path == "/v1/responses" else "max_tokens"] = longest or 32000
    return fields


def _tool(path, tool):
    if path == "/v1/messages":
        return {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
    return {"type": "function"} | (tool if path == "/v1/responses" else {"function": tool})


def prompt_tokens(reply):
    assert reply.status_code == 200, reply.text
    counts = re.findall(r'"(?:prompt_eval_count|prompt_tokens|input_tokens)": ?(\d+)', reply.text)
    cached = re.findall(r'"cache_read_input_tokens": ?(\d+)', reply.text)  # which Anthropic counts apart
    return int(counts[-1]) + int(cached[-1] if cached else 0)


def too_long(reply, path):
    """The tokens and the limit in a refusal, which must have the words that the route's clients know."""
    assert reply.status_code == 400, reply.text
    error = json.loads(reply.text)["error"]
    if path.startswith("/api/"):
        found = re.fullmatch(
            r"the input length exceeds the context length: (\d+) tokens > (\d+) maximum", error
        )
    elif path == "/v1/messages":
        found = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"])
    else:
        assert error["code"] == "context_length_exceeded"
        found = re.search(r"maximum context length is (\d+) tokens.* (\d+)", error["message"])
        return int(found[2]), int(found[1])
    return int(found[1]), int(found[2])
