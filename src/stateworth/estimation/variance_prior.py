"""Shrinkage of each node's residual moments toward the pooled moments of its group.

The sum of squared residuals underestimates the variance if a state has few episodes, or if rewards are rare.
So each node gets m pseudo-episodes with the pooled moments. For a node with n effective episodes,

    regularized sum = (observed sum + m * pooled moment per episode) * n / (n - 1 + m),

for the squares and for the cubes. The prior never lowers a sum of squares. With no success in n trials, the
resulting interval is about 0 to 3 / n, which is the rule of three.
"""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.estimation.calibration import (
    PRIOR_DECAY_EPISODE_COUNT,
    PRIOR_EPISODE_COUNT,
    RARE_EVENT_OVERDISPERSION_EXPONENT,
    RARE_EVENT_PRIOR_COUNT,
)
from stateworth.numerics.arrays import divide_or_default

_ZERO_RESIDUAL_TOLERANCE = 1e-11  # A residual below this fraction of the reward scale is rounding error.


class NodeMoments(NamedTuple):
    """The residual moments of each node, and the sample sizes that they are proportional to.

    Attributes:
        squares: The sum over units of the squared residual.
        cubes: The sum over units of the cubed residual.
        square_exposure: The expected `squares` divided by the variance of one target. A node with an exposure
            of 0 neither contributes to the pooled moments nor receives them.
        cube_exposure: The expected `cubes` divided by the third moment of one target.
        effective_count: Kish's effective number of units, which is at least 1.
    """

    squares: FloatArray
    cubes: FloatArray
    square_exposure: FloatArray
    cube_exposure: FloatArray
    effective_count: FloatArray


class _PooledMoments(NamedTuple):
    """The moments of one target, per group."""

    variance: FloatArray
    third_moment: FloatArray


def apply_variance_prior(
    moments: NodeMoments, node_group: IntArray, reward_scale: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Shrink `moments` toward the pooled moments of each group.

    Args:
        moments: The observed moments.
        node_group: The group index of each node.
        reward_scale: The width of the range of each group's targets.

    Returns:
        The amount that the prior adds to each node's sum of squares, and the regularized sum of cubes.
    """
    pooled = _pool_moments(moments, node_group, reward_scale)
    prior_count = _compute_prior_count(moments, pooled, node_group, reward_scale)
    effective_count = moments.effective_count
    normalization = effective_count / (effective_count - 1 + prior_count)

    pseudo_squares = prior_count * moments.square_exposure / effective_count * pooled.variance[node_group]
    added_squares = np.maximum((moments.squares + pseudo_squares) * normalization - moments.squares, 0)
    pseudo_cubes = prior_count * moments.cube_exposure / effective_count * pooled.third_moment[node_group]
    return added_squares, (moments.cubes + pseudo_cubes) * normalization


def _pool_moments(moments: NodeMoments, node_group: IntArray, reward_scale: FloatArray) -> _PooledMoments:
    is_pooled = moments.square_exposure > 0
    bessel_factor = 1 - 1 / moments.effective_count

    def pool_sums(sums: FloatArray, exposure: FloatArray) -> FloatArray:
        return divide_or_default(
            np.bincount(node_group, sums * is_pooled), np.bincount(node_group, exposure * bessel_factor)
        )

    variance = pool_sums(moments.squares, moments.square_exposure)
    third_moment = pool_sums(moments.cubes, moments.cube_exposure)

    # A sample variance of 0 does not prove that the targets are constant. Assuming that a target can deviate
    # by the whole reward scale gives the rule of three.
    is_constant = variance <= (_ZERO_RESIDUAL_TOLERANCE * reward_scale) ** 2
    return _PooledMoments(
        variance=np.where(is_constant, reward_scale**2, variance),
        third_moment=np.where(is_constant, 0, third_moment),
    )


def _compute_prior_count(
    moments: NodeMoments, pooled: _PooledMoments, node_group: IntArray, reward_scale: FloatArray
) -> FloatArray:
    """Return m, the number of pseudo-episodes of each node."""
    # The prior decays only for a node whose own residuals vary, because the others give no variance estimate.
    rounding_variance = (_ZERO_RESIDUAL_TOLERANCE * reward_scale[node_group]) ** 2
    has_variance = moments.squares > moments.square_exposure * rounding_variance
    informative_count = has_variance * moments.effective_count
    small_sample_count = PRIOR_EPISODE_COUNT / (1 + (informative_count / PRIOR_DECAY_EPISODE_COUNT) ** 2)

    rare_event_exposure = _compute_rare_event_exposure(moments, pooled, node_group)[node_group]
    episodes_per_exposure = divide_or_default(moments.effective_count, moments.square_exposure)
    return small_sample_count + rare_event_exposure * episodes_per_exposure


def _compute_rare_event_exposure(
    moments: NodeMoments, pooled: _PooledMoments, node_group: IntArray
) -> FloatArray:
    """Return the exposure that the rare-event prior adds to each node of each group.

    The residuals are modeled as Poisson events of size a = third moment / variance, which occur at the rate
    variance / a^2. If most states have no event and all states seem to have the same rate, then any state may
    have missed one by chance. The prior adds the exposure of

        RARE_EVENT_PRIOR_COUNT * P(a state has no event) / (1 + overdispersion)^exponent

    events, where the overdispersion is the squared coefficient of variation of the rates between states.
    """
    is_pooled = moments.square_exposure > 0
    squared_event_size = divide_or_default(pooled.third_moment, pooled.variance) ** 2
    expected_squares = moments.square_exposure * pooled.variance[node_group]

    poisson_variance = squared_event_size[node_group] * moments.squares
    excess_variance = ((moments.squares - expected_squares) ** 2 - poisson_variance) * is_pooled
    overdispersion = divide_or_default(
        np.bincount(node_group, excess_variance), np.bincount(node_group, expected_squares**2)
    )
    attenuation = (1 + np.maximum(overdispersion, 0)) ** RARE_EVENT_OVERDISPERSION_EXPONENT

    events_per_node = divide_or_default(
        np.bincount(node_group, expected_squares),
        squared_event_size * np.bincount(node_group, is_pooled),
        np.inf,
    )
    exposure_per_event = divide_or_default(squared_event_size, pooled.variance)
    return RARE_EVENT_PRIOR_COUNT * exposure_per_event * np.exp(-events_per_node) / attenuation
