"""Child processes that cannot outlive the program that started them."""

import fcntl
import os
import random
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
import psutil

T = TypeVar("T")
Command = Sequence[str | Path]

# Below the ports that Linux gives to outgoing connections, so a stopped server finds its port free again.
_PORTS = range(20000, 32000)
_ports_given: set[int] = set()
_random = random.SystemRandom()


def free_port() -> int:
    """A port that nothing listens on, and that no other caller gets while this process lives."""
    for port in _random.sample(_PORTS, 200):
        if port not in _ports_given and is_free(port) and _reserve(port):
            _ports_given.add(port)
            return port
    raise RuntimeError(f"found no free port in {_PORTS}")


def _reserve(port: int) -> bool:
    """Locks the port's byte in a file that all of this user's test processes share."""
    try:
        fcntl.lockf(_reservations(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
    except (BlockingIOError, PermissionError):
        return False
    return True


@cache
def _reservations() -> int:
    path = Path(tempfile.gettempdir(), f"corral-test-ports-{os.getuid()}")
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def wait_for(check: Callable[[], T], what: str, timeout: float = 30) -> T:
    """Calls `check` until it gives a true value, and returns that value."""
    deadline = time.monotonic() + timeout
    pause = 0.02
    while not (value := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}; the last check gave {value!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return value


def answers(url: str, **options: Any) -> bool:
    """Whether a GET of `url` succeeds. The options are those of `httpx.get`."""
    options.setdefault("verify", False)  # for plain HTTP, this only saves loading the CA bundle
    try:
        return httpx.get(url, trust_env=False, **options).is_success
    except httpx.TransportError:
        return False


def alive(processes: Sequence[psutil.Process]) -> list[psutil.Process]:
    """Those that still run. One that has ended, but that nobody has reaped yet, does not count."""
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """Our environment, less the settings that would point a child at the user's own servers."""
    ambient = ("CORRAL_", "OLLAMA_", "KUBECONFIG", "KUBERNETES_", "ETCD_", "HELM_", "FLEET_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ambient)}
    no_proxy = ",".join(filter(None, ["127.0.0.1,localhost", kept.get("no_proxy") or kept.get("NO_PROXY")]))
    return {**kept, "no_proxy": no_proxy, "NO_PROXY": no_proxy, "PYTHONUNBUFFERED": "1", **(extra or {})}


def confined(command: Command, env: Mapping[str, str]) -> Command:
    """The command with none of our variables, such as keys, and with a dead proxy for all but loopback."""
    proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{free_port()}")
    proxies["NO_PROXY"] = "127.0.0.1"
    variables = {"PATH": os.defpath, **env, **proxies} | {name.lower(): url for name, url in proxies.items()}
    return ["env", "-i", *(f"{name}={value}" for name, value in variables.items()), *command]


@contextmanager
def _tethered_group() -> Iterator[int]:
    """A process group that is killed when the block ends, or when we die, even by SIGKILL.

    Its leader waits on a pipe that only we hold, and kills its own group once the pipe closes.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
    ) as leader:
        yield leader.pid


def run(
    command: Command,
    *,
    input: str | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout: float = 120,
) -> str:
    """Runs a command to its end and returns its output. A failure raises CommandError."""
    with _tethered_group() as group:
        result = subprocess.run(
            command,
            input=input or "",
            env=environment(env),
            cwd=cwd,
            timeout=timeout,
            capture_output=True,
            text=True,
            process_group=group,
        )
    if result.returncode:
        raise CommandError(result.returncode, command, result.stdout, result.stderr)
    return result.stdout


class CommandError(subprocess.CalledProcessError):
    def __str__(self) -> str:
        return f"{shlex.join(map(str, self.cmd))} exited with {self.returncode}:\n{self.stdout}{self.stderr}"


class Process:
    """A background program with a log file. `start()` or `with` starts it, also again after a stop."""

    def __init__(
        self, command: Command, log_file: Path, env: Mapping[str, str] | None = None, cwd: Path | None = None
    ) -> None:
        self.command = [str(word) for word in command]
        self.log_file = log_file
        self.env = dict(env or {})
        self.cwd = cwd
        self._child: subprocess.Popen[bytes] | None = None
        self._tether = ExitStack()

    def ready(self) -> bool:
        """What `start` waits for."""
        return True

    def start(self, timeout: float = 120) -> Self:
        if self.running:
            return self
        self.kill()
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.log_file.touch()
            self._child = self._spawn(self._tether.enter_context(_tethered_group()))
            self.wait_for(self.ready, f"{self.name} to start", timeout)
        except BaseException:
            self.kill()
            raise
        return self

    def _spawn(self, group: int) -> subprocess.Popen[bytes]:
        with self.log_file.open("ab") as log:
            return subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(self.env),
                cwd=self.cwd,
                process_group=group,
            )

    def wait_for(self, check: Callable[[], T], what: str, timeout: float = 30) -> T:
        """Like the function, but gives up as soon as the program exits, and shows its log."""

        def checked() -> T:
            value = check()
            if not value and not self.running:
                raise RuntimeError(f"{self.name} exited with {self.returncode} while we waited for {what}")
            return value

        try:
            return wait_for(checked, what, timeout)
        except (RuntimeError, TimeoutError) as error:
            error.add_note(f"The end of {self.log_file}:\n{self.log()[-4000:]}")
            raise

    def wait(self, timeout: float = 30) -> int:
        """Waits for the program to end by itself, and returns its exit status."""
        assert self._child, f"{self.name} was never started"
        return self._child.wait(timeout)

    def stop(self, timeout: float = 10) -> None:
        """SIGTERM, then SIGKILL for whatever is left of it and its children."""
        try:
            if self._child:
                self._child.terminate()
                self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.kill()

    def kill(self) -> None:
        """SIGKILL for the program and its children."""
        self._tether.close()
        if self._child:
            self._child.kill()
            self._child.wait()

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    @property
    def name(self) -> str:
        return Path(self.command[0]).name

    @property
    def pid(self) -> int:
        assert self._child, f"{self.name} was never started"
        return self._child.pid

    @property
    def returncode(self) -> int | None:
        return self._child.poll() if self._child else None

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
