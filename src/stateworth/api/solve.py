"""The public function `solve`."""

import numpy as np
import polars as pl

from stateworth.api.arguments import record_arguments
from stateworth.api.problem import create_problem, require_transition_model
from stateworth.errors import InputError
from stateworth.exact.findings import iter_findings
from stateworth.exact.optimal import DEFAULT_TOLERANCE
from stateworth.exact.result_tables import (
    build_action_value_table,
    build_policy_table,
    build_state_value_table,
    defer_optimal_action_table,
)
from stateworth.exact.value_functions import compute_start_value, compute_value_function
from stateworth.messages import format_argument, format_count
from stateworth.results.solution import Solution
from stateworth.validation import matches_keyword, parse_float, parse_int, parse_seed

_MAX_SWEEP_COUNT = 1_000_000


@record_arguments
def solve(
    problem: object,
    *,
    policy: object = None,
    gamma: float | str | None = None,
    start: object = None,
    axes: str | None = None,
    terminal: object = None,
    optimal: bool = False,
    all_ties: bool = False,
    by_action: bool = False,
    sweeps: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    seed: int = 0,
    workers: int | None = None,
) -> Solution:
    """Compute the exact values of a policy, or the optimal values, from a problem's transition model.

    The problem's time limit is ignored.

    Args:
        problem: A problem, or any source that `stateworth.problem` accepts.
        policy: The policy to evaluate, in any form that `stateworth.problem` accepts. The default is the
            problem's own.
        gamma: The discount factor, from 0 to 1. The default is the problem's own.
        start: The initial state or its distribution, which determines `overall`. The default is the
            problem's own.
        axes: For arrays, the order of the axes of P. The default is "state,action,next".
        terminal: For arrays, additional terminal states, as a list or a boolean mask.
        optimal: Whether to compute the optimal values and an optimal policy. It excludes `policy`.
        all_ties: Whether `table` has a row for every optimal action instead of the first. It requires
            `optimal`, and excludes `by_action`.
        by_action: Whether to return the action values Q instead of the state values V.
        sweeps: If given, return the values after this many synchronous sweeps from V = 0. They are the
            expected returns of that many steps.
        tolerance: The maximum absolute error of a value. Rounding error can make `error_bound` larger.
        seed: The seed of an environment that is generated at random, such as a FrozenLake with no map.
        workers: Has no effect. It is accepted because every command takes it.

    Returns:
        A `Solution`, whose `table` has the columns state and value for each non-terminal state. `optimal`
        adds the column action. Otherwise, unless `sweeps` is given, return_sd and target_sd are the standard
        deviations of the return and of the TD target. With `by_action`, the columns are state, action and
        value. `overall` is the expected return from the initial state distribution.

    Raises:
        InputError: If an argument is invalid, the problem has no transition model, or its values are
            undefined, as they can be at gamma 1.
    """
    if optimal and policy is not None and not matches_keyword(policy, "optimal"):
        policy_text = format_argument("policy", policy) if isinstance(policy, str) else "`policy`"
        raise InputError(
            f"Give `optimal=True` or {policy_text}, not both: the first computes an optimal policy, and the "
            "second evaluates the given one."
        )
    if all_ties and not optimal:
        raise InputError("`all_ties=True` lists the optimal actions, so it requires `optimal=True`.")
    if all_ties and by_action:
        raise InputError("Give `all_ties=True` or `by_action=True`, not both: each selects the main table.")
    tolerance = parse_float("tolerance", tolerance, 0)
    sweep_count = None if sweeps is None else parse_int("sweeps", sweeps, 0, _MAX_SWEEP_COUNT)
    settings = {name: value for name, value in [("axes", axes), ("terminal", terminal)] if value is not None}
    policy = "uniform" if optimal else policy
    mdp = require_transition_model(
        create_problem(problem, parse_seed(seed), gamma=gamma, policy=policy, start=start, **settings)
    )
    values = compute_value_function(
        mdp, optimal=optimal, by_action=by_action, sweep_count=sweep_count, tolerance=tolerance
    )
    start_value = compute_start_value(mdp, values.V)
    build_optimal_action_table = defer_optimal_action_table(mdp, values)
    if all_ties and build_optimal_action_table is not None:
        table = build_optimal_action_table().select("state", "value", "action")
    else:
        table = build_action_value_table(mdp, values) if by_action else build_state_value_table(mdp, values)
    return Solution(
        command="solve",
        title=_format_title(mdp.name, optimal, by_action, sweep_count),
        summary=_format_summary(start_value, values.error_bound, mdp.gamma, optimal, sweep_count) + mdp.notes,
        findings=tuple(iter_findings(mdp, values, tolerance)),
        table=table,
        overall=pl.DataFrame({"value": [start_value]}),
        policy=build_policy_table(mdp, values.policy),
        error_bound=values.error_bound,
        layout=mdp.layout,
        build_optimal_action_table=build_optimal_action_table,
    )


def _format_title(problem_name: str, optimal: bool, by_action: bool, sweep_count: int | None) -> str:
    adjective = "Optimal" if optimal else "Exact"
    noun = "action values" if by_action else "values"
    title = f"{adjective} {noun} of {problem_name}"
    return title if sweep_count is None else f"{title} after {format_count(sweep_count, 'sweep')}"


def _format_summary(
    start_value: float, error_bound: float, gamma: float, optimal: bool, sweep_count: int | None
) -> tuple[str, ...]:
    displayed_value = start_value if abs(start_value) > error_bound else 0  # Do not print rounding error.
    quantity = "optimal expected return" if optimal else "policy's expected return"
    if sweep_count is not None:
        quantity += f" over the first {format_count(sweep_count, 'step')}"
    return (
        f"From the start, the {quantity} is {displayed_value:.6g} (gamma {gamma}).",
        f"The numerical error of each value is at most {_round_up_to_one_digit(error_bound):.0e}.",
    )


def _round_up_to_one_digit(bound: float) -> float:
    """Round the non-negative `bound` up to one significant digit."""
    power_of_ten = 10 ** np.floor(np.log10(bound or 1))
    return float(np.ceil(bound / power_of_ten) * power_of_ten)
