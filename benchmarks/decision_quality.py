"""Measure the accuracy of `improve` and of off-policy evaluation against exact values, on simulated logs.

Usage: python benchmarks/decision_quality.py [STUDY ...] [--trials N]

Each study yields (log kind, metrics) for each log. The output is the mean of each metric for each kind.
"""

import argparse
import runpy
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import stateworth as sw

ICU_EXAMPLE_PATH = Path(__file__).parents[1] / "examples" / "icu.py"
EPISODE_COUNTS = (30, 100, 300, 1000, 3000)  # Successive trials cycle through these log sizes.
# A loss is material if it exceeds this fraction of the behavior value's magnitude or of its optimality gap,
# whichever is larger.
MATERIAL_LOSS_FRACTION = 0.05
ROUNDING_TOLERANCE = 1e-9
SUCCESSOR_COUNT = 3  # The non-terminal next states that are drawn for each state-action pair.
MAX_RARE_OUTCOME_PROBABILITY = 0.04  # Conditional on termination.


class ImprovementMetrics(NamedTuple):
    """The accuracy of one result of `improve`."""

    exact_value: float
    estimated_value: float
    null: bool  # Whether the limits are null, as they are if every reward is 0.
    covered: bool | None  # Whether the interval contains `exact_value`. None if the limits are null.
    materially_worse: bool
    # A result with no change lists the logged frequencies, which differ from the behavior policy by chance.
    harmful_change: bool  # Whether the policy is both changed and materially worse.
    gap_closed: float  # The exact gain, as a fraction of the behavior policy's optimality gap.
    changed: bool
    reports_gain: bool
    low_above_logged: bool  # Whether the lower confidence limit exceeds the estimated behavior value.

    def select_fields(self, *names):
        return {name: getattr(self, name) for name in names}


def load_icu_problem():
    return runpy.run_path(str(ICU_EXAMPLE_PATH))["load_icu_problem"]()


def make_random_problem(
    rng,
    state_count,
    action_count,
    *,
    gamma=1.0,
    end_probability=0.1,
    rare_reward=None,
    step_reward_std=0.0,
    identical_actions=False,
):
    """Return a sparse random MDP with two added terminal states and a random behavior policy.

    Args:
        rng: The random generator.
        state_count: The number of non-terminal states.
        action_count: The number of actions in each state.
        gamma: The discount factor.
        end_probability: The probability that a step terminates the episode.
        rare_reward: If given, the reward for entering the last terminal state, which is then rare.
            Otherwise each transition has a standard normal reward.
        step_reward_std: With `rare_reward`, the standard deviation of the other transitions' rewards.
        identical_actions: Whether all actions of a state have the same transitions and rewards.
    """
    size = state_count + 2
    pair_shape = (state_count, 1 if identical_actions else action_count)
    P = np.zeros((*pair_shape, size))
    R = rng.normal(size=P.shape)
    for pair_index in np.ndindex(pair_shape):
        successors = rng.integers(state_count, size=SUCCESSOR_COUNT)
        np.add.at(P[pair_index], successors, (1 - end_probability) * rng.dirichlet(np.ones(SUCCESSOR_COUNT)))
    P[..., -1] = end_probability * rng.uniform(
        0, MAX_RARE_OUTCOME_PROBABILITY if rare_reward else 1, pair_shape
    )
    P[..., -2] = end_probability - P[..., -1]
    if rare_reward:
        R = step_reward_std * R
        R[..., -1] = rare_reward

    def add_terminal_rows(array):
        return np.pad(np.broadcast_to(array, (state_count, action_count, size)), [(0, 2), (0, 0), (0, 0)])

    policy = dict(enumerate(rng.dirichlet(np.full(action_count, 2.0), state_count)))
    return sw.problem((add_terminal_rows(P), add_terminal_rows(R)), gamma=gamma, policy=policy)


def make_shaped_problem(rng, state_count, action_count):
    """Return an MDP whose actions differ in transitions and rewards, but all have an advantage of 0.

    The expected reward is the potential-based shaping term V(s) - E[V(s')], for random values V.
    """
    end_probability = 0.15
    size = state_count + 1
    P = rng.dirichlet(np.full(size, 2 / state_count), (size, action_count)) * (1 - end_probability)
    P[..., -1] += end_probability
    P[-1] = 0
    V = np.append(rng.normal(size=state_count), 0)
    expected_rewards = V[:, np.newaxis] - P @ V
    noise = rng.normal(size=P.shape)
    R = expected_rewards[..., np.newaxis] + noise - (P * noise).sum(axis=2, keepdims=True)
    return sw.problem((P, R), gamma=1)


def mix_policies(*weighted_policies):
    """Return the mixture of the (weight, policy table) pairs in `weighted_policies`."""
    rows = pl.concat(
        policy.with_columns(pl.col("probability") * weight) for weight, policy in weighted_policies
    )
    return rows.group_by("state", "action", maintain_order=True).sum()


def make_epsilon_greedy_problem(name, epsilon):
    """Return the problem `name` with an epsilon-greedy optimal policy as its behavior policy."""
    problem = sw.problem(name)
    optimal_policy = sw.solve(problem, optimal=True).policy
    uniform_policy = sw.solve(problem, policy="uniform", gamma=0.5).policy  # A low gamma solves quickly.
    return sw.problem(problem, policy=mix_policies((1 - epsilon, optimal_policy), (epsilon, uniform_policy)))


PROBLEM_FACTORIES = {
    "random": lambda rng: make_random_problem(rng, rng.choice([5, 20, 100]), rng.choice([2, 4, 8])),
    "discounted": lambda rng: make_random_problem(
        rng, rng.choice([10, 50]), 3, gamma=0.9, end_probability=0.02
    ),
    "bandit": lambda rng: make_random_problem(
        rng, rng.choice([1, 10]), rng.choice([2, 10]), end_probability=1
    ),
    "rare reward": lambda rng: make_random_problem(rng, 10, 3, end_probability=0.3, rare_reward=1),
    "rare penalty": lambda rng: make_random_problem(rng, 10, 3, end_probability=0.3, rare_reward=-1000),
    "cliff": lambda rng: make_epsilon_greedy_problem("cliff", rng.choice([0.1, 0.3, 0.5])),
    "lake": lambda rng: make_epsilon_greedy_problem("gym:FrozenLake-v1", rng.choice([0.2, 0.5, 1])),
    "grid": lambda rng: make_epsilon_greedy_problem("slippery-grid", rng.choice([0.1, 0.3, 1])),
}
RARE_REWARD_PROBLEM_FACTORIES = {
    f"{rare_reward:+} with step rewards of {step_reward_std}": partial(
        make_random_problem,
        state_count=10,
        action_count=3,
        end_probability=0.3,
        rare_reward=rare_reward,
        step_reward_std=step_reward_std,
    )
    for rare_reward, step_reward_std in [(1, 0), (-1000, 0), (1000, 1), (-1000, 1), (-100, 1)]
}
ZERO_ADVANTAGE_PROBLEM_FACTORIES = {
    "same transitions": lambda rng: make_random_problem(
        rng, rng.choice([3, 20, 200]), rng.choice([2, 5]), identical_actions=True
    ),
    "bandit": lambda rng: make_random_problem(
        rng, rng.choice([1, 10]), rng.choice([2, 10]), end_probability=1, identical_actions=True
    ),
    "rare reward": lambda rng: make_random_problem(
        rng, 10, 3, end_probability=0.3, rare_reward=1, identical_actions=True
    ),
    "different transitions": lambda rng: make_shaped_problem(rng, rng.choice([5, 30]), 3),
}


def generate_logs(problem_factories, trial_count):
    """Yield (log kind, problem, log) for `trial_count` problems from each of `problem_factories`."""
    for factory_index, (log_kind, make_problem) in enumerate(problem_factories.items()):
        for trial_index in range(trial_count):
            problem = make_problem(np.random.default_rng([factory_index, trial_index]))
            episode_count = EPISODE_COUNTS[trial_index % len(EPISODE_COUNTS)]
            yield log_kind, problem, sw.simulate(problem, episodes=episode_count, seed=trial_index).table


def compute_exact_return(problem, policy=None, optimal=False):
    """Return the expected return of `policy`, which follows the problem's policy in states that it omits."""
    if policy is not None:
        omitted_rows = sw.solve(problem).policy.join(policy, "state", "anti")
        policy = pl.concat([policy, omitted_rows], how="vertical_relaxed")
    return sw.solve(problem, policy=policy, optimal=optimal).overall["value"].item()


def is_covered(exact_value, low, high):
    return low is not None and low - ROUNDING_TOLERANCE <= exact_value <= high + ROUNDING_TOLERANCE


def compute_coverage(estimate, exact_table, *key_columns):
    """Return the fraction of the non-null values of `estimate` whose interval contains the exact value."""
    exact_values = exact_table.select(*key_columns, exact="value")
    rows = estimate.table.drop_nulls("value").join(exact_values, key_columns)
    low = pl.col("low") - ROUNDING_TOLERANCE
    high = pl.col("high") + ROUNDING_TOLERANCE
    return rows.select(pl.col("exact").is_between(low, high)).mean().item()


def measure_improvement(problem, log):
    result = sw.improve(log, gamma=problem.gamma)
    logged, improved = result.overall.rows(named=True)
    exact_value = compute_exact_return(problem, result.table)
    behavior_value = compute_exact_return(problem)
    optimality_gap = compute_exact_return(problem, optimal=True) - behavior_value
    material_loss = MATERIAL_LOSS_FRACTION * max(optimality_gap, abs(behavior_value))
    is_materially_worse = exact_value < behavior_value - material_loss
    return ImprovementMetrics(
        exact_value=exact_value,
        estimated_value=improved["value"],
        null=improved["low"] is None,
        covered=None
        if improved["low"] is None
        else is_covered(exact_value, improved["low"], improved["high"]),
        materially_worse=is_materially_worse,
        harmful_change=is_materially_worse and result.changes.height > 0,
        gap_closed=(exact_value - behavior_value) / max(optimality_gap, ROUNDING_TOLERANCE),
        changed=result.changes.height > 0,
        reports_gain=not result.summary[0].startswith("No gain"),
        low_above_logged=improved["low"] is not None and improved["low"] > logged["value"],
    )


def measure_evaluation(problem, log, policy):
    """Return the metrics of one off-policy evaluation. The "rms" metrics are still squared errors."""
    solution = sw.solve(problem, policy=policy)
    exact_value = solution.overall["value"].item()
    estimate = sw.estimate(log, gamma=problem.gamma, policy=policy)
    value, low, high = estimate.overall.row(0)
    wis_value = sw.estimate(log, "wis", gamma=problem.gamma, policy=policy).overall["value"].item()
    return {
        "null": value is None,
        "covered": None if value is None else is_covered(exact_value, low, high),
        "states_covered": compute_coverage(estimate, solution.table, "state"),
        "rms_error": None if value is None else (value - exact_value) ** 2,
        "rms_error_of_wis": None if wis_value is None else (wis_value - exact_value) ** 2,
    }


def run_icu_study(trial_count):
    """Compare the exact and estimated values of the improved policy on the ICU-Sepsis simulator."""
    problem = load_icu_problem()
    for episode_count, log_count in ((20_000, trial_count // 5), (1000, trial_count)):
        for seed in range(log_count):
            log = sw.simulate(problem, episodes=episode_count, seed=seed)
            yield f"{episode_count:,} episodes", measure_improvement(problem, log)._asdict()


def run_safety_study(trial_count, problem_factories=PROBLEM_FACTORIES):
    """Measure how often the improved policy is materially worse, and the coverage of its interval."""
    fields = (
        "materially_worse",
        "harmful_change",
        "null",
        "covered",
        "changed",
        "reports_gain",
        "gap_closed",
    )
    for log_kind, problem, log in generate_logs(problem_factories, trial_count):
        yield log_kind, measure_improvement(problem, log).select_fields(*fields)


def run_rare_rewards_study(trial_count):
    """Measure how often the improved policy is materially worse, if a large reward is rare."""
    return run_safety_study(trial_count, RARE_REWARD_PROBLEM_FACTORIES)


def run_equal_actions_study(trial_count):
    """Measure how often a gain is reported when all actions have equal values."""
    fields = ("reports_gain", "low_above_logged", "changed", "covered")
    for log_kind, problem, log in generate_logs(ZERO_ADVANTAGE_PROBLEM_FACTORIES, trial_count):
        yield log_kind, measure_improvement(problem, log).select_fields(*fields)


def run_policies_study(trial_count):
    """Measure the coverage and the error of off-policy evaluation."""
    for log_kind, problem, log in generate_logs(PROBLEM_FACTORIES, trial_count):
        optimal_policy = sw.solve(problem, optimal=True).policy
        target_policy = mix_policies((0.7, optimal_policy), (0.3, sw.solve(problem).policy))
        yield log_kind, measure_evaluation(problem, log, target_policy)


def run_icu_policies_study(trial_count):
    """Measure the coverage and the error of off-policy evaluation on the ICU-Sepsis simulator."""
    problem = load_icu_problem()
    optimal_policy = sw.solve(problem, optimal=True).policy
    target_policies = {
        "optimal": optimal_policy,
        "half optimal": mix_policies((0.5, optimal_policy), (0.5, sw.solve(problem).policy)),
        "uniform": "uniform",
    }
    for episode_count in (20_000, 2000):
        for seed in range(trial_count // 2):
            log = sw.simulate(problem, episodes=episode_count, seed=seed).table
            for policy_name, policy in target_policies.items():
                yield f"{policy_name}, {episode_count:,} episodes", measure_evaluation(problem, log, policy)


def run_actions_study(trial_count):
    """Measure the coverage of action values, without and with the behavior policy as the target policy."""
    for log_kind, problem, log in generate_logs(PROBLEM_FACTORIES, trial_count):
        solution = sw.solve(problem, by_action=True)
        metrics = {}
        for name, policy in [("covered", None), ("covered_with_policy", sw.solve(problem).policy)]:
            estimate = sw.estimate(log, gamma=problem.gamma, by_action=True, policy=policy)
            metrics[name] = compute_coverage(estimate, solution.table, "state", "action")
        yield log_kind, metrics


class Rollout(NamedTuple):
    """A log of two equally long periods, which differ in their behavior policy and their rewards."""

    end_probability: float
    probabilities: tuple[float, float]  # The probability of action 1 in each period.
    changes_transitions: bool = False  # Whether the periods also differ in their transition probabilities.


ROLLOUTS = {
    "one step": Rollout(1, (0.1, 0.9)),
    "2.5 steps": Rollout(0.4, (0.1, 0.7)),
    "10 steps": Rollout(0.1, (0.1, 0.5)),
    "2.5 steps, other transitions": Rollout(0.4, (0.1, 0.7), changes_transitions=True),
    "one step, propensity 0.002": Rollout(1, (0.002, 0.5)),
    "2.5 steps, propensity 0.01": Rollout(0.4, (0.01, 0.5)),
    "one step, propensity 0": Rollout(1, (0, 0.5)),
}


def make_period_problems(rng, rollout):
    """Return an MDP for each period of `rollout`. The second period's rewards are higher by about 1."""
    state_count = 4
    shape = (state_count + 1, 2, state_count + 1)
    R = rng.normal(size=shape)
    problems = []
    for period, probability in enumerate(rollout.probabilities):
        if period == 0 or rollout.changes_transitions:
            P = np.full(shape, float(rollout.end_probability))
            P[..., :-1] = (1 - rollout.end_probability) * rng.dirichlet(np.full(state_count, 0.3), shape[:2])
            P[-1] = 0
        policy = {state: [1 - probability, probability] for state in range(state_count)}
        problems.append(sw.problem((P, R + period * rng.normal(1, 0.5, shape)), gamma=1, policy=policy))
    return problems


def measure_decisions(problems, log, **options):
    """Return the metrics of all estimators, on a log with equally many episodes from each of `problems`."""

    def compute_mean_return(policy=None, optimal=False):
        return np.mean([compute_exact_return(problem, policy, optimal) for problem in problems])

    target_policy = sw.solve(problems[0], optimal=True).policy
    exact_value = compute_mean_return(target_policy)
    metrics = {}
    for method in ("auto", "batch-td", "wis"):
        value, low, high = sw.estimate(log, method, policy=target_policy, **options).overall.row(0)
        metrics[method] = None if value is None else is_covered(exact_value, low, high)

    # An action value weights each problem by its share of the state's visits.
    visits = log.group_by("period", "state").len()
    action_values = pl.concat(
        sw.solve(problem, by_action=True).table.with_columns(period=period)
        for period, problem in enumerate(problems)
    )
    exact_action_values = (
        action_values.join(visits, ["period", "state"])
        .group_by("state", "action")
        .agg(value=pl.col("value").dot("len") / pl.col("len").sum())
    )
    estimate = sw.estimate(log, by_action=True, **options)
    metrics["actions"] = compute_coverage(estimate, exact_action_values, "state", "action")

    result = sw.improve(log, **options)
    _, _, low, high = result.overall.row(1)
    behavior_value = compute_mean_return()
    improved_value = compute_mean_return(result.table) if result.changes.height else behavior_value
    optimality_gap = compute_mean_return(optimal=True) - behavior_value
    material_loss = MATERIAL_LOSS_FRACTION * max(optimality_gap, abs(behavior_value))
    return metrics | {
        "improve": is_covered(improved_value, low, high),
        "materially_worse": improved_value < behavior_value - material_loss,
        "gap_closed": (improved_value - behavior_value) / max(optimality_gap, ROUNDING_TOLERANCE),
    }


def run_propensities_study(trial_count):
    """Measure the coverage of each estimator if the propensity depends on a period that the state omits."""
    for rollout_index, (log_kind, rollout) in enumerate(ROLLOUTS.items()):
        for trial_index in range(trial_count):
            problems = make_period_problems(np.random.default_rng([rollout_index, trial_index]), rollout)
            episode_count = EPISODE_COUNTS[2 + trial_index % 3]
            log = pl.concat(
                sw.simulate(
                    problem, episodes=episode_count, seed=2 * trial_index + period
                ).table.with_columns(
                    pl.col("episode") + period * episode_count,
                    period=period,
                    propensity=pl.when(action=1).then(float(probability)).otherwise(1.0 - probability),
                )
                for period, (problem, probability) in enumerate(
                    zip(problems, rollout.probabilities, strict=True)
                )
            )
            yield log_kind, measure_decisions(problems, log)


def run_clusters_study(trial_count):
    """Measure the coverage of each estimator if each customer has a random effect on the rewards."""
    for customer_count, session_count in [(15, 100), (50, 20), (300, 5)]:
        for trial_index in range(trial_count):
            rng = np.random.default_rng([customer_count, trial_index])
            problem = make_random_problem(rng, 4, 2, end_probability=0.4)
            log = sw.simulate(problem, episodes=customer_count * session_count, seed=trial_index).table
            customers = log["episode"].to_numpy() % customer_count
            # The effect has a part that the actions share, and a part for each action.
            effects = rng.normal(size=(customer_count, 1)) + rng.normal(size=(customer_count, 2))
            log = log.with_columns(
                pl.col("reward") + effects[customers, log["action"].to_numpy()], customer=customers, period=0
            )
            log_kind = f"{customer_count} customers with {session_count} sessions"
            yield log_kind, measure_decisions([problem], log, episode="episode", cluster="customer")


WAIT_DISTRIBUTIONS = {  # Each function samples waits with a mean of 1.
    "exponential": lambda rng, count: rng.exponential(size=count),
    "constant": lambda rng, count: np.ones(count),
    "lognormal": lambda rng, count: rng.lognormal(-0.5, 1, count),
}


def run_open_cases_study(trial_count):
    """Measure the coverage of each estimator on an export in which about a quarter of the cases are open."""
    case_count, export_day = 2000, 120
    for log_kind, sample_waits in WAIT_DISTRIBUTIONS.items():
        for trial_index in range(trial_count):
            rng = np.random.default_rng(trial_index)
            # A case waits 10 days after "quick" or 25 days after "slow", and then 15 days in review.
            is_slow = rng.random(case_count) < 0.5
            waits = [
                rng.uniform(0, export_day, case_count),
                np.where(is_slow, 25, 10) * sample_waits(rng, case_count),
                15 * sample_waits(rng, case_count),
            ]
            actions = [np.where(is_slow, "slow", "quick"), "check", "none"]
            log = pl.concat(
                pl.DataFrame({"case": np.arange(case_count), "time": days, "state": state, "action": action})
                for days, state, action in zip(
                    np.cumsum(waits, axis=0), ["new", "review", "closed"], actions, strict=True
                )
            ).filter(pl.col("time") <= export_day)
            options = {"elapsed": "-days", "complete": "state = 'closed'"}

            estimates = {
                method: sw.estimate(log, method, policy={"new": "slow"}, **options).overall.row(0)
                for method in ("auto", "wis")
            }
            action_values = sw.estimate(log, by_action=True, **options).table.filter(
                state="new", action="slow"
            )
            estimates["actions"] = action_values.select("value", "low", "high").row(0)
            metrics = {name: is_covered(-40, low, high) for name, (_, low, high) in estimates.items()}
            _, _, low, high = sw.improve(log, **options).overall.row(1)
            relative_error = estimates["auto"][0] / -40 - 1
            yield (
                log_kind,
                metrics | {"improve": is_covered(-25, low, high), "relative_error": relative_error},
            )


def measure_interval_coverage(log, exact_values):
    """Return whether each interval covers its exact value, or None if its limits are null.

    Args:
        log: A log with the single state 0, and the actions 0 and 1.
        exact_values: The value of the behavior policy ("logged"), its action value for the action 1
            ("action"), and the value of always taking each action (0 and 1).
    """
    rows = {
        method: (sw.estimate(log, method, policy={0: 1}).overall, exact_values[1])
        for method in ("auto", "wis")
    }
    for name, policy, key in [("actions", None, "action"), ("policy_actions", {0: 1}, 1)]:
        table = sw.estimate(log, by_action=True, policy=policy).table
        rows[name] = table.filter(action=1), exact_values[key]
    result = sw.improve(log)
    key = result.changes["action"].item() if result.changes.height else "logged"
    rows["improve"] = result.overall.filter(policy="improved"), exact_values[key]
    return {
        name: row.select(pl.lit(exact_value).is_between("low", "high")).item()
        for name, (row, exact_value) in rows.items()
    }


REVENUE_DISTRIBUTIONS = {  # Each function samples revenues with a mean of 1.
    **{
        f"lognormal {sigma}": lambda rng, count, sigma=sigma: rng.lognormal(-(sigma**2) / 2, sigma, count)
        for sigma in (1, 1.5, 2)
    },
    "Pareto 1.5": lambda rng, count: (1 + rng.pareto(1.5, count)) / 3,
}


def run_heavy_tails_study(trial_count):
    """Measure the coverage of each estimator if a few sessions have a heavy-tailed revenue."""
    purchase_probability = 0.026
    exact_values = dict.fromkeys(["logged", "action", 0, 1], purchase_probability)
    for session_count in (500, 5000):
        for name, sample_revenues in REVENUE_DISTRIBUTIONS.items():
            for trial_index in range(trial_count):
                rng = np.random.default_rng(trial_index)
                has_purchase = rng.random(session_count) < purchase_probability
                revenues = has_purchase * sample_revenues(rng, session_count)
                actions = rng.integers(2, size=session_count)
                log = pl.DataFrame({"state": 0, "action": actions, "reward": revenues})
                metrics = measure_interval_coverage(log.with_row_index("episode"), exact_values)
                yield f"{name}, {session_count:,} sessions", metrics


def run_few_terminations_study(trial_count):
    """Measure the coverage of each estimator if few subscriptions end after the evaluated action."""
    customer_count, month_count = 100, 12
    for churn_rates in [(0.005, 0.005), (0.05, 0.005), (0.1, 0.02)]:
        # The value of the behavior policy, and of always taking the action 1.
        behavior_value, target_value = 1 / np.mean(churn_rates), 1 / churn_rates[1]
        for trial_index in range(trial_count):
            rng = np.random.default_rng(trial_index)
            actions = rng.integers(2, size=customer_count * month_count)
            episodes, steps = np.divmod(np.arange(len(actions)), month_count)
            is_terminal = rng.random(len(actions)) < np.take(churn_rates, actions)
            log = (
                pl.DataFrame(
                    {"episode": episodes, "step": steps, "action": actions, "terminated": is_terminal}
                )
                .filter((pl.col("terminated").cum_sum().over("episode") - pl.col("terminated")) == 0)
                .with_columns(state=0, next_state=0, reward=1.0)
            )
            exact_values = {
                "logged": behavior_value,
                "action": 1 + (1 - churn_rates[1]) * behavior_value,
                0: 1 / churn_rates[0],
                1: target_value,
            }
            yield f"churn rates {churn_rates}", measure_interval_coverage(log, exact_values)


STUDIES = {
    "icu": run_icu_study,
    "safety": run_safety_study,
    "rare": run_rare_rewards_study,
    "equal": run_equal_actions_study,
    "policies": run_policies_study,
    "icu-policies": run_icu_policies_study,
    "actions": run_actions_study,
    "propensities": run_propensities_study,
    "clusters": run_clusters_study,
    "open-cases": run_open_cases_study,
    "heavy-tails": run_heavy_tails_study,
    "few-terminations": run_few_terminations_study,
}


def summarize_study(study_name, trial_count):
    """Run the study `study_name`, and return the mean of each metric for each log kind."""
    rows = [{"logs": log_kind, **metrics} for log_kind, metrics in STUDIES[study_name](trial_count)]
    table = pl.DataFrame(rows, infer_schema_length=None)
    if not study_name.startswith("icu"):
        table = pl.concat([table, table.with_columns(logs=pl.lit("all"))])
    means = table.group_by("logs", maintain_order=True).agg(
        pl.len().alias("count"), pl.all().cast(float).mean()
    )
    return means.with_columns(pl.col("^rms.*$").sqrt())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help=", ".join(STUDIES))
    parser.add_argument("--trials", type=int, default=50, help="the number of logs of each kind")
    options = parser.parse_args()
    pl.Config(
        tbl_rows=-1, tbl_cols=-1, float_precision=4, tbl_hide_column_data_types=True, tbl_width_chars=160
    )
    for study_name in options.studies:
        print(STUDIES[study_name].__doc__, summarize_study(study_name, options.trials), sep="\n")


if __name__ == "__main__":
    main()
