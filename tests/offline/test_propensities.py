"""Test logs whose propensity depends on a period that is not part of the state.

Coverage tests pass independent logs as the groups of one table (`by="log_index"`), which is faster.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from offline.log_builders import (
    assert_coverage,
    get_finding_kinds,
    get_values,
    make_random_problem,
    simulate_log,
)
from polars.testing import assert_frame_equal

import stateworth as sw


def build_rollout_log(episode_count, early_probability=0.1, late_probability=0.9):
    """Return one-step episodes. The mean reward is 0.4 for always "a", and 0.3 for always "b"."""
    rng = np.random.default_rng(0)
    is_late = rng.random(episode_count) < 0.5
    probability = np.where(is_late, late_probability, early_probability)
    is_b = rng.random(episode_count) < probability
    columns = {
        "episode": np.arange(episode_count),
        "state": "home",
        "action": np.where(is_b, "b", "a"),
        "propensity": np.where(is_b, probability, 1 - probability),
        "reward": (rng.random(episode_count) < 0.2 + 0.4 * is_late - 0.1 * is_b) * 1.0,
    }
    return pl.DataFrame(columns)


def build_two_step_log(episode_count):
    """Return episodes that move from "home" to "after a" or "after b", where the reward of that log is paid.

    The second step has a propensity of 1, so a weight that omits the first step leaves it confounded.
    """
    log = build_rollout_log(episode_count)
    second_steps = log.with_columns(state="after " + pl.col("action"), action=pl.lit("pay"), propensity=1.0)
    return pl.concat([log.with_columns(reward=0.0), second_steps]).sort("episode", maintain_order=True)


@pytest.mark.parametrize("build_log", [build_rollout_log, build_two_step_log])
def test_improve_selects_action_that_is_better_in_every_period(build_log):
    log = build_log(20_000)

    result = sw.improve(log)

    assert result.changes.select("state", "action").rows() == [("home", "a")]
    assert result.changes["tried"].item() == log.filter(action="a").height
    assert "weighted" in get_finding_kinds(result)
    assert sw.improve(log, propensity="").changes["action"].to_list() == ["b"]


@pytest.mark.parametrize("build_log", [build_rollout_log, build_two_step_log])
@pytest.mark.parametrize("method", ["auto", "batch-td"])
def test_intervals_cover_unconfounded_values(build_log, method):
    log = build_log(200 * 600).with_columns(log_index=pl.col("episode") // 600)

    policy_values = sw.estimate(log, method, by="log_index", policy={"home": "b"})
    action_values = sw.estimate(log, method, by="log_index", by_action=True)

    assert_coverage(policy_values.overall, 0.3)
    assert_coverage(action_values.table.filter(state="home", action="a"), 0.4)
    assert policy_values.overall.select((pl.col("high") - pl.col("low")).mean()).item() < 0.3


def test_action_values_are_means_weighted_by_inverse_propensity():
    log = build_rollout_log(2000)
    weight = 1 / pl.col("propensity")
    means = log.group_by("action").agg(pl.col("reward").dot(weight) / weight.sum()).sort("action")

    assert get_values(sw.estimate(log, by_action=True)) == pytest.approx(means["reward"].to_list())


def test_propensity_that_varies_by_rounding_has_no_effect():
    log = simulate_log(make_random_problem(0), 300)
    rounded_log = log.with_columns(propensity=pl.when(pl.col("episode") < 100).then(0.333).otherwise(1 / 3))

    assert_frame_equal(sw.improve(rounded_log).overall, sw.improve(log).overall, check_exact=True)


@pytest.mark.parametrize("propensity", [1e-6, 1e-300])
def test_single_tiny_propensity_does_not_determine_value(propensity):
    log = build_rollout_log(20_000)
    outlier = log.filter(action="b", reward=1).head(1).with_columns(episode=-1, propensity=propensity)
    log = pl.concat([log, outlier], how="vertical_relaxed")

    _, low, high = sw.estimate(log, policy={"home": "b"}).overall.row(0)

    assert 0.2 < low < 0.3 < high < 0.4
    assert sw.improve(log).changes["action"].to_list() == ["a"]


def test_action_that_one_period_never_takes_is_unsupported_there():
    log = build_rollout_log(20_000, early_probability=0, late_probability=0.5)

    result = sw.estimate(log, policy={"home": "b"})

    assert result.overall["low"].item() < 0.3 < result.overall["high"].item()
    assert result.table["no_evidence"].item() == pytest.approx(0.5, abs=0.02)
    assert "no-overlap" in get_finding_kinds(result)
    assert sw.improve(log).changes.is_empty()


def test_improve_withdraws_change_if_behavior_policy_uses_hidden_variable_well():
    """The best action is "a" early and "b" late. The log has the value 0.99, and always "b" has 0.6."""
    is_likely = pl.col("propensity") > 0.5
    log = build_rollout_log(5000).with_columns(reward=is_likely * (1 + 0.2 * (pl.col("action") == "b")))

    result = sw.improve(log)

    assert result.changes.is_empty()
    assert "withdrawn" in get_finding_kinds(result)


def test_weighted_files_on_executor_match_table(tmp_path):
    log = build_two_step_log(3000)
    for (file_index,), rows in log.group_by(pl.col("episode") // 1000):
        rows.write_parquet(tmp_path / f"{file_index}.parquet")

    with ThreadPoolExecutor(2) as executor:
        actual = sw.estimate(tmp_path / "*.parquet", by_action=True, executor=executor)

    assert_frame_equal(actual.table, sw.estimate(log, by_action=True).table)
