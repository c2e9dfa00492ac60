"""Measure the coverage of the overall 95% interval with clusters, heavy tails and extrapolation.

python -m benchmarks.coverage_scenarios [--logs 300] [SCENARIO ...]

The columns are the coverage, the fraction of intervals with an infinite limit, the fraction of null values,
which count in neither, and the median limits divided by the exact value.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

import stateworth as sw
from stateworth.array_types import FloatArray, IntArray

ORDER_PROBABILITY = 0.026

# A sampler takes a generator and a log count. It returns the exact value, and one table that holds all the
# logs, which have different values of "log_index". A table without clusters has no "customer" column.
type Sampler = Callable[[np.random.Generator, int], tuple[float, pl.DataFrame]]


def sample_customers(
    customer_count: int, size_sigma: float, rng: np.random.Generator, log_count: int
) -> tuple[float, pl.DataFrame]:
    """Sample one-step sessions. Each customer has a lognormal session count and a beta conversion rate."""
    session_counts = np.ceil(rng.lognormal(1.5, size_sigma, log_count * customer_count)).astype(int)
    customer = np.repeat(np.arange(len(session_counts)), session_counts)
    is_converted = rng.random(len(customer)) < rng.beta(0.5, 2, len(session_counts))[customer]
    columns = {"log_index": customer // customer_count, "customer": customer, "reward": 1.0 * is_converted}
    return 0.2, pl.DataFrame(columns | {"state": 0}).with_row_index("episode")


def sample_revenue(
    distribution: str, shape: float, mean_length: int, rng: np.random.Generator, log_count: int, sign: int = 1
) -> tuple[float, pl.DataFrame]:
    """Sample 500 sessions with about 13 orders, which may occur at any step. Four states occur at random."""
    session_count = 500
    lengths = rng.geometric(1 / mean_length, log_count * session_count)
    episode = np.repeat(np.arange(len(lengths)), lengths)
    if distribution == "lognormal":
        mean, amounts = np.exp(shape**2 / 2), rng.lognormal(0, shape, len(episode))
    else:
        mean, amounts = shape / (shape - 1), 1 + rng.pareto(shape, len(episode))
    columns = {
        "log_index": episode // session_count,
        "episode": episode,
        "state": rng.integers(4, size=len(episode)),
        "reward": sign * amounts * (rng.random(len(episode)) < ORDER_PROBABILITY / mean_length),
    }
    return sign * ORDER_PROBABILITY * mean, pl.DataFrame(columns)


def sample_subscriptions(
    churn_rates: list[float], episode_count: int, time_limit: int, rng: np.random.Generator, log_count: int
) -> tuple[float, pl.DataFrame]:
    """Sample subscribers who each have one of `churn_rates`, which the log does not record."""
    lengths = rng.geometric(rng.choice(churn_rates, log_count * episode_count))
    return float(np.mean(np.reciprocal(churn_rates))), _build_truncated_log(
        lengths, episode_count, time_limit
    )


def sample_rising_churn(rng: np.random.Generator, log_count: int) -> tuple[float, pl.DataFrame]:
    """Sample 1,000 subscribers with uniform lifetimes from 1 to 30, and a time limit of 15."""
    return 15.5, _build_truncated_log(rng.integers(1, 31, log_count * 1000), 1000, 15)


def _build_truncated_log(lengths: IntArray, episode_count: int, time_limit: int) -> pl.DataFrame:
    observed_lengths = np.minimum(lengths, time_limit)
    episode = np.repeat(np.arange(len(lengths)), observed_lengths)
    is_terminated = np.zeros(len(episode), bool)
    is_terminated[observed_lengths.cumsum() - 1] = lengths <= time_limit
    columns = {"log_index": episode // episode_count, "episode": episode, "terminated": is_terminated}
    return pl.DataFrame(columns | {"state": 0, "next_state": 0, "reward": 1.0})


SCENARIOS: dict[str, Sampler] = {
    "5-customers": partial(sample_customers, 5, 0.5),
    "200-customers": partial(sample_customers, 200, 1.0),
    "50-unequal-customers": partial(sample_customers, 50, 1.5),
    "lognormal-1": partial(sample_revenue, "lognormal", 1.0, 1),
    "lognormal-1.5": partial(sample_revenue, "lognormal", 1.5, 1),
    "lognormal-2": partial(sample_revenue, "lognormal", 2.0, 1),
    "pareto-1.5": partial(sample_revenue, "pareto", 1.5, 1),
    "mid-episode-losses": partial(sample_revenue, "lognormal", 1.5, 4, sign=-1),
    "1-termination": partial(sample_subscriptions, [0.002], 100, 6),
    "3-terminations": partial(sample_subscriptions, [0.005], 100, 6),
    "constant-churn": partial(sample_subscriptions, [0.05], 500, 12),
    "hidden-type": partial(sample_subscriptions, [0.3, 0.03], 500, 12),
    "hidden-type-short-log": partial(sample_subscriptions, [0.3, 0.03], 300, 4),
    "mild-hidden-type": partial(sample_subscriptions, [0.15, 0.04], 300, 8),
    "rising-churn": sample_rising_churn,
}


def measure_scenario(sampler: Sampler, log_count: int) -> dict[str, float]:
    """Estimate `log_count` logs of `sampler` with the default method, and return the metrics by name."""
    exact_value, log = sampler(np.random.default_rng(0), log_count)
    overall = sw.estimate(log, by="log_index", cluster="customer" if "customer" in log else "").overall
    limits: FloatArray = overall.drop_nulls().select("low", "high").to_numpy()
    low, high = limits.T
    return {
        "coverage": ((low <= exact_value) & (exact_value <= high)).mean(),
        "infinite": np.isinf(limits).any(axis=1).mean(),
        "null": 1 - len(limits) / log_count,
        "median low": np.median(low) / exact_value,
        "median high": np.median(high) / exact_value,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS), metavar="SCENARIO")
    parser.add_argument("--logs", type=int, default=300, help="logs per scenario")
    options = parser.parse_args()
    for scenario_index, name in enumerate(options.scenarios):
        metrics = measure_scenario(SCENARIOS[name], options.logs)
        if scenario_index == 0:
            print(f"{'scenario':22}", *metrics, sep=" | ")
        cells = (f"{value:{len(column)}.3g}" for column, value in metrics.items())
        print(f"{name:22}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
