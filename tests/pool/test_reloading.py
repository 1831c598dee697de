import os
from pathlib import Path

import pytest

from corral_pool import reloading
from corral_pool.reloading import Reloader


def read_number(path):
    return int(path.read_text())


@pytest.fixture
def file(tmp_path):
    (tmp_path / "number").write_text("0")
    return tmp_path / "number"


def test_each_write_shows_in_the_very_next_read(file):
    number = Reloader("number", read_number, file)
    for written in range(200):
        file.write_text(f"{written:03}")
        assert number.current() == written


def test_a_write_within_one_tick_of_the_clock_is_not_missed(file, monkeypatch):
    stamp = file.stat()
    monkeypatch.setattr(Path, "stat", lambda *_, **__: stamp)
    monkeypatch.setattr(reloading.time, "time_ns", lambda: stamp.st_ctime_ns)
    number = Reloader("number", read_number, file)
    file.write_text("1")
    assert number.current() == 1


def test_files_at_rest_are_not_loaded_again(file, monkeypatch):
    monkeypatch.setattr(reloading.time, "time_ns", lambda: file.stat().st_ctime_ns + 10**9)
    loads = []
    number = Reloader("number", loads.append, file)
    number.current()
    assert loads == [file]


@pytest.mark.parametrize("spoil", [os.remove, lambda path: path.write_text("")])
def test_the_last_good_value_serves_and_the_cause_is_logged_once(spoil, file, caplog):
    number = Reloader("number", read_number, file)
    spoil(file)
    assert [number.current(), number.current()] == [0, 0]
    assert caplog.text.count("Keeping the last good number") == 1
    with pytest.raises((OSError, ValueError)):
        Reloader("number", read_number, file)
    file.write_text("2")
    assert number.current() == 2
