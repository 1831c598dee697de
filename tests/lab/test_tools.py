import time
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.lab.tools import ROOT, build_once


def test_concurrent_callers_build_once_and_a_new_recipe_builds_afresh(tmp_path):
    builds = []

    def build(folder):
        builds.append(folder)
        folder.mkdir()
        time.sleep(0.05)
        (folder / f"build-{len(builds)}").touch()

    def contents(recipe):
        return [path.name for path in build_once(tmp_path / "tool", recipe, build).iterdir()]

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(contents, ["1.0"] * 4)) == [["build-1"]] * 4
    assert contents("2.0") == ["build-2"]


def test_an_interrupted_build_is_done_again(tmp_path):
    def interrupted(folder):
        (folder / "half").mkdir(parents=True)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        build_once(tmp_path / "tool", "1.0", interrupted)
    assert list(build_once(tmp_path / "tool", "1.0", lambda folder: folder.mkdir()).iterdir()) == []


def test_every_dependency_is_pinned_by_version_alone():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    assert [str(pin) for pin in pins if not str(pin.specifier).startswith("==")] == []

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["dev"]]
    missing = {canonicalize_name(Requirement(line).name) for line in wanted}
    missing -= {canonicalize_name(pin.name) for pin in pins}
    assert not missing, "run scripts/setup --pin"
