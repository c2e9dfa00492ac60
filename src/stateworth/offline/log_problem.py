"""The maximum-likelihood model of a log as a `Problem`, for certainty equivalence."""

from dataclasses import replace
from os import PathLike

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, IntArray
from stateworth.errors import InputError
from stateworth.estimation.label_lookup import find_table_rows
from stateworth.messages import format_count, format_list
from stateworth.numerics.csr import rows_to_indptr
from stateworth.numerics.graphs import find_ancestors
from stateworth.problems.builder import Transitions, build_problem
from stateworth.problems.mdp import Problem
from stateworth.results.transition_counts import TERMINATED, TransitionCounts
from stateworth.tables.labels import to_label_text
from stateworth.tables.paths import has_path_syntax
from stateworth.tables.policies import read_policy, read_policy_table

_NAME = "the model of the log"
_TERMINAL_LABEL = "(end)"
_BEFORE_START_LABEL = "(start)"  # As in the policy of `improve`.


def build_log_problem(counts: TransitionCounts) -> Problem:
    """Return the problem whose probabilities, policy and start distribution are the frequencies in `counts`.

    A state that spans several columns has the text of a tuple as its label. If the labels are text, each
    episode ends in the state "(end)". Otherwise, a terminated transition has its own state as next state.

    Raises:
        InputError: If the log does not determine the value of a state.
    """
    if counts.transitions.is_empty():
        raise InputError(
            "Every episode is truncated, so `cut_off='drop'` leaves no step to build a problem from."
        )
    transitions = counts.transitions.with_columns(
        probability=pl.col("weight") / pl.col("weight").sum().over("state", "action")
    )
    state, action, next_state = (transitions[name].to_numpy() for name in ("state", "action", "next_state"))
    terminated = next_state == TERMINATED

    # With `cut_off='drop'`, some states of the log occur in no transition.
    used_states = np.union1d(state, next_state[~terminated])
    labels = _format_state_labels(counts.states).gather(used_states)
    state, next_state = np.searchsorted(used_states, [state, np.where(terminated, state, next_state)])
    _check_values_are_determined(labels, state, next_state, terminated, counts.gamma)
    if labels.dtype == pl.String and terminated.any() and _TERMINAL_LABEL not in labels:
        next_state = np.where(terminated, len(labels), next_state)
        labels = pl.concat([labels, pl.Series(labels.name, [_TERMINAL_LABEL])])

    probability, reward = transitions["probability"].to_numpy(), transitions["reward"].to_numpy()
    problem = build_problem(
        _NAME,
        labels,
        counts.actions.to_series(),
        Transitions(state, action, next_state, probability, reward, terminated),
    )
    pair_counts = transitions.group_by("state", "action").agg(pl.sum("count")).sort("state", "action")
    policy = pair_counts.select(pl.col("count") / pl.sum("count").over("state")).to_series()
    start_states = np.searchsorted(used_states, counts.starts["state"])
    start_counts = np.bincount(start_states, counts.starts["count"], len(labels))
    return replace(
        problem,
        policy=policy.to_numpy(writable=True),
        start=start_counts / start_counts.sum(),
        gamma=counts.gamma,
        notes=counts.notes,
    )


def _format_state_labels(states: pl.DataFrame) -> pl.Series:
    """Return the only column of `states`, or else the text of each row as a tuple: "('cart', 2)"."""
    if states.width == 1:
        column = states.to_series()
        return column if column.dtype.is_integer() else to_label_text(column)
    columns = []
    for column in states:
        # A label is the same whether the log stores the number 2 as a number or as text.
        text = to_label_text(column)
        integers = text.cast(pl.Int64, strict=False)
        columns.append(integers if integers.cast(pl.String).equals(text) else text)
    return pl.Series([str(row) for row in zip(*(column.to_list() for column in columns), strict=True)])


def _check_values_are_determined(
    labels: pl.Series, state: IntArray, next_state: IntArray, terminated: BoolArray, gamma: float
) -> None:
    """Raise `InputError` for a state with no step or, if `gamma` is 1, with no path to a termination."""
    is_determined = np.bincount(state, minlength=len(labels)) > 0
    reason = "only at the end of a truncated episode"
    if is_determined.all() and gamma == 1:
        can_terminate = np.bincount(state[terminated], minlength=len(labels)) > 0
        is_determined = find_ancestors(
            rows_to_indptr(state, len(labels)), next_state.astype(np.int32), can_terminate
        )
        reason = "only in cycles that no episode is seen to leave"
    if not is_determined.all():
        undetermined_labels = labels.filter(~is_determined)
        raise InputError(
            f"The log has {format_count(len(undetermined_labels), 'state')} {reason}: "
            f"{format_list(undetermined_labels)}. A problem needs the value of every state. Estimate with "
            "coarser `state` columns, with `cut_off='end'` if the truncated episodes really ended, or with "
            "`cut_off='drop'` if they were truncated at random."
        )


def relabel_policy(policy: object, states: pl.DataFrame) -> object:
    """Replace the columns of `states` in the table `policy` with one column of the problem's state labels.

    `improve` returns such a table. A `policy` that lacks those columns is returned unchanged.
    """
    is_file = isinstance(policy, PathLike) or (isinstance(policy, str) and has_path_syntax(policy))
    is_table = is_file or hasattr(policy, "columns") or hasattr(policy, "table")
    if not is_table or states.columns == ["state"]:
        return policy
    if not all(map(read_policy_table(policy).find_column, states.columns)):
        return policy
    table = read_policy(policy, states.columns)
    known_labels = [to_label_text(column).fill_null(_BEFORE_START_LABEL) for column in states]
    indices = find_table_rows([table[name] for name in states.columns], known_labels, "keep")
    if indices.has_nulls():
        label = table[states.columns].filter(indices.is_null()).row(0)
        raise InputError(
            f"`policy` has the state {format_list(map(repr, label))}, which the log does not have."
        )
    return table.select("action", "probability", state=_format_state_labels(states).gather(indices))
