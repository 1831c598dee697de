"""pyproject.toml against what the source imports."""

import ast
import sys
from importlib.metadata import packages_distributions

import pytest
from packaging.utils import canonicalize_name

from tests.lab.dependencies import DEPENDENCIES, bounds
from tests.lab.tools import ROOT

PACKAGES = [ROOT / "gateway/corral_gateway", ROOT / "operator/corral_operator", ROOT / "pool/corral_pool"]
DECLARED = {canonicalize_name(each.name): each for each in DEPENDENCIES}
# Not imported by name: SQLAlchemy loads its driver, and uvicorn its event loop.
LOADED_BY_OTHERS = {"psycopg", "uvloop"}
# Private, though no underscore says so.
UNDOCUMENTED = ("uvicorn.protocols.",)


@pytest.fixture(scope="module")
def imports():
    """Each third-party name that the source imports, with the distributions that provide its package."""
    names = set()
    for file in (file for package in PACKAGES for file in package.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    own = {*sys.stdlib_module_names, *(package.name for package in PACKAGES)}
    providers = packages_distributions()
    return {
        name: {canonicalize_name(each) for each in providers.get(top, ())}
        for name in names
        if (top := name.partition(".")[0]) not in own
    }


def test_every_import_is_declared(imports):
    assert sorted(name for name, providers in imports.items() if not providers & DECLARED.keys()) == []


def test_every_dependency_is_used(imports):
    assert DECLARED.keys() - set().union(*imports.values()) - LOADED_BY_OTHERS == set()


def test_every_dependency_has_a_lower_bound():
    assert [str(each) for each in DEPENDENCIES if len(bounds(each, ">=")) != 1] == []


def test_a_dependency_whose_private_parts_are_used_has_an_upper_bound(imports):
    private = [name for name in imports if "._" in name or name.startswith(UNDOCUMENTED)]
    used = {provider for name in private for provider in imports[name] & DECLARED.keys()}
    assert [name for name in used if not bounds(DECLARED[name], "<")] == []
