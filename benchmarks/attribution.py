"""Coverage studies and timings of `removal` and `versus`.

python -m benchmarks.attribution [--logs 300] [SCENARIO ...]     the coverage of 95% intervals
python -m benchmarks attribution                                 the timings

The columns of a study are:

    coverage      the fraction of the non-null intervals by state that contain the exact value
    worst         the lowest coverage of one state
    width         the mean width divided by the width that the true error requires
    null          the fraction of null estimates
    overall       the coverage of the overall difference
    announced     the fraction of logs whose summary reports a significant difference by state
"""

import argparse
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

import stateworth as sw
from benchmarks.harness import Case
from tests.reference.attribution import (
    Chain,
    assign_customers,
    compute_removal_effects,
    compute_values,
    make_chain,
    sample_log,
    stack_groups,
)

NORMAL_QUANTILE = 1.96
ROUNDING_TOLERANCE = 1e-9


class Scenario(NamedTuple):
    """A kind of log. With `other_episode_count` it has two groups for `versus`, and else it is for `removal`.

    The second group's conversion rates are `lift` times those of the first. With `customer_count`, each
    customer's terminal rewards have a random offset, which is the same in both groups.
    """

    chain: Chain
    episode_count: int
    other_episode_count: int = 0
    lift: float = 1.0
    customer_count: int = 0
    truncation: float = 0.0
    revenue_sigma: float = 0.0
    gamma: float = 1.0
    history: int = 0
    horizon: int | None = None
    method: str = "auto"


CHAIN, RARE_CHAIN = make_chain(), make_chain(conversion=0.01)
SCENARIOS = {
    "removal": Scenario(CHAIN, 2000),
    "removal-small": Scenario(CHAIN, 100),
    "removal-rare": Scenario(RARE_CHAIN, 1000),
    "removal-50-states": Scenario(make_chain(50), 1000),
    "removal-discounted": Scenario(CHAIN, 1000, gamma=0.8),
    "removal-truncated": Scenario(CHAIN, 1000, truncation=0.2),
    "removal-history": Scenario(CHAIN, 1000, history=1),
    "removal-revenue": Scenario(CHAIN, 1000, revenue_sigma=1.5),
    "removal-costs": Scenario(make_chain(cost=0.04), 500),
    "removal-durations": Scenario(make_chain(20, conversion=0, cost=-1), 200),
    "removal-customers": Scenario(CHAIN, 2000, customer_count=40),
    "removal-mc": Scenario(CHAIN, 1000, gamma=0.9, method="mc"),
    "removal-mc-rare": Scenario(RARE_CHAIN, 1000, method="mc"),
    "removal-mc-customers": Scenario(CHAIN, 2000, customer_count=15, method="mc"),
    "versus-none": Scenario(CHAIN, 500, 500),
    "versus-none-small": Scenario(CHAIN, 40, 40),
    "versus-none-rare": Scenario(RARE_CHAIN, 5000, 300),
    "versus-none-50-states": Scenario(make_chain(50), 2000, 1000),
    "versus-none-revenue": Scenario(CHAIN, 3000, 200, revenue_sigma=1.5),
    "versus-none-customers": Scenario(CHAIN, 600, 600, customer_count=30),
    "versus-none-paired": Scenario(CHAIN, 300, 300, customer_count=300),
    "versus-lift": Scenario(CHAIN, 1000, 1000, lift=1.5),
    "versus-rare-unequal": Scenario(RARE_CHAIN, 300, 5000, lift=2),
    "versus-truncated": Scenario(CHAIN, 1000, 300, lift=1.5, truncation=0.2, gamma=0.9),
    "versus-customers": Scenario(CHAIN, 2000, 500, lift=1.5, customer_count=100),
    "versus-horizon": Scenario(CHAIN, 1000, 300, lift=1.5, horizon=2),
    "versus-horizon-customers": Scenario(CHAIN, 600, 600, lift=1.5, horizon=2, customer_count=60),
}


def run_scenario(scenario: Scenario, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
    """Return the estimates and limits of one log minus the exact values, and whether a state is announced."""
    chain, gamma = scenario.chain, scenario.gamma
    offsets = rng.random(scenario.customer_count)
    mean_offset = 0.5 if scenario.customer_count else 0

    def sample_group(chain: Chain, episode_count: int) -> pl.DataFrame:
        log = sample_log(chain, episode_count, rng, scenario.truncation, scenario.revenue_sigma)
        return assign_customers(log, scenario.customer_count, offsets) if scenario.customer_count else log

    estimate = partial(
        sw.estimate, method=scenario.method, gamma=gamma, history=scenario.history, horizon=scenario.horizon
    )
    log = sample_group(chain, scenario.episode_count)
    if scenario.other_episode_count:
        other = chain._replace(conversion=chain.conversion * scenario.lift)
        log = stack_groups(a=log, b=sample_group(other, scenario.other_episode_count))
        result, column = estimate(log, versus="arm"), "difference"
        exact = compute_values(other, gamma, scenario.horizon) - compute_values(
            chain, gamma, scenario.horizon
        )
    else:
        result, column = estimate(log, removal=True), "removal_effect"
        exact = compute_removal_effects(chain._replace(conversion=chain.conversion + mean_offset), gamma)

    estimates = np.full((len(exact), 3), np.nan)
    estimates[result.table["state"]] = result.table.select(column, "low", "high").to_numpy()
    if scenario.other_episode_count:
        estimates[-1] = result.overall.select(column, "low", "high").to_numpy()
    is_announced = any("by state" in line and "significant:" in line for line in result.summary)
    return estimates - exact[:, None], is_announced


def measure_coverage(scenario: Scenario, log_count: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    deviations, is_announced = zip(*(run_scenario(scenario, rng) for _ in range(log_count)), strict=True)
    error, low, high = np.ma.masked_array(deviations, np.isnan(deviations)).transpose(2, 0, 1)
    is_covered = (low <= ROUNDING_TOLERANCE) & (high >= -ROUNDING_TOLERANCE)
    states = slice(len(scenario.chain.start))
    required_width = 2 * NORMAL_QUANTILE * np.sqrt((error**2).mean(axis=0)).mean()
    metrics = {
        "coverage": is_covered[:, states].mean(),
        "worst": is_covered[:, states].mean(axis=0).min(),
        "width": np.ma.masked_invalid(high - low).mean() / required_width,
        "null": error.mask.mean(),
    }
    if scenario.other_episode_count:
        metrics |= {"overall": is_covered[:, -1].mean(), "announced": np.mean(is_announced)}
    return metrics


def prepare_paths(**options):
    """Return a call of `estimate` on 1M paths through 1,000 states, with a mean of 4 steps."""
    log = sample_log(make_chain(1000, conversion=0.05, termination=0.25), 10**6, np.random.default_rng(0))
    paths = log.group_by("episode").agg(
        path=pl.format("channel {}", "state").str.join(" > "), converted=pl.col("reward").sum()
    )
    return partial(sw.estimate, paths.drop("episode"), **options)


def prepare_groups(customer_count, **options):
    """Return a call of `estimate` on two groups of 500,000 episodes through 100 states."""
    rng = np.random.default_rng(0)
    a, b = (sample_log(make_chain(100), 500_000, rng) for _ in range(2))
    if customer_count:
        a, b = (assign_customers(log, customer_count, np.zeros(customer_count)) for log in (a, b))
    return partial(sw.estimate, stack_groups(a=a, b=b), **options)


CASES = [
    Case(
        "Removal effects, 1,000 states, 1M paths",
        partial(prepare_paths, removal=True),
        {"plain estimate": prepare_paths},
    ),
    *(
        Case(
            f"Differences between two groups, 1M episodes, {customer_count:,} shared customers",
            partial(prepare_groups, customer_count, versus="arm"),
            {"estimate by group": partial(prepare_groups, customer_count, by="arm")},
        )
        for customer_count in (0, 100_000)
    ),
]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS), metavar="SCENARIO")
    parser.add_argument("--logs", type=int, default=300, help="logs per scenario")
    options = parser.parse_args()
    for name in options.scenarios:
        metrics = measure_coverage(SCENARIOS[name], options.logs)
        print(f"{name:26}", *(f"{key} {value:.3f}" for key, value in metrics.items()), sep="  ", flush=True)


if __name__ == "__main__":
    main()
