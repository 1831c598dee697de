"""Which version of each manifest file is in use after a change."""

import errno
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_gateway.config.last_good import LastGoodFiles
from corral_pool.manifests import check_files
from corral_pool.manifests.files import ManifestFile, from_documents, list_files, read_file
from corral_pool.snapshot import hash_key
from tests.pool.builders import endpoint, route, secret

GPU = endpoint(url="http://gpu")
CPU = endpoint("cpu", url="http://cpu")
BAD_ROUTE = route(alias=["x"])
BAD_YAML = "kind: ["


def key(name, **entries):
    return secret(name, "api-key", **{"key": f"key-of-{name}", **entries})


def guarded(name="token", entry="token", **spec):
    return endpoint(url="http://gpu", auth={"secretRef": {"name": name, "key": entry}}, **spec)


class Pool:
    """Files by stem. Each is given as text, as a list of manifests, or as None to delete it."""

    def __init__(self, folder, named=False, **files):
        self.folder = folder
        self.paths = [folder / f"{name}.yaml" for name in files] if named else [folder]
        found = self._write(files)
        loaded = check_files(self.paths, found)
        assert loaded.problems == []
        self.files = LastGoodFiles(found, loaded.snapshot)

    def _write(self, files):
        for name, content in files.items():
            file = self.folder / f"{name}.yaml"
            if content is None:
                file.unlink()
            else:
                file.write_text(content if isinstance(content, str) else yaml.safe_dump_all(content))
        return {str(path): read_file(path) for path in list_files(self.paths)}

    def change(self, **files):
        """Returns the stems of the broken files."""
        self.files.update(self._write(files))
        return {Path(name).stem for name in self.files.problems}

    def __getattr__(self, part):
        return {each.name: each for each in getattr(self.files.snapshot, part)}


@pytest.fixture
def start(tmp_path):
    (tmp_path / "pool").mkdir()
    return lambda **files: Pool(tmp_path / "pool", **files)


FAULTS = {
    "syntax": BAD_YAML,
    "schema": [BAD_ROUTE],
    "envelope": [route() | {"kind": "Modelroute"}],
    "no resource": "- a\n",
    "duplicate within": [route(), route()],
    "duplicate of another file": [route(), GPU],
    "another file's alias": [route(), route("a-first", aliases=["talk"])],
    "another file's default": [route(default=True)],
    "another file's key": [route(), key("aaron", key="key-of-bob")],
    "dangling reference": [route(), guarded() | {"metadata": {"name": "other"}}],
}


@pytest.mark.parametrize("name", ["a", "z"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_file_keeps_its_resources_until_it_is_mended_or_deleted(fault, name, start):
    others = [key("bob"), route("talk", default=True)]
    pool = start(servers=[GPU], ann=[key("ann")], others=others, **{name: [route()]})
    routes = pool.routes
    drained = endpoint(url="http://gpu", drain=True)
    assert pool.change(ann=None, servers=[drained], **{name: FAULTS[fault]}) == {name}
    assert (pool.routes, list(pool.keys), pool.endpoints["gpu"].drain) == (routes, ["bob"], True)
    assert pool.change(**{name: [route("new")]}) == set()
    assert pool.routes.keys() == {"new", "talk"}
    assert pool.change(**{name: FAULTS[fault]}) == {name}
    assert pool.change(**{name: None}) == set()
    assert pool.routes.keys() == {"talk"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_file_that_was_never_good_adds_nothing(fault, start):
    pool = start(servers=[GPU], others=[key("bob"), route("talk", default=True)])
    before = pool.files.snapshot
    assert pool.change(a=FAULTS[fault]) == {"a"}
    assert pool.files.snapshot == before


@pytest.mark.parametrize("refused", ["read", "list"])
def test_what_cannot_be_read_keeps_its_resources(refused, start, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    pool = start(servers=[GPU], ann=[key("ann")])
    before = pool.files.snapshot
    monkeypatch.setattr(Path, "open", refuse)  # root can read whatever the mode
    if refused == "list":
        monkeypatch.setattr(Path, "iterdir", refuse)
    broken = pool.change()
    monkeypatch.undo()
    assert broken == ({"servers", "ann"} if refused == "read" else {"pool"})
    assert pool.files.snapshot == before
    assert pool.change() == set()


@pytest.mark.parametrize("fault", [BAD_ROUTE, route() | {"sepc": {}}, key("eve", admin="yes"), GPU])
def test_a_broken_file_still_revokes_what_it_shows(fault, start):
    pool = start(servers=[GPU], keys=[key("ann"), key("bob", previousKey="old"), key("cy")])
    assert pool.change(keys=[key("bob", models="chat"), key("cy"), key("new"), fault]) == {"keys"}
    assert pool.keys.keys() == {"bob", "cy"}
    assert (pool.keys["bob"].previous_sha256, pool.keys["bob"].models) == (None, ("chat",))
    pool.change(keys=BAD_YAML)
    assert pool.keys.keys() == {"bob", "cy"}


@pytest.mark.parametrize(
    ("edited", "kept"),
    [
        (key("ann", tokensPerMinute="many"), True),
        (key("ann") | {"kind": "secret"}, True),
        (key("ann") | {"metadata": {"nmae": "ann"}}, True),
        (key("ann", key="another", tokensPerMinute="many"), False),
        (key("ann", key="key-of-bob"), False),
    ],
)
def test_a_broken_key_keeps_its_rights_unless_its_value_was_replaced(edited, kept, start):
    pool = start(servers=[GPU, key("bob")], keys=[key("ann")])
    before = pool.keys
    assert pool.change(keys=[edited]) == {"keys"}
    assert pool.keys == (before if kept else {"bob": before["bob"]})


def team(name="budget", tokens="5"):
    return secret(name, "api-key", team="ml", tokensPerDay=tokens)


@pytest.mark.parametrize(
    ("edited", "in_use", "tokens"),
    [
        ([team(tokens="many")], "budget", 5),
        ([team(tokens="3"), BAD_ROUTE], "budget", 3),
        ([team("renamed", "3"), BAD_ROUTE], "renamed", 3),
        ([team(), team("another", "9")], "budget", 5),
    ],
)
def test_a_broken_file_leaves_a_team_with_a_budget(edited, in_use, tokens, start):
    pool = start(servers=[GPU], teams=[team()])
    assert pool.change(teams=edited) == {"teams"}
    assert (pool.teams["ml"].secret, pool.teams["ml"].budget.per_day) == (in_use, tokens)


def test_a_new_team_secret_that_is_broken_refuses_its_keys_until_it_is_mended(start):
    pool = start(servers=[GPU], keys=[key("ann", tokensPerDay="5")])
    moved = key("ann", team="ml", expires="1970-01-01")
    for _ in range(2):
        assert pool.change(keys=[moved, team(tokens="many")]) == {"keys"}
        assert (pool.keys["ann"].expires, pool.teams["ml"].broken) == (86_400, True)
    assert pool.change(keys=[moved, team()]) == set()
    assert pool.teams["ml"].budget.per_day == 5


def test_a_team_secret_with_the_name_of_a_key_leaves_that_key_alone(start):
    pool = start(servers=[GPU], keys=[key("ann")])
    assert pool.change(teams=[team("ann")]) == {"teams"}
    assert pool.keys.keys() == {"ann"}


def test_a_second_key_of_the_same_name_does_not_replace_the_first(start):
    pool = start(servers=[GPU], keys=[key("ann")])
    before = pool.keys
    assert pool.change(keys=[key("ann"), key("ann", key="second")]) == {"keys"}
    assert pool.keys == before


@pytest.mark.parametrize("gone", ["", "# revoked\n", None])
def test_an_emptied_file_takes_effect_unless_it_held_the_last_endpoints(gone, start):
    pool = start(a=[GPU, key("bob")], b=[CPU], keys=[key("ann")], routes=[route()])
    assert pool.change(b=gone, keys=gone) == set()
    assert (list(pool.endpoints), list(pool.keys)) == (["gpu"], ["bob"])
    assert pool.change(a=gone) == {"a"}
    assert (list(pool.endpoints), pool.keys) == (["gpu"], {})
    assert pool.change(b=[CPU]) == set()
    assert list(pool.endpoints) == ["cpu"]


@pytest.mark.parametrize("gone", ["", None])
@pytest.mark.parametrize("named", [True, False])
def test_the_only_file_keeps_everything_when_it_vanishes(gone, named, start):
    pool = start(named=named, all=[GPU, key("ann")])
    before = pool.files.snapshot
    assert pool.change(all=gone) == {"all"}
    assert pool.files.snapshot == before


def test_a_folder_that_vanishes_keeps_everything(start):
    pool = start(servers=[GPU], keys=[key("ann")])
    before = pool.files.snapshot
    shutil.rmtree(pool.folder)
    assert pool.change() == {"pool"}
    assert pool.files.snapshot == before


def test_deleting_a_file_that_a_flag_names_revokes_its_keys(start):
    pool = start(named=True, servers=[GPU], keys=[key("ann"), route()])
    assert pool.change(keys=None) == {"keys"}
    assert (pool.keys, list(pool.routes)) == ({}, ["chat"])


def test_a_resource_that_is_copied_and_then_removed_never_leaves(start):
    pool = start(servers=[GPU], old=[route()])
    assert pool.change(new=[route(aliases=["talk"])]) == {"new"}
    assert pool.routes["chat"].names == ("chat:latest",)
    assert pool.change(old=[]) == set()
    assert pool.routes["chat"].names == ("chat:latest", "talk:latest")


@pytest.mark.parametrize("broken", [BAD_YAML, [route(), BAD_ROUTE | {"metadata": {"name": "x"}}]])
def test_a_resource_can_move_out_of_a_broken_file_for_good(broken, start):
    pool = start(servers=[GPU], old=[CPU, key("ann"), route()])
    assert pool.change(old=broken, new=[CPU, key("ann", key="rotated")]) == {"old"}
    assert pool.keys["ann"].sha256 == hash_key(b"rotated")
    pool.change(new=None)
    assert (list(pool.endpoints), pool.keys, list(pool.routes)) == (["gpu"], {}, ["chat"])


def test_a_stray_copy_does_not_bring_a_revoked_key_back(start):
    both = [key("ann"), key("bob")]
    pool = start(servers=[GPU], keys=both)
    assert pool.change(backup=both, keys=[key("ann")]) == {"backup"}
    assert pool.change(keys=BAD_YAML) == {"backup", "keys"}
    assert list(pool.keys) == ["ann"]


def test_changes_that_need_each_other_arrive_together_beside_a_broken_file(start):
    pool = start(servers=[guarded()], token=[secret("token", "upstream", token="1")], routes=[route()])
    renamed = {"servers": [guarded(entry="new")], "token": [secret("token", "upstream", new="2")]}
    assert pool.change(routes=[BAD_ROUTE], **renamed) == {"routes"}
    assert pool.endpoints["gpu"].token == "2"


def test_a_broken_token_is_the_fault_of_its_own_file(start):
    pool = start(servers=[guarded()], token=[secret("token", "upstream", token="1")])
    assert pool.change(servers=[guarded(drain=True)], token=[secret("token", "upstream", token="")]) == {
        "token"
    }
    assert (pool.endpoints["gpu"].token, pool.endpoints["gpu"].drain) == ("1", True)


def test_a_deleted_token_is_not_sent_again_and_its_endpoint_waits_for_another(start):
    pool = start(servers=[guarded()], token=[secret("token", "upstream", token="1")])
    assert pool.change(token=None) == {"servers"}
    assert (pool.endpoints["gpu"].token, pool.endpoints["gpu"].servers) == (None, ())
    assert pool.change(token=[secret("token", "upstream", token="2")]) == set()
    assert pool.endpoints["gpu"].token == "2"


RESOURCES = [
    *(GPU, CPU, guarded(), secret("token", "upstream", token="1"), route(), route("b", aliases=["chat"])),
    *(key("ann"), key("ann", key="2"), key("bob"), key("bob", key="2"), key("bob", admin="?"), BAD_ROUTE),
]
CONTENT = st.just(ManifestFile.unusable("is not YAML")) | st.lists(
    st.sampled_from(RESOURCES), max_size=3
).map(from_documents)


@settings(max_examples=200)
@given(st.lists(st.dictionaries(st.sampled_from("abc"), CONTENT), max_size=5))
def test_after_any_changes_sound_files_are_served_and_deleted_keys_are_not(steps):
    first = {"a": from_documents([GPU, key("ann")])}
    files = LastGoodFiles(first, check_files([], first).snapshot)
    for step in steps:
        files.update(step)
        fresh = check_files([], step)
        assert files.snapshot.endpoints
        if fresh.problems or not fresh.snapshot.endpoints:
            assert files.problems
        else:
            assert (files.snapshot, files.problems) == (fresh.snapshot, {})
        written = {each["metadata"]["name"] for file in step.values() for each in file.manifests}
        if written and not any(file.malformed for file in step.values()):
            assert {each.name for each in files.snapshot.keys} <= written
