"""Every way in which a request can end, each as a function that makes one such request."""

import gzip
import json
import select
import socket
import threading
from dataclasses import dataclass
from functools import partial

from tests.gateway import raw
from tests.gateway.pools import HELLO, bearer, endpoint, key, route
from tests.lab.fake_ollama import FakeOllama, Fault, Script, Writer
from tests.lab.processes import wait_for

SCRIPTS = {
    "m:latest": Script(),
    "endless:latest": Script(gate=threading.Event()),
    "busy:latest": Script(gate=threading.Event()),
    "cut:latest": Script(ending="cut"),
    "hung:latest": Script(delay=3600),
    "broken:latest": Script(status=500),
    "picky:latest": Script(status=400),
    "short:latest": Script(status=400, error="the input length exceeds the context length"),
    "small:latest": Script(status=500, error="cudaMalloc failed: out of memory"),
    "crashing:latest": Script(status=500, error="model runner has unexpectedly stopped"),
    "wordy:latest": Script(tokens=200, text=lambda _: "x" * 100_000),
    "embed:latest": Script(),
    "flood:latest": Script(tokens=10**6, text=lambda _: "x" * 100_000),
}
# Their answers can be resumed. That of `long` is more than its context holds.
WRITERS = dict.fromkeys(["resumed:latest", "doomed:latest", "paused:latest"], Writer())
WRITERS["long:latest"] = Writer(text="7" * 4200)
IS_PAUSED = threading.Event()
# What the part of a batch that has this text gets.
LAST_TEXTS = {"refused": Script(status=400), "fails": Script(status=500)}
BODY_LIMIT_MIB = 8


def _script_for(body):
    """Only the checks of `crashing` pass, and those of `picky` take long. A body may name its `fault`."""
    if body.get("messages") == [{"role": "user", "content": "Hi"}]:
        is_sound = body["model"].startswith("crashing") and "format" not in body
        return Script() if is_sound else Script(delay=2) if body["model"].startswith("picky") else None
    if body["model"].startswith("paused") and "_debug_render_only" in body:
        IS_PAUSED.set()
        return SCRIPTS["hung:latest"]
    if body["model"].startswith(("resumed", "doomed", "paused")):
        is_cut = "messages" in body or body["model"].startswith("doomed")  # the rest has a raw prompt
        return Script(fault=Fault(lines=2) if is_cut else None)
    if body["model"].startswith("embed"):
        # A batch is split at this speed, even if the gateway puts the most that it can down to `busy`.
        return LAST_TEXTS.get(body["input"][-1], Script(delay=len(body["input"]) / 4))
    if body.get("fault") == "too long" and not body["truncate"]:
        return SCRIPTS["short:latest"]
    return SCRIPTS["broken:latest"] if body.get("fault") == "unknown" else None


def server():
    models = [*SCRIPTS, *WRITERS]
    return FakeOllama(models=models, loaded=models, scripts=SCRIPTS, writers=WRITERS, script_for=_script_for)


def manifests(ollama):
    return [
        endpoint("a", ollama, parallel=1),
        route("orphan", "absent"),
        route("full", "busy", queue={"maxLength": 0}),
        route("hasty", "busy", timeouts={"queue": "50ms"}),
        route("impatient", "hung", timeouts={"firstByte": "50ms"}),
        route("strict", "flood", timeouts={"idle": "200ms"}),
        key("ann", admin="true"),
        key("poor", tokensPerMinute="1"),
        key("single", maxConcurrent="1"),
    ]


@dataclass
class Caller:
    """Makes requests whose bodies are padded to about `size` bytes."""

    port: int
    waiting: object  # a function: how many requests wait for a slot
    size: int = 0

    def prepare(self):
        """Spends the quota of the key `poor`, and returns the connection that holds `busy`'s one slot.

        That request also takes the one place of the key `single`.
        """
        with self.send("m", who="poor") as connection:
            assert raw.read_reply(connection)[0] == 200
        holder = self.send("busy", who="single")
        assert holder.recv(12) == b"HTTP/1.1 200"
        return holder

    def body(self, model, path="/api/chat", **fields):
        if path in ("/v1/chat", "/v1/agent/run"):
            return json.dumps({"model": model, "input": "Hello", **fields}).encode() + b" " * self.size
        return json.dumps({"model": model, "messages": HELLO, "padding": "x" * self.size, **fields}).encode()

    def send(self, model, path="/api/chat", who="ann", **fields):
        return raw.send(self.port, path, self.body(model, path, **fields), bearer(who))


def answered(caller, *args, **fields):
    with caller.send(*args, **fields) as connection:
        raw.read_reply(connection)


def answered_raw(caller, path, body, headers=None, method="POST"):
    with raw.send(caller.port, path, body(caller), bearer("ann") | (headers or {}), method) as connection:
        raw.read_reply(connection)


def reset_after_the_answer(caller):
    connection = caller.send("m", who="nobody")
    raw.read_reply(connection)
    raw.reset(connection)


def left_mid_stream(caller, leave, path="/api/chat"):
    connection = caller.send("endless", path, stream=True)
    assert connection.recv(2**16).startswith(b"HTTP/1.1 200")
    leave(connection)


def left_during_the_pause(caller, path="/api/chat"):
    IS_PAUSED.clear()
    with caller.send("paused", path, stream=True):
        wait_for(IS_PAUSED.is_set, "the gateway to ask for the prompt")


def left_while_queued(caller, leave, path="/api/chat", model="busy", who="ann"):
    connection = caller.send(model, path, who)
    wait_for(caller.waiting, "the request to wait")
    leave(connection)
    wait_for(lambda: not caller.waiting(), "the request to leave the queue")


def left_before_the_reply(caller, model, **fields):
    with caller.send(model, **fields) as connection:
        select.select([connection], [], [], 0.3)


def left_mid_upload(caller):
    with raw.connect(caller.port) as connection:
        connection.sendall(raw.head("/api/chat", caller.size + 9, bearer("ann")) + b" " * caller.size)


def broken_chunk(caller):
    with raw.connect(caller.port) as connection:
        connection.sendall(
            raw.head("/api/chat", None, bearer("ann") | {"Transfer-Encoding": "chunked"}) + b"z\r\n"
        )
        assert raw.read_reply(connection)[0] == 400


def left_during_a_plain_reply(caller):
    with caller.send("wordy", stream=False) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"


def stopped_reading(caller):
    with caller.send("strict") as connection, caller.send("strict") as next_in_line:
        assert (
            next_in_line.recv(12, socket.MSG_PEEK) == connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        )


def batch(last):
    return {"model": "embed", "path": "/api/embed", "input": ["word " * 100] * 12 + [last]}


def _form(caller):
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    return part + b"x" * caller.size + b"\r\n--b--\r\n"


def _raw(path, body, headers=None, method="POST"):
    return partial(answered_raw, path=path, body=body, headers=headers, method=method)


close = socket.socket.close
left_before_its_turn = partial(left_while_queued, model="m", who="single")
FORM = {"Content-Type": "multipart/form-data; boundary=b"}
GZIP = {"Content-Encoding": "gzip"}

# How to cause each, and the path and the statuses that it is recorded with.
ENDINGS = {
    "streamed": (partial(answered, model="m"), "/api/chat", [200]),
    "plain": (partial(answered, model="m", path="/v1/chat/completions"), "/v1/chat/completions", [200]),
    "compressed": (_raw("/api/chat", lambda c: gzip.compress(c.body("m"), 1), GZIP), "/api/chat", [200]),
    "not gzip": (_raw("/api/chat", lambda c: gzip.compress(c.body("m"), 0)[:-9], GZIP), "/api/chat", [400]),
    "not JSON": (_raw("/api/chat", lambda c: c.body("m")[:-1]), "/api/chat", [400]),
    "too deep": (_raw("/api/chat", lambda c: c.body("m")[:-1] + b',"a":' + b"[" * 999), "/api/chat", [400]),
    "bad form": (_raw("/v1/audio/transcriptions", _form, FORM), "/v1/audio/transcriptions", [400]),
    "too large": (_raw("/api/chat", lambda c: b" " * (BODY_LIMIT_MIB * 2**20 + 1)), "/api/chat", [413]),
    "wrong key": (partial(answered, model="m", who="nobody"), "/api/chat", [401]),
    "reset after a refusal": (reset_after_the_answer, "/api/chat", [401]),
    "unknown model": (partial(answered, model="absent"), "/api/chat", [404]),
    "over quota": (partial(answered, model="m", who="poor"), "/api/chat", [429]),
    "unavailable": (partial(answered, model="orphan"), "/api/chat", [503]),
    "queue full": (partial(answered, model="full"), "/api/chat", [503]),
    "queue timeout": (partial(answered, model="hasty"), "/api/chat", [503]),
    "key's queue full": (partial(answered, model="full", who="single"), "/api/chat", [503]),
    "key's queue timeout": (partial(answered, model="hasty", who="single"), "/api/chat", [503]),
    "closed before its turn": (partial(left_before_its_turn, leave=close), "/api/chat", [499]),
    "reset before its turn": (partial(left_before_its_turn, leave=raw.reset), "/api/chat", [499]),
    "chat left before its turn": (
        partial(left_before_its_turn, leave=close, path="/v1/chat"),
        "/v1/chat",
        [499],
    ),
    "server refuses": (partial(answered, model="picky"), "/api/chat", [400]),
    "server fails": (partial(answered, model="broken"), "/api/chat", [500]),
    "prompt too long": (partial(answered, model="short"), "/api/chat", [400]),
    "prompt cut": (partial(answered, model="m", fault="too long", truncate=True), "/api/chat", [200]),
    "out of memory": (partial(answered, model="small", options={"num_gpu": 99}), "/api/chat", [400]),
    "prompt crashes": (partial(answered, model="crashing"), "/api/chat", [500]),
    "schema crashes": (partial(answered, model="crashing", format={"type": "string"}), "/api/chat", [400]),
    "schema held": (partial(answered, model="crashing", format={"type": "string"}), "/api/chat", [400]),
    "left during a check": (
        partial(left_before_the_reply, model="picky", fault="unknown"),
        "/api/chat",
        [499],
    ),
    "server hangs": (partial(answered, model="impatient"), "/api/chat", [504]),
    "stream cut": (partial(answered, model="cut"), "/api/chat", [502]),
    "resumed": (partial(answered, model="resumed"), "/api/chat", [200]),
    "cut three times": (partial(answered, model="doomed"), "/api/chat", [502]),
    "cut with a format": (partial(answered, model="resumed", format="json"), "/api/chat", [502]),
    "context grown": (partial(answered, model="long"), "/api/chat", [200]),
    "context full": (partial(answered, model="long", format="json"), "/api/chat", [200]),
    "left during the pause": (left_during_the_pause, "/api/chat", [499]),
    "closed mid-stream": (partial(left_mid_stream, leave=close), "/api/chat", [499]),
    "reset mid-stream": (partial(left_mid_stream, leave=raw.reset), "/api/chat", [499]),
    "closed while queued": (partial(left_while_queued, leave=close), "/api/chat", [499]),
    "reset while queued": (partial(left_while_queued, leave=raw.reset), "/api/chat", [499]),
    "left mid-upload": (left_mid_upload, "/api/chat", [499]),
    "broken chunk": (broken_chunk, "/api/chat", [400]),
    "left during a plain reply": (left_during_a_plain_reply, "/api/chat", [499]),
    "stopped reading": (stopped_reading, "/api/chat", [408, 499]),
    "batch": (partial(answered, **batch("fine")), "/api/embed", [200]),
    "batch refused": (partial(answered, **batch("refused")), "/api/embed", [400]),
    "batch fails": (partial(answered, **batch("fails")), "/api/embed", [500]),
    "batch left": (partial(left_before_the_reply, **batch("fine")), "/api/embed", [499]),
    "turn": (partial(answered, model="m", path="/v1/chat", stream=True), "/v1/chat", [200]),
    "turn with a wrong key": (partial(answered, model="m", path="/v1/chat", who="nobody"), "/v1/chat", [401]),
    "turn with a bad field": (partial(answered, model="m", path="/v1/chat", what=1), "/v1/chat", [400]),
    "turn of no chat": (
        partial(answered, model="m", path="/v1/chat", session_id="0" * 32),
        "/v1/chat",
        [404],
    ),
    "turn over quota": (partial(answered, model="m", path="/v1/chat", who="poor"), "/v1/chat", [429]),
    "turn too long": (partial(answered, model="short", path="/v1/chat"), "/v1/chat", [400]),
    "turn cut": (partial(answered, model="cut", path="/v1/chat", stream=True), "/v1/chat", [502]),
    "turn resumed": (partial(answered, model="resumed", path="/v1/chat", stream=True), "/v1/chat", [200]),
    "turn left during the pause": (partial(left_during_the_pause, path="/v1/chat"), "/v1/chat", [499]),
    "turn left": (partial(left_mid_stream, leave=raw.reset, path="/v1/chat"), "/v1/chat", [499]),
    "run left while queued": (
        partial(left_while_queued, leave=close, path="/v1/agent/run"),
        "/v1/agent/run",
        [499],
    ),
    "counted": (
        partial(answered, model="m", path="/v1/messages/count_tokens"),
        "/v1/messages/count_tokens",
        [200],
    ),
    "create refused": (partial(answered, model="new", path="/api/create"), "/api/create", [400]),
    "listing": (_raw("/api/tags", lambda c: b"", method="GET"), "/api/tags", [200]),
    "no such chat": (_raw("/v1/sessions/x", lambda c: b"", method="DELETE"), "/v1/sessions/{id}", [404]),
    "no such route": (partial(answered, model="m", path="/nowhere"), "(other)", [404]),
    "wrong method": (_raw("/api/chat", lambda c: c.body("m"), method="PUT"), "/api/chat", [405]),
}
