"""Measure the coverage of the default 95% intervals on simulators that were written after the constants.

Each simulator returns a log, the options that an analyst would pass to `estimate`, and the exact values.
Usage: python -m benchmarks.coverage_holdout [--logs 100] [--first-seed 0] [NAME ...]
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import gamma as gamma_function

import stateworth as sw

MONDAY = np.datetime64("2024-01-01T00:00:00", "us")
MICROSECONDS_PER_DAY = 86_400e6


@dataclass(frozen=True)
class SimulatedLog:
    """A log, the keyword arguments of `estimate`, and the exact overall value and state values."""

    table: pl.DataFrame
    options: dict[str, object]
    overall_value: float
    state_values: dict[str, float]


class Chain:
    """An absorbing Markov chain. The probability that a state's transitions omit is that of termination."""

    def __init__(self, transitions: dict[str, dict[str, float]]) -> None:
        self.labels = np.array(list(transitions))
        self.matrix = np.array(
            [[row.get(label, 0.0) for label in transitions] for row in transitions.values()]
        )

    def solve_values(self, mean_rewards: np.ndarray, gamma: float = 1.0) -> np.ndarray:
        """Return V = (I - gamma P)^-1 r."""
        return np.linalg.solve(np.eye(len(self.labels)) - gamma * self.matrix, mean_rewards)

    def label_values(self, values: np.ndarray) -> dict[str, float]:
        """Map each state label to its value. `values` may omit trailing states, which are then not scored."""
        return dict(zip(self.labels.tolist(), values.tolist(), strict=False))

    def sample_steps(self, rng: np.random.Generator, start_states: np.ndarray) -> np.ndarray:
        """Return the arrays episode, step, state and next state. Termination is the state len(labels)."""
        cumulative = self.matrix.cumsum(axis=1)
        episodes, states, blocks = np.arange(len(start_states)), start_states, []
        while len(episodes):
            next_states = (rng.random((len(states), 1)) >= cumulative[states]).sum(axis=1)
            blocks.append([episodes, np.full(len(states), len(blocks)), states, next_states])
            continues = next_states < len(self.labels)
            episodes, states = episodes[continues], next_states[continues]
        steps = np.hstack(blocks)
        return steps[:, np.argsort(steps[0], kind="stable")]


def build_export(
    episodes: np.ndarray, labels: np.ndarray, waits: np.ndarray, arrival_days: np.ndarray, export_day: float
) -> pl.DataFrame:
    """Return the events up to `export_day`, in time order. `waits` are the days until each next event."""
    preceding_waits = waits.cumsum() - waits
    days = arrival_days[episodes] + preceding_waits - preceding_waits[np.searchsorted(episodes, episodes)]
    timestamps = MONDAY + (days * MICROSECONDS_PER_DAY).astype("timedelta64[us]")
    table = pl.DataFrame({"case_id": episodes, "timestamp": timestamps, "state": labels})
    return table.filter(days <= export_day).sort("timestamp", maintain_order=True)


def simulate_weibull_rework(rng: np.random.Generator) -> SimulatedLog:
    """600 defects in 120 days, with Weibull waits of shape 0.6 to 2.5, two rework loops and `complete`."""
    chain = Chain({
        "triage": {"fix": 0.7, "blocked": 0.1, "declined": 0.2},
        "fix": {"review": 0.9, "blocked": 0.1},
        "blocked": {"fix": 0.6, "declined": 0.4},
        "review": {"fix": 0.35, "released": 0.65},
        "released": {},
        "declined": {},
    })  # fmt: skip
    shapes, scales = np.array([0.8, 1.3, 0.6, 2.5, 1, 1]), np.array([2.0, 8, 14, 4, 0, 0])
    episodes, _, states, _ = chain.sample_steps(rng, np.zeros(600, int))
    waits = scales[states] * rng.weibull(shapes[states])
    table = build_export(episodes, chain.labels[states], waits, rng.uniform(0, 120, 600), 120)
    values = chain.solve_values(scales * gamma_function(1 + 1 / shapes))
    options = {"elapsed": "days", "complete": "state IN ('released', 'declined')"}
    return SimulatedLog(table, options, values[0], chain.label_values(values[:4]))


def simulate_mixed_waits(rng: np.random.Generator) -> SimulatedLog:
    """900 loans with growing arrivals, automatic or manual steps, three final states and no end flag."""
    chain = Chain({
        "applied": {"documents": 0.5, "underwriting": 0.3, "rejected": 0.2},
        "documents": {"underwriting": 0.8, "withdrawn": 0.2},
        "underwriting": {"documents": 0.25, "offer": 0.55, "rejected": 0.2},
        "offer": {"funded": 0.8, "withdrawn": 0.2},
        "funded": {},
        "rejected": {},
        "withdrawn": {},
    })  # fmt: skip
    manual_probabilities, manual_means = np.array([0.3, 0.9, 0.6, 1]), np.array([3.0, 9, 12, 5])
    automatic_mean, withdrawal_timeout = 0.01, 30.0
    episodes, _, states, next_states = chain.sample_steps(rng, np.zeros(900, int))
    indices = np.minimum(states, 3)
    is_manual = rng.random(len(states)) < manual_probabilities[indices]
    waits = np.where(is_manual, manual_means[indices], automatic_mean) * rng.gamma(3, 1 / 3, len(states))
    waits[next_states == 6] = withdrawal_timeout
    table = build_export(episodes, chain.labels[states], waits, 150 * np.sqrt(rng.random(900)), 150)
    mean_waits = manual_probabilities * manual_means + (1 - manual_probabilities) * automatic_mean
    mean_waits += chain.matrix[:4, 6] * (withdrawal_timeout - mean_waits)
    values = chain.solve_values(np.append(mean_waits, [0, 0, 0]))
    return SimulatedLog(table, {"elapsed": "days"}, values[0], chain.label_values(values[:4]))


def simulate_weekday_permits(rng: np.random.Generator) -> SimulatedLog:
    """500 permits in 12 weeks, with dates only, no work on weekends, a Sunday export and no end flag."""
    labels = np.array(["filed", "checked", "inspected", "issued"])
    # hazards[stage, weekday] is the probability of leaving the stage on a day after the day of entry.
    hazards = np.outer([0.4, 0.1, 0.2], [1.5, 1, 1, 1, 0.5, 0, 0])
    arrival_probabilities = np.array([0.35, 0.2, 0.2, 0.15, 0.1, 0, 0])
    days = 7 * rng.integers(12, size=500) + rng.choice(7, 500, p=arrival_probabilities)
    entry_days = [days]
    for stage_hazards in hazards:
        is_waiting = np.ones(500, bool)
        while is_waiting.any():
            days = days + is_waiting
            is_waiting &= rng.random(500) >= stage_hazards[days % 7]
        entry_days.append(days)
    days = np.concatenate(entry_days)
    dates = MONDAY.astype("datetime64[D]") + days
    table = pl.DataFrame({"case_id": np.tile(np.arange(500), 4), "date": dates, "state": labels.repeat(500)})
    entry_probabilities, mean_waits, next_weekday = arrival_probabilities, [], np.roll(np.eye(7), 1, axis=1)
    for stage_hazards in hazards:
        occupancy = entry_probabilities @ np.linalg.inv(np.eye(7) - next_weekday * (1 - stage_hazards))
        mean_waits.append(occupancy.sum())
        entry_probabilities = occupancy @ next_weekday * stage_hazards
    values = np.cumsum(mean_waits[::-1])[::-1]
    state_values = dict(zip(labels[:3].tolist(), values, strict=True))
    return SimulatedLog(table.filter(days < 84).sort("date"), {"elapsed": "days"}, values[0], state_values)


def simulate_open_deals(rng: np.random.Generator) -> SimulatedLog:
    """The win probability of 700 deals in a year, where a loss takes three times as long as an advance."""
    chain = Chain({
        "lead": {"demo": 0.6, "lost": 0.4},
        "demo": {"proposal": 0.55, "lost": 0.45},
        "proposal": {"demo": 0.15, "won": 0.45, "lost": 0.4},
        "won": {},
        "lost": {},
    })  # fmt: skip
    episodes, _, states, next_states = chain.sample_steps(rng, np.zeros(700, int))
    waits = np.where(next_states == 4, 60, 20) * rng.weibull(1.5, len(states))
    table = build_export(episodes, chain.labels[states], waits, rng.uniform(0, 365, 700), 365)
    values = chain.solve_values(np.array([0, 0, 0, 1, 0]))
    options = {"reward": "state = 'won'", "complete": "state IN ('won', 'lost')"}
    return SimulatedLog(table, options, values[0], chain.label_values(values[:3]))


def simulate_monthly_panel(rng: np.random.Generator) -> SimulatedLog:
    """Discounted revenue of 500 subscribers in an 18-month panel, where churn has no row and no flag."""
    chain = Chain({
        "trial": {"basic": 0.5, "premium": 0.15},
        "basic": {"basic": 0.86, "premium": 0.04, "paused": 0.04},
        "premium": {"premium": 0.91, "basic": 0.04, "paused": 0.02},
        "paused": {"paused": 0.55, "basic": 0.2},
    })  # fmt: skip
    prices = np.array([0.0, 12, 35, 0])
    episodes, steps, states, _ = chain.sample_steps(rng, np.zeros(500, int))
    months = rng.integers(18, size=500)[episodes] + steps
    table = pl.DataFrame({
        "customer_id": episodes,
        "date": (MONDAY.astype("datetime64[M]") + months).astype("datetime64[D]"),
        "state": chain.labels[states],
        "revenue": prices[states] * rng.choice([0.5, 1, 2], len(states), p=[0.2, 0.7, 0.1]),
    })  # fmt: skip
    values = chain.solve_values(prices, gamma=0.99)
    options = {"reward": "revenue", "gamma": 0.99}
    return SimulatedLog(table.filter(months < 18), options, values[0], chain.label_values(values))


def simulate_unequal_sessions(rng: np.random.Generator) -> SimulatedLog:
    """Sessions of 150 users, where the user of rank k has 400 / k sessions and a lognormal basket size."""
    chain = Chain({
        "home": {"search": 0.45, "product": 0.25},
        "search": {"search": 0.2, "product": 0.55},
        "product": {"search": 0.3, "cart": 0.3},
        "cart": {"product": 0.15, "checkout": 0.55},
        "checkout": {},
    })  # fmt: skip
    users = np.arange(150).repeat(400 // np.arange(1, 151))
    episodes, steps, states, _ = chain.sample_steps(rng, np.zeros(len(users), int))
    basket_means = 50 * rng.lognormal(-(0.7**2) / 2, 0.7, 150)
    table = pl.DataFrame({
        "user_id": users[episodes],
        "session_id": episodes,
        "step": steps,
        "state": chain.labels[states],
        "revenue": (states == 4) * basket_means[users[episodes]] * rng.gamma(4, 0.25, len(states)),
    })  # fmt: skip
    values = chain.solve_values(np.array([0, 0, 0, 0, 50]))
    return SimulatedLog(table, {"reward": "revenue"}, values[0], chain.label_values(values))


def simulate_pareto_claims(rng: np.random.Generator) -> SimulatedLog:
    """400 claims with Lomax payments of tail index 2.2 in mid-episode, rare lawsuits and recoveries."""
    chain = Chain({
        "reported": {"assessed": 0.85},
        "assessed": {"payment": 0.8, "lawsuit": 0.05},
        "payment": {"assessed": 0.25, "recovery": 0.1, "audit": 0.3},
        "lawsuit": {"payment": 0.5, "audit": 0.5},
        "recovery": {"audit": 0.5},
        "audit": {},
    })  # fmt: skip
    mean_costs, tail_index = np.array([50.0, 200, 3000, 25000, -4000, 100]), 2.2
    episodes, steps, states, _ = chain.sample_steps(rng, np.zeros(400, int))
    costs = mean_costs[states] * (tail_index - 1) * rng.pareto(tail_index, len(states))
    table = pl.DataFrame({"case_id": episodes, "step": steps, "state": chain.labels[states], "cost": costs})
    values = chain.solve_values(mean_costs)
    return SimulatedLog(table, {"reward": "cost"}, values[0], chain.label_values(values))


def simulate_rare_failures(rng: np.random.Generator) -> SimulatedLog:
    """Lifetime output of 40 pumps that are observed for 10 to 40 weeks, with about six failures in all."""
    chain = Chain({
        "good": {"good": 0.939, "worn": 0.06},
        "worn": {"good": 0.12, "worn": 0.795, "alarm": 0.08},
        "alarm": {"good": 0.3, "worn": 0.2, "alarm": 0.4},
    })  # fmt: skip
    mean_outputs = np.array([10.0, 8, 3])
    episodes, steps, states, next_states = chain.sample_steps(rng, np.zeros(40, int))
    table = pl.DataFrame({
        "episode": episodes,
        "step": steps,
        "state": chain.labels[states],
        "next_state": np.append(chain.labels, "failed")[next_states],
        "reward": rng.normal(mean_outputs[states], 1),
        "terminated": next_states == 3,
    })  # fmt: skip
    values = chain.solve_values(mean_outputs)
    is_observed = steps < rng.integers(10, 41, 40)[episodes]
    return SimulatedLog(table.filter(is_observed), {}, values[0], chain.label_values(values))


def simulate_hidden_types(rng: np.random.Generator) -> SimulatedLog:
    """1,000 customers of two unlogged types, which differ in channel, conversion, spending and refunds."""
    type_probabilities, prices = np.array([0.8, 0.2]), [40.0, 120.0]
    tables, visit_probabilities, type_values = [], [], []
    for type_index, customer_count in enumerate(rng.multinomial(1000, type_probabilities)):
        referral, advance, refund = [(0.1, 0.45, 0.3), (0.6, 0.8, 0.05)][type_index]
        chain = Chain({
            "advert": {"signup": advance},
            "referral": {"signup": advance},
            "signup": {"purchase": advance},
            "purchase": {"refund": refund, "renewal": advance * (1 - refund)},
            "refund": {"renewal": 0.2},
            "renewal": {},
        })  # fmt: skip
        rewards = prices[type_index] * np.array([0, 0, 0, 1, -1, 1])
        episodes, steps, states, _ = chain.sample_steps(rng, rng.binomial(1, referral, customer_count))
        columns = {"customer_id": 2 * episodes + type_index, "step": steps, "state": chain.labels[states]}
        tables.append(pl.DataFrame(columns | {"reward": rewards[states]}))
        # The chain is acyclic, so the expected number of visits is the probability of a visit.
        start_probabilities = np.array([1 - referral, referral, 0, 0, 0, 0])
        visit_probabilities.append(start_probabilities @ np.linalg.inv(np.eye(6) - chain.matrix))
        type_values.append(chain.solve_values(rewards))
    joint_probabilities = type_probabilities[:, None] * visit_probabilities
    weighted_values = (joint_probabilities * type_values).sum(axis=0)
    state_values = chain.label_values(weighted_values / joint_probabilities.sum(axis=0))
    return SimulatedLog(pl.concat(tables), {}, weighted_values[:2].sum(), state_values)


def simulate_weighted_paths(rng: np.random.Generator) -> SimulatedLog:
    """5,000 journeys aggregated by path, with a conversion rate near 2% and one rare channel."""
    chain = Chain({
        "display": {"display": 0.2, "search": 0.1, "social": 0.05},
        "social": {"display": 0.1, "search": 0.15, "email": 0.05},
        "search": {"search": 0.1, "email": 0.1, "affiliate": 0.02},
        "email": {"search": 0.2, "email": 0.25},
        "affiliate": {"search": 0.1},
    })  # fmt: skip
    start_probabilities = np.array([0.55, 0.25, 0.18, 0.015, 0.005])
    conversion_probabilities = np.array([0.002, 0.008, 0.04, 0.09, 0.15])
    episodes, _, states, _ = chain.sample_steps(rng, rng.choice(5, 5000, p=start_probabilities))
    converted = rng.random(len(states)) < conversion_probabilities[states]
    table = (
        pl.DataFrame({"episode": episodes, "path": chain.labels[states], "converted": converted})
        .group_by("episode", maintain_order=True)
        .agg(pl.col("path").str.join(" > "), pl.col("converted").last())
        .group_by("path", maintain_order=True)
        .agg(total_conversions=pl.col("converted").sum(), total_null=(~pl.col("converted")).sum())
    )
    values = chain.solve_values((1 - chain.matrix.sum(axis=1)) * conversion_probabilities)
    return SimulatedLog(table, {}, start_probabilities @ values, chain.label_values(values))


def simulate_slow_recoveries(rng: np.random.Generator) -> SimulatedLog:
    """Discounted net recovery of 1,200 debts, with dates only, fast write-offs, slow payments and no flag."""
    chain = Chain({
        "overdue": {"reminded": 0.7, "agency": 0.2, "written_off": 0.1},
        "reminded": {"reminded": 0.25, "agency": 0.3, "paid": 0.35, "written_off": 0.1},
        "agency": {"reminded": 0.1, "paid": 0.35, "written_off": 0.55},
        "paid": {},
        "written_off": {},
    })  # fmt: skip
    mean_amounts, median_waits = np.array([0.0, -5, -60, 400, -20]), np.array([0, 8, 15, 40, 5, 0])
    episodes, _, states, next_states = chain.sample_steps(rng, rng.choice(2, 1200, p=[0.8, 0.2]))
    waits = np.ceil(median_waits[next_states] * rng.lognormal(0, 0.7, len(states)))
    table = build_export(episodes, chain.labels[states], waits, np.floor(270 * rng.beta(2, 1, 1200)), 270)
    means = table["state"].replace_strict(chain.label_values(mean_amounts))
    table = table.with_columns(pl.col("timestamp").dt.date(), amount=means * rng.gamma(2, 0.5, len(table)))
    values = chain.solve_values(mean_amounts, gamma=0.95)
    options = {"reward": "amount", "gamma": 0.95}
    return SimulatedLog(table, options, values[:2] @ [0.8, 0.2], chain.label_values(values[:3]))


def simulate_unclosed_applications(rng: np.random.Generator) -> SimulatedLog:
    """900 job applications with an outcome column, no row for the decision, and slow rejections."""
    chain = Chain({
        "applied": {"screening": 0.55},
        "referred": {"screening": 0.4, "interview": 0.45},
        "screening": {"interview": 0.5},
        "interview": {"interview": 0.3, "hired": 0.3},
        "hired": {},
    })  # fmt: skip
    episodes, _, states, next_states = chain.sample_steps(rng, rng.choice(2, 900, p=[0.75, 0.25]))
    waits = np.where(next_states == 5, rng.uniform(5, 50, len(states)), rng.gamma(2, 4, len(states)))
    is_stage, arrival_days = states < 4, rng.uniform(0, 180, 900)
    is_closed = arrival_days + np.bincount(episodes, waits * is_stage) <= 180
    hired = pl.Series(np.where(is_closed, np.bincount(episodes, ~is_stage), np.nan), nan_to_null=True)
    table = build_export(episodes, chain.labels[states], waits, arrival_days, 180)
    table = table.with_columns(hired=hired[table["case_id"]]).filter(pl.col("state") != "hired")
    values = chain.solve_values(np.array([0, 0, 0, 0, 1]))
    options = {"outcome": "hired", "complete": "hired IS NOT NULL"}
    return SimulatedLog(table, options, values[:2] @ [0.75, 0.25], chain.label_values(values[:4]))


SIMULATORS: dict[str, Callable[[np.random.Generator], SimulatedLog]] = {
    simulator.__name__.removeprefix("simulate_"): simulator
    for simulator in (
        simulate_weibull_rework,
        simulate_mixed_waits,
        simulate_weekday_permits,
        simulate_open_deals,
        simulate_monthly_panel,
        simulate_unequal_sessions,
        simulate_pareto_claims,
        simulate_rare_failures,
        simulate_hidden_types,
        simulate_weighted_paths,
        simulate_slow_recoveries,
        simulate_unclosed_applications,
    )
}


def collect_intervals(name: str, seeds: range) -> pl.DataFrame:
    """Return a row for each accepted log and scored state. The state "overall" is the overall value."""
    rows = []
    for seed in seeds:
        log = SIMULATORS[name](np.random.default_rng([list(SIMULATORS).index(name), seed]))
        try:
            result = sw.estimate(log.table, **log.options)
        except sw.InputError:
            continue
        exact_values = log.state_values | {"overall": log.overall_value}
        intervals = result.table.select(pl.col(result.state_columns[0]), "value", "low", "high").rows()
        intervals.append(("overall", *result.overall.select("value", "low", "high").row(0)))
        rows += [(seed, *row, exact_values[row[0]]) for row in intervals if row[0] in exact_values]
    schema = {"seed": pl.Int64, "state": pl.String} | dict.fromkeys(
        ["value", "low", "high", "exact"], pl.Float64
    )
    covered = pl.col("exact").is_between("low", "high")
    return pl.DataFrame(rows, schema, orient="row").with_columns(covered=covered)


def format_table_row(name: str, intervals: pl.DataFrame, log_count: int) -> str:
    """Return a Markdown row. Bias and coverage exclude null values and refused logs."""
    determined = intervals.drop_nulls("value")
    overall, states = determined.filter(state="overall"), determined.filter(pl.col("state") != "overall")
    fractions = [
        (overall["value"] / overall["exact"] - 1).mean(),
        overall["covered"].mean(),
        states["covered"].mean(),
        states.group_by("state").agg(pl.col("covered").mean())["covered"].min(),
        intervals["value"].is_null().mean(),
        (determined["low"].is_infinite() | determined["high"].is_infinite()).mean(),
        1 - intervals["seed"].n_unique() / log_count,
    ]
    formats = ["+.1%"] + [".0%"] * 6
    cells = [
        "n/a" if value is None else format(value, spec)
        for value, spec in zip(fractions, formats, strict=True)
    ]
    return f"| `{name}` | {' | '.join(cells)} |"


def print_coverage_table() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(SIMULATORS))
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.logs)
    print(
        "| Simulator | Bias | Overall coverage | State coverage | Minimum state coverage "
        "| Null | Infinite | Input errors |"
    )
    print("|---|" + "---:|" * 7)
    for name in arguments.names or SIMULATORS:
        print(format_table_row(name, collect_intervals(name, seeds), len(seeds)), flush=True)


if __name__ == "__main__":
    print_coverage_table()
