"""With the real API server and operator: what they say of servers, and what nobody may say of clients."""

import json

from aiohttp import web

from tests.lab.processes import free_port, wait_for
from tests.operator.harness import condition, endpoint, route, secret
from tests.telemetry.observing import logged, refuse_probes

MARKER = "zebra7marker9quokka"
KEY = f"{MARKER}-0123456789abcdef"


async def quote_the_request(request):
    if request.path in ("/api/chat", "/v1/chat/completions"):
        return web.json_response({"error": f"cannot run {await request.text()}"}, status=500)
    return None


def test_a_marker_sent_as_prompt_key_and_model_shows_nowhere(pool, fake, collector):
    good, remote = fake(loaded=["m:latest"]), fake(intercept=refuse_probes)
    quoting = fake(models=["frail:latest"], loaded=["frail:latest"], intercept=quote_the_request)
    pool.apply(
        endpoint("good", url=good.url),
        endpoint("quoting", url=quoting.url),
        endpoint("remote", url=remote.url, auth={"forwardClient": True}),
        route("chat", "m"),
        route("shaky", "frail"),
        secret("ann", "api-key", key=KEY, admin="true"),
    )
    gateway = pool.gateway()
    gateway.env |= collector.env
    operator = pool.operator(gateway).start()
    pool.synced(operator)
    pool.mount()
    gateway.start()
    pool.wait_reason("modelroute", "shaky")
    pool.wait_reason("modelroute", "chat")

    ways = [
        ("", {"Authorization": f"Bearer {KEY}"}),
        ("", {"x-api-key": KEY, "Authorization": f"Bearer {MARKER}"}),
        (f"/k/{KEY}", {}),
        ("", {"Authorization": f"Bearer {MARKER}"}),
        (f"/k/{MARKER}", {}),
    ]
    noise = dict.fromkeys(("User-Agent", "traceparent"), MARKER) | {
        "X-Request-Id": KEY,
        "tracestate": f"a={MARKER}",
    }
    replies = []
    for prefix, headers in ways:
        for model in ("chat", "shaky", MARKER, f"{MARKER} !"):
            for path in ("/api/chat", "/v1/chat/completions"):
                body = {"model": model, "messages": [{"role": "user", "content": MARKER}], "user": MARKER}
                url = f"{gateway.url}{prefix}{path}?q={MARKER}"
                replies.append(pool.http.post(url, json=body, headers=headers | noise))
        url = f"{gateway.url}{prefix}"
        pool.http.post(f"{url}/v1/chat", json={"model": "shaky", "input": MARKER}, headers=headers)
        pool.http.post(f"{url}/api/show", json={"model": MARKER}, headers=headers)
        pool.http.get(f"{url}/v1/sessions/{MARKER}", headers=headers)
    assert {200, 401, 404, 500} <= {reply.status_code for reply in replies}
    assert any(reply.status_code == 500 and MARKER in reply.text for reply in replies)
    assert any(seen.body["model"] == MARKER for seen in remote.seen)
    wait_for(lambda: "ServerDegraded" in pool.reasons("quoting"), "the failures to reach an Event")
    logged(gateway, len(replies))
    collector.spans(len(replies))

    status = pool.http.get(f"{gateway.admin_url}/status", headers=ways[0][1]).raise_for_status()
    places = {
        "/status": status.text,
        "gateway metrics": gateway.metrics(),
        "operator metrics": operator.metrics(),
        "resources": pool.kubectl("get", "ollamaendpoints,modelroutes", "-o", "json"),
        "Events": pool.kubectl("get", "events", "-o", "json"),
    }
    gateway.stop()
    places |= {"gateway log": gateway.log(), "operator log": operator.log(), "traces": str(collector.batches)}
    assert [place for place, text in places.items() if MARKER in text] == []


def test_an_optional_endpoint_that_is_down_raises_no_warning(pool):
    _, gateway = pool.start()
    pool.apply(route("idle", "m"))
    pool.wait_status("modelroute", "idle", lambda status: condition(status, "Programmed")["status"] == "True")
    for name, optional in (("laptop", True), ("rack", False)):
        pool.apply(endpoint(name, url=f"http://127.0.0.1:{free_port()}", optional=optional))
    for name, kind in (("laptop", "Normal"), ("rack", "Warning")):
        wait_for(lambda name=name: {"ServerDown", "ServersDown"} <= set(pool.reasons(name)), "the Events")
        events = pool.events(name)
        assert {event["type"] for event in events} == {kind}, json.dumps(events)
        assert gateway.metric("corral_endpoint_optional", ollama_endpoint=name) == (name == "laptop")
