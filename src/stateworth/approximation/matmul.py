"""A float32 matrix product and sums of vectors, for use inside functions compiled by Numba.

BLAS is no faster on matrices this small, starts threads of its own, and may round a row differently depending
on its position in the matrix. Here each output element is one sum in index order.
"""

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.runtime.jit import u64
from stateworth.runtime.vectors import add_vectors, load_vector, multiply_add_vectors, store_vector

# A tile is the block of the output that stays in registers: 4 vectors of 16 floats.
TILE_ROW_COUNT = 4
TILE_COLUMN_COUNT = 16
WIDTH_MULTIPLE = 32  # A sum of vectors keeps this many floats in registers.


def add_scaled(target: FloatArray, source: FloatArray, scale: float | np.floating) -> None:
    """Compute `target += scale * source` for contiguous vectors whose length is a multiple of 32."""
    for part in range(u64(len(target)) // u64(WIDTH_MULTIPLE)):
        column = part * u64(WIDTH_MULTIPLE)
        addend = load_vector(target, column, WIDTH_MULTIPLE)
        store_vector(
            target,
            column,
            multiply_add_vectors(scale, load_vector(source, column, WIDTH_MULTIPLE), addend),
        )


def sum_selected_rows(target: FloatArray, initial: FloatArray, matrix: FloatArray, indices: IntArray) -> None:
    """Compute `target[:] = initial + matrix[indices].sum(axis=0)`. The row length is a multiple of 32."""
    width = u64(len(target))
    for part in range(width // u64(WIDTH_MULTIPLE)):
        column = part * u64(WIDTH_MULTIPLE)
        total = load_vector(initial, column, WIDTH_MULTIPLE)
        for lookup in range(len(indices)):
            total = add_vectors(
                total, load_vector(matrix, u64(indices[lookup]) * width + column, WIDTH_MULTIPLE)
            )
        store_vector(target, column, total)


def accumulate_product(output: FloatArray, left: FloatArray, right: FloatArray) -> None:
    """Compute `output += left @ right`.

    All arrays are float32. `output` and `right` are C-contiguous, and the shape of `output` is a multiple of
    (`TILE_ROW_COUNT`, `TILE_COLUMN_COUNT`). `left` may be a transposed view.
    """
    width = output.shape[1]
    for row in range(0, output.shape[0], TILE_ROW_COUNT):
        for column in range(0, width, TILE_COLUMN_COUNT):
            start = row * width + column
            total0 = load_vector(output, start, TILE_COLUMN_COUNT)
            total1 = load_vector(output, start + width, TILE_COLUMN_COUNT)
            total2 = load_vector(output, start + 2 * width, TILE_COLUMN_COUNT)
            total3 = load_vector(output, start + 3 * width, TILE_COLUMN_COUNT)
            for inner in range(len(right)):
                vector = load_vector(right, inner * width + column, TILE_COLUMN_COUNT)
                total0 = multiply_add_vectors(left[u64(row), u64(inner)], vector, total0)
                total1 = multiply_add_vectors(left[u64(row + 1), u64(inner)], vector, total1)
                total2 = multiply_add_vectors(left[u64(row + 2), u64(inner)], vector, total2)
                total3 = multiply_add_vectors(left[u64(row + 3), u64(inner)], vector, total3)
            store_vector(output, start, total0)
            store_vector(output, start + width, total1)
            store_vector(output, start + 2 * width, total2)
            store_vector(output, start + 3 * width, total3)
