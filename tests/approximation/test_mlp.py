import numpy as np
import pytest

from stateworth.approximation import mlp
from stateworth.approximation.mlp import apply_adam_update, run_backward_pass, run_forward_pass


@mlp.compile_network_kernel
def run_both_passes(network, batch, gradient):
    run_forward_pass(network, batch)
    run_backward_pass(network, batch, gradient)


def compute_reference_outputs(network, batch):
    def apply_activation(z):
        return z / np.sqrt(1 + z**2)

    embeddings = network.embeddings[batch.embedding_indices].sum(axis=1)
    first = apply_activation(batch.inputs @ network.input_weights + embeddings + network.first_bias)
    second = apply_activation(first @ network.hidden_weights + network.second_bias)
    return second @ network.output_weights + network.output_bias


@pytest.mark.parametrize(("input_count", "width"), [(3, 64), (6, 32)])
def test_gradient_matches_finite_differences(input_count, width):
    rng = np.random.default_rng(0)
    network = mlp.create_network(input_count, 5, width, rng)
    batch, gradient = mlp.create_batch(network, 12, 2), mlp.create_gradient(network)
    for array in (network.parameters, network.embeddings, batch.inputs, batch.output_deltas):
        array[:] = rng.normal(0, 0.4, array.shape)
    batch.embedding_indices[:] = rng.integers(5, size=(12, 2))

    run_both_passes(network, batch, gradient)

    reference = mlp.view_as_network(network.parameters.astype(float), network.embeddings.astype(float))
    np.testing.assert_allclose(batch.outputs, compute_reference_outputs(reference, batch), atol=1e-5)
    for name in ("parameters", "embeddings"):
        array = getattr(reference, name)
        expected = np.zeros(array.shape)
        for index in np.ndindex(array.shape):
            original = array[index]
            for sign in (1, -1):
                array[index] = original + sign * 1e-6
                expected[index] += (
                    sign * batch.output_deltas @ compute_reference_outputs(reference, batch) / 2e-6
                )
            array[index] = original
        np.testing.assert_allclose(getattr(gradient, name), expected, atol=1e-5)


def test_adam_moves_by_step_size_under_constant_gradient():
    parameters, moments = np.zeros(2, np.float32), np.zeros((2, 2), np.float32)
    for update_count in (1, 2, 3):
        gradient = np.array([5, -0.01], np.float32)
        apply_adam_update(parameters, gradient, moments, 0.1, update_count)
    np.testing.assert_allclose(parameters, [-0.3, 0.3], rtol=1e-4)
    assert not gradient.any()
