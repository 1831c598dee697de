"""llama.cpp or vLLM, as far as continuing an answer goes, with a model that has one thing to say.

A token is a character. The model writes `answer` after a prompt that opens the assistant's turn, goes on with
it after any part of it, and is lost after anything else. tests/e2e/test_resuming_llama.py holds the fake to
the real llama.cpp. No vLLM runs in the lab, so that side follows its source.
"""

import itertools
import json
from dataclasses import dataclass, field

from aiohttp import web

TURN = "<|im_start|>assistant\n"
OPEN, CLOSE, CALL = "<think>", "</think>", "<call>"
LOST = "I am lost."
_numbers = itertools.count(1)


@dataclass
class FakeEngine:
    name: str = "llamacpp"  # its `owned_by`
    answer: str = "Paris is big."  # with CLOSE after any thinking, and CALL before a call's arguments
    size: int = 100  # of the weights, which vLLM does not tell
    model_path: str | None = "/models/m.gguf"  # None where a proxy hides llama.cpp's /props
    after_thinking: str = ""  # the white space that the template puts before CLOSE
    closes_turn: bool = False  # a last assistant message is rendered as a whole turn
    repeats_start: bool = False  # a continuation's stream begins with the last assistant message
    misreads: bool = False  # a continuation's text is taken for thinking
    hidden_tokens: int = 0  # that a chat's prompt has, and its rendering lacks
    # Each stream of more than one token takes the next of these: how many events it sends before it breaks.
    cuts: list[int] = field(default_factory=list)
    dies: bool = False  # after its last cut, it answers nothing
    seen: list[tuple[str, dict]] = field(default_factory=list)

    async def __call__(self, request):
        """An `intercept` for a FakeOllama."""
        if self.dies and not self.cuts:
            request.transport.close()
            return web.Response()
        if request.path == "/v1/models":
            weights = (
                {"meta": {"n_ctx": 4096, "size": self.size}} if self.name == "llamacpp" else {"root": "o/m"}
            )
            return web.json_response({"data": [{"id": "m", "owned_by": self.name, **weights}]})
        if request.path == "/props":
            return web.json_response({"model_path": self.model_path}, status=200 if self.model_path else 404)
        body = await request.json()
        if (reply := self.reply(request.path, body)) is None:
            return web.json_response({"error": {"message": "File Not Found"}}, status=404)
        if not reply.startswith(b"data:"):
            return web.Response(body=reply, content_type="application/json")
        if not self.cuts or body.get("max_tokens") == 1:
            return web.Response(body=reply, content_type="text/event-stream")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"".join(event + b"\n\n" for event in reply.split(b"\n\n")[: self.cuts.pop(0)]))
        request.transport.close()
        return response

    def reply(self, path, body):
        """The whole body of the reply. None if there is no such route."""
        self.seen.append((path, body))
        match self.name, path:
            case _, "/v1/chat/completions" | "/v1/completions":
                return self._complete(body)
            case "llamacpp", "/apply-template":
                return _json({"prompt": self._render(body)})
            case "vllm", "/tokenize":
                return _json({"tokens": [*map(ord, self._render(body))]})
            case "vllm", "/detokenize":
                return _json({"prompt": "".join(map(chr, body["tokens"]))})
        return None

    def _open_message(self, body):
        last = body["messages"][-1]
        is_asked = body.get("continue_final_message") or self.name == "llamacpp"
        return last if last["role"] == "assistant" and is_asked and not self.closes_turn else None

    def _render(self, body):
        last = self._open_message(body)
        closed = body["messages"][: -1 if last else None]
        prompt = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in closed) + TURN + OPEN
        if last is None:
            return prompt if CLOSE in self.answer else prompt + CLOSE
        thinking = last.get("reasoning_content", "")
        is_thinking = thinking and not last["content"]
        return prompt + thinking + ("" if is_thinking else self.after_thinking + CLOSE + last["content"])

    def _complete(self, body):
        is_chat = "messages" in body
        prompt = self._render(body) if is_chat else body["prompt"]
        before = prompt.rpartition(TURN + OPEN if is_chat else ":")[2]
        before = before if CLOSE in self.answer else before.removeprefix(CLOSE)
        written, reason = self._write(
            body, self.answer[len(before) :] if self.answer.startswith(before) else LOST
        )
        read = len(prompt) + self.hidden_tokens
        usage = {
            "prompt_tokens": read,
            "completion_tokens": len(written),
            "total_tokens": read + len(written),
        }
        counts = {"usage": usage}
        if self.name == "llamacpp":
            counts["timings"] = {"prompt_n": read, "prompt_ms": read, "predicted_n": len(written)}
            counts["timings"]["predicted_ms"] = 2.0 * len(written)
        states = [self._parse(before + written[:size]) for size in range(len(written) + 1)]
        if self.misreads and before:
            states = [{"reasoning_content": state["content"]} for state in states]
        number = next(_numbers)
        head = {"id": f"chatcmpl-{number}", "created": number, "model": "m"}
        head["object"] = "text_completion" if not is_chat else "chat.completion" + ".chunk" * body["stream"]
        if body["stream"]:
            choices = self._choices(states, reason) if is_chat else _text_choices(written, reason)
            chunks = [*(head | {"choices": [each]} for each in choices), head | {"choices": [], **counts}]
            return b"".join(b"data: %s\n\n" % data for data in [*map(_json, chunks), b"[DONE]"])
        message = states[-1] if self.name == "llamacpp" else _added(states[0], states[-1])
        choice = {"message": {"role": "assistant", **message}} if is_chat else {"text": written}
        return _json(head | {"choices": [{"index": 0, **choice, "finish_reason": reason}], **counts})

    def _write(self, body, rest):
        is_short = self.name == "vllm" and "prompt" in body and "max_tokens" not in body
        given = body.get("n_predict") or body.get("max_completion_tokens") or body.get("max_tokens")
        limit = 16 if is_short else given
        written = rest[:limit]
        if stops := [written.index(stop) for stop in body.get("stop", ()) if stop in written]:
            return written[: min(stops)], "stop"
        return written, "length" if len(written) == limit else "stop"

    def _parse(self, output):
        """What is known of the message. The start of a tag is held back."""
        for tag in (CLOSE, CALL):
            starts = (tag[:size] for size in range(len(tag) - 1, 0, -1) if output.endswith(tag[:size]))
            output = output.removesuffix(next(starts, ""))
        thinking, _, rest = output.partition(CLOSE) if CLOSE in self.answer else ("", "", output)
        text, _, arguments = rest.partition(CALL)
        return {"reasoning_content": thinking, "content": text, "arguments": arguments}

    def _choices(self, states, reason):
        deltas = [{"role": "assistant", "content": None if self.name == "llamacpp" else ""}]
        for earlier, later in itertools.pairwise([{}, *states[1:]] if self.repeats_start else states):
            if "arguments" in (delta := _added(earlier, later)):
                call = {"index": 0, "function": {"arguments": delta["arguments"]}}
                if not earlier["arguments"]:
                    call |= {"id": "call_1", "type": "function", "function": call["function"] | {"name": "f"}}
                delta = {"tool_calls": [call]}
            deltas += [delta] if delta else []
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        return [*choices, {"index": 0, "delta": {}, "finish_reason": reason}]


def _text_choices(written, reason):
    pieces = [{"index": 0, "text": each, "finish_reason": None} for each in written]
    return [*pieces, {"index": 0, "text": "", "finish_reason": reason}]


def _added(earlier, later):
    added = {name: value[len(earlier.get(name, "")) :] for name, value in later.items()}
    return {name: value for name, value in added.items() if value}


def _json(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
