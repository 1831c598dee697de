from corral_pool.compiler import compile_pool
from corral_pool.snapshot import DeclaredModel
from tests.pool.builders import endpoint, endpoint_slice, manifest, pod, problems, service


def within(namespace, *manifests):
    return [each | {"metadata": each["metadata"] | {"namespace": namespace}} for each in manifests]


def ollama(address, parallel):
    containers = [{"env": [{"name": "OLLAMA_NUM_PARALLEL", "value": parallel}]}]
    return (
        service(),
        endpoint_slice(pod("p", address)),
        manifest("v1", "Pod", "p", spec={"containers": containers}),
    )


def test_two_spellings_of_a_declared_model_are_one():
    models = [{"name": "b"}, {"name": "a:1", "insecure": True}, {"name": "library/B:latest", "warm": True}]
    (compiled,) = compile_pool([endpoint(url="http://gpu", models=models)]).snapshot.endpoints
    assert compiled.models == (
        DeclaredModel(name="b:latest", warm=True),
        DeclaredModel(name="a:1", insecure=True),
    )


def test_services_and_pods_of_one_name_are_told_apart_by_namespace():
    near = endpoint("near", service={"name": "ollama"})
    far = endpoint("far", service={"name": "ollama", "namespace": "there"})
    there = within("there", *ollama("192.0.2.2", "2"))
    pool = compile_pool([*within("here", near, far, *ollama("192.0.2.1", "1")), *there]).snapshot
    assert [[(server.url, server.parallel) for server in each.servers] for each in pool.endpoints] == [
        [("http://192.0.2.2:8080", 2)],
        [("http://192.0.2.1:8080", 1)],
    ]
    assert [problem.reason for problem in problems(*within("here", near), *there)] == ["ServiceNotFound"]
    assert [problem.reason for problem in problems(far, *ollama("192.0.2.1", "1"))] == ["ServiceNotFound"]
