"""Test the constants of `stateworth.estimation.calibration` through their effects on `sw.estimate`.

Coverage tests pass independent logs as the groups of one table (`by="log_index"`), because each group is
estimated from its own rows and one call is faster than hundreds.
"""

import numpy as np
import polars as pl
import pytest
from estimation.helpers import build_log, compute_standard_errors, get_finding_kinds
from reference.estimators import Step
from scipy import stats

import stateworth as sw

CONFIDENCE_LEVEL = 0.95


def build_one_step_log(states, rewards):
    """Return one terminated episode per element of `states` and `rewards`."""
    return pl.DataFrame({"state": states, "reward": rewards, "terminated": True}).with_row_index("episode")


def build_two_step_log(first_states, second_states, final_rewards, is_truncated=False):
    """Return one episode per array element, with reward 0 on step 1 and `final_rewards` on step 2.

    An episode with `is_truncated` set has only step 1, whose `next_state` is in `second_states`.
    """
    episodes = pl.DataFrame(
        {
            "first": first_states,
            "second": second_states,
            "reward": final_rewards,
            "is_truncated": is_truncated,
        }
    ).with_row_index("episode")
    first_steps = episodes.select("episode", state="first", reward=0.0, next_state="second", terminated=False)
    second_steps = episodes.filter(~pl.col("is_truncated")).select(
        "episode", state="second", reward="reward", next_state=None, terminated=True
    )
    return pl.concat([first_steps, second_steps], how="vertical_relaxed").sort("episode", maintain_order=True)


def get_non_markov_states(result):
    """Return the states that the `not-markov` finding of `result` lists, or an empty set."""
    return {state for finding in result.findings if finding.kind == "not-markov" for state in finding.states}


def assert_nominal_coverage(table, exact_value):
    """Assert that coverage of `exact_value` is at most 3 standard errors below `CONFIDENCE_LEVEL`."""
    log_count = table["log_index"].n_unique()
    standard_error = np.sqrt(CONFIDENCE_LEVEL * (1 - CONFIDENCE_LEVEL) / log_count)
    expected = CONFIDENCE_LEVEL - 3 * standard_error
    is_covered = (pl.col("low") <= exact_value) & (exact_value <= pl.col("high"))
    actual = table.select(is_covered.mean()).item()
    assert actual >= expected


@pytest.mark.parametrize(("state", "exact_value"), [("positive", 1.0), ("negative", -1.0)])
def test_estimate_interval_covers_bias_from_truncation(state, exact_value):
    """Test the bias allowance for truncation, in both directions.

    The initial state determines the mean final reward, and the second state is not Markov because it omits
    that information. Truncated episodes bootstrap from its value of 0, which biases Monte Carlo by 20%.
    """
    rng = np.random.default_rng(0)
    log_count, episode_count = 100, 1000
    mean_rewards = rng.choice([-1.0, 1.0], log_count * episode_count)
    log = build_two_step_log(
        first_states=np.where(mean_rewards > 0, "positive", "negative"),
        second_states="shared",
        final_rewards=rng.normal(mean_rewards),
        is_truncated=rng.random(len(mean_rewards)) < 0.2,
    ).with_columns(log_index=pl.col("episode") // episode_count)

    table = sw.estimate(log, by="log_index", level=CONFIDENCE_LEVEL).table

    assert_nominal_coverage(table.filter(state=state), exact_value)


@pytest.mark.parametrize(("truncated_count", "expected"), [(0, 1.0), (400, 1.2), (600, 1.2)])
def test_estimate_inflates_variance_for_truncation(truncated_count, expected):
    """Test that `auto` multiplies the variance by 1 + min(fraction of bootstrapped returns, 0.2).

    Monte Carlo equals batch TD on a fixed path, and symmetric rewards have no skewness. The inflation is
    therefore the only difference between the intervals of `auto` and `batch-td`.
    """
    episode_count = 1000
    magnitudes = np.random.default_rng(0).normal(size=episode_count // 2)
    log = build_two_step_log(
        first_states="first",
        second_states="second",
        final_rewards=np.column_stack([magnitudes, -magnitudes]).ravel(),
        is_truncated=np.arange(episode_count) < truncated_count,
    )

    auto, batch_td = (sw.estimate(log, method).table for method in ("auto", "batch-td"))

    actual = ((auto["high"] - auto["low"]) / (batch_td["high"] - batch_td["low"])) ** 2
    assert actual.to_numpy() == pytest.approx(expected, rel=1e-3)


def test_estimate_interval_covers_values_with_rare_rewards():
    """Test the rare-event prior on logs with about 5 rewards among 20 states.

    Each step terminates with a fixed probability, or moves to a uniformly random state. A terminal step has
    reward 1 with a probability that depends on the state. Most states have no reward in the log.
    """
    rng = np.random.default_rng(0)
    log_count, episode_count, state_count, termination_probability = 400, 1000, 20, 0.3
    exponential_quantiles = -np.log((np.arange(state_count) + 0.5) / state_count)
    reward_probabilities = 0.005 * exponential_quantiles
    exact_values = (
        termination_probability * reward_probabilities
        + (1 - termination_probability) * reward_probabilities.mean()
    )
    episode_lengths = rng.geometric(termination_probability, log_count * episode_count)
    episodes = np.repeat(np.arange(len(episode_lengths)), episode_lengths)
    is_terminal = np.diff(episodes, append=-1) != 0
    states = rng.integers(state_count, size=len(episodes))
    is_rewarded = is_terminal & (rng.random(len(episodes)) < reward_probabilities[states])
    log = pl.DataFrame(
        {
            "log_index": episodes // episode_count,
            "episode": episodes,
            "state": states,
            "reward": is_rewarded.astype(float),
            "terminated": is_terminal,
        }
    )

    table = sw.estimate(log, by="log_index", level=CONFIDENCE_LEVEL).table

    # The errors within a log are correlated, so the standard error is computed across logs.
    table = table.with_columns(exact_value=exact_values[table["state"].to_numpy()])
    is_covered = pl.col("exact_value").is_between("low", "high")
    coverage_by_log = table.group_by("log_index").agg(coverage=is_covered.mean())["coverage"]
    expected = CONFIDENCE_LEVEL - 2 * coverage_by_log.std() / np.sqrt(log_count)
    actual = coverage_by_log.mean()
    assert actual >= expected


def test_estimate_interval_covers_state_with_three_episodes():
    """Test shrinkage toward the pooled variance: in 25% of the logs, the state has a sample variance of 0."""
    rng = np.random.default_rng(0)
    log_count, episode_count = 200, 50
    states = np.tile(np.where(np.arange(episode_count) < 3, "rare", "frequent"), log_count)
    log = build_one_step_log(states, rng.choice([-1.0, 1.0], len(states)))
    log = log.with_columns(log_index=pl.col("episode") // episode_count)

    table = sw.estimate(log, "mc", by="log_index", level=CONFIDENCE_LEVEL).table

    assert_nominal_coverage(table.filter(state="rare"), exact_value=0.0)


def test_estimate_interval_ignores_pooled_variance_for_large_sample():
    """Test that a state with 2,000 episodes gets the normal interval, although the pooled variance is 450."""
    rng = np.random.default_rng(0)
    episode_count = 2000
    rewards = rng.normal(size=episode_count)
    log = build_one_step_log(
        np.repeat(["low_variance", "high_variance"], episode_count), np.concatenate([rewards, 30 * rewards])
    )

    row = sw.estimate(log, "mc", level=CONFIDENCE_LEVEL).table.filter(state="low_variance")

    expected = stats.norm.ppf((1 + CONFIDENCE_LEVEL) / 2) * stats.sem(rewards)
    actual = (row["high"] - row["low"]).item() / 2
    assert actual == pytest.approx(expected, rel=0.02)


def test_markov_test_rarely_rejects_markov_log():
    """Test that the thresholds for a single state and for the mean over states each give about 1% errors."""
    rng = np.random.default_rng(0)
    log_count, episode_count, nominal_rate = 100, 400, 0.02
    logs = (
        build_two_step_log(rng.choice(list("abcd"), episode_count), "shared", rng.normal(size=episode_count))
        for _ in range(log_count)
    )

    actual = np.mean([bool(get_non_markov_states(sw.estimate(log))) for log in logs])

    expected = nominal_rate + 3 * np.sqrt(nominal_rate * (1 - nominal_rate) / log_count)
    assert actual <= expected


def build_non_markov_log(z_scores):
    """Return a log where Monte Carlo minus batch TD is about `z_scores[i]` standard errors in state i."""
    episode_count = 200
    noise = stats.zscore(np.random.default_rng(0).normal(size=(len(z_scores), episode_count)), axis=1, ddof=1)
    rewards = noise + z_scores[:, None] / np.sqrt(episode_count)
    first_states = np.repeat([f"s{index}" for index in range(len(z_scores))], episode_count)
    return build_two_step_log(first_states, "shared", rewards.ravel())


def test_markov_test_lists_states_above_two_standard_errors():
    """Test a mean squared z-score of 3.6, where no single state is significant among the 40."""
    z_scores = np.tile([2.5, -2.5, 1.0, -1.0], 10)

    actual = get_non_markov_states(sw.estimate(build_non_markov_log(z_scores)))

    expected = {f"s{index}" for index in np.flatnonzero(np.abs(z_scores) > 2)}
    assert actual == expected


def test_markov_test_ignores_small_mean_squared_z_score():
    """Test that a mean squared z-score of 1.4 is not reported, although 500 states make it significant."""
    z_scores = np.tile([2.5, -2.5, *[0.45, -0.45] * 4], 50)

    actual = get_non_markov_states(sw.estimate(build_non_markov_log(z_scores)))

    assert actual == set()


def test_markov_test_ignores_mean_squared_z_score_that_is_not_significant():
    """Test a mean squared z-score of 1.7 over 8 states, whose chi-squared p-value is above 1%."""
    z_scores = np.array([2.1, -2.1, *[0.9, -0.9] * 3])

    actual = get_non_markov_states(sw.estimate(build_non_markov_log(z_scores)))

    assert actual == set()


def test_markov_test_detects_single_outlier():
    """Test two states with z-scores of 6 among 200, which leave the mean squared z-score below 1."""
    z_scores = np.array([6.0, -6.0, *[0.0] * 198])

    actual = get_non_markov_states(sw.estimate(build_non_markov_log(z_scores)))

    assert actual == {"s0", "s1"}


def test_rare_event_prior_vanishes_if_rewards_are_concentrated():
    """Test that the one state with rewards keeps the Clopper-Pearson lower bound, beside 200 with none."""
    state_count, episode_count, success_count = 201, 200, 10
    states = np.repeat(np.arange(state_count), episode_count)
    rewards = (np.arange(len(states)) < success_count).astype(float)

    actual = sw.estimate(build_one_step_log(states, rewards), "mc").table["low"][0]

    expected = stats.binomtest(success_count, episode_count).proportion_ci(CONFIDENCE_LEVEL).low
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("method", ["auto", "mc", "batch-td"])
def test_estimate_widens_interval_for_mostly_truncated_successor(method):
    """Test a state with one outgoing step, which supplies the bootstrap value of 750 truncated episodes."""
    rows = [(case, "lead", "won", 1) if case < 250 else (case, "lead", "lost", 0) for case in range(1001)]
    rows.append((1000, "lost", "won", 1))

    actual = sw.estimate(pl.DataFrame(rows, ["case", "state", "next_state", "reward"], orient="row"), method)

    assert actual.table.filter(state="lead")["low"].item() < 0.3
    assert any("reach 'lost' are truncated there" in finding.message for finding in actual.findings)


@pytest.mark.parametrize(("truncated_count", "expected"), [(10, False), (11, True)])
def test_truncation_finding_names_state_with_many_truncations(truncated_count, expected):
    episodes = [[Step("A", 0, "B")]] * truncated_count + [[Step("B", 1)]]

    findings = sw.estimate(build_log(episodes)).findings

    actual = any("reach 'B' are truncated there" in finding.message for finding in findings)
    assert actual == expected


@pytest.mark.parametrize(("truncated_count", "expected"), [(24, 1.0), (25, None)])
def test_value_is_null_at_maximum_imputed_weight(truncated_count, expected):
    episodes = [[Step("A", 0, "unknown")]] * truncated_count + [[Step("A", 1)]] * (100 - truncated_count)

    actual = sw.estimate(build_log(episodes)).table.filter(state="A")["value"].item()

    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(("short_episode_count", "tolerance"), [(0, 0.1), (20, 0.5)])
def test_long_episode_is_split_into_independent_blocks(short_episode_count, tolerance):
    """Test a single long episode, and one that has almost all the steps of a log.

    The rewards are independent, so the value's standard error is that of the mean reward / (1 - gamma). It is
    estimated from about 500 blocks in the first case, and about 10 in the second.
    """
    gamma, long_episode_length = 0.9, 50_000
    episodes = np.r_[np.zeros(long_episode_length, int), 1 + np.arange(short_episode_count)]
    rewards = np.random.default_rng(0).normal(size=len(episodes))
    log = pl.DataFrame({"episode": episodes, "reward": rewards}).with_columns(
        state=pl.lit("A"), next_state=pl.lit("A"), terminated=False
    )

    table = sw.estimate(log, "batch-mc", gamma=gamma).table

    expected = stats.sem(rewards) / (1 - gamma)
    assert compute_standard_errors(table)[0] == pytest.approx(expected, rel=tolerance)


def test_blocks_are_longer_than_correlation_of_returns():
    """Test Monte Carlo on 5,000 steps, where 500 blocks would each be as short as the horizon of 10 steps."""
    gamma, log_count, step_count = 0.9, 20, 5000
    log_indices = np.repeat(np.arange(log_count), step_count)
    rewards = np.random.default_rng(0).normal(size=len(log_indices))
    log = pl.DataFrame({"log_index": log_indices, "episode": log_indices, "reward": rewards}).with_columns(
        state=pl.lit("A"), next_state=pl.lit("A"), terminated=False
    )

    table = sw.estimate(log, "batch-mc", gamma=gamma, by="log_index").table

    expected = 1 / np.sqrt(step_count) / (1 - gamma)
    assert compute_standard_errors(table).mean() == pytest.approx(expected, rel=0.15)


def test_sample_size_finding_lists_states_below_minimum_episode_count():
    (finding,) = sw.estimate(build_log([[Step("A", 1)]] * 30 + [[Step("B", 0)]] * 29)).findings
    assert (finding.kind, finding.states) == ("thin", ("B",))


@pytest.mark.parametrize(("visit_count", "expected"), [(899, True), (900, False)])
def test_sample_size_finding_omits_state_with_many_visits(visit_count, expected):
    episode = [Step("A", 1, "A")] * visit_count
    actual = "thin" in get_finding_kinds(sw.estimate(build_log([episode]), gamma=0.5))
    assert actual == expected


@pytest.mark.parametrize(("rewarded_count", "expected"), [(15, True), (25, False)])
def test_heavy_tail_finding_counts_influential_episodes(rewarded_count, expected):
    rewards = np.where(np.arange(2000) < rewarded_count, 5.0, 0.0)
    actual = "outsized" in get_finding_kinds(sw.estimate(build_one_step_log("A", rewards)))
    assert actual == expected
