"""The cases, in families that share an input and its usual size."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks.common.bodies import Prompt
from benchmarks.common.canned import MODEL, OPENAI_MODEL
from benchmarks.interfaces import calls
from benchmarks.interfaces.calls import Call, Port
from benchmarks.interfaces.inputs import Inputs
from benchmarks.interfaces.site import KEYS_PER_SERVER, METERED_KEY, PEOPLE_PER_SERVER
from benchmarks.interfaces.upstream import (
    CHAT_ALIAS,
    CUT_MODEL,
    EMBEDDER,
    EMBEDDER_ALIAS,
    SPREAD_EMBEDDER,
    Upstream,
)

Build = Callable[[Inputs, Upstream, int], Call]  # for a size


@dataclass(frozen=True)
class Case:
    label: str
    build: Build | None  # None does nothing
    twin: str = ""  # the case of its family that does the same work plainly
    routed: str = ""  # the case of its family that vllm-router is given for comparison


class Family(NamedTuple):
    title: str
    size: int
    unit: Callable[[int], str]
    cases: dict[str, Case]
    clients: int = 1  # that call at once while CPU is measured


def _bytes(size: int) -> str:
    return f"{size / 1e6:g} MB" if size >= 1e6 else f"{size / 1e3:g} kB"


def _changed(case: Case, label: str, **changes: object) -> Case:
    """A case that differs from its family's plain one by these fields of its call."""

    def build(inputs: Inputs, upstream: Upstream, size: int) -> Call:
        assert case.build
        return replace(case.build(inputs, upstream, size), **changes)  # type: ignore[arg-type]

    return replace(case, label=label, build=build, twin="api")


def _generations(ask: Callable[[Inputs, int], tuple[Prompt, int]], *names: str) -> dict[str, Case]:
    """The ways to have one prompt answered: the usual ones, and those named. `ask` also gives the tokens."""

    def case(label: str, path: str, model: str, twin: str = "") -> Case:
        def build(inputs: Inputs, _: Upstream, size: int) -> Call:
            return calls.generation(path, model, *ask(inputs, size))

        return Case(f"`{path}`{label}", build, twin, "openai")

    plain = case("", "/api/chat", MODEL)
    usual = {
        "api": plain,
        "openai": case(" to an OpenAI-style server", "/v1/chat/completions", OPENAI_MODEL),
        "completions": case(", translated", "/v1/chat/completions", MODEL, "api"),
        "messages": case(", translated", "/v1/messages", MODEL, "api"),
        "responses": case(", translated", "/v1/responses", MODEL, "api"),
        "api-to-openai": case(", translated", "/api/chat", OPENAI_MODEL, "openai"),
        "sidecar": _changed(plain, "`/api/chat` through a sidecar", port="sidecar"),
    }
    others = {
        "generate": case("", "/api/generate", MODEL),
        "alias": case(" by an alias", "/api/chat", CHAT_ALIAS, "api"),
        "budgets": _changed(plain, "`/api/chat` with budgets and a person", key=METERED_KEY),
        "turn": replace(case(", which stores the turn", "/v1/chat", MODEL, "api"), routed=""),
        "resumed": replace(case(", cut and resumed", "/api/chat", CUT_MODEL, "api"), routed=""),
    }
    return usual | {name: others[name] for name in names}


def _long_texts() -> dict[str, Case]:
    """Only the ways that differ, as each call takes long."""
    cases = _generations(lambda inputs, size: (inputs.document(size), 0))
    return {name: cases[name] for name in ("api", "openai", "completions", "api-to-openai")}


def _embeddings() -> dict[str, Case]:
    def case(label: str, path: str, model: str, twin: str = "", in_base64: bool = False) -> Case:
        def build(inputs: Inputs, upstream: Upstream, size: int) -> Call:
            return calls.embedding(path, model, inputs.texts(size - 1), upstream, in_base64)

        return Case(f"`{path}`{label}", build, twin, "openai")

    split = case("", "/api/embed", SPREAD_EMBEDDER)
    return {
        "api": case("", "/api/embed", EMBEDDER),
        "openai": case(" to an OpenAI-style server", "/v1/embeddings", OPENAI_MODEL),
        "alias": case(" by an alias", "/api/embed", EMBEDDER_ALIAS, "api"),
        "translated": case(", translated", "/v1/embeddings", EMBEDDER, "api"),
        "base64": case(", translated to base64", "/v1/embeddings", EMBEDDER, "api", in_base64=True),
        "api-to-openai": case(", translated", "/api/embed", OPENAI_MODEL, "openai"),
        "split": _changed(split, "`/api/embed`, split over four servers", requests=2),
    }


def _reading(path: str, word: str, per_server: float = 0, port: Port = "client", **more: str) -> Case:
    def build(_: Inputs, __: Upstream, servers: int) -> Call:
        return calls.reading(path, word, max(int(per_server * servers), 1), port, **more)

    return Case(f"`{path}`", build)


FLEET = "pool"  # the family whose size is that of the pool
FAMILIES = {
    "chat": Family(
        "A short chat",
        1000,
        _bytes,
        _generations(lambda inputs, size: (inputs.chat(size), 0), "generate", "alias", "budgets", "turn"),
        clients=32,  # for one at a time, waking up would cost more than the call
    ),
    "image": Family(
        "A chat with an image", 5_000_000, _bytes, _generations(lambda inputs, size: (inputs.image(size), 0))
    ),
    "prompt": Family(
        "An agent's prompt",
        400_000,
        lambda size: f"{_bytes(size)}, {size // 10_000} tools",
        _generations(lambda inputs, size: (inputs.agent(size), 0)),
    ),
    "text": Family("A long text", 5_000_000, _bytes, _long_texts()),
    "stream": Family(
        "A long stream",
        4000,
        "{:,} chunks".format,
        _generations(lambda inputs, size: (inputs.chat(1000), size), "alias", "turn", "resumed"),
    ),
    "embed": Family("Embeddings", 1000, "{:,} texts".format, _embeddings()),
    "agent": Family(
        "An agent's run",
        2,
        "{} tool calls".format,
        {"run": Case("`/v1/agent/run`", lambda inputs, _, steps: calls.agent_run(inputs, steps))},
    ),
    FLEET: Family(
        "A large pool",
        20,
        lambda size: f"{size} servers, {size * KEYS_PER_SERVER:g} keys",
        {
            "idle": Case("A second of doing nothing", None),
            "metrics": _reading("/metrics", 'key="key-', KEYS_PER_SERVER, "admin"),
            "tags": _reading("/api/tags", '"model-'),
            "ps": _reading("/api/ps", '"fleet:latest"'),
            "models": _reading("/v1/models", '"model-'),
            "status": _reading("/status", '"state"', 1, "admin"),
            "find": _reading("/status?find=person-1", '"person-1', 0, "admin"),
            "usage": _reading("/usage?by=user,model", '"person-', PEOPLE_PER_SERVER, "admin"),
            "own-usage": _reading("/v1/usage", '"requests"', key=METERED_KEY),
        },
    ),
}
NAMES = [f"{family}-{case}" for family in FAMILIES for case in FAMILIES[family].cases]
