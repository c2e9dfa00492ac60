"""The evaluation of a value network on encoded rows, and the layout of its embeddings.

Each code (see `column_encoder`) of each column has an embedding, which is added to the network's first layer.
Training does not update an embedding directly, but its increment:

    embeddings[i] = embeddings[parent[i]] + increments[i]

The parent of a numeric bin is the adjacent bin on the side of the median, so one nonzero increment is a jump
of the value at one knot, like a split of a decision tree. The parent of any other code is embedding 0, which
is always zero.

A bin is *discrete* if most of its rows have one number, such as the month in which a contract ends. The
increment of a discrete bin affects only that bin, which would otherwise need two opposite jumps. The bin's
parent is an *internal* embedding, which no code selects, and which replaces the bin in the chain of parents.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stateworth.approximation.column_encoder import (
    DENSE_RESOLUTION,
    MAX_CATEGORY_COUNT,
    CategoricalColumn,
    ColumnEncoder,
    EncodedRows,
)
from stateworth.approximation.mlp import (
    Batch,
    Network,
    compile_network_kernel,
    create_batch,
    run_forward_pass,
)
from stateworth.array_types import FloatArray, IntArray
from stateworth.estimation.fitted.return_scale import ReturnScale, convert_output_to_value
from stateworth.estimation.fitted.small_samples import compute_code_leverage, count_code_clusters
from stateworth.estimation.fitted.transitions import Transitions
from stateworth.runtime.jit import u64
from stateworth.runtime.parallel import raise_if_cancelled

_PREDICTION_BATCH_SIZE = 64  # The activations of one batch fit in the level 1 cache.
_MAX_ROWS_PER_CALL = 1 << 18
_MIN_INDICATOR_VARIANCE = 0.02  # Otherwise a jump that affects a few rows would have almost no penalty.
# Without a larger penalty, a network memorizes the returns of categories that occur in few clusters.
_LEVERAGE_PENALTY = 3


class EmbeddingLayout(NamedTuple):
    """The parents of the embeddings, and the groups of increments that are penalized together.

    Attributes:
        code_offsets: The embedding index of code 0 of each column, followed by the index of the first
            internal embedding.
        parent: The parent of each embedding.
        order: The embeddings other than 0, each after its parent.
        group_offsets: Group g is the increments `group_offsets[g]:group_offsets[g + 1]`. A group is either
            all codes of a categorical column, or one embedding of a numeric column.
        group_scale: The multiplier of each group's penalty. For a numeric column, it is the standard
            deviation of the group's indicator input. For a categorical column, it grows with the leverage
            (see `compute_code_leverage`).
    """

    code_offsets: IntArray
    parent: IntArray
    order: IntArray
    group_offsets: IntArray
    group_scale: FloatArray


def compute_code_offsets(encoder: ColumnEncoder) -> IntArray:
    """Return the embedding index of code 0 of each column, followed by the index after the last code."""
    return np.cumsum([1, *(column.code_count for column in encoder.columns)])


def build_embedding_layout(
    encoder: ColumnEncoder, encoded: EncodedRows, transitions: Transitions
) -> EmbeddingLayout:
    """Return the layout for the columns of `encoder`, given the training rows and their steps."""
    code_offsets = compute_code_offsets(encoder)
    parent = np.zeros(code_offsets[-1], np.int64)
    order: list[int] = []
    group_offsets: list[int] = []
    group_scale: list[float] = []
    internal_scale: list[float] = []
    for index, column in enumerate(encoder.columns):
        start, stop = code_offsets[index : index + 2]
        if isinstance(column, CategoricalColumn):
            order += range(start, stop)
            group_offsets.append(start)
            cluster_counts = count_code_clusters(transitions, encoded, index, column.code_count)
            leverage = compute_code_leverage(cluster_counts[: MAX_CATEGORY_COUNT + 1])
            group_scale.append(1 + _LEVERAGE_PENALTY * leverage)
            continue
        codes = encoded.codes[:, index]
        counts = np.bincount(codes, minlength=stop - start)
        frequency = counts / len(codes)
        cumulative = np.cumsum(frequency[1:])
        median_code = 1 + int(np.searchsorted(cumulative, cumulative[-1] / 2))
        # The fraction of the rows that each jump affects.
        fraction = np.append(
            frequency[0], np.minimum(cumulative, cumulative[-1] - cumulative + frequency[1:])
        )
        fraction[median_code] = 0.5
        scale = _compute_indicator_std(fraction)

        # The increment of a discrete bin affects only that bin, so an internal embedding holds its jump.
        knot_inputs = np.append(np.nan, np.rint(column.knot_inputs / DENSE_RESOLUTION)).astype(np.float32)
        is_at_knot = encoded.dense[:, index] == knot_inputs[codes]
        discrete_codes = np.flatnonzero(2 * np.bincount(codes[is_at_knot], minlength=len(counts)) > counts)
        jumps = np.arange(start, stop)
        jumps[discrete_codes] = len(parent) + np.arange(len(discrete_codes))
        parent = np.append(parent, np.zeros_like(discrete_codes))
        parent[jumps[1:median_code]], parent[jumps[median_code + 1 :]] = (
            jumps[2 : median_code + 1],
            jumps[median_code:-1],
        )
        parent[start + discrete_codes] = jumps[discrete_codes]
        order += [*jumps[median_code::-1], *jumps[median_code + 1 :], *(start + discrete_codes)]
        internal_scale += scale[discrete_codes].tolist()
        scale[discrete_codes] = _compute_indicator_std(frequency[discrete_codes])
        group_offsets += range(start, stop)
        group_scale += scale.tolist()
    group_offsets += range(code_offsets[-1], len(parent) + 1)
    return EmbeddingLayout(
        code_offsets, parent, np.array(order), np.array(group_offsets), np.array(group_scale + internal_scale)
    )


def _compute_indicator_std(fraction: FloatArray) -> FloatArray:
    """Return the standard deviation of an indicator that is 1 in `fraction` of the rows."""
    return np.sqrt(np.maximum(fraction * (1 - fraction), _MIN_INDICATOR_VARIANCE))


def load_row(batch: Batch, position: int, encoded: EncodedRows, code_offsets: IntArray, row: int) -> None:
    """Copy the inputs of `row` to `position` in `batch`."""
    dense, codes = encoded.dense[u64(row)], encoded.codes[u64(row)]
    inputs, indices = batch.inputs[u64(position)], batch.embedding_indices[u64(position)]
    for column in range(len(dense)):
        inputs[column] = np.float32(dense[column]) * DENSE_RESOLUTION
    for column in range(len(codes)):
        indices[column] = code_offsets[column] + codes[column]


@compile_network_kernel
def write_values(
    network: Network,
    batch: Batch,
    encoded: EncodedRows,
    code_offsets: IntArray,
    return_scale: ReturnScale,
    rows: IntArray,
    values: FloatArray,
) -> None:
    """Set `values[row]` to the network's value for each of `rows`."""
    batch_size = len(batch.outputs)
    for start in range(0, len(rows), batch_size):
        batch_rows = rows[start : start + batch_size]
        for position in range(len(batch_rows)):
            load_row(batch, position, encoded, code_offsets, batch_rows[position])
        run_forward_pass(network, batch)
        for position in range(len(batch_rows)):
            value = convert_output_to_value(batch.outputs[position], return_scale)
            values[batch_rows[position]] = min(max(value, return_scale.min_value), return_scale.max_value)


@dataclass(frozen=True)
class NetworkPredictor:
    """A trained network, with the embedding offsets of its inputs and the scale of its output."""

    network: Network
    code_offsets: IntArray
    return_scale: ReturnScale

    def predict(self, encoded: EncodedRows) -> FloatArray:
        """Return the value of each row of `encoded`."""
        row_count, column_count = encoded.codes.shape
        values = np.empty(row_count)
        batch = create_batch(self.network, _PREDICTION_BATCH_SIZE, column_count)
        for start in range(0, row_count, _MAX_ROWS_PER_CALL):
            raise_if_cancelled()
            rows = np.arange(start, min(start + _MAX_ROWS_PER_CALL, row_count), dtype=np.int32)
            write_values(self.network, batch, encoded, self.code_offsets, self.return_scale, rows, values)
        return values
