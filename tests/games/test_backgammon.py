"""The rules and the notation of backgammon, and the play of a briefly trained network."""

from functools import partial
from importlib import import_module
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import stateworth as sw
from stateworth.games.backgammon import BACKGAMMON
from stateworth.games.kernels import list_afterstates
from stateworth.games.matches import play_match
from stateworth.games.moves import select_best_moves, select_random_moves
from stateworth.runtime.jit import Kernel
from stateworth.runtime.rng import derive_run_keys

START = "4HPwATDgc/ABMA"
NOTATION = BACKGAMMON.notation


def make_board(roller, other):
    """Return the board with the given counts by point. The bar is point 25."""
    board = np.zeros((2, 25), int)
    for row, counts in zip(board, (other, roller), strict=True):
        row[np.array(list(counts), int) - 1] = list(counts.values())
    return board


def parse_states(states):
    return NOTATION.parse_states(states, BACKGAMMON.start_state.size)


def test_afterstates_and_ids_equal_gnu_backgammon(real_logs):
    rows = pl.read_csv(real_logs / "backgammon" / "legal_moves.csv.gz")
    states = parse_states(rows["position"].to_list())
    assert NOTATION.format_states(states) == rows["position"].to_list()
    expected = [set(ids.split()) for ids in rows["afterstates"]]
    assert len(expected) == 4539
    dice = rows["first_die", "second_die"].to_numpy()
    for ordered_dice in (dice, dice[:, ::-1]):
        afterstates, indptr = list_afterstates(BACKGAMMON, states, ordered_dice)
        ids = NOTATION.format_states(afterstates)
        assert [set(ids[start:stop]) for start, stop in pairwise(indptr)] == expected
    assert (parse_states(ids) == afterstates).all()
    for index in range(0, len(states), 10):
        moves = np.unique(afterstates[indptr[index] : indptr[index + 1]], axis=0)
        assert len({NOTATION.format_move(states[index], dice[index], move) for move in moves}) == len(moves)


@pytest.mark.parametrize(
    ("roller", "other", "dice", "expected"),
    [
        ({25: 1, 6: 1}, {6: 2, 5: 2}, (6, 5), {"no move"}),
        ({25: 1, 6: 2}, {3: 1, 6: 2}, (3, 6), {"bar/22*/16"}),
        ({24: 1}, {12: 2}, (6, 5), {"24/18"}),  # If only one die can be played, it is the higher.
        ({24: 1, 8: 1}, {7: 2, 8: 2}, (6, 1), {"8/1", "24/23 8/2"}),
        ({13: 1}, {15: 1}, (3, 1), {"13/10*/9", "13/9"}),
        ({13: 2}, {14: 1, 18: 2}, (2, 2), {"13/11*/9 13/9"}),
        ({4: 1, 2: 1}, {1: 1}, (6, 1), {"4/off 2/1", "4/off"}),
        ({3: 5}, {1: 1}, (4, 4), {"3/off(4)"}),
    ],
)
def test_rank_moves_lists_legal_moves_in_standard_notation(backgammon_player, roller, other, dice, expected):
    actual = backgammon_player.rank_moves(make_board(roller, other), dice).table["move"]
    assert sorted(actual) == sorted(expected)


def test_predict_scores_single_gammon_and_backgammon(backgammon_player):
    boards = np.array([make_board(loser, {}) for loser in ({24: 14}, {18: 15}, {19: 1, 6: 14}, {25: 15})])
    assert backgammon_player.predict(boards)["value"].to_list() == [-1, -2, -3, -3]


def test_board_and_id_give_same_value_and_move(backgammon_player):
    counts = {6: 5, 8: 3, 13: 5, 24: 2}
    board = make_board(counts, counts)
    assert backgammon_player.predict(board).equals(backgammon_player.predict([START]))
    after_five_point = make_board(counts, {5: 2, 6: 4, 8: 2, 13: 5, 24: 2})
    assert (backgammon_player.act(board, (1, 3)) == after_five_point).all()
    assert backgammon_player.act(START, (3, 1)) == "sGfwATDgc/ABMA"


def test_training_finds_standard_openings_and_beats_random(backgammon_player):
    moves = dict(backgammon_player.table["dice", "move"].iter_rows())
    expected = {"3,1": "8/5 6/5", "4,2": "8/4 6/4", "6,1": "13/7 8/7"}
    assert {roll: moves[roll] for roll in expected} == expected
    assert backgammon_player.overall["low"].item() > 2


def test_short_training_beats_pubeval(backgammon_player, real_logs, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    opponent = import_module("benchmarks.pubeval").Pubeval()
    player = partial(select_best_moves, backgammon_player.value_function)
    points = play_match(BACKGAMMON, player, opponent, key=0, game_count=2000)
    assert points.mean() > 4 * points.std() / np.sqrt(len(points))


def test_encode_state_summarizes_shots_blocks_and_bar():
    # The opponent has a blot 6 pips from the bar (17 rolls), and 2 closed points at the distances 3 and 4.
    contact = make_board({25: 1, 7: 2}, {6: 1, 4: 2, 3: 2, 24: 1})
    race = make_board({3: 1}, {5: 2})
    kernel, features = Kernel(BACKGAMMON.encode_state), np.zeros((2, 64), np.int8)
    for state, row in zip(parse_states([contact, race]), features, strict=True):
        kernel(state, row)
    assert features[:, 29:35].tolist() == [[0, 6, 2, 1, 2, 0], [1, 0, 0, 0, 0, 0]]


def test_predict_accepts_no_states_and_many_states(backgammon_player):
    assert backgammon_player.predict([]).height == 0
    assert backgammon_player.predict([START] * 10_000).unique().height == 1


def test_move_values_are_negated_values_of_afterstates(backgammon_player):
    moves = backgammon_player.rank_moves(START, (2, 2)).table
    expected = backgammon_player.predict(moves["afterstate"])
    assert moves["value"].to_numpy() == pytest.approx(-expected["value"].to_numpy(), abs=1e-5)
    assert moves["win"].to_numpy() == pytest.approx(1 - expected["win"].to_numpy(), abs=1e-5)
    assert moves["value"].is_sorted(descending=True)


def test_search_averages_best_reply_over_rolls(backgammon_player):
    moves = backgammon_player.rank_moves(START, (4, 3), search=True).table
    assert moves["searched"].to_list() == [True] * 8 + [False] * (moves.height - 8)
    best = backgammon_player.act(START, (4, 3), search=True)
    replies = [backgammon_player.act(best, dice) for dice in product(range(1, 7), repeat=2)]
    assert moves["afterstate"][0] == best
    assert moves["value"][0] == pytest.approx(backgammon_player.predict(replies)["value"].mean(), abs=1e-5)


def test_random_player_weights_repeated_afterstates_once():
    draw_count = 4000
    states = np.repeat(parse_states([make_board({3: 1, 2: 1, 1: 1}, {1: 1})]), draw_count, axis=0)
    dice = np.tile([2, 1], (draw_count, 1))
    listed, _ = list_afterstates(BACKGAMMON, states[:1], dice[:1])
    chosen = select_random_moves(BACKGAMMON, states, dice, derive_run_keys(0, range(draw_count)))
    _, counts = np.unique(chosen, axis=0, return_counts=True)
    assert len(counts) == len(np.unique(listed, axis=0)) < len(listed)
    assert counts / draw_count == pytest.approx(1 / len(counts), abs=4 * np.sqrt(0.25 / draw_count))


@pytest.mark.parametrize(
    ("state", "dice", "message"),
    [
        ("4HPwATDgc", (3, 1), "position ID"),
        ("//////////////", (3, 1), "80 checkers"),
        ("AAAAAAAAAAAAAQ", (3, 1), "position ID"),
        (make_board({6: 16}, {6: 1}), (3, 1), "16 checkers"),
        (make_board({6: 1}, {19: 1}), (3, 1), "both players have checkers on the 6-point"),
        (make_board({6: -1}, {6: 1}), (3, 1), "non-negative"),
        (np.full((2, 25), 0.5), (3, 1), "checker counts"),
        (np.zeros(50), (3, 1), "2 x 25"),
        (make_board({}, {6: 1}), (3, 1), "already borne off"),
        (make_board({6: 1}, {}), (3, 1), "game is over"),
        *(
            (START, dice, "`dice` must be a roll")
            for dice in (None, (7, 1), (3,), (3, 1, 1), "three", (2.5, 1))
        ),
    ],
)
def test_act_rejects_invalid_turn(backgammon_player, state, dice, message):
    with pytest.raises(sw.InputError, match=message):
        backgammon_player.act(state, dice)
