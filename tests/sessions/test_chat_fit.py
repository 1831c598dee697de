import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.api.sessions import fit
from corral_gateway.api.sessions.chat_model import to_wire
from corral_gateway.api.sessions.records import Message
from corral_gateway.api.sessions.titles import title_of
from corral_gateway.config.settings import CannotStart, Settings, read_ttl

texts = st.text(st.sampled_from("ab \nü語🐎"), max_size=200)
turns = st.builds(
    lambda question, results, answer: [
        Message("user", question),
        *(Message("tool", result) for result in results),
        Message("assistant", answer),
    ],
    texts,
    st.lists(texts, max_size=2),
    texts,
)
histories = st.lists(turns, max_size=6).map(lambda found: [message for turn in found for message in turn])


@given(texts, st.integers(4, 80))
def test_pieces_are_whole_characters_of_a_useful_size_and_lose_nothing(text, size):
    data, start, pieces = text.encode(), 0, []
    while start < len(data):
        end = fit.piece_end(data, start, size)
        assert 0 < end - start <= size
        assert end == len(data) or end - start >= min(size // 2, size - 3)
        pieces.append(data[start:end].decode())
        start = end
    assert "".join(pieces) == text


def test_a_piece_ends_after_a_line_before_a_word():
    assert fit.head("one two three\nfour five six", 22) == "one two three\n"
    assert fit.head("one two three four five six", 22) == "one two three four "


@given(histories, st.integers(-10, 600))
def test_what_is_kept_is_the_most_whole_turns_that_fit(history, keep):
    count = fit.count_to_summarise(history, keep)
    starts = [index for index, message in enumerate(history) if message.role == "user"]
    assert count in (*starts, len(history))
    assert fit.tokens_of(history[count:]) <= max(keep, 0)
    assert all(fit.tokens_of(history[start:]) > keep for start in starts if 0 < start < count)
    assert count > 0 or len(starts) <= 1


@given(histories, st.integers(4, 200))
def test_only_tool_results_are_shortened_and_they_say_so(history, size):
    short = fit.with_short_results(history, size)
    assert fit.longest_result(short) <= size + len(fit.CUT_MARK)
    for before, after in zip(history, short, strict=True):
        if before != after:
            assert before.role == "tool"
            assert after.content.endswith(fit.CUT_MARK)
            assert before.content.startswith(after.content.removesuffix(fit.CUT_MARK))


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("Ann has 3 horses. She rides on", "Ann has 3 horses."),
        ('He said "No." Then it cost 3.', 'He said "No."'),
        ("1. Oats\n2. Hay and", "1. Oats"),
        ("馬が三頭いる。名前は", "馬が三頭いる。"),
        ("See example.com for", ""),
        ("It is whole!", "It is whole!"),
    ],
)
def test_a_sentence_that_was_cut_off_is_dropped(text, kept):
    assert fit.whole_sentences(text) == kept


def test_results_carry_the_ids_of_their_calls():
    calls = ({"id": "a"}, {"id": "b"})
    wire = to_wire([Message("assistant", "", calls), Message("tool", "1"), Message("tool", "2")])
    assert [message.get("tool_call_id") for message in wire] == [None, "a", "b"]


@given(st.text(max_size=300))
def test_a_title_is_one_short_printable_line(text):
    title = title_of(text)
    assert 0 < len(title) <= 60
    assert title.isprintable()


def test_a_long_title_ends_at_a_word():
    assert title_of("\n Was  ist\nein Pool?") == "Was ist ein Pool?"
    assert title_of("horses " * 20) == "horses " * 7 + "horses…"


def test_session_flags_that_would_be_ignored_or_misread_are_refused():
    assert [read_ttl(text) for text in ("90s", "1h30m", "30d")] == [90, 5400, 2_592_000]
    for text in ("30", "0s", "-1h", "1y", "100ms"):
        with pytest.raises(CannotStart, match="--session-ttl"):
            read_ttl(text)
    for flags in (
        {"no_sessions": True, "session_ttl": 60},
        {"sessions_url": "http://chats", "session_ttl": 60},
        {"sessions_url": "http://chats", "no_sessions": True},
        {"sessions_url": "chats:2330"},
    ):
        with pytest.raises(CannotStart, match="session"):
            Settings(endpoints=("http://127.0.0.1:1",), **flags)
