"""A log with no end flag: open episodes are truncated, finished ones are not, and doubt is an error."""

import re

import numpy as np
import polars as pl
import pytest

import stateworth as sw
from stateworth.episodes import get_truncation_mask
from stateworth.logs.options import LogOptions
from stateworth.logs.reader import read_log

CASE_COUNT = 1000
WAITS = {
    "exponential": lambda rng, size: rng.exponential(10, size),
    "gamma": lambda rng, size: rng.gamma(4, 2.5, size),
    "lognormal": lambda rng, size: rng.lognormal(1.8, 1, size),
    "constant": lambda rng, size: np.full(size, 10.0),
}


def simulate_cases(wait="exponential", exit_probability=0.0, seed=0):
    """Return every event of cases that start in 90 days. A case may also finish in any state."""
    rng = np.random.default_rng(seed)
    waits = np.column_stack([rng.uniform(0, 90, CASE_COUNT), WAITS[wait](rng, (CASE_COUNT, 3))])
    states = np.tile(np.array(["opened", "triaged", "working", "closed"], "U8"), (CASE_COUNT, 1))
    states[::5, 3] = "rejected"
    is_reached = (rng.random((CASE_COUNT, 4)) >= exit_probability).cumprod(1).astype(bool)
    columns = {
        "case": np.arange(CASE_COUNT).repeat(4),
        "day": waits.cumsum(1).ravel(),
        "state": states.ravel(),
    }
    seconds = pl.duration(seconds=(pl.col("day") * 86400).cast(pl.Int64))
    return (
        pl.DataFrame(columns)
        .with_columns(timestamp=pl.datetime(2025, 1, 1) + seconds)
        .filter(is_reached.ravel())
    )


def count_truncated(log, **options):
    return get_truncation_mask(read_log(log, LogOptions(**options)).partitions[0]()).sum()


@pytest.mark.parametrize("wait", WAITS)
def test_open_cases_are_truncated(wait):
    log = simulate_cases(wait).filter(pl.col("day") <= 90).drop("day")
    open_count = CASE_COUNT - log["state"].is_in(["closed", "rejected"]).sum()
    assert count_truncated(log, elapsed="days") == open_count
    findings = read_log(log.reverse(), LogOptions(reward="state = 'closed'")).findings
    assert [(finding.kind, finding.count) for finding in findings] == [("open-episodes", open_count)]
    assert count_truncated(log, elapsed="days", complete="true") == 0


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("exit_probability", [0, 0.3])
def test_finished_cases_are_not_truncated(wait, exit_probability):
    assert count_truncated(simulate_cases(wait, exit_probability), elapsed="days") == 0


def test_open_cases_that_may_have_finished_in_any_state_are_rejected():
    log = simulate_cases(exit_probability=0.2).filter(pl.col("day") <= 90)
    complete = "state IN ('closed', 'rejected')"
    with pytest.raises(sw.InputError, match=re.escape(f"`complete={complete!r}`")):
        read_log(log, LogOptions(elapsed="days"))
    finished_count = log["state"].is_in(["closed", "rejected"]).sum()
    assert count_truncated(log, elapsed="days", complete=complete) == log["case"].n_unique() - finished_count


def simulate_panel(first_months, id_name="customer", time_name="month"):
    rows = [(person, month) for person, first in enumerate(first_months) for month in range(first, 12)]
    states = np.random.default_rng(0).choice(["low", "high"], len(rows))
    return pl.DataFrame(rows, [id_name, time_name], orient="row").with_columns(state=states, reward=0)


def test_panel_is_truncated_in_its_last_period_only():
    panel = simulate_panel([0, 1, 2, 3] * 50).filter((pl.col("customer") >= 40) | (pl.col("month") < 11))
    assert count_truncated(panel, order="month") == 160


def test_balanced_panel_requires_complete():
    panel = simulate_panel([0] * 100)
    with pytest.raises(sw.InputError, match="`complete='false'`"):
        count_truncated(panel, order="month")
    assert count_truncated(panel, order="month", complete="false") == 100


@pytest.mark.parametrize(
    ("id_name", "time_name"), [("customer", "step"), ("case", "time"), ("episode", "day")]
)
def test_fixed_length_episodes_are_finished(id_name, time_name):
    assert count_truncated(simulate_panel([0] * 100, id_name, time_name), order=time_name) == 0


def test_real_panel_is_truncated_and_real_finished_log_is_not(real_logs):
    panel = pl.read_parquet(real_logs / "cdnow/monthly.parquet")
    assert count_truncated(panel, order="month", state="r,f", reward="spend") == 23_570
    assert (
        count_truncated(real_logs / "hospital_billing/events.csv.gz", state="activity", elapsed="days") == 0
    )
