"""Timings of `estimate` on large log files, against the Polars and NumPy code that an analyst would write."""

from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from scipy import sparse

import stateworth as sw
from benchmarks.harness import Case
from benchmarks.log_inputs import ensure_log_file, ensure_small_files

ROW_COUNT = 10_000_000
SMALL_FILE_COUNT, ROWS_PER_SMALL_FILE = 1500, 200
RESAMPLE_COUNT = 200
RESAMPLES_PER_BATCH = 25


def _scan_log(path: Path) -> pl.LazyFrame:
    """Scan the file with no validation. The file name tells the peers whether they need to sort."""
    rows = pl.scan_csv(path) if path.suffix == ".csv" else pl.scan_parquet(path)
    return rows.sort("episode", "step") if "shuffled" in path.name else rows


def compute_polars_mc(path: Path) -> pl.DataFrame:
    """Return the first-visit and every-visit Monte Carlo values, with no intervals."""
    rows = _scan_log(path)
    if rows.collect_schema()["state"].is_integer():
        visit_key = pl.col("episode").cast(pl.Int64) * 2**32 + pl.col("state")
    else:
        visit_key = pl.struct("episode", "state")
    returns = pl.col("reward").cum_sum(reverse=True).over("episode")
    rows = rows.select("state", G=returns, is_first=visit_key.is_first_distinct())
    means = rows.group_by("state").agg(first=pl.col("G").filter("is_first").mean(), every=pl.col("G").mean())
    return means.sort("state").collect()


def _load_columns(path: Path) -> tuple[np.ndarray, ...]:
    """Return the state, reward and next state of each step, and the offsets of the episodes."""
    rows = _scan_log(path).select("episode", "state", "reward", "next_state").collect()
    episode, state, reward, next_state = (column.to_numpy() for column in rows)
    offsets = np.r_[0, np.flatnonzero(episode[1:] != episode[:-1]) + 1, len(episode)]
    return state, reward, next_state, offsets


def compute_bootstrap_mc_errors(path: Path) -> np.ndarray:
    """Return the standard errors of every-visit Monte Carlo, by a bootstrap over episodes."""
    state, reward, _, offsets = _load_columns(path)
    rng, episode_count = np.random.default_rng(1), len(offsets) - 1
    cumulative_reward = reward.cumsum()
    returns = np.repeat(cumulative_reward[offsets[1:] - 1], np.diff(offsets)) - cumulative_reward + reward
    return_sums = sparse.csr_array((returns, state, offsets)).T
    visit_counts = sparse.csr_array((np.ones(len(state)), state, offsets)).T
    means = []
    for _ in range(RESAMPLE_COUNT // RESAMPLES_PER_BATCH):
        resamples = [
            np.bincount(rng.integers(episode_count, size=episode_count), minlength=episode_count)
            for _ in range(RESAMPLES_PER_BATCH)
        ]
        weights = np.ascontiguousarray(np.array(resamples, float).T)
        means.append((return_sums @ weights) / (visit_counts @ weights))
    return np.hstack(means).std(1, ddof=1)


def compute_sandwich_td_errors(path: Path) -> np.ndarray:
    """Return the standard errors of batch TD, by the sandwich estimator with dense matrices."""
    state, reward, next_state, offsets = _load_columns(path)
    state_count = int(state.max()) + 1
    transition_codes = state.astype(np.int64) * (state_count + 1) + next_state + 1
    counts = np.bincount(transition_codes, minlength=state_count * (state_count + 1)).reshape(state_count, -1)
    inverse = np.linalg.inv(np.diag(counts.sum(1)) - counts[:, 1:])
    V = np.r_[inverse @ np.bincount(state, reward), 0]
    td_errors = sparse.csr_array((reward + V[next_state] - V[state], state, offsets)).T
    return np.sqrt(((inverse @ (td_errors.tocsr() @ td_errors.T).toarray()) * inverse).sum(1))


def compute_both_errors(path: Path) -> tuple[np.ndarray, np.ndarray]:
    return compute_bootstrap_mc_errors(path), compute_sandwich_td_errors(path)


def make_case(name, method, peers, repeat_count=3, **log_options):
    def make_setup(function):
        return lambda: partial(function, ensure_log_file(ROW_COUNT, **log_options))

    return Case(
        f"estimate -m {method}, {name}",
        make_setup(lambda path: sw.estimate(path, method)),
        {label: make_setup(function) for label, function in peers.items()},
        step_count=ROW_COUNT,
        core_count=2,
        repeat_count=repeat_count,
    )


def make_small_files_case(file_format):
    def make_setup(function):
        return lambda: partial(
            function, ensure_small_files(SMALL_FILE_COUNT, ROWS_PER_SMALL_FILE, file_format)
        )

    read_file = getattr(pl, f"read_{file_format}")
    return Case(
        f"estimate, {SMALL_FILE_COUNT:,} small {file_format} files",
        make_setup(lambda directory: sw.estimate(directory / f"*.{file_format}")),
        {"only reading each file": make_setup(lambda directory: list(map(read_file, directory.iterdir())))},
        step_count=SMALL_FILE_COUNT * ROWS_PER_SMALL_FILE,
        core_count=2,
    )


POLARS, SANDWICH = {"Polars": compute_polars_mc}, {"sandwich": compute_sandwich_td_errors}
BOTH_ERRORS = {"bootstrap and sandwich": compute_both_errors}
CASES = [
    make_case("10M rows", "mc", POLARS),
    make_case("10M rows", "auto", BOTH_ERRORS),
    make_case("10M rows", "batch-td", SANDWICH),
    make_case("10M rows", "td", {}),
    make_case("10M rows of CSV", "mc", POLARS, file_format="csv"),
    make_case("10M rows of CSV", "auto", BOTH_ERRORS, repeat_count=1, file_format="csv"),
    make_case("10M rows, text labels", "mc", POLARS, text_labels=True),
    make_case("10M rows, text labels", "auto", {}, text_labels=True),
    make_case("10M rows, shuffled", "mc", POLARS, shuffled=True),
    make_case("10M rows, shuffled", "auto", BOTH_ERRORS, repeat_count=1, shuffled=True),
    make_case("10M rows, 100,000 states", "mc", POLARS, state_count=100_000),
    make_case("10M rows, 100,000 states", "auto", {}, repeat_count=1, state_count=100_000),
    make_case("10M rows, a million states", "auto", {}, repeat_count=0, state_count=1_000_000),
    *map(make_small_files_case, ["csv", "parquet"]),
]
