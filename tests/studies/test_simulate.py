"""`simulate`: the distribution and the structure of its logs."""

import polars as pl
import pytest
from scipy import stats

import stateworth as sw

GRID = "slippery-grid"
GRID_ACTION_COUNT = 4
GRID_NONTERMINAL_STATE_COUNT = 14
SIGNIFICANCE_LEVEL = 1e-4


@pytest.fixture(scope="module")
def uniform_log():
    return sw.simulate(GRID, policy="uniform", episodes=60_000).table


def test_transition_frequencies_match_model(uniform_log):
    keys = ["state", "action", "next_state", "reward", "terminated"]
    probabilities = sw.problem(GRID).table.group_by(keys).agg(pl.col("probability").sum() / GRID_ACTION_COUNT)
    counts = uniform_log.group_by(keys).len().join(probabilities, keys, how="full")
    expected = counts.select(pl.col("probability") * pl.col("len").sum().over("state")).to_series()
    # Each state's total is fixed. `chisquare` already removes one degree of freedom for the grand total.
    result = stats.chisquare(counts["len"], expected, ddof=GRID_NONTERMINAL_STATE_COUNT - 1)
    assert result.pvalue > SIGNIFICANCE_LEVEL


def test_initial_states_are_uniform_and_independent_of_previous_step(uniform_log):
    """An initial state is sampled from the same random bits as the last step of the previous episode."""
    log = uniform_log.with_columns(previous_pair=pl.struct("state", "action").shift())
    first_steps = log.filter(pl.col("step") == 0, pl.col("episode") > 0)
    counts = first_steps.group_by("previous_pair", "state").len()
    contingency_table = counts.pivot("state", index="previous_pair").drop("previous_pair").fill_null(0)
    assert stats.chi2_contingency(contingency_table.to_numpy()).pvalue > SIGNIFICANCE_LEVEL
    assert stats.chisquare(contingency_table.sum().row(0)).pvalue > SIGNIFICANCE_LEVEL


def test_reward_noise_is_normal():
    rewards = sw.simulate("maximization-bias", episodes=40_000).table.filter(state="B")["reward"]
    assert stats.kstest(rewards, stats.norm(-0.1, 1).cdf).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize(("unit", "size"), [("episodes", 150_000), ("steps", 150_001)])
def test_log_has_consecutive_numbered_steps(unit, size):
    time_limit = 5
    log = sw.simulate(GRID, time_limit=time_limit, **{unit: size}).table
    expected_columns = [
        "episode",
        "step",
        "state",
        "action",
        "reward",
        "next_state",
        "terminated",
        "truncated",
    ]
    assert log.columns == expected_columns
    actual_size = log["episode"].n_unique() if unit == "episodes" else log.height
    assert actual_size == size

    is_last = pl.col("step") == pl.len().over("episode") - 1
    checks = log.select(
        is_numbered=pl.col("step") == pl.int_range(pl.len()).over("episode"),
        is_continued=is_last | (pl.col("next_state") == pl.col("state").shift(-1)),
        has_end_flag=is_last == (pl.col("terminated") ^ pl.col("truncated")),
        is_within_limit=pl.col("step") < time_limit,
    )
    assert checks.to_numpy().all()
    # A budget of steps may truncate the last row before the time limit.
    assert log[:-1].filter("truncated")["step"].unique().to_list() == [time_limit - 1]


def test_longer_log_extends_shorter_log_for_any_worker_count():
    short_log = sw.simulate(GRID, episodes=80_000, workers=1).table
    long_log = sw.simulate(GRID, episodes=200_000, workers=2).table
    assert long_log.head(short_log.height).equals(short_log)


def test_continuing_task_gives_one_truncated_episode():
    log = sw.simulate("gridworld", steps=70_000).table
    actual = log.select("episode", "step", "terminated", "truncated").row(-1, named=True)
    assert actual == {"episode": 0, "step": 69_999, "terminated": False, "truncated": True}


def test_continuing_task_rejects_episode_budget():
    with pytest.raises(sw.InputError, match=r"gridworld.*budget of `steps`"):
        sw.simulate("gridworld", episodes=1)


def test_estimate_and_improve_default_to_gamma_of_simulation():
    log = sw.simulate(GRID, episodes=50_000)
    exact_value = sw.solve(GRID).table.filter(state=13)["value"].item()
    assert exact_value == pytest.approx(-2.01, abs=0.005)
    value, low, high = sw.estimate(log).table.filter(state=13)["value", "low", "high"].row(0)
    assert value == pytest.approx(exact_value, abs=high - low)  # About four standard errors.

    log = sw.simulate(GRID, policy="uniform", episodes=200, gamma=0.5)
    for function in (sw.estimate, sw.improve):
        assert function(log).table.equals(function(log.table, gamma=0.5).table)
        assert function(log, gamma=1).table.equals(function(log.table).table)
