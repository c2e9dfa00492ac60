import subprocess
import sys
from itertools import product

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference.dynamic_programming import maximize_over_all_policies

import stateworth as sw
from stateworth.exact import optimal
from stateworth.exact.evaluation import check_termination, compute_policy_values
from stateworth.exact.optimal import compute_optimal_values
from stateworth.numerics import linear_solver

COLUMNS = ["state", "action", "next_state", "probability", "reward"]


def make_transition_table(*rows):
    return pl.DataFrame(rows, schema=COLUMNS, orient="row", strict=False)


def solve_values(problem, **options):
    return sw.solve(problem, **options).table["value"].to_numpy()


def parse_floats(text):
    return np.array(text.split(), float)


def test_solve_matches_slippery_grid_values():
    expected_policy_values = parse_floats(
        "2.1559 4.0370 6.4835 .6129 .0618 6.4835 -.7157 -1.0291 -.1018 4.0208 -1.8635 -2.0055 -1.076 1.976"
    )
    expected_optimal_values = parse_floats(
        "2.1559 4.0370 6.4835 .6129 .0618 6.4835 -.7142 -1.0142 .0618 4.037 -1.7347 -.7142 .6129 2.1559"
    )
    table = sw.solve("slippery-grid").table
    assert table.columns == ["state", "value", "return_sd", "target_sd"]
    assert table["value"].to_numpy() == pytest.approx(expected_policy_values, abs=5e-5)
    assert table.row(11) == pytest.approx((13, -2.01, 7.57, 0.22), abs=5e-3)
    assert solve_values("slippery-grid", optimal=True) == pytest.approx(expected_optimal_values, abs=5e-5)


def test_solve_matches_slippery_grid_action_values():
    actual = sw.solve("slippery-grid", by_action=True).table.filter(state=14).head(2)
    assert actual["action"].to_list() == ["up", "right"]
    assert actual["value"].to_list() == pytest.approx([-1.08, 0.32], abs=5e-3)


def test_solve_matches_textbook_values():
    assert solve_values("random-walk") == pytest.approx(np.arange(1, 6) / 6)
    assert solve_values("random-walk:states=19") == pytest.approx(np.arange(-9, 10) / 10)
    assert solve_values("random-walk:states=19,left_reward=0") == pytest.approx(np.arange(1, 20) / 20)
    assert solve_values("gridworld")[:5] == pytest.approx([3.3, 8.8, 4.4, 5.3, 1.5], abs=0.05)
    assert solve_values("gridworld", optimal=True)[1] == pytest.approx(24.419428, abs=1e-6)
    assert solve_values("small-gridworld")[:3] == pytest.approx([-14, -20, -22])
    assert solve_values("small-gridworld", sweeps=3)[:3] == pytest.approx([-2.4375, -2.9375, -3])
    assert solve_values("small-gridworld", sweeps=2, optimal=True)[:3] == pytest.approx([-1, -2, -2])


@pytest.mark.parametrize(
    ("name", "expected"), [("cliff", -13), ("windy", -15), ("windy:king=true", -7), ("maximization-bias", 0)]
)
def test_solve_matches_textbook_optimal_returns(name, expected):
    assert sw.solve(name, optimal=True).overall.item() == pytest.approx(expected)


def test_solve_includes_reward_noise_in_standard_deviations():
    row_a, row_b = sw.solve("maximization-bias:reward_sd=2").table.rows()
    assert row_b == pytest.approx(("B", -0.1, 2, 2))
    assert row_a == pytest.approx(("A", -0.05, (0.05**2 + 4 / 2) ** 0.5, 0.05))


@pytest.mark.parametrize(
    ("name", "expected_by_gamma"),
    [
        ("FrozenLake-v1", {1: 14 / 17, 0.99: 0.5420259, 0.9: 0.0688909}),
        ("FrozenLake8x8-v1", {1: 1, 0.99: 0.4146404, 0.9: 0.0064111}),
        ("CliffWalking-v1", {1: -13, 0.99: -12.2478977, 0.9: -7.4581342}),
        ("Taxi-v4", {1: 7.93, 0.99: 6.3274643, 0.9: -1.2633231}),
    ],
)
def test_optimal_policy_attains_gymnasium_optimal_values(name, expected_by_gamma):
    problem = sw.problem(f"gym:{name}")
    for gamma, expected in expected_by_gamma.items():
        solution = sw.solve(problem, optimal=True, gamma=gamma)
        assert solution.overall.item() == pytest.approx(expected, abs=1e-7)
        assert solution.error_bound < 1e-8
        policy_values = solve_values(problem, policy=solution, gamma=gamma)
        assert policy_values == pytest.approx(solution.table["value"].to_numpy())


@pytest.mark.parametrize(
    ("terminal_reward", "expected_action", "expected_value", "expected_kinds"),
    [(1, "go", 1, []), (0, "go", 0, []), (-1, "stay", 0, ["never-ends"])],
)
def test_optimal_policy_takes_zero_reward_cycle_only_if_strictly_better(
    terminal_reward, expected_action, expected_value, expected_kinds
):
    table = make_transition_table(("s", "stay", "s", 1, 0), ("s", "go", "end", 1, terminal_reward))
    assert sw.solve(table, optimal=True, gamma=1).table.rows() == [("s", expected_value, expected_action)]
    findings = sw.solve(table, policy="optimal", gamma=1).findings
    assert [finding.kind for finding in findings] == expected_kinds


def test_solve_handles_tied_actions():
    table = make_transition_table(("s", "a", "s", 1, 1), ("s", "b", "s", 1, 1))
    assert solve_values(table, optimal=True, gamma=0.9) == pytest.approx([10])


def test_solve_handles_continuing_task_given_as_arrays():
    P, R = ((0, 1), (0.8, 0.2)), (10, -1)
    assert solve_values((P, R)) == pytest.approx([392.299107, 386.160714], abs=1e-6)


def test_solve_handles_states_with_different_actions():
    table = make_transition_table(("s", "a", "end", 1, -1), ("t", "b", "end", 1, 2))
    assert solve_values(table, optimal=True, gamma=1) == pytest.approx([-1, 2])
    assert solve_values(table, gamma=0) == pytest.approx([-1, 2])


@pytest.mark.parametrize("is_optimal", [False, True])
def test_solve_handles_long_chains(is_optimal):
    path = np.random.default_rng(0).permutation(100_001)
    table = pl.DataFrame({"state": path[:-1], "next_state": path[1:], "probability": 1, "reward": -1})
    assert sw.solve(table, gamma=1, optimal=is_optimal, start=path[0]).overall.item() == -100_000

    solution = sw.solve("random-walk:states=99999", optimal=is_optimal)
    expected = 1 if is_optimal else np.arange(1, 100_000) / 50_000 - 1
    assert abs(solution.table["value"].to_numpy() - expected).max() <= min(solution.error_bound, 1e-8)


@pytest.mark.parametrize("is_optimal", [False, True])
@pytest.mark.parametrize("reward", [-1, 1])
def test_solve_names_states_with_undefined_values(reward, is_optimal):
    table = make_transition_table(("s", "a", "end", 1, 0), ("x", "a", "y", 1, reward), ("y", "a", "x", 1, 0))
    with pytest.raises(sw.InputError, match=r"never ends from states '?x'?, '?y'? "):
        sw.solve(table, gamma=1, optimal=is_optimal)


def test_solve_detects_positive_cycle_in_large_problem():
    table = sw.problem("slippery-grid:size=40,slip=0").table
    # State 800 is on the left edge, so the action is a self-loop.
    table = table.with_columns(reward=pl.when(state=800, action="left").then(0.5).otherwise("reward"))
    with pytest.raises(sw.InputError, match="without limit"):
        sw.solve(table, gamma=1, optimal=True)


def test_solve_returns_null_for_unreachable_undefined_value():
    table = make_transition_table(("s", "a", "end", 1, 3), ("s", "b", "x", 1, 0), ("x", "a", "x", 1, -1))
    problem = sw.problem(table, gamma=1, start="s", policy={"s": "a"})
    solution = sw.solve(problem)
    assert solution.table.rows() == [("s", 3, 0, 0), ("x", None, None, None)]
    actual_findings = {finding.kind: finding.states for finding in solution.findings}
    assert actual_findings == {"no-value": ("x",), "unlisted-states": ("x",)}
    assert sw.solve(problem, by_action=True).table["value"].to_list() == [3, None, None]

    check_termination(problem)
    with pytest.raises(sw.InputError, match=r"state '?x"):
        compute_policy_values(problem)
    with pytest.raises(sw.InputError, match=r"state '?x"):
        check_termination(sw.problem(table, start="s"))


def test_solve_rejects_numerically_singular_problem():
    table = make_transition_table(("s", "a", "s", 1.0, -1), ("s", "a", "end", 1e-20, 0))
    with pytest.raises(sw.InputError, match="too rarely"):
        sw.solve(table, gamma=1)


@pytest.mark.parametrize(("gamma", "tolerance"), [(0.99, 1e-8), (0.99, 1e-2), (1, 1e-8)])
def test_error_bound_holds_on_large_grid(gamma, tolerance):
    grid = sw.problem("slippery-grid:size=70", gamma=gamma)
    shape = (-1, 4, 3)  # State, action, transition.
    next_state = grid.next_state.reshape(shape)
    probability = grid.probability.reshape(shape)
    reward = grid.reward.reshape(shape)
    V = np.zeros(len(grid.states))
    for _ in range(600):  # Value iteration.
        V[grid.nonterminal_states] = (probability * (reward + gamma * V[next_state])).sum(axis=2).max(axis=1)
    expected = V[grid.nonterminal_states]

    solution = sw.solve(grid, optimal=True, tolerance=tolerance)
    assert solution.error_bound <= tolerance
    assert abs(solution.table["value"].to_numpy() - expected).max() <= solution.error_bound
    assert abs(solve_values(grid, policy=solution) - expected).max() <= solution.error_bound + 1e-11


def make_random_mdp(seed):
    """Return P, R and the transition table of an MDP with 4 states, 2 actions and the terminal state 4.

    Ties, zero-reward cycles and non-terminating states are all likely.
    """
    rng = np.random.default_rng(seed)
    state_count, action_count = 4, 2
    R = rng.choice([-2, -1, 0, 0, 0, 1], (state_count, action_count))
    P = np.zeros((state_count, action_count, state_count + 1))
    for state, action in product(range(state_count), range(action_count)):
        transition_count = rng.integers(1, 3)
        next_states = rng.integers(0, state_count + 1, transition_count)
        np.add.at(P[state, action], next_states, 1 / transition_count)
    rows = [(S, A, S_next, P[S, A, S_next], R[S, A]) for S, A, S_next in np.argwhere(P).tolist()]
    return P, R, make_transition_table(*rows)


@pytest.mark.parametrize("max_dense_state_count", [800, 0])
@settings(max_examples=150)
@given(st.integers(0, 10**6), st.sampled_from([1, 1, 0.9]))
def test_optimal_values_match_brute_force(max_dense_state_count, seed, gamma):
    P, R, table = make_random_mdp(seed)
    expected = maximize_over_all_policies(P, R, gamma)
    problem = sw.problem(table, gamma=gamma)
    with pytest.MonkeyPatch.context() as patch:
        for module in (linear_solver, optimal):
            patch.setattr(module, "MAX_DENSE_STATE_COUNT", max_dense_state_count)
        if not np.isfinite(expected).all():
            with pytest.raises(sw.InputError, match="never ends"):
                compute_optimal_values(problem)
            return
        V, Q, policy_pairs = compute_optimal_values(problem)
        assert V[:4] == pytest.approx(expected, abs=1e-8)
        assert Q.reshape(4, 2) == pytest.approx(R + gamma * P[..., :-1] @ expected, abs=1e-8)
        assert Q[policy_pairs[:4]] == pytest.approx(expected, abs=1e-8)
        assert solve_values(problem, policy="optimal") == pytest.approx(expected, abs=1e-8)


@given(st.integers(0, 10**6))
def test_standard_deviations_match_second_moments(seed):
    gamma = 0.8
    P, R, table = make_random_mdp(seed)
    P = P[..., :-1]
    policy_P = P.mean(axis=1)
    V = np.linalg.solve(np.eye(4) - gamma * policy_P, R.mean(axis=1))
    # E[G^2] = E[R^2 + 2 gamma R V(S')] + gamma^2 E[G'^2]
    reward_terms = (R**2 + 2 * gamma * R * (P @ V)).mean(axis=1)
    return_second_moment = np.linalg.solve(np.eye(4) - gamma**2 * policy_P, reward_terms)
    target_second_moment = reward_terms + gamma**2 * policy_P @ V**2

    actual = sw.solve(table, gamma=gamma).table
    assert actual["return_sd"].to_numpy() ** 2 == pytest.approx(return_second_moment - V**2, abs=1e-9)
    assert actual["target_sd"].to_numpy() ** 2 == pytest.approx(target_second_moment - V**2, abs=1e-9)


def test_solve_records_seed_and_non_default_arguments():
    expected = {"problem": "cliff", "gamma": "0.5", "optimal": True, "seed": 0}
    assert sw.solve("cliff", optimal=True, gamma="0.5").arguments == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"problem": "cliff", "optimal": True, "policy": "uniform"}, "not both"),
        ({"problem": "cliff", "tolerance": -1}, "tolerance"),
        ({"problem": "cliff", "sweeps": 1.5}, "sweeps"),
        ({"problem": "gym:Blackjack-v1"}, "Blackjack-v1 has no exact values"),
        ({"problem": "gym:Taxi-v4:fickle_passenger=true"}, "fickle.passenger"),
    ],
)
def test_solve_rejects_invalid_arguments(arguments, message):
    with pytest.raises(sw.InputError, match=message):
        sw.solve(**arguments)


@pytest.mark.parametrize("stage_count", [60, 1000])
def test_solve_handles_low_probability_shortest_path(stage_count):
    rows = []
    for state in range(0, 3 * stage_count, 3):
        rows += [(state, "jump", state + 3, 0.1, -1), (state, "jump", 0, 0.9, -1)]
        rows += [(state + offset, "walk", state + offset + 1, 1, -1) for offset in range(3)]
    # A jump takes 10 attempts on average, so walking is optimal even in the first stage.
    solution = sw.solve(make_transition_table(*rows), optimal=True, gamma=1, start=0)
    assert solution.overall.item() == pytest.approx(-3 * stage_count)


def test_small_solve_imports_neither_numba_nor_scipy():
    script = """
import sys
import stateworth as sw
sw.solve("slippery-grid")
sw.solve("cliff", optimal=True)
print(sorted(sys.modules.keys() & {"numba", "scipy"}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
