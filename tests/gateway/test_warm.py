"""A model that is declared warm, on a real Ollama."""

import subprocess
from datetime import UTC, datetime, timedelta

import httpx

from tests.gateway.pools import bearer, endpoint, key, key_of, route
from tests.lab.ollama import Ollama
from tests.lab.processes import wait_for
from tests.lab.tools import program


def test_it_loads_unasked_and_only_an_admin_unloads_it(serve, tmp_path):
    with Ollama(tmp_path, models=["smol-q8"]) as server:
        pool = serve(
            endpoint("a", server, models=[{"name": "smol-q8", "warm": True}]),
            route("chat", "smol-q8", options={"num_ctx": 512, "num_predict": 2}),
            key("admin", admin="true"),
            key("user"),
        )

        def loaded():
            return httpx.get(f"{server.url}/api/ps", trust_env=False).json()["models"]

        def loads():
            return server.log().count("llama runner started in")

        def stop(model, caller):
            env = {"HOME": str(tmp_path), "OLLAMA_HOST": f"{pool.url}/k/{key_of(caller)}/"}
            command = [program("ollama"), "stop", model]
            return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

        assert wait_for(loaded, "the load", 120)[0]["context_length"] == 512
        first = wait_for(loads, "the runner", 120)
        for model in ("chat", "smol-q8"):
            assert "only an admin" in stop(model, "user").stderr
        for path in ("/api/chat", "/v1/chat/completions"):
            assert pool.chat("chat", path, bearer("user"), keep_alive=0).is_success
            assert datetime.fromisoformat(loaded()[0]["expires_at"]) > datetime.now(UTC) + timedelta(
                minutes=2
            )
        assert loads() == first

        assert stop("chat", "admin").returncode == 0
        wait_for(lambda: loads() > first, "it to be unloaded, and warmed again", 120)
        assert wait_for(loaded, "the load", 120)[0]["context_length"] == 512
