"""Test `estimate` against the reference estimators, and on small logs with known values."""

import numpy as np
import polars as pl
import pytest
from estimation.helpers import (
    BATCH_METHODS,
    METHODS_WITH_INTERVALS,
    NORMAL_QUANTILE,
    build_log,
    compute_standard_errors,
    get_intervals,
    sample_episodes,
)
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference.estimators import Step, compute_values_and_standard_errors

from stateworth import TD, InputError, estimate


def estimate_values(episodes, method="auto", **arguments):
    """Return the estimated value of each state of `episodes`, by label."""
    return dict(estimate(build_log(episodes), method, **arguments).table.select("state", "value").rows())


@pytest.mark.parametrize("method", BATCH_METHODS)
@pytest.mark.parametrize("gamma", [1.0, 0.8])
@pytest.mark.parametrize("truncation_probability", [0.0, 0.3])
def test_estimate_matches_reference(method, gamma, truncation_probability):
    episodes = sample_episodes(1, 1500, truncation_probability=truncation_probability)
    expected_values, expected_errors = compute_values_and_standard_errors(episodes, method, gamma)
    paths = [[step.state for step in episode] for episode in episodes]

    actual = estimate(build_log(episodes), method, gamma=gamma).table

    assert_allclose(actual["value"], expected_values, atol=1e-10)
    assert_allclose(compute_standard_errors(actual), expected_errors, rtol=0.01)
    assert actual["visits"].to_list() == np.bincount(np.concatenate(paths)).tolist()
    assert actual["episodes"].to_list() == [sum(state in path for path in paths) for state in range(5)]


def test_estimate_matches_reference_with_inexact_sketch():
    episodes = sample_episodes(3, 12_000, state_count=100, termination_probability=0.5)
    expected_values, expected_errors = compute_values_and_standard_errors(episodes, "batch-td", 1.0, 100)

    actual = estimate(build_log(episodes), "batch-td").table

    assert_allclose(actual["value"], expected_values, atol=1e-9)
    assert_allclose(compute_standard_errors(actual), expected_errors, rtol=0.05)


@pytest.mark.parametrize("method", BATCH_METHODS)
def test_estimate_drops_or_terminates_truncated_episodes(method):
    episodes = sample_episodes(2, truncation_probability=0.3)
    complete_episodes = [episode for episode in episodes if episode[-1].next_state is None]
    terminated_episodes = [[*episode[:-1], episode[-1]._replace(next_state=None)] for episode in episodes]
    for mode, equivalent_episodes in [("drop", complete_episodes), ("end", terminated_episodes)]:
        expected = estimate(build_log(equivalent_episodes), method)
        actual = estimate(build_log(episodes), method, cut_off=mode)
        assert_allclose(get_intervals(actual.table), get_intervals(expected.table))
        assert actual.findings[0].kind == "cut-off"
        assert actual.findings[0].count == len(episodes) - len(complete_episodes)


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_overall_value_equals_mean_return(method):
    episodes = sample_episodes(3, 1000)
    returns = [sum(step.reward for step in episode) for episode in episodes]

    actual = estimate(build_log(episodes), method).overall

    assert actual["value"].item() == pytest.approx(np.mean(returns))
    assert compute_standard_errors(actual)[0] == pytest.approx(np.std(returns) / np.sqrt(1000), rel=0.02)


def test_auto_adds_mc_and_td_columns():
    log = build_log(sample_episodes(4, 1000))
    common_columns = ["state", "value", "low", "high", "visits", "episodes"]

    actual = estimate(log).table

    assert actual.columns == [*common_columns, "mc", "td"]
    assert estimate(log, "mc").table.columns == common_columns
    assert_allclose(actual["mc"], estimate(log, "batch-mc").table["value"])
    assert_allclose(actual["td"], estimate(log, "batch-td").table["value"])


def test_interval_width_scales_with_normal_quantile():
    log = build_log(sample_episodes(4, 1000))
    expected = 0.6745 / NORMAL_QUANTILE
    narrow_errors = compute_standard_errors(estimate(log, level=0.5).table)
    actual = narrow_errors / compute_standard_errors(estimate(log).table)
    assert_allclose(actual, expected, rtol=0.01)


@pytest.mark.parametrize(("method", "expected"), [("mc", 2), ("mc:visits=every", 1.5)])
def test_mc_averages_first_or_every_visit(method, expected):
    assert estimate_values([[Step("A", 1, "A"), Step("A", 1)]], method) == {"A": expected}


def test_estimate_discounts_rewards():
    episode = [Step("A", 0, "B"), Step("B", 0, "C"), Step("C", 1)]
    assert estimate_values([episode], gamma=0.5)["A"] == 0.25


def test_estimate_averages_one_step_episodes():
    assert estimate_values([[Step("A", 1)], [Step("A", 0)]]) == {"A": 0.5}


def test_estimate_reproduces_textbook_example():
    """Test Example 6.4 of Sutton and Barto, "You are the Predictor"."""
    episodes = [[Step("A", 0, "B"), Step("B", 0)], *[[Step("B", 1)]] * 6, [Step("B", 0)]]
    assert estimate_values(episodes, "batch-td") == {"A": 0.75, "B": 0.75}
    assert estimate_values(episodes, "mc") == {"A": 0, "B": 0.75}


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_estimate_bootstraps_truncated_episode(method):
    reward, gamma = 1, 0.9
    expected = {"A": reward / (1 - gamma)}
    actual = estimate_values([[Step("A", reward, "A")]], method, gamma=gamma)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_frequency_weights_equal_repeated_episodes(method):
    weighted_log = pl.DataFrame({"path": ["a > b"] * 2, "reward": [1, 0], "weight": [1, 9]})
    repeated_log = pl.DataFrame({"path": ["a > b"] * 10, "reward": [1] + [0] * 9})

    expected = estimate(repeated_log, method, path="path").table
    actual = estimate(weighted_log, method, path="path", weight="weight").table

    assert actual.select("state", "value").row(0) == ("a", pytest.approx(0.1))
    assert_allclose(actual.drop("state"), expected.drop("state"))


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_estimate_widens_interval_for_undetermined_successor(method):
    episodes = [[Step("A", 0, "unknown")], *[[Step("A", 99 + index % 3)] for index in range(99)]]

    predecessor, successor = estimate(build_log(episodes), method).table.rows(named=True)

    assert predecessor["value"] == pytest.approx(100)
    assert predecessor["low"] < 99  # The value of the successor may be 0.
    assert predecessor["high"] > 100
    assert (successor["state"], successor["value"]) == ("unknown", None)


def test_discounting_removes_effect_of_distant_undetermined_state():
    episode = [Step(state, 1, state + 1) for state in range(100)]
    actual = estimate_values([episode], "batch-td", gamma=0.5)
    assert (actual[0], actual[99], actual[100]) == (pytest.approx(2), None, None)


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_constant_returns_give_rule_of_three_interval(method):
    actual = estimate(build_log([[Step("A", 1)]] * 100), method).table
    assert actual["high"].item() == 1
    assert 1 - actual["low"].item() == pytest.approx(3 / 100, rel=0.35)


def test_state_without_rare_reward_has_positive_upper_bound():
    episodes = [[Step("A", 0.0)]] * 200 + [[Step("B", float(index % 50 == 0))] for index in range(200)]
    expected = (0, 0, pytest.approx(3.7 / 200, rel=0.2))
    actual = estimate(build_log(episodes), "mc").table.select("value", "low", "high").row(0)
    assert actual == expected


def test_group_without_rewards_uses_reward_scale_of_log():
    log = build_log([[Step("A", 0)]] * 50 + [[Step("A", 1)]] * 50).with_columns(team=pl.col("episode") // 50)
    assert estimate(log, by="team").table["high"][0] > 0.03


def test_long_episodes_do_not_widen_overall_interval():
    """Test that the large variance of a state with many visits is not pooled into the start node."""
    rng = np.random.default_rng(0)
    episode_count, reward = 200, 10.0
    lengths = rng.geometric(np.where(rng.random(episode_count) < 0.7, 0.2, 0.02))
    rows = [
        (episode_index, "active" if t else "signup", reward)
        for episode_index, length in enumerate(lengths)
        for t in range(length)
    ]

    overall = estimate(pl.DataFrame(rows, ["episode", "state", "reward"], orient="row")).overall

    expected = reward * lengths.std() / np.sqrt(episode_count)
    assert compute_standard_errors(overall)[0] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_groups_are_estimated_independently(method):
    logs = [build_log(sample_episodes(seed, 100, truncation_probability=0.2)) for seed in range(2)]
    logs[1] = logs[1].with_columns(pl.col("reward") * 100, pl.col("episode") + 100)
    combined_log = pl.concat([log.with_columns(team=team) for team, log in enumerate(logs)])

    actual = estimate(combined_log, method, by="team")

    assert actual.overall.columns == ["team", "value", "low", "high"]
    for team, log in enumerate(logs):
        expected = estimate(log, method)
        assert_allclose(get_intervals(actual.table.filter(team=team)), get_intervals(expected.table))
        assert_allclose(get_intervals(actual.overall.filter(team=team)), get_intervals(expected.overall))


def test_td_errors_sum_to_return_minus_first_value():
    table = estimate(build_log(sample_episodes(5)), credit=True).table
    sums = table.group_by("episode").agg(pl.col("td_error", "reward").sum(), pl.col("value").first())
    assert_allclose(sums["td_error"], sums["reward"] - sums["value"], atol=1e-9)


def test_incremental_method_has_no_interval():
    log = build_log([[Step("A", 1, "B"), Step("B", 2)], [Step("C", 1, "A")]])
    actual = estimate(log, TD(step=0.5, initial={"B": 4}), cut_off="drop")
    assert actual.table.select("value", "low").rows() == [(2.5, None), (3, None), (None, None)]
    assert actual.overall.row(0) == (2.5, None, None)


@given(
    st.integers(0, 10**6), st.sampled_from(METHODS_WITH_INTERVALS), st.sampled_from([-1e6, -1.0, 1e-6, 3.0])
)
def test_estimate_is_equivariant_to_reward_scale(seed, method, scale):
    log = build_log(sample_episodes(seed, 30, truncation_probability=0.1))
    expected = get_intervals(estimate(log, method).table)

    table = estimate(log.with_columns(pl.col("reward") * scale), method).table
    if scale < 0:
        table = table.rename({"low": "high", "high": "low"})

    assert_allclose(get_intervals(table) / scale, expected, atol=1e-8)


@given(st.integers(0, 10**6), st.sampled_from(METHODS_WITH_INTERVALS))
def test_estimate_is_invariant_to_labels_and_row_order(seed, method):
    log = build_log(sample_episodes(seed, 30, truncation_probability=0.1))
    relabeled_log = log.with_columns(pl.col("episode", "state", "next_state") * -1 + 50)

    expected = estimate(log, method).table
    actual = estimate(relabeled_log.sample(fraction=1, shuffle=True, seed=seed), method).table.reverse()

    assert_allclose(get_intervals(actual), get_intervals(expected), atol=1e-9)


def test_summary_gives_return_then_sample_then_method():
    log = build_log([[Step("A", 1, "B"), Step("B", index % 2)] for index in range(100)])

    actual = estimate(log.rename({"reward": "revenue"}), reward="revenue")

    assert actual.title == "Expected return from each state"
    episode_return, sample, method = actual.summary
    assert episode_return.startswith("The expected return of an episode (the sum of 'revenue') is 1.5 (95%")
    assert sample == "Estimated 2 state values from 100 episodes with 200 steps, at gamma 1."
    assert method.startswith("Method: auto")


def test_summary_gives_unit_of_elapsed_time():
    log = {"case": [1, 1], "state": ["open", "closed"], "time": ["2024-01-01", "2024-01-04"]}
    actual = estimate(log, elapsed="days")
    assert actual.title == "Expected return from each state, in days"
    assert actual.summary[0].startswith("The expected return of an episode is 3 days")


def test_summary_lists_first_groups_with_intervals():
    log = build_log(sample_episodes(0, 400)).with_columns(team=pl.format("team {}", pl.col("episode") % 8))
    actual = estimate(log, by="team")
    for team, value, low, high in actual.overall.head(6).rows():
        assert f"{value:.4g} (95% interval {low:.4g} to {high:.4g}) for {team!r}" in actual.summary[0]
    assert actual.summary[0].endswith("has 2 more groups.")


@pytest.mark.parametrize("name", ["low", "visits", "value"])
def test_credit_table_prints_float_state_in_full(name):
    log = pl.DataFrame({"episode": [0, 1], name: [1.23456789, 2.5], "reward": 1.0})
    assert "1.23456789" in str(estimate(log, state=name, credit=True))


def test_summary_gives_range_across_groups():
    log = build_log([[Step("A", 1)], [Step("A", 4)], [Step("A", 0, "B")]]).with_columns(team="episode")
    actual = estimate(log, by="team").summary[0]
    assert "ranges from 1 to 4 across 2 groups. It could not be estimated in 1 other group." in actual


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"method": "sarsa"}, "sarsa"),
        ({"gamma": 1.5}, "`gamma` must be"),
        ({"level": 95}, "`level` must be between 0 and 1"),
        ({"cut_off": "keep"}, "Unknown `cut_off` 'keep'"),
        ({"gama": 1}, "Did you mean 'gamma'"),
    ],
)
def test_estimate_rejects_invalid_argument(arguments, expected):
    with pytest.raises(InputError, match=expected):
        estimate(build_log([[Step("A", 1)]]), **arguments)


def test_estimate_rejects_ambiguous_weight_column():
    log = pl.DataFrame({"patient": [1, 2], "status": "ill", "weight": [80, 60], "reward": [1, 0]})
    with pytest.raises(InputError, match=r"weight.''"):
        estimate(log)
    assert estimate(log, weight="").table["value"].item() == 0.5
