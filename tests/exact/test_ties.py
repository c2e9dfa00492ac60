"""The choice among tied optimal actions."""

from itertools import product

import numpy as np
import polars as pl
import pytest

import stateworth as sw

COLUMNS = ["state", "action", "next_state", "probability", "reward"]
MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}


def make_transition_table(rows):
    return pl.DataFrame(rows, schema=COLUMNS, orient="row", strict=False)


def solve_actions(rows, **options):
    table = sw.solve(make_transition_table(rows), optimal=True, **options).table
    return dict(table.select("state", "action").iter_rows())


def make_slippery_grid_rows(side):
    """Return a grid that is symmetric about its diagonal, with the goal at the bottom right."""
    rows = []
    for state, (action, (down, right)) in product(range(side * side - 1), MOVES.items()):
        for probability, move in [(0.8, (down, right)), (0.1, (right, down)), (0.1, (-right, -down))]:
            row, column = (
                min(max(x + dx, 0), side - 1) for x, dx in zip(divmod(state, side), move, strict=True)
            )
            rows.append((state, action, row * side + column, probability, -1.0))
    return rows


@pytest.mark.parametrize(("side", "gamma"), list(product([8, 30], [0.99, 1])))
def test_symmetric_ties_select_first_action(side, gamma):
    actions = solve_actions(make_slippery_grid_rows(side), gamma=gamma)
    assert {actions[index * (side + 1)] for index in range(side - 1)} == {"right"}


@pytest.mark.parametrize("options", [{"gamma": 0.9}, {"gamma": 1}, {"sweeps": 1}])
def test_rounding_error_does_not_break_tie(options):
    rows = [("s", "a", "end", 1.0, 0.0), ("s", "b", "end", 0.1, 3.0), ("s", "b", "end", 0.9, -1 / 3)]
    assert solve_actions(rows, **options) == {"s": "a"}


def test_first_action_wins_over_larger_immediate_reward():
    rows = [("s", "a", "t", 1, 0), ("s", "b", "end", 1, 1), ("t", "a", "end", 1, 2)]
    assert solve_actions(rows, gamma=0.5)["s"] == "a"


def test_only_trapped_state_skips_first_action_at_gamma_1():
    rows = [("s", "a", "t", 1, 0), ("s", "b", "end", 1, 1), ("t", "a", "t", 1, 0), ("t", "b", "end", 1, 1)]
    assert solve_actions(rows, gamma=1) == {"s": "a", "t": "b"}


def test_gambler_selects_smallest_positive_optimal_stake():
    rows = [
        (capital, stake, capital + sign * stake, probability, float(capital + sign * stake == 100))
        for capital in range(1, 100)
        for stake in range(min(capital, 100 - capital) + 1)
        for sign, probability in [(1, 0.4), (-1, 0.6)]
    ]
    actions = solve_actions(rows, gamma=1)
    # Figure 4.3 of Sutton and Barto.
    assert [actions[capital] for capital in (12, 24, 25, 26, 49, 50, 51, 75)] == [12, 1, 25, 1, 1, 50, 1, 25]


def test_action_without_progress_is_not_tied_at_gamma_almost_1():
    rows = [("s", "stay", "s", 1, 0), ("s", "go", "end", 1, 1)]
    assert solve_actions(rows, gamma=1 - 1e-9) == {"s": "go"}


@pytest.mark.parametrize("forward_probability", [0.0, 0.1])
def test_policy_terminates_in_practice_if_all_actions_tie(forward_probability):
    length = 40
    rows = [
        (state, action, next_state, probability, float(next_state == length))
        for state in range(length)
        for action, forward in [("a", forward_probability), ("b", 1.0)]
        for next_state, probability in [(state + 1, forward), (max(state - 1, 0), 1 - forward)]
    ]
    values = sw.solve(make_transition_table(rows), policy="optimal", gamma=1).table["value"]
    assert values.to_numpy() == pytest.approx(np.ones(length))
