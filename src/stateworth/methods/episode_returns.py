"""The returns and the TD errors of a single episode."""

from collections.abc import Iterable

from stateworth.errors import InputError
from stateworth.messages import format_count
from stateworth.methods.memory import fill_returns
from stateworth.validation import parse_float


def returns(rewards: Iterable[float], gamma: float = 1.0) -> list[float]:
    """Compute the return from each step of an episode: G[t] = R[t] + gamma G[t + 1].

    Args:
        rewards: The reward of each step, in order.
        gamma: The discount factor, from 0 to 1.

    Returns:
        One return for each reward.

    Raises:
        InputError: If a reward is not a finite number, or `gamma` is out of range.
    """
    R = [parse_float("A reward", reward) for reward in rewards]
    G = [0.0] * len(R)
    fill_returns(G, R, len(R), parse_float("gamma", gamma, 0, 1), 0.0)
    return G


def td_errors(rewards: Iterable[float], values: Iterable[float], gamma: float = 1.0) -> list[float]:
    """Compute the TD error of each step of an episode: R[t] + gamma V[t + 1] - V[t].

    The discounted sum of the TD errors from step t on is G[t] - V[t] (Sutton and Barto, equation 6.6).

    Args:
        rewards: The reward of each step, in order.
        values: The estimated value of each step's state. For a truncated episode, append the value of the
            last state reached. Otherwise that state is terminal, with value 0.
        gamma: The discount factor, from 0 to 1.

    Returns:
        One TD error for each reward.

    Raises:
        InputError: If the lengths do not match, a number is not finite, or `gamma` is out of range.
    """
    R = [parse_float("A reward", reward) for reward in rewards]
    V = [parse_float("A value", value) for value in values]
    if len(V) - len(R) not in (0, 1):
        raise InputError(
            f"`rewards` has {format_count(len(R), 'item')} and `values` has {len(V):,}. "
            "Give one value for each reward, and one more if the episode is truncated."
        )
    gamma = parse_float("gamma", gamma, 0, 1)
    V.append(0.0)  # The terminal state's value, which is not read if the episode is truncated.
    return [R[t] + gamma * V[t + 1] - V[t] for t in range(len(R))]
