import contextlib
import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sl_tracker import InputError
from sl_tracker.points.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("7e9", 7e9),
        ("7B", 7e9),
        (" 1.4 t ", 1.4e12),
        ("1.1B", 1.1e9),
        ("1,5B", 1.5e9),
        (".5M", 5e5),
        ("1.125B", 1.125e9),
        ("124 million", 124e6),
        ("1,300,000", 1.3e6),
        ("1.300.000", 1.3e6),
        ("1\u202f300\u202f000", 1.3e6),
        ("1_300_000", 1.3e6),
        ("1'300'000", 1.3e6),
        ("1,234.5k", 1_234_500),
        ("1,2E+09", 1.2e9),
        ("１２４Ｍ", 124e6),
        (np.int64(500), 500),
    ],
)
def test_spellings(text, value):
    assert parse_size(text) == value


@pytest.mark.parametrize(
    "size",
    [
        "",
        "B",
        "7GB",
        "1,30,0",
        "1..2",
        "-7B",
        "0",
        "nan",
        "inf",
        "1e999",
        "9" * 999,
        "10²",
        None,
        True,
        [1],
        10**999,
    ],
    ids=lambda size: repr(size)[:12],
)
def test_what_is_no_size_is_refused(size):
    with pytest.raises(InputError, match="7B"):
        parse_size(size)


@pytest.mark.parametrize(("text", "readings"), [("1,300", "1300 or 1.3"), ("1,300M", "1300M or 1.3M")])
def test_an_ambiguous_comma_is_refused_with_both_readings(text, readings):
    with pytest.raises(InputError, match=readings):
        parse_size(text)


@pytest.mark.parametrize(
    ("value", "text"),
    [(500, "500"), (999_999, "1M"), (124.4e6, "124M"), (1.4e12, "1.4T"), (5.76e23, "5.76e23")],
)
def test_format(value, text):
    assert format_size(value) == text


@given(st.floats(1e-6, 1e40))
def test_a_size_survives_being_written(value):
    assert parse_size(repr(value)) == value
    assert parse_size(format_size(value)) == pytest.approx(value, rel=0.005)


@given(st.integers(10**6, 10**15), st.sampled_from(",. _'\xa0"))
def test_digit_groups_change_nothing(count, separator):
    assert parse_size(f"{count:,}".replace(",", separator)) == count


@given(st.text("0123456789.,_ eE+-kMBT", max_size=12) | st.text())
@example("٣,٥")
def test_any_text_gives_a_size_or_our_error(text):
    with contextlib.suppress(InputError):
        assert 0 < parse_size(text) < math.inf
