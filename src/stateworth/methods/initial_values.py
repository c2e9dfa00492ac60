"""Parsing of a method's `initial` parameter."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Protocol, TypeIs

import numpy as np

from stateworth.errors import InputError
from stateworth.validation import parse_float

# One value for all states, a value for each state in order, or a value for some states by label.
type InitialValues = float | tuple[float, ...] | dict[Hashable, float]


class _ValueTable(Protocol):
    """A Polars or pandas data frame with the columns "state" and "value"."""

    def __getitem__(self, column: str, /) -> Iterable[Hashable]: ...


def parse_initial_values(initial: object) -> InitialValues:
    """Return the initial estimates that `initial` specifies.

    Args:
        initial: A number, a sequence with a value for each state, a mapping from states to values, or a
            result or data frame with the columns "state" and "value". Null values in a table are skipped.

    Raises:
        InputError: If a value is not a finite number, or a table repeats a state.
    """
    initial = getattr(initial, "table", initial)
    if _is_value_table(initial):
        initial = _read_value_table(initial)
    if isinstance(initial, Mapping):
        return {
            state: parse_float(f"The initial value of state {state}", value)
            for state, value in initial.items()
        }
    if np.iterable(initial) and not isinstance(initial, str):
        return tuple(parse_float("An initial value", value) for value in initial)
    return parse_float("initial", initial)


def _is_value_table(value: object) -> TypeIs[_ValueTable]:
    return {"state", "value"} <= set(getattr(value, "columns", ()))


def _read_value_table(table: _ValueTable) -> dict[Hashable, object]:
    values: dict[Hashable, object] = {}
    for state, value in zip(table["state"], table["value"], strict=True):
        if state in values:
            raise InputError(
                f"The table given as `initial` must have one row for each state, but repeats state {state!r}."
            )
        values[state] = value
    return {state: value for state, value in values.items() if value is not None}
