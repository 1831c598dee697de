"""The release that the upgrade test starts from, taken from the checkout's history."""

import shutil
import subprocess

from tests.cluster.node.layout import HOME, ROOT
from tests.lab.tools import build_once

COMMIT = "90b899b58ce27a1b943b9eed74f7a6ae16e29848"  # 0.1.0
SOURCE = HOME / "earlier"
CHART = SOURCE / "charts" / "corral"


def is_in_history():
    """A shallow clone lacks it, and so does a source archive."""
    lookup = ["git", "cat-file", "-e", f"{COMMIT}^{{tree}}"]
    return bool(shutil.which("git")) and subprocess.run(lookup, cwd=ROOT, capture_output=True).returncode == 0


def unpack():
    def build(folder):
        folder.mkdir()
        archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "--extract", "--file=-"], cwd=folder, input=archive.stdout, check=True)

    return build_once(SOURCE, COMMIT, build)
