"""Remaining times from logs with open cases, against Kaplan-Meier estimates and exact values."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from estimation.helpers import METHODS_WITH_INTERVALS, NORMAL_QUANTILE, get_intervals
from reference.open_cases import (
    CLOSED,
    SCENARIOS,
    WINDOW_DAYS,
    Scenario,
    estimate_export,
    simulate_export,
)
from scipy import stats

import stateworth as sw

MAX_STANDARD_ERRORS = 3.5


def build_single_wait_log(start, wait, outcome=CLOSED, **columns):
    """Return the export of cases that enter state 0 at `start`, and `outcome` after `wait`."""
    opened = pl.DataFrame({"case": np.arange(len(start)), "state": 0, "day": start, **columns})
    finished = opened.with_columns(state=np.zeros(len(start), np.int32) + outcome, day=start + wait)
    return pl.concat([opened, finished], how="vertical_relaxed").filter(pl.col("day") <= WINDOW_DAYS)


def compute_exact_values(scenario, gamma=1.0):
    """Return the values of the states other than CLOSED, from the Bellman equations."""
    probability = np.array(scenario.probability)
    mean_wait = (probability * np.array(scenario.mean_wait)).sum(axis=1)
    return np.linalg.solve(np.eye(CLOSED) - gamma * probability[:, :CLOSED], mean_wait)


def assert_near(table, expected, max_relative_error):
    value, low, high = get_intervals(table).T
    standard_error = (high - low) / (2 * NORMAL_QUANTILE)
    assert (abs(value - expected) <= MAX_STANDARD_ERRORS * standard_error).all()
    np.testing.assert_allclose(value, expected, rtol=max_relative_error)


def get_finding_kinds(result):
    return {finding.kind for finding in result.findings}


def test_single_wait_matches_kaplan_meier_and_greenwood():
    rng = np.random.default_rng(0)
    start, wait = rng.integers(40, WINDOW_DAYS + 1, 3000), rng.integers(1, 31, 3000)
    is_open = start + wait > WINDOW_DAYS
    observed = np.minimum(wait, WINDOW_DAYS - start)
    curve = stats.ecdf(stats.CensoredData.right_censored(observed, is_open)).sf
    survival = curve.evaluate(np.arange(30))

    days = np.arange(1, 30)[:, None]
    at_risk, events = (observed >= days).sum(axis=1), ((observed == days) & ~is_open).sum(axis=1)
    remaining_area = survival[::-1].cumsum()[::-1][1:]
    greenwood_variance = (remaining_area**2 * events / (at_risk * (at_risk - events))).sum()

    value, low, high = estimate_export(build_single_wait_log(start, wait), "batch-td").table.row(0)[1:4]
    assert value == pytest.approx(survival.sum(), rel=1e-10)
    assert (high - low) / (2 * NORMAL_QUANTILE) == pytest.approx(greenwood_variance**0.5, rel=0.01)


def test_exponential_tail_is_exposure_divided_by_events():
    # Two waits end after 2 and 6 days, and a third has lasted 4. The tail starts at 2, with 6 days exposed.
    log = build_single_wait_log(np.array([0, 0, 86]), np.array([2, 6, 99]))
    assert estimate_export(log, "batch-td").overall["value"].item() == pytest.approx(2 + 6 / 2)


@pytest.mark.parametrize("gamma", [1.0, 0.8, 0.0])
@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_constant_waits_give_exact_values(method, gamma):
    scenario = SCENARIOS["constant"]
    table = estimate_export(simulate_export(scenario, 0), method, gamma=gamma).table.head(CLOSED)
    np.testing.assert_allclose(table["value"], compute_exact_values(scenario, gamma), rtol=1e-9)
    assert np.isfinite(get_intervals(table)).all()


@pytest.mark.parametrize("name", ["exponential", "lognormal", "branching", "looping", "growing"])
@pytest.mark.parametrize(("method", "gamma"), [("auto", 1.0), ("batch-td", 0.8), ("mc", 1.0)])
def test_values_are_consistent(name, method, gamma):
    scenario = SCENARIOS[name]._replace(case_count=40_000)
    result = estimate_export(simulate_export(scenario, 1), method, gamma=gamma)
    expected = compute_exact_values(scenario, gamma)
    assert_near(result.table.head(CLOSED), expected, 0.03)
    assert_near(result.overall, expected[0], 0.03)


def test_intervals_cover_with_competing_risks():
    scenario, log_count = SCENARIOS["looping"], 40
    expected = compute_exact_values(scenario)[0]
    overall = [estimate_export(simulate_export(scenario, seed)).overall for seed in range(log_count)]
    value, low, high = get_intervals(pl.concat(overall)).T
    assert ((low <= expected) & (expected <= high)).sum() >= stats.binom.ppf(0.001, log_count, 0.95)
    assert np.median(high - low) < 1.5 * 2 * NORMAL_QUANTILE * value.std()


def test_correlated_waits_are_corrected_and_covered():
    # Without age weights, the last state's value is 8% too low.
    log = simulate_export(SCENARIOS["correlated"]._replace(case_count=40_000), 0)
    value, low, high = get_intervals(estimate_export(log).table.head(CLOSED)).T
    expected = np.array([30, 20, 10])
    np.testing.assert_allclose(value, expected, rtol=0.045)
    assert ((low < expected) & (expected < high)).all()


def test_original_counts():
    log = simulate_export(SCENARIOS["looping"], 0)
    result = estimate_export(log)
    expected = log.group_by("state").agg(visits=pl.len(), episodes=pl.col("case").n_unique()).sort("state")
    assert result.table.select(expected.columns).rows() == expected.rows()
    (finding,) = (finding for finding in result.findings if finding.kind == "cut-off")
    assert finding.count == log["case"].n_unique() - (log["state"] == CLOSED).sum()


def test_negative_sign():
    log = simulate_export(SCENARIOS["lognormal"], 0)
    times, costs = (get_intervals(estimate_export(log, elapsed=unit).table) for unit in ("days", "-days"))
    np.testing.assert_allclose(costs, -times[:, [0, 2, 1]], atol=1e-9)


def test_weights_count_as_copies():
    log = simulate_export(SCENARIOS["branching"], 0).with_columns(weight=pl.col("case") % 3)
    copies = [
        log.filter(pl.col("weight") > index).with_columns(pl.col("case") * 2 + index) for index in (0, 1)
    ]
    expected = estimate_export(pl.concat(copies).drop("weight"), "batch-td").table
    actual = estimate_export(log, "batch-td", weight="weight").table
    np.testing.assert_allclose(actual["value"], expected["value"], rtol=1e-9)
    np.testing.assert_allclose(get_intervals(actual)[:CLOSED], get_intervals(expected)[:CLOSED], rtol=0.01)


def test_groups_are_estimated_separately():
    logs = [
        simulate_export(SCENARIOS[name], 0).with_columns(pl.col("case") * 2 + index, team=index)
        for index, name in enumerate(["growing", "looping"])
    ]
    expected = np.concatenate([estimate_export(log, "batch-td").table["value"] for log in logs])
    np.testing.assert_allclose(
        estimate_export(pl.concat(logs), "batch-td", by="team").table["value"], expected
    )


def test_overall_value_with_history():
    scenario = SCENARIOS["looping"]._replace(case_count=20_000)
    result = estimate_export(simulate_export(scenario, 0), history=1)
    assert_near(result.overall, compute_exact_values(scenario)[0], 0.03)


def test_result_is_independent_of_files_and_executor(tmp_path):
    log = simulate_export(SCENARIOS["looping"], 0)
    for index in range(3):
        log.filter(pl.col("case") % 3 == index).write_parquet(tmp_path / f"{index}.parquet")
    with ThreadPoolExecutor(2) as executor:
        actual = estimate_export(str(tmp_path / "*.parquet"), episode="case", executor=executor)
    np.testing.assert_allclose(actual.table["value"], estimate_export(log).table["value"])


def test_step_size_method():
    log = simulate_export(SCENARIOS["constant"], 0)
    np.testing.assert_allclose(estimate_export(log, "td:step=0.1").table["value"], [30, 20, 10, 0], atol=1e-6)


@pytest.mark.parametrize(("elapsed", "limit"), [("days", "high"), ("-days", "low")])
def test_infinite_limit_for_long_waits(elapsed, limit):
    rng = np.random.default_rng(0)
    log = build_single_wait_log(rng.uniform(0, WINDOW_DAYS, 20_000), rng.exponential(80, 20_000))
    result = estimate_export(log, elapsed=elapsed)
    assert np.isfinite(result.overall["value"].item())
    assert np.isinf(result.overall[limit].item())
    assert "long-waits" in get_finding_kinds(result)


@pytest.mark.parametrize("gamma", [1.0, 0.9])
@pytest.mark.parametrize("finished_fraction", [0.0, 0.8])
def test_null_for_unending_waits(finished_fraction, gamma):
    rng = np.random.default_rng(0)
    wait = np.where(rng.random(1000) < finished_fraction, 5, 1000)
    result = estimate_export(build_single_wait_log(rng.uniform(0, WINDOW_DAYS, 1000), wait), gamma=gamma)
    assert result.overall.row(0) == (None, None, None)
    assert get_finding_kinds(result) & {"long-waits", "undetermined"}


def test_null_upstream_of_state_without_exits():
    rng = np.random.default_rng(0)
    outcome = np.where(rng.random(1000) < 0.1, 1, CLOSED)
    log = build_single_wait_log(rng.uniform(0, WINDOW_DAYS, 1000), rng.exponential(12, 1000), outcome)
    result = estimate_export(log)
    assert result.overall["value"].item() is None
    assert get_finding_kinds(result) & {"long-waits", "not-markov"} == {"long-waits"}


def test_infinite_limit_for_long_non_markov_episodes():
    # Cases alternate between two states. They close either quickly, or long after the log has ended.
    logs = [
        simulate_export(
            Scenario("gamma", ((0, 1, 0, 0), (0, 0, 1, 0), (0, 1 - p, 0, p)), 2), index
        ).with_columns(pl.col("case") * 2 + index)
        for index, p in enumerate([0.8, 0.02])
    ]
    result = estimate_export(pl.concat(logs))
    assert result.overall["high"].item() == np.inf
    assert "long-episodes" in get_finding_kinds(result)


def build_action_log(slow_wait):
    rng = np.random.default_rng(0)
    is_slow = rng.random(4000) < 0.5
    wait = np.where(is_slow, slow_wait, 10) * rng.gamma(8, 1 / 8, 4000)
    action = np.where(is_slow, "slow", "fast")
    return build_single_wait_log(rng.uniform(0, WINDOW_DAYS, 4000), wait, action=action)


def test_action_values_and_policies():
    log = build_action_log(30)
    assert_near(estimate_export(log, by_action=True).table.filter(state=0), [10, 30], 0.03)
    assert_near(estimate_export(log, policy={0: "slow"}).overall, 30, 0.03)
    options = {"order": "day", "elapsed": "-days", "complete": f"state = {CLOSED}", "as_of": WINDOW_DAYS}
    assert_near(sw.improve(log, **options).overall, [-20, -10], 0.05)


def test_error_for_action_with_unending_waits():
    with pytest.raises(sw.InputError, match="After the action 'slow' in the state 0, the longest waits"):
        estimate_export(build_action_log(200), by_action=True)


@pytest.mark.parametrize(("as_of", "is_null"), [(datetime(2013, 5, 1), True), (datetime(2015, 1, 1), False)])
def test_hospital_billing_snapshot(real_logs, as_of, is_null):
    events = pl.read_csv(real_logs / "hospital_billing" / "events.csv.gz", try_parse_dates=True)
    snapshot = events.select(
        "case_id", "activity", "timestamp", closed=pl.col("timestamp").max().over("case_id") < as_of
    ).filter(pl.col("timestamp") < as_of)
    result = sw.estimate(snapshot, elapsed="days", complete="closed")
    value, low, high = result.overall.row(0)
    assert ("long-waits" in get_finding_kinds(result)) == is_null
    assert value is None if is_null else low < 165.5 < high


def test_censored_last_row_has_null_td_error():
    log = build_single_wait_log(np.array([0, 0, 86]), np.array([2, 6, 99]))
    steps = estimate_export(log, "batch-td", credit=True).table
    assert steps["value"].null_count() == 0
    assert steps.filter(pl.col("td_error").is_null() | pl.col("next_value").is_null())["case"].to_list() == [
        2
    ]


@pytest.mark.parametrize("method", ["batch-td", "batch-mc", "auto"])
@pytest.mark.parametrize("name", ["gamma", "looping"])
def test_horizon_with_open_cases_matches_exact_values(name, method):
    scenario = SCENARIOS[name]._replace(case_count=20_000)
    mean_wait = compute_exact_values(scenario, gamma=0)
    expected = mean_wait + np.array(scenario.probability)[:, :CLOSED] @ mean_wait
    table = estimate_export(simulate_export(scenario, 0), method, horizon=2).table
    assert_near(table.head(CLOSED), expected, max_relative_error=0.05)
