"""One streamed answer in each generating dialect, as its official SDK gives it to a program."""

import json
from dataclasses import dataclass, field

import anthropic
import httpx
import ollama as ollama_sdk

from tests.e2e.test_sdks import openai_client
from tests.gateway.prompts import body
from tests.sessions.chats import events


@dataclass
class Question:
    model: str
    prompt: str
    tools: tuple = ()
    think: bool = False
    longest: int = 200
    stop: str | None = None  # only in Ollama's dialect

    def fields(self, path):
        fields = body(path, self.prompt, self.model, stream=True, longest=self.longest, tools=self.tools)
        if path.startswith("/api/"):  # the others get their temperature from a route
            fields["think"] = self.think
            fields["options"] |= {"temperature": 0} | ({"stop": [self.stop]} if self.stop else {})
        return fields


@dataclass
class Answer:
    """It is filled as the stream comes, so after an error it has what came before."""

    thinking: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments)
    endings: list = field(default_factory=list)  # the dialect's reason, each time that it gave one
    usage: tuple = ()  # the tokens of the prompt and of the answer
    context: list | None = None  # of /api/generate
    error: Exception | None = None


def ollama_chat(url, question, answer):
    with ollama_sdk.Client(url, trust_env=False) as client:
        for part in client.chat(**question.fields("/api/chat")):
            answer.thinking += part.message.thinking or ""
            answer.text += part.message.content or ""
            answer.calls += [(c.function.name, c.function.arguments) for c in part.message.tool_calls or ()]
            _note_ollama_ending(part, answer)


def ollama_generate(url, question, answer):
    with ollama_sdk.Client(url, trust_env=False) as client:
        for part in client.generate(**question.fields("/api/generate")):
            answer.thinking += part.thinking or ""
            answer.text += part.response or ""
            answer.context = part.context
            _note_ollama_ending(part, answer)


def _note_ollama_ending(part, answer):
    if part.done:
        answer.endings.append(part.done_reason)
        answer.usage = (part.prompt_eval_count, part.eval_count)


def openai_chat(url, question, answer):
    fields = question.fields("/v1/chat/completions") | ({"reasoning_effort": "low"} if question.think else {})
    with openai_client(url, "none") as client:
        for choice in _choices(client.chat.completions.create(**fields), answer):
            answer.thinking += getattr(choice.delta, "reasoning", None) or ""
            answer.text += choice.delta.content or ""
            functions = [call.function for call in choice.delta.tool_calls or ()]
            answer.calls += [(function.name, json.loads(function.arguments)) for function in functions]


def openai_completions(url, question, answer):
    with openai_client(url, "none") as client:
        for choice in _choices(client.completions.create(**question.fields("/v1/completions")), answer):
            answer.text += choice.text


def _choices(chunks, answer):
    ids = set()
    for chunk in chunks:
        ids.add(chunk.id)
        assert len(ids) == 1, ids
        if chunk.usage:
            answer.usage = (chunk.usage.prompt_tokens, chunk.usage.completion_tokens)
        answer.endings += [choice.finish_reason for choice in chunk.choices if choice.finish_reason]
        yield from chunk.choices


def openai_responses(url, question, answer):
    fields = question.fields("/v1/responses") | ({"reasoning": {"effort": "low"}} if question.think else {})
    del fields["stream"]
    with openai_client(url, "none") as client, client.responses.stream(**fields) as stream:
        seen = []
        for event in stream:
            seen.append(event)
            if event.type == "response.output_text.delta":
                answer.text += event.delta
            elif event.type == "response.reasoning_summary_text.delta":
                answer.thinking += event.delta
            elif event.type == "response.failed":
                raise RuntimeError(event.response.error.message)
            elif event.type in ("response.completed", "response.incomplete"):
                answer.endings.append(event.response.status)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    whole = seen[-1].response
    assert (whole.id, whole.output_text) == (seen[0].response.id, answer.text)
    assert len({item.type for item in whole.output}) == len(whole.output), whole.output
    answer.calls = [(i.name, json.loads(i.arguments)) for i in whole.output if i.type == "function_call"]
    answer.usage = (whole.usage.input_tokens, whole.usage.output_tokens)


def anthropic_messages(url, question, answer):
    fields = question.fields("/v1/messages")
    fields["thinking"] = (
        {"type": "enabled", "budget_tokens": 1024} if question.think else {"type": "disabled"}
    )
    del fields["stream"]
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    with (
        anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, http_client=transport) as client,
        client.messages.stream(**fields) as stream,
    ):
        for event in stream:
            if event.type == "text":
                answer.text += event.text
            elif event.type == "thinking":
                answer.thinking += event.thinking
            elif event.type == "message_delta":
                answer.endings.append(event.delta.stop_reason)
        whole = stream.get_final_message()
    assert len({block.type for block in whole.content}) == len(whole.content), whole.content
    answer.calls = [(block.name, block.input) for block in whole.content if block.type == "tool_use"]
    answer.usage = (whole.usage.input_tokens, whole.usage.output_tokens)


def chat_session(url, question, answer):
    """/v1/chat has no SDK."""
    with httpx.Client(base_url=url, trust_env=False, timeout=300) as client:
        asked = {"model": question.model, "input": question.prompt, "stream": True}
        *deltas, (name, result) = events(client.post("/v1/chat", json=asked).raise_for_status().text)
        answer.text = "".join(delta["text"] for _, delta in deltas)
        if name == "error":
            raise RuntimeError(result["error"]["message"])
        stored = client.get(f"/v1/sessions/{result['session_id']}").json()["messages"]
    assert [message["content"] for message in stored] == [question.prompt, answer.text]
    assert result["output"] == answer.text
    answer.endings.append(result["done_reason"])
    answer.usage = (result["usage"]["prompt_tokens"], result["usage"]["completion_tokens"])


def ask(dialect, url, question, answer=None):
    """Calls one of the functions above. What it raises goes into the answer."""
    answer = answer or Answer()
    try:
        dialect(url, question, answer)
    except Exception as error:
        answer.error = error
    return answer
