"""Test offline intervals on logs with heavy-tailed rewards or with few terminations."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import chi2

import stateworth as sw

TARGET_POLICY_OPTIONS = [
    {"policy": {0: 1}},
    {"policy": {0: 1}, "method": "wis"},
    {"policy": {0: 1}, "by_action": True},
]


def build_churn_log(termination_counts, customer_count=100, month_count=12):
    """Return subscriptions with a reward of 1 per month, of which `termination_counts[a]` end on action a."""
    rng = np.random.default_rng(0)
    lengths = np.full(customer_count, month_count)
    final_actions = np.repeat([0, 1], termination_counts)[::-1]
    lengths[: len(final_actions)] = 1 + np.arange(len(final_actions)) % month_count
    terminal_steps = np.cumsum(lengths)[: len(final_actions)] - 1
    actions = rng.integers(2, size=lengths.sum())
    actions[terminal_steps] = final_actions
    return pl.DataFrame(
        {
            "episode": np.repeat(np.arange(customer_count), lengths),
            "state": 0,
            "action": actions,
            "reward": 1.0,
            "next_state": 0,
            "terminated": np.isin(np.arange(len(actions)), terminal_steps),
        }
    )


def compute_max_lifetime(log):
    """Return Garwood's 97.5% upper limit of the mean lifetime if the action is always 1."""
    steps = log.filter(action=1)
    return steps.height / (chi2.ppf(0.025, 2 * steps["terminated"].sum()) / 2)


@pytest.mark.parametrize("options", TARGET_POLICY_OPTIONS)
def test_policy_interval_covers_exact_interval_of_its_termination_rate(options):
    log = build_churn_log([30, 2])

    actual = sw.estimate(log, **options).table["high"][-1]

    # An action value omits the uncertainty of its first step, which is less than 1% of the lifetime.
    assert actual == pytest.approx(compute_max_lifetime(log), rel=0.01)


def test_improve_interval_covers_exact_interval_of_its_termination_rate():
    log = build_churn_log([30, 2])

    result = sw.improve(log)

    assert result.changes["action"].to_list() == [1]
    assert result.overall["high"][1] == pytest.approx(compute_max_lifetime(log), rel=0.01)


def build_revenue_log(seed, purchase_probability, session_count):
    """Return one-step sessions. A purchase has a lognormal revenue with sigma 2 and a mean of 1."""
    rng = np.random.default_rng(seed)
    actions = rng.integers(2, size=session_count)
    has_purchase = rng.random(session_count) < purchase_probability
    revenues = has_purchase * rng.lognormal(-2, 2, session_count)
    return pl.DataFrame({"state": 0, "action": actions, "reward": revenues}).with_row_index("episode")


@pytest.mark.parametrize("options", TARGET_POLICY_OPTIONS)
def test_policy_interval_covers_mean_of_lognormal_revenue(options):
    log_count, purchase_probability = 60, 0.026
    logs = (build_revenue_log(seed, purchase_probability, 1000) for seed in range(log_count))

    limits = np.array([sw.estimate(log, **options).table.select("low", "high").row(-1) for log in logs])

    coverage = np.mean((limits[:, 0] <= purchase_probability) & (purchase_probability <= limits[:, 1]))
    assert coverage >= 0.95 - 2 * np.sqrt(0.95 * 0.05 / log_count)
