"""Conversion of a policy in any supported form to a table of state, action and probability."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import NamedTuple, TypeGuard

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray
from stateworth.errors import InputError, make_unknown_name_error
from stateworth.messages import format_list
from stateworth.probabilities import find_invalid_sums
from stateworth.tables.labels import format_labels, to_label_text
from stateworth.tables.paths import has_path_syntax
from stateworth.tables.readers import read_table
from stateworth.tables.table import Table
from stateworth.tables.text_blocks import EncodingError
from stateworth.validation import parse_float


class _PolicyCheck(NamedTuple):
    is_invalid: pl.Expr  # Evaluated for each row.
    description: str  # A format string, in which {total} is the sum of the state's probabilities.


def read_policy(source: object, state_columns: Sequence[str] = ("state",)) -> pl.DataFrame:
    """Read and validate a policy.

    Args:
        source: A table or file with the columns state, action and optionally probability; a result that
            holds a policy; a mapping from each state to an action or to action probabilities; or an array
            of actions or action probabilities, indexed by state.
        state_columns: The columns that identify a state. If there are several, a mapping has tuple keys.

    Returns:
        A table with `state_columns` and "action" as text, and "probability", which sums to 1 in each state.

    Raises:
        InputError: `source` has an unsupported type, lacks a column, or has invalid probabilities.
    """
    if isinstance(result_policy := getattr(source, "policy", None), pl.DataFrame):
        source = result_policy
    if isinstance(source, str) and not has_path_syntax(source):
        raise make_unknown_name_error("`policy`", source, ["uniform", "optimal", "FILE.csv"])
    if _is_array_like(source):
        source = dict(enumerate(source))

    # A mapping that has the column names as keys is a table, not a mapping from states.
    if isinstance(source, Mapping) and not {"action", *state_columns} <= source.keys():
        rows = _convert_mapping(source, state_columns)
        policy_name = "the policy"
    elif (
        isinstance(source, str | PathLike | Mapping) or hasattr(source, "columns") or hasattr(source, "table")
    ):
        table = read_policy_table(source)
        rows = _convert_table(table, state_columns)
        policy_name = f"the policy in {table.name}"
    else:
        raise InputError(
            f"`policy` has the unsupported type {type(source).__name__}. Pass 'uniform', 'optimal', a table "
            "or file with the columns state, action[, probability], or a mapping from states to actions."
        )
    return _normalize_probabilities(rows.drop_nulls("action"), list(state_columns), policy_name)


def read_policy_table(source: object) -> Table:
    """Read a policy from a table or a file, without parsing it. No reading option applies to a policy."""
    try:
        return read_table(source)
    except EncodingError:
        raise InputError(f"The policy in {source} is not valid UTF-8 text. Save the file as UTF-8.") from None


def _is_array_like(value: object) -> TypeGuard[Iterable[object]]:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _convert_mapping(policy: Mapping[object, object], state_columns: Sequence[str]) -> pl.DataFrame:
    """Return a row for each state of `policy` and each of its actions."""
    state_keys: list[tuple[object, ...]] = []
    actions: list[object] = []
    probabilities: list[float] = []
    for state, entry in policy.items():
        state_key = state if isinstance(state, tuple) and len(state_columns) > 1 else (state,)
        if len(state_key) != len(state_columns):
            raise InputError(
                f"State {state!r} of `policy` must be a tuple of ({format_list(state_columns)})."
            )
        for action, probability in _get_action_probabilities(entry):
            state_keys.append(state_key)
            actions.append(action)
            probabilities.append(parse_float(f"A probability in state {state!r} of `policy`", probability))
    state_labels = {
        column: format_labels(state_key[column_index] for state_key in state_keys)
        for column_index, column in enumerate(state_columns)
    }
    return pl.DataFrame(
        {**state_labels, "action": format_labels(actions), "probability": np.array(probabilities)}
    )


def _get_action_probabilities(entry: object) -> Iterable[tuple[object, object]]:
    """Return the (action, probability) pairs of `entry`: an array, a mapping or a single action."""
    if _is_array_like(entry):
        return enumerate(entry)
    return entry.items() if isinstance(entry, Mapping) else [(entry, 1)]


def _convert_table(table: Table, state_columns: Sequence[str]) -> pl.DataFrame:
    """Return the policy columns of `table`. Without a probability column, each row has probability 1."""
    columns: dict[str, pl.Series | FloatArray] = {}
    for name in (*state_columns, "action"):
        column = table.find_column(name)
        if not column and list(state_columns) == [name]:  # A single state column may be named "state".
            column = table.find_column("state")
        if column is None:
            raise InputError(
                f"The policy in {table.name} has no {name!r} column, only "
                f"{format_list(table.frame.columns)}. Expected the columns {', '.join(state_columns)}, "
                "action[, probability]."
            )
        columns[name] = to_label_text(table.parse_labels(column, optional=name == "action"))
    if probability_column := table.find_column("probability", "prob"):
        # A probability has no thousands separator, so a comma in it is a decimal mark.
        cells = to_label_text(table.parse_labels(probability_column, optional=True))
        decimal = "," if cells.str.contains(",", literal=True).any() else "."
        columns["probability"] = replace(table, decimal=decimal).parse_numbers(probability_column)
    else:
        columns["probability"] = np.ones(table.frame.height)
    return pl.DataFrame(columns)


def _normalize_probabilities(rows: pl.DataFrame, state_columns: list[str], policy_name: str) -> pl.DataFrame:
    """Validate the probabilities in `rows`, and rescale them to remove rounding error from their sums."""
    if rows.is_empty():
        raise InputError(f"There is no action in {policy_name}. Specify an action for each state.")
    probability = pl.col("probability")
    state_total = probability.sum().over(state_columns)
    state_indices = rows.select(pl.struct(state_columns).rank("dense") - 1).to_series().to_numpy()
    is_sum_invalid = find_invalid_sums(rows["probability"].to_numpy(), state_indices)
    checks = [
        _PolicyCheck(probability < 0, "has a probability below 0"),
        _PolicyCheck(pl.len().over(*state_columns, "action") > 1, "lists an action twice"),
        _PolicyCheck(
            pl.lit(pl.Series(is_sum_invalid[state_indices])),
            "has probabilities that sum to {total:.9g}, not 1",
        ),
    ]
    for check in checks:
        is_invalid = rows.select(check.is_invalid).to_series()
        if is_invalid.any():
            *state_labels, total = rows.select(*state_columns, state_total).filter(is_invalid).row(0)
            raise InputError(
                f"State {', '.join(map(repr, state_labels))} of {policy_name} "
                f"{check.description.format(total=total)}. Specify one action for each state, or one row for "
                "each action with its probability."
            )
    return rows.with_columns(probability / state_total)
