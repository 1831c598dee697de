"""Makes docs/status.png from a real gateway on simulated servers: python -m tests.status.screenshot"""

import argparse
import io
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from PIL import Image

from tests.gateway.pools import Pool, bearer, endpoint, key, key_of, route
from tests.lab.browser import browser, sign_in
from tests.lab.fake_ollama import FakeOllama, Script

MODELS = ["qwen3:8b", "qwen3-coder:30b"]
SCRIPTS = {
    MODELS[0]: Script(tokens=40, delay=0.2, pause=0.03),
    MODELS[1]: Script(tokens=60, delay=0.9, pause=0.05),
}
CLIENTS = [
    *(("open-webui", person, "chat") for person in ("ana", "ben", "chen")),
    *[("ci-review", "", "code")] * 4,
    ("support-bot", "", "chat"),
]


def _call(pool, caller, person, model, until):
    while time.monotonic() < until:
        pool.chat(model, headers=bearer(caller) | {"X-User": person}, stream=True)
        time.sleep(random.uniform(0, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=300, help="of traffic before the picture")
    parser.add_argument("--out", type=Path, default=Path("docs/status.png"))
    options = parser.parse_args()
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [
            stack.enter_context(FakeOllama(models=MODELS, loaded=MODELS, scripts=SCRIPTS))
            for _ in range(options.servers)
        ]
        manifests = [
            *(endpoint(f"simulated-{n}", server, parallel=2) for n, server in enumerate(servers, 1)),
            key("open-webui", userHeader="X-User"),
            key("ci-review", team="platform"),
            key("support-bot"),
            key("on-call", admin="true"),
            route("chat", MODELS[0]),
            route("code", MODELS[1]),
        ]
        pool = stack.enter_context(Pool(home / "pool", manifests))
        until = time.monotonic() + options.seconds
        threads = stack.enter_context(ThreadPoolExecutor(len(CLIENTS)))
        for client in CLIENTS:
            threads.submit(_call, pool, *client, until + 2)
        driver = stack.enter_context(browser(home))
        driver.get(pool.admin_url)
        sign_in(driver, key_of("on-call"))
        time.sleep(max(0, until - time.monotonic() - options.seconds / 4))
        for server in servers[1::20]:
            server.stop()
        time.sleep(max(5, until - time.monotonic()))
        picture = Image.open(io.BytesIO(driver.get_full_page_screenshot_as_png()))
        picture.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(options.out, optimize=True)


if __name__ == "__main__":
    main()
