"""Tic-tac-toe by minimax, on strings."""

from functools import cache

EMPTY_BOARD = "." * 9
LINES = ["012", "345", "678", "036", "147", "258", "048", "246"]


def get_result(board):
    if any({board[int(cell)] for cell in line} in ({"X"}, {"O"}) for line in LINES):
        return -1
    return None if "." in board else 0


def list_afterstates(board):
    mark = "X" if board.count("X") == board.count("O") else "O"
    return [board[:cell] + mark + board[cell + 1 :] for cell in range(9) if board[cell] == "."]


@cache
def compute_value(board):
    result = get_result(board)
    return max(-compute_value(after) for after in list_afterstates(board)) if result is None else result


@cache
def find_reachable_boards(board=EMPTY_BOARD):
    successors = list_afterstates(board) if get_result(board) is None else []
    return frozenset([board]).union(*map(find_reachable_boards, successors))


def play_perfectly(board):
    return min(list_afterstates(board), key=compute_value)
