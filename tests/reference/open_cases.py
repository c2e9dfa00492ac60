"""Simulated event logs that are exported while some cases are open, for tests and benchmarks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

import stateworth as sw

WINDOW_DAYS = 90
CLOSED = 3  # The states are 0, 1, 2 and CLOSED.

type WaitSampler = Callable[[np.random.Generator, int], np.ndarray]

# Each distribution has a mean of 1.
WAIT_SAMPLERS: dict[str, WaitSampler] = {
    "exponential": lambda rng, size: rng.exponential(1, size),
    "gamma": lambda rng, size: rng.gamma(4, 1 / 4, size),
    "gamma-0.5": lambda rng, size: rng.gamma(0.5, 2, size),
    "lognormal": lambda rng, size: rng.lognormal(-1 / 2, 1, size),
    "lognormal-1.5": lambda rng, size: rng.lognormal(-(1.5**2) / 2, 1.5, size),
    "constant": lambda rng, size: np.ones(size),
}


class Scenario(NamedTuple):
    """A process whose cases start in state 0.

    Attributes:
        waits: A key of `WAIT_SAMPLERS`.
        probability: The transition probabilities, with a row for each state other than CLOSED.
        mean_wait: The mean wait in days: one number, or one for each element of `probability`.
        case_count: The number of cases in a log.
        growth: The logarithm of the arrival rate on the last day divided by that on the first day.
        frailty: The standard deviation of the logarithm of a factor that multiplies all waits of a case.
    """

    waits: str
    probability: object = ((0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1))
    mean_wait: object = 10
    case_count: int = 1000
    growth: float = 0
    frailty: float = 0


BRANCHES = ((0, 0.4, 0.2, 0.4), (0, 0, 0.5, 0.5), (0, 0, 0, 1))
LOOPS = ((0, 1, 0, 0), (0, 0.2, 0.4, 0.4), (0, 0.8, 0, 0.2))
COMPETING_WAITS = ((0, 25, 8, 2), (0, 4, 15, 2), (0, 10, 0, 10))

SCENARIOS = {
    **{name: Scenario(name) for name in WAIT_SAMPLERS},
    "branching": Scenario("gamma", BRANCHES, COMPETING_WAITS),
    "looping": Scenario("gamma", LOOPS, COMPETING_WAITS),
    "growing": Scenario("gamma", growth=3),
    "growing-lognormal": Scenario("lognormal", growth=3),
    "correlated": Scenario("gamma", frailty=0.5),
    "strongly-correlated": Scenario("exponential", frailty=0.8),
    "looping-correlated": Scenario("gamma", LOOPS, COMPETING_WAITS, frailty=0.5),
    "slow": Scenario("exponential", mean_wait=20),
    "small": Scenario("gamma", case_count=100),
    "small-lognormal": Scenario("lognormal", case_count=100),
    "large": Scenario("gamma", case_count=10_000),
    "large-lognormal": Scenario("lognormal", case_count=10_000),
    "large-correlated": Scenario("gamma", case_count=10_000, frailty=0.5),
}


def simulate_cases(scenario: Scenario, case_count: int, rng: np.random.Generator) -> pl.DataFrame:
    """Return all events of complete cases, in order of step: case, step, state, day, and the next wait."""
    cumulative_probability = np.cumsum(np.array(scenario.probability), axis=1)
    mean_wait = np.broadcast_to(np.array(scenario.mean_wait), cumulative_probability.shape)
    factor = rng.lognormal(-(scenario.frailty**2) / 2, scenario.frailty, case_count)
    arrival = rng.random(case_count)
    if scenario.growth:
        arrival = np.log1p(arrival * np.expm1(scenario.growth)) / scenario.growth

    case, state, day = np.arange(case_count), np.zeros(case_count, int), arrival * WINDOW_DAYS
    steps: list[pl.DataFrame] = []
    while len(case):
        is_open = state != CLOSED
        open_state = state[is_open]
        next_state = (rng.random((len(open_state), 1)) > cumulative_probability[open_state]).sum(axis=1)
        wait = np.zeros(len(case))
        wait[is_open] = (
            WAIT_SAMPLERS[scenario.waits](rng, len(open_state)) * mean_wait[open_state, next_state]
        )
        wait *= factor[case]
        steps.append(
            pl.DataFrame({"case": case, "step": len(steps), "state": state, "day": day, "wait": wait})
        )
        case, state, day = case[is_open], next_state, (day + wait)[is_open]
    return pl.concat(steps)


def simulate_export(scenario: Scenario, seed: int) -> pl.DataFrame:
    """Return the events that have occurred by the end of the window, with the columns case, state and day."""
    events = simulate_cases(scenario, scenario.case_count, np.random.default_rng(seed))
    return events.filter(pl.col("day") <= WINDOW_DAYS).sort("case", "step").select("case", "state", "day")


def estimate_export(log: pl.DataFrame, method: str = "auto", **options) -> sw.Estimate:
    """Call `estimate` on a result of `simulate_export`."""
    defaults = {"order": "day", "elapsed": "days", "complete": f"state = {CLOSED}", "as_of": WINDOW_DAYS}
    return sw.estimate(log, method, **(defaults | options))
