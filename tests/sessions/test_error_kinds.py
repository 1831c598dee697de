"""What the request log says of a chat whose server failed."""

from tests.gateway.pools import endpoint
from tests.lab.fake_ollama import Script
from tests.telemetry.observing import logged


def test_a_model_call_of_an_agent_keeps_the_kind_of_its_error(fake, serve):
    server = fake(loaded=["m:latest"], script=Script(status=500, error="CUDA error: out of memory"))
    pool = serve(endpoint("a", server))
    assert pool.http.post("/v1/agent/run", json={"model": "m", "input": "Hello"}).is_server_error
    assert [line["error"] for line in logged(pool, 1)] == ["server_out_of_memory"]
