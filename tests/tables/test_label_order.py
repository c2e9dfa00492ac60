import polars as pl
import pytest

from stateworth.tables.label_order import has_numeric_text, sort_by_labels


@pytest.mark.parametrize(
    "expected",
    [
        ["<2", "2", "2-5", "5 to 10", "10\N{EN DASH}20", "30+", "other", "unknown", None],
        ["(-inf, 0)", "[0, 5)", "[5,100)", "[100,500)", "[500, inf)"],
        ["-20--10", "-10--5", "-1.5", "2", "10", "1e3"],
        ["under $500", "$500-$999", "$1,000-$9,999", "$10,000 or more"],
        ["3 days or less", "4-9 days", "10-20 days", ">= 21 days"],
        ["2024-01-31", "2024-02-01", "2025-01-01"],
        [2, 10, None],
    ],
)
def test_sort_by_labels_orders_numbers_and_ranges_by_value(expected):
    for labels in (expected[::-1], sorted(expected, key=str)):
        assert sort_by_labels(pl.DataFrame({"text": labels}), ["text"])["text"].to_list() == expected


def test_has_numeric_text_requires_majority():
    assert has_numeric_text(pl.Series(["1-2", "3+", "unknown"]))
    assert not has_numeric_text(pl.Series(["home", "cart", "404"]))
    assert not has_numeric_text(pl.Series([], dtype=pl.String))
