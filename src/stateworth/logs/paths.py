"""Parsing of a column of paths, in which each cell holds the states of one episode: "a > b > c"."""

from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import IntArray
from stateworth.tables.labels import to_label_text
from stateworth.tables.table import Table

_SEPARATOR = ">"
_SEPARATOR_VARIANTS = [" > ", "->", "=>", "\N{RIGHTWARDS ARROW}"]
_SEPARATOR_PATTERN = "[>\N{RIGHTWARDS ARROW}]"
_FALLBACK_SEPARATORS = (
    "|;,"  # These may also occur in a label, so they are used only if no cell has an arrow.
)
_FALLBACK_SEPARATOR_PATTERN = r"\w\s*[{}]\s*\w"
_TOTALS_PATTERN = r"(?i)^(grand )?totals?:?$"

# A list as pandas writes it to a text file: ['a', 'b'] or [1, 2].
_LIST_LITERAL_PATTERN = r"""^\[(['"].*['"]|[-\d., ]*)\]$"""
_LIST_ITEM_PATTERN = r"""'[^']*'|"[^"]*"|[-\d.]+"""
_QUOTED_ITEM_PATTERN = r"""^['"](.*)['"]$"""
_LIST_LITERAL_SAMPLE_SIZE = 100


class PathSteps(NamedTuple):
    """The steps of all paths of a table, concatenated."""

    states: pl.Series
    path_index: IntArray  # per step: the index of its path's row in the table


def find_path_separator(column: pl.Series) -> str:
    """Return the separator of the paths in `column`, ">" for lists, or "" if no cell has several states."""
    if column.dtype in (pl.Categorical, pl.Enum):
        column = column.cast(pl.String)
    if column.dtype != pl.String:
        return _SEPARATOR if column.dtype == pl.List else ""
    if column.str.contains(_SEPARATOR_PATTERN).any() or _has_list_literals(column):
        return _SEPARATOR
    patterns = {
        separator: _FALLBACK_SEPARATOR_PATTERN.format(separator) for separator in _FALLBACK_SEPARATORS
    }
    return next(
        (separator for separator, pattern in patterns.items() if column.str.contains(pattern).any()), ""
    )


def parse_paths(table: Table, column_name: str, separator: str) -> PathSteps:
    """Split the paths in the column `column_name` of `table` into steps. A text cell is split at `separator`.

    Raises:
        InputError: If a path is empty, has an empty state, or appears not to be a path.
    """
    paths = table.get_raw_column(column_name)
    if paths.dtype != pl.List:
        paths = _split_path_text(table, column_name, separator)
    lengths = paths.list.len().fill_null(0).to_numpy()
    table.reject_cells(column_name, lengths == 0, "A path must have at least one state.")

    states = paths.explode() if len(paths) else paths.cast(pl.List(pl.String)).explode().clear()
    if states.dtype == pl.String:
        states = states.str.strip_chars().replace("", None)
    path_index = np.repeat(np.arange(len(paths)), lengths)
    has_missing_state = np.zeros(len(paths), bool)
    has_missing_state[path_index[states.is_null().to_numpy()]] = True
    table.reject_cells(column_name, has_missing_state, "A state is missing. Write paths as a > b > c.")
    return PathSteps(states, path_index)


def _split_path_text(table: Table, column_name: str, separator: str) -> pl.Series:
    """Return the list of states in each cell of a text column."""
    text = to_label_text(table.parse_labels(column_name))
    is_totals_row = np.zeros(len(text), bool)
    is_totals_row[-1:] = text.tail(1).str.contains(_TOTALS_PATTERN)
    table.reject_cells(
        column_name, is_totals_row, "This appears to be a row of totals, not a path. Remove it."
    )

    if _has_list_literals(text):
        items = text.str.extract_all(_LIST_ITEM_PATTERN)
        return items.list.eval(pl.element().str.replace(_QUOTED_ITEM_PATTERN, "$1"))
    if separator != _SEPARATOR:
        advice = f"The first rows separate their states with {separator!r}. Use one separator throughout."
        table.reject_cells(column_name, text.str.contains(_SEPARATOR_PATTERN).to_numpy(), advice)
        return text.str.split(separator)
    paths = text.str.replace_many(_SEPARATOR_VARIANTS, [_SEPARATOR]).str.split(_SEPARATOR)
    if paths.list.len().max() == 1:
        table.reject_cells(
            column_name,
            text.str.contains(_FALLBACK_SEPARATOR_PATTERN.format(_FALLBACK_SEPARATORS)).to_numpy(),
            "No path has a second state, so the separator may be unsupported. Write paths as a > b > c.",
        )
    return paths


def _has_list_literals(text: pl.Series) -> bool:
    sample = text.head(_LIST_LITERAL_SAMPLE_SIZE)
    return not sample.is_empty() and sample.str.contains(_LIST_LITERAL_PATTERN).all()
