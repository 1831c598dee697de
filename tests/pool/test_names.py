import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_pool.names import InvalidModelName, listed_name, normal_name

PART = st.from_regex(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,8}", fullmatch=True).filter(lambda p: p.lower() != "local")
SMOL = [
    "smol",
    " SMOL ",
    "smol:LATEST",
    "library/smol",
    "Registry.Ollama.AI/Library/smol",
    "x://registry.ollama.ai/library/smol",
    "a/b://registry.ollama.ai/library/smol",
    "smol:local",
    "smol:latest:LOCAL",
    "smol: local",
]
OTHER = ["smol:1", "me/smol", "ollama.com/library/smol", "h:5000/a/smol", "a" * 80, "h" * 250 + "/a/b"]
INVALID = [
    "smol:",
    ":smol",
    "/smol",
    "a//smol",
    "smol@sha256:12",
    "a.b/smol",
    "http://library/smol",
    "a/b/c/d",
    "-smol",
    "smol:.a",
    "sm ol",
    "smol :local",
    "\x1fsmol",
    "ſmol",  # noqa: RUF001
    "smol:a:b",
    "a" * 81,
    "h" * 351 + "/a/b",
]


def our_status(name):
    try:
        return 200 if normal_name(name) == "smol:latest" else 404
    except InvalidModelName:
        return 400


@pytest.fixture(scope="module")
def real_status(ollama):
    with httpx.Client(base_url=ollama.url, trust_env=False, timeout=60) as client:
        yield lambda name: client.post("/api/show", json={"model": name}).status_code


@pytest.mark.parametrize(
    ("name", "status"),
    [(name, status) for status, names in {200: SMOL, 404: OTHER, 400: INVALID}.items() for name in names],
    ids=lambda value: str(value)[:40],
)
def test_names_are_read_as_real_ollama_reads_them(name, status, real_status):
    assert (our_status(name), real_status(name)) == (status, status)


@settings(max_examples=400)
@given(
    st.lists(
        st.sampled_from(["a", "B", "/", ":", "://", ".", "-", "_", " ", "@", "local", "a/b"]),
        min_size=1,
        max_size=6,
    )
)
def test_real_ollama_refuses_the_same_generated_names(real_status, pieces):
    name = "".join(pieces)
    assert our_status(name) == real_status(name)


@given(PART, PART, PART, PART)
def test_a_listed_name_is_stable_and_keeps_its_case(host, namespace, model, tag):
    name = f"{host}/{namespace}/{model}:{tag}"
    assert listed_name(name) == listed_name(f"https://{name}:local") == name
    assert normal_name(name.swapcase()) == name.lower()


@given(PART)
def test_defaults_may_be_written_or_left_out(model):
    spellings = [model, f"library/{model}", f"registry.ollama.ai/library/{model}:latest"]
    assert {listed_name(spelling) for spelling in spellings} == {f"{model}:latest"}
