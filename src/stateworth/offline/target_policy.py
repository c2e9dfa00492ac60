"""Conversion of the `policy` argument to a probability for each state-action pair of a log."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.logs.reader import ParsedLog
from stateworth.messages import format_list
from stateworth.offline.dataset import OfflineDataset
from stateworth.results.solution import Solution
from stateworth.tables.labels import align_labels, to_label_text
from stateworth.tables.policies import read_policy, read_policy_table
from stateworth.validation import matches_keyword

_EXAMPLE_STATE_COUNT = 3


class TargetPolicy(NamedTuple):
    """A policy to evaluate, aligned with the pairs of an `EmpiricalMDP`.

    Attributes:
        probabilities: pi(a | s) for each pair. If they sum to less than 1 in a state, the remainder belongs
            to actions that the log never takes in that state.
        unlisted_states: The visited states that the policy omits. It follows the behavior policy there.
        unlogged_actions: The labels of the policy's actions that the log never takes in any state.
    """

    probabilities: FloatArray
    unlisted_states: IntArray
    unlogged_actions: list[str]


def align_target_policy(data: OfflineDataset, policy: object) -> TargetPolicy:
    """Read `policy`, and match its state and action labels to those of the log.

    Args:
        data: The log.
        policy: "uniform", or any source that `read_policy` accepts.

    Returns:
        The policy's probability for each pair of `data.mdp`, and the labels that did not match.

    Raises:
        InputError: `policy` is invalid or "optimal", or none of its states is in the log.
    """
    mdp = data.mdp
    if matches_keyword(policy, "uniform"):
        probabilities = np.full(len(mdp.pair_state), 1 / mdp.action_count)
        return TargetPolicy(probabilities, unlisted_states=np.zeros(0, int), unlogged_actions=[])
    if matches_keyword(policy, "optimal"):
        raise InputError(
            "`policy='optimal'` is not available for a log, which does not determine the optimal policy. "
            "Use improve to find a better policy than the logged one."
        )

    state_columns = _select_state_columns(data.log, policy)
    # The state columns are renamed so that they cannot collide with "action", "probability" or "index".
    join_keys = [f"state_{index}" for index in range(len(state_columns))]
    policy_rows = read_policy(policy, state_columns)
    policy_rows.columns = [*join_keys, "action", "probability"]
    log_states = pl.DataFrame([to_label_text(data.policy_state_labels[name]) for name in state_columns])
    log_states.columns = join_keys
    log_actions = to_label_text(data.action_labels).alias("action")
    policy_rows = policy_rows.with_columns(
        align_labels(policy_rows[log_labels.name], log_labels) for log_labels in [*log_states, log_actions]
    )

    is_listed = np.zeros(mdp.state_count, bool)
    is_listed[log_states.with_row_index().join(policy_rows, join_keys, "semi")["index"].to_numpy()] = True
    if not is_listed.any():
        raise InputError(
            f"No state of `policy` ({_format_example_states(policy_rows.select(join_keys))}) is a state of "
            f"the log ({_format_example_states(log_states)}). Use the same labels in both."
        )

    pairs = log_states[mdp.pair_state].with_columns(log_actions.gather(mdp.pair_action))
    pairs = pairs.join(policy_rows, [*join_keys, "action"], "left", maintain_order="left")
    listed_probabilities = pairs["probability"].fill_null(0).to_numpy()
    policy_actions = policy_rows.filter(pl.col("probability") > 0)["action"].unique().sort()
    return TargetPolicy(
        probabilities=np.where(is_listed[mdp.pair_state], listed_probabilities, mdp.behavior_policy),
        unlisted_states=np.flatnonzero(~is_listed & (mdp.visit_counts > 0)),
        unlogged_actions=policy_actions.filter(~policy_actions.is_in(log_actions.implode())).to_list(),
    )


def _select_state_columns(log: ParsedLog, policy: object) -> list[str]:
    """Return the label columns that `policy` depends on. It may omit the `by` and `history` columns."""
    all_columns = log.states.columns
    required_columns = list(log.schema.state)
    if all_columns == required_columns or isinstance(policy, list | tuple | np.ndarray | Solution):
        return required_columns
    if isinstance(policy, Mapping) and "action" not in policy:
        has_extended_keys = all(isinstance(key, tuple) and len(key) > len(required_columns) for key in policy)
        return all_columns if has_extended_keys else required_columns
    table = read_policy_table(policy)
    return [name for name in all_columns if name in required_columns or table.find_column(name)]


def _format_example_states(labels: pl.DataFrame) -> str:
    # One extra row makes `format_list` show that the list continues.
    rows = labels.unique(maintain_order=True).head(_EXAMPLE_STATE_COUNT + 1).rows()
    return format_list((repr(row[0] if len(row) == 1 else row) for row in rows), _EXAMPLE_STATE_COUNT)
