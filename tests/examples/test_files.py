"""Every file in examples/ gets the checks of its kind, and one of no known kind fails."""

import pytest
import yaml
from typer.testing import CliRunner

from corral_gateway.cli import app
from tests.chart import test_platform
from tests.chart.test_render import CHART, render
from tests.examples.test_manual import links
from tests.lab.tools import ROOT

EXAMPLES = ROOT / "examples"
FILES = sorted(path for path in EXAMPLES.rglob("*") if path.is_file())
CHART_VALUES = yaml.safe_load((CHART / "values.yaml").read_text())


def kind_of(path):
    if path == EXAMPLES / "README.md":
        return "index"
    if path == EXAMPLES / "values/ollama-helm.yaml":
        return "community values"
    documents = list(yaml.safe_load_all(path.read_text())) if path.suffix == ".yaml" else []
    if not documents or not all(document and isinstance(document, dict) for document in documents):
        return None
    if all({"apiVersion", "kind"} <= document.keys() for document in documents):
        return "manifests"
    if len(documents) == 1 and documents[0].keys() <= CHART_VALUES.keys():
        return "values"
    return None


def files(kind):
    return [path for path in FILES if kind_of(path) == kind]


def slice_of(service):
    """What a cluster would add for a Service with one Pod."""
    name = service["metadata"]["name"]
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "ports": [{"name": port["name"], "port": port["port"]} for port in service["spec"]["ports"]],
        "endpoints": [{"addresses": ["192.0.2.1"]}],
    }


def each(name, paths):
    return pytest.mark.parametrize(name, paths, ids=lambda path: str(path.relative_to(ROOT)))


def test_every_file_is_of_a_known_kind():
    assert files(None) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.sh", "true"),
        ("a.yaml", ""),
        ("a.yaml", "services: {}"),
        ("a.yaml", "kind: Pod"),
        ("a.yaml", "- 1"),
    ],
)
def test_other_files_are_of_none(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert kind_of(tmp_path / name) is None


def test_the_index_leads_to_every_example():
    linked = {file for file, _ in links(EXAMPLES / "README.md")}
    folders = {file.parent for file in linked}
    assert set(EXAMPLES.iterdir()) - linked - folders == set(files("index"))


@each("folder", sorted({path.parent for path in files("manifests")}))
def test_corral_check_passes(folder, tmp_path):
    paths = [path for path in files("manifests") if path.parent == folder]
    objects = [found for path in paths for found in yaml.safe_load_all(path.read_text())]
    slices = [slice_of(found) for found in objects if found["kind"] == "Service"]
    (tmp_path / "slices.yaml").write_text(yaml.safe_dump_all(slices))
    result = CliRunner().invoke(app, ["check", *(f"--file={path}" for path in [*paths, tmp_path])])
    assert (result.exit_code, result.output[:3]) == (0, "OK."), result.output


@each("path", files("manifests"))
def test_the_api_server_accepts_the_manifests(apiserver, namespace, path):
    objects = list(yaml.safe_load_all(path.read_text()))
    created = test_platform.create(apiserver, objects, f"--namespace={namespace}", "--dry-run=server")
    assert len(created) == len(objects)


@each("path", files("values"))
def test_the_api_server_accepts_the_chart_with_the_values(apiserver, namespace, path):
    objects = render(yaml.safe_load(path.read_text()), namespace=namespace)
    assert objects != render(namespace=namespace)
    assert len(test_platform.create(apiserver, objects.values(), "--dry-run=server")) == len(objects)


def test_the_community_values_are_held_to_the_example_ollama():
    """That chart is not here to render."""
    test_platform.test_the_community_values_match_the_example_ollama()
