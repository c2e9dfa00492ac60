"""The inputs of the backgammon network. See `rules` for the layout of a state and the terms.

The features are the checker counts of the state. Its padding holds six more features, each of which relates
several points. A network learns such relations slowly from the counts alone.

A blot is a single checker on a point, which can be hit. A block is a point with two or more checkers of the
other player.
"""

from itertools import product

import numpy as np

from stateworth.array_types import IntArray
from stateworth.games.backgammon.rules import LAST_SLOT, PADDING, POINTS_MASK, ROW_LENGTH, find_slots
from stateworth.runtime.intrinsics import count_set_bits, find_highest_bit, find_lowest_bit
from stateworth.runtime.vectors import compute_greater_mask, load_vector, shift_and_mask, store_vector

_FIRST_INDEX = PADDING + LAST_SLOT + 1
_IS_RACE = _FIRST_INDEX  # Whether the players have passed each other, so that no hit is possible.
_SHOTS = _FIRST_INDEX + 1  # ceil(n / 3), where n of the 36 rolls let the roller hit a blot.
# (n + 3) // 6, where the player's rearmost checker cannot play both dice of n of the 36 rolls.
_ROLLER_BLOCKED = _FIRST_INDEX + 2
_OPPONENT_BLOCKED = _FIRST_INDEX + 3
# The number of blocked entry points if the player has a checker on the bar, and otherwise 0.
_ROLLER_CLOSED = _FIRST_INDEX + 4
_OPPONENT_CLOSED = _FIRST_INDEX + 5

_MAX_DISTANCE = 12
_DISTANCE_MASK = (1 << _MAX_DISTANCE) - 1
_DISTANCE_COUNT = 16  # `_MAX_DISTANCE`, rounded up to whole vector chunks.
_DISTANCES = np.arange(1, _DISTANCE_COUNT + 1, dtype=np.int32)
_ROLLER_HOME_MASK = 0b111111 << 1
_OPPONENT_HOME_MASK = 0b111111 << 19


def _tabulate_features() -> tuple[IntArray, IntArray, IntArray]:
    """Return three tables that are indexed by a bit mask in which bit d - 1 stands for the distance d.

    Returns:
        The feature `_SHOTS` if the mask has the distances to blots, ignoring blocks. The feature
        `_OPPONENT_BLOCKED` if the mask has the distances to blocks. The feature `_ROLLER_BLOCKED` if the
        mask has the distances to blocks in reverse bit order.
    """
    masks = np.arange(1 << _MAX_DISTANCE)
    has_distance = np.zeros((4 * 6 + 1, len(masks)), bool)
    has_distance[1 : _MAX_DISTANCE + 1] = masks >> np.arange(_MAX_DISTANCE)[:, None] & 1
    shot_counts, blocked_counts = np.zeros((2, len(masks)), np.int8)
    for a, b in product(range(1, 7), repeat=2):
        shot_counts += has_distance[[a, 2 * a, 3 * a, 4 * a] if a == b else [a, b, a + b]].any(axis=0)
        blocked_counts += has_distance[a + b] | (has_distance[a] & has_distance[b])
    reversed_masks = (1 << np.arange(_MAX_DISTANCE)) @ has_distance[_MAX_DISTANCE:0:-1]
    blocked_groups = (blocked_counts + 3) // 6
    return (shot_counts + 2) // 3, blocked_groups, blocked_groups[reversed_masks]


_SHOTS_TABLE, _OPPONENT_BLOCKED_TABLE, _ROLLER_BLOCKED_TABLE = _tabulate_features()


def encode_state(state: IntArray, features: IntArray) -> None:
    """Write the features of `state`."""
    opponent, roller = load_vector(state, 0, ROW_LENGTH), load_vector(state, ROW_LENGTH, ROW_LENGTH)
    store_vector(features, 0, opponent)
    store_vector(features, ROW_LENGTH, roller)

    # The masks exclude the checkers that are borne off.
    opponent_slots, roller_slots = find_slots(opponent, 0) & (POINTS_MASK | 1), find_slots(roller, 0) & ~1
    opponent_points, roller_points = (
        find_slots(opponent, 1) & POINTS_MASK,
        find_slots(roller, 1) & POINTS_MASK,
    )
    opponent_rearmost = find_lowest_bit(opponent_slots | 1 << LAST_SLOT)
    roller_rearmost = find_highest_bit(roller_slots | 1)
    features[_IS_RACE] = roller_rearmost < opponent_rearmost

    # A blot in the roller's home board loses little if it is hit, so it does not count.
    blots = opponent_slots & ~opponent_points & POINTS_MASK & ~_ROLLER_HOME_MASK
    hits_by_distance = shift_and_mask(roller_slots, load_vector(_DISTANCES, 0, _DISTANCE_COUNT), blots)
    features[_SHOTS] = _SHOTS_TABLE[compute_greater_mask(hits_by_distance, 0) & _DISTANCE_MASK]

    roller_blocks = (opponent_points << _MAX_DISTANCE >> roller_rearmost) & _DISTANCE_MASK
    opponent_blocks = (roller_points >> 1 >> opponent_rearmost) & _DISTANCE_MASK
    features[_ROLLER_BLOCKED] = _ROLLER_BLOCKED_TABLE[roller_blocks]
    features[_OPPONENT_BLOCKED] = _OPPONENT_BLOCKED_TABLE[opponent_blocks]
    features[_ROLLER_CLOSED] = (roller_slots >> LAST_SLOT) * count_set_bits(
        opponent_points & _OPPONENT_HOME_MASK
    )
    features[_OPPONENT_CLOSED] = (opponent_slots & 1) * count_set_bits(roller_points & _ROLLER_HOME_MASK)
