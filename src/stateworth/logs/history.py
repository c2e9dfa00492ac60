"""Augmentation of each state with the states that precede it in its episode.

The augmented state is a *window* of codes (S_t, S_{t-1}, ..., S_{t-k}), where k is the `history` option.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

from stateworth.episodes import Episodes
from stateworth.logs.assembly import Partition
from stateworth.logs.encoding import EncodedLabels, encode_labels, make_unique_name
from stateworth.logs.pipeline import Loader, StageRunner
from stateworth.logs.vocabulary import check_state_count
from stateworth.runtime.parallel import map_ordered

type _WindowEncoder = Callable[[Episodes], EncodedLabels]

_PADDING_CODE = -1  # Fills the part of a window that is before the start of the episode.


def add_history(
    partitions: list[Loader[Partition]],
    states: pl.DataFrame,
    state_columns: tuple[str, ...],
    lag_count: int,
    has_censored_waits: bool,
    runner: StageRunner,
) -> tuple[list[Loader[Partition]], pl.DataFrame]:
    """Replace each state in `partitions` with its window.

    Args:
        partitions: The partitions of the log. The list may be emptied.
        states: The label of each state.
        state_columns: The columns of `states` that are not group columns.
        lag_count: The number of preceding states in a window.
        has_censored_waits: Whether the last step of a truncated episode is a wait, which keeps its window.
        runner: Runs the passes over the partitions.

    Returns:
        The new partitions, and the label of each window. For a state column "page", the labels gain the
        columns "page_lag1", "page_lag2" and so on, which are null before the start of an episode.

    Raises:
        InputError: If the number of distinct windows exceeds the limit on states.
    """
    encode = partial(_encode_windows, lag_count, has_censored_waits)
    windows = _collect_windows(partitions, encode, runner)
    results = runner.run_stage("Adding history", partial(_recode_as_windows, encode, windows), partitions)
    return [load_partition for load_partition, _ in results], _label_windows(windows, states, state_columns)


def _collect_windows(
    partitions: list[Loader[Partition]], encode: _WindowEncoder, runner: StageRunner
) -> pl.DataFrame:
    """Return the distinct windows of all `partitions`, sorted. The code of a window is its row index."""
    find_windows = partial(_find_distinct_windows, encode)
    windows_by_partition = map_ordered(find_windows, partitions, runner.workers, runner.executor)
    windows = next(windows_by_partition)
    check_state_count(windows.height)
    for partition_windows in windows_by_partition:
        windows = pl.concat([windows, partition_windows]).unique()
        check_state_count(windows.height)
    return windows.sort(pl.all())


def _find_distinct_windows(encode: _WindowEncoder, load_partition: Loader[Partition]) -> pl.DataFrame:
    return encode(load_partition().episodes).codebook.labels


def _recode_as_windows(
    encode: _WindowEncoder, windows: pl.DataFrame, load_partition: Loader[Partition]
) -> tuple[Partition, None]:
    """Replace each state with the row index of its window in `windows`. This task has no summary."""
    partition = load_partition()
    encoded = encode(partition.episodes)
    state, next_state = encoded.codebook.build_code_lookup(windows)[encoded.codes].reshape(2, -1)
    episodes = partition.episodes._replace(state=state, next_state=next_state)
    return partition._replace(episodes=episodes), None


def _encode_windows(lag_count: int, has_censored_waits: bool, episodes: Episodes) -> EncodedLabels:
    """Encode the window of every step's state, followed by the window of every step's next state."""
    window = [episodes.state]
    for _ in range(lag_count):
        lagged_state = np.roll(window[-1], 1)
        lagged_state[episodes.offsets[:-1]] = _PADDING_CODE
        window.append(lagged_state)
    next_window = [episodes.next_state, *window[:-1]]
    # A terminated step has no next state. Reusing its own window avoids creating a spurious one.
    keeps_window = episodes.terminated.copy()
    keeps_window[episodes.offsets[1:] - 1] |= has_censored_waits
    columns = [
        pl.Series(np.concatenate([codes, np.where(keeps_window, codes, next_codes)]))
        for codes, next_codes in zip(window, next_window, strict=True)
    ]
    return encode_labels(columns)


def _label_windows(
    windows: pl.DataFrame, states: pl.DataFrame, state_columns: tuple[str, ...]
) -> pl.DataFrame:
    current_codes, *lagged_codes = windows
    lag_columns = []
    for lag, codes in enumerate(lagged_codes, start=1):
        for name in state_columns:
            labels = states[name].gather(codes.replace(_PADDING_CODE, None))
            lag_columns.append(labels.alias(make_unique_name(f"{name}_lag{lag}", states)))
    return states[current_codes].hstack(lag_columns)
