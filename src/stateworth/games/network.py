"""A neural network with one hidden layer, trained by online gradient descent as in TD-Gammon.

Each feature f of a state is a category x_f with the embedding E[f, x_f], where E[f, 0] is zero. For the
outcomes r_0 < ... < r_K of the game:

    h = max(b + sum_f E[f, x_f], 0)
    P(result >= r_k) = sigmoid(h @ U_k + c_k), for k = 1 to K

Output k is 2 P(result >= r_k) - 1, and the loss is the cross-entropy. The pre-activation is
b + sum_f E[f, x_f]. The afterstates of one state share most features, so each pre-activation is computed
incrementally from the previous afterstate's: for each changed feature, the new embedding is added and the old
embedding is subtracted. A SIMD comparison finds the changed features, so a game need not report them.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.games.game import MAX_HIDDEN_UNIT_COUNT, Game
from stateworth.games.value_function import KernelFunctions, StepSize
from stateworth.runtime.intrinsics import find_lowest_bit, select_branchless
from stateworth.runtime.jit import u64
from stateworth.runtime.vectors import (
    Vector,
    add_vectors,
    allocate_aligned,
    compute_unequal_mask,
    divide_vectors,
    load_vector,
    multiply_add_vectors,
    multiply_vectors,
    select_maximum,
    select_minimum,
    store_vector,
    subtract_vectors,
    sum_chunk,
    sum_chunk_products,
    zero_unless_greater,
)

_CHUNK_LENGTH = 8  # The floats in a chunk of `runtime.vectors`. Padding units keep zero weights.
_BLOCK_LENGTH = 64  # The number of features in a block, which has one 64-bit change mask.
_INITIAL_WEIGHT_SD = 0.1
_INITIAL_INCREMENT_RATIO = 0.5  # sd(E[f, x + 1] - E[f, x]) / sd(E[f, 1]), for x >= 1.
_OUTPUT_STEP_SIZE_RATIO = np.float32(0.3)  # Output layer step size / hidden layer step size.
_MAX_LOGIT = np.float32(20)  # Within this range, the approximation of the sigmoid is increasing.
_MIN_SLOPE = np.float32(1e-6)  # A floor on d(output) / d(logit), so that saturated outputs still rank moves.
_ZERO, _ONE, _TWO = np.float32(0), np.float32(1), np.float32(2)


class _KernelData(NamedTuple):
    weights: FloatArray  # The rows are zeros, E[:, 1], E[:, 2], ..., b, U_1, ..., U_K, and c with padding.
    feature_rows: IntArray  # Row 0 is zero, and row i + 1 encodes state i.
    features: IntArray  # A flat view of `feature_rows`.
    change_masks: IntArray  # By state and block: the mask of features that differ from the previous state.
    hidden_buffer: FloatArray  # Temporary storage for one vector of the hidden layer's length.
    products: FloatArray  # By state: one chunk of partial sums.
    outputs: FloatArray  # The outputs of one state, padded to one chunk.
    initial_step_size: float


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _convert_logits_to_outputs(z: Vector) -> Vector:
    """Return 2 sigmoid(z) - 1 = (e^z - 1) / (e^z + 1), with e^z replaced by ((1 + z/32) / (1 - z/32))^16.

    Unlike `math.exp`, this needs no function call, which would spill the vector registers.
    """
    fraction = multiply_vectors(
        select_minimum(select_maximum(z, -_MAX_LOGIT), _MAX_LOGIT), np.float32(1 / 32)
    )
    numerator, denominator = add_vectors(_ONE, fraction), subtract_vectors(_ONE, fraction)
    for _ in range(4):
        numerator, denominator = (
            multiply_vectors(numerator, numerator),
            multiply_vectors(denominator, denominator),
        )
    return divide_vectors(subtract_vectors(numerator, denominator), add_vectors(numerator, denominator))


class Network:
    """The `ValueFunction` of a game that has features. Its weights are initially zero."""

    def __init__(self, game: Game, hidden_unit_count: int) -> None:
        self.game, self.hidden_unit_count = game, hidden_unit_count
        row_count = game.feature_count * game.max_feature + len(game.outcomes) + 2
        self.weights = allocate_aligned((row_count, _round_up(hidden_unit_count, _CHUNK_LENGTH)), np.float32)

    @classmethod
    def create_random(cls, game: Game, hidden_unit_count: int, key: int) -> Self:
        """Return a network whose weights are drawn from the random stream `key`."""
        network = cls(game, hidden_unit_count)
        weights = np.random.default_rng(key).normal(
            0, _INITIAL_WEIGHT_SD, (len(network.weights) - 2, hidden_unit_count)
        )
        # Adjacent values of a feature, such as 4 and 5 checkers, start with similar embeddings.
        embeddings = weights[: -len(game.outcomes)].reshape(
            game.max_feature, game.feature_count, hidden_unit_count
        )
        embeddings[1:] *= _INITIAL_INCREMENT_RATIO
        embeddings[:] = embeddings.cumsum(axis=0)
        network.weights[1:-1, :hidden_unit_count] = weights
        return network

    @property
    def output_weights(self) -> FloatArray:
        return np.diff(self.game.outcomes) / 2

    @property
    def description(self) -> str:
        return f"a network of {self.hidden_unit_count:,} hidden units"

    def get_kernel_data(self, step_size: StepSize, update_count: int = 0) -> tuple[object, ...]:
        feature_count = _round_up(self.game.feature_count, _BLOCK_LENGTH)
        features = allocate_aligned((self.game.max_afterstates + 1, feature_count), np.int8)
        return _KernelData(
            self.weights,
            features,
            features.ravel(),
            np.empty(features.size // _BLOCK_LENGTH, np.int64),
            allocate_aligned(self.weights.shape[1:], np.float32),
            allocate_aligned((len(features), _CHUNK_LENGTH), np.float32),
            allocate_aligned((_CHUNK_LENGTH,), np.float32),
            step_size.scale,
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        output_biases = self.weights[-1, : len(self.output_weights)]
        return {"weights": self.weights[1:-1, : self.hidden_unit_count], "output_biases": output_biases}

    @classmethod
    def from_arrays(cls, game: Game, arrays: Mapping[str, np.ndarray]) -> Self:
        if game.encode_state is None or not 0 < arrays["weights"].shape[1] <= MAX_HIDDEN_UNIT_COUNT:
            raise ValueError(f"{game.name} has no network of this size")
        network = cls(game, arrays["weights"].shape[1])
        for name, view in network.to_arrays().items():
            if arrays[name].shape != view.shape or not np.isfinite(arrays[name]).all():
                raise ValueError(f"the {name} must be finite and have the shape {view.shape}")
            view[:] = arrays[name]
        return network

    @staticmethod
    def build_kernel_functions(game: Game, hidden_unit_count: int) -> KernelFunctions:
        return _build_kernel_functions(game, _round_up(hidden_unit_count, _CHUNK_LENGTH))


def _build_kernel_functions(game: Game, width: int) -> KernelFunctions:
    """Return the functions for hidden vectors of length `width`. The closures make every size a constant."""
    encode_state, outcomes = game.encode_state, np.array(game.outcomes)
    assert encode_state is not None
    feature_count, max_feature = game.feature_count, game.max_feature
    block_count = -(-feature_count // _BLOCK_LENGTH)
    padded_count = block_count * _BLOCK_LENGTH
    output_count = len(outcomes) - 1
    output_weights = np.diff(outcomes).astype(np.float32) / 2
    zeros = np.zeros(width, np.float32)
    bias_offset = (1 + feature_count * max_feature) * width
    output_offset = bias_offset + width
    output_bias_offset = output_offset + output_count * width

    def encode_states(data: _KernelData, states: IntArray, count: int) -> None:
        """Encode `count` states, and find the features in which each differs from the previous state."""
        features = data.features
        for index in range(count):
            start = (index + 1) * padded_count
            store_vector(features, start, load_vector(features, 0, padded_count))
            encode_state(states[u64(index)], data.feature_rows[u64(index + 1)][:feature_count])
        invalid_mask = 0
        for block in range(count * block_count):  # A separate loop avoids store-forwarding stalls.
            current = load_vector(features, padded_count + block * _BLOCK_LENGTH, _BLOCK_LENGTH)
            previous = load_vector(features, block * _BLOCK_LENGTH, _BLOCK_LENGTH)
            data.change_masks[u64(block)] = compute_unequal_mask(current, previous)
            invalid_mask |= compute_unequal_mask(
                current, select_minimum(select_maximum(current, 0), max_feature)
            )
        if invalid_mask:
            raise InputError("`encode_state` must write integers from 0 to the game's `max_feature`.")

    def get_embedding_offset(feature: int, value: int) -> int:
        """Return the offset in the weights of E[feature, value]. All zero embeddings share one row."""
        feature_offset = select_branchless(value != 0, (feature + 1 - feature_count) * width, 0)
        return value * (feature_count * width) + feature_offset

    def compute_preactivation(data: _KernelData) -> Vector:
        """Return the pre-activation of the first encoded state."""
        preactivation = load_vector(data.weights, bias_offset, width)
        for block in range(block_count):
            mask = data.change_masks[block]
            while mask:
                feature = block * _BLOCK_LENGTH + find_lowest_bit(mask)
                mask &= mask - 1
                offset = get_embedding_offset(feature, data.features[u64(padded_count + feature)])
                preactivation = add_vectors(preactivation, load_vector(data.weights, offset, width))
        return preactivation

    def update_preactivation(data: _KernelData, index: int, preactivation: Vector) -> Vector:
        """Return the pre-activation of encoded state `index`, given `preactivation` of state `index - 1`."""
        for block in range(block_count):
            mask = data.change_masks[u64(index * block_count + block)]
            while mask:
                feature = block * _BLOCK_LENGTH + find_lowest_bit(mask)
                mask &= mask - 1
                previous = index * padded_count + feature
                old_offset = get_embedding_offset(feature, data.features[u64(previous)])
                new_offset = get_embedding_offset(feature, data.features[u64(previous + padded_count)])
                preactivation = add_vectors(preactivation, load_vector(data.weights, new_offset, width))
                preactivation = subtract_vectors(preactivation, load_vector(data.weights, old_offset, width))
        return preactivation

    def load_output_row(data: _KernelData, output: int) -> Vector:
        return load_vector(data.weights, output_offset + output * width, width)

    def compute_outputs(data: _KernelData, activation: Vector) -> None:
        """Write the outputs to `data.outputs`."""
        for output in range(output_count):
            data.outputs[output] = sum_chunk(sum_chunk_products(activation, load_output_row(data, output)))
        biases = load_vector(data.weights, output_bias_offset, _CHUNK_LENGTH)
        store_vector(
            data.outputs,
            0,
            _convert_logits_to_outputs(add_vectors(load_vector(data.outputs, 0, _CHUNK_LENGTH), biases)),
        )

    def evaluate_states(data: _KernelData, states: IntArray, count: int, outputs: FloatArray) -> None:
        encode_states(data, states, count)
        preactivation = compute_preactivation(data)
        for index in range(count):
            if index:
                preactivation = update_preactivation(data, index, preactivation)
            compute_outputs(data, select_maximum(preactivation, _ZERO))
            for output in range(output_count):
                outputs[index, output] = data.outputs[output]

    def score_states(data: _KernelData, states: IntArray, count: int, scores: FloatArray) -> None:
        """Linearize the output layer at the first state, so that each other state costs one dot product."""
        encode_states(data, states, count)
        preactivation = compute_preactivation(data)
        compute_outputs(data, select_maximum(preactivation, _ZERO))
        value, gradient = _ZERO, load_vector(zeros, 0, width)
        for output in range(output_count):
            y = data.outputs[output]
            value += output_weights[output] * y
            slope = output_weights[output] * max((_ONE - y * y) / _TWO, _MIN_SLOPE)
            gradient = multiply_add_vectors(slope, load_output_row(data, output), gradient)
        store_vector(data.hidden_buffer, 0, gradient)  # Frees the registers for the pre-activation.
        for index in range(count):
            if index:
                preactivation = update_preactivation(data, index, preactivation)
            products = sum_chunk_products(
                select_maximum(preactivation, _ZERO), load_vector(data.hidden_buffer, 0, width)
            )
            store_vector(data.products, index * _CHUNK_LENGTH, products)
        intercept = value - sum_chunk(load_vector(data.products, 0, _CHUNK_LENGTH))
        for index in range(count):  # A separate loop lets the processor pipeline the horizontal sums.
            products = load_vector(data.products, index * _CHUNK_LENGTH, _CHUNK_LENGTH)
            scores[u64(index)] = intercept + sum_chunk(products)

    def update_state(
        data: _KernelData,
        states: IntArray,
        target: FloatArray,
        outputs: FloatArray,
        completed_fraction: float,
    ) -> None:
        weights, step_size = data.weights, np.float32(data.initial_step_size * (1 - completed_fraction))
        encode_states(data, states, 1)
        activation = select_maximum(compute_preactivation(data), _ZERO)
        compute_outputs(data, activation)
        store_vector(data.hidden_buffer, 0, activation)
        delta = load_vector(zeros, 0, width)
        for output in range(output_count):
            outputs[output] = data.outputs[output]
            error = step_size * (target[output] - data.outputs[output]) / _TWO
            delta = multiply_add_vectors(error, load_output_row(data, output), delta)
            weights.flat[output_bias_offset + output] += _OUTPUT_STEP_SIZE_RATIO * error
            activation = load_vector(data.hidden_buffer, 0, width)
            row = multiply_add_vectors(
                _OUTPUT_STEP_SIZE_RATIO * error, activation, load_output_row(data, output)
            )
            store_vector(weights, output_offset + output * width, row)
        delta = zero_unless_greater(delta, load_vector(data.hidden_buffer, 0, width), _ZERO)
        store_vector(weights, bias_offset, add_vectors(load_vector(weights, bias_offset, width), delta))
        for block in range(block_count):
            mask = data.change_masks[block]
            while mask:
                feature = block * _BLOCK_LENGTH + find_lowest_bit(mask)
                mask &= mask - 1
                offset = get_embedding_offset(feature, data.features[u64(padded_count + feature)])
                store_vector(weights, offset, add_vectors(load_vector(weights, offset, width), delta))

    def encode_result(result: float, outputs: FloatArray) -> None:
        if not outcomes[0] <= result <= outcomes[output_count]:
            raise InputError("`get_result` returned a result outside the range of the game's `outcomes`.")
        for output in range(output_count):
            fraction = (result - outcomes[output]) / (outcomes[output + 1] - outcomes[output])
            outputs[output] = 2 * min(max(fraction, 0.0), 1.0) - 1

    return KernelFunctions(evaluate_states, score_states, update_state, encode_result)
