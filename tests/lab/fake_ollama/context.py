"""What a runner does with a prompt and an answer that its context may not hold."""

import json
from dataclasses import dataclass

from tests.lab.fake_ollama import prompts
from tests.lab.fake_ollama.profiles import Profile
from tests.lab.fake_ollama.prompts import Body, Controls
from tests.lab.fake_ollama.replies import Refusal, Usage

_TOO_LONG = "the input length exceeds the context length"
_CANNOT_CUT = (
    "the prompt is longer than the context length currently available to the model; shorten the prompt, "
    "adjust the context length in settings, or use a model with a longer context length"
)
_KEPT = 4  # num_keep


@dataclass(frozen=True)
class Context:
    size: int
    profile: Profile
    controls: Controls

    def read_inputs(self, path: str, body: Body) -> tuple[int, bool]:
        """How many tokens of an embedding request the model reads, and whether any were cut."""
        counts = [prompts.input_tokens(text) for text in prompts.inputs_of(body)]
        cut = max(counts) > self.size
        if cut and path.endswith("/api/embeddings"):
            raise Refusal(500, _TOO_LONG)
        if cut and not self.controls.truncate:
            raise Refusal(400, _TOO_LONG)
        return sum(min(count, self.size) for count in counts), cut

    def read_prompt(self, body: Body) -> tuple[int, bool]:
        """How many tokens of the prompt the model reads, and whether any were cut."""
        messages = prompts.messages_of(body)
        whole = tokens = prompts.prompt_tokens(body, messages)
        if self.controls.truncate:
            for oldest in messages[:-1]:
                if tokens > self.size and oldest.get("role") != "system":
                    tokens -= prompts.message_tokens(oldest)
        tokens = self.fit(tokens, any(map(prompts.images_in, messages[-1:])))
        return tokens, tokens < whole

    def fit(self, tokens: int, images: bool) -> int:
        """How many tokens of a rendered prompt the runner reads."""
        if self.profile.new:
            return self._fit_as_llama_server(tokens, images)
        if tokens > self.size and not self.controls.truncate:
            raise Refusal(400, _TOO_LONG)
        return min(tokens, self.size)

    def answer(self, read: int, wanted: int) -> tuple[Usage, bool]:
        """How much of an answer of `wanted` tokens is written, and whether it shifted the context."""
        limit = self.limit(read)
        written = min(wanted, limit)
        return Usage(read, written, "length" if written == limit else "stop"), written > self._room(read)

    def limit(self, read: int) -> int:
        """The most tokens that an answer can have."""
        limit = 10 * self.size if self.controls.shift else self._room(read)
        asked = self.controls.options.get("num_predict") or -1
        return min(limit, asked) if asked > 0 else limit

    def _room(self, read: int) -> int:
        # The last token of an answer is never read, so the old runner has room for one more.
        return self.size - read + (not self.profile.new)

    def _fit_as_llama_server(self, tokens: int, images: bool) -> int:
        if tokens < self.size:
            return tokens
        if images or not self.controls.truncate:
            raise Refusal(400, self._overflow(tokens))
        if not self.controls.shift:
            raise Refusal(400, _CANNOT_CUT)
        return self.size - (self.size - _KEPT) // 2

    def _overflow(self, tokens: int) -> str:
        """Ollama passes on the whole body of llama-server's reply as the text of its own error."""
        error = {
            "code": 400,
            "message": f"request ({tokens} tokens) exceeds the available context size ({self.size} tokens), "
            "try increasing it",
            "type": "exceed_context_size_error",
            "n_prompt_tokens": tokens,
            "n_ctx": self.size,
        }
        return json.dumps({"error": error}, separators=(",", ":"))
