"""Servers whose streams fail in turn, and what a client makes of a stream."""

import json
import re
from contextlib import contextmanager

import pytest

from tests.gateway.pools import Pool, endpoint
from tests.gateway.prompts import body
from tests.lab.fake_ollama import FakeOllama, Runners, Script, Template, Writer
from tests.lab.processes import wait_for
from tests.telemetry.observing import series

QUESTION = "What do horses eat?"
WRITERS = {
    "m:latest": Writer(),
    "closed:latest": Writer(template=Template(leaves_open=False)),
    "thinks:latest": Writer(template=Template(opens_thinking="model")),
    "prompted:latest": Writer(template=Template(opens_thinking="prompt")),
    "calls:latest": Writer(calls="weather"),
    "bare:latest": Writer(
        text='Say # {"name": "weather", "arguments": {}} to #', template=Template(tool_tag="")
    ),
    "agent:latest": Writer(calls="weather", template=Template(opens_thinking="model")),
}
_VARYING = re.compile(r"created(_at)?|completed_at|\w+_duration|prompt_eval_cached_count|\w+_tokens_details")


class Faults(list):
    """A `script_for` that gives each stream the next of these faults, whichever server has it."""

    def __call__(self, request):
        return Script(fault=self.pop(0)) if self and request.get("stream") is not False else None


def writing(faults, **fields):
    """The fields of a fake that has all the writers loaded."""
    models = {"models": [*WRITERS], "loaded": [*WRITERS], "writers": WRITERS}
    return models | {"runners": Runners(default_context=4096), "script_for": faults} | fields


@contextmanager
def two_servers(workdir, *manifests, **options):
    """A pool that prefers its server `a` to `b`. It has their `faults`."""
    faults = Faults()
    with (
        FakeOllama(**writing(faults)) as a,
        FakeOllama(**writing(faults)) as b,
        Pool(workdir, [endpoint("a", a), endpoint("b", b, priority=1), *manifests], **options) as pool,
    ):
        pool.faults, pool.servers = faults, (a, b)
        yield pool


def mostly_slow(cases):
    """The cases of a test, of which the quick tier has only the first."""
    first, *others = cases
    return [first, *(pytest.param(case, marks=pytest.mark.slow) for case in others)]


def ask(pool, path="/api/chat", model="m", text=QUESTION, headers=None, **fields):
    request = body(path, text, model, **{"stream": True} | fields)
    return pool.http.post(path, json=request, headers=headers)


def streams(server):
    """The requests that a server was asked to stream."""
    return [seen for seen in server.seen if seen.body.get("stream") is not False]


@contextmanager
def counting(pool, name="corral_resumes_total", label="outcome"):
    """Gives a dict, which in the end has what each value of the label has gained."""
    before, gained = series(pool), {}
    yield gained
    for (sample, labels), value in series(pool).items():
        if sample == name and (more := value - before.get((sample, labels), 0)):
            gained[dict(labels)[label]] = gained.get(dict(labels)[label], 0) + more


def wait_until_idle(pool):
    gauges = "corral_inflight_requests", "corral_queue_depth"
    wait_for(lambda: not any(map(pool.metric, gauges)), "every slot to be free")


def frames(stream):
    """A stream's frames, without what differs between two runs. Ids are numbered as they appear."""
    ids = {}

    def steady(fields):
        if "cache_read_input_tokens" in fields:
            fields["input_tokens"] += fields.pop("cache_read_input_tokens")
        for name in fields.keys() & {"id", "item_id", "call_id", "session_id"}:
            fields[name] = ids.setdefault(fields[name], len(ids))
        return {name: value for name, value in fields.items() if not _VARYING.fullmatch(name)}

    texts = (line.removeprefix("data: ") for line in stream.split("\n") if line and line[0] != ":")
    found = [json.loads(text, object_hook=steady) if text[0] == "{" else text for text in texts]
    return [frame for frame in found if not _is_blank(frame)]


def _is_blank(frame):
    """Whether this is a line of /api/generate for a token that the thinking parser has kept."""
    return (
        isinstance(frame, dict) and frame.get("response") == "" and not (frame["done"] or "thinking" in frame)
    )


def said(lines):
    """The thinking and the text in frames of Ollama's dialect."""
    parts = [line.get("message", line) for line in lines]
    thinking = "".join(part.get("thinking", "") for part in parts)
    return thinking, "".join(part.get("content") or part.get("response", "") for part in parts)


def error_of(cut, whole):
    """The error in which these frames end, after some of the whole answer's and no others."""
    *start, last = cut
    assert start == whole[: len(start)] != []
    return last["error"]
