"""From `kubectl apply` to serving, in a small pool and a large one, on a real API server.

One resource in twenty is an endpoint, and the rest are routes. The servers behind them are simulated.
Each change adds a name to a route, and ends when a chat under that name is answered.
"""

import json
import math
import time
from argparse import ArgumentParser
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.common.cost import cpu_seconds, rss_mib
from benchmarks.common.report import positive, print_table
from tests.lab.corral import Gateway, Sidecar
from tests.lab.fake_ollama import FakeOllama
from tests.lab.kube import ApiServer
from tests.lab.processes import wait_for
from tests.lab.tools import say
from tests.operator.harness import Pool, endpoint, route

FEW = 100
PER_ENDPOINT = 20
POLL_SECONDS = 0.01
REST_SECONDS = 0.3  # between changes, for the status of the last one to be written
SIDECAR_CHATS = 200


@dataclass(frozen=True)
class Result:
    seconds: list[float]
    operator_cpu: float  # seconds for each change
    gateway_cpu: float
    operator_rss: float  # MiB, the most that was seen
    sidecar_rss: float

    @property
    def p95(self) -> float:
        return sorted(self.seconds)[math.ceil(0.95 * len(self.seconds)) - 1]


def fill(pool: Pool, size: int, url: str) -> None:
    endpoints = size // PER_ENDPOINT
    items = [
        *(endpoint(f"server-{number}", url=f"{url}/{number}") for number in range(endpoints)),
        *(route(f"route-{number}", "m") for number in range(size - endpoints)),
    ]
    pool.kubectl("create", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))


def all_ready(pool: Pool, size: int) -> bool:
    ready = '{.items[*].status.conditions[?(@.type=="Ready")].status}'
    states = pool.kubectl("get", "ollamaendpoints,modelroutes", "-o", f"jsonpath={ready}")
    return states.split().count("True") == size


def change(pool: Pool, gateway: Gateway, number: int) -> float:
    name = f"alias-{number}"
    start = time.perf_counter()
    pool.apply(route("route-0", "m", aliases=[name]))
    while (reply := pool.chat(gateway, name)).status_code == 404:
        if time.perf_counter() > start + 60:
            raise TimeoutError(f"{name} was not served within a minute")
        time.sleep(POLL_SECONDS)
    reply.raise_for_status()
    return time.perf_counter() - start


def sidecar_rss(pool: Pool, gateway: Gateway) -> float:
    token = pool.workdir / "token"
    token.write_text(pool.key)
    with Sidecar(pool.workdir, gateway.url, "--token-file", token) as sidecar:
        for _ in range(SIDECAR_CHATS):
            pool.chat(sidecar, "route-0").raise_for_status()
        return rss_mib(sidecar)


def measure(apiserver: ApiServer, workdir: Path, size: int, changes: int) -> Result:
    namespace = f"pool-{size}"
    apiserver.kubectl("create", "namespace", namespace)
    (workdir / namespace).mkdir()
    with FakeOllama(loaded=["m:latest"]) as fake, Pool(apiserver, namespace, workdir / namespace) as pool:
        operator, gateway = pool.start()
        fill(pool, size, fake.url)
        wait_for(lambda: all_ready(pool, size), "every resource to be ready", 300)
        change(pool, gateway, 0)  # not timed: the watches may still be starting
        time.sleep(REST_SECONDS)
        before = cpu_seconds(operator), cpu_seconds(gateway)
        seconds, memory = [], []
        for number in range(1, changes + 1):
            seconds.append(change(pool, gateway, number))
            memory.append(rss_mib(operator))
            time.sleep(REST_SECONDS)
        spent = (cpu_seconds(operator) - before[0]) / changes, (cpu_seconds(gateway) - before[1]) / changes
        return Result(seconds, *spent, max(memory), sidecar_rss(pool, gateway))


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.operator", description=__doc__)
    parser.add_argument("--resources", type=positive, default=1000, help="the larger size (default: 1000)")
    parser.add_argument("--changes", type=positive, default=20, help="for each size (default: 20)")
    options = parser.parse_args()
    if options.resources <= FEW:
        parser.error(f"--resources must be over {FEW}")
    sizes = FEW, options.resources

    results = []
    with TemporaryDirectory() as folder, ApiServer(Path(folder)) as apiserver:
        apiserver.install_crds()
        for size in sizes:
            say(f"{size:,} resources")
            results.append(measure(apiserver, Path(folder), size, options.changes))
    figures = {
        "Apply to serving, p95, ms": [1000 * result.p95 for result in results],
        "Apply to serving, median, ms": [1000 * median(result.seconds) for result in results],
        "Operator's CPU for each change, ms": [1000 * result.operator_cpu for result in results],
        "Gateway's CPU for each change, ms": [1000 * result.gateway_cpu for result in results],
        "Operator's RSS, MiB": [result.operator_rss for result in results],
        "Sidecar's RSS, MiB": [result.sidecar_rss for result in results],
    }
    print_table(
        ["Measure", *(f"{size:,} resources" for size in sizes), "Ratio"],
        ([name, f"{few:.0f}", f"{many:.0f}", f"{many / few:.2f}"] for name, (few, many) in figures.items()),
    )


if __name__ == "__main__":
    main()
