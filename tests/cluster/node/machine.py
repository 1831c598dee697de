"""Starts and ends the node, from outside it."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.cluster.node import cgroups, layout
from tests.cluster.node.layout import HERE, HOME, LOGS, PACKAGES, READY, ROOT, STATE
from tests.lab.processes import wait_for
from tests.lab.tools import BIN, install, say

NAMESPACES = ("--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup")


class NodeError(Exception):
    pass


def why_no_images():
    """What keeps this machine from building the images, if anything."""
    if sys.platform != "linux":
        return "it does not run Linux"
    if os.geteuid() != 0:
        return "this takes root"
    for command in ("apt-get", "dpkg-deb", "unshare", "nsenter", "openssl"):
        if not shutil.which(command):
            return f"it has no {command}"
    trial = subprocess.run(["unshare", *NAMESPACES, "--fork", "true"], capture_output=True, text=True)
    if trial.returncode:
        return f"it may not create namespaces ({trial.stderr.strip()})"
    return None


def why_no_node():
    """What keeps this machine from hosting a node, if anything."""
    if reason := why_no_images():
        return reason
    if not (cgroups.MOUNTS / "memory").is_dir():
        return "the node needs cgroup v1"
    if not os.access(cgroups.MOUNTS / "memory", os.W_OK):
        return "its cgroups are read-only"
    return None


class Node:
    def __init__(self, pid):
        self.pid = pid

    def inside(self, *command):
        """The command line that runs `command` on the node. What it starts ends with the node."""
        return ["nsenter", f"--target={self.pid}", *NAMESPACES, f"--wdns={ROOT}", *command]

    def load(self, archive):
        command = self.inside("ctr", "--namespace=k8s.io", "images", "import", archive)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def running_node(pause):
    """Yields a Node, and afterwards leaves nothing of it but its logs. `pause` is the sandbox image."""
    install("kubernetes")
    install("node")
    with ExitStack() as cleanup:
        lock = cleanup.enter_context((HOME / "node.lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for the node of another run in this checkout to end")
            fcntl.flock(lock, fcntl.LOCK_EX)
        _remove_remains()
        cleanup.callback(_remove_remains)
        shutil.rmtree(LOGS, ignore_errors=True)
        LOGS.mkdir()
        STATE.mkdir(mode=0o700)

        say("Starting the node")
        unshare = _boot(pause, cgroups.create())
        cleanup.callback(_end, unshare)
        wait_for(lambda: READY.exists() or unshare.poll() is not None, "the node", timeout=600)
        if not READY.exists():
            raise NodeError(f"the node did not start; see {LOGS}\n{(LOGS / 'boot.log').read_text()}")
        yield Node(_children(unshare)[0])


def _boot(pause, groups):
    settings = {name: getattr(layout, name) for name in ("NODE_NAME", "NODE_IP", "SERVICE_CIDR", "DNS_IP")}
    settings |= {"STATE": STATE.relative_to(ROOT), "PACKAGES": PACKAGES.relative_to(ROOT)}
    settings |= {"HOME": STATE, "PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin"}
    boot = [sys.executable, "-m", "tests.cluster.node.boot", pause.name, pause.archive]
    with (LOGS / "boot.log").open("w") as log:
        return subprocess.Popen(
            ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc", HERE / "isolate.sh", *boot],
            stdin=subprocess.PIPE,  # the node ends when this closes
            stdout=log,
            stderr=log,
            cwd=ROOT,
            env=settings,
            start_new_session=True,
            preexec_fn=lambda: cgroups.join(groups),
        )


def _children(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def _end(unshare):
    """The kernel ends every process of a PID namespace with its first, and drops its mounts and links."""
    if unshare.poll() is None:
        for pid in _children(unshare):
            os.kill(pid, signal.SIGKILL)
    unshare.communicate(timeout=120)


def _remove_remains():
    cgroups.remove()
    subprocess.run(["rm", "-rf", "--one-file-system", STATE], check=True)
