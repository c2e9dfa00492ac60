"""The online learners reproduce the values printed in the lesson, given its NumPy random numbers."""

import numpy as np
import pytest

import stateworth as sw

GOAL = 3
PIT = 6
TERMINAL_REWARDS = {GOAL: 10, PIT: -20}
NONTERMINAL_CELLS = [cell for cell in range(16) if cell not in TERMINAL_REWARDS]
MOVES = [(-1, 0), (0, 1), (1, 0), (0, -1)]  # Up, right, down and left, as row and column offsets.
UP, RIGHT = 0, 1
SLIP_PROBABILITIES = {0: 0.8, 1: 0.1, 3: 0.1}  # By the number of clockwise quarter turns.

# The values of the 16 cells, by method and episode count.
PUBLISHED_VALUES = {
    ("mc", 100): "-0.4 2.6 3.6 0 -1.0 -0.4 0 4.8 -2.9 -1.0 0.0 2.6 -1.5 -4.7 -4.0 -0.3",
    ("td", 100): "1.3 0.6 2.5 0 0.0 -0.1 0 7.3 -1.4 -1.1 -2.0 2.8 -2.8 -2.1 -4.2 -0.5",
    ("mc", 1000): "1.5 3.6 5.9 0 -0.0 -0.0 0 5.7 -1.0 -1.2 -0.7 3.3 -2.0 -2.5 -2.4 2.0",
    ("td", 1000): "1.6 3.8 6.6 0 0.0 -0.7 0 6.7 -1.1 -1.9 0.3 4.2 -2.1 -2.8 -1.5 1.3",
    ("mc", 6000): "2.1 3.8 6.3 0 0.5 -0.3 0 6.5 -0.7 -1.4 -0.3 4.1 -1.7 -2.5 -1.0 2.6",
    ("td", 6000): "1.8 3.7 6.3 0 0.4 -0.8 0 6.4 -0.9 -1.3 0.7 4.4 -1.9 -2.0 -0.8 2.5",
}


def sample_episode(rng, cell):
    """Yield (state, reward, next state, terminated) for each step from `cell` on the slippery grid."""
    while cell not in TERMINAL_REWARDS:
        row, column = divmod(cell, 4)
        action = RIGHT if cell in (0, 1, 2, 10) else UP
        probabilities = np.zeros(16)
        for turn_count, probability in SLIP_PROBABILITIES.items():
            row_offset, column_offset = MOVES[(action + turn_count) % 4]
            next_row = min(max(row + row_offset, 0), 3)
            next_column = min(max(column + column_offset, 0), 3)
            probabilities[next_row * 4 + next_column] += probability
        next_cell = int(rng.choice(16, p=probabilities))
        yield cell, TERMINAL_REWARDS.get(next_cell, -1), next_cell, next_cell in TERMINAL_REWARDS
        cell = next_cell


@pytest.mark.parametrize(
    ("method", "repeat_count", "expected"),
    [
        ("mc", 1, [0.63, 1.81, 3.12, 4.58, 6.2, 8, 10]),
        ("td:step=1", 1, [-1, -1, -1, -1, -1, -1, 10]),
        ("td:step=1", 2, [-1.9, -1.9, -1.9, -1.9, -1.9, 8, 10]),
    ],
)
def test_learner_reproduces_single_episode(method, repeat_count, expected):
    steps = list(sample_episode(np.random.default_rng(2), 13))
    learner = sw.method(method).learner(gamma=0.9)
    for step in steps * repeat_count:
        learner.update(*step)
    actual = [round(learner.value(cell), 2) for cell in (13, 9, 5, 4, 0, 1, 2)]
    assert actual == expected


def test_learners_reproduce_typical_run():
    rng = np.random.default_rng(38)
    learners = {name: sw.method(name).learner(gamma=0.9) for name in ("mc", "td")}
    expected = {key: list(map(float, text.split())) for key, text in PUBLISHED_VALUES.items()}
    actual = {}
    for episode_count in range(1, 6001):
        for step in sample_episode(rng, int(rng.choice(NONTERMINAL_CELLS))):
            for learner in learners.values():
                learner.update(*step)
        for name, learner in learners.items():
            if (name, episode_count) in expected:
                actual[name, episode_count] = [round(learner.value(cell), 1) for cell in range(16)]
    assert actual == expected
