"""A disk that a test can fill: a tmpfs in a mount namespace of its own."""

import errno
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.lab.processes import CommandError, Process, run


class SmallDisk(Process):
    """It lasts as long as this process. Commands that begin with `enter` see it at `folder`."""

    def __init__(self, folder, size, user=()):
        self.folder = folder
        folder.mkdir()
        script = f'mount -t tmpfs -o size={size},mode=700 tmpfs "$0" && echo mounted && exec sleep infinity'
        super().__init__([*user, "unshare", "-rm", "sh", "-c", script, folder], folder.with_suffix(".log"))

    def __enter__(self):
        try:
            run(["unshare", "-rm", "true"])
        except (CommandError, FileNotFoundError):
            pytest.skip("this system lets no user make a mount namespace")
        return self.start()

    def ready(self):
        return "mounted" in self.log()

    @property
    def enter(self):
        return ["nsenter", "--target", str(self.pid), "--user", "--mount", "--preserve-credentials"]

    @property
    def outside(self):
        """The path of `folder` for all other processes."""
        return Path(f"/proc/{self.pid}/root{self.folder}")

    def fill(self):
        """Takes all free space, as another program on the disk might."""
        with (self.outside / "filler").open("ab", buffering=0) as filler, _out_of_space():
            for _ in range(2**14):
                filler.write(bytes(4096))

    def empty(self):
        os.truncate(self.outside / "filler", 0)


@contextmanager
def _out_of_space():
    with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
        yield
