"""Reference implementations of the batch estimators and their sandwich variance, with dense matrices."""

from typing import NamedTuple

import numpy as np


class Step(NamedTuple):
    """One step of an episode. An episode is a list of steps, and is truncated unless the last terminates."""

    state: object
    reward: float
    next_state: object = None  # None terminates the episode.


class Target(NamedTuple):
    """The target `reward + discount * V(bootstrap_state)` of one visit to `state`."""

    state: int
    reward: float
    discount: float
    bootstrap_state: int | None


def generate_targets(episode, method, gamma):
    """Yield the targets of `episode` for the `method` "mc" (first-visit), "batch-mc" or "batch-td"."""
    for t, step in enumerate(episode):
        is_first_visit = all(earlier_step.state != step.state for earlier_step in episode[:t])
        if method == "batch-td":
            yield Target(step.state, step.reward, gamma, step.next_state)
        elif method == "batch-mc" or is_first_visit:
            G = sum(gamma**k * later_step.reward for k, later_step in enumerate(episode[t:]))
            yield Target(step.state, G, gamma ** (len(episode) - t), episode[-1].next_state)


def compute_values_and_standard_errors(episodes, method, gamma, state_count=5):
    """Solve the estimating equations sum(A) V = sum(b), which have one term per episode.

    Returns:
        V, and its standard errors by the sandwich formula.
    """
    A = np.zeros((len(episodes), state_count, state_count))
    b = np.zeros((len(episodes), state_count))
    for episode_index, episode in enumerate(episodes):
        for target in generate_targets(episode, method, gamma):
            A[episode_index, target.state, target.state] += 1
            b[episode_index, target.state] += target.reward
            if target.bootstrap_state is not None:
                A[episode_index, target.state, target.bootstrap_state] -= target.discount
    V = np.linalg.solve(A.sum(axis=0), b.sum(axis=0))
    influence = np.linalg.solve(A.sum(axis=0), (b - A @ V).T)
    return V, np.sqrt((influence**2).sum(axis=1))
