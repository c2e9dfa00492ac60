"""Reference implementations of the prediction algorithms of Sutton and Barto, written for clarity.

Each takes a list of episodes and an array V of initial values, and returns the final values.
`step_size` is a function of a state's update count.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

CONVERGENCE_TOLERANCE = 1e-13


class Step(NamedTuple):
    state: int
    reward: float
    next_state: int
    terminated: bool


def split_episodes(table):
    """Return the episodes of a simulated log, each as a list of `Step`."""
    episodes = defaultdict(list)
    for episode_id, *fields in table.select("episode", *Step._fields).rows():
        episodes[episode_id].append(Step(*fields))
    return list(episodes.values())


def compute_n_step_return(episode, t, n, V, gamma):
    window = episode[t : t + n]
    last_step = window[-1]
    bootstrap_value = 0 if last_step.terminated else gamma ** len(window) * V[last_step.next_state]
    return sum(gamma**k * step.reward for k, step in enumerate(window)) + bootstrap_value


def compute_td_error(step, V, gamma):
    return step.reward + (0 if step.terminated else gamma * V[step.next_state]) - V[step.state]


def run_n_step_td(episodes, V, gamma, step_size, n, first_visit=False, history=None):
    """Run n-step TD (section 7.1): TD(0) if `n` is 1, and Monte Carlo if it exceeds the episode length.

    If `history` is given, each new estimate of a state S is appended to `history[S]`.
    """
    update_counts = Counter()
    for episode in episodes:
        V_at_episode_end = None  # The last n updates all bootstrap from the values before the first of them.
        for t, step in enumerate(episode):
            S = step.state
            if first_visit and S in [earlier.state for earlier in episode[:t]]:
                continue
            if t + n >= len(episode) and V_at_episode_end is None:
                V_at_episode_end = V.copy()
            update_counts[S] += 1
            G = compute_n_step_return(
                episode, t, n, V if V_at_episode_end is None else V_at_episode_end, gamma
            )
            V[S] += step_size(update_counts[S]) * (G - V[S])
            if history is not None:
                history[S].append(V[S])
    return V


def run_averaged_td(episodes, V, gamma, step_size):
    """Run TD(0), and return the mean of each state's estimates after its visits."""
    history = defaultdict(list)
    run_n_step_td(episodes, V, gamma, step_size, 1, history=history)
    return np.array([np.mean(history[S]) if history[S] else V[S] for S in range(len(V))])


def run_td_lambda(episodes, V, gamma, step_size, lambda_, replacing=False):
    """Run TD(lambda) (section 12.2), with the step size included in the traces z."""
    update_counts = Counter()
    for episode in episodes:
        z = np.zeros(len(V))
        for step in episode:
            S = step.state
            update_counts[S] += 1
            z *= gamma * lambda_
            z[S] = step_size(update_counts[S]) + (0 if replacing else z[S])
            V += compute_td_error(step, V, gamma) * z
    return V


def run_online_lambda_return(episodes, V, gamma, alpha, lambda_):
    """Run the online lambda-return algorithm (section 12.4), which repeats all updates at each horizon."""
    for episode in episodes:
        V_by_horizon = [V.copy()]
        for horizon in range(1, len(episode) + 1):
            V = V_by_horizon[0].copy()
            for t in range(horizon):
                *shorter_returns, longest_return = [
                    compute_n_step_return(episode, t, n, V_by_horizon[t + n - 1], gamma)
                    for n in range(1, horizon - t + 1)
                ]
                G = (1 - lambda_) * sum(lambda_**k * G_n for k, G_n in enumerate(shorter_returns))
                G += lambda_ ** len(shorter_returns) * longest_return
                S = episode[t].state
                V[S] += alpha * (G - V[S])
            V_by_horizon.append(V)
    return V


def run_batch_td(episodes, V, gamma):
    """Run batch TD(0) (section 6.3): add each state's mean TD error, until the values converge."""
    steps = [step for episode in episodes for step in episode]
    visit_counts = Counter(step.state for step in steps)
    while True:
        increments = np.zeros(len(V))
        for step in steps:
            increments[step.state] += compute_td_error(step, V, gamma) / visit_counts[step.state]
        V += increments
        if abs(increments).max() < CONVERGENCE_TOLERANCE:
            return V
