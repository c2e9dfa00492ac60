"""Values of start nodes with a horizon of N steps, estimated without the Markov property.

A state's visits occur at any step, so some of their N-step returns extend beyond a truncation. A start node
needs only the first N steps of each episode, which the log often observes.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from stateworth import methods
from stateworth.array_types import BoolArray, IntArray
from stateworth.episodes import Episodes
from stateworth.estimation.calibration import MIN_EPISODE_COUNT, MIN_EXTRAPOLATED_WEIGHT
from stateworth.estimation.tabular import BatchEstimate, TabularFit, build_fit, fit_tabular_values
from stateworth.logs.dataset import EpisodeDataset, PartitionLoader
from stateworth.numerics.intervals import SamplingError


def find_well_sampled_starts(fit: TabularFit, group_count: int) -> BoolArray:
    """Return whether each node is the start node of a group with at least `MIN_EPISODE_COUNT` episodes."""
    episode_counts = fit.statistics.episode_counts
    is_start = np.arange(len(episode_counts)) >= len(episode_counts) - group_count
    return is_start & (episode_counts >= MIN_EPISODE_COUNT)


def use_observed_start_values(
    fit: TabularFit, error: SamplingError, mc: BatchEstimate, dataset: EpisodeDataset, level: float
) -> tuple[TabularFit, SamplingError]:
    """Return the combined `fit` and its `error`, with only `mc` at start nodes with a small bootstrap weight.

    Batch TD assumes that the first N steps have the same dynamics as later steps. The mean observed return
    needs no such assumption.
    """
    is_observed = find_well_sampled_starts(fit, dataset.group_count)
    is_observed &= fit.statistics.compute_bootstrap_weights() < MIN_EXTRAPOLATED_WEIGHT
    mc_fit, mc_error = build_fit(dataset, fit.statistics, {"mc": mc}, level)
    assert fit.mc_weight is not None
    fit = replace(
        fit,
        value=np.where(is_observed, mc_fit.value, fit.value),
        low=np.where(is_observed, mc_fit.low, fit.low),
        high=np.where(is_observed, mc_fit.high, fit.high),
        imputed_weight=np.where(is_observed, mc_fit.imputed_weight, fit.imputed_weight),
        mc_weight=np.where(is_observed, 1, fit.mc_weight),
    )
    return fit, SamplingError(*np.where(is_observed, mc_error, error))


def apply_product_limit_estimate(
    fit: TabularFit,
    dataset: EpisodeDataset,
    max_truncated_length: IntArray,
    gamma: float,
    level: float,
    seed: int,
    horizon: int,
) -> TabularFit:
    """Correct the start nodes of groups in which some episodes are truncated before N steps, but not all.

    The *product-limit estimate* is the sum over t < N of gamma^t S(t) r(t), where S is the Kaplan-Meier
    survival function and r(t) is the mean reward at step t. It equals batch TD with the step index as the
    state. It needs no Markov state, but unlike bootstrapping it is biased if truncation depends on the state.
    It therefore replaces the value only if the Markov test or the drift test rejects the group. Otherwise the
    interval is widened to include the product-limit interval, because those tests may lack power.

    Args:
        fit: The estimates, with their final limits.
        dataset: The episodes, of which the truncated ones are bootstrapped in `fit`.
        max_truncated_length: The length of the longest truncated episode of each group.
        gamma: The discount factor.
        level: The confidence level.
        seed: The seed of the residual sketch.
        horizon: N.
    """
    group_count, starts = dataset.group_count, slice(dataset.state_count, None)
    has_bootstrapping = fit.statistics.compute_bootstrap_weights() > 0
    is_affected = (find_well_sampled_starts(fit, group_count) & has_bootstrapping)[starts]
    (groups,) = np.nonzero(is_affected & (max_truncated_length >= horizon))
    if not len(groups):
        return fit
    step_dataset = replace(
        dataset,
        partitions=[
            partial(_load_first_steps, load, dataset.state_group, horizon) for load in dataset.partitions
        ],
        state_group=np.repeat(np.arange(group_count, dtype=np.int32), horizon),
        state_labels=None,
    )
    step_fit = fit_tabular_values(step_dataset, methods.method("batch-td"), gamma, "continue", level, seed)

    is_rejected = np.zeros(group_count, bool)
    if fit.markov_z_squared is not None:
        is_rejected |= np.bincount(dataset.node_group, fit.markov_z_squared) > 0
    if fit.extrapolation is not None:
        is_rejected |= fit.extrapolation.drift_sides.any(axis=0)

    nodes = dataset.state_count + groups
    estimate = np.array([fit.value, fit.low, fit.high])
    value, low, high = estimate[:, nodes]
    step_estimate = np.array([step_fit.value, step_fit.low, step_fit.high])[:, groups - group_count]
    _, step_low, step_high = step_estimate = step_estimate.clip(*fit.statistics.feasible_range[:, groups])
    widened = [value, np.minimum(low, step_low), np.maximum(high, step_high)]
    estimate[:, nodes] = np.where(is_rejected[groups] | np.isnan(value), step_estimate, widened)
    return replace(fit, value=estimate[0], low=estimate[1], high=estimate[2])


def _load_first_steps(load: PartitionLoader, state_group: IntArray, horizon: int) -> Episodes:
    """Load the first `horizon` steps of each episode, with the state `group * horizon + step index`."""
    episodes = load()
    lengths = np.minimum(np.diff(episodes.offsets), horizon)
    offsets = np.concatenate([[0], lengths.cumsum()])
    step_index = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
    rows = np.repeat(episodes.offsets[:-1], lengths) + step_index
    state = (state_group[episodes.state[rows]] * horizon + step_index).astype(np.int32)
    terminated = episodes.terminated[rows] | (step_index == horizon - 1)
    return episodes._replace(
        state=state,
        reward=episodes.reward[rows],
        next_state=state + ~terminated,
        terminated=terminated,
        offsets=offsets,
        action=None,
        propensity=None,
    )
