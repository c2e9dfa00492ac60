"""The rules of cubeless backgammon, in functions that run only when compiled by Numba.

The roller is the player about to roll, and the opponent is the other player. A state is two rows of 32
checker counts, the opponent's and then the roller's. Both rows use the roller's point numbers: index `PADDING
+ p` is slot p. Slots 1 to 24 are the points. The roller moves from slot 25, its bar, to slot 0, where it
bears off. The opponent moves from slot 0 to slot 25. The padding is symmetric, so reversing a row changes the
viewpoint.

In a bit mask of slots, bit p stands for slot p. A step moves one checker by one die, and a move is all the
steps of one roll.
"""

import numpy as np

from stateworth.array_types import IntArray
from stateworth.runtime.intrinsics import find_lowest_bit
from stateworth.runtime.vectors import (
    Vector,
    add_vectors,
    compute_greater_mask,
    load_vector,
    reverse_chunk,
    store_vector,
    subtract_vectors,
)

ROW_LENGTH = 32
STATE_SIZE = 2 * ROW_LENGTH
PADDING = 3
LAST_SLOT = 25
CHECKER_COUNT = 15
POINTS_MASK = (1 << LAST_SLOT) - 2
MAX_AFTERSTATE_COUNT = 4096  # Four steps by 15 checkers have at most C(18, 4) = 3,060 combinations.

_OPPONENT_HOME = 19  # The first slot of the opponent's home board.
_OPPONENT_OFF = PADDING + LAST_SLOT
_ROLLER_OFF = ROW_LENGTH + PADDING
_ONE_HOT_INDEX = ROW_LENGTH + PADDING
_ONE_HOT = (np.arange(3 * ROW_LENGTH) == _ONE_HOT_INDEX).astype(np.int8)


def find_slots(row: Vector, count: int) -> int:
    """Return the bit mask of the slots of `row` that have more than `count` checkers."""
    return compute_greater_mask(row, count) >> PADDING


def _load_one_hot_row(slot: int) -> Vector:
    """Return a row with one checker on `slot`."""
    return load_vector(_ONE_HOT, ROW_LENGTH - slot, ROW_LENGTH)


def _find_sources(mover: Vector, die: int, open_points: int, first_slot: int) -> int:
    """Return the mask of the slots, from `first_slot` up, from which `mover` can play `die`.

    `mover` moves toward slot 25. `open_points` is the mask of the points that are not blocked.
    """
    occupied = find_slots(mover, 0) & ((1 << LAST_SLOT) - 1)
    sources = (1 if occupied & 1 else occupied) & (open_points >> die)
    rearmost = find_lowest_bit(occupied)
    if (
        _OPPONENT_HOME <= rearmost < LAST_SLOT
    ):  # A die larger than needed bears off only the rearmost checker.
        sources |= occupied & (1 << max(LAST_SLOT - die, rearmost))
    return sources & (-1 << first_slot)


def _apply_step(mover: Vector, other: Vector, source: int, die: int) -> tuple[Vector, Vector]:
    """Return both rows after a checker of `mover` plays `die` from `source`, which must be legal."""
    destination = min(source + die, LAST_SLOT)
    checker = _load_one_hot_row(destination)
    is_hit = (find_slots(other, 0) & POINTS_MASK) >> destination & 1
    # The other player's bar is slot 25. Without a hit, the checker is added to and removed from one slot.
    other = add_vectors(
        subtract_vectors(other, checker), _load_one_hot_row(destination + is_hit * (LAST_SLOT - destination))
    )
    return add_vectors(subtract_vectors(mover, _load_one_hot_row(source)), checker), other


def _record_move(
    afterstates: IntArray, mover: Vector, other: Vector, rank: int, best_rank: int, count: int
) -> tuple[int, int]:
    """Append a move unless its `rank` is below `best_rank`. A higher rank discards the earlier moves.

    Returns:
        The new `best_rank` and `count`.
    """
    if rank < best_rank:
        return best_rank, count
    index = count if rank == best_rank else 0
    store_vector(afterstates, index * STATE_SIZE, mover)
    store_vector(afterstates, index * STATE_SIZE + ROW_LENGTH, other)
    return rank, index + 1


def list_afterstates(state: IntArray, dice: IntArray, afterstates: IntArray) -> int:
    """List the legal afterstates by depth-first search. A few may be repeated.

    The rows are reversed first, so `mover` is the opponent's row of each afterstate. A player must play as
    many dice as possible, and the higher die if only one can be played. The rank of a move expresses that
    rule: it is the sum of the dice played. The steps of a move are ordered by their source slot, so that
    permutations of the same steps are not listed.
    """
    mover = reverse_chunk(load_vector(state, ROW_LENGTH, ROW_LENGTH))
    other = reverse_chunk(load_vector(state, 0, ROW_LENGTH))
    open_points = ~find_slots(other, 1) & POINTS_MASK
    empty_points = ~find_slots(other, 0) & POINTS_MASK
    is_double = dice[0] == dice[1]
    best_rank, count = _record_move(afterstates, mover, other, 0, 0, 0)
    for order in range(2 - is_double):
        die, next_die = dice[order], dice[1 - order]
        sources = _find_sources(mover, die, open_points, 0)
        while sources:
            source = find_lowest_bit(sources)
            sources &= sources - 1
            mover1, other1 = _apply_step(mover, other, source, die)
            best_rank, count = _record_move(afterstates, mover1, other1, die, best_rank, count)
            sources1 = _find_sources(mover1, next_die, open_points, source + order)
            # If both intermediate points are empty, `order` 0 has already moved this checker by both dice.
            is_repeat = order & (empty_points >> (source + die)) & (empty_points >> (source + next_die))
            if 0 < source < LAST_SLOT - die - next_die:
                sources1 &= ~(is_repeat << (source + die))
            while sources1:
                source1 = find_lowest_bit(sources1)
                sources1 &= sources1 - 1
                mover2, other2 = _apply_step(mover1, other1, source1, next_die)
                best_rank, count = _record_move(afterstates, mover2, other2, die + next_die, best_rank, count)
                sources2 = _find_sources(mover2, die, open_points, source1) if is_double else 0
                while sources2:
                    source2 = find_lowest_bit(sources2)
                    sources2 &= sources2 - 1
                    mover3, other3 = _apply_step(mover2, other2, source2, die)
                    best_rank, count = _record_move(afterstates, mover3, other3, 3 * die, best_rank, count)
                    sources3 = _find_sources(mover3, die, open_points, source2)
                    while sources3:
                        mover4, other4 = _apply_step(mover3, other3, find_lowest_bit(sources3), die)
                        sources3 &= sources3 - 1
                        best_rank, count = _record_move(
                            afterstates, mover4, other4, 4 * die, best_rank, count
                        )
    return count


def get_result(state: IntArray) -> float | None:
    """Return the roller's points if the opponent has won: -1, or -2 for a gammon, or -3 for a backgammon."""
    if state[_OPPONENT_OFF] < CHECKER_COUNT:
        return None
    if state[_ROLLER_OFF]:
        return -1.0
    return -3.0 if find_slots(load_vector(state, ROW_LENGTH, ROW_LENGTH), 0) >> _OPPONENT_HOME else -2.0
