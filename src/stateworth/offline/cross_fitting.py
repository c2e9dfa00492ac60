"""The value of an improved policy, estimated on episodes that were not used to select it.

For each of K folds, policy iteration is repeated on the other folds. Their empirical MDP gives Q and V, and
the held-out fold gives a correction term. This is the marginalized doubly robust estimator:

    value = V(start) + K * sum over the held-out steps of w(s, a) (r + gamma V(s') - Q(s, a))

Here w(s, a) = d(s) pi(a | s) / n(s, a), with d the occupancy of the fold's policy pi.

The mean over folds estimates the value of the folds' policies, which can differ from the policy selected on
the whole log. The variance therefore includes the *policy instability*: the mean over folds of
(value of the fold's policy - value of the whole log's policy)^2. In a log with clusters or propensity
weights, each variance is at least its sandwich estimate.
"""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from stateworth import progress
from stateworth.array_types import FloatArray
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.intervals import SamplingError
from stateworth.offline.calibration import GAIN_VARIANCE_FACTOR
from stateworth.offline.dataset import OfflineDataset
from stateworth.offline.empirical_mdp import EmpiricalMDP, TransitionSums
from stateworth.offline.policy_iteration import PolicyUpdate, run_policy_iteration
from stateworth.offline.sandwich import LinearTerms, SampleSize, estimate_group_variances
from stateworth.offline.target_variance import (
    estimate_return_error,
    estimate_start_variance,
    estimate_target_moments,
)
from stateworth.runtime.parallel import map_ordered


class CrossFittedValue(NamedTuple):
    """For each group, the improved policy's expected return, and its gain over the behavior policy."""

    value: FloatArray
    value_error: SamplingError
    gain: FloatArray
    gain_error: SamplingError


class _FoldEstimate(NamedTuple):
    """One fold's estimates for each group. The variances are scaled to apply to the mean over folds."""

    value: FloatArray
    value_variance: FloatArray
    gain_variance: FloatArray
    policy_instability: FloatArray


def cross_fit_policy_value(
    data: OfflineDataset,
    update: PolicyUpdate,
    sample_size: SampleSize,
    workers: int | None,
) -> CrossFittedValue:
    """Estimate the value of the policy that policy iteration selected, without selection bias.

    Args:
        data: The log, with the transition sums of each fold in `fold_sums`.
        update: The policy changes that `run_policy_iteration` selected from all folds together.
        sample_size: For each group, the effective number of clusters or episodes, and the design effect by
            which the step counts were divided when `update` was selected.
        workers: The number of threads. None is one for each core.

    Returns:
        The value and the gain of each group, with their sampling errors.
    """
    mdp, fold_sums = data.mdp, data.fold_sums
    fold_count = len(fold_sums)
    behavior_V = mdp.evaluate_policy(mdp.behavior_policy)
    behavior_weights = mdp.compute_step_weights(mdp.behavior_policy)[mdp.transition_pair]
    # TD error = reward + shift, where shift = gamma V(s') - V(s) is the same for all steps of a transition.
    behavior_shift = (
        mdp.transition_discount * behavior_V[mdp.bootstrap_state] - behavior_V[mdp.transition_state]
    )
    improved_V = mdp.evaluate_policy(
        mdp.mix_with_behavior_policy(update.is_selected, update.shrinkage_factor)
    )

    def scale_fold_sum(per_transition: FloatArray) -> FloatArray:
        """Return each group's sum over one fold, scaled to the size of the whole log."""
        return fold_count * mdp.sum_pairs_by_group(mdp.sum_by_pair(per_transition))

    def compute_start_terms(V: FloatArray) -> FloatArray:
        deviations = V - mdp.average_over_starts(V)[mdp.state_group]
        return divide_or_default(deviations, mdp.episode_counts[mdp.state_group])

    def evaluate_fold(fold_index: int) -> tuple[_FoldEstimate, list[LinearTerms]]:
        """Return the fold's estimates and, if a sandwich variance is needed, its value and gain terms."""
        training_mdp = replace(mdp, sums=_sum_training_folds(fold_sums, fold_index))
        fold_update = run_policy_iteration(training_mdp.deflate_counts(sample_size.design_effect), data.level)
        policy = mdp.mix_with_behavior_policy(fold_update.is_selected)
        V, Q = _compute_shrunk_values(training_mdp, policy, fold_update.shrinkage_factor)

        shrunk_policy = mdp.mix_with_behavior_policy(fold_update.is_selected, update.shrinkage_factor)
        occupancy = mdp.compute_occupancy(shrunk_policy)
        weights = divide_or_default(occupancy[mdp.pair_state] * policy, mdp.pair_counts)[mdp.transition_pair]
        weighted_shift = weights * (mdp.transition_discount * V[mdp.bootstrap_state] - Q[mdp.transition_pair])

        value_terms = LinearTerms(weights, weighted_shift, compute_start_terms(V))
        # The gain is a paired difference, because the same steps also estimate the behavior policy's value.
        gain_terms = LinearTerms(
            scale=weights - behavior_weights,
            shift=weighted_shift - behavior_weights * behavior_shift,
            start=compute_start_terms(V - behavior_V),
        )
        held_out = fold_sums[fold_index]
        corrections = held_out.sum_affine_powers(value_terms.scale, value_terms.shift)
        differences = held_out.sum_affine_powers(gain_terms.scale, gain_terms.shift)
        report_progress(1)
        estimate = _FoldEstimate(
            value=mdp.average_over_starts(V) + scale_fold_sum(corrections.first),
            value_variance=scale_fold_sum(corrections.second) + estimate_start_variance(mdp, V),
            gain_variance=scale_fold_sum(differences.second) + estimate_start_variance(mdp, V - behavior_V),
            policy_instability=mdp.average_over_starts(mdp.evaluate_policy(shrunk_policy) - improved_V) ** 2,
        )
        return estimate, [value_terms, gain_terms] if data.needs_sandwich_variance else []

    with progress.track_task("Cross-fitting the policy value", fold_count) as report_progress:
        fold_results = list(map_ordered(evaluate_fold, range(fold_count), workers))
    mean = _FoldEstimate(*np.mean([estimate for estimate, _ in fold_results], axis=0))
    if data.needs_sandwich_variance:
        value_variance, gain_variance = estimate_group_variances(data, [terms for _, terms in fold_results])
        mean = mean._replace(
            value_variance=np.maximum(mean.value_variance, value_variance),
            gain_variance=np.maximum(mean.gain_variance, gain_variance),
        )

    policy = mdp.mix_with_behavior_policy(update.is_selected)
    model_based_sampling_error = estimate_return_error(
        mdp, policy, improved_V, estimate_target_moments(mdp, improved_V)
    )
    value_error, gain_error = _compute_sampling_errors(
        mean, model_based_sampling_error, dof=sample_size.unit_counts - 1
    )
    gain = mean.value - mdp.average_over_starts(behavior_V)
    return CrossFittedValue(mean.value, value_error, gain, gain_error)


def _compute_sampling_errors(
    mean: _FoldEstimate, model_based_sampling_error: SamplingError, dof: FloatArray
) -> tuple[SamplingError, SamplingError]:
    """Return the sampling errors of the value and of the gain, from the `mean` of the fold estimates.

    `model_based_sampling_error` gives a lower bound for the variance of the value, and its third cumulant.
    """
    # The correlation between folds inflates the variance of the gain, which is a component of the value.
    excess_variance = (GAIN_VARIANCE_FACTOR - 1) * np.minimum(mean.value_variance, mean.gain_variance)
    value_variance = np.maximum(mean.value_variance + excess_variance, model_based_sampling_error.variance)
    value_variance += mean.policy_instability
    gain_variance = GAIN_VARIANCE_FACTOR * mean.gain_variance + mean.policy_instability

    third_cumulant = model_based_sampling_error.cumulant_ratio * model_based_sampling_error.variance
    value_error = SamplingError(value_variance, divide_or_default(third_cumulant, value_variance), dof)
    gain_error = SamplingError(gain_variance, cumulant_ratio=0 * mean.value, dof=dof)
    return value_error, gain_error


def _sum_training_folds(fold_sums: list[TransitionSums], held_out_index: int) -> TransitionSums:
    training_folds = [sums for index, sums in enumerate(fold_sums) if index != held_out_index]
    return TransitionSums(
        reward_powers=reduce(np.add, (sums.reward_powers for sums in training_folds)),
        start_counts=reduce(np.add, (sums.start_counts for sums in training_folds)),
    )


def _compute_shrunk_values(
    mdp: EmpiricalMDP, policy: FloatArray, shrinkage_factor: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return V and Q of `policy`, with each action value shrunk toward the mean of its state."""
    V = mdp.evaluate_policy(mdp.mix_with_behavior_policy(policy, shrinkage_factor))
    Q = mdp.compute_action_values(V)
    state_means = mdp.sum_by_state(mdp.behavior_policy * Q)[mdp.pair_state]
    shrunk_Q = shrinkage_factor * Q + (1 - shrinkage_factor) * state_means
    return V, np.where(mdp.is_determined[mdp.pair_state], shrunk_Q, V[mdp.pair_state])
