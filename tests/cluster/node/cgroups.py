"""The node's cgroups: one child of our own in each v1 hierarchy, so the limits on us hold for it too."""

import os
from pathlib import Path

from tests.cluster.node.layout import HOME
from tests.lab.processes import wait_for

MOUNTS = Path("/sys/fs/cgroup")
# Lets the next run remove the cgroups of one that was killed outright.
RECORD = HOME / "cgroups"


def create():
    folders = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        hierarchy = MOUNTS / (controllers.removeprefix("name=") or "unified")
        if hierarchy.is_dir():
            folders.append(hierarchy / path.lstrip("/") / f"corral-node-{os.getpid()}")
    RECORD.write_text("".join(f"{folder}\n" for folder in folders))
    for folder in folders:
        folder.mkdir()
        # A new cpuset is empty, and takes no process until it is filled.
        for name in ("cpuset.cpus", "cpuset.mems"):
            if (folder / name).exists():
                (folder / name).write_text((folder.parent / name).read_text())
    return folders


def join(folders):
    for folder in folders:
        (folder / "cgroup.procs").write_text(str(os.getpid()))


def remove():
    if not RECORD.exists():
        return
    for folder in RECORD.read_text().splitlines():
        wait_for(lambda folder=folder: _try_to_remove(folder), f"{folder} to empty", timeout=60)
    RECORD.unlink()


def _try_to_remove(top):
    try:
        for folder, _, _ in os.walk(top, topdown=False):
            Path(folder).rmdir()
    except OSError:
        return False
    return True
