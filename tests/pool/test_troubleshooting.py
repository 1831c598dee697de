import ast
import re

from corral_operator.conditions import Reason
from tests.lab.tools import ROOT

_REASON_ARGUMENT = {"Problem": 1, "unresolved": 0}
_ALL_WELL = {"Accepted", "ResolvedRefs", "Programmed", "Ready", "ModelsPulled", "Drained", "Scaling"}


def compiler_reasons():
    for file in (ROOT / "pool/corral_pool").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and (name := ast.unparse(node.func)) in _REASON_ARGUMENT:
                reason = node.args[_REASON_ARGUMENT[name]]
                if isinstance(reason, ast.Constant):
                    yield reason.value


def test_the_table_lists_exactly_the_reasons_in_the_code():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    listed = re.findall(r"^\|[^|]*\| `(\w+)` \|", page, re.MULTILINE)
    assert sorted(listed) == sorted({*map(str, Reason), *compiler_reasons()} - _ALL_WELL)
