"""Parsing and validation of the cells of a table, for each role of a schema."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import BitsArray, BoolArray, FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.limits import MAX_ABS_REWARD
from stateworth.logs.encoding import (
    EncodedLabels,
    build_positional_frame,
    concatenate_labels,
    encode_episode_ids,
    encode_labels,
)
from stateworth.logs.feature_columns import FeatureColumn, parse_features
from stateworth.logs.paths import parse_paths
from stateworth.logs.rows import NO_CLUSTER, find_run_ends
from stateworth.logs.schema import LogSchema
from stateworth.logs.selection import JOURNEY_COUNT, JOURNEY_REWARD, take_rows
from stateworth.logs.timestamps import compute_timestamps
from stateworth.tables.labels import match_integer_spelling, to_label_text
from stateworth.tables.table import Table

# Beyond these bounds, the weighted sums of the estimators could underflow or lose precision.
_MIN_POSITIVE_WEIGHT = 1e-100
_MAX_WEIGHT = 1e12

_ROUNDED_ID_PATTERN = r"^\d([.,]\d+)?E\+\d\d$"  # How a spreadsheet writes a number of 12 or more digits.
_MAX_EXACT_FLOAT = 2**53


class StepValues(NamedTuple):
    """The boolean and numeric columns of a table. `Rows` documents the fields."""

    terminated: BoolArray
    truncated: BoolArray
    complete: BoolArray | None
    cluster_id: IntArray | None
    reward: FloatArray | None
    weight: FloatArray | None
    propensity: FloatArray | None
    outcome: FloatArray | None = None
    player_id: IntArray | None = None
    changes_player: BoolArray | None = None
    has_next_player: BoolArray | None = None
    feature_hash: BitsArray | None = None
    next_feature_hash: BitsArray | None = None


def parse_timestamps(
    table: Table, schema: LogSchema, names: tuple[str, ...], parsed_columns: dict[str, pl.Series]
) -> np.ndarray:
    """Return the times in the columns `names`. A column that is in `parsed_columns` is not parsed again."""
    try:
        columns = {
            name: parsed_columns[name]
            if name in parsed_columns
            else table.parse_sort_key(name, schema.date_formats[name])
            for name in names
        }
        return compute_timestamps(table, columns, schema.elapsed_unit, schema.date_formats[names[-1]])
    except InputError:
        if not schema.is_timestamp_optional:
            raise
        return np.full(table.frame.height, np.nan)


def parse_end_timestamps(table: Table, schema: LogSchema) -> FloatArray:
    """Return `Rows.end_timestamp`."""
    timestamps = np.full(table.frame.height, np.nan)
    with schema.explain_inference("end_time"):
        ended_rows = np.flatnonzero(table.parse_labels(schema.end_time[-1], optional=True).is_not_null())
        if len(ended_rows):
            timestamps[ended_rows] = parse_timestamps(
                take_rows(table, ended_rows), schema, schema.end_time, {}
            )
    return timestamps


def parse_step_rows(table: Table, schema: LogSchema) -> tuple[StepValues, list[pl.Series]]:
    """Parse a table of events or transitions.

    Returns:
        The values of each row, and the label columns: those of the group, then those of the state. For
        transitions, each label column has the states of all rows followed by their next states, so that both
        share one codebook.
    """
    values = _parse_step_values(table, schema)
    if schema.player:
        values = _add_players(values, table, schema)
    groups = [table.parse_labels(name) for name in schema.by]
    if schema.features:
        labels = [*groups, pl.zeros(table.frame.height, pl.Int32, eager=True)]
        labels = [pl.concat([column, column]) for column in labels] if schema.next_state else labels
        return _add_feature_hashes(values, table, schema), labels
    with schema.explain_inference("state"):
        states = [table.parse_labels(name) for name in schema.get_columns("state")]
    if not schema.next_state:
        return values, groups + states

    next_states = [table.parse_labels(name, optional=True) for name in schema.next_state]
    terminated = values.terminated
    for column in next_states:
        if column.has_nulls():
            terminated |= column.is_null().to_numpy()
    next_states = list(map(match_integer_spelling, states, next_states, strict=True))
    column_pairs = zip(groups + states, groups + next_states, strict=True)
    return values._replace(terminated=terminated), [concatenate_labels(pair) for pair in column_pairs]


def _add_players(values: StepValues, table: Table, schema: LogSchema) -> StepValues:
    player_id = encode_episode_ids([table.parse_labels(schema.player)])
    if not schema.next_player:
        return values._replace(player_id=player_id)
    next_player = table.parse_labels(schema.next_player, optional=True)
    changes_player = encode_episode_ids([to_label_text(next_player).fill_null("")]) != player_id
    has_next_player = next_player.is_not_null().to_numpy()
    return values._replace(
        player_id=player_id, changes_player=changes_player, has_next_player=has_next_player
    )


def _add_feature_hashes(values: StepValues, table: Table, schema: LogSchema) -> StepValues:
    """Validate and hash the features. With no `terminated` flag, a wholly empty next state is terminal."""
    feature_hash = build_positional_frame(list(parse_features(table, schema.feature_columns))).hash_rows()
    values = values._replace(feature_hash=feature_hash.to_numpy())
    if not schema.next_state:
        return values
    next_states = list(parse_features(table, schema.feature_columns, schema.next_state))
    next_hash = build_positional_frame(next_states).hash_rows()
    values = values._replace(next_feature_hash=next_hash.to_numpy())
    null_masks = [
        column.is_null().to_numpy()
        for column, name in zip(next_states, schema.next_state, strict=True)
        if name not in schema.features
    ]
    if schema.terminated or not null_masks:
        return values
    # If the following row has the same features, the empty cells are missing values.
    is_chain_break = next_hash.ne_missing(feature_hash.shift(-1)).to_numpy()
    return values._replace(terminated=np.all(null_masks, axis=0) & is_chain_break)


def parse_path_rows(table: Table, schema: LogSchema) -> tuple[StepValues, list[pl.Series]]:
    """Parse a table of paths as events, one for each step. The last step of a path receives its reward."""
    path_values = _parse_step_values(table, schema)
    assert path_values.reward is not None  # Only a log of events can use the elapsed time as its reward.
    states, path_index = parse_paths(table, schema.path, schema.path_separator)
    is_last_step = np.diff(path_index, append=-1) != 0
    if path_values.complete is not None:
        terminated = path_values.terminated | path_values.complete
    else:
        terminated = path_values.terminated if schema.terminated else ~path_values.truncated
    is_path_terminated = terminated[path_index]
    values = StepValues(
        terminated=is_last_step & is_path_terminated,
        truncated=is_last_step & ~is_path_terminated,
        complete=None,
        cluster_id=None if path_values.cluster_id is None else path_values.cluster_id[path_index],
        reward=is_last_step * path_values.reward[path_index],
        weight=None if path_values.weight is None else path_values.weight[path_index],
        propensity=None,
        outcome=None if path_values.outcome is None else path_values.outcome[path_index],
    )
    groups = [table.parse_labels(name)[path_index] for name in schema.by]
    return values, [*groups, states]


def _parse_step_values(table: Table, schema: LogSchema) -> StepValues:
    def parse_flags(role: str) -> BoolArray:
        name = getattr(schema, role)
        with schema.explain_inference(role):
            return table.parse_booleans(name) if name else np.zeros(table.frame.height, bool)

    def parse_numbers(
        role: str, name: str, validate: Callable[[Table, str, FloatArray], None]
    ) -> FloatArray | None:
        if not name:
            return None
        with schema.explain_inference(role):
            numbers = table.parse_numbers(name)
            validate(table, name, numbers)
        return numbers

    terminated, truncated = parse_flags("terminated"), parse_flags("truncated")
    if schema.is_done_flag and schema.truncated and not (truncated & ~terminated).any():
        terminated &= ~truncated  # As in Gym, done = terminated or truncated.
    reward = parse_numbers("reward", JOURNEY_REWARD if schema.successes else schema.reward, _validate_rewards)
    outcome = None
    if schema.outcome:
        outcome = FeatureColumn(schema.outcome, "number").parse_cells(table).to_numpy()
        _validate_rewards(table, schema.outcome, outcome)
        reward = np.zeros(len(outcome)) if reward is None else reward
    return StepValues(
        terminated=terminated,
        truncated=truncated,
        complete=parse_flags("complete") if schema.complete else None,
        cluster_id=_parse_cluster_ids(table, schema.cluster) if schema.cluster else None,
        reward=reward,
        outcome=outcome,
        weight=parse_numbers(
            "weight", JOURNEY_COUNT if schema.successes else schema.weight, _validate_weights
        ),
        propensity=parse_numbers("propensity", schema.propensity, _validate_propensities),
    )


def _validate_rewards(table: Table, name: str, rewards: FloatArray) -> None:
    table.reject_cells(
        name,
        (rewards > MAX_ABS_REWARD) | (rewards < -MAX_ABS_REWARD),
        f"A magnitude above {MAX_ABS_REWARD:g} would overflow sums of squares. Use a larger unit.",
    )


def _validate_weights(table: Table, name: str, weights: FloatArray) -> None:
    table.reject_cells(name, weights < 0, "A weight is a frequency, so it cannot be negative.")
    table.reject_cells(
        name,
        (weights > _MAX_WEIGHT) | ((weights > 0) & (weights < _MIN_POSITIVE_WEIGHT)),
        f"A weight is a frequency. It must be 0, or from {_MIN_POSITIVE_WEIGHT:g} to {_MAX_WEIGHT:g}.",
    )


def _validate_propensities(table: Table, name: str, propensities: FloatArray) -> None:
    table.reject_cells(
        name,
        (propensities <= 0) | (propensities > 1),
        "A propensity is the probability of the action taken, so it must be above 0 and at most 1.",
    )


def _parse_cluster_ids(table: Table, names: tuple[str, ...]) -> IntArray:
    columns = [table.parse_labels(name, optional=True) for name in names]
    if not any(column.has_nulls() for column in columns):
        return encode_episode_ids(columns)
    cluster_id = encode_episode_ids([to_label_text(column).fill_null("") for column in columns])
    return np.where(np.any([column.is_null() for column in columns], axis=0), NO_CLUSTER, cluster_id)


def encode_actions(table: Table, column_name: str) -> EncodedLabels:
    """Return the codes of the actions. An empty cell is an error."""
    actions = table.parse_labels(column_name, optional=True)
    advice = "If no action was taken, use a label such as 'none'."
    table.reject_cells(column_name, actions.is_null().to_numpy(), advice)
    return encode_labels([actions])


def parse_episode_ids(table: Table, schema: LogSchema) -> IntArray | None:
    """Return `Rows.episode_id`. With no episode column, each group is one sequence of rows."""
    if not schema.path and (id_columns := schema.episode or schema.by):
        columns = [table.parse_labels(name) for name in id_columns]
        episode_id = encode_episode_ids(columns)
        for name, column in zip(schema.episode, columns, strict=False):
            _check_ids_are_exact(table, name, column, episode_id)
        return episode_id
    # Rows that must be sorted need one common id, so that they stay in one partition.
    return np.zeros(table.frame.height, np.int32) if schema.order else None


def _check_ids_are_exact(table: Table, name: str, column: pl.Series, episode_id: IntArray) -> None:
    """Raise `InputError` if the ids in `column` have been rounded, which merges different episodes."""
    if column.dtype != pl.String and not column.dtype.is_float():
        return

    def is_rounded(ids: pl.Series) -> pl.Series:
        return (
            ids.str.contains(_ROUNDED_ID_PATTERN) if ids.dtype == pl.String else ids.abs() > _MAX_EXACT_FLOAT
        )

    # A rounded id is encoded as a hash or as a large integer, so small integer ids need no pattern match.
    is_candidate = find_run_ends(episode_id) & (np.abs(episode_id) > np.iinfo(np.int32).max)
    if is_candidate.any() and is_rounded(column.filter(is_candidate)).any():
        advice = "The id has been rounded, so different episodes may share it. Export the ids again as text."
        table.reject_cells(name, is_rounded(column).to_numpy(), advice)
