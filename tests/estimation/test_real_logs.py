"""Test `estimate` on real logs, against values that were computed without this package."""

import polars as pl
import pytest
from estimation.helpers import compute_standard_errors, get_finding_kinds
from numpy.testing import assert_allclose

from stateworth import estimate

BASEBALL_COLUMNS = {
    "episode": "game,inning,home",
    "order": "event",
    "state": "bases,outs",
    "next_state": "next_bases,next_outs",
    "reward": "runs",
    "terminated": "next_outs = 3",
}

# The arguments that reproduce each column of expected.csv. "ce" is the certainty-equivalence estimate.
ARGUMENTS_BY_COLUMN = {
    "mc_first": {"method": "mc", "cut_off": "drop"},
    "mc_every": {"method": "mc:visits=every", "cut_off": "drop"},
    "ce": {"method": "batch-td", "cut_off": "drop"},
    "ce_cut_kept": {"method": "batch-td", "cut_off": "continue"},
    "mc_every_cut_as_ended": {"method": "batch-mc", "cut_off": "end"},
}


def estimate_real_log(directory, episode_count=None, **arguments):
    """Estimate the values of the log in `directory`, or of its first `episode_count` episodes."""
    (path,) = directory.glob("*.csv.gz")
    log = pl.read_csv(path).filter(pl.col("episode") < episode_count) if episode_count else path
    columns = BASEBALL_COLUMNS if directory.name == "baseball" else {}
    return estimate(log, **columns, **arguments)


def join_expected_values(directory, **arguments):
    """Return the estimated table of the log in `directory`, with the columns of its expected.csv."""
    result = estimate_real_log(directory, **arguments)
    expected = pl.read_csv(directory / "expected.csv", schema_overrides={"state": pl.String})
    table = result.table.with_columns(state=pl.concat_str(result.state_columns, separator=" "))
    return table.join(expected, on="state", how="left")


@pytest.mark.parametrize(
    ("log_name", "column"),
    [(log_name, column) for log_name in ("baseball", "soccer") for column in ARGUMENTS_BY_COLUMN]
    + [("icu", column) for column in ("mc_first", "mc_every", "ce")],
)
def test_estimate_matches_expected_values_and_standard_errors(real_logs, log_name, column):
    table = join_expected_values(real_logs / log_name, **ARGUMENTS_BY_COLUMN[column])
    assert_allclose(table["value"], table[column], rtol=0, atol=1e-9)
    if f"{column}_se" in table.columns:
        table = table.filter(pl.col("episodes") >= 250)
        if column.startswith("mc"):
            # The mean of a few rare rewards is far from normal, so require a total return of at least 5.
            table = table.filter(pl.col("episodes") * (pl.col("value").abs() * 50) >= 250)
        assert len(table) >= 10
        assert_allclose(compute_standard_errors(table), table[f"{column}_se"], rtol=0.15)


@pytest.mark.parametrize("log_name", ["baseball", "soccer", "icu"])
def test_markov_test_accepts_real_log(real_logs, log_name):
    assert "not-markov" not in get_finding_kinds(estimate_real_log(real_logs / log_name))


def test_soccer_states_without_goals_have_intervals(real_logs):
    table = join_expected_values(real_logs / "soccer", method="mc", cut_off="drop").filter(value=0)
    assert len(table) == 32
    assert (table["low"] == 0).all()
    assert (table["high"] > table["ce"]).mean() > 0.9


@pytest.mark.parametrize(("episode_count", "min_coverage"), [(None, 0.92), (1000, 0.9)])
def test_icu_intervals_cover_exact_values(real_logs, episode_count, min_coverage):
    table = join_expected_values(real_logs / "icu", episode_count=episode_count)
    assert table.select(pl.col("exact_expert").is_between("low", "high").mean()).item() >= min_coverage
    assert table["low"].min() >= 0
    assert table["high"].max() <= 1
