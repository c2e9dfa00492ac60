"""The episodes of a log do not depend on its chunks, its partitions, its row order or its format."""

import gc
import math
import multiprocessing
import pickle
import random
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stateworth.logs import chunks, partitioning
from stateworth.logs.options import LogOptions
from stateworth.logs.reader import read_log
from stateworth.runtime import spill
from stateworth.tables import readers, text_blocks

SEEDS = st.integers(0, 999)
IN_MEMORY_CONVERTERS = {
    "frame": pl.DataFrame.clone,
    "lazy": pl.DataFrame.lazy,
    "pandas": pl.DataFrame.to_pandas,
    "arrow": pl.DataFrame.to_arrow,
}
FILE_FORMATS = ["csv", "parquet", "ndjson", "json"]


class Step(NamedTuple):
    state: str
    reward: int
    next_state: str | None  # None if the step is terminated.


@pytest.fixture(scope="module", autouse=True)
def small_size_limits():
    """Make a log of a few dozen rows span several chunks, partitions and spill files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "CHUNK_ROW_COUNT", 7)
        patch.setattr(text_blocks, "BLOCK_BYTES", 120)
        patch.setattr(partitioning, "PARTITION_ROW_COUNT", 8)
        patch.setattr(partitioning, "ID_SAMPLE_STRIDE", 2)
        patch.setattr(chunks, "ID_SAMPLE_STRIDE", 2)
        patch.setattr(spill, "MEMORY_LIMIT_BYTES", 2_000)
        yield


def generate_log(seed, episode_count=12):
    """Return random episodes, some of them truncated, and their table of transitions."""
    rng = random.Random(seed)
    episodes = []
    for _ in range(episode_count):
        step_count = rng.choice([1, 2, 3, 20])
        *states, last_state = [f"s{rng.randrange(12)}" for _ in range(step_count + 1)]
        next_states = [*states[1:], rng.choice([last_state, None])]
        transitions = zip(states, next_states, strict=True)
        episodes.append([Step(state, rng.randrange(99), next_state) for state, next_state in transitions])
    # With at least one empty next state, the reader does not infer terminal states.
    episodes[0][-1] = episodes[0][-1]._replace(next_state=None)
    rows = [
        (episode_index, t, *step)
        for episode_index, steps in enumerate(episodes)
        for t, step in enumerate(steps)
    ]
    return episodes, pl.DataFrame(rows, ["episode", "step", *Step._fields], orient="row")


def use_text_ids(frame):
    return frame.with_columns(episode=pl.format("id-{}", "episode"))


def make_source(frame, directory, source_format, file_count):
    """Return `frame` as an in-memory table, or write it to files and return their glob."""
    if source_format in IN_MEMORY_CONVERTERS:
        return IN_MEMORY_CONVERTERS[source_format](frame)
    for file_index, rows in enumerate(frame.iter_slices(math.ceil(frame.height / file_count))):
        if file_index % 2:
            rows = rows.select(reversed(rows.columns))
        # Numbering from 9 checks that the files are sorted naturally, with 10 after 9.
        path = Path(directory) / f"log-{file_index + 9}.{source_format}"
        getattr(rows, f"write_{source_format}")(path)
    return f"{directory}/log-*.{source_format}"


@settings(max_examples=40)
@given(
    seed=SEEDS,
    source_format=st.sampled_from([*IN_MEMORY_CONVERTERS, *FILE_FORMATS]),
    file_count=st.integers(1, 3),
    is_shuffled=st.booleans(),
    has_text_ids=st.booleans(),
    uses_executor=st.booleans(),
)
def test_episodes_are_independent_of_format_and_row_order(
    decode_episodes, seed, source_format, file_count, is_shuffled, has_text_ids, uses_executor
):
    expected, frame = generate_log(seed)
    if has_text_ids:
        frame = use_text_ids(frame)
    if is_shuffled:
        frame = frame.sample(fraction=1, shuffle=True, seed=seed)

    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(2) as executor:
        source = make_source(frame, directory, source_format, file_count)
        log = read_log(source, LogOptions(), executor=executor if uses_executor else None)
        actual = decode_episodes(log)
        if is_shuffled and has_text_ids:  # The episodes are then in the order of the hashes of their ids.
            assert Counter(map(tuple, actual)) == Counter(map(tuple, expected))
        else:
            assert actual == expected
        assert not log.findings

        values = np.arange(log.states.height, dtype=float)
        V = dict(zip(log.states["state"], values, strict=True)) | {None: 0.0}
        expected_td_errors = [R + V[S_next] - V[S] for S, R, S_next in frame.select(Step._fields).rows()]
        assert log.compute_td_errors(values, gamma=1.0)["td_error"].to_list() == expected_td_errors


@given(seed=SEEDS)
def test_episodes_without_ids_are_independent_of_chunk_boundaries(decode_episodes, seed):
    expected, frame = generate_log(seed)
    frame = frame.with_columns(truncated=pl.col("episode").is_last_distinct()).drop("episode")
    assert decode_episodes(read_log(frame, LogOptions())) == expected


@given(seed=SEEDS)
def test_history_is_consistent_across_partitions(decode_episodes, seed):
    def add_two_lags(steps):
        lag1 = lag2 = None
        for state, reward, next_state in steps:
            next_window = None if next_state is None else (next_state, state, lag1)
            yield (state, lag1, lag2), reward, next_window
            lag1, lag2 = state, lag1

    episodes, frame = generate_log(seed)
    expected = [list(add_two_lags(steps)) for steps in episodes]
    assert decode_episodes(read_log(frame, LogOptions(history=2))) == expected


def test_id_hashes_are_independent_of_row_order_format_and_workers(tmp_path):
    def read_hashes_by_partition(source, workers):
        log = read_log(source, LogOptions(), workers=workers)
        return [load_partition().id_hash.tolist() for load_partition in log.partitions]

    _, frame = generate_log(seed=1, episode_count=40)
    expected = read_hashes_by_partition(frame, workers=1)
    assert len(expected) > 5
    assert read_hashes_by_partition(frame, workers=3) == expected

    shuffled_files = make_source(
        frame.sample(fraction=1, shuffle=True, seed=0), tmp_path, "csv", file_count=2
    )
    actual = read_hashes_by_partition(shuffled_files, workers=2)
    assert np.array_equal(np.concatenate(actual), np.concatenate(expected))


def test_executor_workers_read_files_without_receiving_rows(tmp_path, decode_episodes):
    expected, frame = generate_log(seed=2)
    frame = use_text_ids(frame).cast({"reward": pl.Float64})
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        log = read_log(make_source(frame, tmp_path, "parquet", file_count=3), LogOptions(), executor=executor)
        assert decode_episodes(log) == expected
        for load_partition in log.partitions:
            episodes = load_partition()
            assert np.array_equal(executor.submit(load_partition).result().id_hash, episodes.id_hash)
            if len(episodes.reward) >= 2:
                assert episodes.reward[-2:].tobytes() not in pickle.dumps(load_partition)


def test_spill_files_are_removed_with_log(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    _, frame = generate_log(seed=3, episode_count=40)
    log = read_log(frame, LogOptions())
    assert list(tmp_path.glob("*/*"))
    expected = log.partitions[-1]()
    assert expected.reward.flags.writeable
    pickled_loader = pickle.dumps(log.partitions[-1])

    del log
    gc.collect()
    assert not list(tmp_path.iterdir())
    actual = pickle.loads(pickled_loader)()
    assert np.array_equal(actual.reward, expected.reward)


@pytest.mark.parametrize(
    "dtype",
    [pl.Int8, pl.UInt8, pl.Int32, pl.UInt64, pl.Float32, pl.Boolean, pl.Date, pl.Decimal(9, 2), pl.String],
)
def test_labels_keep_their_dtype(decode_episodes, dtype):
    labels = pl.Series([1, 0, 100]).cast(dtype)
    a, b, c = labels
    frame = pl.DataFrame(
        {
            "episode": labels[[0, 0, 1]],
            "state": labels,
            "reward": [1, 2, 3],
            "next_state": labels[[1, 0, 0]].scatter([1, 2], None),
        }
    )
    log = read_log(frame, LogOptions())
    assert log.states["state"].dtype == dtype
    assert decode_episodes(log) == [[(a, 1, b), (b, 2, None)], [(c, 3, None)]]


@pytest.mark.parametrize("dtype", [pl.Int8, pl.Int32, pl.Int64])
def test_extreme_integers_do_not_overflow(decode_episodes, dtype):
    high = pl.select(dtype.max()).item()
    low = pl.select(dtype.min()).item()
    extremes = pl.Series([high, low, high, low], dtype=dtype)
    frame = pl.DataFrame({"episode": extremes, "step": extremes.sort(descending=True), "state": extremes})
    log = read_log(frame.with_columns(reward=pl.int_range(4)), LogOptions())
    assert decode_episodes(log) == [[(low, 3, low), (low, 1, None)], [(high, 2, high), (high, 0, None)]]
