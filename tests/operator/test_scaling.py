"""The operator and a gateway scale a workload, in a network namespace of their own."""

import sys

import pytest

from tests.lab.processes import run
from tests.lab.tools import ROOT, program


@pytest.mark.slow
def test_from_zero_to_two_and_back_with_no_failed_request(may_unshare):
    program("kube-apiserver")  # nothing can be downloaded in the namespace
    assert "1 passed" in run([sys.executable, "-m", "tests.operator.scaling_cycle"], cwd=ROOT, timeout=280)
