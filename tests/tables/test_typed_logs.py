"""Expressions and dates have one type throughout a log, as seen through `estimate`."""

from datetime import date

import polars as pl
import pytest

import stateworth as sw
from stateworth import InputError
from stateworth.tables import text_blocks

ZONES = """shipped,due
2025-03-25T10:00:00+02:00,2025-03-25T09:00:00+00:00
2025-03-25T08:00:00-05:00,2025-03-25T09:00:00+00:00"""
DAY_FIRST_DATES = "shipped,due\n10/03/2025,09/04/2025\n25/03/2025,01/04/2025\n02/05/2025,30/04/2025"


@pytest.fixture
def estimate_rewards(tmp_path):
    """Return a function that makes each row of CSV text an episode, and returns the value of each row."""

    def estimate_rows(text, reward, **options):
        header, *rows = text.splitlines()
        lines = [f"episode,state,{header}", *(f"{index},s{index},{row}" for index, row in enumerate(rows))]
        path = tmp_path / "log.csv"
        path.write_text("\n".join(lines))
        return sw.estimate(path, "batch-mc", reward=reward, **options).table["value"].to_list()

    return estimate_rows


@pytest.mark.parametrize(
    ("text", "reward", "expected"),
    [
        (ZONES, "shipped > due", [0, 1]),
        (DAY_FIRST_DATES, "coalesce(shipped,due) > due", [0, 0, 1]),
        ("clicks\n1", "clicks / 3000000.0", [1 / 3e6]),
        ("n\n12", "power(10, n)", [1e12]),
        ("x\n4000000000", "x*x", [1.6e19]),
    ],
    ids=["zones", "day first", "small quotient", "power", "product"],
)
def test_estimate_evaluates_expression_by_value(estimate_rewards, text, reward, expected):
    assert estimate_rewards(text, reward) == pytest.approx(expected, rel=1e-12, abs=0)


def test_estimate_names_row_of_non_numeric_operand(estimate_rewards):
    text = "a,b\n10,9\n9,10\n100,20\nNA,3"
    with pytest.raises(InputError, match=r"row 5 .*'a' is 'NA'"):
        estimate_rewards(text, "(a) > (b)")
    assert estimate_rewards(text, "coalesce(nullif(a, 'NA'), 0) > b") == [1, 0, 1, 0]


def test_estimate_advises_quotes_for_name_with_space(estimate_rewards):
    with pytest.raises(InputError, match="double quotes"):
        estimate_rewards("net,net profit\n1,10", "2 * net profit")
    assert estimate_rewards("net,net profit\n1,10", '2 * "net profit"') == [20]


def test_estimate_advises_date_format_for_ambiguous_operand(estimate_rewards):
    text = "shipped,due\n01/02/2025,02/01/2025"
    with pytest.raises(InputError, match="`date_format='%d/%m/%Y'`"):
        estimate_rewards(text, "shipped > due")
    assert estimate_rewards(text, "shipped > due", date_format="%d/%m/%Y") == [1]


@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_estimate_compares_stored_date_with_quoted_date(tmp_path, suffix):
    frame = pl.DataFrame(
        {"episode": [1, 2], "state": ["a", "b"], "day": [date(2024, 1, 1), date(2024, 1, 2)]}
    )
    path = tmp_path / f"log.{suffix}"
    if suffix == "xlsx":
        pytest.importorskip("python_calamine")
        frame.write_excel(path)
    else:
        frame.write_parquet(path)
    assert sw.estimate(path, "batch-mc", reward="day >= '2024-01-02'").table["value"].to_list() == [0, 1]


def estimate_opening_value(directory, time_pairs, **options):
    """Return the value of "open" in a log with a case for each pair of times, whose closing row is first."""
    rows = [f"{case},close,{end}\n{case},open,{start}\n" for case, (start, end) in enumerate(time_pairs)]
    path = directory / "log.csv"
    path.write_text("case,state,timestamp\n" + "".join(rows))
    return sw.estimate(path, "batch-mc", **options).table.filter(state="open")["value"].item()


def test_estimate_reads_day_first_dates_that_late_rows_determine(tmp_path, monkeypatch):
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 100)
    time_pairs = [("01/02/2024", "03/02/2024")] * 20 + [("13/02/2024", "15/02/2024")]
    assert estimate_opening_value(tmp_path, time_pairs, elapsed="days") == pytest.approx(2)


def test_estimate_orders_rows_by_nanoseconds(tmp_path):
    time_pairs = [("2024-01-01 00:00:00.000000001", "2024-01-01 00:00:00.000000002")]
    assert estimate_opening_value(tmp_path, time_pairs, reward="1") == 2


def test_estimate_reads_fractional_seconds_as_python_does(tmp_path):
    time_pairs = [("01/02/2024 00:00:00.8", "01/02/2024 00:00:01.0")]
    value = estimate_opening_value(
        tmp_path, time_pairs, elapsed="seconds", date_format="%d/%m/%Y %H:%M:%S.%f"
    )
    assert value == pytest.approx(0.2)
