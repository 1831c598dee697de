"""A real Prometheus that scrapes its targets every second, and promtool."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from tests.lab import tools
from tests.lab.processes import Process, answers, free_port, run
from tests.lab.tools import TOOLS, build_once, program, say

# Debian 12 has promtool in the package prometheus; later releases give it one of its own.
_DEBIAN_PACKAGES = "?or(?exact-name(prometheus),?exact-name(promtool))"


def promtool(*args: str | Path, input: str | None = None) -> str:
    """conda-forge has no promtool, so Debian's is unpacked under `.tools`, with no need of root."""
    tools.before_use("promtool")
    folder = build_once(TOOLS / "groups" / "promtool", _DEBIAN_PACKAGES, _unpack_promtool)
    return run([folder / "usr/bin/promtool", *args], input=input)


def _unpack_promtool(folder: Path) -> None:
    say("Unpacking promtool")
    (folder / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", f"-oDir::State::lists={folder}/lists", f"-oDir::Cache={folder}"]
    run([*apt, "update"], timeout=600)
    run([*apt, "download", _DEBIAN_PACKAGES], cwd=folder, timeout=600)
    for package in folder.glob("*.deb"):
        run(["dpkg-deb", "--extract", package, folder])


class Prometheus(Process):
    def __init__(self, workdir: Path, targets: Mapping[str, Mapping[str, str]], rules: Path) -> None:
        """`targets` gives the labels for each base URL."""
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        static = [{"targets": [url.removeprefix("http://")], "labels": targets[url]} for url in targets]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(rules)],
            "scrape_configs": [{"job_name": "pods", "static_configs": static}],
        }
        home = workdir / f"prometheus-{port}"
        home.mkdir()
        (home / "prometheus.yml").write_text(json.dumps(config))
        command = [program("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
        super().__init__(command, home / "prometheus.log", cwd=home)

    def ready(self) -> bool:
        return answers(f"{self.url}/-/ready")

    def get(self, path: str, **params: str) -> Any:
        reply = httpx.get(f"{self.url}/api/v1/{path}", params=params, trust_env=False, timeout=30)
        assert reply.is_success, f"{params}: {reply.text}"
        return reply.json()["data"]

    def query(self, expression: str, *labels: str) -> dict[tuple[str, ...], float]:
        """The values now, by these labels."""
        return {
            tuple(sample["metric"].get(label, "") for label in labels): float(sample["value"][1])
            for sample in self.get("query", query=expression)["result"]
        }

    def expect(self, expected: Mapping[tuple[str, ...], float], expression: str, *labels: str) -> None:
        """Waits for these values, since a scrape that a busy machine fails hides its series for a moment."""
        seen = []

        def matches() -> bool:
            seen.append(self.query(expression, *labels))
            return seen[-1] == expected

        with suppress(TimeoutError):
            self.wait_for(matches, expression, 90)
        assert seen[-1] == expected, f"{expression} gave {seen[-1]}, not {expected}"
