"""The demo and the examples, which are the first things a new user runs."""

import re
import signal
import sys

import psutil
import pytest

from tests.lab.processes import Process, alive, run, wait_for
from tests.lab.tools import ROOT

pytestmark = pytest.mark.slow

DEMO = [sys.executable, "-m", "tests.lab.demo"]


def test_once_streams_an_answer_and_shows_its_counts():
    output = run([*DEMO, "--once", "--free-ports"], cwd=ROOT, timeout=280)

    prompt, completion = re.search(r"\((\d+) prompt and (\d+) completion tokens", output).groups()
    scraped = re.findall(r'^corral_tokens_total{.*type="(\w+)".*} (\d+)', output, re.MULTILINE)
    assert sorted(scraped) == [("completion", completion), ("prompt", prompt)]
    for resource in ("left", "right", "chat", "embed"):
        assert re.search(rf"^\S+/{resource} .*True", output, re.MULTILINE), output


def test_ctrl_c_leaves_no_process_and_no_folder(tmp_path):
    with Process([*DEMO, "--free-ports"], tmp_path / "demo.log", cwd=ROOT) as demo:
        demo.wait_for(lambda: "Ctrl-C stops" in demo.log(), "the demo", 240)
        kubeconfig = ROOT / re.search(r"KUBECONFIG='?(.*?\.kubeconfig)", demo.log())[1]
        assert kubeconfig.exists()
        children = psutil.Process(demo.pid).children(recursive=True)
        assert {"etcd", "kube-apiserver", "ollama"} <= {child.name() for child in children}

        psutil.Process(demo.pid).send_signal(signal.SIGINT)
        assert demo.wait(60) == 0, demo.log()
        wait_for(lambda: not alive(children), "the demo's programs to end")
    assert not kubeconfig.parent.parent.exists()
