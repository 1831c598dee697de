"""The ways through a gateway that are measured: a client's API, and the kind of server behind it."""

from dataclasses import dataclass

from benchmarks.common.canned import MODEL, OPENAI_MODEL


@dataclass(frozen=True)
class Flow:
    path: str
    model: str  # which decides the kind of server
    translated: bool = False
    prompt: bytes = b'"messages":[{"role":"user","content":"@"}]'  # the rest of the body, with @ for the text

    @property
    def label(self) -> str:
        server = "Ollama" if self.model == MODEL else "OpenAI-style"
        return f"{self.path} to {server}, {'translated' if self.translated else 'as bytes'}"


# The one that every contestant can do. Latency and memory are measured on it.
COMMON = Flow("/v1/chat/completions", OPENAI_MODEL)
FLOWS = {
    "openai": COMMON,
    "ollama": Flow("/api/chat", MODEL),
    "chat-to-ollama": Flow("/v1/chat/completions", MODEL, translated=True),
    "messages-to-ollama": Flow(
        "/v1/messages", MODEL, translated=True, prompt=b'"max_tokens":4096,' + COMMON.prompt
    ),
    "responses-to-ollama": Flow("/v1/responses", MODEL, translated=True, prompt=b'"input":"@"'),
}
