"""Model-based off-policy evaluation: the values of a target policy in the empirical MDP, with intervals.

In the tabular case this is also the doubly robust estimate, because the model's residuals sum to 0 in every
pair. The mean TD target of each pair has an independent error, which propagates to other states through the
Bellman equation, as a reward does. Solving that equation for errors with random signs (Rademacher probes, as
in Hutchinson's estimator) gives the variances of all values at once.

In a log with clusters or propensity weights, the columns of a CountSketch of the errors (see `sandwich`) are
propagated in the same way. The result is the larger of the probe variance and the sandwich variance.
"""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import BoolArray, FloatArray
from stateworth.numerics.arrays import divide_or_default, dot_rows
from stateworth.numerics.intervals import IntervalEstimate, SamplingError
from stateworth.offline.calibration import MIN_SANDWICH_UNIT_COUNT
from stateworth.offline.dataset import OfflineDataset
from stateworth.offline.empirical_mdp import EmpiricalMDP
from stateworth.offline.intervals import apply_variance_floor, slice_estimate, widen_to_offsets
from stateworth.offline.rare_outcomes import build_tail_adjusted_estimate, compute_exit_rate_offsets
from stateworth.offline.sandwich import ErrorSketch, choose_column_count, sketch_target_errors
from stateworth.offline.support import SupportGap, compute_support_gaps
from stateworth.offline.target_variance import TargetMoments, estimate_return_error, estimate_target_moments

# The columns of an error matrix. They are stacked so that one linear solve propagates all of them.
_VARIANCE_COLUMN = 0
_THIRD_MOMENT_COLUMN = 1
_PROBE_COLUMNS = slice(2, None)


class ModelBasedEstimate(NamedTuple):
    """The values of a target policy. The nodes are the states, followed by one start node for each group."""

    node_values: IntervalEstimate
    node_error: SamplingError
    node_gap: SupportGap
    action_values: IntervalEstimate  # per pair
    pair_gap: SupportGap
    imputed_values: FloatArray  # per state: the point estimate, also where `node_values` is NaN
    is_nonterminating: BoolArray  # per state: whether the policy has no observed path to termination


def evaluate_in_model(data: OfflineDataset, target_policy: FloatArray) -> ModelBasedEstimate:
    """Estimate the state values and action values of a target policy in the empirical MDP.

    Args:
        data: The log. Its seed determines the random probes.
        target_policy: pi(a | s) for each pair. The probability that is missing in a state belongs to unlogged
            actions, for which the behavior policy is imputed.

    Returns:
        The values, with intervals that cover the sampling error and the unsupported steps.
    """
    mdp = data.mdp
    statistics = data.behavior_fit.statistics
    can_terminate = mdp.find_terminating_states(mdp.mix_with_behavior_policy(target_policy))
    is_nonterminating = mdp.is_determined & ~can_terminate & (mdp.gamma == 1)
    # Where the Bellman equation would have no solution, every action is treated as unsupported.
    supported_policy = target_policy * (mdp.is_determined & ~is_nonterminating)[mdp.pair_state]
    imputed_policy = mdp.mix_with_behavior_policy(supported_policy)
    V = mdp.evaluate_policy(imputed_policy)

    moments = estimate_target_moments(mdp, V, statistics.mc_targets.reward_scale)
    sketch = sketch_target_errors(data, V) if data.needs_sandwich_variance else None
    if sketch:
        steps_per_unit = np.maximum(mdp.pair_counts / sketch.pair_unit_counts, 1)
        inflation = np.where(sketch.pair_unit_counts < MIN_SANDWICH_UNIT_COUNT, steps_per_unit, 1)
        moments = TargetMoments(moments.variance * inflation, moments.third_moment * inflation**2)
    state_error, pair_error = _propagate_errors(mdp, imputed_policy, moments, data.seed)
    return_error = estimate_return_error(mdp, imputed_policy, V, moments)
    node_error = SamplingError(*np.hstack([state_error, return_error]))
    if sketch:
        node_error, pair_error = _apply_sandwich_variance(mdp, imputed_policy, sketch, node_error, pair_error)
    node_gap, pair_gap = compute_support_gaps(
        mdp, supported_policy, V, statistics.observed_range[:, mdp.state_group]
    )

    node_values, action_values = _build_estimates(data, imputed_policy, V, node_error, pair_error)
    return ModelBasedEstimate(
        node_values=node_gap.widen_limits(node_values, data.limit_range[:, data.dataset.node_group]),
        node_error=node_error,
        node_gap=node_gap,
        action_values=pair_gap.widen_limits(action_values, data.limit_range[:, mdp.pair_group]),
        pair_gap=pair_gap,
        imputed_values=V,
        is_nonterminating=is_nonterminating,
    )


def _build_estimates(
    data: OfflineDataset,
    policy: FloatArray,
    V: FloatArray,
    node_error: SamplingError,
    pair_error: SamplingError,
) -> tuple[IntervalEstimate, IntervalEstimate]:
    """Return the node values and action values of `policy`, with limits that allow for rare outcomes."""
    mdp = data.mdp
    # The pairs precede the nodes, because the tail allowance requires the start nodes to be last.
    estimate = build_tail_adjusted_estimate(
        data,
        value=np.concatenate([mdp.compute_action_values(V), V, mdp.average_over_starts(V)]),
        error=SamplingError(*np.hstack([pair_error, node_error])),
        sample_sizes=np.concatenate([mdp.pair_counts, data.behavior_fit.statistics.episode_counts]),
        groups=np.concatenate([mdp.pair_group, data.dataset.node_group]),
    )
    node_offsets = compute_exit_rate_offsets(data, policy)
    pair_offsets = mdp.compute_expected_next_values(node_offsets[:, data.state_nodes].T).T
    estimate = widen_to_offsets(estimate, estimate.value, np.hstack([pair_offsets, node_offsets]))
    pair_count = len(policy)
    return slice_estimate(estimate, slice(pair_count, None)), slice_estimate(estimate, slice(pair_count))


def _propagate_errors(
    mdp: EmpiricalMDP, policy: FloatArray, moments: TargetMoments, seed: int
) -> tuple[SamplingError, SamplingError]:
    """Return the sampling errors of the state values and of the action values of `policy`."""
    row_count = len(policy)
    # The moments of each pair's mean target.
    variance = divide_or_default(moments.variance, mdp.pair_counts)
    third_moment = divide_or_default(moments.third_moment, mdp.pair_counts**2)
    dof = np.maximum(mdp.sum_by_group(mdp.visit_counts) - 1, 1)[mdp.state_group]

    probe_count = choose_column_count(row_count)
    if row_count <= probe_count:  # One probe for each pair gives the exact variances.
        probes = np.eye(row_count) * np.sqrt(variance)[:, np.newaxis]
    else:
        signs = np.random.default_rng(seed).choice([-1, 1], (row_count, probe_count))
        probes = signs * np.sqrt(variance / probe_count)[:, np.newaxis]
        dof = np.minimum(dof, probe_count)

    policy_matrix = mdp.build_policy_matrix(policy)
    immediate_state_errors = np.column_stack(
        [
            policy_matrix @ (policy * variance),
            policy_matrix @ (policy**2 * third_moment),
            policy_matrix @ probes,
        ]
    )
    total_state_errors = mdp.solve_bellman_equation(policy, immediate_state_errors)
    immediate_pair_errors = np.column_stack([variance, third_moment, probes])
    state_error = _combine_errors(immediate_state_errors, total_state_errors - immediate_state_errors, dof)
    pair_error = _combine_errors(
        immediate_pair_errors, mdp.compute_expected_next_values(total_state_errors), dof[mdp.pair_state]
    )
    return state_error, pair_error


def _apply_sandwich_variance(
    mdp: EmpiricalMDP,
    policy: FloatArray,
    sketch: ErrorSketch,
    node_error: SamplingError,
    pair_error: SamplingError,
) -> tuple[SamplingError, SamplingError]:
    """Return `node_error` and `pair_error`, each raised to the sandwich variance that `sketch` gives."""
    state_errors = mdp.solve_bellman_equation(policy, mdp.build_policy_matrix(policy) @ sketch.pair_errors)
    start_errors = sketch.start_errors + np.apply_along_axis(mdp.average_over_starts, 0, state_errors)
    node_errors = np.vstack([state_errors, start_errors])
    pair_errors = sketch.pair_errors + mdp.compute_expected_next_values(state_errors)
    node_variance = dot_rows(node_errors, node_errors)

    # The Welch-Satterthwaite formula, with a variance component for each pair. No estimate has more degrees
    # of freedom than the units of its group or the columns of the sketch allow.
    group_dof = np.clip(sketch.group_unit_counts - 1, 1, sketch.pair_errors.shape[1])
    pair_dof = np.clip(sketch.pair_unit_counts - 1, 1, group_dof[mdp.pair_group])
    components = policy**2 * dot_rows(sketch.pair_errors, sketch.pair_errors)
    state_terms = mdp.sum_by_state(components**2 / pair_dof)
    start_terms = mdp.sum_by_group(mdp.compute_occupancy(policy) ** 4 * state_terms)
    node_dof = divide_or_default(node_variance**2, np.concatenate([state_terms, start_terms]), np.inf)
    node_dof = np.minimum(node_dof, np.concatenate([group_dof[mdp.state_group], group_dof]))
    return (
        apply_variance_floor(node_error, node_variance, node_dof),
        apply_variance_floor(pair_error, dot_rows(pair_errors, pair_errors), pair_dof),
    )


def _combine_errors(immediate: FloatArray, future: FloatArray, dof: FloatArray) -> SamplingError:
    """Return the sampling error of values, from the error matrices of their first step and of later steps."""
    variance = np.square(immediate[:, _PROBE_COLUMNS] + future[:, _PROBE_COLUMNS]).sum(axis=1)

    # A state with occupancy d contributes d^2 times its variance and d^3 times its third moment, but the
    # moment columns of `future` are weighted by d only. The missing d^2 is approximated with the mean of d.
    future_variance = np.square(future[:, _PROBE_COLUMNS]).sum(axis=1)
    mean_occupancy = np.minimum(divide_or_default(future_variance, future[:, _VARIANCE_COLUMN]), 1)
    third_moment = immediate[:, _THIRD_MOMENT_COLUMN] + mean_occupancy**2 * future[:, _THIRD_MOMENT_COLUMN]
    return SamplingError(variance, divide_or_default(third_moment, variance), dof)
