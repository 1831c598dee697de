import subprocess

import pytest
from aiohttp import web

from tests.gateway.conftest import fake, serve
from tests.lab.corral import COMMANDS

__all__ = ["fake", "serve"]


@pytest.fixture
def listing(fake):
    """Starts an OpenAI-style server that lists these ids."""

    def start(*ids):
        async def models(request):
            if request.path == "/v1/models":
                return web.json_response({"object": "list", "data": [{"id": name} for name in ids]})
            return None

        return fake(models=[*ids, *(f"{name}:latest" for name in ids)], intercept=models)

    return start


@pytest.fixture
def status():
    """Runs `corral status`."""

    def run(*args, **env):
        command = [COMMANDS / "corral", "status", *args]
        env = {"PYTHONUTF8": "1", "COLUMNS": "160", **env}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)

    return run
