import sys

import psutil
import pytest

from tests.lab.processes import CommandError, Process, alive, run, wait_for
from tests.lab.tools import ROOT

# A shell that ignores SIGTERM and has a child, as Ollama has its runners.
FAMILY = ["sh", "-c", "trap '' TERM; sleep 60 & echo started; wait"]


def test_stop_ends_a_stubborn_program_and_its_children(tmp_path):
    with Process(FAMILY, tmp_path / "log") as process:
        wait_for(process.log, "the child")
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        assert len(alive(family)) == 2
        process.stop(timeout=0.1)
        wait_for(lambda: not alive(family), "the family to end")


def test_children_end_when_their_parent_is_killed(tmp_path):
    log = tmp_path / "family.log"
    log.touch()
    script = (
        "import pathlib; from tests.lab.processes import Process\n"
        f"Process({FAMILY}, pathlib.Path({str(log)!r})).start().wait(60)"
    )
    with Process([sys.executable, "-c", script], tmp_path / "parent.log", cwd=ROOT) as parent:
        parent.wait_for(log.read_text, "the child")
        family = psutil.Process(parent.pid).children(recursive=True)
        assert len(family) == 3  # the group leader, the shell and its child
        psutil.Process(parent.pid).kill()
        wait_for(lambda: not alive(family), "the orphans to end")


def test_waiting_on_a_program_that_exits_fails_with_its_log(tmp_path):
    with (
        Process(["sh", "-c", "echo no such flag; exit 3"], tmp_path / "log") as process,
        pytest.raises(RuntimeError, match=r"(?s)exited with 3.*no such flag"),
    ):
        process.wait_for(lambda: False, "an answer")


def test_a_failed_command_shows_its_message():
    with pytest.raises(CommandError, match="exited with 2:\nbroken"):
        run(["sh", "-c", "echo broken >&2; exit 2"])


def test_children_do_not_inherit_the_users_own_servers(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "production")
    monkeypatch.setenv("OLLAMA_HOST", "production")
    assert run(["sh", "-c", 'echo "[$KUBECONFIG$OLLAMA_HOST]"']) == "[]\n"
