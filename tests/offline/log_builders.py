"""Logs, problems and result accessors for the tests of offline evaluation and policy improvement."""

import numpy as np
import polars as pl

import stateworth as sw

LOG_SCHEMA = {"episode": int, "step": int, "state": str, "action": str, "reward": float, "next_state": str}
TERMINATION_PROBABILITY = 0.2


def build_log(*episodes):
    """Return a log of `episodes`. Each is a list of (state, action, reward), and its last step terminates."""
    rows = []
    for episode_index, episode in enumerate(episodes):
        next_states = [state for state, _, _ in episode[1:]] + [None]
        for step_index, (state, action, reward) in enumerate(episode):
            rows.append((episode_index, step_index, state, action, float(reward), next_states[step_index]))
    return pl.DataFrame(rows, LOG_SCHEMA, orient="row")


def build_bandit_episodes(state="s", **rewards_by_action):
    """Return a one-step episode from `state` for each reward of each action."""
    return [[(state, action, reward)] for action, rewards in rewards_by_action.items() for reward in rewards]


def build_bandit_log(**rewards_by_action):
    return build_log(*build_bandit_episodes(**rewards_by_action))


def build_non_markov_log():
    """Return a log whose episodes go from X or Y to M, where "left" gives a reward only after X."""
    episodes = [
        [(first_state, "go", 0), ("M", action, first_state == "X" and action == "left")]
        for first_state in "XY"
        for action in ("left", "right")
    ]
    return build_log(*episodes * 250)


def make_random_problem(seed, state_count=6, action_count=3, gamma=0.9, identical_actions=False):
    """Return an MDP with Dirichlet transition probabilities, normal rewards and an added terminal state."""
    rng = np.random.default_rng(seed)
    size = state_count + 1
    distinct_action_count = 1 if identical_actions else action_count
    P = rng.dirichlet(np.full(size, 2 / state_count), (size, distinct_action_count))
    P *= 1 - TERMINATION_PROBABILITY
    P[..., -1] += TERMINATION_PROBABILITY
    P[-1] = 0
    R = rng.normal(size=P.shape)
    shape = (size, action_count, size)
    return sw.problem((np.broadcast_to(P, shape), np.broadcast_to(R, shape)), gamma=gamma)


def simulate_log(problem, episode_count, seed=0, **options):
    return sw.simulate(problem, episodes=episode_count, seed=seed, **options).table


def compute_exact_return(problem, **options):
    return sw.solve(problem, **options).overall["value"].item()


def get_values(result):
    return result.table["value"].to_list()


def get_finding_kinds(result):
    return [finding.kind for finding in result.findings]


def get_finding(result, kind):
    return result.findings[get_finding_kinds(result).index(kind)]


def assert_coverage(table, exact_value):
    """Assert that the intervals of independent logs cover `exact_value` at 95%, within 3 standard errors."""
    coverage = ((table["low"] <= exact_value) & (exact_value <= table["high"])).fill_null(False).mean()
    assert coverage >= 0.95 - 3 * np.sqrt(0.95 * 0.05 / len(table))
