"""The features x(s) of a linear value function v(s) = w . x(s) (Sutton and Barto, section 9.5).

An encoder is a function that computes the nonzero features of one observation. It runs inside a kernel (a
function compiled by Numba), and may use the arrays `indices` and `values` as the storage of its result.
"""

from collections.abc import Callable
from functools import cache
from math import cos, isfinite, pi
from typing import Literal, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.runtime.jit import Kernel, i64, nonallocating_kernel, u32, u64
from stateworth.runtime.rng import get_random_bits

type BasisKind = Literal["tiles", "hashed-tiles", "fourier", "rows", "identity"]

HASH_TABLE_SIZE = 2**20  # A tile coding with more tiles than this is hashed.
MAX_TILED_DIMENSION_COUNT = 32

_HASH_SHIFT = 64 - (HASH_TABLE_SIZE - 1).bit_length()
_MAX_SCALED_COORDINATE = 1e6  # Keeps the conversion of a coordinate to an integer defined.
# A hashed tiling of more dimensions than this covers only a random subset of them, because a tile in many
# dimensions is rarely revisited. Successive tilings cycle through the subset sizes.
MAX_JOINT_DIMENSION_COUNT = 6
_SUBSET_SIZES = (2, 3, 4, 5, 6)
# Along a dimension with estimated bounds, successive tilings cycle through these multiples of the tile width.
_TILE_WIDTH_RATIOS = (1, 3)


class Features(NamedTuple):
    """The nonzero components of x(s). An index may be repeated, in which case its values add up."""

    indices: IntArray
    values: FloatArray  # Unspecified if `is_binary`.
    is_binary: bool  # Whether every value is 1.


class Basis(NamedTuple):
    """The parameters of an encoder. Each encoder reads only some of the fields."""

    feature_count: int
    max_active_count: int  # The maximum number of nonzero features. For tile coding, the number of tilings.
    resolution: int = 0  # The number of tiles along each dimension, or the order of a Fourier basis.
    # (observation - low) * scale maps the bounds of each dimension to 0 and 1.
    low: FloatArray = np.zeros(0)
    scale: FloatArray = np.zeros(0)
    multipliers: IntArray = np.zeros((0, 0), np.int64)  # The hash's coefficients, by dimension and tiling.
    # For hashed tiles: the number of tiles within the bounds, by dimension and tiling.
    tile_counts: FloatArray = np.zeros((0, 0))
    # A matrix with a row for each state, in compressed sparse row form.
    indptr: IntArray = np.zeros(0, np.uint64)
    column_indices: IntArray = np.zeros(0, np.uint32)
    entries: FloatArray = np.zeros(0)


type Encoder = Callable[[Basis, FloatArray, IntArray, FloatArray], Features]


def get_feature_value(x: Features, position: int) -> float:
    """Return the value of the feature `x.indices[position]`."""
    return 1.0 if x.is_binary else x.values[position]


def encode_tiles(basis: Basis, observation: FloatArray, indices: IntArray, values: FloatArray) -> Features:
    """Select one tile in each tiling (section 9.5.4). An observation is clipped to the bounds.

    With K tilings, tiling k is displaced along dimension d by k (2d + 1) / K tile widths, modulo one width.
    A displaced tiling needs one more tile along each dimension.
    """
    tiling_count = len(indices)
    for tiling in range(tiling_count):
        indices[tiling] = tiling
    for dimension in range(len(observation)):
        # The upper bound belongs to the last tile.
        position_count = basis.resolution * tiling_count
        position = u32(
            _clip_value(
                _scale_coordinate(basis, observation, dimension) * position_count, 0.0, position_count - 1.0
            )
        )
        for tiling in range(tiling_count):
            tile = u32(position + _get_displacement(tiling, tiling_count, dimension)) // u32(tiling_count)
            indices[tiling] = indices[tiling] * (basis.resolution + (tiling_count > 1)) + tile
    return Features(indices, values, True)


def encode_hashed_tiles(
    basis: Basis, observation: FloatArray, indices: IntArray, values: FloatArray
) -> Features:
    """Like `encode_tiles`, but hash the tile's coordinates. The tilings continue beyond the bounds."""
    tiling_count = len(indices)
    for tiling in range(tiling_count):
        key = tiling
        for dimension in range(len(observation)):
            scaled = _scale_coordinate(basis, observation, dimension)
            shifted = (
                _clip_value(scaled, -_MAX_SCALED_COORDINATE, _MAX_SCALED_COORDINATE) + _MAX_SCALED_COORDINATE
            )
            displacement = _get_displacement(tiling, tiling_count, dimension)
            tile = i64(shifted * basis.tile_counts[dimension, tiling] + displacement / tiling_count)
            key += tile * basis.multipliers[dimension, tiling]
        indices[tiling] = get_random_bits(u64(key), 0) >> u64(_HASH_SHIFT)
    return Features(indices, values, True)


def encode_fourier(basis: Basis, observation: FloatArray, indices: IntArray, values: FloatArray) -> Features:
    """Compute cos(pi c . s) for each vector c of integers from 0 to the order (section 9.5.2).

    s is the observation, scaled and clipped to the unit cube.
    """
    values[0] = 0.0
    angle_count = 1
    for dimension in range(len(observation)):
        angle = pi * _clip_value(_scale_coordinate(basis, observation, dimension), 0.0, 1.0)
        for index in range(angle_count * basis.resolution):
            values[angle_count + index] = values[index] + angle
        angle_count *= basis.resolution + 1
    for index in range(angle_count):
        indices[index] = index
        values[index] = cos(values[index])
    return Features(indices, values, False)


def encode_row(basis: Basis, observation: FloatArray, indices: IntArray, values: FloatArray) -> Features:
    """Look up the matrix row whose index is `observation[0]`."""
    row = u32(observation[0])
    start, stop = basis.indptr[row], basis.indptr[row + 1]
    return Features(basis.column_indices[start:stop], basis.entries[start:stop], False)


def encode_identity(basis: Basis, observation: FloatArray, indices: IntArray, values: FloatArray) -> Features:
    """Use the components of `observation` as the features."""
    active_count = 0
    for index, value in enumerate(observation):
        if value:
            indices[active_count], values[active_count] = index, value
            active_count += 1
    return Features(indices[:active_count], values[:active_count], False)


ENCODERS: dict[BasisKind, Encoder] = {
    "tiles": encode_tiles,
    "hashed-tiles": encode_hashed_tiles,
    "fourier": encode_fourier,
    "rows": encode_row,
    "identity": encode_identity,
}


def _scale_coordinate(basis: Basis, observation: FloatArray, dimension: int) -> float:
    return (observation[dimension] - basis.low[dimension]) * basis.scale[dimension]


def _clip_value(value: float, low: float, high: float) -> float:
    """Return `value` clipped to the range from `low` to `high`. NaN becomes `low`."""
    value = value if value > low else low
    return value if value < high else high


def _get_displacement(tiling: int, tiling_count: int, dimension: int) -> int:
    return u32(tiling * (2 * dimension + 1)) % u32(tiling_count)


def count_tiles(dimension_count: int, tiling_count: int, tile_count: int) -> int:
    """Return the number of features of `encode_tiles`."""
    return tiling_count * (tile_count + (tiling_count > 1)) ** dimension_count


def build_basis(
    kind: BasisKind,
    low: FloatArray,
    high: FloatArray,
    resolution: int,
    tiling_count: int,
    is_estimated: BoolArray,
) -> Basis:
    """Return a tile coding or a Fourier basis on the box from `low` to `high`.

    `is_estimated` says for each dimension whether its bounds are only an estimate. Along such a dimension, a
    hashed tile coding uses several tile widths, so that some tilings suit the true range.
    """
    dimension_count = len(low)
    basis = Basis(0, tiling_count, resolution, np.array(low, float), 1 / np.subtract(high, low, dtype=float))
    if kind == "fourier":
        feature_count = (resolution + 1) ** dimension_count
        return basis._replace(feature_count=feature_count, max_active_count=feature_count)
    if kind == "tiles":
        return basis._replace(feature_count=count_tiles(dimension_count, tiling_count, resolution))
    bits = get_random_bits(np.zeros(1, np.uint64), np.arange(dimension_count * tiling_count))
    multipliers = bits.view(np.int64).reshape(dimension_count, tiling_count)
    if dimension_count > MAX_JOINT_DIMENSION_COUNT:
        multipliers *= multipliers.argsort(axis=0).argsort(axis=0) < np.resize(_SUBSET_SIZES, tiling_count)
    tile_counts = resolution / np.where(is_estimated[:, None], np.resize(_TILE_WIDTH_RATIOS, tiling_count), 1)
    return basis._replace(feature_count=HASH_TABLE_SIZE, multipliers=multipliers, tile_counts=tile_counts)


def build_row_basis(matrix: csr_array) -> Basis:
    """Return the basis of `encode_row` for `matrix`, which has a row for each state."""
    return Basis(
        feature_count=matrix.shape[1],
        max_active_count=0,  # `encode_row` needs no storage.
        indptr=matrix.indptr.astype(np.uint64),
        column_indices=matrix.indices.astype(np.uint32),
        entries=matrix.data.astype(float),
    )


def build_feature_matrix(kind: BasisKind, basis: Basis, observations: FloatArray) -> csr_array:
    """Return the features of a tile coding or a Fourier basis, with a row for each of `observations`."""
    indices = np.empty((len(observations), basis.max_active_count), np.uint32)
    values = np.ones(indices.shape)
    _compile_matrix_kernel(kind)(basis, np.ascontiguousarray(observations, float), indices, values)
    indptr = np.arange(len(observations) + 1) * basis.max_active_count
    return csr_array((values.ravel(), indices.ravel(), indptr), (len(observations), basis.feature_count))


@cache
def _compile_matrix_kernel(kind: BasisKind) -> Kernel:
    encode = ENCODERS[kind]

    def encode_rows(basis: Basis, observations: FloatArray, indices: IntArray, values: FloatArray) -> None:
        for row in range(len(observations)):
            encode(basis, observations[row], indices[row], values[row])

    return nonallocating_kernel(encode_rows)


@cache
def compile_evaluation_kernel(kind: BasisKind) -> Kernel:
    """Return the kernel `fill_values(basis, weights, observations, Q)`, which sets Q[row] = x(row) @ weights.

    `weights` has the shape (feature count, action count). The kernel returns the index of the greedy action
    for the last observation, or -1 if a component of that observation is not finite.
    """
    encode = ENCODERS[kind]

    def fill_values(basis: Basis, weights: FloatArray, observations: FloatArray, Q: FloatArray) -> int:
        indices, values = np.empty(basis.max_active_count, np.uint32), np.empty(basis.max_active_count)
        greedy_action = -1
        for row in range(len(observations)):
            x = encode(basis, observations[row], indices, values)
            greedy_action = 0
            for A in range(weights.shape[1]):
                value = 0.0
                for position in range(len(x.indices)):
                    value += weights[x.indices[position], A] * get_feature_value(x, position)
                Q[row, A] = value
                greedy_action = A if value > Q[row, greedy_action] else greedy_action
            for component in observations[row]:
                greedy_action = greedy_action if isfinite(component) else -1
        return greedy_action

    return Kernel(fill_values)
