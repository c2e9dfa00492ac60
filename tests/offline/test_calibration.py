"""Test the statistical adjustments of `sw.improve` through its public interface.

Every log has two actions, 0 and 1. Coverage and error-rate tests pass independent logs as the groups of one
table (`by="log_index"`), because one call is faster than hundreds.
"""

from statistics import NormalDist

import numpy as np
import polars as pl
import pytest
from offline.log_builders import get_finding_kinds

import stateworth as sw

CONFIDENCE_LEVEL = 0.95
CRITICAL_Z = NormalDist().inv_cdf((1 + CONFIDENCE_LEVEL) / 2)


def build_bandit_steps(rng, state, advantage, samples_per_action, reward_std=1.0):
    """Return terminal steps from `state` whose rewards have exactly the specified sample moments.

    The mean reward is `advantage` for action 1 and `-advantage` for action 0. The standard error of the
    advantage over the behavior policy is `reward_std / sqrt(2 * samples_per_action)`.
    """
    noise = rng.normal(size=(2, samples_per_action))
    noise = (noise - noise.mean(axis=1, keepdims=True)) / noise.std(axis=1, ddof=1, keepdims=True)
    rewards = reward_std * noise + np.array([[-advantage], [advantage]])
    actions = np.repeat([0, 1], samples_per_action)
    return pl.DataFrame({"state": state, "action": actions, "reward": rewards.ravel()})


def build_reference_steps(rng, state, samples_per_action):
    """Return steps from a `state` where action 1 is better by 2 standard deviations.

    They set the prior effect size far above 0, so the advantages of other states are barely shrunk. Their
    rewards are too small to affect the overall gain or its variance.
    """
    return build_bandit_steps(rng, state, 1e-3, samples_per_action, reward_std=1e-3)


def build_one_step_log(*step_tables):
    """Return a log with a one-step episode for each row of `step_tables`."""
    return pl.concat(step_tables).with_row_index("episode").with_columns(terminated=True)


def get_changed_actions(result):
    return dict(result.changes.select("state", "action").iter_rows())


def compute_rate_tolerance(log_count):
    """Return 3 standard errors of a coverage or error rate that is measured on `log_count` logs."""
    return 3 * np.sqrt(CONFIDENCE_LEVEL * (1 - CONFIDENCE_LEVEL) / log_count)


@pytest.mark.parametrize(("samples_per_action", "expected"), [(100, 1), (8, None)])
def test_improve_accepts_change_only_within_loss_margin(samples_per_action, expected):
    """Test that a change needs a lower confidence limit above -0.25 standard deviations of the reward.

    The advantage of 0.1 is not significant in either case. Its lower limit is 0.1 - 1.96 / sqrt(2 n), which
    is -0.04 for n = 100 and -0.39 for n = 8.
    """
    rng = np.random.default_rng(0)
    log = build_one_step_log(
        build_bandit_steps(rng, "significant", 1.0, samples_per_action=100),
        build_bandit_steps(rng, "marginal", 0.1, samples_per_action),
    )

    changed_actions = get_changed_actions(sw.improve(log, level=CONFIDENCE_LEVEL))

    assert changed_actions["significant"] == 1
    actual = changed_actions.get("marginal")
    assert actual == expected


def test_improve_rarely_changes_policy_when_actions_have_equal_value():
    """Test the joint risk test on logs where the action determines the next state but not the return.

    The transitions give a large prior effect size, and each change is within the loss margin. Only the joint
    test prevents the selection of the action with the larger sampling error.
    """
    rng = np.random.default_rng(0)
    log_count, episode_count = 200, 200
    episodes = np.arange(log_count * episode_count)
    first_actions = rng.integers(2, size=len(episodes))
    first_steps = {"state": 2, "action": first_actions, "reward": rng.normal(size=len(episodes))}
    second_steps = {"state": first_actions, "action": 0, "reward": 0.0}
    log = pl.concat(
        [
            pl.DataFrame({"episode": episodes, **first_steps, "terminated": False}),
            pl.DataFrame({"episode": episodes, **second_steps, "terminated": True}),
        ],
        how="vertical_relaxed",
    )
    log = log.sort("episode", maintain_order=True).with_columns(log_index=pl.col("episode") // episode_count)

    changes = sw.improve(log, by="log_index", level=CONFIDENCE_LEVEL).changes

    expected = 1 - CONFIDENCE_LEVEL + compute_rate_tolerance(log_count)
    actual = changes["log_index"].n_unique() / log_count
    assert actual <= expected


def test_improve_interval_covers_value_when_folds_select_other_policies():
    """Test the drift term on logs where the advantage is near the detection threshold.

    A fold has 20% fewer episodes, so it often keeps the behavior policy where the full log changes it. The
    cross-fitted value is then biased toward the value of the behavior policy.
    """
    rng = np.random.default_rng(0)
    log_count, episode_count, advantage = 3000, 200, 0.15
    row_count = log_count * episode_count
    actions = rng.integers(2, size=row_count)
    steps = {
        "log_index": np.arange(row_count) // episode_count,
        "state": 0,
        "action": actions,
        "reward": rng.normal(advantage * (2 * actions - 1)),
    }

    result = sw.improve(build_one_step_log(pl.DataFrame(steps)), by="log_index", level=CONFIDENCE_LEVEL)

    exact_values = result.changes.select("log_index", exact_value=advantage * (2 * pl.col("action") - 1))
    intervals = result.overall.filter(policy="improved").join(exact_values, on="log_index")
    assert len(intervals) >= log_count / 4
    expected = CONFIDENCE_LEVEL - compute_rate_tolerance(len(intervals))
    actual = intervals.select(pl.col("exact_value").is_between("low", "high").mean()).item()
    assert actual >= expected


def test_improve_gain_interval_includes_change_that_no_fold_selects():
    """Test the drift term in the interval of the gain.

    The loss margin requires sqrt(visits) / 3 samples of an action. In "imbalanced", action 1 meets this
    limit in the full log but not in the folds. Its gain of 0.06 is therefore never cross-fitted, and adds
    1.96 * 0.06 to the half-width. That exceeds the otherwise significant gain of 0.075 from "significant".
    """
    rng = np.random.default_rng(0)
    rare_count, visit_count = 100, 89_000
    log = build_one_step_log(
        build_reference_steps(rng, "reference", rare_count),
        build_bandit_steps(rng, "significant", 0.15, visit_count // 2, reward_std=0.15),
        build_bandit_steps(rng, "imbalanced", 0.0, visit_count - rare_count).filter(action=0),
        build_bandit_steps(rng, "imbalanced", 0.12, rare_count).filter(action=1),
    )

    result = sw.improve(log, level=CONFIDENCE_LEVEL)

    expected = {"reference": 1, "significant": 1, "imbalanced": 1}
    actual = get_changed_actions(result)
    assert actual == expected
    assert "unproven" in get_finding_kinds(result)


def test_improve_value_interval_includes_gain_variance_twice():
    """Test the half-width of the improved value where every fold selects the same action.

    With unit reward variance and n samples per action, the value of action 1 has variance 1 / n and its gain
    has variance 1 / (2 n). Doubling the variance of the gain adds the second to the first.
    """
    samples_per_action = 2000
    log = build_one_step_log(build_bandit_steps(np.random.default_rng(0), "only", 0.2, samples_per_action))

    improved = sw.improve(log, level=CONFIDENCE_LEVEL).overall.filter(policy="improved")

    expected = CRITICAL_Z * np.sqrt(1 / samples_per_action + 1 / (2 * samples_per_action))
    actual = (improved["high"] - improved["low"]).item() / 2
    assert actual == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("gain_z_score", "expected"), [(2.5, True), (3.1, False)])
def test_improve_tests_gain_with_doubled_variance(gain_z_score, expected):
    """Test that a gain is reported as `unproven` below 1.96 * sqrt(2) = 2.77 standard errors."""
    rng = np.random.default_rng(0)
    samples_per_action = 500
    advantage = gain_z_score / np.sqrt(2 * samples_per_action)
    log = build_one_step_log(
        build_reference_steps(rng, "reference", samples_per_action),
        build_bandit_steps(rng, "marginal", advantage, samples_per_action),
    )

    result = sw.improve(log, level=CONFIDENCE_LEVEL)

    assert get_changed_actions(result) == {"reference": 1, "marginal": 1}
    actual = "unproven" in get_finding_kinds(result)
    assert actual == expected


def test_improve_withdraws_changes_with_negative_held_out_gain():
    """Test that no change is recommended if the upper confidence limit of the held-out gain is below 0.

    Each of 100 noisy states has an advantage of 0.2 standard errors. The training and held-out advantages
    nearly cancel, so the action that a fold selects is usually worse on its held-out episodes.
    """
    rng = np.random.default_rng(0)
    state_count, samples_per_action = 100, 100
    advantage = 0.2 / np.sqrt(2 * samples_per_action)
    log = build_one_step_log(
        *(build_reference_steps(rng, f"r{index}", samples_per_action) for index in range(state_count)),
        *(
            build_bandit_steps(rng, f"s{index}", advantage, samples_per_action)
            for index in range(state_count)
        ),
    )

    result = sw.improve(log, level=CONFIDENCE_LEVEL)

    assert "withdrawn" in get_finding_kinds(result)
    assert get_changed_actions(result) == {}
    expected = 0.5
    actual = result.table["probability"].to_numpy()
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(("z_score", "expected"), [(5.5, {"outlier": 1}), (3.9, {})])
def test_improve_detects_single_effect_above_multiple_testing_threshold(z_score, expected):
    """Test one state with an advantage among 200 with none, where the pooled effect size is not significant.

    The threshold for 402 state-action pairs is about sqrt(2 ln(402) + 7) = 4.4 standard errors.
    """
    rng = np.random.default_rng(0)
    samples_per_action = 200
    log = build_one_step_log(
        build_bandit_steps(rng, "outlier", z_score / np.sqrt(2 * samples_per_action), samples_per_action),
        *(build_bandit_steps(rng, f"s{index}", 0.0, samples_per_action) for index in range(200)),
    )

    actual = get_changed_actions(sw.improve(log, level=CONFIDENCE_LEVEL))

    assert actual == expected
