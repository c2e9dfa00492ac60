"""Simulated logs of two-player constant-sum games, and their exact values."""

from typing import NamedTuple

import numpy as np
import polars as pl

STATE_COUNT = 6
_WIN_FLAGS = np.array([1.0, 0.5, 0.0])  # A win, a draw and a loss for the player who moves last.


class Game(NamedTuple):
    """A game that starts in state 0 or 1.

    Attributes:
        probability: For each state, the probability of each event: a move to each state with the same
            player, a move to each state with the other player, and then a win, a draw and a loss.
        points: The points that the player to move gains from the other player in each state.
        outcomes: The outcomes of a win, a draw and a loss.
    """

    probability: np.ndarray
    points: np.ndarray
    outcomes: np.ndarray


def make_game(seed, *, has_win_flag=True, has_points=False, end_probability=0.15):
    rng = np.random.default_rng(seed)
    moves = rng.dirichlet(np.full(2 * STATE_COUNT, 0.4), STATE_COUNT) * (1 - end_probability)
    ends = rng.dirichlet([0.6, 0.3, 0.6], STATE_COUNT) * end_probability
    points = rng.integers(-1, 3, STATE_COUNT) * float(has_points)
    return Game(np.hstack([moves, ends]), points, _WIN_FLAGS if has_win_flag else 2 * _WIN_FLAGS - 1)


def compute_exact_values(game, gamma=1.0):
    """Return each state's value for the player to move, and for the other player, by value iteration."""
    same, other, ends = np.split(game.probability, [STATE_COUNT, 2 * STATE_COUNT], axis=1)
    V = V_opponent = np.zeros(STATE_COUNT)
    for _ in range(2000):
        V, V_opponent = (
            game.points + ends @ game.outcomes + gamma * (same @ V + other @ V_opponent),
            -game.points + ends @ game.outcomes[::-1] + gamma * (same @ V_opponent + other @ V),
        )
    return V, V_opponent


def simulate_games(game, game_count, seed, max_steps=1000):
    """Return a log of transitions. The teams differ between games, and a truncated game has no result."""
    rng = np.random.default_rng([seed, 1])  # `make_game` uses the stream of `seed` itself.
    ids = np.arange(game_count)
    state, side = rng.integers(2, size=game_count), np.zeros(game_count, int)
    first_outcome = np.full(game_count, np.nan)
    cumulative_probability = game.probability.cumsum(axis=1)[:, :-1]
    steps = []
    for step in range(max_steps):
        event = (rng.random((len(ids), 1)) > cumulative_probability[state]).sum(axis=1)
        done = event >= 2 * STATE_COUNT
        result = event[done] - 2 * STATE_COUNT
        first_outcome[ids[done]] = game.outcomes[np.where(side[done], 2 - result, result)]
        steps.append((ids, np.full(len(ids), step), side, state, event % STATE_COUNT, done))
        ids, state, side = ids[~done], event[~done] % STATE_COUNT, (side ^ (event >= STATE_COUNT))[~done]
        if not len(ids):
            break
    ids, step, side, state, next_state, done = map(np.concatenate, zip(*steps, strict=True))
    outcome = np.where(side, game.outcomes[0] + game.outcomes[-1] - first_outcome[ids], first_outcome[ids])
    return pl.DataFrame(
        {
            "game": ids,
            "step": step,
            "team": pl.Series((ids + side) % 7).cast(pl.String) + " FC",
            "state": state,
            "next_state": next_state,
            "done": done,
            "points": game.points[state],
            "result": pl.Series(outcome, nan_to_null=True),
        }
    ).sort("game", "step")


def merge_identical_games(log):
    """Return one copy of each distinct game in `log`, with its frequency in the column "weight"."""
    is_first_team = pl.col("team") == pl.first("team")
    games = log.group_by("game", maintain_order=True).agg(
        "state", "next_state", "result", is_first_team, pl.last("done")
    )
    frequencies = games.group_by(pl.exclude("game")).agg(pl.first("game"), weight=pl.len())
    return log.join(frequencies.select("game", "weight"), on="game", maintain_order="left")
