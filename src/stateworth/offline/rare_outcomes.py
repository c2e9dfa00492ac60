"""Confidence limits of a target policy's values that allow for heavy tails and for few terminations.

The corrections are implemented for state values in `estimation.heavy_tails` and `estimation.extrapolation`.
A *node* is a state, or the start of the episodes of a group.
"""

from dataclasses import replace

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.estimation.bellman_system import solve_bellman_system
from stateworth.estimation.extrapolation import apply_exit_rate_bounds
from stateworth.estimation.heavy_tails import compute_tail_allowance
from stateworth.estimation.sufficient_statistics import SufficientStatistics
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.coo import COOMatrix, select_entries, sum_matrices
from stateworth.numerics.intervals import IntervalEstimate, SamplingError, compute_confidence_interval
from stateworth.offline.dataset import OfflineDataset
from stateworth.offline.empirical_mdp import TERMINAL


def build_tail_adjusted_estimate(
    data: OfflineDataset, value: FloatArray, error: SamplingError, sample_sizes: FloatArray, groups: IntArray
) -> IntervalEstimate:
    """Return `value` with confidence limits that allow for rewards more extreme than any in the log.

    Args:
        data: The log.
        value: The point estimates. The array ends with the expected return per episode of each group.
        error: The sampling error of `value`.
        sample_sizes: The number of observations that each entry of `value` averages.
        groups: The group index of each entry of `value`.
    """
    low, high = compute_confidence_interval(value, error, data.level)
    with np.errstate(invalid="ignore"):  # An entry with a variance of 0 gets an allowance of 0.
        allowance = compute_tail_allowance(error, data.tail_factors, sample_sizes, groups, data.level)
    return IntervalEstimate(value, low + np.minimum(allowance, 0), high + np.maximum(allowance, 0))


def compute_exit_rate_offsets(data: OfflineDataset, policy: FloatArray) -> FloatArray:
    """Return limit - value for the lower and the upper limit of each node, with shape (2, node count).

    The limits cover the exact Poisson interval of each rarely observed exit rate under `policy`, such as the
    churn rate after one action. An offset is 0 for a node that depends on no such rate.
    """
    node_group = data.dataset.node_group
    zeros = np.zeros(len(node_group))
    if data.gamma == 0 or not data.is_extrapolated.any():
        return np.array([zeros, zeros])
    statistics = _reweight_statistics(data, policy)
    offsets = apply_exit_rate_bounds(
        IntervalEstimate(zeros, zeros, zeros),
        statistics,
        solve_bellman_system(statistics.td_targets, node_group),
        data.is_extrapolated[node_group],
        data.gamma,
        data.level,
    )
    return np.array([offsets.low, offsets.high])


def _reweight_statistics(data: OfflineDataset, policy: FloatArray) -> SufficientStatistics:
    """Return the TD statistics of the log, with its steps weighted to the action probabilities of `policy`.

    The weights of a state sum to its effective sample size, 1 / sum_a (pi(a | s)^2 / n(s, a)).
    """
    mdp, statistics = data.mdp, data.behavior_fit.statistics
    step_shares = divide_or_default(policy, mdp.pair_counts)
    sample_sizes = divide_or_default(np.ones(mdp.state_count), mdp.sum_by_state(policy * step_shares))
    weights = (step_shares * sample_sizes[mdp.pair_state])[mdp.transition_pair]
    node_count = len(data.dataset.node_group)

    def sum_by_node(per_transition: FloatArray) -> FloatArray:
        return np.bincount(mdp.transition_state, weights * per_transition, node_count).astype(float)

    is_nonterminal = mdp.next_state != TERMINAL
    rows = np.concatenate([mdp.transition_state, mdp.state_count + mdp.state_group])
    columns = np.concatenate([mdp.next_state, np.arange(mdp.state_count)])
    discount_sums = mdp.gamma * weights * mdp.transition_counts * is_nonterminal
    entries = np.concatenate([discount_sums, mdp.sums.start_counts])
    matrix = COOMatrix(rows.astype(np.int32), columns.astype(np.int32), entries)
    visit_counts = np.concatenate([sample_sizes, mdp.episode_counts])
    return replace(
        statistics,
        visit_counts=visit_counts,
        nonterminal_reward_sums=sum_by_node(mdp.reward_sums * is_nonterminal),
        td_targets=statistics.td_targets._replace(
            target_count=visit_counts,
            reward_sum=sum_by_node(mdp.reward_sums),
            bootstrap_weights=sum_matrices([select_entries(matrix, entries > 0)], node_count),
        ),
    )
