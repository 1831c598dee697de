import pytest

from tests.chart.values_page import PAGE, VALUES, page


def test_the_page_is_up_to_date():
    assert PAGE.read_text() == page(VALUES.read_text()), "run: python -m tests.chart.values_page"


def test_a_comment_becomes_a_row():
    assert page("a:\n  # One,\n  # or | two.\n  b: [1]\n").endswith("| `a.b` | `[1]` | One, or \\| two. |\n")


def test_a_value_needs_a_comment():
    with pytest.raises(ValueError, match=r"a\.c needs a comment"):
        page("a:\n  # Fine.\n  b: 1\n  c: {}\n")
