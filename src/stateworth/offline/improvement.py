"""Policy improvement: select changes, evaluate them on held-out episodes, and withdraw harmful ones."""

from typing import NamedTuple

import numpy as np

from stateworth import progress
from stateworth.array_types import BoolArray, IntArray
from stateworth.estimation.calibration import MIN_EPISODE_COUNT
from stateworth.numerics.intervals import IntervalEstimate, compute_confidence_interval
from stateworth.offline.calibration import MIN_CROSS_FITTING_EPISODE_COUNT
from stateworth.offline.cross_fitting import CrossFittedValue, cross_fit_policy_value
from stateworth.offline.dataset import OfflineDataset
from stateworth.offline.importance_sampling import build_wis_intervals, estimate_weighted_importance
from stateworth.offline.intervals import (
    select_estimate,
    slice_estimate,
    subtract_estimates,
    widen_estimate,
    widen_to_offsets,
)
from stateworth.offline.model_based import evaluate_in_model
from stateworth.offline.policy_iteration import PolicyUpdate, run_policy_iteration
from stateworth.offline.rare_outcomes import build_tail_adjusted_estimate, compute_exit_rate_offsets
from stateworth.offline.sandwich import SampleSize, estimate_sample_size

_COUNT_TOLERANCE = 1e-9  # Rounding must not put an effective count of exactly the minimum below it.


class PolicyImprovement(NamedTuple):
    """The recommended changes and their evaluation. All fields but `update` have an entry for each group.

    Attributes:
        update: The selected policy changes, except for the withdrawn changes.
        changed_state_counts: The number of states whose policy changes.
        behavior_return: The expected return per episode under the behavior policy.
        improved_return: The expected return per episode under the improved policy. It equals
            `behavior_return` if no state changes.
        gain: The cross-fitted estimate of `improved_return` - `behavior_return`, before any withdrawal.
        is_too_small: Whether the group has too few episodes or clusters for cross-fitting.
        is_withdrawn: Whether changes were selected and then withdrawn.
    """

    update: PolicyUpdate
    changed_state_counts: IntArray
    behavior_return: IntervalEstimate
    improved_return: IntervalEstimate
    gain: IntervalEstimate
    is_too_small: BoolArray
    is_withdrawn: BoolArray

    @property
    def is_changed(self) -> BoolArray:
        return self.changed_state_counts > 0


def improve_policy(data: OfflineDataset, workers: int | None) -> PolicyImprovement:
    """Find changes that improve on the behavior policy, and estimate their gain by cross-fitting.

    Args:
        data: The log, with the transition sums of each of `FOLD_COUNT` folds in `fold_sums`.
        workers: The number of threads. None is one for each core.

    Returns:
        The changes and their evaluation. A group keeps the behavior policy if it has too few episodes or
        clusters, if its value is undetermined, or if the held-out episodes show a loss.
    """
    mdp = data.mdp
    behavior_return = data.estimate_behavior_return()
    sample_size = estimate_sample_size(data)
    with progress.track_task("Searching for a better policy"):
        update = run_policy_iteration(mdp.deflate_counts(sample_size.design_effect), data.level)
    is_too_small = sample_size.unit_counts < MIN_CROSS_FITTING_EPISODE_COUNT - _COUNT_TOLERANCE
    update = update.restrict_to_groups(mdp, ~is_too_small & ~np.isnan(behavior_return.value))

    if update.is_selected.any():
        improved_return, gain = _evaluate_update(data, update, sample_size, workers)
    else:
        zeros = np.zeros(len(is_too_small))
        improved_return = behavior_return
        gain = IntervalEstimate(value=zeros, low=zeros, high=zeros)

    # The changes of a group are withdrawn if the held-out episodes show a significant loss. A behavior
    # policy that uses a variable outside the state can be better than every policy that depends only on the
    # state, which policy iteration cannot detect. The changes of a group with propensity weights are
    # therefore withdrawn even if the estimated loss is not significant.
    has_loss = ~(np.where(data.is_weighted, gain.value, gain.high) >= 0)
    is_withdrawn = has_loss & (mdp.sum_pairs_by_group(update.is_selected) > 0)
    update = update.restrict_to_groups(mdp, ~is_withdrawn)
    changed_state_counts = mdp.sum_pairs_by_group(update.is_selected).astype(int)
    return PolicyImprovement(
        update=update,
        changed_state_counts=changed_state_counts,
        behavior_return=behavior_return,
        improved_return=select_estimate(changed_state_counts > 0, improved_return, behavior_return),
        gain=gain,
        is_too_small=is_too_small,
        is_withdrawn=is_withdrawn,
    )


def _evaluate_update(
    data: OfflineDataset, update: PolicyUpdate, sample_size: SampleSize, workers: int | None
) -> tuple[IntervalEstimate, IntervalEstimate]:
    """Return the cross-fitted expected return of each group under `update`, and its gain."""
    fit = cross_fit_policy_value(data, update, sample_size, workers)
    improved_return, paired_gain = _build_estimates(data, update, fit)
    if data.weighting is not None:
        improved_return = _correct_by_importance_sampling(data, update, improved_return)
    improved_return = data.inherit_behavior_margins(improved_return, data.start_nodes)

    # The baseline of `paired_gain` is the policy that samples each action with its logged frequency. If the
    # propensities vary within a pair, the behavior policy differs from that baseline, and its value must be
    # estimated from the unweighted log. `paired_gain` also omits the error of extrapolation.
    is_unpaired = data.is_weighted | data.has_drift | np.isinf(improved_return).any(axis=0)
    unpaired_gain = subtract_estimates(improved_return, data.estimate_behavior_return())
    return improved_return, select_estimate(is_unpaired, unpaired_gain, paired_gain)


def _build_estimates(
    data: OfflineDataset, update: PolicyUpdate, fit: CrossFittedValue
) -> tuple[IntervalEstimate, IntervalEstimate]:
    """Return the value and the paired gain of `fit`, with limits that allow for rare outcomes."""
    mdp = data.mdp
    groups = np.arange(data.dataset.group_count)
    estimate = build_tail_adjusted_estimate(data, fit.value, fit.value_error, mdp.episode_counts, groups)
    if data.is_extrapolated.any():
        policy = mdp.mix_with_behavior_policy(update.is_selected)
        model_return = mdp.average_over_starts(mdp.evaluate_policy(policy))
        offsets = compute_exit_rate_offsets(data, policy)[:, data.start_nodes]
        estimate = widen_to_offsets(estimate, model_return, offsets)
    sampling_low, sampling_high = compute_confidence_interval(fit.value, fit.value_error, data.level)

    # A doubly robust estimate can leave the range of possible returns. Clipping it shifts the gain equally.
    value = np.clip(fit.value, *data.behavior_fit.statistics.feasible_range)
    gain = fit.gain + (value - fit.value)
    gain_low, gain_high = compute_confidence_interval(gain, fit.gain_error, data.level)
    # Each limit of the gain gets the same allowance for rare outcomes as that limit of the value.
    paired_gain = IntervalEstimate(
        gain, gain_low + (estimate.low - sampling_low), gain_high + (estimate.high - sampling_high)
    )
    low, high = np.clip([estimate.low, estimate.high], *data.limit_range)
    return IntervalEstimate(value, np.minimum(low, value), np.maximum(high, value)), paired_gain


def _correct_by_importance_sampling(
    data: OfflineDataset, update: PolicyUpdate, improved_return: IntervalEstimate
) -> IntervalEstimate:
    """Replace `improved_return` in weighted groups where it is outside the interval of importance sampling.

    The weighted empirical MDP is biased if the hidden variable (see `propensity_weights`) affects both the
    transitions and the later rewards. In a weighted group that fails the Markov test, an `improved_return`
    that is not replaced has its interval widened to include that of importance sampling.
    """
    policy = data.mdp.mix_with_behavior_policy(update.is_selected)
    model = evaluate_in_model(data, policy)
    wis = estimate_weighted_importance(data, policy, model.imputed_values)
    wis_return = slice_estimate(build_wis_intervals(data, wis, model), data.start_nodes)
    is_reliable = data.is_weighted & (wis.effective_sample_size[data.start_nodes] >= MIN_EPISODE_COUNT)
    is_rejected = (improved_return.value < wis_return.low) | (improved_return.value > wis_return.high)
    widened = widen_estimate(improved_return, wis_return)
    improved_return = select_estimate(is_reliable & data.is_non_markov, widened, improved_return)
    return select_estimate(is_reliable & is_rejected, wis_return, improved_return)
