"""The findings (diagnostics) of a `Solution`."""

from collections.abc import Iterator

import numpy as np

from stateworth.array_types import IntArray
from stateworth.exact.value_functions import ValueFunction
from stateworth.messages import format_argument
from stateworth.problems.mdp import Problem
from stateworth.results.base import Finding

_MAX_LISTED_STATES = 1_000


def iter_findings(problem: Problem, values: ValueFunction, tolerance: float) -> Iterator[Finding]:
    """Yield the findings about the `values` of `problem`, which were requested to within `tolerance`."""
    if (states := values.undefined_states) is not None and len(states):
        message = (
            f"The value is undefined (null) for {problem.format_states(states)}, from which an episode may "
            "never terminate. No episode from an initial state is affected."
        )
        advice = "Use a `gamma` below 1 to define every value."
        yield _make_state_finding(problem, "no-value", states, message, advice)
    if (states := values.zero_reward_states) is not None and len(states):
        message = (
            f"The value is 0 for {problem.format_states(states)}, from which an episode never terminates and "
            "all further rewards are 0."
        )
        advice = "Check that the policy is intended to be non-terminating there."
        yield _make_state_finding(problem, "never-ends", states, message, advice)
    if (states := problem.unlisted_states) is not None:
        message = (
            f"`policy` has no action for {problem.format_states(states)}, which it rarely or never reaches. "
            "The problem's default policy is used there."
        )
        advice = "Add the missing states to `policy` if their values matter."
        yield _make_state_finding(problem, "unlisted-states", states, message, advice)
    if values.error_bound > tolerance * max(1, float(np.nanmax(abs(values.V)))):
        message = (
            f"Because of rounding error, the error bound is {values.error_bound:.2g}, which exceeds "
            f"{format_argument('tolerance', tolerance)}."
        )
        yield Finding("rounding", message, "A smaller `gamma` or shorter episodes would reduce the bound.")


def _make_state_finding(problem: Problem, kind: str, states: IntArray, message: str, advice: str) -> Finding:
    labels = tuple(problem.states.gather(states[:_MAX_LISTED_STATES]))
    return Finding(kind, message, advice, count=len(states), states=labels)
