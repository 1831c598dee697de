"""The runtime dependencies that pyproject.toml declares."""

import tomllib

from packaging.requirements import Requirement

from tests.lab.tools import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DEPENDENCIES = [Requirement(line) for line in PROJECT["dependencies"]]


def bounds(requirement: Requirement, operator: str) -> list[str]:
    """The versions that follow this operator, such as `>=`."""
    return [clause.version for clause in requirement.specifier if clause.operator == operator]


def lowest_pins() -> list[str]:
    """`name==version` for each lower bound."""
    return [f"{each.name}=={version}" for each in DEPENDENCIES for version in bounds(each, ">=")]
