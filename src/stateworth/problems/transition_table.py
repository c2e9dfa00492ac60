"""Problems from a table or file with one row for each transition."""

from dataclasses import replace

import polars as pl

from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.messages import format_list
from stateworth.problems.builder import DEFAULT_ACTION, Transitions, build_problem
from stateworth.problems.label_variants import describe_label_variants, find_label_variants
from stateworth.problems.mdp import Problem
from stateworth.tables.labels import find_label_indices, unify_state_labels
from stateworth.tables.readers import read_table
from stateworth.tables.table import Table


def from_table(
    source: object, *, encoding: str | None = None, decimal: str | None = None, sheet: str | int | None = None
) -> Problem:
    """Read a problem from a transition table. The parameters are those of `read_table`.

    The columns are state, [action,] next_state, probability, reward[, terminated][, reward_sd]. A state with
    no rows is terminal, and a row with an empty next_state ends the episode. Unless its row is terminated,
    a next state with no rows is matched to a state regardless of case, spaces and Unicode form.

    Raises:
        InputError: `source` cannot be read, a column is missing, or a value is invalid.
    """
    table = read_table(source, encoding=encoding, decimal=decimal, sheet=sheet)
    states = table.parse_labels(_require_column(table, "state"))
    next_states = table.parse_labels(_require_column(table, "next_state"), optional=True)
    probability_column = _require_column(table, "probability", "prob", "p")
    reward_column = _require_column(table, "reward")
    action_column = table.find_column("action")
    terminated_column = table.find_column("terminated", "done")
    reward_sd_column = table.find_column("reward_sd")

    row_count = len(states)
    states, next_states = unify_state_labels(states, next_states)
    is_terminated = next_states.is_null().to_numpy()
    if terminated_column:
        is_terminated = is_terminated | table.parse_booleans(terminated_column)
    if variants := find_label_variants(next_states.filter(~is_terminated), states):
        next_states = next_states.replace(variants)
    if action_column:
        actions = table.parse_labels(action_column)
    else:
        actions = pl.repeat(DEFAULT_ACTION, row_count, eager=True)
    # A terminated transition still needs a valid next state index, so an empty one is set to the row's state.
    state_labels, state_indices = _factorize_labels(pl.concat([states, next_states.fill_null(states)]))
    action_labels, action_indices = _factorize_labels(actions)

    def parse_numbers(column: str) -> FloatArray:
        """Return `column` as floats. An error about a non-finite value also names its state and action."""
        try:
            return table.parse_numbers(column)
        except InputError as error:
            values = table.parse_optional_numbers(column).cast(pl.Float64)
            row_index = (~values.is_finite()).fill_null(True).arg_true()[0]
            location = f"state {states[row_index]!r}"
            if action_column:
                location += f", action {actions[row_index]!r}"
            raise InputError(f"{error} That row is a transition of {location}.") from None

    probabilities = parse_numbers(probability_column)
    rewards = parse_numbers(reward_column)
    transitions = Transitions(
        state=state_indices[:row_count],
        action=action_indices,
        next_state=state_indices[row_count:],
        probability=probabilities,
        reward=rewards,
        terminated=is_terminated,
        reward_sd=parse_numbers(reward_sd_column) if reward_sd_column else None,
    )
    problem = build_problem(table.name, state_labels, action_labels, transitions)
    return replace(problem, notes=describe_label_variants(variants))


def _require_column(table: Table, name: str, *aliases: str) -> str:
    if (column := table.find_column(name, *aliases)) is None:
        raise InputError(
            f"There is no {name!r} column in {table.name}, only {format_list(table.frame.columns)}. A "
            "transition table has the columns state, [action,] next_state, probability, reward[, terminated]."
        )
    return column


def _factorize_labels(labels: pl.Series) -> tuple[pl.Series, IntArray]:
    """Return the distinct `labels`, and the index of each label among them.

    Numeric labels are sorted. Other labels are in order of first appearance.
    """
    distinct_labels = (
        labels.unique().sort() if labels.dtype.is_numeric() else labels.unique(maintain_order=True)
    )
    return distinct_labels, find_label_indices(labels, distinct_labels)
