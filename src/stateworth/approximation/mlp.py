"""A multilayer perceptron with two hidden layers and one output, in float32.

For a row with the dense inputs x and the embedding indices c:

    first = f(x @ input_weights + sum(embeddings[c]) + first_bias)
    second = f(first @ hidden_weights + second_bias)
    output = second @ output_weights + output_bias

The activation f(z) = z / sqrt(1 + z^2) has the shape of tanh, and vectorizes without a math library.
The functions that take a `Batch` are meant to be called from kernels (functions compiled by Numba) that
`compile_network_kernel` creates.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stateworth.approximation.matmul import TILE_ROW_COUNT, accumulate_product, add_scaled, sum_selected_rows
from stateworth.array_types import FloatArray, IntArray
from stateworth.runtime.jit import Kernel
from stateworth.runtime.vectors import allocate_aligned

_ONE = np.float32(1)
_FIRST_MOMENT_DECAY = np.float32(0.9)
_SECOND_MOMENT_DECAY = np.float32(0.99)
_ADAM_EPSILON = np.float32(1e-9)
_GRADIENT_OFFSET = np.float32(1e-15)  # Keeps Adam's moments from decaying to subnormals, which are slow.
_INITIAL_INPUT_SCALE = 0.3  # Small, so that an irrelevant input starts with little effect.


def compile_network_kernel(function: Callable[..., object]) -> Kernel:
    """Decorate `function` as a non-allocating kernel whose sums may be reordered, so that they vectorize."""
    return Kernel(function, allocates=False, fastmath={"reassoc": True, "contract": True, "nsz": True})


class Network(NamedTuple):
    """The parameters of a network, or their gradient. The layers are views of the vector `parameters`."""

    parameters: FloatArray
    input_weights: FloatArray  # (input count rounded up to a multiple of `TILE_ROW_COUNT`, width)
    hidden_weights: FloatArray  # (width, width)
    output_weights: FloatArray
    first_bias: FloatArray
    second_bias: FloatArray
    output_bias: FloatArray  # (1,)
    embeddings: FloatArray  # (embedding count, width). It is not part of `parameters`.


class Batch(NamedTuple):
    """The inputs, activations and deltas of one batch. A delta is d(loss) / d(pre-activation)."""

    inputs: FloatArray
    embedding_indices: IntArray
    first_activations: FloatArray
    first_derivatives: FloatArray
    first_deltas: FloatArray
    second_activations: FloatArray
    second_derivatives: FloatArray
    second_deltas: FloatArray
    outputs: FloatArray
    output_deltas: FloatArray
    transposed_hidden_weights: FloatArray


def count_parameters(input_count: int, width: int) -> int:
    """Return the length of `Network.parameters`."""
    padded_input_count = input_count + -input_count % TILE_ROW_COUNT
    return (padded_input_count + width + 3) * width + 1


def view_as_network(parameters: FloatArray, embeddings: FloatArray) -> Network:
    """Return the network whose layers are views of `parameters`."""
    width = embeddings.shape[1]
    rows = parameters[:-1].reshape(-1, width)
    input_weights, hidden_weights = rows[: -width - 3], rows[-width - 3 : -3]
    return Network(
        parameters, input_weights, hidden_weights, rows[-3], rows[-2], rows[-1], parameters[-1:], embeddings
    )


def create_network(input_count: int, embedding_count: int, width: int, rng: np.random.Generator) -> Network:
    """Return a network with random weights and zero embeddings. `width` must be a multiple of 32."""
    parameters = allocate_aligned((count_parameters(input_count, width),), np.float32)
    network = view_as_network(parameters, allocate_aligned((embedding_count, width), np.float32))
    input_scale = _INITIAL_INPUT_SCALE / np.sqrt(max(input_count, 1))
    network.input_weights[:input_count] = rng.normal(0, input_scale, (input_count, width))
    network.first_bias[:] = rng.normal(0, 0.5, width)
    network.hidden_weights[:] = rng.normal(0, width**-0.5, (width, width))
    network.output_weights[:] = rng.normal(0, width**-0.5, width)
    return network


def create_gradient(network: Network) -> Network:
    """Return zeros in the shape of `network`."""
    return view_as_network(
        *(allocate_aligned(array.shape, np.float32) for array in (network.parameters, network.embeddings))
    )


def create_batch(network: Network, row_count: int, lookup_count: int) -> Batch:
    """Return buffers for `row_count` rows, a multiple of 4, with `lookup_count` embedding indices each."""
    input_count, width = network.input_weights.shape
    return Batch._make(
        [
            np.zeros((row_count, input_count), np.float32),
            np.zeros((row_count, lookup_count), np.uint32),
            *allocate_aligned((6, row_count, width), np.float32),
            *np.zeros((2, row_count), np.float32),
            allocate_aligned((width, width), np.float32),
        ]
    )


def compute_dot_product(left: FloatArray, right: FloatArray) -> np.float32:
    """Return `left @ right` for two vectors."""
    total = np.float32(0)
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


def _apply_activation(activations: FloatArray, derivatives: FloatArray) -> None:
    """Replace `activations` with f(activations), and store the derivative of f in `derivatives`."""
    flat_activations, flat_derivatives = activations.flat, derivatives.flat
    for i in range(activations.size):
        z = flat_activations[i]
        reciprocal = _ONE / np.sqrt(_ONE + z * z)
        flat_activations[i] = z * reciprocal
        flat_derivatives[i] = reciprocal * reciprocal * reciprocal


def run_forward_pass(network: Network, batch: Batch) -> None:
    """Compute the activations and `batch.outputs` from `batch.inputs` and `batch.embedding_indices`."""
    batch.second_activations.fill(0)
    for row in range(len(batch.outputs)):
        sum_selected_rows(
            batch.first_activations[row], network.first_bias, network.embeddings, batch.embedding_indices[row]
        )
        add_scaled(batch.second_activations[row], network.second_bias, _ONE)
    accumulate_product(batch.first_activations, batch.inputs, network.input_weights)
    _apply_activation(batch.first_activations, batch.first_derivatives)
    accumulate_product(batch.second_activations, batch.first_activations, network.hidden_weights)
    _apply_activation(batch.second_activations, batch.second_derivatives)
    for row in range(len(batch.outputs)):
        weighted_sum = compute_dot_product(batch.second_activations[row], network.output_weights)
        batch.outputs[row] = weighted_sum + network.output_bias[0]


def run_backward_pass(network: Network, batch: Batch, gradient: Network) -> None:
    """Add the gradient of `output_deltas @ outputs` to `gradient`, after a forward pass of `batch`."""
    width = len(network.output_weights)
    for row in range(len(batch.outputs)):
        delta = batch.output_deltas[row]
        gradient.output_bias[0] += delta
        add_scaled(gradient.output_weights, batch.second_activations[row], delta)
        for unit in range(width):
            derivative = batch.second_derivatives[row, unit]
            batch.second_deltas[row, unit] = delta * network.output_weights[unit] * derivative
        add_scaled(gradient.second_bias, batch.second_deltas[row], _ONE)
    accumulate_product(gradient.hidden_weights, batch.first_activations.T, batch.second_deltas)
    for source in range(width):
        for unit in range(width):
            batch.transposed_hidden_weights[unit, source] = network.hidden_weights[source, unit]
    batch.first_deltas.fill(0)
    accumulate_product(batch.first_deltas, batch.second_deltas, batch.transposed_hidden_weights)
    for row in range(len(batch.outputs)):
        deltas = batch.first_deltas[row]
        for unit in range(width):
            deltas[unit] *= batch.first_derivatives[row, unit]
        add_scaled(gradient.first_bias, deltas, _ONE)
        for lookup in range(batch.embedding_indices.shape[1]):
            add_scaled(gradient.embeddings[batch.embedding_indices[row, lookup]], deltas, _ONE)
    accumulate_product(gradient.input_weights, batch.inputs.T, batch.first_deltas)


def apply_adam_update(
    parameters: FloatArray, gradient: FloatArray, moments: FloatArray, step_size: float, update_count: int
) -> None:
    """Apply one step of Adam (Kingma and Ba, 2015) to the vector `parameters`, and reset `gradient` to 0.

    Args:
        parameters: Updated in place.
        gradient: The gradient of the loss.
        moments: The moving averages of the gradient and of its square, with shape (2, parameter count).
        step_size: The step size before bias correction.
        update_count: The number of updates so far, including this one.
    """
    correction = np.sqrt(1 - _SECOND_MOMENT_DECAY**update_count) / (1 - _FIRST_MOMENT_DECAY**update_count)
    corrected_step_size = np.float32(step_size * correction)
    means, mean_squares = moments[0], moments[1]
    for i in range(len(parameters)):
        g = gradient[i] + _GRADIENT_OFFSET
        mean = g + _FIRST_MOMENT_DECAY * (means[i] - g)
        mean_square = g * g + _SECOND_MOMENT_DECAY * (mean_squares[i] - g * g)
        parameters[i] -= corrected_step_size * mean / (np.sqrt(mean_square) + _ADAM_EPSILON)
        means[i], mean_squares[i], gradient[i] = mean, mean_square, 0
