"""Alignment of transition probabilities and rewards that are given as data frames, by their labels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError, make_unknown_name_error
from stateworth.messages import format_list, truncate_repr
from stateworth.problems.label_variants import describe_label_variants, find_label_variants
from stateworth.tables.labels import align_labels, find_label_indices, format_labels


class AlignedArrays(NamedTuple):
    """P and R with the axes state, action (if any) and next state, and the labels along those axes."""

    P: object
    R: object
    states: pl.Series | None = None  # None if the labels are the indices.
    actions: pl.Series | None = None
    notes: tuple[str, ...] = ()


class _LabeledArray(NamedTuple):
    """The contents of a series or a data frame, with all labels as text."""

    row_levels: list[pl.Series]  # The state of each row, optionally followed by its action.
    columns: pl.Series | None  # None for a series.
    values: FloatArray


def parse_float_array(name: str, value: object) -> FloatArray:
    """Return `value` as a float64 array, or raise an `InputError` whose subject is `name`."""
    try:
        return np.asarray(value).astype(np.float64, casting="same_kind", copy=False)
    except TypeError, ValueError:
        raise InputError(
            f"{name} must be an array of real numbers with rows of equal length, not {truncate_repr(value)}."
        ) from None


def convert_series_to_mapping(value: object) -> object:
    """Return a pandas series that has its own labels as a dictionary, and any other `value` unchanged."""
    if hasattr(value, "to_dict") and np.ndim(value) == 1 and _has_row_labels(value):  # type: ignore[arg-type]
        return value.to_dict()
    return value


def align_transition_frames(P: object, R: object, *, is_transposed: bool) -> AlignedArrays | None:
    """Return `P` and `R` on common state and action axes, or None if `P` has no labels.

    Args:
        P: A frame with a row for each state or state-action pair and a column for each next state, or a list
            or mapping with such a frame for each action. A next state that has no row is terminal.
        R: Rewards with labels, or an array in the order of the rows of `P`.
        is_transposed: Whether the rows of a frame are the next states.

    Raises:
        InputError: A label is repeated or unknown, or the row labels and column labels have none in common.
    """
    labeled_rewards = _read_labeled_array("R", R)
    frames = _read_action_frames(P, is_transposed, labeled_rewards is not None)
    if not frames:
        return None
    row_states = pl.concat(frame.row_levels[0] for frame in frames).unique(maintain_order=True)
    frame_columns = [align_labels(frame.columns, row_states) for frame in frames if frame.columns is not None]
    variants = find_label_variants(pl.concat(frame_columns), row_states)
    frame_columns = [columns.replace(variants) for columns in frame_columns]
    next_states = pl.concat(frame_columns)
    if not next_states.is_in(row_states.implode()).any():
        raise InputError(
            f"The rows of P ({format_list(row_states)}) and its columns ({format_list(next_states)}) have no "
            "label in common. Give a state the same label in both, or pass P.to_numpy() to match by position."
        )
    states = pl.concat([row_states, next_states]).unique(maintain_order=True)
    actions = None
    if len(frames[0].row_levels) > 1:
        actions = pl.concat(frame.row_levels[1] for frame in frames).unique(maintain_order=True)
    axis_labels = [states, states] if actions is None else [states, actions, states]

    frames = [frame._replace(columns=columns) for frame, columns in zip(frames, frame_columns, strict=True)]
    probabilities = np.zeros([len(labels) for labels in axis_labels])
    for frame in frames:  # A pivot table has a missing value where it has no transition.
        values = np.where(np.isnan(frame.values), 0, frame.values)
        probabilities[_find_cell_indices("P", frame._replace(values=values), axis_labels)] = values
    rewards = labeled_rewards or _label_rewards_by_position(R, frames, row_states, actions)
    if rewards.columns is not None and (actions is None or len(rewards.row_levels) > 1):
        rewards = rewards._replace(columns=rewards.columns.replace(variants))
    return AlignedArrays(
        P=probabilities,
        R=_scatter_rewards(rewards, axis_labels),
        states=_restore_integers(states),
        actions=None if actions is None else _restore_integers(actions),
        notes=describe_label_variants(variants),
    )


def align_rewards_to_indices(R: object, shape: Sequence[int]) -> object:
    """Return `R` in index order if its labels are indices into an unlabeled P of `shape`, or else `R`."""
    rewards = _read_labeled_array("R", R)
    if rewards is None:
        return R
    axis_labels = [pl.int_range(length, eager=True).cast(pl.String) for length in shape]
    try:
        return _scatter_rewards(rewards, axis_labels)
    except InputError:  # P has no names to match those of R with, so only the position can be used.
        return rewards.values


def find_axis_indices(name: str, labels: pl.Series, axis_labels: pl.Series) -> IntArray:
    """Return the index of each of the text `labels` in `axis_labels`. An error says they are from `name`."""
    indices = find_label_indices(align_labels(labels, axis_labels), axis_labels)
    if (indices < 0).any():
        raise make_unknown_name_error("label", labels.filter(indices < 0)[0], axis_labels, name)
    return indices


def _has_row_labels(value: object) -> bool:
    """Return whether `value` is a pandas object whose index is not the default 0, 1, 2, ..."""
    index = getattr(value, "index", None)
    if index is None or not hasattr(index, "nlevels"):
        return False
    return index.name is not None or list(index) != list(range(len(index)))


def _has_integer_label_column(columns: pl.Series) -> bool:
    """Return whether every column but the first is named by an integer, so the first holds the row labels."""
    is_integer = columns.str.contains(r"^-?\d+$")
    return len(columns) > 1 and not is_integer[0] and is_integer[1:].all()


def _format_axis_labels(labels: Iterable[object]) -> pl.Series:
    return format_labels(labels).fill_null("None")


def _read_labeled_array(name: str, value: object) -> _LabeledArray | None:
    """Return the labels and numbers of a mapping, series or data frame, or None if `value` has no labels."""
    if isinstance(value, Mapping):
        return _LabeledArray(
            [_format_axis_labels(value)], None, parse_float_array(name, list(value.values()))
        )
    if not hasattr(value, "to_numpy"):
        return None
    cells = value.to_numpy()
    columns = _format_axis_labels(value.columns) if hasattr(value, "columns") else None
    if _has_row_labels(value):
        index = value.index  # type: ignore[attr-defined]
        row_levels = [_format_axis_labels(index.get_level_values(level)) for level in range(index.nlevels)]
    elif columns is None or not cells.size:
        return None
    elif isinstance(cells[0, 0], str) or _has_integer_label_column(columns):  # As in a Polars pivot table.
        row_levels, columns, cells = [_format_axis_labels(cells[:, 0])], columns[1:], cells[:, 1:]
    elif columns.str.contains(r"^\d+$").all() and (len(columns) != len(cells) or "0" in columns):
        row_levels = [_format_axis_labels(range(len(cells)))]
    else:
        return None
    return _LabeledArray(row_levels, columns, parse_float_array(name, cells.tolist()))


def _read_action_frames(P: object, is_transposed: bool, has_labeled_rewards: bool) -> list[_LabeledArray]:
    """Return the labeled frames in `P`, or an empty list if it is not made of labeled frames."""
    if hasattr(P, "columns"):
        frames_by_action: Mapping[object, object] = {None: P}
    elif isinstance(P, Mapping):
        frames_by_action = P
    else:
        frames_by_action = dict(enumerate(P)) if isinstance(P, list | tuple) else {}
    frames = []
    for action, source in frames_by_action.items():
        frame = _read_labeled_array("P", source) if hasattr(source, "columns") else None
        if frame is None and has_labeled_rewards and hasattr(source, "columns"):
            # The rows have no labels. Those of the columns are needed to align the rewards.
            states = _format_axis_labels(source.columns)
            values = parse_float_array("P", source)
            frame = _LabeledArray([states], states, values) if len(values) == len(states) else None
        if frame is None or frame.columns is None:
            return []
        if is_transposed:
            frame = _LabeledArray([frame.columns], frame.row_levels[0], frame.values.T)
        if source is not P:
            frame.row_levels.append(_format_axis_labels([action] * len(frame.values)))
        frames.append(frame)
    return frames


def _label_rewards_by_position(
    R: object, frames: Sequence[_LabeledArray], row_states: pl.Series, actions: pl.Series | None
) -> _LabeledArray:
    """Give the unlabeled `R` the labels of P that its shape corresponds to."""
    values = parse_float_array("R", R)
    if values.shape == (len(row_states),):
        return _LabeledArray([row_states], None, values)
    if actions is not None and values.shape == (len(row_states), len(actions)):
        return _LabeledArray([row_states], actions, values)
    if len(frames) == 1 and values.shape in (frames[0].values.shape, frames[0].values.shape[:1]):
        return _LabeledArray(frames[0].row_levels, frames[0].columns if values.ndim == 2 else None, values)
    raise InputError(
        f"R has the shape {values.shape}, but P has rows for {len(row_states):,} states "
        f"({format_list(row_states)}). Pass a reward for each of them, or a mapping from states to rewards."
    )


def _scatter_rewards(rewards: _LabeledArray, axis_labels: Sequence[pl.Series]) -> FloatArray:
    """Return `rewards` on the leading axes of `axis_labels`, with NaN for the labels that it omits."""
    columns = rewards.columns
    if columns is not None and len(columns) == 1 and not any(columns[0] in axis for axis in axis_labels[1:]):
        rewards = _LabeledArray(rewards.row_levels, None, rewards.values[:, 0])  # A column such as "reward".
    axis_labels = axis_labels[: len(rewards.row_levels) + (rewards.columns is not None)]
    array = np.full([len(labels) for labels in axis_labels], np.nan)
    array[_find_cell_indices("R", rewards, axis_labels)] = rewards.values
    return array


def _find_cell_indices(
    name: str, array: _LabeledArray, axis_labels: Sequence[pl.Series]
) -> tuple[IntArray, ...]:
    """Return the NumPy index that places `array.values` in an array whose axes have `axis_labels`."""
    levels = array.row_levels if array.columns is None else [*array.row_levels, array.columns]
    if len(levels) != len(axis_labels) or array.values.ndim != 1 + (array.columns is not None):
        raise InputError(f"{name} has more axes than the state, the action (if any) and the next state.")
    has_repeated_row = pl.DataFrame(dict(zip("sa", array.row_levels, strict=False))).is_duplicated().any()
    if has_repeated_row or (array.columns is not None and array.columns.is_duplicated().any()):
        raise InputError(f"{name} has two rows or two columns with the same label. Combine them.")
    indices = [find_axis_indices(name, *pair) for pair in zip(levels, axis_labels, strict=True)]
    if array.columns is None:
        return tuple(indices)
    return *(row_indices[:, None] for row_indices in indices[:-1]), indices[-1]


def _restore_integers(labels: pl.Series) -> pl.Series:
    integers = labels.cast(pl.Int64, strict=False)
    return integers if integers.cast(pl.String).equals(labels) else labels
