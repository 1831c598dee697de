import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_pool.report import Report
from corral_pool.sealing import Seal, SealError, new_seal_key
from corral_pool.snapshot import Backend, Endpoint, Key, Route, Server, Snapshot

KEY = new_seal_key()
SEAL = Seal(KEY)
TEXT = st.text(max_size=8)


def some(items):
    return st.lists(items, max_size=2).map(tuple)


SERVERS = st.builds(Server, name=TEXT, url=TEXT, ready=st.booleans())
SNAPSHOTS = st.builds(
    Snapshot,
    revision=st.integers(0, 2**63),
    endpoints=some(st.builds(Endpoint, name=TEXT, servers=some(SERVERS), token=st.none() | TEXT)),
    routes=some(st.builds(Route, name=TEXT, names=some(TEXT), backends=some(st.builds(Backend, model=TEXT)))),
    keys=some(st.builds(Key, name=TEXT, sha256=TEXT, admin=st.booleans())),
    keys_required=st.booleans(),
)


@given(SNAPSHOTS)
def test_a_snapshot_opens_with_its_key_and_no_other(snapshot):
    sealed = SEAL.seal_snapshot(snapshot)
    assert Seal(KEY + b"\r\n").open_snapshot(sealed) == snapshot
    assert sealed != SEAL.seal_snapshot(snapshot)
    with pytest.raises(SealError):
        Seal(new_seal_key()).open_snapshot(sealed)


@given(st.data(), st.integers(1, 255))
def test_a_changed_or_cut_message_is_refused(data, flip):
    sealed = SEAL.seal_snapshot(Snapshot(revision=7))
    at = data.draw(st.integers(0, len(sealed) - 1))
    for damaged in (sealed[:at], sealed[:at] + bytes([sealed[at] ^ flip]) + sealed[at + 1 :], sealed + b"\n"):
        with pytest.raises(SealError):
            SEAL.open_snapshot(damaged)


@given(st.text())
def test_only_a_real_challenge_passes(text):
    SEAL.check_challenge(SEAL.new_challenge())
    for forged in (text, Seal(new_seal_key()).new_challenge()):
        with pytest.raises(SealError):
            SEAL.check_challenge(forged)


def test_a_report_opens_only_as_the_answer_to_its_challenge():
    challenge, report = SEAL.new_challenge(), Report(revision=3)
    sealed = SEAL.seal_report(report, challenge)
    assert SEAL.open_report(sealed, challenge) == report
    with pytest.raises(SealError):
        SEAL.open_report(sealed, SEAL.new_challenge())
    with pytest.raises(SealError):
        SEAL.open_snapshot(sealed)


def test_a_short_key_is_refused():
    with pytest.raises(SealError, match="at least 32"):
        Seal(b"short" + b" " * 40)


@given(SNAPSHOTS, SNAPSHOTS)
def test_the_digest_follows_content_and_not_revision(one, other):
    renumbered = one.model_copy(update={"revision": other.revision})
    assert renumbered.digest() == one.digest()
    assert (one.digest() == other.digest()) == (renumbered == other)
