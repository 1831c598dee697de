"""Real coding agents, set up as docs/clients.md says. Each can reach only the gateway that it is given."""

import json
from dataclasses import dataclass
from pathlib import Path

from tests.lab.processes import Command, CommandError, confined, run
from tests.lab.tools import aider, node_path, npm_program


@dataclass
class Agent:
    """Runs in an empty home and project. A second `ask` continues the conversation."""

    home: Path
    url: str
    key: str
    model: str
    asked: bool = False

    def __post_init__(self) -> None:
        (self.home / "project").mkdir(parents=True)

    def _run(self, command: Command, env: dict[str, str], prompt: str) -> str:
        """What it printed, whether or not it succeeded."""
        self.asked = True
        alone = confined(command, env | {"HOME": str(self.home), "PATH": node_path()})
        try:
            return run(alone, input=prompt, cwd=self.home / "project", timeout=240)
        except CommandError as error:
            if not error.stdout:
                raise
            return error.stdout

    def _write(self, name: str, text: str) -> None:
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)


def _events(output: str) -> list[dict]:
    return [json.loads(line) for line in output.splitlines()]


class ClaudeCode(Agent):
    def ask(self, prompt: str, *flags: str) -> list[dict]:
        env = {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_AUTH_TOKEN": self.key,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        command = [npm_program("claude"), "--print", "--verbose", "--output-format", "stream-json", *flags]
        return _events(self._run(command + ["--continue"] * self.asked, env, prompt))


class Codex(Agent):
    def ask(self, prompt: str, *flags: str) -> list[dict]:
        self._write(
            ".codex/config.toml",
            f"""
            model = "{self.model}"
            model_provider = "corral"
            web_search = "disabled"
            check_for_update_on_startup = false
            analytics.enabled = false
            features = {{ apps = false, plugins = false }}

            [model_providers.corral]
            name = "Corral"
            base_url = "{self.url}/v1"
            env_key = "CORRAL_KEY"
            """,
        )
        env = {"CORRAL_KEY": self.key, "CODEX_OSS_BASE_URL": f"{self.url}/k/{self.key}/v1"}
        command = [npm_program("codex"), "exec", "--json", "--skip-git-repo-check", *flags]
        return _events(self._run([*command, *["resume", "--last"] * self.asked, "-"], env, prompt))


class Opencode(Agent):
    def ask(self, prompt: str) -> list[dict]:
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.url}/v1", "apiKey": "{env:CORRAL_KEY}"},
            "models": {self.model: {}},
        }
        config = {"model": f"corral/{self.model}", "provider": {"corral": provider}}
        self._write(".config/opencode/opencode.json", json.dumps(config))
        off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
        env = {f"OPENCODE_DISABLE_{name}": "1" for name in off} | {"CORRAL_KEY": self.key}
        command = [npm_program("opencode"), "run", "--format", "json"]
        return _events(self._run(command + ["--continue"] * self.asked, env, prompt))


class Aider(Agent):
    def ask(self, prompt: str) -> str:
        env = {
            "OPENAI_API_BASE": f"{self.url}/v1",
            "OPENAI_API_KEY": self.key,
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "BROWSER": "true",  # after an error it opens its manual
        }
        quiet = ["--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-show-model-warnings"]
        command = [aider(), "--model", f"openai/{self.model}", "--no-git", "--no-pretty", *quiet]
        return self._run([*command, "--message-file", "/dev/stdin"], env, prompt)
