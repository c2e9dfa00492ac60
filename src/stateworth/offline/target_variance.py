"""The variance of the TD target r + gamma V(s'), and the sampling error that it causes in a policy's value.

Most pairs have too few steps for a reliable sample variance, so the moments are shrunk hierarchically. The
moments of a state are shrunk toward those of its group, and the moments of a state-action pair toward those
of its state. With a prior count of k steps,

    variance = (sum of squared residuals + k * prior variance) / (degrees of freedom + k)

The prior count of a pair grows by the squared skewness of its state's targets, because an outcome with a
small probability p has a squared skewness of about 1 / p, the mean number of steps between its occurrences.
"""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import FloatArray
from stateworth.estimation.calibration import PRIOR_EPISODE_COUNT
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.intervals import SamplingError
from stateworth.offline.calibration import MAX_UNIT_RANGE_VARIANCE
from stateworth.offline.empirical_mdp import EmpiricalMDP

# A variance below this fraction of the mean squared reward is rounding error.
_ZERO_VARIANCE_TOLERANCE = 1e-20


class TargetMoments(NamedTuple):
    """The second and third central moments of one step's TD target."""

    variance: FloatArray
    third_moment: FloatArray


def estimate_target_moments(
    mdp: EmpiricalMDP, V: FloatArray, reward_scale: FloatArray | float = 0.0
) -> TargetMoments:
    """Estimate the moments of the TD target of each pair.

    Args:
        mdp: The empirical MDP.
        V: The state values that the targets bootstrap from.
        reward_scale: For each group, the magnitude to assume for a reward if all of its logged rewards are 0.

    Returns:
        The shrunk moments of each pair.
    """
    Q = mdp.compute_action_values(V)
    mean_squared_reward = divide_or_default(
        mdp.sum_pairs_by_group(mdp.sum_by_pair(mdp.squared_reward_sums)), mdp.sum_by_group(mdp.visit_counts)
    )
    state_moments = _estimate_state_moments(mdp, V, Q, mean_squared_reward)
    prior_variance = state_moments.variance[mdp.pair_state]
    prior_third_moment = state_moments.third_moment[mdp.pair_state]
    cumulant_ratio = divide_or_default(prior_third_moment, prior_variance)
    squared_skewness = divide_or_default(cumulant_ratio**2, prior_variance)
    prior_counts = PRIOR_EPISODE_COUNT + squared_skewness

    residuals = mdp.sum_residual_powers(V, baseline=Q)
    dof = np.maximum(mdp.pair_counts - 1, 0)
    variance = _shrink_moment(residuals.second, dof, prior_variance, prior_counts)
    third_moment = _shrink_moment(residuals.third, dof, prior_third_moment, prior_counts)

    # The rule of three: a reward that is absent from n episodes can still have a probability of about 3 / n.
    unobserved_reward_variance = np.where(
        mean_squared_reward == 0,
        PRIOR_EPISODE_COUNT * reward_scale**2 / (mdp.episode_counts + PRIOR_EPISODE_COUNT),
        0.0,
    )
    return TargetMoments(variance + unobserved_reward_variance[mdp.pair_group], third_moment)


def estimate_return_error(
    mdp: EmpiricalMDP, policy: FloatArray, V: FloatArray, moments: TargetMoments
) -> SamplingError:
    """Return the delta-method sampling error of each group's expected return per episode.

    The variance is the sum over pairs of n(s, a) w(s, a)^2 Var(target), where w is the weight of one step,
    plus the variance from sampling the start states.

    Args:
        mdp: The empirical MDP.
        policy: The policy whose return is estimated.
        V: The state values of `policy`.
        moments: The moments of each pair's TD target under `V`.
    """
    step_weights = mdp.compute_step_weights(policy)
    variance = mdp.sum_pairs_by_group(mdp.pair_counts * step_weights**2 * moments.variance)
    variance += estimate_start_variance(mdp, V)
    third_moment = mdp.sum_pairs_by_group(mdp.pair_counts * step_weights**3 * moments.third_moment)
    dof = mdp.sum_by_group(mdp.visit_counts) - 1
    return SamplingError(variance, divide_or_default(third_moment, variance), dof)


def estimate_start_variance(mdp: EmpiricalMDP, V: FloatArray) -> FloatArray:
    """Return the sampling variance of each group's mean of `V` over its logged start states."""
    deviations = V - mdp.average_over_starts(V)[mdp.state_group]
    return divide_or_default(mdp.average_over_starts(deviations**2), mdp.episode_counts - 1)


def _estimate_state_moments(
    mdp: EmpiricalMDP, V: FloatArray, Q: FloatArray, mean_squared_reward: FloatArray
) -> TargetMoments:
    """Return the moments of each state's TD target over all actions, shrunk toward those of its group."""
    state_means = mdp.sum_by_state(mdp.behavior_policy * Q)
    residuals = mdp.sum_residual_powers(V, baseline=state_means[mdp.pair_state])
    squares = mdp.sum_by_state(residuals.second) * mdp.is_determined
    cubes = mdp.sum_by_state(residuals.third) * mdp.is_determined
    dof = np.maximum(mdp.visit_counts - 1, 0) * mdp.is_determined

    group_dof = mdp.sum_by_group(dof)
    group_variance = divide_or_default(mdp.sum_by_group(squares), group_dof)
    group_third_moment = divide_or_default(mdp.sum_by_group(cubes), group_dof)
    # A sample variance of 0 does not show that the targets are deterministic.
    is_constant = group_variance <= _ZERO_VARIANCE_TOLERANCE * mean_squared_reward
    group_variance = np.where(is_constant, MAX_UNIT_RANGE_VARIANCE * mean_squared_reward, group_variance)
    group_third_moment = np.where(is_constant, 0, group_third_moment)

    return TargetMoments(
        variance=_shrink_moment(squares, dof, group_variance[mdp.state_group], PRIOR_EPISODE_COUNT),
        third_moment=_shrink_moment(cubes, dof, group_third_moment[mdp.state_group], PRIOR_EPISODE_COUNT),
    )


def _shrink_moment(
    power_sums: FloatArray, dof: FloatArray, prior_moment: FloatArray, prior_count: FloatArray | float
) -> FloatArray:
    return (power_sums + prior_count * prior_moment) / (dof + prior_count)
