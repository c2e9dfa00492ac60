"""A piecewise exponential model of waiting times, for a log whose rewards are elapsed time.

A *wait* is the time between two events. An episode that is still in progress when the log ends has a
right-censored last wait, which is modeled as a step from its last state to the same state. That step is valid
only if the waiting time is memoryless. So each wait is divided at fixed *cut points* into *pieces*, each of
which is a step, and the index of the piece becomes one more feature. The hazard rate then needs to be
constant only within a piece. A row of the log has the piece index 0.
"""

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray
from stateworth.estimation.censoring_curves import TAIL_EVENT_COUNT
from stateworth.estimation.fitted.transitions import FeatureEpisodes

# The cut points are these quantiles of the censored waits.
_CUT_QUANTILE_LEVELS = np.array([0.1, 0.25, 0.4, 0.55, 0.7, 0.8, 0.9])


def add_piece_column(frame: pl.DataFrame, piece_index: int | pl.Series = 0) -> pl.DataFrame:
    """Append the piece index to `frame`. The new name is longer than every column name, so it is unique."""
    column = pl.lit(piece_index).cast(pl.UInt8).alias(max(frame.columns, key=len) + "_piece")
    return frame.with_columns(column)


def split_waits(frame: pl.DataFrame, episodes: FeatureEpisodes) -> tuple[pl.DataFrame, FeatureEpisodes]:
    """Return `frame` with a further row for each later piece of a wait, and the episodes of the pieces."""
    waits = np.abs(episodes.reward)
    is_censored = np.zeros(len(waits), bool)
    is_censored[episodes.offsets[1:] - 1] = episodes.is_truncated
    cut_points = _choose_cut_points(waits[is_censored], waits[~is_censored])
    piece_counts = np.searchsorted(cut_points, waits) + 1
    piece_offsets = np.append(0, np.cumsum(piece_counts))
    step = np.repeat(np.arange(len(waits)), piece_counts)
    piece_index = np.arange(len(step)) - piece_offsets[step]
    is_later_piece, last_pieces = piece_index > 0, piece_offsets[1:] - 1

    row = np.where(is_later_piece, frame.height + np.cumsum(is_later_piece) - 1, episodes.row[step]).astype(
        np.int32
    )
    next_row, discount = np.roll(row, -1), np.ones(len(step))
    next_row[last_pieces] = np.where(is_censored, row[last_pieces], episodes.next_row)
    discount[last_pieces] = np.where(is_censored, 1, episodes.discount)
    boundaries = np.concatenate([[0], cut_points, [np.inf]])
    durations = np.minimum(waits[step], boundaries[piece_index + 1]) - boundaries[piece_index]
    later_rows = add_piece_column(
        frame[episodes.row[step[is_later_piece]]], pl.Series(piece_index[is_later_piece])
    )
    return pl.concat([add_piece_column(frame), later_rows]), episodes._replace(
        row=row,
        next_row=next_row,
        reward=np.copysign(durations, episodes.reward[step]),
        discount=discount,
        offsets=piece_offsets[episodes.offsets],
        first_wait_row=frame.height,
    )


def _choose_cut_points(censored_waits: FloatArray, complete_waits: FloatArray) -> FloatArray:
    """Return sorted, positive cut points that leave `TAIL_EVENT_COUNT` complete waits in the last piece."""
    limit = np.sort(complete_waits)[-TAIL_EVENT_COUNT] if len(complete_waits) >= TAIL_EVENT_COUNT else 0
    cut_points = np.unique(np.quantile(censored_waits, _CUT_QUANTILE_LEVELS).clip(max=np.nextafter(limit, 0)))
    return cut_points[cut_points > 0]
