"""Runs a whole pool on this machine: etcd, kube-apiserver, the operator, a gateway and two Ollama servers."""

import argparse
import base64
import json
import shlex
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from pathlib import Path

import httpx

from tests.lab.corral import Gateway, Operator
from tests.lab.kube import ApiServer
from tests.lab.ollama import Ollama
from tests.lab.processes import CommandError, Process, answers, free_port, is_free
from tests.lab.tools import BIN, ROOT, TOOLS, say

NAMESPACE = "default"
MODELS = ("smol", "smol-q8", "minilm")
QUESTION = "In one sentence, why is the sky blue?"
KINDS = "ollamaendpoints,modelroutes"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Ports:
    gateway: int = 2330
    admin: int = 2331
    left: int = 11501  # these two stand in examples/endpoints.yaml
    right: int = 11502


@dataclass(frozen=True)
class Pool:
    cluster: ApiServer
    operator: Operator
    gateway: Gateway
    ollamas: list[Ollama]
    examples: Path
    key: str


def start_pool(stack: ExitStack, workdir: Path, ports: Ports) -> Pool:
    say("Starting two Ollama servers")
    ollamas = [stack.enter_context(Ollama(workdir, models=MODELS, port=p)) for p in (ports.left, ports.right)]

    say("Starting etcd and kube-apiserver, and applying crds/")
    cluster = stack.enter_context(ApiServer(workdir))
    cluster.install_crds()

    say("Starting the operator and a gateway")
    seal_key = workdir / "seal-key"
    gateway = Gateway(workdir, "--seal-key-file", seal_key, port=ports.gateway, admin_port=ports.admin)
    operator = Operator(workdir, cluster.kubeconfig, NAMESPACE, "--gateway", gateway.admin_url)
    stack.enter_context(operator)
    seal_key.write_text(read_secret(cluster, operator, "corral-snapshot", "seal-key"))
    key = read_secret(cluster, operator, "corral-default-key", "key")
    stack.enter_context(gateway)
    gateway.wait_for(lambda: answers(f"{gateway.admin_url}/readyz"), "the operator's first push", 60)

    say("Applying examples/")
    examples = examples_for(ports, workdir)
    print(cluster.kubectl("apply", "-f", examples), end="")
    try:
        cluster.kubectl("wait", "--for=condition=Ready", "--timeout=90s", "--all", KINDS)
    except CommandError as error:
        error.add_note(cluster.kubectl("get", KINDS) + operator.log()[-2000:] + gateway.log()[-2000:])
        raise
    return Pool(cluster, operator, gateway, ollamas, examples, key)


def read_secret(cluster: ApiServer, writer: Process, name: str, field: str) -> str:
    query = ("get", "secret", name, "--ignore-not-found", f"--output=jsonpath={{.data.{field}}}")
    encoded = writer.wait_for(lambda: cluster.kubectl(*query), f"the Secret {name}", 60)
    return base64.b64decode(encoded).decode()


def examples_for(ports: Ports, workdir: Path) -> Path:
    """examples/ itself or, when the servers are on other ports, a copy that says so."""
    usual = Ports()
    if ports == usual:
        return ROOT / "examples"
    copy = shutil.copytree(ROOT / "examples", workdir / "examples")
    for file in copy.glob("*.yaml"):
        text = file.read_text().replace(f":{usual.left}", f":{ports.left}")
        file.write_text(text.replace(f":{usual.right}", f":{ports.right}"))
    return copy


def stream_answer(pool: Pool) -> None:
    say(f"Asking the model `chat`: {QUESTION}")
    with httpx.stream(
        "POST",
        f"{pool.gateway.url}/api/chat",
        headers={"Authorization": f"Bearer {pool.key}"},
        json=chat_request() | {"options": {"temperature": 0, "num_predict": 80}},
        timeout=120,
        trust_env=False,
    ) as reply:
        if not reply.is_success:
            sys.exit(f"The gateway answered {reply.status_code}: {reply.read().decode()}")
        chunk = {}
        for line in reply.iter_lines():
            chunk = json.loads(line)
            print(chunk.get("message", {}).get("content", ""), end="", flush=True)
    if not chunk.get("done"):
        sys.exit(f"\nThe answer broke off: {chunk}")
    print(
        f"\n({chunk['prompt_eval_count']} prompt and {chunk['eval_count']} completion tokens,"
        f" from {reply.headers['X-Corral-Endpoint']})"
    )


def chat_request() -> dict[str, object]:
    return {"model": "chat", "messages": [{"role": "user", "content": QUESTION}]}


def show_state(pool: Pool) -> None:
    say(f"kubectl get {KINDS}")
    print(pool.cluster.kubectl("get", KINDS), end="")
    say(f"From {pool.gateway.admin_url}/metrics")
    pool.gateway.wait_for(lambda: pool.gateway.metric("corral_tokens_total"), "the token counts")
    for line in pool.gateway.metrics().splitlines():
        is_count = line.startswith("corral_tokens_total") and not line.endswith(" 0.0")
        if is_count or line.startswith("corral_endpoint_up"):
            print(line)


def show_things_to_try(pool: Pool) -> None:
    url, body = pool.gateway.url, shlex.quote(json.dumps(chat_request()))
    print(f"""
The pool is running at {url}. In another terminal:

  export KUBECONFIG={shlex.quote(str(pool.cluster.kubeconfig))} PATH={shlex.quote(str(BIN))}:"$PATH"
  KEY={shlex.quote(pool.key)}

  # Chat, as an Ollama client and as an OpenAI client
  curl {url}/api/chat -H "Authorization: Bearer $KEY" -d {body}
  curl {url}/v1/chat/completions -H "Authorization: Bearer $KEY" -d {body}

  # Send `chat` to another model, and back
  kubectl patch modelroute chat --type merge -p '{{"spec": {{"backends": [{{"model": "smol-q8"}}]}}}}'
  kubectl apply -f {shlex.quote(str(pool.examples))}

  # Stop the server `left`: the status says so, and chats go on
  kill {pool.ollamas[0].pid}
  kubectl wait --for=condition=Ready=false ollamaendpoint/left
  kubectl get {KINDS}

  # Health and token counts
  curl -s {pool.gateway.admin_url}/metrics | grep -E '^corral_(endpoint_up|tokens_total)'

Ctrl-C stops everything.""")


def stay_up(pool: Pool) -> None:
    while True:
        for process in (pool.operator, pool.gateway):
            if not process.running:
                sys.exit(f"{process.name} exited with {process.returncode}:\n{process.log()[-4000:]}")
        time.sleep(0.5)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--once", action="store_true", help="stream one answer, show the state, and exit")
    parser.add_argument("--free-ports", action="store_true", help="use any free ports, not the usual ones")
    options = parser.parse_args()

    ports = Ports(*(free_port() for _ in astuple(Ports()))) if options.free_ports else Ports()
    for port in astuple(ports):
        if not is_free(port):
            sys.exit(f"Port {port} is in use. Stop what listens there, or add --free-ports.")

    sys.stdout.reconfigure(line_buffering=True)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with ExitStack() as stack:
        workdir = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=TOOLS, prefix="demo-")))
        try:
            pool = start_pool(stack, workdir, ports)
            stream_answer(pool)
            show_state(pool)
            if not options.once:
                show_things_to_try(pool)
                stay_up(pool)
        except KeyboardInterrupt:
            sys.exit(130 if options.once else 0)
        finally:
            for number in STOP_SIGNALS:  # an impatient second Ctrl-C must not cut the cleanup short
                signal.signal(number, signal.SIG_IGN)
            say("Stopping")


if __name__ == "__main__":
    main()
