"""Action values of the behavior policy, by reduction to state-value estimation.

Each step s -> s' is split in two: s -> (s, a) with a reward of 0, and (s, a) -> s' with the step's reward.
With a discount factor of sqrt(gamma), the value of the added state (s, a) is Q(s, a). Every batch estimator
therefore applies unchanged, with its intervals and, for the method "auto", its correction for non-Markov
states.

The batch estimators cannot weight single steps. If the propensity varies within a state-action pair, the
Monte Carlo estimate of Q(s, a) is instead the mean of the pair's returns weighted by 1 / propensity. The
later actions need no weight, because they follow the behavior policy. The batch TD estimate is then Q(s, a)
in the propensity-weighted empirical MDP.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stateworth.array_types import FloatArray
from stateworth.episodes import Episodes, TruncationMode
from stateworth.estimation.result_tables import to_count_column
from stateworth.estimation.tabular import fit_tabular_values
from stateworth.logs.dataset import EpisodeDataset, PartitionLoader
from stateworth.methods.base import Method
from stateworth.numerics.intervals import IntervalEstimate
from stateworth.offline.dataset import OfflineDataset
from stateworth.offline.findings import check_action_values
from stateworth.offline.importance_sampling import compute_returns
from stateworth.offline.intervals import clip_estimate, select_estimate, widen_estimate
from stateworth.offline.model_based import evaluate_in_model
from stateworth.offline.propensity_weights import fit_propensity_weighting
from stateworth.offline.result_tables import ValueReport, build_action_table, build_overall_table
from stateworth.offline.steps import PairIndex, prepare_episodes
from stateworth.offline.summaries import format_value_title, summarize_action_values
from stateworth.offline.transition_counts import fit_empirical_mdp, fit_weighted_mdp


def estimate_action_values(data: OfflineDataset, method: Method) -> ValueReport:
    """Estimate Q(s, a) under the behavior policy.

    Args:
        data: The log.
        method: A method with at least one batch target.

    Returns:
        A table with a row for every state and action, and the behavior policy's expected return.
    """
    mdp = data.mdp
    behavior_return = data.estimate_behavior_return(method)
    split_dataset = _add_pair_states(data)
    fit = fit_tabular_values(
        split_dataset, method, mdp.gamma**0.5, data.truncation_mode, data.level, data.seed
    )
    pairs = slice(mdp.state_count, split_dataset.state_count)

    # The feasible range of the split log is too wide, because it allows a reward at every half step.
    action_values = clip_estimate(
        IntervalEstimate(fit.value[pairs], fit.low[pairs], fit.high[pairs]),
        data.limit_range[:, mdp.pair_group],
    )
    extra_columns = {
        "visits": to_count_column(mdp.step_counts),
        "episodes": to_count_column(fit.statistics.episode_counts[pairs]),
    }
    if fit.mc is not None and fit.td is not None:
        extra_columns |= {"mc": fit.mc[pairs], "td": fit.td[pairs]}
    if data.weighting is not None:
        is_weighted = data.is_weighted[mdp.pair_group]
        weighted = _estimate_weighted_action_values(data)
        action_values = select_estimate(
            is_weighted, weighted["mc" if "mc" in method.batch_targets else "td"], action_values
        )
        for kind in weighted.keys() & extra_columns.keys():
            extra_columns[kind] = np.where(is_weighted, weighted[kind].value, extra_columns[kind])
    action_values = data.inherit_behavior_margins(action_values, mdp.pair_state)
    return ValueReport(
        title=format_value_title(data, "the behavior policy", by_action=True),
        summary=summarize_action_values(data, method, behavior_return),
        findings=tuple(check_action_values(data, action_values.value)),
        table=build_action_table(data, action_values, extra_columns),
        overall=build_overall_table(data, behavior_return),
    )


def _estimate_weighted_action_values(data: OfflineDataset) -> dict[str, IntervalEstimate]:
    """Return the propensity-weighted action values by Monte Carlo ("mc") and by batch TD ("td")."""
    mdp = data.mdp
    model = evaluate_in_model(data, mdp.behavior_policy)

    # With each reward replaced by its return, and a `gamma` of 0, an action value is a mean of returns.
    state_values = data.behavior_fit.value[data.state_nodes]
    load_returns = partial(
        _load_return_partition,
        bootstrap_values=np.where(np.isnan(state_values), model.imputed_values, state_values),
        gamma=data.gamma,
        truncation_mode=data.truncation_mode,
    )
    dataset = replace(
        data.dataset, partitions=[partial(load_returns, load) for load in data.dataset.partitions]
    )
    return_data = replace(data, dataset=dataset, gamma=0.0)
    return_mdp, _ = fit_empirical_mdp(return_data, mdp.action_count, fold_count=1)
    weighting = fit_propensity_weighting(return_data, return_mdp, uses_earlier_ratios=False)
    assert weighting is not None
    return_mdp, _ = fit_weighted_mdp(return_data, return_mdp, 1, weighting)
    return_data = replace(return_data, mdp=return_mdp, weighting=weighting)
    mc = evaluate_in_model(return_data, mdp.behavior_policy).action_values

    # The interval of a mean return omits the error of the bootstrap values, unlike that of `model`.
    truncation_counts = mdp.sum_by_group(data.behavior_fit.statistics.truncation_counts[data.state_nodes])
    has_bootstrapping = (truncation_counts > 0) & (data.truncation_mode == "continue")
    mc = select_estimate(has_bootstrapping[mdp.pair_group], widen_estimate(mc, model.action_values), mc)
    is_null = np.isnan(model.action_values.value)
    return {"mc": select_estimate(is_null, model.action_values, mc), "td": model.action_values}


def _load_return_partition(
    load_partition: PartitionLoader,
    *,
    bootstrap_values: FloatArray,
    gamma: float,
    truncation_mode: TruncationMode,
) -> Episodes:
    episodes = prepare_episodes(load_partition(), truncation_mode)
    return episodes._replace(reward=compute_returns(episodes, bootstrap_values, gamma))


def _add_pair_states(data: OfflineDataset) -> EpisodeDataset:
    """Return the episodes with an added state for each pair, numbered after the original states."""
    mdp = data.mdp
    load_split_partition = partial(
        _load_split_partition,
        pair_index=PairIndex(mdp.pair_codes, mdp.action_count),
        state_count=mdp.state_count,
        truncation_mode=data.truncation_mode,
    )
    return replace(
        data.dataset,
        partitions=[partial(load_split_partition, load) for load in data.dataset.partitions],
        state_group=np.concatenate([mdp.state_group, mdp.pair_group]),
    )


def _load_split_partition(
    load_partition: PartitionLoader,
    *,
    pair_index: PairIndex,
    state_count: int,
    truncation_mode: TruncationMode,
) -> Episodes:
    episodes = prepare_episodes(load_partition(), truncation_mode)
    added_states = state_count + pair_index.find_pairs(episodes)

    def interleave_steps[T: np.generic](first: ArrayLike, second: ArrayLike, dtype: type[T]) -> NDArray[T]:
        column = np.empty(2 * len(added_states), dtype)
        column[::2] = first
        column[1::2] = second
        return column

    return Episodes(
        state=interleave_steps(episodes.state, added_states, np.int32),
        reward=interleave_steps(0, episodes.reward, np.float64),
        next_state=interleave_steps(added_states, episodes.next_state, np.int32),
        terminated=interleave_steps(False, episodes.terminated, np.bool_),
        offsets=2 * episodes.offsets,
        weight=episodes.weight,
        id_hash=episodes.id_hash,
        cluster_hash=episodes.cluster_hash,
    )
