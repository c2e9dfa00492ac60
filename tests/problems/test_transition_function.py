"""Problems from a Python transition function."""

from itertools import count

import polars as pl
import pytest

import stateworth as sw

MOVES = [(0, 1), (1, 0), (0, -1), (-1, 0)]


def move_on_grid(cell, move):
    next_cell = tuple(min(max(position + offset, 0), 2) for position, offset in zip(cell, move, strict=True))
    return [(1, next_cell, -1, next_cell == (2, 2))]


def test_gamblers_problem_has_values_of_bold_play():
    def list_bet_outcomes(capital, stake):
        yield 0.4, capital + stake, capital + stake == 100, capital + stake == 100
        yield 0.6, capital - stake, 0, capital == stake

    problem = sw.problem(
        list_bet_outcomes, start=50, actions=lambda s: range(1, min(s, 100 - s) + 1), gamma=1
    )
    table = sw.solve(problem, optimal=True).table
    assert table["state"].to_list() == list(range(1, 100))
    actual = table.filter(pl.col("state").is_in([25, 50, 75]))["value"].to_list()
    assert actual == pytest.approx([0.4**2, 0.4, 0.4 + 0.6 * 0.4])


def test_tuple_states_and_actions_work_in_every_function():
    problem = sw.problem(move_on_grid, start=(0, 1), actions=iter(MOVES), gamma=1)
    assert sw.solve(problem, optimal=True).overall["value"].item() == pytest.approx(-3)
    assert sw.solve(problem, optimal=True, start=(0, 0)).overall["value"].item() == pytest.approx(-4)
    assert sw.train(problem, steps=5000).act((2, 1)) == (0, 1)

    def select_move(cell):
        return (1, 0) if cell[0] < 2 else (0, 1)

    log = sw.simulate(problem, policy=select_move, episodes=1).table
    assert log["state"].to_list() == ["(0, 1)", "(1, 1)", "(2, 1)"]
    study = sw.compare(problem, "mc", policy=select_move, runs=1, at=[1], by_state=True)
    assert study.table.filter(state=pl.lit("(0, 1)"))["mean"].item() == -3


def test_start_distribution_is_enumerated_and_impossible_transitions_are_not():
    def count_down(state, action):
        if action == "unavailable":
            return []
        return [(0, state + 1, 0, False), (1, state - 1 or None, 1, state == 1)]

    problem = sw.problem(count_down, start={1: 0.25, 3: 0.75}, actions=["unavailable", "go"], gamma=1)
    assert problem.states.to_list() == [1, 2, 3]
    assert sw.solve(problem).overall["value"].item() == pytest.approx(0.25 * 1 + 0.75 * 3)


@pytest.mark.parametrize(
    ("transitions", "options", "expected_message"),
    [
        (lambda s, a: [(1, s + 1, 0, False)], {"max_states": 50}, "`max_states=50`, at state 51.*unbounded"),
        (lambda s, a: ((0, k, 0, False) for k in count()), {"max_transitions": 50}, "`max_transitions=50`"),
        (move_on_grid, {"actions": count(), "max_transitions": 50}, "`max_transitions=50`"),
        (lambda s, a: [(1, (*s, a), 0, False)], {"start": ()}, "grow.*unbounded"),
        (lambda s, a: [(1, s * 1000, 0, False)], {}, "grow.*unbounded"),
        (lambda s, a: [(1, [s], 0, False)], {}, r"state 1 and action 'go'.*hashable.*\(1, \[1\], 0, False\)"),
        (lambda s, a: (1, s, 0, True), {}, "must return a list"),
        (lambda s, a: None, {}, "Received None"),
        (lambda s, a: [(0.5, 2, 0, True)], {}, "sum to 0.5"),
        (move_on_grid, {"start": [0, 0]}, "`start` must be a hashable state"),
        (move_on_grid, {"actions": 4}, "`actions` must be a list"),
        (move_on_grid, {"actions": None}, r"stateworth.problem\(transitions"),
    ],
)
def test_invalid_function_raises_input_error(transitions, options, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.problem(transitions, **{"start": 1, "actions": ["go"]} | options)
