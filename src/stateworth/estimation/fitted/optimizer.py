"""The update of a value network from its gradient: the penalties, followed by Adam.

The weights of each dense input are one group, and so are certain increments of the embeddings (see
`networks`). A group w has the effect e = sensitivity * |w| on the output, and the penalty

    strength * penalty_unit * h * log(1 + e / h)

`UpdateSettings` defines `sensitivity` and `penalty_unit`. A small effect is shrunk to 0, as by the group
lasso, which removes irrelevant columns. The shrinkage is halved at e = h, so a large effect has little bias.
The constants were chosen on `benchmarks.fitted_values`.
"""

from typing import NamedTuple

import numpy as np

from stateworth.approximation.matmul import add_scaled
from stateworth.approximation.mlp import (
    Network,
    apply_adam_update,
    compute_dot_product,
    create_gradient,
)
from stateworth.array_types import FloatArray
from stateworth.estimation.fitted.networks import EmbeddingLayout

_STEP_SIZE = 0.008
_INCREMENT_STEP_SIZE = 0.0016  # An embedding is a sum of many increments.
_UPDATES_PER_INCREMENT_UPDATE = 16  # The increments far outnumber the other parameters.
# The strength and h of each kind of group.
_INPUT_PENALTY = 3.2, 0.05
_JUMP_PENALTY = 1.9, 1.0
# For K categories, h is in units of K * penalty_unit, the effect that noise alone would have. The gradient of
# an irrelevant column has a norm near `penalty_unit`, so the strength must exceed 1.
_CATEGORY_PENALTY = 1.5, 4.0
_WEIGHT_DECAY = 0.008  # The strength of the L2 penalty on `hidden_weights` and `output_weights`.


class UpdateSettings(NamedTuple):
    """The quantities that change during training.

    Attributes:
        step_size_factor: The multiplier of the step sizes.
        penalty_unit: The standard error of the gradient of the output bias.
        sensitivity: The root mean square norm of d(output) / d(first layer). Its product with `penalty_unit`
            is the standard error of the gradient of one input's weights, if the input is constant in time.
        column_scales: The factor by which that standard error differs for each column. An input that varies
            within an episode is less correlated with the noise that the returns of an episode share.
        warmup_factor: The multiplier, from 0 to 1, of all penalties except the category penalty. That
            penalty has no warmup, because later training does not undo overfitting to the categories.
    """

    step_size_factor: float
    penalty_unit: float
    sensitivity: float
    column_scales: FloatArray
    warmup_factor: float


class Optimizer(NamedTuple):
    """The accumulated gradient, the increments of the embeddings, and Adam's moments."""

    gradient: Network
    moments: FloatArray
    increments: FloatArray  # Flattened.
    increment_gradient: FloatArray  # A flattened view of `gradient.embeddings`.
    increment_moments: FloatArray


def create_optimizer(network: Network) -> Optimizer:
    """Return the initial state for `network`, whose embeddings must be zero."""
    gradient = create_gradient(network)
    return Optimizer(
        gradient=gradient,
        moments=np.zeros((2, len(network.parameters)), np.float32),
        increments=np.zeros(network.embeddings.size, np.float32),
        increment_gradient=gradient.embeddings.reshape(-1),
        increment_moments=np.zeros((2, network.embeddings.size), np.float32),
    )


def update_network(
    network: Network,
    optimizer: Optimizer,
    layout: EmbeddingLayout,
    settings: UpdateSettings,
    update_count: int,
) -> None:
    """Apply update number `update_count`, counted from 1, with the gradient in `optimizer`."""
    gradient = optimizer.gradient
    for row, column_scale in enumerate(settings.column_scales):
        scale = column_scale * settings.warmup_factor
        _add_group_penalty(
            gradient.input_weights[row], network.input_weights[row], _INPUT_PENALTY, scale, settings
        )
    decay = np.float32(_WEIGHT_DECAY * settings.penalty_unit * settings.warmup_factor)
    for row in range(len(network.hidden_weights)):
        add_scaled(gradient.hidden_weights[row], network.hidden_weights[row], decay)
    add_scaled(gradient.output_weights, network.output_weights, decay)
    step_size = _STEP_SIZE * settings.step_size_factor
    apply_adam_update(network.parameters, gradient.parameters, optimizer.moments, step_size, update_count)
    if update_count % _UPDATES_PER_INCREMENT_UPDATE == 0:
        _update_embeddings(
            network, optimizer, layout, settings, update_count // _UPDATES_PER_INCREMENT_UPDATE
        )


def _add_group_penalty(
    gradient: FloatArray,
    weights: FloatArray,
    penalty: tuple[float, float],
    scale: float,
    settings: UpdateSettings,
) -> None:
    """Add `scale` times the gradient of the penalty of the group `weights` to `gradient`."""
    strength, h = penalty
    norm = np.sqrt(compute_dot_product(weights, weights) + 1e-8)
    slope = strength * settings.penalty_unit * settings.sensitivity / (1 + settings.sensitivity * norm / h)
    add_scaled(gradient, weights, np.float32(scale * slope / norm))


def _update_embeddings(
    network: Network,
    optimizer: Optimizer,
    layout: EmbeddingLayout,
    settings: UpdateSettings,
    update_count: int,
) -> None:
    """Update the increments from the accumulated gradient of the embeddings, and recompute the embeddings."""
    increments, gradient = optimizer.increments, optimizer.increment_gradient
    gradient_rows, width = optimizer.gradient.embeddings, network.embeddings.shape[1]
    # The gradient of an increment is the sum of the gradients of its embedding and of all descendants.
    for index in layout.order[::-1]:
        if layout.parent[index]:
            add_scaled(gradient_rows[layout.parent[index]], gradient_rows[index], np.float32(1))
    for group in range(len(layout.group_scale)):
        start, stop = layout.group_offsets[group] * width, layout.group_offsets[group + 1] * width
        scale = layout.group_scale[group] * _UPDATES_PER_INCREMENT_UPDATE
        strength, h = _JUMP_PENALTY
        if stop - start > width:
            strength, h = _CATEGORY_PENALTY
            h *= (stop - start) / width * settings.penalty_unit + 1e-30
        else:
            scale *= settings.warmup_factor
        _add_group_penalty(gradient[start:stop], increments[start:stop], (strength, h), scale, settings)
    step_size = _INCREMENT_STEP_SIZE * settings.step_size_factor
    apply_adam_update(increments, gradient, optimizer.increment_moments, step_size, update_count)
    for index in layout.order:
        embedding, parent = network.embeddings[index], network.embeddings[layout.parent[index]]
        increment = increments[index * width :]
        for unit in range(width):
            embedding[unit] = parent[unit] + increment[unit]
