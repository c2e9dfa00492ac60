"""The vocabulary of a log: its distinct states and actions, merged from the labels of its chunks."""

from typing import NamedTuple

import polars as pl

from stateworth import limits
from stateworth.errors import InputError
from stateworth.logs.chunks import ChunkLabels
from stateworth.logs.encoding import build_positional_frame, concatenate_label_frames, sort_labels
from stateworth.logs.schema import LogSchema
from stateworth.logs.spellings import Respellings, apply_respellings, find_respellings
from stateworth.messages import format_argument
from stateworth.tables.labels import to_label_text

# The boolean fields of `ChunkLabels` for each state. Their values are combined across chunks with OR.
_FLAG_COLUMNS = ["has_outgoing_step", "is_unterminated_successor", "is_unflagged_successor"]
_MIN_MERGE_ROW_COUNT = 2**20  # Merging fewer labels than this would save little memory.
_MAX_STATES_PER_ROW = 0.8  # Above this ratio, most values would be the return of a single visit.
_MIN_CHECKED_ROW_COUNT = 300  # A smaller log may be a worked example.
_MIN_NUMERIC_COLUMN_COUNT = 4  # Fewer columns of integers may be the coordinates of a grid.
_MAX_DISCRETE_FRACTION_COUNT = 20  # A column with this few non-integers, such as ratings, is discrete.


class Vocabulary(NamedTuple):
    """The labels of a log, in natural sort order. The code of a label is its row index.

    Attributes:
        states: The non-terminal states: the group columns, then the state columns. A step whose next state
            is not among them terminates its episode.
        actions: The actions, if they were read.
        inferred_terminal_states: The next states that are taken as terminal only because they have no
            outgoing step. This frame has no group columns.
        state_respellings: The replacements that were applied to the labels of the states.
        action_respellings: The same, for the actions.
        has_termination_marker: Whether the log has a `terminated` or `complete` flag, or an empty next state.
    """

    states: pl.DataFrame
    actions: pl.DataFrame | None
    inferred_terminal_states: pl.DataFrame
    state_respellings: Respellings
    action_respellings: Respellings
    has_termination_marker: bool


class VocabularyBuilder:
    """Accumulates the labels of a log, one chunk at a time."""

    def __init__(self, schema: LogSchema) -> None:
        self._group_column_count = len(schema.by)
        self._similar_labels = schema.similar_labels
        self._has_termination_marker = False
        self._state_frames: list[pl.DataFrame] = []
        self._action_frames: list[pl.DataFrame] = []
        self._unmerged_row_count = 0

    def add_labels(self, labels: ChunkLabels) -> None:
        """Add the `labels` of one chunk."""
        self._has_termination_marker |= labels.has_termination_marker
        if labels.actions is not None:
            self._action_frames.append(labels.actions)
        flags = [pl.Series(name, getattr(labels, name)) for name in _FLAG_COLUMNS]
        self._state_frames.append(labels.states.hstack(flags))

        # A merge waits until the unmerged labels outnumber the merged ones. Memory is then proportional to
        # the number of distinct labels, and the total time of all merges is linear in the labels added.
        self._unmerged_row_count += labels.states.height
        if self._unmerged_row_count > max(self._state_frames[0].height, _MIN_MERGE_ROW_COUNT):
            self._state_frames = [self._merge_states()]
            self._unmerged_row_count = 0

    def build_vocabulary(self) -> Vocabulary:
        """Return the vocabulary of all labels that were added."""
        states = self._merge_states()
        respellings = find_respellings(
            states.drop(_FLAG_COLUMNS), states["has_outgoing_step"], self._similar_labels
        )
        if respellings:
            self._state_frames = [apply_respellings(states, respellings)]
            states = self._merge_states()
        # A label that occurs only as the next state of terminated steps needs no code.
        states = states.filter(pl.col("has_outgoing_step") | pl.col("is_unterminated_successor"))
        state_columns = states.drop(_FLAG_COLUMNS).columns[self._group_column_count :]

        def is_true_in_any_group(name: str) -> pl.Expr:
            return pl.col(name).any().over(state_columns) if self._group_column_count else pl.col(name)

        if self._has_termination_marker:
            is_terminal = pl.lit(False)
        else:
            is_terminal = is_true_in_any_group("is_unflagged_successor") & ~is_true_in_any_group(
                "has_outgoing_step"
            )

        actions, action_respellings = None, {}
        if self._action_frames:
            actions = concatenate_label_frames(self._action_frames).unique()
            action_respellings = find_respellings(
                actions, pl.Series([True] * actions.height), self._similar_labels
            )
            actions = sort_labels(apply_respellings(actions, action_respellings).unique())
        return Vocabulary(
            states=sort_labels(states.filter(~is_terminal).drop(_FLAG_COLUMNS)),
            actions=actions,
            inferred_terminal_states=sort_labels(states.filter(is_terminal).select(state_columns).unique()),
            state_respellings=respellings,
            action_respellings=action_respellings,
            has_termination_marker=self._has_termination_marker,
        )

    def _merge_states(self) -> pl.DataFrame:
        states = concatenate_label_frames(self._state_frames)
        label_columns = states.drop(_FLAG_COLUMNS).columns
        states = states.group_by(label_columns).agg(pl.col(_FLAG_COLUMNS).any())
        check_state_count(states.height)
        return states


def check_state_count(state_count: int) -> None:
    """Raise `InputError` if `state_count` exceeds the limit."""
    if state_count > limits.MAX_STATE_COUNT:
        raise InputError(
            f"The log has at least {state_count:,} states, and the limit is {limits.MAX_STATE_COUNT:,}. "
            "Use coarser `state` columns or a smaller `history`, or fit a value function with `features`."
        )


def check_states_recur(states: pl.DataFrame, row_count: int, schema: LogSchema) -> None:
    """Raise `InputError` if `states` are measurements, and nearly as many as the log's `row_count` rows.

    Other labels are accepted, because a short log of a large problem also visits most states once. A weighted
    row stands for several visits.
    """
    max_state_count = _MAX_STATES_PER_ROW * row_count
    is_exempt = schema.path or schema.weight
    if is_exempt or row_count < _MIN_CHECKED_ROW_COUNT or states.height <= max_state_count:
        return
    labels = build_positional_frame(states.get_columns()[len(schema.by) :]).unique()
    if labels.height > max_state_count and _are_measurements(labels):
        columns = ",".join(schema.get_columns("state"))
        raise InputError(
            f"{format_argument('state', columns)} has {labels.height:,} distinct values in {row_count:,} "
            "rows, so most states occur only once. To fit a value function of the columns, use "
            f"{format_argument('features', columns)} in place of `state`. To estimate every label "
            "separately, use `features=''`."
        )


def _are_measurements(labels: pl.DataFrame) -> bool:
    """Return whether many columns of `labels` are numeric, or a column has many distinct non-integers."""
    numeric_column_count = 0
    for column in labels:
        texts = to_label_text(column).drop_nulls().unique().str.replace(",", ".", literal=True)
        numbers = texts.cast(pl.Float64, strict=False).drop_nulls()
        if (numbers != numbers.floor()).sum() > max(len(texts) / 2, _MAX_DISCRETE_FRACTION_COUNT):
            return True
        numeric_column_count += 2 * len(numbers) > len(texts)
    return numeric_column_count >= _MIN_NUMERIC_COLUMN_COUNT
