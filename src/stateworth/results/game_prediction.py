"""The values of the states of a game, which are given as a list, an array, a table or a file."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import polars as pl

from stateworth.array_types import IntArray
from stateworth.errors import InputError
from stateworth.games.game import Game
from stateworth.games.moves import evaluate_states
from stateworth.games.value_function import ValueFunction
from stateworth.messages import format_count
from stateworth.results.base import Finding
from stateworth.results.move_ranking import build_value_columns
from stateworth.results.prediction import Prediction, PredictionOptions
from stateworth.tables.paths import find_input_files
from stateworth.tables.readers import concatenate_tables, open_chunks
from stateworth.tables.table import append_columns

_STATE_COLUMNS = ("state", "position", "position_id")
_EXTENSION_PATTERN = re.compile(r"\.[a-z]{2,}$")


def predict_states(value_function: ValueFunction, source: object, options: PredictionOptions) -> Prediction:
    """Return the rows of `source` with their values. A list of states gives the one column "state"."""
    rows, states = _read_states(value_function.game, source, options)
    columns = build_value_columns(value_function, evaluate_states(value_function, states))
    table = append_columns(rows, columns)
    unseen_count = columns["value"].null_count()
    message = f"Training never visited {unseen_count:,} of {format_count(rows.height, 'state')}."
    finding = Finding("unseen", message, "Their values are null. Train with more `episodes`.", unseen_count)
    return Prediction(
        command="predict",
        title=f"Values in {value_function.game.name}, for the player to move",
        findings=(finding,) if unseen_count else (),
        batch_loaders=[table.clone],
        schema=table.schema,
        predicted_columns=tuple(columns.columns),
        row_count=table.height,
    )


def _read_states(game: Game, source: object, options: PredictionOptions) -> tuple[pl.DataFrame, IntArray]:
    notation = game.notation
    if not _is_table(game, source):
        states = _parse_listed_states(game, source)
        return pl.DataFrame({"state": notation.format_states(states)}, {"state": pl.String}), states
    chunks = open_chunks(source, encoding=options.get("encoding"), sheet=options.get("sheet"))
    table = concatenate_tables([chunk.read_columns(None, include_other_columns=True) for chunk in chunks])
    labels = table.parse_labels(table.find_column(*_STATE_COLUMNS) or _STATE_COLUMNS[0])
    return table.frame, notation.parse_states(labels.cast(pl.String).to_list(), game.start_state.size)


def _is_table(game: Game, source: object) -> bool:
    """Return whether `source` is a table or names files. Text that is a legal state is never a file name."""
    if isinstance(source, list | tuple) and source:
        source = source[0]
    if not isinstance(source, str):
        return isinstance(source, os.PathLike | Mapping | pl.LazyFrame) or hasattr(source, "columns")
    with suppress(InputError):
        game.notation.parse_state(source, game.start_state.size)
        return False
    return source == "-" or bool(_EXTENSION_PATTERN.search(source)) or any(find_input_files(source))


def _parse_listed_states(game: Game, source: object) -> IntArray:
    notation, size = game.notation, game.start_state.size
    if isinstance(source, str) or not np.iterable(source):
        return notation.parse_state(source, size)[None]
    items = source if isinstance(source, np.ndarray) else list(source)
    try:
        return notation.parse_states(items, size)
    except InputError:
        with suppress(InputError):  # The items may be the numbers of a single state.
            return notation.parse_state(items, size)[None]
        raise
