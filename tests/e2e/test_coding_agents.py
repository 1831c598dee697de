"""Real coding agents through a gateway with a key.

An agent's own first prompt is longer than the test model's context. So real Ollama gets a prompt that
the agent's flags have shrunk, and the fake, which counts tokens and has a context, gets the whole one.
"""

import pytest

from tests.gateway.conftest import fake, serve
from tests.gateway.pools import endpoint, key, key_of, route
from tests.lab.agents import Aider, ClaudeCode, Codex, Opencode
from tests.lab.fake_ollama import Runners, count_tokens
from tests.telemetry.observing import logged

__all__ = ["fake", "serve"]
pytestmark = pytest.mark.slow

LIMIT = 32768
ANSWER = "t0 t1 t2"


def words(count):
    """A text of that many tokens, to the fake."""
    return " word" * count


@pytest.fixture
def start(serve, tmp_path):
    """Starts a gateway whose route `coder` runs a server's model, and sets an agent up for it."""

    def start(agent, server, model, **spec):
        coder = route("coder", model, aliases=["claude-*"], **spec)
        pool = serve(endpoint("gpu", server, maxContext=LIMIT), coder, key("ann"))
        return agent(tmp_path / "home", pool.url, key_of("ann"), "coder"), pool

    return start


@pytest.fixture
def server(fake):
    runners = Runners(default_context=4096, trained=4 * LIMIT)
    return fake(runners=runners, capabilities={"m:latest": ["completion", "tools"]})


def read_whole(server):
    """The largest prompt that the fake answered, in tokens, provided that it cut none."""
    assert not any(seen.cut or seen.shifted for seen in server.seen)
    return max(count_tokens(seen.body) for seen in server.seen if seen.sent_tokens)


def last_message(codex_events):
    items = [event["item"] for event in codex_events if event["type"] == "item.completed"]
    assert codex_events[-1]["type"] == "turn.completed", codex_events
    return [item["text"] for item in items if item["type"] == "agent_message"][-1].strip()


def test_claude_code_gets_a_reply_from_real_ollama(start, ollama):
    claude, pool = start(ClaudeCode, ollama, "smol-tools", options={"temperature": 0, "num_predict": 200})
    brief = ("--bare", "--tools", "", "--system-prompt", "Answer in one short sentence.")
    result = claude.ask("What is the capital of France?", *brief)[-1]
    assert (result["terminal_reason"], bool(result["result"])) == ("completed", True), result
    assert result["usage"]["output_tokens"] == pool.metric("corral_tokens_total", type="completion") > 0


def test_codex_gets_a_reply_from_real_ollama(start, ollama, tmp_path):
    codex, pool = start(Codex, ollama, "smol-tools", options={"temperature": 0, "num_predict": 200})
    (tmp_path / "brief.md").write_text("Answer in one short sentence.")
    brief = (
        *("-c", f"model_instructions_file='{tmp_path}/brief.md'", "-c", "skills.include_instructions=false"),
        *("-c", "include_permissions_instructions=false", "-c", "include_environment_context=false"),
        *("--disable", "multi_agent", "--disable", "goals", "--disable", "shell_tool"),
    )
    events = codex.ask("What is the capital of France?", *brief)
    assert last_message(events)
    assert events[-1]["usage"]["input_tokens"] == pool.metric("corral_tokens_total", type="prompt") > 0


def test_claude_code_is_read_whole_and_compacts_at_the_limit(start, server):
    claude, pool = start(ClaudeCode, server, "m")
    assert claude.ask("Hello")[-1]["result"].strip() == ANSWER
    room = LIMIT - read_whole(server)
    assert room < LIMIT - 8192

    for _ in range(2):
        events = claude.ask(words(room * 6 // 10))
    assert pool.metric("corral_refusals_total", cause="prompt_too_long")
    assert "compact_boundary" in [event.get("subtype") for event in events], events
    assert events[-1]["result"].strip() == ANSWER

    assert claude.ask(words(LIMIT))[-1]["terminal_reason"] == "prompt_too_long"
    assert read_whole(server) <= LIMIT


def test_codex_is_read_whole_and_compacts_after_the_limit(start, server):
    codex, _ = start(Codex, server, "m")
    assert last_message(codex.ask("Hello")) == ANSWER
    assert read_whole(server) > 8192

    failure = codex.ask(words(LIMIT))[-1]
    assert "ran out of room in the model's context window" in failure["error"]["message"]
    assert last_message(codex.ask("Go on")) == ANSWER
    assert read_whole(server) <= LIMIT


def test_codex_with_oss_needs_no_admin_key_for_its_pull(start, server):
    codex, pool = start(Codex, server, "m")
    assert last_message(codex.ask("Hello", "--oss", "--local-provider", "ollama", "-m", "coder")) == ANSWER
    assert ("/api/pull", 200) in [(line["path"], line["status"]) for line in logged(pool, 4)]
    assert "/api/pull" not in [seen.path for seen in server.seen]


def test_opencode_is_read_whole_and_knows_the_limit(start, server):
    opencode, _ = start(Opencode, server, "m")
    assert [e["part"]["text"].strip() for e in opencode.ask("Hello") if e["type"] == "text"] == [ANSWER]
    assert read_whole(server) > 4096
    errors = [event["error"]["name"] for event in opencode.ask(words(LIMIT)) if event["type"] == "error"]
    assert set(errors) == {"ContextOverflowError"}


def test_aider_is_read_whole_and_knows_the_limit(start, server):
    aider, _ = start(Aider, server, "m")
    assert ANSWER in aider.ask(words(5000))
    assert read_whole(server) > 5000
    assert "has hit a token limit" in aider.ask(words(LIMIT))
