"""Measure the bias and coverage of `estimate` on event logs that were exported with open cases.

python -m benchmarks.open_cases [--logs 200] [--method auto] [--gamma 1] [SCENARIO ...]

Cases arrive during 90 days, and the log has the events up to day 90. The true values are the mean returns of
a million complete cases. tests/reference/open_cases.py defines the scenarios. The columns are:

    bias              the mean relative error of the overall value
    RMSE              its root mean squared relative error
    coverage          the fraction of its 95% intervals that contain the true value
    state coverage    the lowest such fraction of any state
    width             its median interval width, divided by the true value
    unbounded         the fraction of logs in which it is null or has an infinite limit
"""

import argparse

import numpy as np

from tests.reference.open_cases import (
    CLOSED,
    SCENARIOS,
    Scenario,
    estimate_export,
    simulate_cases,
    simulate_export,
)

REFERENCE_CASE_COUNT = 1_000_000


def compute_true_values(scenario: Scenario, gamma: float) -> np.ndarray:
    """Return the mean return of all visits to each state other than CLOSED, and then that of whole cases."""
    events = simulate_cases(scenario, REFERENCE_CASE_COUNT, np.random.default_rng(2**32))
    G = np.zeros(REFERENCE_CASE_COUNT)
    return_sums = np.zeros(CLOSED + 1)
    for rows in reversed(events.partition_by("step")):
        case = rows["case"].to_numpy()
        G[case] = rows["wait"].to_numpy() + gamma * G[case]
        return_sums += np.bincount(rows["state"], G[case], CLOSED + 1)
    return np.append((return_sums / np.bincount(events["state"]))[:CLOSED], G.mean())


def measure_scenario(scenario: Scenario, log_count: int, method: str, gamma: float) -> dict[str, float]:
    """Estimate `log_count` logs of `scenario`, and return the metrics by column name."""
    intervals = []
    for seed in range(log_count):
        result = estimate_export(simulate_export(scenario, seed), method, gamma=gamma)
        tables = (result.table.head(CLOSED), result.overall)
        intervals.append(np.vstack([table.select("value", "low", "high").to_numpy() for table in tables]).T)
    value, low, high = np.moveaxis(np.array(intervals) / compute_true_values(scenario, gamma), 1, 0)
    coverage = ((low <= 1) & (high >= 1)).sum(axis=0) / np.isfinite(value).sum(axis=0)
    return {
        "bias": np.nanmean(value[:, -1]) - 1,
        "RMSE": np.sqrt(np.nanmean((value[:, -1] - 1) ** 2)),
        "coverage": coverage[-1],
        "state coverage": coverage[:-1].min(),
        "width": np.nanmedian((high - low)[:, -1]),
        "unbounded": 1 - np.isfinite(high[:, -1]).mean(),
    }


def main() -> None:
    """Print a row of metrics for each scenario."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenarios", nargs="*", choices=list(SCENARIOS), metavar="SCENARIO")
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--gamma", type=float, default=1.0)
    arguments = parser.parse_args()
    for name in arguments.scenarios or SCENARIOS:
        metrics = measure_scenario(SCENARIOS[name], arguments.logs, arguments.method, arguments.gamma)
        print(f"{name:18}", *(f"{column} {value:6.1%} " for column, value in metrics.items()), flush=True)


if __name__ == "__main__":
    main()
