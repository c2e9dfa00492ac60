"""The notation of backgammon: GNU Backgammon position IDs, boards of 2 x 25 counts, moves and diagrams.

In a board, row 1 is the player about to roll and row 0 is the other player. Each row runs from that player's
own 1-point to the 24-point, followed by the bar. A position ID is 80 bits in Base64, least significant bit
first: for each count of the board in order, that many 1 bits and then a 0 bit.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import override

import numpy as np

from stateworth.array_types import BoolArray, IntArray
from stateworth.errors import InputError
from stateworth.games.backgammon.rules import CHECKER_COUNT, LAST_SLOT, PADDING, ROW_LENGTH, STATE_SIZE
from stateworth.games.notation import Notation
from stateworth.messages import truncate_repr

_BOARD_SHAPE = (2, 25)
_BOARD_SIZE = 50
_BAR = 25
_ID_LENGTH = 14
_ID_BIT_COUNT = 80
_ID_PATTERN = re.compile(rf"[A-Za-z0-9+/]{{{_ID_LENGTH}}}")
_BASE64_DIGITS = np.frombuffer(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/", np.uint8)
_DIGIT_VALUES = np.argmax(np.arange(128)[:, None] == _BASE64_DIGITS, axis=1).astype(np.uint8)
_BIT_ORDER = np.arange(_ID_BIT_COUNT) ^ 7  # Base64 starts with the most significant bit of each byte.
_DRAWN_CHECKER_COUNT = 5
_BATCH_SIZE = 8192  # Bounds the temporary arrays, which have an integer for each bit of an ID.

# The index in a state of each count of a board, and of each player's checkers that are borne off.
_BOARD_INDICES = PADDING + np.array([LAST_SLOT - np.arange(1, 26), ROW_LENGTH + np.arange(1, 26)])
_OFF_INDICES = PADDING + np.array([LAST_SLOT, ROW_LENGTH])


def convert_to_boards(states: IntArray) -> IntArray:
    """Return the board of each state, in the last two axes."""
    return states[..., _BOARD_INDICES]


def _convert_to_states(boards: IntArray) -> IntArray:
    states = np.zeros((len(boards), STATE_SIZE), np.int8)
    states[:, _BOARD_INDICES] = boards
    states[:, _OFF_INDICES] = CHECKER_COUNT - boards.sum(axis=2)
    return states


def _decode_ids(ids: Sequence[str]) -> tuple[IntArray, BoolArray]:
    """Return the board of each position ID, and whether the ID has 1 bits after the end of its board."""
    digits = _DIGIT_VALUES[np.frombuffer("".join(ids).encode(), np.uint8)].reshape(-1, _ID_LENGTH, 1)
    bits = np.unpackbits(digits, axis=2)[:, :, 2:].reshape(len(ids), 6 * _ID_LENGTH)[:, _BIT_ORDER]
    count_indices = np.minimum(np.cumsum(1 - bits, axis=1, dtype=np.int64), _BOARD_SIZE)
    count_indices += (_BOARD_SIZE + 1) * np.arange(len(ids))[:, None]
    flat_counts = np.bincount(count_indices[bits == 1], minlength=len(ids) * (_BOARD_SIZE + 1))
    counts = flat_counts.reshape(-1, _BOARD_SIZE + 1)
    return counts[:, :-1].reshape(-1, *_BOARD_SHAPE), counts[:, -1] > 0


def _encode_ids(boards: IntArray) -> list[str]:
    zero_indices = np.cumsum(boards.reshape(-1, _BOARD_SIZE) + 1, axis=1) - 1
    bits = np.arange(_ID_BIT_COUNT) < zero_indices[:, -1:]
    np.put_along_axis(bits, zero_indices, False, axis=1)
    digit_bits = np.pad(bits[:, _BIT_ORDER], ((0, 0), (0, 4))).reshape(-1, _ID_LENGTH, 6)
    characters = _BASE64_DIGITS[np.packbits(digit_bits, axis=2)[:, :, 0] >> 2]
    return np.ascontiguousarray(characters).view(f"S{_ID_LENGTH}").ravel().astype(str).tolist()


def _parse_boards(states: Sequence[object] | np.ndarray) -> IntArray:
    """Return the board of each of `states`, without a check of the rules."""
    if len(states) > _BATCH_SIZE:
        starts = range(0, len(states), _BATCH_SIZE)
        return np.concatenate([_parse_boards(states[start : start + _BATCH_SIZE]) for start in starts])
    if all(isinstance(state, str) for state in states):
        # GNU Backgammon writes a match ID after a colon.
        ids = [str(state).partition(":")[0].strip() for state in states]
        invalid_id = next((text for text in ids if not _ID_PATTERN.fullmatch(text)), None)
        if invalid_id is not None:
            raise _make_format_error(invalid_id)
        boards, has_excess = _decode_ids(ids)
        if has_excess.any():
            raise _make_format_error(ids[np.argmax(has_excess)])
        return boards.astype(np.int8)
    with suppress(TypeError, ValueError):
        numbers = np.asarray(states)
        if numbers.shape[1:] == _BOARD_SHAPE and np.isin(numbers, np.arange(128)).all():
            return numbers.astype(np.int8)
    if len(states) == 1:
        raise _make_format_error(states[0])
    return np.concatenate([_parse_boards([state]) for state in states])


def _make_format_error(state: object) -> InputError:
    return InputError(
        "A backgammon state must be a GNU Backgammon position ID, such as '4HPwATDgc/ABMA', or 2 x 25 "
        f"non-negative checker counts, not {truncate_repr(state)}."
    )


def _find_steps(board: IntArray, dice: Sequence[int], target: IntArray) -> list[tuple[int, int, bool]] | None:
    """Return the steps (source, destination, is_hit) that play `dice` in order to reach `target`, or None.

    Both boards have the mover in row 1. Each step moves a checker from the highest point on which the mover
    has more checkers than in `target`.
    """
    other, mover = board = board.copy()
    steps = []
    for die in dice:
        if not (mover > target[1]).any():
            break
        source = int(np.flatnonzero(mover > target[1])[-1]) + 1
        destination = max(source - die, 0)
        opposing_count = other[24 - destination] if destination else 0
        if opposing_count > 1:
            return None
        mover[source - 1] -= 1
        if destination:
            mover[destination - 1] += 1
            other[24 - destination] = 0
            other[_BAR - 1] += opposing_count
        steps.append((source, destination, bool(opposing_count)))
    return steps if (board == target).all() else None


def _format_steps(steps: list[tuple[int, int, bool]]) -> str:
    """Join the steps of each checker, omitting the intermediate points without a hit, and count repeats."""
    paths: list[list[int]] = []
    hit_points = {destination for _, destination, is_hit in steps if is_hit}
    for source, destination, _ in steps:
        path = next((path for path in reversed(paths) if path[-1] == source), None)
        if path is None:
            paths.append([source, destination])
        elif source in hit_points and sum(source in other[1:] for other in paths) == 1:
            path.append(destination)
        else:
            path[-1] = destination
    names = {_BAR: "bar", 0: "off"}
    texts = []
    for (source, *stops), count in sorted(Counter(map(tuple, paths)).items(), reverse=True):
        parts = [f"{names.get(stop, stop)}{'*' * (stop in hit_points)}" for stop in stops]
        hit_points -= set(stops)
        texts.append("/".join([str(names.get(source, source)), *parts]) + f"({count})" * (count > 1))
    return " ".join(texts) or "no move"


class BackgammonNotation(Notation):
    """A state is a position ID or a board. A move is in standard notation, such as "bar/22* 13/11(2)"."""

    @override
    def parse_state(self, state: object, size: int) -> IntArray:
        return self.parse_states([state], size)[0]

    @override
    def parse_states(self, states: Sequence[object] | np.ndarray, size: int) -> IntArray:
        boards = _parse_boards(states)
        totals = boards.sum(axis=2)
        is_shared = (boards[:, 1, :24] > 0) & (boards[:, 0, 23::-1] > 0)
        is_illegal = (totals > CHECKER_COUNT).any(axis=1) | is_shared.any(axis=1) | (totals[:, 1] == 0)
        if not is_illegal.any():
            return _convert_to_states(boards)
        index = int(np.argmax(is_illegal))
        if totals[index].max() > CHECKER_COUNT:
            cause = f"a player has {totals[index].max()} checkers, but the maximum is {CHECKER_COUNT}"
        elif is_shared[index].any():
            point = np.argmax(is_shared[index]) + 1
            cause = f"both players have checkers on the {point}-point of the player about to roll"
        else:
            cause = "the player about to roll, who is row 1 of a board, has already borne off every checker"
        name = repr(states[index]) if isinstance(states[index], str) else f"at index {index:,}"
        raise InputError(f"The position {name} is illegal: {cause}.")

    @override
    def format_states(self, states: IntArray) -> list[str]:
        batches = (states[start : start + _BATCH_SIZE] for start in range(0, len(states), _BATCH_SIZE))
        return [text for batch in batches for text in _encode_ids(convert_to_boards(batch))]

    @override
    def export_state(self, state: IntArray, example: object = None) -> object:
        if example is None or isinstance(example, str):
            return self.format_states(state[None])[0]
        return convert_to_boards(state).astype(np.int64)

    @override
    def format_move(self, state: IntArray, dice: IntArray, afterstate: IntArray) -> str:
        board, target = convert_to_boards(state), convert_to_boards(afterstate)[::-1]
        low, high = sorted(dice.tolist())
        orders = [[high] * 4] if low == high else [[high, low], [low, high]]
        candidates = (_find_steps(board, order, target) for order in orders)
        return _format_steps(next(steps for steps in candidates if steps is not None))

    @override
    def draw_board(self, state: IntArray) -> list[str]:
        other, roller = convert_to_boards(state).tolist()

        def format_line(cells: Sequence[object], edge: str) -> str:
            halves = ("".join(f"{cell:>3}" for cell in half) for half in (cells[:6], cells[6:]))
            return edge + "".join(f"{half} {edge}" for half in halves)

        def draw_half(points: range) -> list[str]:
            stacks = [
                (roller[point - 1], "X") if roller[point - 1] else (other[24 - point], "O")
                for point in points
            ]
            lines = [format_line(points, " ").rstrip()]
            for height in range(1, _DRAWN_CHECKER_COUNT + 1):
                cells = [
                    count if count > height == _DRAWN_CHECKER_COUNT else symbol * (count >= height)
                    for count, symbol in stacks
                ]
                lines.append(format_line([cell or "." * (height == 1) for cell in cells], "|"))
            return lines

        def describe_player(name: str, counts: list[int]) -> str:
            pip_count = sum(point * count for point, count in enumerate(counts, 1))
            return f"{name}: {pip_count} pips, {counts[-1]} on the bar, {CHECKER_COUNT - sum(counts)} off"

        return [
            describe_player("O", other),
            *draw_half(range(13, 25)),
            format_line([""] * 12, "|"),
            *reversed(draw_half(range(12, 0, -1))),
            describe_player("X, to roll", roller),
        ]
