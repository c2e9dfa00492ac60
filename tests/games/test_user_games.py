"""Games that are defined through the public interface."""

import runpy
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import stateworth as sw

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "connect_four.py"
ROLLS = [1, 2, 2, 3]


def list_afterstates(state, dice, afterstates):
    """Remove from 1 to `dice[0]` counters. A pile of 100 has no move, and a pile of 101 overflows."""
    count = 0 if state[0] == 100 else min(dice[0], state[0]) + 10 * (state[0] == 101)
    for index in range(count):
        afterstates[index, 0] = state[0] - index - 1
    return count


def get_result(state):
    return -1 if state[0] == 0 else None


NIM = sw.Game(
    name="nim",
    start=[9],
    list_afterstates=list_afterstates,
    get_result=get_result,
    rolls=ROLLS,
    max_afterstates=3,
)


@cache
def compute_nim_value(pile):
    if pile == 0:
        return -1
    return np.mean(
        [max(-compute_nim_value(pile - take) for take in range(1, min(roll, pile) + 1)) for roll in ROLLS]
    )


def test_table_converges_to_expectiminimax_values(tmp_path):
    player = sw.train(NIM, "td", episodes=100_000)
    piles = np.arange(10)
    expected = [compute_nim_value(pile) for pile in piles]
    # The step size n^-0.7 leaves a standard deviation below 0.02 after 20,000 updates.
    assert player.predict(piles[:, None])["value"].to_list() == pytest.approx(expected, abs=0.08)
    assert player.act([3], 3).tolist() == [0]
    player.save(tmp_path / "nim.npz")
    assert sw.load(tmp_path / "nim.npz", game=NIM).predict(["5"]).equals(player.predict([5]))
    with pytest.raises(sw.InputError, match="pass the Game to load"):
        sw.load(tmp_path / "nim.npz")
    with pytest.raises(sw.InputError, match="must return a count from 1"):
        player.act([100], 1)
    with pytest.raises(sw.InputError, match="`max_afterstates` is 3"):
        player.act([101], 1)


def test_simulate_truncates_at_max_moves():
    log = sw.simulate(replace(NIM, max_moves=2), episodes=3).table
    assert log["truncated"].to_list() == [False, True] * 3
    assert not log["terminated"].any()


def test_connect_four_example_beats_random_player():
    assert len(EXAMPLE_PATH.read_text().splitlines()) <= 40
    game = runpy.run_path(str(EXAMPLE_PATH))["CONNECT_FOUR"]
    assert sw.train(game, "td:lambda=0.5,hidden=30", episodes=50_000).overall["low"].item() > 0.9


def test_compilation_error_names_line():
    def get_invalid_result(state):
        return state.unknown_attribute

    line_number = get_invalid_result.__code__.co_firstlineno + 1
    with pytest.raises(sw.InputError, match=rf"test_user_games.py, line {line_number}\) cannot be compiled"):
        sw.train(replace(NIM, get_result=get_invalid_result))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("start", [200]),
        ("start", []),
        ("rolls", [(1, 2), (3,)]),
        ("first_rolls", [(1, 2)]),
        ("get_result", list_afterstates),
        ("outcomes", (0, 1)),
        ("max_feature", 200),
        ("epsilon", 2),
    ],
)
def test_game_rejects_invalid_attribute(name, value):
    with pytest.raises(sw.InputError, match=f"`{name}`"):
        replace(NIM, **{name: value})
