"""Each prediction rule, compared with its reference implementation in `compare`, `estimate` and a learner."""

from functools import partial

import numpy as np
import polars as pl
import pytest
from reference.rules import (
    run_averaged_td,
    run_batch_td,
    run_n_step_td,
    run_online_lambda_return,
    run_td_lambda,
    split_episodes,
)

import stateworth as sw

GAMMA = 0.9
INITIAL_VALUE = 1.5
GRID_STATE_COUNT = 16
UNBOUNDED_N = 10**6  # Longer than any episode, so that n-step TD is Monte Carlo.


def get_default_step(n):
    return n**-0.7


def get_constant_step(n):
    return 0.1


def get_sample_mean_step(n):
    return 1 / n


# The reference for each method: a function of the episodes, the initial values and gamma.
REFERENCES = {
    "td": partial(run_n_step_td, step_size=get_default_step, n=1),
    "td:step=0.1": partial(run_n_step_td, step_size=get_constant_step, n=1),
    "td:step=0": lambda episodes, V, gamma: V,
    "td:step=3/(n+1)": partial(run_n_step_td, step_size=lambda n: min(3 / (n + 1), 1), n=1),
    "td:n=3": partial(run_n_step_td, step_size=get_default_step, n=3),
    "mc": partial(run_n_step_td, step_size=get_sample_mean_step, n=UNBOUNDED_N, first_visit=True),
    "mc:visits=every,step=0.1": partial(run_n_step_td, step_size=get_constant_step, n=UNBOUNDED_N),
    "td:n=1000000000,step=0.1": partial(run_n_step_td, step_size=get_constant_step, n=UNBOUNDED_N),
    "batch-mc": partial(run_n_step_td, step_size=get_sample_mean_step, n=UNBOUNDED_N),
    "td:lambda=0.7": partial(run_td_lambda, step_size=get_default_step, lambda_=0.7),
    "td:lambda=0.05": partial(run_td_lambda, step_size=get_default_step, lambda_=0.05),
    "td:lambda=1e-14": partial(run_n_step_td, step_size=get_default_step, n=1),
    "td:lambda=1,trace=replacing": partial(
        run_td_lambda, step_size=get_default_step, lambda_=1, replacing=True
    ),
    "td:lambda=0.6,trace=true-online,step=0.3": partial(run_online_lambda_return, alpha=0.3, lambda_=0.6),
    "td:average=true": partial(run_averaged_td, step_size=get_default_step),
}
# On a log, `estimate` computes the others in batch.
ORDER_DEPENDENT_METHODS = [method for method in REFERENCES if method not in ("mc", "batch-mc")]


def add_initial_value(method):
    separator = "," if ":" in method else ":"
    return f"{method}{separator}initial={INITIAL_VALUE}"


def compute_expected_values(method, log):
    return REFERENCES[method](split_episodes(log), np.full(GRID_STATE_COUNT, INITIAL_VALUE), GAMMA)


@pytest.fixture(scope="module", params=[None, 4], ids=["terminated", "truncated"])
def grid(request):
    return sw.problem("slippery-grid:slip=0.5", time_limit=request.param)


@pytest.fixture(scope="module")
def log(grid):
    return sw.simulate(grid, episodes=60, seed=3).table


@pytest.mark.parametrize("method", REFERENCES)
def test_compare_matches_reference(method, grid, log):
    expected = compute_expected_values(method, log)
    study = sw.compare(grid, add_initial_value(method), runs=1, at=[7, 60], seed=3, by_state=True)
    actual = study.table.filter(episodes=60)
    assert actual["mean"].to_numpy() == pytest.approx(expected[actual["state"]], abs=1e-9)


@pytest.mark.parametrize("method", REFERENCES)
def test_online_learner_matches_reference(method, log):
    expected = compute_expected_values(method, log)
    learner = sw.method(add_initial_value(method)).learner(gamma=GAMMA)
    steps = log.select("state", "reward", "next_state", "terminated", "truncated").rows()
    for state, reward, next_state, terminated, truncated in steps:
        learner.update(f"cell {state}", reward, f"cell {next_state}", terminated, truncated)
    actual = [learner.value(f"cell {state}") for state in range(GRID_STATE_COUNT)]
    assert actual == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("method", ORDER_DEPENDENT_METHODS)
def test_estimate_matches_reference(method, log):
    expected = compute_expected_values(method, log)
    actual = sw.estimate(log, add_initial_value(method), gamma=GAMMA).table.drop_nulls("value")
    assert actual.height == 14
    assert actual["value"].to_numpy() == pytest.approx(expected[actual["state"]], abs=1e-9)


@pytest.mark.parametrize("episode_count", [3, 60])
def test_batch_td_matches_fixed_point_of_batch_updates(grid, log, episode_count):
    episodes = split_episodes(log)[:episode_count]
    expected = run_batch_td(episodes, np.full(GRID_STATE_COUNT, INITIAL_VALUE), GAMMA)
    method = add_initial_value("batch-td")
    actual = sw.compare(grid, method, runs=1, at=[episode_count], seed=3, by_state=True).table
    assert actual["mean"].to_numpy() == pytest.approx(expected[actual["state"]], abs=1e-9)


@pytest.mark.parametrize(
    ("method", "run_reference"),
    [
        ("td:lambda=0.95,step=0.02", partial(run_td_lambda, step_size=lambda n: 0.02, lambda_=0.95)),
        ("td:n=300,step=0.1", partial(run_n_step_td, step_size=get_constant_step, n=300)),
        ("mc", REFERENCES["mc"]),
    ],
)
def test_step_buffer_grows_for_long_episodes(method, run_reference):
    problem = sw.problem("random-walk:states=61")
    state_indices = {label: index for index, label in enumerate(problem.states)}
    log = sw.simulate(problem, episodes=3).table
    episodes = [
        [
            step._replace(state=state_indices[step.state], next_state=state_indices[step.next_state])
            for step in steps
        ]
        for steps in split_episodes(log)
    ]
    assert max(map(len, episodes)) > 600
    expected = run_reference(episodes, np.zeros(len(state_indices)), 1)
    actual = sw.compare(problem, method, runs=1, at=[3], by_state=True).table
    indices = [state_indices[state] for state in actual["state"]]
    assert actual["mean"].to_numpy() == pytest.approx(expected[indices], abs=1e-9)


def test_checkpoint_within_episode_includes_pending_trace_updates():
    log = sw.simulate("gridworld", steps=333).table
    expected = run_td_lambda(split_episodes(log), np.zeros(25), 0.9, get_constant_step, 0.9)
    actual = sw.compare("gridworld", "td:lambda=0.9,step=0.1", runs=1, steps=333, by_state=True).table
    assert actual.filter(steps=333)["mean"].to_numpy() == pytest.approx(expected, abs=1e-9)


def test_compare_and_simulate_draw_same_reward_noise():
    log = sw.simulate("maximization-bias", episodes=200).table
    expected = log.filter(state="B")["reward"].mean()
    actual = sw.compare("maximization-bias", ["mc", "batch-td"], runs=1, at=[200], by_state=True).table
    assert actual.filter(state="B")["mean"].to_list() == pytest.approx([expected] * 2)


def test_incremental_method_repeats_weighted_episodes():
    weighted = pl.DataFrame({"path": ["a > b", "b > a > b"], "reward": [1.0, -2.0], "weight": [3, 2]})
    repeated = weighted[[0, 0, 0, 1, 1]].drop("weight")
    expected = sw.estimate(repeated, "td:step=0.5").table["value"].to_list()
    actual = sw.estimate(weighted, "td:step=0.5").table["value"].to_list()
    assert actual == expected
