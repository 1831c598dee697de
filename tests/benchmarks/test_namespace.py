"""Herd starts only where loopback is the only interface. These tests never run it."""

import socket
import sys
from pathlib import Path

import pytest

from benchmarks.common import packages
from benchmarks.common.herd import herd
from tests.lab.processes import CommandError, run
from tests.lab.tools import ROOT

PROGRAM = """
import os, socket
from benchmarks.common.namespace import isolate
isolate()
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()
print(os.stat("/proc/self/ns/net").st_ino, *(name for _, name in socket.if_nameindex()))
"""


def test_herd_is_refused_beside_another_interface(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth7")])
    monkeypatch.setattr(packages, "command", lambda _: pytest.fail("Herd was about to start"))
    with pytest.raises(SystemExit, match="found eth7"), herd(tmp_path, []):
        pass


def test_a_program_goes_on_in_a_new_namespace_where_loopback_works(may_unshare):
    namespace, *interfaces = run([sys.executable, "-c", PROGRAM], cwd=ROOT).split()
    assert int(namespace) != Path("/proc/self/ns/net").stat().st_ino
    assert interfaces == ["lo"]


def test_without_unshare_the_program_stops_and_says_why(tmp_path):
    with pytest.raises(CommandError, match="cannot make a network namespace"):
        run([sys.executable, "-c", PROGRAM], cwd=ROOT, env={"PATH": str(tmp_path)})
