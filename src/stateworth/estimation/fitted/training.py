"""The training of one network by semi-gradient descent on lambda-returns.

Training proceeds in blocks. A block is a random set of segments (runs of steps of one episode). Its
lambda-returns are computed from the current network, and then its steps are visited once in random batches.

The loss is the squared error, or the cross-entropy for a bounded outcome. The penalties (see `optimizer`) are
proportional to the standard error of the gradient, which is measured from the residuals. They therefore adapt
to the size of the log, to the correlation within episodes and to lambda, and need no hyperparameter search.
"""

from typing import NamedTuple

import numpy as np

from stateworth.approximation import mlp
from stateworth.approximation.column_encoder import DENSE_RESOLUTION, EncodedRows
from stateworth.approximation.mlp import (
    Batch,
    Network,
    compile_network_kernel,
    compute_dot_product,
    run_backward_pass,
    run_forward_pass,
)
from stateworth.array_types import FloatArray, IntArray
from stateworth.estimation.fitted.networks import EmbeddingLayout, NetworkPredictor, load_row, write_values
from stateworth.estimation.fitted.optimizer import Optimizer, UpdateSettings, create_optimizer, update_network
from stateworth.estimation.fitted.return_scale import ReturnScale, convert_output_to_value
from stateworth.estimation.fitted.transitions import (
    MAX_SEGMENT_LENGTH,
    Transitions,
    compute_step_mean,
    sum_by_segment,
    write_segment_returns,
)
from stateworth.progress import ProgressCallback
from stateworth.runtime.jit import nonallocating_kernel
from stateworth.runtime.parallel import raise_if_cancelled

_WIDTH = 32
_BATCH_SIZE = 128
_BLOCK_SIZE = 2048  # The number of steps in a block that are trained on.
_BATCHES_PER_BLOCK = _BLOCK_SIZE // _BATCH_SIZE
# A network trains on `_BLOCK_COUNT` blocks if the log's step count is in the typical range. Fewer blocks
# leave optimization noise that is larger than the sampling error.
_BLOCK_COUNT, _MIN_TYPICAL_STEP_COUNT, _MAX_TYPICAL_STEP_COUNT = 500, 20_000, 60_000
_MIN_BLOCK_COUNT = 150
_WARMUP_FRACTION = 0.2  # The penalties increase from 0 during this fraction of the blocks.
_MIN_COLUMN_SCALE = 0.3  # See `UpdateSettings.column_scales`.
_MIN_AVERAGING_RATE = 0.1  # For the moving averages that determine the penalties, per block.


class TrainingData(NamedTuple):
    """The training inputs that the networks of all folds and all lambdas share.

    Attributes:
        transitions: The steps.
        encoded: The encoded feature rows.
        layout: The layout of the embeddings.
        return_scale: The map from outputs to values.
        segment_returns: The return of the first step of each segment, with a constant value after truncation.
    """

    transitions: Transitions
    encoded: EncodedRows
    layout: EmbeddingLayout
    return_scale: ReturnScale
    segment_returns: FloatArray


class _Block(NamedTuple):
    """The row, the lambda-return and the weight of each step of a block, and sums of its residuals.

    The *score* of an input x in a segment is the sum of x * residual. `scores` holds the current segment's
    score for each dense input, followed by the score for x = 1. `squared_scores` holds the weighted sum of
    `scores**2` over the segments.
    """

    rows: IntArray
    targets: FloatArray
    weights: FloatArray
    scores: FloatArray
    squared_scores: FloatArray


def count_blocks(transitions: Transitions) -> int:
    """Return the number of blocks for one network. It grows at most as the square root of the step count."""
    step_count = len(transitions.row)
    relative_size = step_count / min(max(step_count, _MIN_TYPICAL_STEP_COUNT), _MAX_TYPICAL_STEP_COUNT)
    return max(int(_BLOCK_COUNT * relative_size**0.5), _MIN_BLOCK_COUNT)


def train_network(
    data: TrainingData, lambda_: float, rng: np.random.Generator, report_progress: ProgressCallback
) -> NetworkPredictor:
    """Train a network on the segments with a positive weight, and report each block to `report_progress`."""
    transitions, encoded, layout, return_scale, _ = data
    row_count, column_count = encoded.codes.shape
    network = mlp.create_network(column_count, len(layout.parent), _WIDTH, rng)
    if return_scale.is_logistic:
        odds = (return_scale.mean - return_scale.min_return) / (return_scale.max_return - return_scale.mean)
        network.output_bias[0] = np.log(odds)
    batch, optimizer = mlp.create_batch(network, _BATCH_SIZE, column_count), create_optimizer(network)
    capacity = _BLOCK_SIZE + MAX_SEGMENT_LENGTH
    block = _Block(np.zeros(capacity, np.int32), *np.zeros((2, capacity)), *np.zeros((2, column_count + 1)))
    value_rows, values = np.zeros(2 * capacity, np.int32), np.zeros(row_count)
    segment_returns = data.segment_returns.copy()

    segments = np.flatnonzero(transitions.weight)
    lengths = np.diff(transitions.offsets)[segments]
    step_weights = transitions.weight[segments] * lengths
    total_weight = step_weights.sum()
    mean_weight = total_weight / lengths.sum()
    # A frequency weight counts independent copies, so it increases the effective sample size. Any other
    # weight scales the noise too, so it does not.
    copy_weights = np.where(transitions.copy_count[transitions.cluster] > 1, 1, transitions.weight)
    effective_count = total_weight / np.average(copy_weights[segments], weights=step_weights)
    variance_factor = _estimate_design_effect(data) / effective_count / return_scale.scale**2
    block_count, queue = count_blocks(transitions), segments[:0]
    score_variances, sensitivity = np.zeros(column_count + 1), 0.0
    for block_index in range(block_count):
        raise_if_cancelled()
        if len(queue) < _BLOCK_SIZE:
            epochs = np.tile(segments, (-(-_BLOCK_SIZE // len(segments)), 1))
            queue = np.append(queue, rng.permuted(epochs, axis=1))
        segment_count, value_count = _select_segments(transitions, queue, value_rows)
        write_values(
            network, batch, encoded, layout.code_offsets, return_scale, value_rows[:value_count], values
        )
        step_count = _fill_block(data, queue[:segment_count], values, float(lambda_), segment_returns, block)
        queue = queue[segment_count:]
        block.weights[:step_count] /= mean_weight * _BATCH_SIZE
        averaging_rate = max(_MIN_AVERAGING_RATE, 1 / (block_index + 1))
        block_variances = block.squared_scores / (mean_weight * step_count)
        score_variances += averaging_rate * (block_variances - score_variances)
        completed_fraction = block_index / block_count
        standard_error = np.sqrt(score_variances[-1] * variance_factor)
        variance_ratios = score_variances[:-1] / (score_variances[-1] or 1)
        column_scales = np.where(variance_ratios > 0, np.sqrt(variance_ratios).clip(_MIN_COLUMN_SCALE, 1), 1)
        warmup_factor = min(1.0, completed_fraction / _WARMUP_FRACTION)
        settings = UpdateSettings(
            1 - completed_fraction, standard_error, sensitivity, column_scales, warmup_factor
        )
        order, update_count = rng.permutation(step_count), block_index * _BATCHES_PER_BLOCK
        block_sensitivity = _train_on_block(
            network, batch, optimizer, data, block, order, settings, update_count
        )
        sensitivity += _MIN_AVERAGING_RATE * (block_sensitivity - sensitivity)
        report_progress(1)
    network = network._replace(embeddings=network.embeddings[: layout.code_offsets[-1]])
    return NetworkPredictor(network, layout.code_offsets, return_scale)


def _estimate_design_effect(data: TrainingData) -> float:
    """Return the factor by which correlation within clusters increases the variance of a sum over segments.

    It is measured on the TD errors of the constant model.
    """
    transitions = data.transitions
    td_errors = transitions.reward + (transitions.discount - 1) * data.return_scale.mean
    sums = transitions.weight * sum_by_segment(
        transitions, td_errors - compute_step_mean(transitions, td_errors)
    )
    segment_variance = np.square(sums).sum()
    cluster_variance = np.square(np.bincount(transitions.cluster, sums)).sum()
    return max(cluster_variance / segment_variance, 1.0) if segment_variance > 0 else 1.0


@nonallocating_kernel
def _select_segments(transitions: Transitions, queue: IntArray, value_rows: IntArray) -> tuple[int, int]:
    """Take a block from the start of `queue`, and write its rows and next rows to `value_rows`.

    Returns:
        The number of segments in the block, and the number of rows written.
    """
    segment_count = step_count = value_count = 0
    while step_count < _BLOCK_SIZE:
        segment = queue[segment_count]
        for step in range(transitions.offsets[segment], transitions.offsets[segment + 1]):
            for row in (transitions.row[step], transitions.next_row[step]):
                if value_count == 0 or value_rows[value_count - 1] != row:
                    value_rows[value_count] = row
                    value_count += 1
            step_count += 1
        segment_count += 1
    return segment_count, value_count


@nonallocating_kernel
def _fill_block(
    data: TrainingData,
    segments: IntArray,
    values: FloatArray,
    lambda_: float,
    segment_returns: FloatArray,
    block: _Block,
) -> int:
    """Write the steps of `segments` to `block`, and return their number."""
    transitions, step_count = data.transitions, 0
    block.squared_scores.fill(0)
    for segment in segments:
        write_segment_returns(
            transitions, segment, values, lambda_, segment_returns, block.targets[step_count:]
        )
        block.scores.fill(0)
        for step in range(transitions.offsets[segment], transitions.offsets[segment + 1]):
            row = transitions.row[step]
            block.rows[step_count], block.weights[step_count] = row, transitions.weight[segment]
            residual, dense = block.targets[step_count] - values[row], data.encoded.dense[row]
            for column in range(len(dense)):
                block.scores[column] += residual * DENSE_RESOLUTION * dense[column]
            block.scores[-1] += residual
            step_count += 1
        for column in range(len(block.scores)):
            block.squared_scores[column] += transitions.weight[segment] * block.scores[column] ** 2
    return step_count


@compile_network_kernel
def _train_on_block(
    network: Network,
    batch: Batch,
    optimizer: Optimizer,
    data: TrainingData,
    block: _Block,
    order: IntArray,
    settings: UpdateSettings,
    update_count: int,
) -> float:
    """Update `network` on the first `_BLOCK_SIZE` steps in `order`, after `update_count` earlier updates.

    Returns:
        The sensitivity (see `UpdateSettings`) on the last batch.
    """
    for batch_index in range(_BATCHES_PER_BLOCK):
        steps = order[batch_index * _BATCH_SIZE :]
        for position in range(_BATCH_SIZE):
            load_row(batch, position, data.encoded, data.layout.code_offsets, block.rows[steps[position]])
        run_forward_pass(network, batch)
        for position in range(_BATCH_SIZE):
            step = steps[position]
            error = convert_output_to_value(batch.outputs[position], data.return_scale) - block.targets[step]
            batch.output_deltas[position] = block.weights[step] * error / data.return_scale.scale
        run_backward_pass(network, batch, optimizer.gradient)
        update_network(network, optimizer, data.layout, settings, update_count + batch_index + 1)
    squared_norm = np.float32(0)
    for position in range(_BATCH_SIZE):
        squared_norm += compute_dot_product(batch.first_deltas[position], batch.first_deltas[position])
    return np.sqrt(squared_norm / (compute_dot_product(batch.output_deltas, batch.output_deltas) + 1e-30))
