"""Test `sw.improve`. Its statistical adjustments are tested in test_calibration.py."""

import runpy
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from offline.log_builders import (
    build_bandit_episodes,
    build_bandit_log,
    build_log,
    build_non_markov_log,
    compute_exact_return,
    get_finding,
    get_finding_kinds,
    make_random_problem,
    simulate_log,
)
from polars.testing import assert_frame_equal

import stateworth as sw

ICU_EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "icu.py"


def get_action_probabilities(result, state):
    return dict(result.table.filter(pl.col("state") == state).select("action", "probability").rows())


def get_improved_return(result):
    return result.overall.row(by_predicate=pl.col("policy") == "improved", named=True)


def build_elapsed_time_log():
    """Return 200 cases, which close after 1 to 3 days with "quick" and after 5 to 7 days with "slow"."""
    rows = []
    for case_index in range(200):
        action, min_days = [("quick", 1), ("slow", 5)][case_index % 2]
        rows += [(case_index, 0, "open", action), (case_index, min_days + case_index % 3, "closed", "none")]
    return pl.DataFrame(rows, ["case", "time", "state", "action"], orient="row")


def test_improve_selects_significantly_better_action_and_reports_gain():
    result = sw.improve(build_bandit_log(good=[1, 1, 1, 0] * 50, bad=[1, 0, 0, 0] * 150))

    assert result.table.rows() == [("s", "good", 1.0)]
    logged, improved = result.overall.rows(named=True)
    assert (logged["policy"], logged["value"], improved["policy"]) == ("logged", 0.375, "improved")
    assert logged["high"] < improved["low"] < 0.75 < improved["high"] < 0.9
    assert result.changes.select("logged", "action", "tried", "state_visits").row(0) == (
        "bad",
        "good",
        200,
        800,
    )
    change = result.changes.row(0, named=True)
    assert change["low"] < change["gain"] == pytest.approx(0.375, abs=0.01)
    assert result.summary[0] == "The improved policy is better than the logged policy."
    assert get_finding_kinds(result) == ["assumption"]


def test_improve_keeps_behavior_policy_in_state_with_small_sample():
    log = build_log(
        *build_bandit_episodes("frequent", good=[1, 1, 1, 0] * 50, bad=[1, 0, 0, 0] * 50),
        *build_bandit_episodes("rare", good=[0, 0, 1, 0], bad=[1, 1]),
    )

    result = sw.improve(log)

    assert get_action_probabilities(result, "frequent") == {"good": 1}
    assert get_action_probabilities(result, "rare") == pytest.approx({"good": 4 / 6, "bad": 2 / 6})


def test_improve_selects_only_actions_logged_in_state():
    log = build_log(*build_bandit_episodes(a=[-1] * 50, b=[-2] * 50), *build_bandit_episodes("t", c=[5] * 50))
    assert get_action_probabilities(sw.improve(log), "s") == {"a": 1}


def test_improve_finds_single_state_with_effect_among_many():
    rng = np.random.default_rng(0)
    episodes_without_effect = [
        build_bandit_episodes(str(index), a=rng.normal(size=80), b=rng.normal(size=80))
        for index in range(100)
    ]
    episodes_with_effect = build_bandit_episodes("s", a=rng.normal(size=25), b=rng.normal(3, size=25))

    result = sw.improve(build_log(*episodes_with_effect, *chain.from_iterable(episodes_without_effect)))

    assert result.changes.select("state", "action").row(0) == ("s", "b")


@pytest.mark.parametrize(
    "rewards_by_action",
    [
        pytest.param({"a": [1]}, id="one row"),
        pytest.param({"a": [1, 1, 1], "b": [0, 0, 0]}, id="too few episodes to cross-fit"),
        pytest.param({"a": range(40)}, id="one action"),
        pytest.param({"a": [0.1] * 30, "b": [0.1] * 70}, id="equal up to rounding"),
    ],
)
def test_improve_changes_nothing_without_detectable_advantage(rewards_by_action):
    result = sw.improve(build_bandit_log(**rewards_by_action))

    logged, improved = result.overall.drop("policy").rows()
    assert logged == improved
    assert result.changes.is_empty()
    assert result.summary[0].startswith("No gain is shown")


def test_improve_rarely_reports_gain_for_identical_actions():
    trial_count = 40
    false_positive_count = 0
    for seed in range(trial_count):
        problem = make_random_problem(seed, state_count=30, identical_actions=True)
        result = sw.improve(simulate_log(problem, 300, seed), gamma=0.9)
        false_positive_count += not result.summary[0].startswith("No gain")

    expected_count = trial_count * 0.025
    assert false_positive_count <= expected_count + 2 * expected_count**0.5


def test_improve_estimate_is_unbiased_with_nominal_coverage():
    trial_count = 40
    errors = []
    is_covered = []
    for seed in range(trial_count):
        problem = make_random_problem(seed, state_count=15)
        result = sw.improve(simulate_log(problem, 200, seed), gamma=0.9)
        expected = compute_exact_return(problem, policy=result)
        actual = get_improved_return(result)
        assert expected > compute_exact_return(problem)
        errors.append(actual["value"] - expected)
        is_covered.append(actual["low"] <= expected <= actual["high"])

    assert abs(np.mean(errors)) < 3 * np.std(errors) / trial_count**0.5
    assert np.mean(is_covered) >= 0.95 - 2 * (0.95 * 0.05 / trial_count) ** 0.5


def test_improve_saves_optimal_policy_from_large_log(tmp_path):
    """Test also that `solve`, `simulate` and `estimate` accept the saved file as `policy`."""
    problem = make_random_problem(1)
    policy_path = tmp_path / "better.csv"
    optimal_return = compute_exact_return(problem, optimal=True)

    result = sw.improve(simulate_log(problem, 20_000), gamma=0.9)
    result.save(policy_path)

    assert compute_exact_return(problem, policy=policy_path) == pytest.approx(optimal_return, abs=0.01)
    policy_steps = simulate_log(problem, 50, policy=policy_path)
    assert policy_steps.join(result.table, ["state", "action"], "anti").is_empty()
    _, low, high = sw.estimate(
        simulate_log(problem, 5000, seed=1), gamma=0.9, policy=policy_path
    ).overall.row(0)
    assert low < optimal_return < high
    expected_order = result.changes.sort(pl.col("action") != pl.col("logged"), "gain", descending=True)
    assert_frame_equal(result.changes, expected_order)
    assert not result.changes["gain"].is_sorted(descending=True)
    expected_gain = optimal_return - compute_exact_return(problem)
    assert result.changes["gain"].sum() == pytest.approx(expected_gain, rel=0.05)


@pytest.mark.parametrize("loop_reward", [0, 1])
def test_improve_avoids_undiscounted_cycle_but_improves_its_predecessor(loop_reward):
    loop_episodes = [
        [("start", "in", 0), *[("loop", "stay", loop_reward)] * (index % 5), ("loop", "go", 1)]
        for index in range(200)
    ]

    result = sw.improve(build_log(*loop_episodes, *build_bandit_episodes("start", out=[-5] * 200)))

    assert get_action_probabilities(result, "start") == {"in": 1}
    assert get_action_probabilities(result, "loop")["go"] > 0.3


def test_improve_selects_rewarding_cycle_when_discounted():
    episodes = [[*[("loop", "stay", 1)] * (index % 5), ("loop", "go", 1)] for index in range(400)]

    result = sw.improve(build_log(*episodes), gamma=0.9)

    assert get_action_probabilities(result, "loop") == {"stay": 1}
    assert get_improved_return(result)["value"] == pytest.approx(10, abs=0.1)


def test_improve_distinguishes_truncation_from_termination():
    waiting_episode = [("s", "wait", -1), ("s", "finish", -3)]
    log = build_log(*build_bandit_episodes(finish=[-3] * 100), *[waiting_episode] * 100)
    truncated_log = log.filter((pl.col("step") == 0) | (pl.col("episode") % 10 == 0))

    assert get_action_probabilities(sw.improve(truncated_log), "s") == {"finish": 1}
    assert get_action_probabilities(sw.improve(truncated_log, cut_off="end"), "s") == {"wait": 1}


def test_improve_gives_null_values_for_undiscounted_nonterminating_log():
    result = sw.improve(build_bandit_log(a=[1] * 20, b=[0] * 20).with_columns(next_state=pl.lit("s")))

    assert result.overall["value"].to_list() == [None, None]
    assert "undetermined" in get_finding_kinds(result)


def test_improve_splits_frequency_weights_among_folds():
    weighted_log = build_bandit_log(good=[1, 0], bad=[1, 0]).with_columns(n=pl.Series([150, 50, 150, 450]))

    expected = sw.improve(build_bandit_log(good=[1, 1, 1, 0] * 50, bad=[1, 0, 0, 0] * 150))
    actual = sw.improve(weighted_log, weight="n")

    assert_frame_equal(actual.changes, expected.changes)
    assert_frame_equal(actual.overall, expected.overall, abs_tol=0.02)


def test_improve_selects_policy_for_each_group():
    log = build_log(
        *build_bandit_episodes(a=[1] * 40, b=[0] * 40), *build_bandit_episodes(a=[0] * 40, b=[3] * 40)
    )
    log = log.with_columns(team=pl.col("episode") // 80)

    result = sw.improve(log, by="team")

    assert result.table.rows() == [(0, "s", "a", 1), (1, "s", "b", 1)]
    assert result.overall["value"].to_list() == pytest.approx([0.5, 1, 1.5, 3], abs=0.05)
    assert sw.estimate(log, by="team", policy=result).overall["value"].to_list() == [1, 3]
    assert sw.estimate(log, by="team", policy={"s": "a"}).overall["value"].to_list() == [1, 0]


def test_improve_warns_when_markov_test_fails():
    result = sw.improve(build_non_markov_log())

    assert "cannot be trusted" in result.summary[0]
    assert "Do not apply the changes" in get_finding(result, "not-markov").message


def test_improve_restores_markov_property_with_history(tmp_path):
    log = build_non_markov_log()
    policy_path = tmp_path / "better.csv"

    result = sw.improve(log, history=1)
    result.save(policy_path)

    assert "not-markov" not in get_finding_kinds(result)
    assert result.changes.select("state", "state_lag1", "action").rows() == [("M", "X", "left")]
    assert sw.estimate(log, history=1, policy=policy_path).overall["value"].item() == 0.5


@settings(max_examples=8)
@given(st.integers(0, 1000), st.sampled_from([1e-6, 3.0, 1e6]))
def test_improve_is_invariant_to_row_order_workers_and_reward_scale(seed, reward_scale):
    log = simulate_log(make_random_problem(seed), 150, seed)
    shuffled_log = log.sample(fraction=1, shuffle=True, seed=seed)

    expected = sw.improve(log, gamma=0.9, workers=1)
    actual = sw.improve(shuffled_log.with_columns(pl.col("reward") * reward_scale), gamma=0.9, workers=2)

    assert_frame_equal(expected.table, actual.table)
    assert_frame_equal(expected.overall, actual.overall.with_columns(pl.exclude("policy") / reward_scale))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"gamma": 2}, "gamma"),
        ({"level": 95}, "level"),
        ({"cut_off": "x"}, "cut_off"),
        ({"sate": "s"}, "state"),
    ],
)
def test_improve_names_invalid_argument(arguments, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.improve(build_bandit_log(a=[1]), **arguments)


def test_improve_rejects_log_without_actions():
    with pytest.raises(sw.InputError, match="action"):
        sw.improve(build_bandit_log(a=[1]).drop("action"))


@pytest.mark.skipif(find_spec("icu_sepsis") is None, reason="needs the icu-sepsis package")
def test_improve_interval_covers_exact_value_on_icu_log(real_logs):
    problem = runpy.run_path(str(ICU_EXAMPLE_PATH))["load_icu_problem"]()
    behavior_return = compute_exact_return(problem)
    assert behavior_return == pytest.approx(0.781845, abs=1e-6)

    result = sw.improve(real_logs / "icu" / "transitions.csv.gz")

    expected = compute_exact_return(problem, policy=result)
    actual = get_improved_return(result)
    assert expected >= 0.83
    assert behavior_return < actual["low"] < expected < actual["high"]


@pytest.mark.parametrize(("elapsed", "expected"), [("-days", "quick"), ("+days", "slow")])
def test_improve_optimizes_elapsed_time_in_direction_of_sign(elapsed, expected):
    result = sw.improve(build_elapsed_time_log(), elapsed=elapsed)

    assert result.table.filter(state="open")["action"].to_list() == [expected]
    assert " days (95% interval" in result.summary[1]


def test_improve_rejects_elapsed_without_sign():
    with pytest.raises(sw.InputError, match="`elapsed='-days'` if less time"):
        sw.improve(build_elapsed_time_log(), elapsed="days")


def test_improve_maximizes_outcome_that_is_repeated_on_each_row():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=2000)
    episodes = pl.DataFrame({"action": actions, "won": rng.random(len(actions)) < 0.3 + 0.2 * actions})
    steps = pl.DataFrame({"step": [0, 1], "state": ["lead", "offer"]})
    log = episodes.with_row_index("episode").join(steps, how="cross")
    log = log.with_columns(pl.col("action") * pl.col("step"))

    result = sw.improve(log, outcome="won")

    assert result.changes.select("state", "action").rows() == [("offer", 1)]
    actual = get_improved_return(result)
    assert actual["low"] < 0.5 < actual["high"]
