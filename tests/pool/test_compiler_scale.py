import pytest
import yaml

from corral_pool.compiler import compile_pool
from corral_pool.manifests import load_pool
from corral_pool.snapshot import Scale
from tests.pool.builders import endpoint, endpoint_slice, pod, problems, service

TARGET = {"targetRef": {"kind": "StatefulSet", "name": "ollama"}, "max": 4}


def within(namespace, manifest):
    return manifest | {"metadata": manifest["metadata"] | {"namespace": namespace}}


def scaling(name="gpu", namespace=None, **scale):
    reference = {"name": "ollama", "namespace": namespace}
    return within("llm", endpoint(name, service=reference, scale=TARGET | scale))


def scales(*manifests):
    return [each.scale for each in compile_pool(manifests).snapshot.endpoints]


def test_defaults_and_written_values():
    assert scales(scaling(), service()) == [
        Scale(kind="StatefulSet", name="ollama", min=1, max=4, down_after=600)
    ]
    [scale] = scales(scaling(min=2, downAfter="90s"), service())
    assert (scale.min, scale.down_after) == (2, 90)


def test_the_workload_is_in_the_services_namespace():
    found = scales(scaling("a", "gpus"), scaling("b", "llm"), service(), within("gpus", service()))
    assert [scale.namespace for scale in found] == ["gpus", ""]


def test_of_two_endpoints_on_one_workload_the_older_scales_and_both_serve():
    older = scaling("z", "llm")
    older["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    pool = [scaling("a"), older, service(), endpoint_slice(pod("ollama-0", "10.0.0.1"))]
    compiled = compile_pool(pool).snapshot.endpoints
    assert [(bool(each.scale), len(each.servers)) for each in compiled] == [(False, 1), (True, 1)]
    [problem] = problems(*pool)
    assert problem.reason == "ScaleConflict"
    assert problem.message == "StatefulSet ollama is scaled by OllamaEndpoint z"


def test_an_endpoint_with_no_service_does_not_scale():
    assert scales(scaling()) == [None]


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (scaling(min=5), "min may not be above max"),
        (scaling(min=0), "scale.min 0 needs models"),
        (endpoint(url="http://gpu", scale=TARGET), "scale needs service"),
    ],
)
def test_an_error_names_its_cause(manifest, words):
    [problem] = problems(manifest, service())
    assert words in problem.message


def test_files_refuse_scale(tmp_path):
    file = tmp_path / "pool.yaml"
    file.write_text(yaml.safe_dump_all([scaling(), service(), endpoint_slice(pod("ollama-0", "10.0.0.1"))]))
    loaded = load_pool([file])
    [problem] = loaded.problems
    assert "OllamaEndpoint/gpu: spec.scale: only the operator scales" in problem
    assert loaded.snapshot.endpoints[0].scale is None
