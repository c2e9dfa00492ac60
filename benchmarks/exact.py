"""Timings of `solve`, including its tables and standard deviations, against QuantEcon and sparse LU."""

from functools import partial

import numpy as np
import polars as pl
from scipy import sparse
from scipy.sparse.linalg import spsolve
lazy from quantecon.markov import DiscreteDP

import stateworth as sw
from benchmarks.harness import Case
from stateworth.exact.batch_evaluation import evaluate_deterministic_policies
from stateworth.exact.optimal import compute_optimal_values

TOLERANCE = 1e-8


def build_grid(size, policy=None):
    return sw.problem("slippery-grid", size=size, gamma=0.99, policy=policy)


def build_random_problem(state_count, action_count=4, successor_count=5):
    """Return a problem with uniformly random successors, for which an LU factorization is dense."""
    rng, pair_count = np.random.default_rng(0), state_count * action_count
    probability = rng.dirichlet(np.ones(successor_count), pair_count).ravel()
    next_state = rng.integers(0, state_count, pair_count * successor_count)
    indptr = np.arange(pair_count + 1) * successor_count
    P = sparse.csr_array((probability, next_state, indptr), (pair_count, state_count))
    return sw.problem((P, rng.normal(size=(state_count, action_count)).squeeze()), gamma=0.99)


def build_shuffled_line(state_count):
    state = np.random.default_rng(0).permutation(state_count + 1)
    transitions = pl.DataFrame({"state": state[:-1], "next_state": state[1:], "probability": 1, "reward": -1})
    return sw.problem(transitions, gamma=1)


def build_random_walk(state_count):
    return sw.problem("random-walk", states=state_count)


def prepare_solve(build_problem, optimal):
    return partial(sw.solve, build_problem(), optimal=optimal)


def build_matrices(problem):
    """Return the transition matrix and the expected rewards, with a row for each state-action pair."""
    shape, indptr = (len(problem.pair_action), len(problem.states)), problem.transition_indptr
    P = sparse.csr_array((problem.probability, problem.next_state, indptr), shape, copy=True)
    P.sum_duplicates()
    return P, np.add.reduceat(problem.probability * problem.reward, indptr[:-1])


def prepare_quantecon(build_problem):
    """Prepare modified policy iteration, which is QuantEcon's fastest method on these problems."""
    problem = build_problem()
    P, R = build_matrices(problem)
    # QuantEcon has no terminal states, so each gets one action: a self-transition with reward 0.
    terminal_states = np.flatnonzero(np.diff(problem.pair_indptr) == 0)
    zeros = np.zeros_like(terminal_states)
    P = sparse.csr_matrix(sparse.vstack([P, sparse.eye_array(P.shape[1], format="csr")[terminal_states]]))
    state, action = np.append(problem.pair_state, terminal_states), np.append(problem.pair_action, zeros)
    model = DiscreteDP(np.append(R, zeros), P, problem.gamma, state, action)
    model.solve("mpi", max_iter=1)  # This compiles its kernels.
    return partial(model.solve, "mpi", epsilon=TOLERANCE, max_iter=100_000)


def prepare_sparse_lu(build_problem):
    """Prepare a solve for the values only. Building the matrix is not timed."""
    problem = build_problem()
    P, R = build_matrices(problem)
    state_count, pair_count = len(problem.states), len(R)
    policy = sparse.csr_array(
        (problem.policy, np.arange(pair_count), problem.pair_indptr), (state_count, pair_count)
    )
    return partial(
        spsolve, (sparse.eye_array(state_count) - problem.gamma * (policy @ P)).tocsc(), policy @ R
    )


def prepare_greedy_evaluation(env_id, policy_count=1500):
    """Prepare the evaluation of policies that are optimal in 95% of states, like those of a trained agent."""
    problem, rng = sw.problem(f"gym:{env_id}"), np.random.default_rng(0)
    _, _, optimal_pair = compute_optimal_values(problem)
    optimal_action = np.maximum(optimal_pair - problem.pair_indptr[:-1], 0)
    shape = policy_count, len(optimal_action)
    actions = np.where(rng.random(shape) < 0.05, rng.integers(0, 4, shape), optimal_action).astype(np.int32)
    return partial(evaluate_deterministic_policies, problem, actions)


def make_case(name, build_problem, peers=None, *, optimal=False, repeat_count=3):
    return Case(
        f"solve --optimal, {name}" if optimal else f"solve, {name}",
        partial(prepare_solve, build_problem, optimal),
        {label: partial(prepare_peer, build_problem) for label, prepare_peer in (peers or {}).items()},
        repeat_count=repeat_count,
    )


QUANTECON, SPARSE_LU = {"QuantEcon": prepare_quantecon}, {"sparse LU": prepare_sparse_lu}
CASES = [
    make_case("300x300 grid", partial(build_grid, 300), QUANTECON, optimal=True),
    make_case("1000x1000 grid", partial(build_grid, 1000), QUANTECON, optimal=True, repeat_count=1),
    make_case("300x300 grid", partial(build_grid, 300), SPARSE_LU),
    make_case("1000x1000 grid", partial(build_grid, 1000), SPARSE_LU, repeat_count=1),
    make_case("300x300 grid, uniform policy", partial(build_grid, 300, "uniform"), SPARSE_LU),
    make_case("2,000 random states", partial(build_random_problem, 2000), QUANTECON, optimal=True),
    make_case("2,000 random states", partial(build_random_problem, 2000), SPARSE_LU),
    make_case("100,000 random states", partial(build_random_problem, 100_000), QUANTECON, optimal=True),
    make_case("100,000 random states", partial(build_random_problem, 100_000)),
    make_case("shuffled line of 1M states, gamma 1", partial(build_shuffled_line, 10**6), SPARSE_LU),
    make_case("shuffled line of 1M states, gamma 1", partial(build_shuffled_line, 10**6), optimal=True),
    make_case("random walk of 1M states, gamma 1", partial(build_random_walk, 10**6), SPARSE_LU),
    make_case("random walk of 1M states, gamma 1", partial(build_random_walk, 10**6), optimal=True),
    *(
        Case(f"Values of 1,500 greedy policies, {env_id}", partial(prepare_greedy_evaluation, env_id))
        for env_id in ("FrozenLake8x8-v1", "CliffWalking-v1", "Taxi-v4")
    ),
]
