"""Real Open WebUI as examples/open-webui sets it up: its settings, a sidecar, and its limits.

A key stands in for the ServiceAccount. The models are real, but for one that claims very long answers.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import yaml
from aiohttp import web

from tests.gateway.pools import Pool, endpoint, key, key_of, route
from tests.lab.corral import COMMANDS, Sidecar
from tests.lab.fake_ollama import FakeOllama
from tests.lab.holding_proxy import HoldingProxy
from tests.lab.ollama import Ollama
from tests.lab.open_webui import OpenWebUI, answer_of
from tests.lab.processes import run, wait_for
from tests.lab.tools import ROOT
from tests.usage.seeded import AT_NOON

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

EXAMPLE = ROOT / "examples/open-webui"
LIMITS = yaml.safe_load((EXAMPLE / "limits.yaml").read_text())["stringData"]
del LIMITS["serviceAccount"]
DAILY_BUDGET = int(LIMITS["userTokensPerDay"])
CHUNKS = 700
# Open WebUI cuts at 1,000 characters, so each such paragraph is one chunk.
PARAGRAPH = (
    "Paragraph {} of the handbook. " + "Responsibilities are communicated throughout departments. " * 9
)


def example_settings():
    manifests = yaml.safe_load_all((EXAMPLE / "open-webui.yaml").read_text())
    [deployment] = [manifest for manifest in manifests if manifest["kind"] == "Deployment"]
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    return {entry["name"]: entry["value"] for entry in container["env"]}


async def answer_at_length(request):
    """Two such answers use up a day's budget."""
    if request.path != "/api/chat":
        return None
    message = {"role": "assistant", "content": "At length."}
    counts = {"prompt_eval_count": 10, "eval_count": DAILY_BUDGET // 2}
    line = {"model": "wordy", "message": message, "done": True, "done_reason": "stop", **counts}
    return web.Response(text=json.dumps(line) + "\n", content_type="application/x-ndjson")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    workdir, settings = tmp_path_factory.mktemp("webui"), example_settings()
    with ExitStack() as exits:
        ollama = exits.enter_context(Ollama(workdir, models=["smol", "minilm"]))
        proxy = exits.enter_context(HoldingProxy(ollama.port))
        wordy = exits.enter_context(FakeOllama(models=["wordy:latest"], intercept=answer_at_length))
        manifests = [
            endpoint("real", proxy, parallel=None),
            endpoint("fake", wordy),
            route("chat", {"model": "smol", "options": {"num_predict": 4, "temperature": 0}}),
            route(settings["RAG_EMBEDDING_MODEL"], "minilm"),
            key("open-webui", **LIMITS),
            key("boss", admin="true"),
        ]
        pool = exits.enter_context(Pool(workdir, manifests, *AT_NOON, usage=True))
        (workdir / "token").write_text(key_of("open-webui"))
        sidecar = exits.enter_context(Sidecar(workdir, pool.url, "--token-file", "token"))
        webui = exits.enter_context(
            OpenWebUI(workdir, settings | {"OLLAMA_BASE_URL": sidecar.url}).start(400)
        )
        people = {name: webui.add_account(name) for name in ("ann", "bob", "cy", "dee")}
        yield SimpleNamespace(pool=pool, proxy=proxy, webui=webui, **people)


def corral_usage(lab, *flags):
    command = [COMMANDS / "corral", "usage", "--admin-url", lab.pool.admin_url, "--by", "user", *flags]
    return run(command, env={"CORRAL_ADMIN_KEY": key_of("boss")})


def usage_by_user(lab):
    return {row["user"]: row for row in json.loads(corral_usage(lab, "--json"))["rows"]}


def requests_since(lab, before):
    now = {
        user: row["requests"] - before.get(user, {}).get("requests", 0)
        for user, row in usage_by_user(lab).items()
    }
    return {user: count for user, count in now.items() if count}


def test_each_account_shows_in_the_usage_after_a_restart(lab):
    before = usage_by_user(lab)
    for account in (lab.ann, lab.bob, lab.cy):
        assert answer_of(account.chat("chat:latest", "Hello"))
    title = {"model": "chat:latest", "messages": [{"role": "user", "content": "Hello"}]}
    lab.cy.post("/api/v1/tasks/title/completions", json=title).raise_for_status()

    lab.pool.stop(60)
    lab.pool.start()

    assert requests_since(lab, before) == {lab.ann.email: 1, lab.bob.email: 1, lab.cy.email: 2}
    table = corral_usage(lab)
    for account in (lab.ann, lab.bob, lab.cy):
        assert re.search(rf"^{account.email} +[1-9][\d,]* +[1-9][\d,]* +[1-9]", table, re.M), table


def test_an_upload_completes_and_anothers_search_waits_for_two_embeddings_at_most(lab):
    def open_requests():
        return lab.pool.metric("corral_inflight_requests") + lab.pool.metric("corral_queue_depth")

    before = usage_by_user(lab)
    notes = lab.bob.upload("The key to the stable is under the trough.")
    with ThreadPoolExecutor() as threads:
        with lab.proxy.delaying("of the handbook") as sent:
            upload = threads.submit(lab.ann.upload, "\n\n".join(map(PARAGRAPH.format, range(CHUNKS))))
            wait_for(lambda: upload.done() or open_requests() == CHUNKS, "every chunk to wait", 200)
            search = threads.submit(lab.bob.search, notes, "Where is the key?")
            wait_for(lambda: search.done() or open_requests() == CHUNKS + 1, "the search to wait", 60)
        assert search.result() == ["The key to the stable is under the trough."]
        handbook = upload.result()

    earlier, found, _ = b"".join(sent).partition(b"Where is the key?")
    assert found and 1 <= earlier.count(b"of the handbook") <= 2
    chunks = lab.webui.stored_chunks(handbook)
    assert len(set(chunks)) == CHUNKS
    assert lab.ann.search(handbook, "handbook")[0] in chunks
    assert requests_since(lab, before) == {lab.ann.email: CHUNKS + 1, lab.bob.email: 2}


def test_one_account_runs_out_of_budget_and_the_others_go_on(lab):
    for _ in range(2):
        assert answer_of(lab.dee.chat("wordy:latest", "Tell me everything")) == "At length."
    profile = {"name": "ann", "email": lab.ann.email, "profile_image_url": "/user.png"}
    assert lab.dee.post("/api/v1/auths/update/profile", json=profile).json()["name"] == "ann"

    refusal = lab.dee.chat("chat:latest", "Hello")
    assert refusal.is_error
    assert f"budget of {DAILY_BUDGET} tokens a day (userTokensPerDay); it resets at" in refusal.text
    for account in (lab.ann, lab.bob):
        assert answer_of(account.chat("chat:latest", "Hello"))
