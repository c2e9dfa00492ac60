"""Confidence limits that are infinite, in each output format."""

import json
from math import inf

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from polars.testing import assert_frame_equal
from report.result_builders import build_estimate, build_estimate_with_infinite_limits

from stateworth.messages import format_estimate


def get_arrow_endpoints(ax):
    """Return the tail and the tip of each arrow as drawn, in data coordinates."""
    ax.figure.draw_without_rendering()
    to_data = ax.transData.inverted()
    return [(arrow.xyann, to_data.transform(arrow.xycoords.transform(arrow.xy))) for arrow in ax.texts]


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(64, inf, "64 to infinity"), (-inf, 75, "-infinity to 75"), (-inf, inf, "-infinity to infinity")],
)
def test_format_estimate_spells_out_infinity(low, high, expected):
    assert format_estimate(69, low, high, unit="days") == f"69 days (95% interval {expected})"


def test_table_rounds_row_to_finite_side_of_interval():
    _, *rows = repr(build_estimate_with_infinite_limits()).split("\n\n")[1].splitlines()
    assert [row.split() for row in rows] == [
        ["no_high", "69", "64", "inf"],
        ["finite", "40", "35", "45"],
        ["no_low", "20.12", "-inf", "20.32"],
        ["neither", "50.123", "-inf", "inf"],
    ]


def test_dot_plot_draws_arrow_to_edge_of_axes():
    ax = build_estimate_with_infinite_limits().plot(Figure().add_subplot())
    left, right = ax.get_xlim()
    assert 0 < left < 20 and 70 < right < 100
    np.testing.assert_allclose(ax.collections[0].get_segments()[0], [(64.321, 0), (69.1234, 0)])
    for x_limits in [(left, right), (-100, 200)]:
        left, right = ax.set_xlim(x_limits)
        expected = [
            [(20.1234, 2), (left, 2)],
            [(50.1234, 3), (left, 3)],
            [(69.1234, 0), (right, 0)],
            [(50.1234, 3), (right, 3)],
        ]
        np.testing.assert_allclose(get_arrow_endpoints(ax), expected, atol=1e-9)


def test_rank_plot_draws_arrow_to_edge_of_axes():
    table = build_estimate({"state": list(range(50))}).table
    table = table.with_columns(high=pl.when(value=-3).then(inf).otherwise("high"))
    ax = build_estimate(table=table).plot(Figure().add_subplot())
    _, top = ax.get_ylim()
    np.testing.assert_allclose(get_arrow_endpoints(ax), [[(1, -3), (1, top)]])


@pytest.mark.parametrize(
    ("file_name", "read_table"), [("a.csv", pl.read_csv), ("a.parquet", pl.read_parquet)]
)
def test_csv_and_parquet_preserve_infinity(file_name, read_table, tmp_path):
    estimate = build_estimate_with_infinite_limits()
    estimate.save(tmp_path / file_name)
    assert_frame_equal(read_table(tmp_path / file_name), estimate.table, check_exact=True)


def test_json_writes_infinity_as_null(tmp_path):
    build_estimate_with_infinite_limits().save(tmp_path / "a.json")
    rows = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    expected = [(64.321, None), (35.0, 45.0), (None, 20.321), (None, None)]
    assert [(row["low"], row["high"]) for row in rows] == expected
