"""Test the intervals and findings of logs whose episodes are correlated within clusters."""

import numpy as np
import polars as pl
import pytest
from estimation.helpers import (
    BATCH_METHODS,
    METHODS_WITH_INTERVALS,
    build_log,
    compute_standard_errors,
    get_intervals,
    sample_episodes,
)
from estimation.test_calibration import assert_nominal_coverage
from numpy.testing import assert_allclose
from reference.estimators import compute_values_and_standard_errors

from stateworth import estimate
from stateworth.logs import partitioning


def build_clustered_log(episode_count=120, cluster_count=17):
    log = build_log(sample_episodes(0, episode_count, truncation_probability=0.1))
    return log.with_columns(store=pl.col("episode") % cluster_count)


@pytest.mark.parametrize("method", BATCH_METHODS)
def test_clustered_standard_errors_match_reference(method):
    """Test clusters of 3 equal episodes, whose standard errors are those of one episode per cluster."""
    episodes = sample_episodes(1, 1500, truncation_probability=0.1)
    expected_values, expected_errors = compute_values_and_standard_errors(episodes, method, 0.9)
    log = build_log(episodes * 3).with_columns(store=pl.col("episode") % len(episodes))

    actual = estimate(log, method, gamma=0.9, cluster="store").table

    assert_allclose(actual["value"], expected_values, atol=1e-10)
    assert_allclose(compute_standard_errors(actual), expected_errors, rtol=0.02)


@pytest.mark.parametrize(("cluster_count", "size_sigma"), [(4, 0), (20, 1.5)])
def test_intervals_cover_few_or_unequal_clusters(cluster_count, size_sigma):
    rng = np.random.default_rng(0)
    sizes = np.ceil(rng.lognormal(1.5, size_sigma, 1000 * cluster_count)).astype(int)
    store = np.repeat(np.arange(len(sizes)), sizes)
    rewards = rng.normal(size=len(sizes))[store] + 0.5 * rng.normal(size=len(store))
    columns = {"log_index": store // cluster_count, "store": store, "state": 0, "reward": rewards}

    actual = estimate(pl.DataFrame(columns).with_row_index("episode"), by="log_index", cluster="store")

    assert_nominal_coverage(actual.overall, exact_value=0.0)


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_single_episode_clusters_equal_no_clusters(method):
    log = build_clustered_log(cluster_count=1000)
    actual, expected = (estimate(log, method, cluster=cluster).table for cluster in ("store", ""))
    assert_allclose(get_intervals(actual), get_intervals(expected))


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_weights_repeat_episodes_within_cluster(method):
    log = build_clustered_log()
    copies = log.filter(pl.col("episode") < 40).with_columns(pl.col("episode") + 1000)
    weighted_log = log.with_columns(copies=1 + (pl.col("episode") < 40))

    actual = estimate(weighted_log, method, cluster="store", weight="copies").table

    expected = estimate(pl.concat([log, copies]), method, cluster="store").table
    assert_allclose(get_intervals(actual), get_intervals(expected))


def test_clusters_may_span_groups():
    log = build_clustered_log().with_columns(team=pl.col("episode") % 2)
    actual = estimate(log, by="team", cluster="store").table.filter(team=1)
    expected = estimate(log.filter(team=1), cluster="store").table
    assert_allclose(get_intervals(actual), get_intervals(expected))


def test_clustered_intervals_ignore_row_order_and_partitions(monkeypatch):
    log = build_clustered_log(600, 50)
    expected = estimate(log, cluster="store").table
    monkeypatch.setattr(partitioning, "PARTITION_ROW_COUNT", 256)
    actual = estimate(log.sample(fraction=1, shuffle=True, seed=0), cluster="store", workers=2).table
    assert_allclose(get_intervals(actual), get_intervals(expected))


@pytest.mark.parametrize(("cluster_count", "expected"), [(1, True), (2, True), (3, False)])
def test_limits_are_infinite_below_three_clusters(cluster_count, expected):
    actual = estimate(build_clustered_log(cluster_count=cluster_count), cluster="store").overall
    assert np.isinf(actual.select("low", "high").to_numpy()).all() == expected


@pytest.mark.parametrize(("cluster_count", "expected"), [(29, True), (30, False)])
def test_sample_size_finding_counts_clusters(cluster_count, expected):
    actual = estimate(build_clustered_log(2000, cluster_count), cluster="store")
    assert any("Fewer than 30 clusters" in finding.message for finding in actual.findings) == expected
    assert f"2,000 episodes in {cluster_count} clusters" in actual.summary[1]


@pytest.mark.parametrize("method", BATCH_METHODS)
def test_clusters_with_one_episode_in_each_group_equal_no_clusters(method):
    log = build_log(sample_episodes(0, 2000))
    log = log.with_columns(store=pl.col("episode") // 2, arm=pl.col("episode") % 2)

    actual, expected = (estimate(log, method, by="arm", cluster=cluster).table for cluster in ("store", ""))

    assert_allclose(actual["value"], expected["value"])
    assert_allclose(compute_standard_errors(actual), compute_standard_errors(expected), rtol=0.02)


def test_intervals_cover_with_few_dominant_clusters():
    # The store of rank k has 60 / k episodes, and the stores' effects are lognormal with a mean of 1.
    rng, log_count, store_count = np.random.default_rng(0), 2000, 60
    store = np.arange(log_count * store_count).repeat(np.tile(60 // np.arange(1, 61), log_count))
    rewards = rng.lognormal(-0.125, 0.5, log_count * store_count)[store]
    columns = {"log_index": store // store_count, "store": store, "state": 0, "reward": rewards}

    actual = estimate(pl.DataFrame(columns).with_row_index("episode"), by="log_index", cluster="store")

    assert_nominal_coverage(actual.overall, exact_value=1.0)
