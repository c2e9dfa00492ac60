"""Measure the coverage and width of 95% intervals, and the error of each batch estimator.

python -m benchmarks.coverage [--logs 200] [--cut-off none|hazard|uniform|limit] [--horizon N] [PROBLEM ...]

Each method has two columns: its coverage and its RMS error. The last four columns describe `auto`:

    error ratio         its RMS error divided by the lowest of the other methods
    width ratio         its mean interval width divided by the width that its true error requires
    Markov rejections   the fraction of logs that fail the Markov test
    infinite            the fraction of logs with an infinite limit, which the width ratio excludes
"""

import argparse

import numpy as np

from benchmarks.coverage_problems import PROBLEM_FACTORIES, TRUNCATION_SCHEMES, CoverageProblem
from stateworth import methods
from stateworth.estimation.horizon import fit_horizon_values
from stateworth.estimation.tabular import fit_tabular_values
from stateworth.logs.dataset import EpisodeDataset
from stateworth.runtime.spill import make_memory_loader

BASELINE_METHODS = ("mc", "batch-mc", "batch-td")
METHODS = (*BASELINE_METHODS, "auto")
NORMAL_QUANTILE = 1.96
ROUNDING_TOLERANCE = 1e-12
MAX_SMALL_STATE_COUNT = 100  # A problem with more states gets proportionally fewer logs.
MIN_LOG_COUNT = 2


def measure_coverage(
    problem: CoverageProblem, log_count: int, truncation_scheme: str, horizon: int | None = None
) -> dict[str, float]:
    """Fit every method to `log_count` logs of `problem`, and return the metrics by column name."""
    exact_values = problem.compute_exact_values(horizon)
    state_count = len(exact_values)
    rng = np.random.default_rng(0)

    # For each method and log: the value and both bounds of each state, minus its exact value.
    deviations: dict[str, list[np.ndarray]] = {name: [] for name in METHODS}
    rejection_count = 0
    for _ in range(log_count):
        episodes = problem.sample_log(rng, truncation_scheme)
        dataset = EpisodeDataset([make_memory_loader(episodes)], np.zeros(state_count, np.int32), workers=1)
        for name in METHODS:
            if horizon is None:
                fit = fit_tabular_values(dataset, methods.method(name), problem.gamma)
            else:
                fit = fit_horizon_values(
                    dataset, methods.method(name), problem.gamma, "continue", 0.95, 0, horizon
                )
            deviations[name].append(np.array([fit.value, fit.low, fit.high])[:, :state_count] - exact_values)
            if fit.markov_z_squared is not None:
                rejection_count += fit.markov_z_squared.any()

    metrics = {}
    width_ratios = {}
    for name in METHODS:
        error, low, high = np.ma.masked_array(deviations[name], np.isnan(deviations[name])).swapaxes(0, 1)
        metrics[f"{name} coverage"] = ((low <= ROUNDING_TOLERANCE) & (high >= -ROUNDING_TOLERANCE)).mean()
        metrics[f"{name} rms"] = np.sqrt((error**2).mean())
        required_width = 2 * NORMAL_QUANTILE * np.sqrt((error**2).mean(axis=0)).mean()
        width_ratios[name] = np.ma.masked_invalid(high - low).mean() / required_width
    metrics["error ratio"] = metrics["auto rms"] / min(metrics[f"{name} rms"] for name in BASELINE_METHODS)
    metrics["width ratio"] = width_ratios["auto"]
    metrics["Markov rejections"] = rejection_count / log_count
    metrics["infinite"] = np.isinf(deviations["auto"]).any(axis=(1, 2)).mean()
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("problems", nargs="*", default=list(PROBLEM_FACTORIES), metavar="PROBLEM")
    parser.add_argument("--logs", type=int, default=200, help="logs per problem; a large problem gets fewer")
    parser.add_argument(
        "--cut-off", default="none", choices=TRUNCATION_SCHEMES, help="how to truncate episodes"
    )
    parser.add_argument("--horizon", type=int, help="the number of steps whose rewards count")
    options = parser.parse_args()
    for problem_index, name in enumerate(options.problems):
        problem = PROBLEM_FACTORIES[name]()
        scaled_log_count = (
            options.logs * MAX_SMALL_STATE_COUNT // max(problem.state_count, MAX_SMALL_STATE_COUNT)
        )
        metrics = measure_coverage(
            problem, max(scaled_log_count, MIN_LOG_COUNT), options.cut_off, options.horizon
        )
        if problem_index == 0:
            print(f"{'problem':14}", *metrics, sep=" | ")
        cells = (f"{value:{len(column)}.3g}" for column, value in metrics.items())
        print(f"{name:14}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
