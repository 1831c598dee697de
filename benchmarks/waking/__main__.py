"""From a waiting request to raised replicas, and from a new server's start to that request reaching it.

The API server, the operator and the gateway are real, and the servers are simulated. Each round goes from
no server to one, to two while the first is busy, and back to none.
"""

import random
import threading
import time
from argparse import ArgumentParser
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.common.namespace import add_address, isolate
from benchmarks.common.report import positive, print_table
from benchmarks.waking.workload import Workload
from tests.lab.corral import Gateway
from tests.lab.fake_ollama import FakeOllama, Script
from tests.lab.kube import ApiServer
from tests.lab.processes import wait_for
from tests.lab.tools import program, say
from tests.operator.harness import Pool, endpoint
from tests.operator.workloads import scaling_endpoint

OTHER_CHATS = 100  # for another endpoint's model, before each round
START_SECONDS = 1.0, 2.0  # for which a new Pod refuses connections

Figures = dict[str, list[float]]


def play_round(
    pool: Pool, gateway: Gateway, workload: Workload, rng: random.Random, figures: Figures
) -> None:
    for _ in range(OTHER_CHATS):
        pool.chat(gateway, "other").raise_for_status()
    gate, replies = threading.Event(), []
    with ThreadPoolExecutor() as threads:
        try:
            for count in (1, 2):
                time.sleep(rng.random())  # so that the request meets the polls at any phase
                sent = time.monotonic()
                replies.append(threads.submit(pool.chat, gateway, "m"))
                raised = workload.wait_for_replicas(count)
                server, started = workload.add_pod(rng.uniform(*START_SECONDS), Script(gate=gate))
                if count > 1:  # beside a Ready Pod, one that is not gets no request
                    workload.publish(ready=True)
                reached = wait_for(server.seen.copy, "the request to reach the server")[0].arrived
                workload.publish(ready=True)
                figures[f"Request to raised replicas, {count - 1} to {count}"].append(raised - sent)
                figures[f"Server's start to the request, {count - 1} to {count}"].append(reached - started)
        finally:
            gate.set()
    for reply in replies:
        reply.result().raise_for_status()
    workload.remove_pods()


def measure(pool: Pool, rounds: int) -> Figures:
    workload, other = Workload(pool), pool.enter_context(FakeOllama(models=["other:latest"]))
    pool.apply(endpoint("other", url=other.url))
    _, gateway = pool.start()
    pool.apply(scaling_endpoint(min=0, max=2, downAfter=1))
    workload.wait_for_replicas(1)  # a new endpoint gets a server, for its models
    workload.add_pod(0, Script())
    workload.publish(ready=True)
    workload.remove_pods()

    figures: Figures = defaultdict(list)
    rng = random.Random(0)
    for number in range(1, rounds + 1):
        say(f"Round {number} of {rounds}")
        play_round(pool, gateway, workload, rng, figures)
    return figures


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.waking", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=4, help="(default: 4)")
    rounds = parser.parse_args().rounds
    program("kube-apiserver")  # nothing can be downloaded in the namespace
    isolate()
    add_address()
    with TemporaryDirectory() as folder, ApiServer(Path(folder)) as apiserver:
        apiserver.install_crds()
        with Pool(apiserver, "default", Path(folder)) as pool:
            figures = measure(pool, rounds)
    print_table(
        ["Measure", "Median, ms", "Worst, ms"],
        ([name, f"{1000 * median(each):.0f}", f"{1000 * max(each):.0f}"] for name, each in figures.items()),
    )


if __name__ == "__main__":
    main()
