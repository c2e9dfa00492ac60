"""Markov chains of marketing journeys, with exact values and removal effects, and a sampler of their logs."""

from typing import NamedTuple

import numpy as np
import polars as pl


class Chain(NamedTuple):
    """Each step has the reward -`cost`. A terminal step adds 1 with the state's `conversion` probability.

    A row of `transitions` sums to 1 minus the probability of termination.
    """

    start: np.ndarray
    transitions: np.ndarray
    conversion: np.ndarray
    cost: float = 0.0

    @property
    def mean_rewards(self):
        return (1 - self.transitions.sum(axis=1)) * self.conversion - self.cost


def make_chain(state_count=6, conversion=0.2, cost=0.0, termination=0.35, seed=0):
    """Return a chain whose states have unequal frequencies and conversion rates around `conversion`."""
    rng = np.random.default_rng(seed)
    popularity = 1 / np.arange(1, state_count + 1)
    transitions = rng.dirichlet(np.ones(state_count), state_count) * popularity
    transitions *= (1 - termination) / transitions.sum(axis=1, keepdims=True)
    rates = conversion * rng.uniform(0.2, 1.8, state_count)
    return Chain(popularity / popularity.sum(), transitions, rates, cost)


def compute_values(chain, gamma=1.0, horizon=None):
    """Return the value of each state, followed by the start value."""
    W = gamma * chain.transitions
    values = np.linalg.solve(np.eye(len(W)) - W, chain.mean_rewards)
    if horizon is not None:
        values = values - np.linalg.matrix_power(W, horizon) @ values
    return np.append(values, chain.start @ values)


def compute_removal_effects(chain, gamma=1.0):
    """Return the removal effect of each state by its definition, with one solve for each state."""
    removed_values = []
    for is_kept in ~np.eye(len(chain.start), dtype=bool):
        W = gamma * chain.transitions * is_kept[:, None]
        removed_values.append(chain.start @ np.linalg.solve(np.eye(len(W)) - W, chain.mean_rewards * is_kept))
    return 1 - np.array(removed_values) / compute_values(chain, gamma)[-1]


def sample_log(chain, episode_count, rng, truncation=0.0, revenue_sigma=0.0):
    """Return a log of transitions.

    Args:
        chain: The chain.
        episode_count: The number of episodes.
        rng: The random generator.
        truncation: The probability that the log stops after a step that does not terminate.
        revenue_sigma: The sigma of the lognormal reward of a conversion, whose mean is 1.
    """
    state_count = len(chain.start)
    # Adding the row index makes the cumulative probabilities of all rows one sorted array.
    thresholds = (chain.transitions.cumsum(axis=1) + np.arange(state_count)[:, None]).ravel()
    episodes, states = np.arange(episode_count), rng.choice(state_count, episode_count, p=chain.start)
    steps = []
    while count := len(episodes):
        next_states = np.searchsorted(thresholds, states + rng.random(count)) - states * state_count
        is_terminal = next_states >= state_count
        is_conversion = is_terminal & (rng.random(count) < chain.conversion[states])
        revenue = rng.lognormal(-(revenue_sigma**2) / 2, revenue_sigma, count)
        is_truncated = ~is_terminal & (rng.random(count) < truncation)
        columns = {
            "episode": episodes,
            "state": states,
            "reward": is_conversion * revenue - chain.cost,
            "next_state": np.where(is_terminal, states, next_states),
            "terminated": is_terminal,
            "truncated": is_truncated,
        }
        steps.append(pl.DataFrame(columns))
        continues = ~is_terminal & ~is_truncated
        episodes, states = episodes[continues], next_states[continues]
    return pl.concat(steps).sort("episode", maintain_order=True)


def assign_customers(log, customer_count, reward_offsets):
    """Return `log` with the column customer, and with the customer's offset added to each terminal reward."""
    customers = log["episode"].to_numpy() % customer_count
    rewards = pl.col("reward") + pl.col("terminated") * pl.Series(reward_offsets[customers])
    return log.with_columns(customer=customers, reward=rewards)


def stack_groups(**logs):
    """Return one log with distinct episode ids, whose column "arm" has the keyword of each episode's log."""
    return pl.concat(
        log.with_columns(arm=pl.lit(name), episode=pl.col("episode") * len(logs) + index)
        for index, (name, log) in enumerate(logs.items())
    )
