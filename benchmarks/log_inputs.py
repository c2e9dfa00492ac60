"""Large logs for the benchmarks, which are generated once and cached in the temporary directory.

A log has the columns episode, step, state, reward and next_state. Each state has its own mean reward and 20
successors. A step terminates its episode with probability 0.05, by a transition to the state -1.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from stateworth.tables.writers import write_table

CACHE_DIRECTORY = Path(tempfile.gettempdir()) / "stateworth-benchmarks"
BATCH_ROW_COUNT = 1_000_000
SUCCESSOR_COUNT = 20
TERMINATION_PROBABILITY = 0.05


def ensure_log_file(
    row_count: int,
    *,
    state_count: int = 1000,
    file_format: str = "parquet",
    text_labels: bool = False,
    shuffled: bool = False,
) -> Path:
    """Return the path of a log, and write it if it is missing. `shuffled` changes only the row order."""
    variant = ("-text" if text_labels else "") + ("-shuffled" if shuffled else "")
    path = CACHE_DIRECTORY / f"log-{row_count}-{state_count}{variant}.{file_format}"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        batches = _generate_batches(row_count, state_count)
        if shuffled:
            batches = _shuffle_rows(batches, row_count)
        write_table(map(_convert_labels_to_text, batches) if text_labels else batches, path, file_format)
    return path


def ensure_small_files(file_count: int, rows_per_file: int, file_format: str) -> Path:
    """Return a directory that holds one log as `file_count` files, and write it if it is missing."""
    directory = CACHE_DIRECTORY / f"files-{file_count}-{rows_per_file}-{file_format}"
    if not directory.exists():
        directory.mkdir(parents=True)
        log = pl.concat(_generate_batches(file_count * rows_per_file, 1000))
        for file_index, rows in enumerate(log.iter_slices(rows_per_file)):
            write_table([rows], directory / f"{file_index}.{file_format}", file_format)
    return directory


def _generate_batches(row_count: int, state_count: int) -> Iterator[pl.DataFrame]:
    rng = np.random.default_rng(0)
    successors = rng.integers(state_count, size=(state_count, SUCCESSOR_COUNT), dtype=np.int32)
    mean_reward = rng.normal(size=state_count)
    episode_count = 0
    for first_row in range(0, row_count, BATCH_ROW_COUNT):
        size = min(BATCH_ROW_COUNT, row_count - first_row)
        terminated = np.append(rng.random(size - 1) < TERMINATION_PROBABILITY, True)
        start_rows = np.flatnonzero(np.roll(terminated, 1))
        episode = np.cumsum(terminated) - terminated
        state, next_state = np.empty(size, np.int32), np.full(size, -1, np.int32)
        state[start_rows] = rng.integers(state_count, size=len(start_rows))
        current_rows = start_rows  # All the episodes of the batch advance together, one step at a time.
        while len(current_rows := current_rows[~terminated[current_rows]]):
            successor_index = rng.integers(SUCCESSOR_COUNT, size=len(current_rows))
            state[current_rows + 1] = next_state[current_rows] = successors[
                state[current_rows], successor_index
            ]
            current_rows = current_rows + 1
        yield pl.DataFrame(
            {
                "episode": (episode_count + episode).astype(np.int32),
                "step": (np.arange(size) - start_rows[episode]).astype(np.int32),
                "state": state,
                "reward": (mean_reward[state] + rng.normal(size=size)).round(3),
                "next_state": next_state,
            }
        )
        episode_count += len(start_rows)


def _shuffle_rows(batches: Iterator[pl.DataFrame], row_count: int) -> Iterator[pl.DataFrame]:
    """Shuffle in bounded memory: write each row to a random bucket on disk, and then shuffle each bucket."""
    rng, bucket_count = np.random.default_rng(1), -(-row_count // (4 * BATCH_ROW_COUNT))
    with tempfile.TemporaryDirectory() as directory:
        for batch_index, batch in enumerate(batches):
            row_bucket = rng.integers(bucket_count, size=batch.height)
            for bucket in range(bucket_count):
                path = f"{directory}/{bucket}-{batch_index}.arrow"
                batch.filter(row_bucket == bucket).write_ipc(path, compression="lz4")
        for bucket in range(bucket_count):
            rows = pl.scan_ipc(f"{directory}/{bucket}-*.arrow").collect()
            yield rows[rng.permutation(rows.height)]


def _convert_labels_to_text(batch: pl.DataFrame) -> pl.DataFrame:
    templates = {"episode": "visit-{}", "state": "page/{}", "next_state": "page/{}"}
    return batch.with_columns(
        pl.format(template, pl.col(name)).alias(name) for name, template in templates.items()
    )
