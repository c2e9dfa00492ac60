import math

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stateworth.report.formatting import format_columns
from stateworth.report.spec import IntervalColumns


def format_values(rows):
    """Return the text of the value in each (value, low, high) of `rows`."""
    table = pl.DataFrame(rows, dict.fromkeys(("value", "low", "high"), pl.Float64), orient="row")
    return format_columns(table, interval_columns=IntervalColumns("low", "high", ("value",)))["value"]


@pytest.mark.parametrize(
    ("half_width", "expected"),
    [(250.0, "1230"), (1.0, "1234.6"), (0.02, "1234.568"), (0.0, "1234.6"), (None, "1234.6")],
)
def test_format_columns_rounds_value_to_interval_width(half_width, expected):
    value = 1234.56789
    bounds = (None, None) if half_width is None else (value - half_width, value + half_width)
    assert format_values([(value, *bounds)]) == [expected]


def test_format_columns_preserves_nulls_small_values_and_numeric_labels():
    table = pl.DataFrame({"state": [0.123456789, 1.0, 2.0, 3.0], "value": [5.25, None, 3e-7, -1e-17]})
    expected = {"state": ["0.123456789", "1.0", "2.0", "3.0"], "value": ["5.25", "-", "3e-07", "0.00"]}
    assert format_columns(table, label_columns=["state"]) == expected


@given(st.floats(-1e12, 1e12), st.floats(1e-9, 1e9))
def test_format_columns_has_small_rounding_error(value, half_width):
    [text] = format_values([(value, value - half_width, value + half_width)])
    assert abs(float(text) - value) <= max(half_width / 8, 1e-4 * abs(value))


OPTIONAL_FLOATS = st.none() | st.floats()


@given(st.lists(st.tuples(OPTIONAL_FLOATS, OPTIONAL_FLOATS, OPTIONAL_FLOATS), min_size=1))
def test_format_columns_accepts_any_float(rows):
    for (value, _, _), text in zip(rows, format_values(rows), strict=True):
        assert (text == "-") == (value is None or math.isnan(value))
        assert len(text) < 35
