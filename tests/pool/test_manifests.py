import json
import re
import unicodedata

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_pool.compiler import compile_pool
from corral_pool.manifests import load_pool
from corral_pool.manifests.documents import MAX_DEPTH, MAX_FILE_BYTES
from corral_pool.snapshot import hash_key
from tests.pool.builders import endpoint, manifest, route, secret, service

POOL = [endpoint(url="http://gpu:11434"), route(aliases=["talk"]), secret("me", "api-key", key="k")]
TEXT = yaml.safe_dump_all(POOL)
SNAPSHOT = compile_pool(POOL).snapshot
KEY_START = "apiVersion: v1\nkind: Secret\nmetadata: {name: me, labels: {corral.dev/secret: api-key}}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = (tmp_path / "pool.yaml").relative_to(tmp_path)

    def load(content):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_pool([file])

    return load


def as_list(items):
    return {"apiVersion": "v1", "kind": "List", "items": items}


@pytest.mark.parametrize(("written", "number"), [("1e-2", 0.01), ("1.5E1", 15), ("-.5", -0.5), ("1", 1)])
def test_numbers_are_read_as_kubectl_reads_them(load, written, number):
    loaded = load(yaml.safe_dump(route(options={"min_p": "HERE"})).replace("HERE", written))
    assert loaded.snapshot.routes[0].backends[0].options == {"min_p": number}


FORMS = {
    "plain": TEXT,
    "crlf": TEXT.replace("\n", "\r\n"),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "empty documents": f"---\n# nothing, é\n---\n{TEXT}---\n---\n",
    "list": yaml.safe_dump(as_list(POOL)),
    "misspelt list": yaml.safe_dump(as_list(POOL) | {"kind": "list"}),
    "json": json.dumps(as_list(POOL)),
    "json with tabs": json.dumps(as_list(POOL), indent="\t"),
    "string data": yaml.safe_dump_all(POOL[:2]) + f"---\n{KEY_START}stringData:\n  key: |\n    k\n",
    "typed list": yaml.safe_dump_all(
        [
            *POOL[:2],
            {
                "apiVersion": "v1",
                "kind": "SecretList",
                "items": [{"metadata": POOL[2]["metadata"], "data": POOL[2]["data"]}],
            },
        ]
    ),
    "merge keys": TEXT.replace("- model: smol", "- {<<: &base {model: other}, model: smol}"),
    "other kinds": yaml.safe_dump_all(
        [
            *POOL,
            manifest("apps/v1", "Deployment", "chat", spec={"anything": 1}),
            manifest("serving.example.com/v1", "ModelRoute", "chat", spec={}),
            secret("me", None, key="unlabelled"),
        ]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_gives_the_same_pool(form, load):
    loaded = load(FORMS[form])
    assert (loaded.problems, loaded.snapshot) == ([], SNAPSHOT)


def test_a_mounted_config_map_is_read_once(tmp_path):
    current = tmp_path / "..2026_01_01"
    current.mkdir()
    (tmp_path / "..data").symlink_to(current.name)
    names = ["a.yaml", "b.YML", "c.json"]
    for name, resource in zip(names, POOL, strict=True):
        (current / name).write_text(json.dumps(resource))
        (tmp_path / name).symlink_to(f"..data/{name}")
    for scrap in (".#a.yaml", "a.yaml~", "README.md"):
        (tmp_path / scrap).write_text("{")
    loaded = load_pool([tmp_path, tmp_path / "a.yaml"])
    assert (loaded.problems, loaded.snapshot) == ([], SNAPSHOT)
    assert loaded.files == [tmp_path / name for name in names]


def test_a_missing_file_is_named_and_keeps_the_gateway_closed(tmp_path):
    loaded = load_pool([tmp_path / "keys.yaml"], [POOL[0]])
    assert loaded.problems == [f"{tmp_path / 'keys.yaml'}: cannot be read: No such file or directory"]
    assert loaded.snapshot.endpoints == SNAPSHOT.endpoints
    assert loaded.snapshot.keys_required


def test_a_duplicate_resource_names_both_files(tmp_path):
    for name in ("a.yaml", "b.yaml"):
        (tmp_path / name).write_text(yaml.safe_dump(route()))
    assert load_pool([tmp_path]).problems == [
        f"{tmp_path}/b.yaml: ModelRoute/chat: metadata.name: "
        f"is defined more than once, also in {tmp_path}/a.yaml"
    ]


def test_a_bad_endpoint_flag_is_named():
    [problem] = load_pool([], [endpoint(url="gpu:11434")]).problems
    assert problem.startswith("--endpoint: OllamaEndpoint/gpu: spec.url: must be http://")


@pytest.mark.parametrize(
    ("right", "wrong", "problem"),
    [
        ("aliases", "alias", "ModelRoute/chat: spec.alias: unknown field; did you mean aliases?"),
        ("ModelRoute", "Modelroute", "Modelroute/chat: kind: unknown kind; did you mean ModelRoute?"),
        ("v1alpha1", "v1", "OllamaEndpoint/gpu: apiVersion: must be corral.dev/v1alpha1"),
        ("corral.dev/v1", "coral.dev/v1", "OllamaEndpoint/gpu: apiVersion: must be corral.dev/v1alpha1"),
        ("corral.dev/v1", "corral.io/v1", "OllamaEndpoint/gpu: apiVersion: must be corral.dev/v1alpha1"),
        ("corral.dev/v1", "v1", "OllamaEndpoint/gpu: apiVersion: must be corral.dev/v1alpha1"),
        ("kind: ModelRoute\n", "", "document 2: kind: is required, as a string"),
        ("spec:", "sepc:", "OllamaEndpoint/gpu: sepc: unknown field; did you mean spec?"),
        ("labels", "lables", "Secret/me: metadata.lables: unknown field; did you mean labels?"),
        ("labels", "annotations", "Secret/me: metadata.annotations: corral.dev/secret must be a label"),
        ("dev/secret", "dev/secrets", "Secret/me: metadata.labels: unknown label corral.dev/secrets"),
        ("kind: Secret", "kind: secret", "secret/me: kind: a Secret needs apiVersion v1 and kind Secret"),
        ("---\n", "", "line 7, column 1: duplicate key apiVersion"),
        ("  url", "\turl", "line 6, column 1: not valid YAML"),
    ],
)
def test_a_typo_never_makes_a_resource_vanish_in_silence(right, wrong, problem, load):
    assert load(TEXT.replace(right, wrong, 1)).problems[0].startswith(f"pool.yaml: {problem}")


TYPED = """\
apiVersion: corral.dev/v1alpha1
kind: OllamaEndpoint
metadata:
  name: gpu
  labels: {site: own}
spec:
  url: "http://gpu:11434"
  parallel: 2
---
apiVersion: corral.dev/v1alpha1
kind: ModelRoute
metadata: {name: chat}
spec:
  backends:
    - model: "smol"
---
apiVersion: v1
kind: Secret
metadata:
  name: me
  labels:
    corral.dev/secret: api-key
stringData:
  key: "hunter2"
  maxConcurrent: "8"
"""


def full_width(text):
    return "".join(chr(ord(letter) + 0xFEE0) for letter in text)


@pytest.mark.parametrize(
    ("pattern", "paste", "cause"),
    [
        (" +", lambda text: "\u00a0" * len(text), "no-break"),
        (" ", lambda text: "\u3000", "special space"),
        ("(?m)^ +", lambda text: "\t", "a tab"),
        ("(?m)^(?=apiV)|\\Z", lambda text: "```yaml\n", "code fence"),
        (r"\A", lambda text: "~~~\n# a pool\n", "code fence"),
        ('".*"', lambda text: f"\u201c{text[1:-1]}\u201d", "curly quote"),
        (r"[\w./]+", lambda text: f"{text}\u200b", "invisible"),
        (r"[\w./]+", full_width, "full-width"),
        (":", full_width, "full-width"),
        ("-+", lambda text: "\u2013", "dash"),
    ],
)
def test_what_pasting_leaves_is_named_wherever_it_is(pattern, paste, cause, load):
    assert load(TYPED).problems == []
    for found in re.finditer(pattern, TYPED):
        pasted = TYPED[: found.start()] + paste(found[0]) + TYPED[found.end() :]
        problems = "\n".join(load(pasted).problems)
        assert cause in problems, pasted
        assert "hunter2" not in unicodedata.normalize("NFKC", problems)


def test_a_syntax_error_points_at_the_character_in_utf_16_too(load):
    [problem] = load(TYPED.replace("kind: O", "kind:\u00a0O").encode("utf-16")).problems
    assert problem.endswith("line 2, column 6 has a no-break or other special space; type a plain space")


def test_free_text_keeps_its_typography(load):
    text, stop = "Say \u201chi\u201d\u00a0\u2013 twice", ["<\uff5cend\uff5c>", "\u201d"]
    chat = route("chat", agent={"systemPrompt": text}, options={"stop": stop})
    chat["spec"]["backends"] = [{"model": "/\u6a21\u578b\uff081\uff09.gguf"}]
    written = f"# {text}\n{yaml.safe_dump(chat, allow_unicode=True)}"
    assert (load(written).problems, load(written).snapshot) == ([], compile_pool([chat]).snapshot)
    [problem] = load(yaml.safe_dump(route(options={"stop": ["\u201cEND\u201d"]}))).problems
    assert "spec.options.stop[0]: has a curly quote" in problem


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(MAX_DEPTH))
REFUSED = {
    "holds no OllamaEndpoint": "# nothing yet\n",
    "indent with spaces": "a:\n\tb: 1\n",
    "must be a resource": "- a\n",
    "items: must be a list": "{apiVersion: v1, kind: List, item: []}",
    "save the file as UTF-8": "# é\n".encode("latin-1") + TEXT.encode(),
    "larger than 16 MiB": "#" * (MAX_FILE_BYTES + 1),
    "nested more than 100": "- " * 1_000_000,
    "levels deep": ALIAS_CHAIN,
    "aliases expand to more than": ALIAS_BOMB,
    "no finished anchor": "&a [*a]",
    "unusable tag": "a: !!python/name:os.getcwd",
    "without a cluster, set spec.url": yaml.safe_dump_all([endpoint(service={"name": "ollama"}), service()]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_its_cause(message, load):
    [problem] = load(REFUSED[message]).problems
    assert problem.startswith("pool.yaml: ")
    assert message in problem


def test_a_large_pool_is_within_the_limits(load):
    routes = [route(f"r{number}") for number in range(2000)]
    loaded = load(json.dumps(as_list(routes)))
    assert (loaded.problems, len(loaded.snapshot.routes)) == ([], 2000)


@pytest.mark.parametrize(
    "entries",
    [
        *(
            f"\n  key: {start}hunter2"
            for start in ("*", "!", "@", '"', "[", "a: ", '"\\q', "!!int ", "!!bool ")
        ),
        "\n  key:hunter2",
        "\n  hunter2",
        " {key:hunter2}",
        " {key: a,hunter2}",
        "\n  key: hunter2\n  key: hunter2",
        "\n  key: &hunter2 a\n  admin: &hunter2 b",
    ],
)
def test_no_problem_repeats_a_secrets_value(entries, load):
    loaded = load(f"{KEY_START}stringData:{entries}\n")
    assert loaded.problems
    assert "hunter2" not in str(loaded.problems)
    assert (loaded.snapshot.keys, loaded.snapshot.keys_required) == ((), True)


@pytest.mark.parametrize("key", ["2026-01-01", "2026-13-45", "=", "12:34:56"])
def test_what_kubectl_reads_as_text_is_text(key, load):
    [loaded] = load(f"{KEY_START}stringData:\n  key: {key}\n").snapshot.keys
    assert loaded.sha256 == hash_key(key.encode())


PIECES = st.sampled_from(
    [
        *"[]{}:,-?|>#'\"\n\t ",
        "&a ",
        "*a ",
        "<<: ",
        "!!set ",
        "!!binary ",
        "!!int ",
        "!!omap ",
        "!!timestamp ",
        "~",
        "1",
        "---\n",
    ]
)


@settings(max_examples=500)
@given(st.integers(0, len(TEXT)), st.integers(0, 12), st.lists(PIECES, max_size=4).map("".join))
def test_any_slip_gives_a_pool_or_one_line_problems(tmp_path_factory, at, cut, typed):
    file = tmp_path_factory.getbasetemp() / "slip.yaml"
    file.write_text(TEXT[:at] + typed + TEXT[at + cut :])
    loaded = load_pool([file])
    assert loaded.problems or loaded.snapshot.endpoints or loaded.snapshot.routes
    assert all(problem.startswith(f"{file}: ") and problem.isprintable() for problem in loaded.problems)
