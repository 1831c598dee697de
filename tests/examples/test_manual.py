"""The manual's links and its lists of flags and pages."""

import re

import pytest
import typer

from corral_gateway.cli import app
from tests.lab.tools import ROOT

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS, ROOT / "examples/README.md"]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def links(page):
    """The file and the anchor of each relative link."""
    targets = re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))
    parts = (target.partition("#") for target in targets)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    assert not [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def test_the_readme_leads_to_every_page():
    assert not set(DOCS) - {file for file, _ in links(ROOT / "README.md")}


def test_the_gateway_page_lists_exactly_the_flags_of_serve():
    serve = typer.main.get_command(app).commands["serve"]
    first_cells = " ".join(re.findall(r"(?m)^\| (`-.*?) \|", flags_section()))
    listed = set(re.findall(r"`(-[\w-]+)", first_cells))
    assert listed == {flag for option in serve.params for flag in option.opts}


def flags_section():
    return prose(ROOT / "docs/gateway.md").partition("\n## Flags\n")[2].partition("\n## ")[0]
