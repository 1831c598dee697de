"""Calls that go on while a test changes the pool, and of which none may fail."""

import json
from contextlib import contextmanager

from tests.cluster.client import DetachedCall
from tests.cluster.kube import PATIENCE
from tests.cluster.pool import chat
from tests.lab.models import store
from tests.lab.processes import wait_for

EMBED = {"model": "embed", "input": "a horse"}
LONG = 80  # tokens: enough that the stream is still open when its model is paused


@contextmanager
def short_calls(*ways):
    """One embedding after another on each way, which is a client, a URL and a key."""
    loads = [DetachedCall(client, f"{url}/api/embed", EMBED, key=key, pause=0.3) for client, url, key in ways]
    try:
        for load in loads:
            load.wait_for_first_chunk()
        yield
        # The second reply from now is to a call that began after the block.
        enough = {load: max(21, len(load.so_far()) + 2) for load in loads}
        wait_for(lambda: all(len(load.so_far()) >= enough[load] for load in loads), "more calls", PATIENCE)
    finally:
        results = [load.finish() for load in loads]
    for replies in results:
        assert [reply for reply in replies if not reply.ok] == []
        assert {len(reply.json()["embeddings"][0]) for reply in replies} == {384}


@contextmanager
def open_stream(servers, client, url, key=None):
    """A chat that stays open for the block, and then must end whole. Yields the Pods that run its model."""
    stream = DetachedCall(client, f"{url}/api/chat", chat(tokens=LONG), key=key)
    stream.wait_for_first_chunk()
    with _chat_paused(servers) as held:
        yield held
        assert [reply.frames()[-1] for reply in stream.so_far()] == []
    [reply] = stream.finish()
    last = reply.frames()[-1]
    assert (last.get("done"), last.get("eval_count")) == (True, LONG), last


@contextmanager
def _chat_paused(servers):
    """Holds the chat model's streams in the namespace `servers` where they are, at no cost in CPU."""
    manifest = json.loads((store() / "manifests/registry.ollama.ai/library/smol/latest").read_text())
    [weights] = [layer["digest"] for layer in manifest["layers"] if layer["mediaType"].endswith(".model")]
    # The brackets keep the script from matching itself.
    script = f"""
    for file in $(grep -ls '[s]ha256-{weights.removeprefix("sha256:")}' /proc/[0-9]*/cmdline); do
      kill -$0 $(echo $file | cut -d / -f 3) && echo sent
    done"""
    held = [pod for pod in ("ollama-0", "ollama-1") if servers.exec(pod, "sh", "-c", script, "STOP")]
    try:
        yield held
    finally:
        for pod in held:
            servers.exec(pod, "sh", "-c", script, "CONT")
