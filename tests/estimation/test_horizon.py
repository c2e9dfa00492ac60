"""Test the values of the next N steps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from estimation.helpers import (
    BATCH_METHODS,
    METHODS_WITH_INTERVALS,
    build_log,
    build_subscriptions,
    compute_standard_errors,
    get_finding_kinds,
    get_intervals,
    sample_episodes,
)
from numpy.testing import assert_allclose

from stateworth import InputError, estimate

STATE_COUNT = 5


def compute_reference_values(episodes, method, gamma, horizon, weights):
    """Return the values by definition, with a column for each row of `weights`, which weighs the episodes."""
    reward_sums, counts = np.zeros((2, STATE_COUNT, len(weights)))
    transitions = np.zeros((STATE_COUNT, STATE_COUNT, len(weights)))
    for weight, episode in zip(weights.T, episodes, strict=True):
        for step in episode:
            reward_sums[step.state] += weight * step.reward
            counts[step.state] += weight
            if step.next_state is not None:
                transitions[step.state, step.next_state] += weight
    V = [np.zeros_like(counts)]
    for _ in range(horizon):
        V.append((reward_sums + gamma * (transitions * V[-1]).sum(axis=1)) / counts)
    if method == "batch-td":
        return V[horizon]

    return_sums, counts = np.zeros((2, *counts.shape))
    for weight, episode in zip(weights.T, episodes, strict=True):
        for t, step in enumerate(episode):
            if method == "mc" and any(earlier.state == step.state for earlier in episode[:t]):
                continue
            window = episode[t : t + horizon]
            G = sum(gamma**k * later.reward for k, later in enumerate(window))
            if window[-1].next_state is not None:
                G += gamma ** len(window) * V[horizon - len(window)][window[-1].next_state]
            return_sums[step.state] += weight * G
            counts[step.state] += weight
    return return_sums / counts


def sample_hidden_types(time_limit, episode_count=2000):
    rng = np.random.default_rng(0)
    lengths = rng.geometric(rng.choice([0.3, 0.03], episode_count))
    return lengths, build_subscriptions(lengths, time_limit)


@pytest.mark.parametrize("method", BATCH_METHODS)
@pytest.mark.parametrize(("gamma", "horizon"), [(1, 1), (1, 3), (0.9, 8)])
@pytest.mark.parametrize("truncation_probability", [0, 0.2])
def test_values_and_errors_match_reference(method, gamma, horizon, truncation_probability):
    """Compare the standard errors with the infinitesimal jackknife, computed by finite differences."""
    episodes, increment = sample_episodes(1, 500, STATE_COUNT, 0.1, truncation_probability), 1e-5
    weights = 1 + increment * np.eye(len(episodes) + 1, len(episodes), -1)
    expected = compute_reference_values(episodes, method, gamma, horizon, weights)
    expected_errors = np.linalg.norm(expected[:, 1:] - expected[:, :1], axis=1) / increment

    actual = estimate(build_log(episodes), method, gamma=gamma, horizon=horizon).table

    assert_allclose(actual["value"], expected[:, 0], atol=1e-12)
    assert_allclose(compute_standard_errors(actual), expected_errors, rtol=0.1)


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
@pytest.mark.parametrize("horizon", [5000, 2**63 - 1])
def test_long_horizon_gives_ordinary_estimate(method, horizon):
    log = build_log(sample_episodes(2, truncation_probability=0.1))
    actual, expected = estimate(log, method, horizon=horizon), estimate(log, method)
    assert_allclose(get_intervals(actual.table), get_intervals(expected.table))


@pytest.mark.parametrize("cut_off", ["continue", "drop", "end"])
def test_weights_count_as_copies(cut_off):
    episodes = sample_episodes(3, 60, truncation_probability=0.1)
    weighted = build_log(episodes).with_columns(weight=1 + (pl.col("episode") < 20))
    actual = estimate(weighted, horizon=3, cut_off=cut_off)
    expected = estimate(build_log(episodes + episodes[:20]), horizon=3, cut_off=cut_off)
    assert_allclose(get_intervals(actual.table), get_intervals(expected.table))
    assert_allclose(get_intervals(actual.overall), get_intervals(expected.overall))


def test_groups_are_estimated_separately_with_executor():
    logs = [build_log(sample_episodes(seed, 60, truncation_probability=0.1)) for seed in range(2)]
    log = pl.concat(
        log.with_columns(pl.col("episode") + 100 * index, shop=index) for index, log in enumerate(logs)
    )
    with ThreadPoolExecutor(2) as executor:
        actual = estimate(log, by="shop", horizon=4, history=1, executor=executor)
    expected = [estimate(log, horizon=4, history=1) for log in logs]
    assert_allclose(get_intervals(actual.table), get_intervals(pl.concat(fit.table for fit in expected)))
    assert_allclose(get_intervals(actual.overall), get_intervals(pl.concat(fit.overall for fit in expected)))


@pytest.mark.parametrize("method", BATCH_METHODS)
def test_copies_in_one_cluster_add_no_precision(method):
    episodes = sample_episodes(4, 400, truncation_probability=0.1)
    copies = build_log(episodes * 4).with_columns(customer=pl.col("episode") % len(episodes))
    actual = estimate(copies, method, horizon=3, cluster="customer").table
    expected = estimate(build_log(episodes), method, horizon=3).table
    assert_allclose(compute_standard_errors(actual), compute_standard_errors(expected), rtol=0.1)


@pytest.mark.parametrize("method", ["batch-mc", "batch-td", "auto"])
def test_continuing_task_has_finite_values_without_discount(method):
    step_count, horizon = 20_000, 10
    log = build_subscriptions(np.array([10**9]), step_count)
    log = log.with_columns(reward=np.random.default_rng(0).normal(1, 1, step_count))

    actual = estimate(log, method, horizon=horizon).table

    expected_error = horizon / np.sqrt(step_count)
    assert actual["value"].item() == pytest.approx(horizon, abs=3 * expected_error)
    assert compute_standard_errors(actual).item() == pytest.approx(expected_error, rel=0.2)


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_episode_truncated_at_horizon_is_not_bootstrapped(method):
    log = build_subscriptions(np.arange(100) % 2 + 1, 1)
    assert estimate(log, method, horizon=1).table["value"].item() == 1


def test_large_reward_does_not_affect_later_windows():
    log = pl.DataFrame({"episode": 0, "state": range(7), "reward": [0.1, 0.1, 0.1, 1e20, 0.1, 0.1, 0.1]})
    actual = estimate(log, "mc", horizon=2).table["value"]
    assert actual.to_list() == [0.2, 0.2, 1e20, 1e20, 0.2, 0.2, 0.1]


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_value_is_null_if_horizon_passes_unobserved_state(method):
    log = build_subscriptions(np.full(50, 1000), 4).with_columns(state="step", next_state=pl.col("step") + 1)
    assert estimate(log, method, horizon=3).table["value"].to_list() == [3, 3, None, None, None]


@pytest.mark.parametrize("method", ["auto", "mc", "batch-mc"])
@pytest.mark.parametrize("time_limit", [4, 12])
def test_drift_advice_gives_observed_mean(method, time_limit):
    lengths, log = sample_hidden_types(time_limit)
    expected = np.minimum(lengths, time_limit)

    actual = estimate(log, method, horizon=time_limit)

    assert actual.overall["value"].item() == pytest.approx(expected.mean())
    expected_error = expected.std() / np.sqrt(len(expected))
    assert compute_standard_errors(actual.overall).item() == pytest.approx(expected_error, rel=0.05)
    assert np.isfinite(get_intervals(actual.table)).all()
    assert "drift" not in get_finding_kinds(actual)
    assert f"over its first {time_limit} steps" in actual.summary[0]
    assert f"over the next {time_limit} steps" in actual.title


def test_state_interval_allows_for_drift_after_late_visits():
    churn_rates, horizon = np.array([0.3, 0.03]), 12
    type_values = (1 - (1 - churn_rates) ** horizon) / churn_rates  # These also equal the expected visits.

    actual = estimate(sample_hidden_types(horizon)[1], horizon=horizon)

    assert (
        actual.table["low"].item()
        < np.average(type_values, weights=type_values)
        < actual.table["high"].item()
    )
    assert "late-visits" in get_finding_kinds(actual)


@pytest.mark.parametrize("method", ["auto", "mc"])
def test_staggered_truncation_with_hidden_type_is_unbiased(method):
    episode_count, horizon = 20_000, 12
    lengths, log = sample_hidden_types(np.arange(episode_count) % horizon + 1, episode_count)

    actual = estimate(log, method, horizon=horizon).overall

    standard_error = compute_standard_errors(actual).item()
    assert standard_error < 0.05
    assert actual["value"].item() == pytest.approx(
        np.minimum(lengths, horizon).mean(), abs=3 * standard_error
    )


@pytest.mark.parametrize("horizon", [30, 10**6])
def test_horizon_beyond_time_limit_has_finite_worst_case_limit(horizon):
    actual = estimate(sample_hidden_types(12)[1], horizon=horizon)
    expected = np.mean([(1 - (1 - rate) ** horizon) / rate for rate in (0.3, 0.03)])
    assert actual.overall["low"].item() < expected < actual.overall["high"].item() <= horizon
    assert "drift" in get_finding_kinds(actual)


def test_step_size_method_is_refused():
    with pytest.raises(InputError, match="cannot be combined with `horizon`, because its update rule"):
        estimate(build_log(sample_episodes(0)), "td", horizon=3)


def test_excessive_horizon_of_continuing_task_is_refused(monkeypatch):
    monkeypatch.setattr("stateworth.estimation.horizon_model.MAX_INDUCTION_STEPS", 100)
    with pytest.raises(InputError, match="`horizon=101` is too large"):
        estimate(build_subscriptions(np.array([1000]), 50), horizon=101)


@pytest.mark.parametrize("horizon", [12, 16, 17])
def test_cdnow_value_matches_observed_spend(real_logs, horizon):
    log = pl.read_parquet(real_logs / "cdnow" / "monthly.parquet")
    monthly_spend = log.group_by("age").agg(pl.col("spend").mean()).sort("age")["spend"].to_numpy()
    expected = monthly_spend[:horizon] @ 0.99 ** np.arange(horizon)

    actual = estimate(
        log, order="month", state="r,f", reward="spend", gamma=0.99, truncated="month = 17", horizon=horizon
    )

    value, low, high = actual.overall.row(0)
    assert low < expected < high
    # Only the last row of an episode has the age 17, and that row is not a step.
    assert value == pytest.approx(expected, rel=0.01 if horizon < 17 else 0.05)
