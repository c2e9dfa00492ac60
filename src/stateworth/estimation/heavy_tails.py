"""Widening of intervals for rewards that are more extreme than any in the log.

A sample from a heavy-tailed distribution usually lacks the extreme values that contribute much of the mean,
so its mean and variance are too low. The correction is one *pseudo-observation* from a fitted Pareto tail.

1. The first pass keeps the largest and the smallest rewards of each group.
2. Hill's (1975) estimator gives the Pareto shape xi of each tail, and Weissman's (1978) estimator the reward
   q that is exceeded once in a log of this size. A reward above q has the mean q / (1 - xi). The *tail
   factor* is the ratio of that mean to the most extreme observed reward, or 1 if the tail is bounded.
3. Each influential observation changes an estimate by about the estimate's `cumulant_ratio` c. The limit on
   the side of the skewness is computed with one more observation of size c * the tail factor, and with one of
   size c. The interval is extended by the difference between those two limits.
"""

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.estimation.calibration import (
    EXTREME_REWARD_COUNT,
    MAX_FITTED_MAXIMUM_RATIO,
    MAX_TAIL_SHAPE,
    TAIL_SHAPE_QUANTILE,
)
from stateworth.logs.dataset import KernelColumns
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.intervals import SamplingError, compute_confidence_interval
from stateworth.runtime.jit import nonallocating_kernel

# An array `extreme_rewards` has the axes (group, tail, rank). It holds the largest values of sign * reward in
# increasing order, padded at the start with -inf.
_TAIL_SIGNS = np.array([-1.0, 1.0])
_LOWER, _UPPER = range(2)


def allocate_extreme_rewards(group_count: int) -> FloatArray:
    """Return an array `extreme_rewards` that holds no rewards."""
    return np.full((group_count, len(_TAIL_SIGNS), EXTREME_REWARD_COUNT), -np.inf)


def merge_extreme_rewards(total: FloatArray, other: FloatArray) -> None:
    """Add the extreme rewards of `other` to `total` in place."""
    total[:] = np.sort(np.concatenate([total, other], axis=2))[:, :, -EXTREME_REWARD_COUNT:]


@nonallocating_kernel
def collect_extreme_rewards(
    episodes: KernelColumns, node_group: IntArray, extreme_rewards: FloatArray
) -> None:
    """Add the rewards of `episodes` to `extreme_rewards`. A frequency weight repeats a reward."""
    episode_index = 0
    has_groups = len(extreme_rewards) > 1
    for t in range(len(episodes.reward)):
        R = episodes.reward[t]
        group_index = node_group[episodes.state[t]] if has_groups else np.uint32(0)
        if -extreme_rewards[group_index, _LOWER, 0] <= R <= extreme_rewards[group_index, _UPPER, 0]:
            continue
        while episodes.offsets[episode_index + 1] <= t:
            episode_index += 1
        weight = episodes.weight[episode_index]
        for _ in range(int(min(max(weight, 1), EXTREME_REWARD_COUNT)) if weight > 0 else 0):
            _insert_sorted(extreme_rewards[group_index, _LOWER], -R)
            _insert_sorted(extreme_rewards[group_index, _UPPER], R)


def _insert_sorted(largest_values: FloatArray, value: float) -> None:
    """Insert `value` into the increasing array `largest_values`, and discard the smallest element."""
    index = 0
    while index < len(largest_values) and largest_values[index] < value:
        if index > 0:
            largest_values[index - 1] = largest_values[index]
        index += 1
    if index > 0:
        largest_values[index - 1] = value


def estimate_tail_factors(extreme_rewards: FloatArray, mean_reward: FloatArray) -> FloatArray:
    """Return the tail factors of the lower and the upper tail of each group, with shape (2, group count).

    A tail consists of the more extreme half of the stored rewards that lie beyond `mean_reward`, and is
    measured from `mean_reward`. If the most extreme reward is repeated, the distribution has a point mass
    there, as a capped or discrete reward does, and the tail is taken to be bounded.
    """
    excess = extreme_rewards[:, :, ::-1] - (mean_reward[:, None] * _TAIL_SIGNS)[:, :, None]
    tail_count = (excess > 0).sum(axis=2) // 2
    is_unbounded = (tail_count > 0) & (extreme_rewards[:, :, -1] != extreme_rewards[:, :, -2])
    excess, k = excess[is_unbounded], tail_count[is_unbounded]

    threshold = excess[np.arange(len(k)), k]
    hill_shape = np.log(np.maximum(excess / threshold[:, None], 1)).sum(axis=1) / k
    # The relative standard error of Hill's estimator is 1 / sqrt(k).
    shape = np.minimum(hill_shape * (1 + TAIL_SHAPE_QUANTILE / np.sqrt(k)), MAX_TAIL_SHAPE)
    fitted_maximum = threshold * (k + 1) ** np.maximum(shape, hill_shape)
    factors = np.ones(is_unbounded.shape)
    factors[is_unbounded] = np.minimum(fitted_maximum / excess[:, 0], MAX_FITTED_MAXIMUM_RATIO) / (1 - shape)
    return np.maximum(factors, 1).T


def compute_tail_allowance(
    sampling_error: SamplingError,
    tail_factors: FloatArray,
    episode_counts: FloatArray,
    node_group: IntArray,
    level: float,
) -> FloatArray:
    """Return the amount to add to each upper limit if positive, or to each lower limit if negative.

    Args:
        sampling_error: The error of each node's value.
        tail_factors: The result of `estimate_tail_factors`.
        episode_counts: The number of episodes that visit each node.
        node_group: The group index of each node.
        level: The confidence level.
    """
    variance, cumulant_ratio, dof = sampling_error
    if (tail_factors == 1).all():
        return np.zeros(len(variance))
    typical_size = abs(cumulant_ratio)
    tail_factor = tail_factors[np.where(cumulant_ratio > 0, _UPPER, _LOWER), node_group]

    def compute_upper_limit(size: FloatArray) -> FloatArray:
        """Return the distance from the value to its limit, with one more observation of `size`."""
        new_variance = variance + size**2
        new_ratio = np.nan_to_num((variance * typical_size + size**3) / new_variance)
        return compute_confidence_interval(size, SamplingError(new_variance, new_ratio, dof), level)[1]

    extension = compute_upper_limit(typical_size * tail_factor) - compute_upper_limit(typical_size)

    # A group gets one pseudo-observation, so a node gets the fraction of it that is expected to fall in the
    # node's episodes: their fraction of the group's sum of squares. A node with few episodes may still
    # bootstrap from all of them, so its extension is not reduced below that of the start node.
    start_nodes = len(node_group) - tail_factors.shape[1] + node_group
    squares = variance * episode_counts**2
    fraction = divide_or_default(squares, squares[start_nodes], 1.0)
    extension = np.minimum(extension, np.maximum(fraction * extension, extension[start_nodes]))
    return np.nan_to_num(np.sign(cumulant_ratio) * extension)
