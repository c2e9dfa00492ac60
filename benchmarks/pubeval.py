"""Pubeval, Gerald Tesauro's public benchmark player for backgammon: a linear score of the board.

Its weights are not part of this project. They are read from the real data next to the checkout.
"""

from pathlib import Path

import numpy as np

from stateworth.games.backgammon import BACKGAMMON
from stateworth.games.backgammon.notation import convert_to_boards
from stateworth.games.kernels import list_afterstates

WEIGHTS_PATH = Path(__file__).parents[2] / "shared" / "data" / "backgammon" / "pubeval.txt"


def tabulate_scores(weights):
    """Return the score of each count on each point of a flattened afterstate, whose row 0 has just moved."""
    counts = np.arange(16)
    inputs = np.array([counts == 1, counts >= 2, counts == 3, np.maximum(counts - 3, 0) / 2])
    point_weights = weights[:120].reshape(24, 5)  # From the mover's 24-point to its 1-point.
    scores = np.zeros((2, 25, 16))
    scores[0, :24] = point_weights[::-1, 1:] @ inputs
    scores[0] -= weights[121] * counts / 15  # A checker on the board is not borne off.
    scores[1, :24, 1] = point_weights[:, 0]
    scores[1, 24] = weights[120] * counts / 2
    return scores.reshape(50, 16)


class Pubeval:
    """A strategy for `play_match`: it maps states and their dice to the chosen afterstates."""

    def __init__(self):
        self.scores = np.array(
            [tabulate_scores(weights) for weights in np.loadtxt(WEIGHTS_PATH).reshape(2, 122)]
        )

    def __call__(self, states, dice, bits):
        rearmost_points = ((convert_to_boards(states) > 0) * np.arange(1, 26)).max(axis=2)
        is_race = rearmost_points.sum(axis=1) < 25
        afterstates, indptr = list_afterstates(BACKGAMMON, states, dice)
        state_indices = np.repeat(np.arange(len(states)), np.diff(indptr))
        boards = convert_to_boards(afterstates)
        counts, table_offsets = boards.reshape(-1, 50), 800 * is_race[state_indices]
        scores = sum(self.scores.take(table_offsets + 16 * index + counts[:, index]) for index in range(50))
        scores[~boards[:, 0].any(axis=1)] = np.inf
        return afterstates[np.lexsort((-scores, state_indices))[indptr[:-1]]]
