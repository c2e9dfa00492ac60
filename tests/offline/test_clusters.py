"""Test offline estimates on logs in which the sessions of a customer are correlated.

Independent logs are passed as the groups of one table (`by="log_index"`), which is faster than many calls.
"""

import numpy as np
import polars as pl
import pytest
from offline.log_builders import assert_coverage

import stateworth as sw
from stateworth.episodes import Episodes
from stateworth.offline.folds import assign_folds

LOG_COUNT = 150
SESSION_COUNT = 20
OPTIONS = {"by": "log_index", "episode": "episode", "cluster": "customer"}


def build_customer_log(advantage, customer_count=40, is_action_per_customer=False):
    """Return one-step episodes whose mean reward is `advantage` * action, plus an effect of the customer."""
    rng = np.random.default_rng(0)
    total_count = LOG_COUNT * customer_count
    customers = np.repeat(np.arange(total_count), SESSION_COUNT)
    actions = customers % 2 if is_action_per_customer else rng.integers(2, size=len(customers))
    effects = rng.normal(size=(total_count, 2))[customers, actions]
    columns = {
        "log_index": customers // customer_count,
        "customer": customers,
        "state": 0,
        "action": actions,
        "reward": rng.normal(advantage * actions + effects),
    }
    return pl.DataFrame(columns).with_row_index("episode")


@pytest.mark.parametrize("method", ["batch-td", "wis"])
def test_policy_value_interval_covers_with_clusters(method):
    result = sw.estimate(build_customer_log(1), method, policy={0: 1}, **OPTIONS)

    assert_coverage(result.overall, 1)
    assert_coverage(result.table, 1)


@pytest.mark.parametrize("policy", [None, "uniform"])
def test_action_value_interval_covers_with_clusters(policy):
    result = sw.estimate(build_customer_log(1), by_action=True, policy=policy, **OPTIONS)

    assert_coverage(result.table.filter(action=1), 1)


def test_cross_fitted_interval_covers_with_clusters():
    result = sw.improve(build_customer_log(2), **OPTIONS)

    assert result.changes["action"].to_list() == [1] * LOG_COUNT
    assert_coverage(result.overall.filter(policy="improved"), 2)


def test_improve_does_not_attribute_customer_effects_to_actions():
    result = sw.improve(build_customer_log(0, is_action_per_customer=True), **OPTIONS)

    assert result.changes.height <= LOG_COUNT * 0.05 + 3 * np.sqrt(LOG_COUNT * 0.05 * 0.95)


def test_improve_changes_nothing_with_too_few_clusters():
    result = sw.improve(build_customer_log(5, customer_count=4), **OPTIONS)

    assert result.changes.is_empty()
    assert any("fewer than 10 clusters" in finding.message for finding in result.findings)


def test_folds_do_not_split_cluster_or_its_repeats():
    zeros = np.zeros(100, np.int32)
    ids = np.arange(100, dtype=np.uint64)
    episodes = Episodes(zeros, zeros, zeros, zeros == 0, np.arange(101), weight=zeros + 3.0, id_hash=ids)

    fold_weights = assign_folds(episodes._replace(cluster_hash=ids // 10), fold_count=5, seed=0)

    cluster_weights = fold_weights.reshape(5, 10, 10).sum(axis=2)
    assert cluster_weights.max(axis=0).tolist() == [30] * 10
