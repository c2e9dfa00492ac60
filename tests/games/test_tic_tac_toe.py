"""Self-play with a table, against minimax."""

from functools import cache

import pytest
from reference import tic_tac_toe as reference

import stateworth as sw


def compute_worst_result(player, is_first):
    """Return the player's result against the opponent's best choices among all legal replies."""

    @cache
    def compute_result(board, is_player_to_move):
        if (result := reference.get_result(board)) is not None:
            return result if is_player_to_move else -result
        if is_player_to_move:
            return compute_result(player.act(board), False)
        return min(compute_result(after, True) for after in reference.list_afterstates(board))

    return compute_result(reference.EMPTY_BOARD, is_first)


@pytest.mark.parametrize("seed", range(10))
def test_default_player_never_loses_from_either_side(seed):
    player = sw.train("tic-tac-toe", seed=seed, evaluation_episodes=2)
    assert [compute_worst_result(player, is_first) for is_first in (True, False)] == [0, 0]


def test_undertrained_player_can_lose():
    assert compute_worst_result(sw.train("tic-tac-toe", episodes=20), is_first=False) == -1


def test_predict_equals_minimax_in_every_state(tic_tac_toe_player):
    boards = sorted(reference.find_reachable_boards())
    actual = tic_tac_toe_player.predict(boards)
    assert len(boards) == 5478
    assert actual["state"].to_list() == boards
    assert actual["value"].to_list() == [reference.compute_value(board) for board in boards]


def test_predict_gives_null_for_unvisited_state():
    player = sw.train("tic-tac-toe", episodes=1)
    with pytest.warns(UserWarning, match="never visited 8 of 9 states"):
        actual = player.predict(reference.list_afterstates(reference.EMPTY_BOARD))
    assert actual["value"].null_count() == 8


def test_monte_carlo_learns_values_of_exploring_play():
    # With 70% random moves, the first player keeps much of the advantage of 0.297 that random play has.
    [value] = sw.train("tic-tac-toe", "mc", episodes=20_000).predict(reference.EMPTY_BOARD)["value"]
    assert 0.25 < value < 0.5


@pytest.mark.parametrize(
    "opponent", [reference.play_perfectly, lambda board, dice: reference.play_perfectly(board)]
)
def test_overall_is_draw_against_perfect_function(opponent):
    value, low, high = sw.train("tic-tac-toe", opponent=opponent, evaluation_episodes=100).overall.row(0)
    assert low < value == 0 < high


@pytest.mark.parametrize("search", [False, True])
def test_act_completes_line_when_slower_wins_exist(tic_tac_toe_player, search):
    assert tic_tac_toe_player.act("xo.ox....", search=search) == "XO.OX...X"


@pytest.mark.parametrize(
    ("state", "dice", "message"),
    [
        ("XX.......", None, "2 X and 0 O"),
        ("XXXOO.O..", None, "a move was made after X won"),
        ("XXXOO....", None, "game is over"),
        ("X...O", None, "nine characters"),
        (5, None, "nine characters"),
        (".........", (3, 1), "has no dice"),
    ],
)
def test_act_rejects_invalid_turn(tic_tac_toe_player, state, dice, message):
    with pytest.raises(sw.InputError, match=message):
        tic_tac_toe_player.act(state, dice)
