"""Test the limits of values that extend beyond the longest episodes."""

import numpy as np
import polars as pl
import pytest
from estimation.helpers import (
    METHODS_WITH_INTERVALS,
    build_subscriptions,
    compute_standard_errors,
    get_finding_kinds,
)
from scipy import stats

from stateworth import estimate


def sample_hidden_types(time_limit):
    rng = np.random.default_rng(0)
    return build_subscriptions(rng.geometric(rng.choice([0.3, 0.03], 2000)), time_limit)


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
@pytest.mark.parametrize("sign", [1, -1])
def test_hidden_type_makes_outer_limit_infinite(method, sign):
    actual = estimate(sample_hidden_types(12).with_columns(pl.col("reward") * sign), method)

    inner_limit, outer_limit = sorted(sign * limit for limit in actual.overall.row(0)[1:])
    assert 10 < inner_limit < (1 / 0.3 + 1 / 0.03) / 2
    assert outer_limit == np.inf
    assert "`horizon` set to at most 12" in next(f.advice for f in actual.findings if f.kind == "drift")


def test_terminations_at_time_limit_of_event_log_keep_extrapolation():
    """The last row of a truncated episode is not a step, so only terminating episodes have 12 steps."""
    log = sample_hidden_types(12).drop("next_state")
    assert log.filter("terminated", step=11).height >= 10

    actual = estimate(log)

    assert "drift" in get_finding_kinds(actual)
    assert actual.overall["high"].item() == np.inf


def test_fixed_length_episodes_are_not_extrapolated():
    truncated_logs = [build_subscriptions(np.full(100, 4), time_limit) for time_limit in (1, 2, 3)]
    logs = [build_subscriptions(np.full(300, 4), 10), *truncated_logs]
    log = pl.concat(part.with_columns(pl.col("episode") + 1000 * index) for index, part in enumerate(logs))
    assert "drift" not in get_finding_kinds(estimate(log))


def test_drift_is_ignored_if_few_steps_are_extrapolated():
    actual = estimate(sample_hidden_types(200))
    assert "cut-off" in get_finding_kinds(actual)
    assert np.isfinite(actual.overall["high"].item())


@pytest.mark.parametrize(("episode_count", "time_limit"), [(500, 20), (1, 150)])
def test_falling_rewards_lower_limit_to_observed_return(episode_count, time_limit):
    gamma, decay = 0.99, 0.95
    log = build_subscriptions(np.full(episode_count, 1000), time_limit)
    noise = np.random.default_rng(0).gamma(10, 0.1, len(log))

    actual = estimate(log.with_columns(reward=decay ** pl.col("step") * noise), gamma=gamma)

    assert "drift" in get_finding_kinds(actual)
    assert actual.overall["low"].item() < 1 / (1 - gamma * decay) < actual.overall["high"].item() < np.inf


@pytest.mark.parametrize("dropped_columns", [[], ["next_state"]], ids=["transitions", "events"])
def test_drift_test_rarely_rejects_markov_log(dropped_columns):
    log_count, episode_count, nominal_rate = 200, 300, 0.01
    rng = np.random.default_rng(0)
    log = build_subscriptions(rng.geometric(0.1, log_count * episode_count), 6).drop(dropped_columns)
    log = log.with_columns(log_index=pl.col("episode") // episode_count, reward=rng.normal(1, 1, len(log)))

    findings = estimate(log, by="log_index").findings

    actual = sum(finding.count for finding in findings if finding.kind == "drift")
    assert actual <= stats.binom.ppf(0.999, log_count, nominal_rate)


@pytest.mark.parametrize("horizon", [None, 150])
def test_insignificant_trend_widens_mostly_extrapolated_value(horizon):
    """Test logs in which the drift test rejects about a fifth, and ordinary intervals never cover."""
    log_count, episode_count, churn_rates = 100, 300, np.array([0.3, 0.03])
    rng = np.random.default_rng(0)
    log = build_subscriptions(rng.geometric(rng.choice(churn_rates, log_count * episode_count)), 4)
    log = log.with_columns(log_index=pl.col("episode") // episode_count)

    actual = estimate(log, by="log_index", horizon=horizon).overall

    expected = np.mean((1 - (1 - churn_rates) ** (horizon or np.inf)) / churn_rates)
    assert (actual["high"] > expected).mean() > 0.55


def test_typical_markov_log_keeps_ordinary_width():
    log_count, episode_count, churn_rate = 100, 300, 0.14
    log = build_subscriptions(np.random.default_rng(0).geometric(churn_rate, log_count * episode_count), 4)
    log = log.with_columns(log_index=pl.col("episode") // episode_count)

    actual = compute_standard_errors(estimate(log, by="log_index").overall)

    expected = np.sqrt((1 - churn_rate) / (churn_rate * len(log) / log_count)) / churn_rate  # Delta method.
    assert np.median(actual) < 1.3 * expected


def test_drift_test_ignores_rounding_error():
    log = build_subscriptions(np.full(500, 1000), 7).with_columns(reward=0.1)
    assert "drift" not in get_finding_kinds(estimate(log, gamma=0.97))


@pytest.mark.parametrize(("time_limit", "expected"), [(6, "cannot check"), (1000, "do not differ")])
def test_summary_reports_agreement_only_without_extrapolation(time_limit, expected):
    log = build_subscriptions(np.random.default_rng(0).geometric(0.1, 500), time_limit)
    assert expected in estimate(log).summary[2]


@pytest.mark.parametrize("termination_count", [1, 3, 10])
def test_few_terminations_give_exact_upper_limit(termination_count):
    """Test a state with few terminations, in a log in which another state has many."""
    indices = np.arange(100)
    log = build_subscriptions(np.where(indices < termination_count, 1 + indices % 6, 1000), 6)
    trials = build_subscriptions(np.ones(500, int), 6)
    trials = trials.with_columns(pl.col("episode") + 100, state=pl.lit("trial"))

    actual = estimate(pl.concat([log, trials])).table.filter(state="active")["high"].item()

    expected = 1 / stats.binomtest(termination_count, len(log)).proportion_ci().low
    assert actual == pytest.approx(expected, rel=0.02)


def test_no_termination_allows_positive_termination_rate():
    gamma, log = 0.99, build_subscriptions(np.full(100, 1000), 6)
    expected = 1 / (1 - gamma + gamma * stats.binomtest(0, len(log)).proportion_ci().high)
    assert estimate(log, gamma=gamma).overall["low"].item() == pytest.approx(expected, rel=0.01)


def test_cdnow_interval_contains_reference_value(real_logs):
    """Test against 223, the lifetime value of a BG/NBD model."""
    path = real_logs / "cdnow" / "monthly.parquet"
    actual = estimate(path, order="month", state="r,f", reward="spend", gamma=0.99, truncated="month = 17")
    assert actual.overall["low"].item() < 223 < actual.overall["high"].item()
    assert "drift" in get_finding_kinds(actual)
