"""Checks of an inferred column against the first rows of the log. `roles.ROLES` assigns them to roles."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import polars as pl

from stateworth.errors import InputError
from stateworth.logs.encoding import build_positional_frame, sort_labels
from stateworth.logs.sample import LogSample
from stateworth.logs.schema import LogSchema, format_label_condition, quote_column
from stateworth.messages import format_argument, format_list
from stateworth.tables.datetimes import is_ambiguous_clock_column
from stateworth.tables.labels import to_label_text

_MIN_REVERSED_FRACTION = 0.9  # Of the adjacent rows of an episode, for a clock to count as reversed.
_MIN_TREND_FRACTION = 0.75  # Of the adjacent episodes, for their ids or times to count as monotonic.
_MAX_PEOPLE_PER_SESSION = 3  # An id that more people share is a placeholder, such as -1.
_MIN_CONTRADICTING_Z = 4.0
_MAX_CONSISTENT_Z = 3.0


class ColumnSource(Protocol):
    """What a check needs of `columns.ColumnResolver`."""

    sample: LogSample

    def find_usual_column(self, category: str) -> str: ...


type SampleCheck = Callable[[LogSchema, ColumnSource], None]


def can_order_rows(sample: LogSample, name: str, episode: tuple[str, ...]) -> bool:
    """Return whether the column `name` holds numbers or times that change within an episode."""
    return sample.classify_time(name) != "other" and sample.measure_variation(name, episode) > 0


def check_ids_are_not_per_person(schema: LogSchema, source: ColumnSource) -> None:
    """Reject an episode column whose ids mostly belong to several people, or that has a placeholder id."""
    episode, sample = schema.episode[0], source.sample
    # A "user" may be one of several employees who work on a case, but users do not share a session.
    is_session = "session" in episode.lower()
    person = source.find_usual_column("cluster" if is_session else "customer")
    if person in ("", episode, schema.player, *schema.by):
        return
    pairs = build_positional_frame([sample.read_labels(episode), sample.read_labels(person)]).drop_nulls()
    person_counts = pairs.unique().to_series().unique_counts().to_numpy()
    has_placeholder = is_session and person_counts.max(initial=0) > _MAX_PEOPLE_PER_SESSION
    if has_placeholder or 2 * person_counts[person_counts > 1].sum() > person_counts.sum():
        raise InputError(
            f"In {sample.source_name}, the same {episode!r} occurs with more than one {person!r}. If "
            f"episodes are numbered separately for each {person!r}, use "
            f"{format_argument('episode', f'{person},{episode}')}. "
            f"If not, use {format_argument('episode', episode)}."
        )


def check_changes_are_of_one_field(schema: LogSchema, source: ColumnSource) -> None:
    """Reject the old and new values of an audit log as states if they belong to several fields."""
    field = source.find_usual_column("changed_field")
    if not field or schema.where or field in schema.by or not (schema.next_state or schema.entered_state):
        return
    names = to_label_text(source.sample.read_labels(field)).drop_nulls().unique().sort()
    if len(names) > 1:
        status_names = names.filter(names.str.contains("(?i)stat|stage"))
        example = (names if status_names.is_empty() else status_names).head(1)
        where = format_argument("where", format_label_condition(field, example))
        raise InputError(
            f"{source.sample.source_name} records changes of several fields: "
            f"{format_list(map(repr, names))}. Select one, as in {where}. If {field!r} has another meaning, "
            f"use {format_argument('state', schema.state[0])}."
        )


def check_clock_counts_up(schema: LogSchema, source: ColumnSource) -> None:
    """Reject a time with no date that decreases down the file, unless the file is evidently newest first."""
    *periods, clock = schema.order
    sample = source.sample
    if clock == source.find_usual_column("step") or any(
        sample.classify_time(name) == "date" for name in schema.order
    ):
        return
    segment_columns = (*schema.episode, *periods)  # The clock runs without a restart within a segment.
    rows = pl.DataFrame({"segment": sample.read_ids(segment_columns), "time": sample.read_numbers(clock)})
    changes = rows.drop_nulls().select(pl.col("time").diff().over("segment")).to_series()
    if (changes < 0).sum() <= _MIN_REVERSED_FRACTION * int((changes != 0).sum()):
        return

    labels = build_positional_frame([sample.read_labels(name) for name in segment_columns])
    labels = labels.unique(maintain_order=True)
    file_positions = sort_labels(labels.with_row_index()[[*labels.columns, "index"]])["index"]
    id_changes = np.diff(file_positions.cast(pl.Int64).to_numpy())
    if is_ambiguous_clock_column(sample.read_first_cell(clock)):
        is_countdown = int((id_changes < 0).sum()) <= _MIN_TREND_FRACTION * len(id_changes)
    else:
        # In a newest-first file the ids decrease, or the times increase with the id, or every segment's last
        # row has the time at which the clock starts.
        limits = rows.drop_nulls().group_by("segment", maintain_order=True)
        times = limits.agg(first=pl.first("time"), last=pl.last("time"))
        is_countdown = times["last"].n_unique() > 1 and all(
            mask.mean() >= _MIN_TREND_FRACTION for mask in (id_changes > 0, np.diff(times["first"]) <= 0)
        )
    if is_countdown:
        raise InputError(
            f"{clock!r} in {sample.source_name} decreases from row to row within each episode. If it counts "
            "down, use `order=''` to keep the order of the file. If the newest row is first, use "
            f"{format_argument('order', ','.join(schema.order))}."
        )


def check_weight_is_frequency(schema: LogSchema, source: ColumnSource) -> None:
    """Reject a weight whose values all exceed 1, because in a log of episodes the least frequency is 1."""
    if schema.path or schema.is_count_table or schema.weight.lower() != "weight":
        return
    weights = source.sample.read_numbers(schema.weight).drop_nulls()
    if len(weights) and (weights > 1).all():
        raise make_ambiguous_weight_error(schema.weight, source.sample.source_name)


def make_ambiguous_weight_error(column: str, source_name: str) -> InputError:
    """Return the error for a `column` that may or may not be a frequency weight."""
    return InputError(
        f"{column!r} in {source_name} may be the frequency of an episode, or a measurement such as body "
        f"weight or a number of items. Use {format_argument('weight', column)} for a frequency, or "
        "`weight=''` to ignore the column."
    )


def check_reward_is_not_total(schema: LogSchema, source: ColumnSource) -> None:
    """Reject a conversion column of weighted paths if it exceeds 1, because it may count conversions."""
    if not (schema.path and schema.weight and "conver" in schema.reward.lower()):
        return
    # The last row may hold totals, which is a separate error.
    if (source.sample.read_numbers(schema.reward)[:-1] > 1).any():
        raise InputError(
            f"{schema.reward!r} in {source.sample.source_name} may be a total over each path's occurrences. "
            f"If it counts the journeys that converted, use {format_argument('successes', schema.reward)}. "
            f"If it is the reward of each journey, use {format_argument('reward', schema.reward)}."
        )


def check_propensity_is_of_action_taken(schema: LogSchema, source: ColumnSource) -> None:
    """Reject a propensity that is the probability of one fixed action of two, as in causal inference.

    If p is the probability of the action taken, then E[1{A = a} / p] = 1 for each action a.
    """
    sample, column = source.sample, schema.propensity
    actions = sample.read_labels(schema.action)
    rows = pl.DataFrame({"action": actions, "p": sample.read_numbers(column)}).drop_nulls()
    if rows["action"].n_unique() != 2 or not rows["p"].is_between(0, 1, closed="none").all():
        return
    p = rows["p"].to_numpy()

    def compute_z(is_action: np.ndarray, probability: np.ndarray) -> float:
        # The z statistic is invariant to this scale, which keeps the squares of the ratios finite.
        scale = probability[is_action].min()
        ratios = scale / np.where(is_action, probability, np.inf)
        return float(abs(ratios.mean() - scale) * np.sqrt(len(ratios)) / ratios.std())

    for action in rows["action"].unique().sort():
        is_other = (rows["action"] != action).to_numpy()
        is_complement = compute_z(is_other, p) > _MIN_CONTRADICTING_Z and (
            max(compute_z(is_other, 1 - p), compute_z(~is_other, p)) < _MAX_CONSISTENT_Z
        )
        if is_complement:
            condition = format_label_condition(schema.action, pl.Series([action]))
            expression = (
                f"CASE WHEN {condition} THEN {quote_column(column)} ELSE 1 - {quote_column(column)} END"
            )
            raise InputError(
                f"{column!r} in {sample.source_name} appears to be the probability of the action {action!r}, "
                f"and not of the action taken. If so, use {format_argument('propensity', expression)}. "
                f"If not, use {format_argument('propensity', column)}."
            )
