"""What the `corral` command loads before it knows its job."""

import sys

from tests.lab.processes import run


def test_the_command_loads_no_models_and_no_yaml_by_itself():
    script = "import sys, corral_gateway.cli; print(*sys.modules)"
    assert not {"pydantic", "yaml", "httpx2"} & set(run([sys.executable, "-c", script]).split())
