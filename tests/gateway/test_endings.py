"""However a request ends, it is recorded once, and its memory is freed at once."""

import asyncio
import gc
from collections import Counter
from contextlib import aclosing

import psutil
import pytest
import uvloop
import yaml

from corral_gateway.app.client_app import ClientApp
from corral_gateway.app.gateway import Gateway
from corral_gateway.config.settings import Settings
from corral_gateway.http.server import Server, listen
from tests.gateway import endings
from tests.gateway.endings import ENDINGS, Caller
from tests.gateway.pools import Pool
from tests.lab.processes import wait_for
from tests.telemetry.observing import logged

MIB = 2**20


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    limit = "--max-body-mib", str(endings.BODY_LIMIT_MIB)
    with (
        endings.server() as ollama,
        Pool(tmp_path_factory.mktemp("endings"), endings.manifests(ollama), *limit, sessions=True) as pool,
    ):
        pool.ollama = ollama
        pool.caller = lambda size=0: Caller(pool.port, lambda: pool.metric("corral_queue_depth"), size)
        with pool.caller().prepare():
            yield pool


@pytest.mark.parametrize("name", ENDINGS)
def test_a_request_is_recorded_once_as_its_client_saw_it(pool, name):
    cause, path, statuses = ENDINGS[name]
    before = int(pool.metric("corral_requests_total"))
    alike = [pool.metric("corral_requests_total", path=path, status=str(status)) for status in statuses]
    cause(pool.caller())
    lines = logged(pool, before + len(statuses))[before:]
    assert [(line["path"], line["status"]) for line in lines] == [(path, status) for status in statuses]
    assert pool.metric("corral_requests_total") == before + len(statuses)
    for status, count in zip(statuses, alike, strict=True):
        assert pool.metric("corral_requests_total", path=path, status=str(status)) == count + 1


def test_the_batches_among_the_endings_are_split(pool):
    pool.ollama.seen.clear()
    endings.answered(pool.caller(), **endings.batch("fine"))
    assert len(pool.ollama.seen) > 1


@pytest.mark.parametrize(
    "name",
    [
        "over quota",
        "queue full",
        "stream cut",
        "reset mid-stream",
        "turn over quota",
        "reset before its turn",
        pytest.param("resumed", marks=pytest.mark.slow),
        pytest.param("left during the pause", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_large_requests_leave_no_memory_behind(pool, name):
    cause, caller = ENDINGS[name][0], pool.caller(6_000_000)
    cause(caller)
    before = psutil.Process(pool.pid).memory_info().rss
    for _ in range(20):
        cause(caller)
        pool.ollama.seen.clear()
    assert psutil.Process(pool.pid).memory_info().rss < before + 60 * MIB


def _request_objects():
    """The living objects that belong to one request or connection."""
    kinds = {"HttpExchange", "Job", "JobTicket", "ParsedRequest", "RequestResponseCycle", "ClientTransport"}
    kinds |= {"LimitedProtocol", "FormParser", "BodyReader", "SlowReply", "Batch", "_PartSink"}
    kinds |= {"_Waiter", "HeldBody", "Transcript", "Resumption", "Outage", "OllamaAnswer", "OllamaSplice"}
    found = Counter(type(each).__name__ for each in gc.get_objects())
    return Counter({kind: found[kind] for kind in kinds})


def test_no_ending_needs_the_cycle_collector(tmp_path):
    async def leaks():
        gateway = Gateway(settings)
        async with aclosing(gateway):
            await gateway.inventory.first_probes()
            listener, server = listen("127.0.0.1", 0, ""), Server(ClientApp(gateway))
            serving = asyncio.create_task(server.serve([listener]))
            caller = Caller(
                listener.getsockname()[1],
                lambda: gateway.dispatcher.scheduler.queues.all or gateway.admission.lengths(),
                200_000,
            )
            try:
                return await asyncio.to_thread(try_each, caller, server)
            finally:
                server.should_exit = True
                await serving

    def try_each(caller, server):
        found, state = {}, server.server_state

        def settled():
            wait_for(lambda: len(state.tasks) == len(state.connections) == 1, "the request to end")
            return _request_objects()

        with caller.prepare():
            for name, (cause, _, _) in ENDINGS.items():
                settled()
                gc.collect()
                before = _request_objects()
                cause(caller)
                # A thread or a timer may hold on for a moment.
                try:
                    wait_for(lambda before=before: not settled() - before, "its objects to go", timeout=3)
                except TimeoutError:
                    found[name] = _request_objects() - before
        return found

    with endings.server() as ollama:
        (tmp_path / "pool.yaml").write_text(yaml.safe_dump_all(endings.manifests(ollama)))
        settings = Settings(
            files=(tmp_path / "pool.yaml",),
            database=f"sqlite:///{tmp_path}/chats.db",
            max_body_bytes=endings.BODY_LIMIT_MIB * MIB,
            request_log=False,
        )
        gc.collect()
        gc.freeze()  # which keeps the rest of the suite's objects out of each count
        gc.disable()
        try:
            assert uvloop.run(leaks()) == {}
        finally:
            gc.enable()
            gc.unfreeze()
