import pytest
from typer.testing import CliRunner

from corral_operator.cli import app


def invoke(*args):
    # With these unset, no test here can find a cluster.
    env = {"KUBERNETES_SERVICE_HOST": None, "CORRAL_OPERATOR_KUBECONFIG": None}
    return CliRunner().invoke(app, ["--namespace", "pool", *args], env=env)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--namespace", "a/b"),
        ("--namespace", "*"),
        ("--name", "Corral"),
        ("--sidecar-namespace", "apps"),  # with no image
        ("--sidecar-pull-policy", "Sometimes"),
        ("--gateway", "localhost:2331"),
        ("--gateway", "http://localhost:99999"),
        ("--gateway", "http://user:hunter2@localhost:2331"),
        ("--kubeconfig", "no-such-file"),
    ],
)
def test_a_bad_flag_is_refused(flag, value):
    result = invoke(flag, value)
    assert result.exit_code == 2
    assert "Invalid value" in result.output
    assert "hunter2" not in result.output


@pytest.mark.parametrize("content", ["", "hunter2", "token: [hunter2", "kind: Config", "- hunter2"])
def test_a_bad_kubeconfig_is_named_but_not_quoted(tmp_path, content):
    path = tmp_path / "config"
    path.write_text(content)
    result = invoke("--kubeconfig", str(path))
    assert result.exit_code == 1
    assert str(path) in result.output
    assert "hunter2" not in result.output
