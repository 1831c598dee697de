"""An Ollama that fails on request. tests/gateway/test_fake_contract.py holds it to the real one."""

from tests.lab.fake_ollama.profiles import PROFILES
from tests.lab.fake_ollama.prompts import count_tokens
from tests.lab.fake_ollama.runners import Runners
from tests.lab.fake_ollama.script import PROMPT_TOKENS, Fault, Script, Seen
from tests.lab.fake_ollama.server import FakeOllama
from tests.lab.fake_ollama.slots import Slots
from tests.lab.fake_ollama.templates import Template
from tests.lab.fake_ollama.writer import Writer

__all__ = [
    "PROFILES",
    "PROMPT_TOKENS",
    "FakeOllama",
    "Fault",
    "Runners",
    "Script",
    "Seen",
    "Slots",
    "Template",
    "Writer",
    "count_tokens",
]
