"""Tests of the ground truth that studies use: policy returns, variance bounds and exact learning curves."""

import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from reference.dynamic_programming import evaluate_deterministic_policy

import stateworth as sw
from stateworth.exact import batch_evaluation
from stateworth.exact.batch_evaluation import evaluate_deterministic_policies
from stateworth.exact.evaluation import compute_policy_values
from stateworth.exact.learning_curves import compute_learning_curve
from stateworth.exact.variance_bound import compute_variance_bound

CELL_13_INDEX = 11  # The index of cell 13 among the non-terminal states of slippery-grid.


@pytest.mark.parametrize(("max_component_size", "max_sweep_count"), [(400, 0), (3, 0), (3, 500)])
@pytest.mark.parametrize("gamma", [1, 0.9])
@pytest.mark.parametrize("name", ["gym:FrozenLake8x8-v1", "cliff", "slippery-grid:size=5"])
def test_batch_evaluation_matches_dense_solver(name, gamma, max_component_size, max_sweep_count, monkeypatch):
    monkeypatch.setattr(batch_evaluation, "MAX_PROPAGATION_SWEEPS", max_sweep_count)
    monkeypatch.setattr(batch_evaluation, "MAX_COMPONENT_SIZE", max_component_size)
    problem = sw.problem(name, gamma=gamma, policy="optimal")
    rng = np.random.default_rng(0)
    policy_count, action_count = 60, 4
    # The policies range from optimal to random, and the last ones each repeat a single action.
    policies = np.zeros((policy_count, len(problem.states)), int)
    policies[:, problem.nonterminal_states] = problem.pair_action[problem.policy > 0]
    is_random = rng.random(policies.shape) < np.linspace(0, 1, policy_count)[:, None]
    policies = np.where(is_random, rng.integers(0, action_count, policies.shape), policies)
    policies[-action_count:] = np.arange(action_count)[:, None]
    expected = [evaluate_deterministic_policy(problem, policy) for policy in policies]

    actual_values, actual_is_proper = evaluate_deterministic_policies(problem, policies)
    assert actual_is_proper.tolist() == [is_proper for _, is_proper in expected]
    assert 0 < actual_is_proper.sum() < policy_count
    assert actual_values == pytest.approx([value for value, _ in expected], rel=1e-6, nan_ok=True)


def test_variance_bound_matches_known_values():
    bound = compute_variance_bound(sw.problem("slippery-grid"))
    assert bound.td_variance.mean() == pytest.approx(166.98, abs=5e-3)
    assert bound.mc_variance.mean() == pytest.approx(389.77, abs=5e-3)
    variance_ratio = bound.td_variance / bound.mc_variance
    assert variance_ratio[[CELL_13_INDEX, 2]] == pytest.approx([0.1485, 0.9988], abs=5e-5)
    assert bound.mean_episode_length == pytest.approx(3.9577, abs=5e-5)


def test_variance_bound_handles_continuing_and_truncated_tasks():
    # The next state is 0 or 1 with equal probability, and is also the reward: sigma^2 = 1/4 and mu = 1/2.
    problem = sw.problem((np.full((2, 2), 0.5), [[0, 1], [0, 1]]), gamma=0.5)
    expected_per_step = np.full(2, (1.5**2 + 0.5**2) * 0.25 / 0.5)

    continuing = compute_variance_bound(problem)
    assert continuing.is_per_step is True
    assert continuing.mean_episode_length == pytest.approx(1)
    assert continuing.td_variance == pytest.approx(expected_per_step)

    truncated = compute_variance_bound(replace(problem, time_limit=10))
    assert truncated.is_per_step is False
    assert truncated.mean_episode_length == pytest.approx(10)
    assert truncated.td_variance == pytest.approx(expected_per_step / 10)
    assert np.isnan(truncated.mc_variance).all()


def test_variance_bound_is_none_for_multiple_recurrent_classes():
    assert compute_variance_bound(sw.problem((np.eye(2), [1, 2]))) is None


def test_variance_bound_is_none_for_large_problem():
    assert compute_variance_bound(sw.problem("slippery-grid:size=100")) is None


def test_variance_bound_is_nan_for_unvisited_states():
    state_count, optimal_path_length = 37, 13
    bound = compute_variance_bound(sw.problem("cliff", policy="optimal"))
    assert np.isnan(bound.td_variance).sum() == state_count - optimal_path_length


def compute_mean_squared_error(problem, method_spec, checkpoints):
    curve = compute_learning_curve(problem, sw.method(method_spec), checkpoints)
    bias = curve.mean - compute_policy_values(problem)[problem.nonterminal_states]
    return (bias**2 + curve.variance).mean(axis=1)


def test_td_curve_matches_known_values():
    actual = compute_mean_squared_error(sw.problem("slippery-grid"), "td:step=0.05", [100, 1000]) ** 0.5
    assert actual == pytest.approx([1.6148, 0.8945], abs=5e-5)

    actual = compute_mean_squared_error(
        sw.problem("random-walk"), "td:step=0.1,initial=0.5", [1, 10, 25, 100]
    )
    assert actual == pytest.approx([0.0493889, 0.0165507, 0.0036504, 0.0035924], abs=5e-8)


def test_td_curve_does_not_accumulate_rounding_error():
    expected, actual = compute_mean_squared_error(sw.problem("random-walk"), "td:step=0.1", [10**4, 10**12])
    assert actual == pytest.approx(expected, rel=1e-9)


def test_monte_carlo_curve_matches_known_values():
    curve = compute_learning_curve(sw.problem("slippery-grid"), sw.MonteCarlo(), [10, 50, 100, 1000])
    assert curve.variance[:, CELL_13_INDEX] ** 0.5 == pytest.approx([5.369, 4.045, 2.698, 0.805], abs=5e-4)
    assert curve.unvisited_probability[0, CELL_13_INDEX] == pytest.approx(0.39, abs=5e-3)


@pytest.mark.parametrize("n", [1, 599, 602])  # The asymptotic series is used from 601 episodes.
def test_monte_carlo_variance_matches_binomial_sum(n):
    expected = sum(math.comb(n, k) / 2**n / k for k in range(1, n + 1))
    curve = compute_learning_curve(sw.problem("maximization-bias"), sw.MonteCarlo(initial=-0.1), [n])
    assert curve.variance[0, 1] == pytest.approx(expected, rel=1e-8)


def sample_episode(next_states, mean_rewards, reward_sd, rng):
    """Return the (S, R, S_next) steps of an episode from state 0, with uniformly random transitions."""
    state_count, transition_count = next_states.shape
    steps = []
    state = 0
    while state < state_count:
        transition = rng.integers(transition_count)
        next_state = next_states[state, transition]
        steps.append((state, rng.normal(mean_rewards[state, transition], reward_sd), next_state))
        state = next_state
    return steps


def apply_td0(V, episodes, gamma):
    for steps in episodes:
        for S, R, S_next in steps:
            V[S] += 0.3 * (R + gamma * V[S_next] - V[S])


def apply_first_visit_monte_carlo(V, episodes, gamma):
    visit_counts = np.zeros(len(V))
    for steps in episodes:
        G = 0
        first_visit_returns = {}
        for S, R, _ in reversed(steps):
            G = R + gamma * G
            first_visit_returns[S] = G
        for S, G in first_visit_returns.items():
            visit_counts[S] += 1
            V[S] += (G - V[S]) / visit_counts[S]


def assert_mean_close(samples, expected):
    standard_error = samples.std(axis=0) / len(samples) ** 0.5
    assert (abs(samples.mean(axis=0) - expected) < 4 * standard_error).all()


@pytest.mark.parametrize(
    ("method_spec", "apply_method"),
    [("mc:initial=2", apply_first_visit_monte_carlo), ("td:step=0.3,initial=2", apply_td0)],
)
def test_learning_curve_matches_simulation(method_spec, apply_method):
    rng = np.random.default_rng(1)
    run_count, episode_count = 3000, 3
    gamma = 0.8
    reward_sd = 0.5
    next_states = np.array([[0, 1, 1, 3], [0, 2, 3, 3], [1, 2, 0, 3]])  # State 3 is terminal.
    mean_rewards = rng.normal(size=next_states.shape)
    table = pl.DataFrame(
        {
            "state": np.repeat(range(3), 4),
            "next_state": next_states.ravel(),
            "reward": mean_rewards.ravel(),
            "probability": 0.25,
            "reward_sd": reward_sd,
        }
    )
    estimates = np.tile([2.0, 2, 2, 0], (run_count, 1))
    for V in estimates:
        episodes = [sample_episode(next_states, mean_rewards, reward_sd, rng) for _ in range(episode_count)]
        apply_method(V, episodes, gamma)
    nonterminal_estimates = estimates[:, :-1]

    problem = sw.problem(table, gamma=gamma, start=0)
    curve = compute_learning_curve(problem, sw.method(method_spec), [episode_count])
    assert_mean_close(nonterminal_estimates, curve.mean[0])
    assert_mean_close((nonterminal_estimates - curve.mean[0]) ** 2, curve.variance[0])


@pytest.mark.parametrize(
    ("name", "method_spec", "message"),
    [
        ("random-walk", "td", "no exact learning curve"),
        ("random-walk", "mc:visits=every", "no exact learning curve"),
        ("random-walk", "mc:step=0.1", "no exact learning curve"),
        ("random-walk", "td:step=0.1,n=2", "no exact learning curve"),
        ("slippery-grid:size=10", "td:step=0.1", "size=10 is too large"),
        ("gridworld", "mc", "never ends"),
        ("gym:Taxi-v4", "mc", "time limit"),
    ],
)
def test_learning_curve_rejects_unsupported_input(name, method_spec, message):
    with pytest.raises(sw.InputError, match=message):
        compute_learning_curve(sw.problem(name), sw.method(method_spec), [10])
