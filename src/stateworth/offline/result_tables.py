"""The labeled tables of action values, target-policy values and policy improvements."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray, IntArray
from stateworth.estimation.result_tables import build_labeled_table, to_count_column
from stateworth.numerics.intervals import IntervalEstimate
from stateworth.offline.dataset import OfflineDataset
from stateworth.offline.empirical_mdp import EmpiricalMDP
from stateworth.offline.improvement import PolicyImprovement
from stateworth.offline.policy_iteration import PolicyUpdate
from stateworth.results.base import Finding

type NumericColumns = Mapping[str, FloatArray | IntArray]

_MAX_UNLOGGED_PAIR_COUNT = 1_000_000  # With more, a table of action values has only the logged pairs.
_UNLOGGED_PAIR_CELLS = {"visits": 0, "episodes": 0, "no_evidence": 1}  # Its other columns are null.


class ValueReport(NamedTuple):
    """The fields of an `Estimate` that differ between action values and target-policy values."""

    title: str
    summary: tuple[str, ...]
    findings: tuple[Finding, ...]
    table: pl.DataFrame
    overall: pl.DataFrame


def build_state_table(
    data: OfflineDataset, node_values: IntervalEstimate, extra_columns: NumericColumns
) -> pl.DataFrame:
    """Return a row for each state. `node_values` and `extra_columns` have an entry for each node."""
    columns = {**_get_estimate_columns(data, node_values), **extra_columns}
    state_columns = {name: column[data.state_nodes] for name, column in columns.items()}
    return build_labeled_table(data.log.states, state_columns)


def build_action_table(
    data: OfflineDataset, action_values: IntervalEstimate, extra_columns: NumericColumns
) -> pl.DataFrame:
    """Return a row for every state and action, with a null value if the log never takes the action there.

    `action_values` and `extra_columns` have an entry for each pair of `data.mdp`. If more than
    `_MAX_UNLOGGED_PAIR_COUNT` combinations of state and action are absent from the log, they get no rows.
    """
    mdp = data.mdp
    pair_count = mdp.state_count * mdp.action_count
    is_sparse = pair_count - len(mdp.pair_codes) > _MAX_UNLOGGED_PAIR_COUNT
    row_codes = mdp.pair_codes if is_sparse else np.arange(pair_count)
    logged_rows = np.searchsorted(row_codes, mdp.pair_codes)
    states, actions = np.divmod(row_codes, mdp.action_count)
    columns: dict[str, np.ndarray | pl.Series] = {"action": data.action_labels.gather(actions)}
    for name, pair_column in {**_get_estimate_columns(data, action_values), **extra_columns}.items():
        column = np.full(len(row_codes), _UNLOGGED_PAIR_CELLS.get(name, np.nan), pair_column.dtype)
        column[logged_rows] = pair_column
        columns[name] = column
    return build_labeled_table(data.log.states[states], columns)


def build_overall_table(data: OfflineDataset, expected_return: IntervalEstimate) -> pl.DataFrame:
    """Return a row for each group, with its `expected_return` per episode."""
    return build_labeled_table(data.group_labels, _get_estimate_columns(data, expected_return))


def build_policy_table(data: OfflineDataset, update: PolicyUpdate) -> pl.DataFrame:
    """Return a row for each pair that has a positive probability after `update`."""
    policy = data.mdp.mix_with_behavior_policy(update.is_selected)
    pair_indices = np.flatnonzero(policy)
    columns: dict[str, np.ndarray | pl.Series] = {
        "action": data.get_pair_action_labels(pair_indices),
        "probability": policy[pair_indices],
    }
    return build_labeled_table(data.get_pair_state_labels(pair_indices), columns)


def build_comparison_table(data: OfflineDataset, improvement: PolicyImprovement) -> pl.DataFrame:
    """Return two rows for each group: the expected returns of the "logged" and the "improved" policy."""
    returns = {"logged": improvement.behavior_return, "improved": improvement.improved_return}
    group_count = data.dataset.group_count
    labels = data.group_labels
    if labels.width:
        labels = labels[np.repeat(np.arange(group_count), len(returns))]
    columns = {"policy": np.tile(list(returns), group_count)}
    for name in IntervalEstimate._fields:
        columns[name] = np.column_stack([getattr(estimate, name) for estimate in returns.values()]).ravel()
    return build_labeled_table(labels, columns)


def build_changes_table(data: OfflineDataset, update: PolicyUpdate) -> pl.DataFrame:
    """Return a row for each state that `update` changes.

    The rows whose action differs from the most frequent logged action come first. In the remaining rows,
    the change only raises the probability of that action to 1. Within each of these two sets, the rows are
    sorted by descending gain.

    The gain of a change is its advantage times the occupancy of its state under the behavior policy. By the
    performance difference lemma, the gains sum to the total gain that policy iteration predicts.
    """
    mdp = data.mdp
    pair_occupancy = mdp.compute_occupancy(mdp.behavior_policy)[mdp.pair_state]
    pair_indices = np.flatnonzero(update.is_selected)
    # Single precision keeps rounding error from reordering equal gains.
    sort_keys = (pair_occupancy * update.advantage)[pair_indices].astype(np.float32)
    most_frequent_pairs = _find_most_frequent_pairs(mdp, mdp.pair_state[pair_indices])
    order = np.lexsort((-sort_keys, pair_indices == most_frequent_pairs))
    pair_indices = pair_indices[order]

    states = mdp.pair_state[pair_indices]
    occupancy = pair_occupancy[pair_indices]
    advantage = update.advantage[pair_indices]
    half_width = update.half_width[pair_indices]
    columns: dict[str, np.ndarray | pl.Series] = {
        "logged": data.get_pair_action_labels(most_frequent_pairs[order]),
        "action": data.get_pair_action_labels(pair_indices),
        "gain": occupancy * advantage,
        "low": occupancy * (advantage - half_width),
        "high": occupancy * (advantage + half_width),
        "advantage": advantage,
        "tried": to_count_column(mdp.step_counts)[pair_indices],
        "state_visits": to_count_column(mdp.sum_by_state(mdp.step_counts))[states],
    }
    return build_labeled_table(data.get_pair_state_labels(pair_indices), columns)


def _find_most_frequent_pairs(mdp: EmpiricalMDP, states: IntArray) -> IntArray:
    """Return the index of the pair with the most steps in each of `states`."""
    by_state_then_frequency = np.lexsort((-mdp.step_counts, mdp.pair_state))
    return by_state_then_frequency[np.searchsorted(mdp.pair_state, states)]


def _get_estimate_columns(data: OfflineDataset, estimate: IntervalEstimate) -> dict[str, FloatArray]:
    """Return the columns value, low and high. If all returns are 0, the limits have no scale and are null."""
    if not data.behavior_fit.statistics.observed_range.any():
        nulls = np.full(len(estimate.value), np.nan)
        estimate = estimate._replace(low=nulls, high=nulls)
    return estimate._asdict()
