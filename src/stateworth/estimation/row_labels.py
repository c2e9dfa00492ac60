"""Reading of the group, state and action of rows to predict, which need no reward and no next state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray
from stateworth.errors import InputError
from stateworth.logs.columns import format_column_names
from stateworth.logs.encoding import (
    build_positional_frame,
    concatenate_labels,
    encode_episode_ids,
    encode_labels,
)
from stateworth.logs.paths import find_path_separator, parse_paths
from stateworth.logs.schema import LogSchema
from stateworth.tables.coercion import to_labels
from stateworth.tables.expressions import compile_expression
from stateworth.tables.labels import match_integer_spelling
from stateworth.tables.table import Table, TableChunk


@dataclass(frozen=True, kw_only=True)
class RowLayout:
    """The part of a `LogSchema` that determines the labels of a row. Its fields are saved in a model file.

    Attributes:
        lag_columns: The names of the columns that `history` adds to the state, such as "page_lag1".
        action: The action column if values are by action, and otherwise "".
        expression_columns: The columns that each SQL expression reads, by its text.
    """

    by: Sequence[str]
    state: Sequence[str]
    entered_state: Sequence[str]
    lag_columns: Sequence[str]
    action: str
    path: str
    path_separator: str
    history: int
    similar_labels: str | None
    # The remaining fields determine the previous states of a row, for `history`.
    episode: Sequence[str]
    order: Sequence[str]
    next_state: Sequence[str]
    terminated: str
    truncated: str
    where: str
    duplicates: str | None
    date_formats: Mapping[str, str | None]
    expression_columns: Mapping[str, Sequence[str]]

    @classmethod
    def from_schema(cls, schema: LogSchema, state_columns: Sequence[str], *, by_action: bool) -> Self:
        """Return the layout for an estimate with `state_columns`, which include those of `history`."""
        values = {field.name: getattr(schema, field.name, None) for field in fields(cls)}
        values["lag_columns"] = state_columns[len(schema.state) :]
        if len(state_columns) == len(schema.state):
            values["history"] = 0  # A removal effect belongs to the current state, whatever its history.
        values["action"] = schema.action if by_action else ""
        values["expression_columns"] = {text: item.columns for text, item in schema.expressions.items()}
        return cls(**values)  # type: ignore[arg-type]

    def is_valid(self, label_count: int) -> bool:
        """Return whether the fields have their declared types, and describe `label_count` columns."""
        name_lists = [self.by, self.state, self.entered_state, self.lag_columns, self.episode, self.order]
        name_lists += [self.next_state, *self.expression_columns.values()]
        texts = [self.action, self.path, self.path_separator, self.terminated, self.truncated, self.where]
        texts += [name for names in name_lists for name in names]
        texts += [self.date_formats[name] or "" for name in self.order]
        return (
            all(isinstance(text, str) for text in texts)
            and type(self.history) is int
            and {len(self.entered_state), len(self.next_state)} <= {0, len(self.state)}
            and len(self.lag_columns) == len(self.state) * self.history
            and len(self.by) + len(self.state) + len(self.lag_columns) + bool(self.action) == label_count
        )


def read_row_labels(rows: Table, layout: RowLayout, date_format: str | None) -> list[pl.Series]:
    """Return the label columns of `rows`: the groups, the state, the previous states, then any action.

    The state of a path is its last state.

    Raises:
        InputError: If a column is missing, or a cell is invalid.
    """
    groups = _read_columns(rows, layout.by, "`by`")
    if layout.path and rows.find_column(layout.path):
        states = _read_last_states(rows, layout)
    else:
        names = layout.entered_state if _has_columns(rows, layout.entered_state) else layout.state
        states = _read_columns(rows, names, "`state`")
        if layout.path or _has_columns(rows, layout.lag_columns):
            states += _read_columns(rows, layout.lag_columns, "`history`")
        elif layout.history:
            states += _read_previous_states(rows, states, layout, date_format)
    return [*groups, *states, *_read_columns(rows, [layout.action] * bool(layout.action), "`action`")]


def _has_columns(rows: Table, names: Sequence[str]) -> bool:
    return bool(names) and all(map(rows.find_column, names))


def _read_columns(rows: Table, names: Sequence[str], parameter: str) -> list[pl.Series]:
    """Return the columns `names`, which the estimate read for `parameter`, as scalar labels."""
    columns = []
    for name in names:
        if rows.find_column(name) is None:
            raise InputError(
                f"The model needs the column {name!r}, which its estimate used for {parameter}, but "
                f"{rows.name} has only {format_column_names(tuple(rows.frame.columns))}. Add or rename a "
                "column."
            )
        column = rows.get_raw_column(name)
        # A join accepts these types as they are, and parsing would add a pass over the rows.
        is_joinable = column.dtype.is_integer() or column.dtype in (pl.String, pl.Categorical, pl.Enum)
        columns.append(column if is_joinable else rows.parse_labels(name, optional=True))
    return columns


def _read_last_states(rows: Table, layout: RowLayout) -> list[pl.Series]:
    """Return the last state of each path, and then its previous states."""
    # In a chunk whose paths have one state each, a comma in a label must not be taken as the separator.
    has_arrows = find_path_separator(rows.get_raw_column(layout.path)) == ">"
    states, path_index = parse_paths(rows, layout.path, ">" if has_arrows else layout.path_separator)
    lengths = np.bincount(path_index, minlength=rows.frame.height)
    last_step = np.cumsum(lengths) - 1
    return [
        states.gather(pl.Series(last_step - lag).set(pl.Series(lengths <= lag), None))
        for lag in range(layout.history + 1)
    ]


def _read_previous_states(
    rows: Table, states: list[pl.Series], layout: RowLayout, date_format: str | None
) -> list[pl.Series]:
    """Return the columns of the previous states of each row, in episodes that are formed as in a log."""
    if rows.frame.is_empty():
        return states * layout.history
    # Without ids, only the next states or the end flags separate the episodes.
    boundary_columns = (
        layout.episode or layout.next_state or _get_condition_columns(layout, layout.terminated)
    )
    required_columns = (*boundary_columns, *layout.order)
    if not _has_columns(rows, required_columns):
        raise InputError(
            f"The estimate used `history`, so {rows.name} needs either the columns that arrange its rows in "
            f"episodes ({format_column_names(required_columns)}), or those of the previous states "
            f"({format_column_names(tuple(layout.lag_columns))})."
        )
    id_columns = [rows.parse_labels(name) for name in (*layout.episode, *layout.by)]
    ids = encode_episode_ids(id_columns) if id_columns else np.zeros(rows.frame.height, int)
    keys = [ids] + [
        rows.refine_sort_key(name, rows.parse_sort_key(name, date_format or layout.date_formats[name]))
        for name in layout.order
    ]
    key_frame = build_positional_frame([pl.Series(key) for key in keys])
    order = key_frame.select(pl.arg_sort_by(key_frame.columns, maintain_order=True)).to_series().to_numpy()

    # A row that the estimate would have ignored gets previous states, but is no other row's previous state.
    is_step = _evaluate_condition(rows, layout, layout.where, date_format, default=True)
    if layout.duplicates == "drop":
        is_step &= build_positional_frame([*key_frame, *states]).to_struct().is_last_distinct().to_numpy()
    is_final = _evaluate_condition(rows, layout, layout.terminated, date_format, default=False)
    is_final |= _evaluate_condition(rows, layout, layout.truncated, date_format, default=False)

    # For each position in `order`, the last position before it that is a step, or -1.
    step_positions = np.where(is_step[order], np.arange(len(order)), -1)
    previous_position = np.maximum.accumulate(np.append(-1, step_positions[:-1]))
    previous_row = np.empty(len(order), int)
    previous_row[order] = order[previous_position]
    is_linked = (ids[previous_row] == ids) & ~is_final[previous_row]
    is_linked[order[previous_position < 0]] = False
    if _has_columns(rows, layout.next_state):
        for state, name in zip(states, layout.next_state, strict=True):
            next_state = rows.parse_labels(name, optional=True).gather(previous_row)
            is_linked &= next_state.is_not_null().to_numpy()
            if not layout.episode:
                labels = concatenate_labels([to_labels(state), match_integer_spelling(state, next_state)])
                is_linked &= np.equal(*encode_labels([labels]).codes.reshape(2, -1))

    previous_indices = pl.Series(previous_row).set(pl.Series(~is_linked), None)
    lagged_states = []
    for _ in range(layout.history):
        states = [column.gather(previous_indices) for column in states]
        lagged_states += states
    return lagged_states


def _get_condition_columns(layout: RowLayout, condition: str) -> Sequence[str]:
    return layout.expression_columns.get(condition, [condition])


def _evaluate_condition(
    rows: Table, layout: RowLayout, condition: str, date_format: str | None, *, default: bool
) -> BoolArray:
    """Return the column or expression `condition`, or `default` if it is "" or `rows` lacks its columns."""
    if not (condition and all(map(rows.find_column, _get_condition_columns(layout, condition)))):
        return np.full(rows.frame.height, default)
    if condition not in layout.expression_columns:
        return rows.parse_booleans(condition)
    chunk = TableChunk(
        rows.locator,
        tuple(rows.frame.columns),
        lambda _: rows.frame,
        rows.decimal,
        rows.is_semicolon_delimited,
    )
    return compile_expression(condition, [chunk], date_format).evaluate_condition(rows).copy()
