"""Test `sw.estimate` with a target `policy`, and the behavior that it shares with `by_action=True`."""

import inspect
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from offline.log_builders import (
    build_bandit_episodes,
    build_bandit_log,
    build_log,
    build_non_markov_log,
    compute_exact_return,
    get_finding,
    get_finding_kinds,
    get_values,
    make_random_problem,
    simulate_log,
)
from polars.testing import assert_frame_equal
from reference.importance_sampling import START_NODE, compute_weighted_importance

import stateworth as sw

TARGET_POLICY = {state: [0.7, 0.2, 0.1] for state in range(6)}
NON_MARKOV_POLICY = {"X": "go", "Y": "go", "M": "left"}


def build_empirical_problem(log, gamma):
    """Return the MDP in which every logged step of a state-action pair is equally probable."""
    steps = log.select("state", "action", "next_state", "reward", "terminated")
    return sw.problem(steps.with_columns(probability=1 / pl.len().over("state", "action")), gamma=gamma)


def compute_action_frequencies(log):
    counts = log.group_by("state", "action").len("probability")
    return counts.with_columns(pl.col("probability") / pl.col("probability").sum().over("state"))


def compute_z_scores(estimated_table, exact_table):
    """Return the errors of the values, divided by the standard errors that their 95% intervals imply."""
    standard_errors = (estimated_table["high"] - estimated_table["low"]) / (2 * 1.96)
    return ((estimated_table["value"] - exact_table["value"]) / standard_errors).to_list()


@pytest.mark.parametrize("gamma", [0, 0.9, 1])
def test_batch_td_matches_exact_values_of_empirical_mdp(gamma):
    log = simulate_log(make_random_problem(0), 300, time_limit=6)
    problem = build_empirical_problem(log, gamma)
    behavior_policy = compute_action_frequencies(log)

    for policy, by_action in [
        (TARGET_POLICY, False),
        (TARGET_POLICY, True),
        ("uniform", False),
        (None, True),
    ]:
        solution = sw.solve(
            problem, policy=behavior_policy if policy is None else policy, by_action=by_action
        )
        expected = solution.table.sort(["state", "action"] if by_action else "state")["value"].to_list()
        actual = get_values(sw.estimate(log, "batch-td", gamma=gamma, policy=policy, by_action=by_action))
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize("propensity", [None, "true_probability"])
def test_wis_matches_reference_implementation(propensity):
    log = simulate_log(make_random_problem(2), 200).with_columns(
        frequency=pl.len().over("state", "action") / pl.len().over("state"), true_probability=1 / 3
    )
    expected = compute_weighted_importance(log, TARGET_POLICY, propensity or "frequency", gamma=0.9)

    actual = sw.estimate(log, "wis", gamma=0.9, policy=TARGET_POLICY, propensity=propensity)

    assert get_values(actual) == pytest.approx([expected[state].value for state in TARGET_POLICY])
    assert actual.overall["value"].item() == pytest.approx(expected[START_NODE].value)
    expected_sizes = [expected[state].effective_sample_size for state in TARGET_POLICY]
    assert actual.table["effective_episodes"].to_list() == pytest.approx(expected_sizes)
    assert get_finding(actual, "effective-sample").count == round(expected[START_NODE].effective_sample_size)


def test_wis_weights_do_not_overflow_in_long_episodes():
    log = build_log([("A", "x", 1)] * 2000, *[[("A", "y", 0)] * 2000] * 3)
    assert sw.estimate(log, "wis", policy={"A": "x"}).overall["value"].item() == 2000


def test_wis_interval_covers_long_episodes_missing_from_log():
    """Action 1 terminates with probability 0.1, so its value is 10. Few long episodes take only action 1."""
    P = np.array([[[0.85, 0.15], [0.9, 0.1]], [[0, 1], [0, 1]]])
    problem = sw.problem((P, [[1, 1], [0, 0]]), gamma=1, policy={0: {0: 0.2, 1: 0.8}})
    logs = (sw.simulate(problem, episodes=2000, seed=seed) for seed in range(20))

    estimates = [sw.estimate(log, "wis", policy={0: 1}).overall.row(0) for log in logs]

    assert sum(low < 10 < high for _, low, high in estimates) >= 17


def test_model_based_standard_errors_match_observed_errors():
    trial_count = 60
    problem = make_random_problem(3)
    exact_states = sw.solve(problem, policy=TARGET_POLICY)
    exact_actions = sw.solve(problem, policy=TARGET_POLICY, by_action=True)
    z_scores = defaultdict(list)
    for seed in range(trial_count):
        log = simulate_log(problem, 300, seed, time_limit=8)
        states = sw.estimate(log, "batch-td", gamma=0.9, policy=TARGET_POLICY)
        actions = sw.estimate(log, "batch-td", gamma=0.9, policy=TARGET_POLICY, by_action=True)
        z_scores["states"] += compute_z_scores(states.table, exact_states.table)
        z_scores["overall"] += compute_z_scores(states.overall, exact_states.overall)
        z_scores["actions"] += compute_z_scores(actions.table, exact_actions.table)

    for scores in z_scores.values():
        assert np.std(scores) == pytest.approx(1, abs=3 / (2 * trial_count) ** 0.5)


def test_estimate_widens_interval_for_unsupported_steps():
    result = sw.estimate(build_bandit_log(a=[0, 1] * 2000), policy={"s": {"a": 0.8, "b": 0.2}})

    actual = result.table.row(0, named=True)
    assert (actual["value"], actual["no_evidence"]) == pytest.approx((0.5, 0.2))
    assert 0.37 < actual["low"] < 0.4
    assert 0.6 < actual["high"] < 0.63
    assert "20% of the target policy's steps" in get_finding(result, "no-evidence").message


@pytest.mark.parametrize("method", ["auto", "wis"])
def test_estimate_is_null_for_unsupported_policy(method):
    result = sw.estimate(build_bandit_log(a=[0, 1] * 2000), method, policy={"s": "b"})
    assert result.overall.row(0) == (None, None, None)


def test_estimate_is_null_before_unavoidable_unsupported_step():
    log = build_log(*[[(state, "on", 1) for state in "ABCDEF"]] * 20)
    result = sw.estimate(log, policy=dict.fromkeys("ABCDEF", "on") | {"B": "off"})
    assert get_values(result) == [None, None, 4, 3, 2, 1]


def test_estimate_is_null_for_nonterminating_policy_unless_discounted():
    log = build_log(*[[("A", "stay", -1), ("A", "go", 0)]] * 20)

    undiscounted = sw.estimate(log, policy={"A": "stay"})
    discounted = sw.estimate(log, gamma=0.9, policy={"A": "stay"})

    assert get_values(undiscounted) == [None]
    assert "endless" in get_finding_kinds(undiscounted)
    assert get_values(discounted) == pytest.approx([-10])


def test_estimate_interval_covers_rare_reward_unobserved_under_policy():
    log = build_bandit_log(a=[0] * 30, b=[1] * 20 + [0] * 980)

    value, low, high = sw.estimate(log, policy={"s": "a"}).overall.row(0)

    assert value == low == 0
    assert 0.05 < high < 0.2


def test_auto_corrects_model_bias_from_non_markov_state():
    log = build_non_markov_log()

    corrected = sw.estimate(log, policy=NON_MARKOV_POLICY)
    model_based = sw.estimate(log, "batch-td", policy=NON_MARKOV_POLICY)

    assert get_values(corrected) == pytest.approx([0.5, 1, 0])
    assert "not-markov" in get_finding_kinds(corrected)
    assert get_values(model_based) == pytest.approx([0.5] * 3)


def test_auto_corrects_overall_value_of_action_table_for_non_markov_state():
    """The policy takes "left" in M, which is rewarded only after X. It always goes to X."""
    episodes = [
        [
            ("S", first_state, 0),
            (first_state, "go", 0),
            ("M", action, first_state == "X" and action == "left"),
        ]
        for first_state in "XY"
        for action in ("left", "right")
    ]
    policy = NON_MARKOV_POLICY | {"S": "X"}

    result = sw.estimate(build_log(*episodes * 250), policy=policy, by_action=True)

    assert result.overall["value"].item() == pytest.approx(1)


def test_estimate_uses_behavior_policy_in_unlisted_multicolumn_state():
    log = build_log(*build_bandit_episodes(a=[1] * 3, b=[0]), *build_bandit_episodes("t", a=[1] * 3, b=[0]))
    log = log.with_columns(floor=7).drop("next_state")

    result = sw.estimate(log, state="state,floor", policy={("s", 7): "b"})

    assert get_values(result) == [0, 0.75]
    assert get_finding(result, "unlisted").states == (("t", 7),)


def test_estimate_with_history_accepts_policy_without_lag_columns():
    result = sw.estimate(build_non_markov_log(), history=1, policy=NON_MARKOV_POLICY)
    assert get_values(result) == pytest.approx([1, 0, 1, 0])


@pytest.mark.parametrize(
    ("arguments", "compared_columns", "tolerance"),
    [
        ({"policy": TARGET_POLICY}, pl.all(), 0.0),
        ({"policy": TARGET_POLICY, "method": "wis"}, pl.all(), 0.0),
        ({"by_action": True}, pl.exclude("low", "high"), 0.02),
    ],
)
def test_estimate_from_weighted_files_on_executor_matches_repeated_table(
    arguments, compared_columns, tolerance, tmp_path
):
    log = simulate_log(make_random_problem(4), 120, time_limit=5).with_columns(n=pl.col("episode") % 3)
    for (file_index,), rows in log.group_by(pl.col("episode") // 40):
        rows.write_parquet(tmp_path / f"{file_index}.parquet")
    repeated_log = pl.concat(
        log.filter(pl.col("n") > copy_index).with_columns(pl.col("episode") + 1000 * copy_index)
        for copy_index in range(2)
    )

    expected = sw.estimate(repeated_log, gamma=0.9, **arguments).table
    with ThreadPoolExecutor(2) as executor:
        actual = sw.estimate(
            tmp_path / "*.parquet", gamma=0.9, weight="n", executor=executor, **arguments
        ).table

    assert_frame_equal(expected.select(compared_columns), actual.select(compared_columns), abs_tol=tolerance)


def test_estimate_interval_covers_exact_value_on_large_sparse_log():
    problem = sw.problem("slippery-grid:size=30", policy="uniform", gamma=0.9)
    log = simulate_log(problem, 20_000, time_limit=15)

    _, low, high = sw.estimate(log, gamma=0.9, policy=sw.solve(problem, optimal=True)).overall.row(0)

    assert low < compute_exact_return(problem, optimal=True) < high < low + 0.5


def test_estimate_applies_rule_of_three_to_group_without_reward():
    """Test also that the interval is null if no other group gives the scale of the reward."""
    rows = [("big", index, "s", "ab"[index % 2], float(index % 33 == 0)) for index in range(500)]
    rows += [("small", index, "s", "ab"[index % 2], 0.0) for index in range(20)]
    log = pl.DataFrame(rows, ["team", "episode", "state", "action", "reward"], orient="row")

    result = sw.estimate(log, by="team", policy="uniform")

    assert result.overall["high"][1] == pytest.approx(3 / 20, rel=0.25)
    assert [finding.states for finding in result.findings if finding.kind == "thin"] == [(("small", "s"),)]
    assert sw.estimate(log.filter(team="small"), policy="uniform").overall.row(0) == (0, None, None)


def test_estimate_summary_opens_with_target_return_and_names_reward():
    log = build_bandit_log(a=[1, 3] * 20, b=[0] * 40).rename({"reward": "revenue"})

    actual = sw.estimate(log, reward="revenue", policy={"s": "a"}).summary[0]

    assert actual.startswith(
        "Under the target policy, the expected return per episode (sum of 'revenue') is 2 "
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"method": "wis"}, "Specify one with `policy`"),
        ({"method": "wis", "policy": "uniform", "by_action": True}, "Remove `by_action=True`"),
        ({"method": "mc", "policy": "uniform"}, "`method='mc'` cannot evaluate a target policy"),
        ({"method": "td", "by_action": True}, "`method='td'` cannot estimate action values"),
        ({"method": "sarsa"}, "`method='sarsa'` is a control method"),
        ({"policy": "optimal"}, "improve"),
        ({"policy": {"elsewhere": "a"}}, r"No state of `policy` \('elsewhere'\)"),
        ({"policy": 3}, r"policy.*\b(int|3)\b"),
        ({"by_action": True, "credit": True}, "`credit` cannot be combined with `by_action`"),
    ],
)
def test_estimate_rejects_unsupported_arguments(arguments, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.estimate(build_bandit_log(a=[1, 0]), **arguments)


def test_estimate_docstring_documents_every_parameter():
    docstring = inspect.getdoc(sw.estimate)
    undocumented = [
        name for name in inspect.signature(sw.estimate).parameters if f"\n    {name}: " not in docstring
    ]
    assert undocumented == []
