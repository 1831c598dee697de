"""Every example, as the page shows it, goes through a shell and curl to a real Ollama."""

import html
import json
import os
import re
import subprocess
import wave
from hashlib import sha256

import jsonschema_rs
import pytest

from corral_gateway.reference import curl
from corral_gateway.reference.document import document, entries
from corral_gateway.reference.entry import EVENTS, EXAMPLE_MODEL, FILE, JSON, LINES
from tests.reference.conftest import KEY

DOCUMENT = document()
ENTRIES = [entry for _, entry in entries()]
# Speech streams events by another field than `stream`, and the lab has no server that does.
STREAMING = [
    entry
    for entry in ENTRIES
    if entry.body_type == JSON and {EVENTS, LINES} & entry.replies.keys() and entry.path != "/v1/audio/speech"
]


def name_of(entry):
    return f"{entry.method} {entry.path}"


def operation_of(entry):
    return DOCUMENT["paths"][entry.path][entry.method.lower()]


def check(value, shape):
    jsonschema_rs.validate(shape | {"components": DOCUMENT["components"]}, value)


def pulled_from_loopback(entry, stack):
    return entry.example | ({"model": stack.pullable, "insecure": True} if entry.path == "/api/pull" else {})


@pytest.mark.parametrize("entry", ENTRIES, ids=name_of)
def test_the_example_works(stack, tmp_path, entry):
    operation = operation_of(entry)
    command = operation["x-codeSamples"][0]["source"].replace(curl.ADDRESS, stack.gateway.url)
    if entry.method != "HEAD":
        shown = re.search(
            f'id="{operation["operationId"]}".*?<pre>(.*?)</pre>', stack.http.get("/api/").text, re.S
        )
        command = html.unescape(shown[1])
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "KEY": KEY}
    if "$SID" in command:
        environment["SID"] = stack.http.post("/v1/chat", json={"input": "Hello"}).json()["session_id"]
    if entry.path == "/api/pull":
        command = command.replace(json.dumps(entry.example), json.dumps(pulled_from_loopback(entry, stack)))
        assert stack.pullable in command
    if entry.path == "/api/delete":
        stack.http.post("/api/copy", json={"source": EXAMPLE_MODEL, "destination": entry.example["model"]})
    (tmp_path / "model.gguf").write_text(entry.method)
    if entry.method == "HEAD" and "{digest}" in entry.path:
        stack.http.post(entry.path.format(digest=f"sha256:{sha256(b'HEAD').hexdigest()}"), content="HEAD")
    with wave.open(str(tmp_path / "speech.wav"), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(3200))

    script = command + " -sS -w '%{stderr}%{http_code} %{content_type}'"
    done = subprocess.run(
        ["sh", "-c", script], cwd=tmp_path, env=environment, capture_output=True, errors="replace"
    )

    assert done.returncode == 0, done.stderr
    status, _, media = done.stderr.partition(";")[0].partition(" ")
    assert int(status) == (entry.status or 501), done.stdout
    contents = operation["responses"][status].get("content")
    if contents:
        described = contents.get(media) or contents[media.partition("/")[0] + "/*"]
        check(json.loads(done.stdout) if media == JSON else done.stdout, described["schema"])
    elif entry.method != "HEAD":
        assert done.stdout == ""
    if entry.body and entry.body_type != FILE:
        check(entry.example, operation["requestBody"]["content"][entry.body_type]["schema"])


@pytest.mark.parametrize("entry", STREAMING, ids=name_of)
def test_the_example_streams_as_described(stack, entry):
    reply = stack.http.post(entry.path, json=pulled_from_loopback(entry, stack) | {"stream": True})
    media = reply.raise_for_status().headers["content-type"].partition(";")[0]
    shape = operation_of(entry)["responses"]["200"]["content"][media]["itemSchema"]
    if media == LINES:
        items = [json.loads(line) for line in reply.text.splitlines()]
    else:
        events = (dict(re.findall(r"^(event|data): (.*)", frame, re.M)) for frame in reply.text.split("\n\n"))
        items = [event if event["data"] == "[DONE]" else parsed(event) for event in events if event]
        shape = with_parsed_data(shape)
    assert len(items) > (0 if "/images/" in entry.path else 1)
    assert '"error":{' not in reply.text and '"error":"' not in reply.text
    for item in items:
        check(item, shape)


def parsed(event):
    return event | {"data": json.loads(event["data"])}


def with_parsed_data(shape):
    """Validators take `contentSchema` as a remark, so it is put in the place of its text."""
    if "anyOf" in shape:
        return {"anyOf": [with_parsed_data(option) for option in shape["anyOf"]]}
    data = shape["properties"]["data"]
    return shape | {"properties": shape["properties"] | {"data": data.get("contentSchema", data)}}
