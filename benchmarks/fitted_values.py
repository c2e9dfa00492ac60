"""The accuracy and the speed of value functions of features, beside LightGBM on Monte Carlo returns.

Usage: python -m benchmarks.fitted_values [LOG_COUNT [FIRST_SEED [PATTERN]]] prints the accuracy on each
generator. `python -m benchmarks fitted_values` prints the timings.
"""

import re
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import stateworth as sw
from benchmarks.feature_logs import GENERATORS, fit_boosted_returns, generate_football, get_feature_columns
from benchmarks.harness import Case

TEST_SEED_OFFSET = 1000
TEST_EPISODE_COUNT = 1000
FOOTBALL_PLAY_COUNT = 56
FILE_ROW_COUNT = 500_000


def fit_log(log):
    return sw.estimate(log, episode="episode", reward="reward", features=get_feature_columns(log), workers=1)


def compute_rms_error(values, log):
    return np.sqrt(np.mean((values - log["exact"].to_numpy()) ** 2))


def measure_baseline_error(log, test_log):
    """Return LightGBM's error on `test_log`. It is cached on disk, under a hash of both logs."""
    digest = pl.concat([log, test_log]).hash_rows().to_numpy().sum()
    path = Path(tempfile.gettempdir()) / f"stateworth-lightgbm-{digest}.txt"
    if not path.exists():
        predict = fit_boosted_returns(log, get_feature_columns(log))
        path.write_text(str(compute_rms_error(predict(test_log), test_log)))
    return float(path.read_text())


def score_intervals(table):
    """Return the coverage of the exact values, and the mean finite half-width over the RMS error."""
    value, low, high, exact = table.select("value", "low", "high", "exact").to_numpy().T
    half_width = np.mean((high - low)[np.isfinite(high - low)]) / 2
    return np.mean((low <= exact) & (exact <= high)), half_width / compute_rms_error(value, table)


def score_log(generate, episode_count, seed):
    """Return the error ratio and the interval scores on new episodes, and the out-of-fold interval scores."""
    log, test_log = generate(episode_count, seed), generate(TEST_EPISODE_COUNT, TEST_SEED_OFFSET + seed)
    fit = fit_log(log)
    with warnings.catch_warnings(action="ignore"):  # A few new rows are outside the training range.
        predictions = fit.predict(test_log, workers=1)
    error = compute_rms_error(predictions["value"].to_numpy(), test_log)
    return (
        measure_baseline_error(log, test_log) / error,
        *score_intervals(predictions),
        *score_intervals(fit.table),
    )


def print_accuracy(log_count="10", first_seed="300", pattern=""):
    print(
        "| Log | LightGBM's error / ours | Minimum | Coverage | Half-width / error | The same, out-of-fold |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    seeds = range(int(first_seed), int(first_seed) + int(log_count))
    for name, (generate, episode_count) in GENERATORS.items():
        if re.search(pattern, name):
            ratios, *scores = np.transpose([score_log(generate, episode_count, seed) for seed in seeds])
            intervals = "{:.1%} | {:.2f} | {:.1%}, {:.2f}".format(*np.mean(scores, axis=1))
            print(
                f"| {name} | {np.exp(np.log(ratios).mean()):.2f} | {min(ratios):.2f} | {intervals} |",
                flush=True,
            )


def generate_wide_football(row_count, feature_count, seed=0):
    """Return football with irrelevant columns added, up to `feature_count` features."""
    log = generate_football(row_count // FOOTBALL_PLAY_COUNT, seed).drop("exact")
    rng = np.random.default_rng(seed)
    for index in range(len(get_feature_columns(log)), feature_count):
        log = log.with_columns(pl.Series(f"noise_{index}", rng.normal(size=log.height)))
    return log


def prepare_fit(row_count, feature_count):
    return partial(fit_log, generate_wide_football(row_count, feature_count))


def prepare_baseline_fit(row_count, feature_count):
    log = generate_wide_football(row_count, feature_count)
    return partial(fit_boosted_returns, log, get_feature_columns(log))


def prepare_file_fit(row_count, feature_count):
    """Fit a directory of Parquet files. Each file is small, so that writing does not set the peak memory."""
    directory = tempfile.TemporaryDirectory()
    episode_count = min(row_count, FILE_ROW_COUNT) // FOOTBALL_PLAY_COUNT
    for index in range(max(row_count // FILE_ROW_COUNT, 1)):
        log = generate_wide_football(episode_count * FOOTBALL_PLAY_COUNT, feature_count, seed=index)
        log = log.with_columns(pl.col("episode") + index * episode_count)
        log.write_parquet(Path(directory.name) / f"{index:03}.parquet")
    features = get_feature_columns(log)
    return lambda: sw.estimate(
        directory.name, episode="episode", reward="reward", features=features, workers=1
    )


def prepare_predict(row_count, feature_count):
    fit = prepare_fit(1000 * FOOTBALL_PLAY_COUNT, feature_count)()
    return partial(fit.predict, generate_wide_football(row_count, feature_count), workers=1)


CASES = [
    *(
        Case(
            f"fit, {row_count:,} rows, {feature_count} features",
            partial(prepare_fit, row_count, feature_count),
            {"LightGBM": partial(prepare_baseline_fit, row_count, feature_count)},
            step_count=row_count,
            repeat_count=int(row_count < 10**6),
        )
        for row_count, feature_count in [(1000 * FOOTBALL_PLAY_COUNT, 6), (10**6, 6), (10**6, 20)]
    ),
    *(
        Case(
            f"fit from Parquet, {count:,} rows, 20 features",
            partial(prepare_file_fit, count, 20),
            step_count=count,
            repeat_count=0,
        )
        for count in (10**6, 10**7)
    ),
    *(
        Case(f"predict, {count} features", partial(prepare_predict, 10**6, count), step_count=10**6)
        for count in (6, 20)
    ),
]

if __name__ == "__main__":
    print_accuracy(*sys.argv[1:])
