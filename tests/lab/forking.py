"""Runs `corral` in a fork of a process that has imported its libraries, which saves most of its start.

tests/tiers.py says which tests use this. Everywhere else, the lab runs the real command.
"""

import atexit
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "tests.lab.preloaded"])


class Fork:
    """A running `corral`, with the part of `subprocess.Popen` that the lab uses."""

    def __init__(
        self, command: Sequence[str], log_file: Path, env: Mapping[str, str], cwd: Path, group: int
    ) -> None:
        self._command = command
        arguments = (command, log_file.resolve(), env, cwd, group)
        self._process = _context.Process(target=_run_corral, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired(self._command, timeout)
        return self._process.exitcode


def _run_corral(
    command: Sequence[str], log_file: Path, env: Mapping[str, str], cwd: Path, group: int
) -> None:
    os.setpgid(0, group)
    with log_file.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True, write_through=True)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = list(command)

    from corral_gateway.cli import app

    try:
        app()
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them
