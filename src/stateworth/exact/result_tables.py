"""The tables of a `Solution`. Undefined values are null."""

from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray, IntArray
from stateworth.exact.value_functions import ValueFunction
from stateworth.problems.mdp import Problem


def build_state_value_table(problem: Problem, values: ValueFunction) -> pl.DataFrame:
    """Return a row for each non-terminal state, with its value and the other columns that `values` has."""
    states = problem.nonterminal_states
    columns: dict[str, pl.Series | FloatArray] = {
        "state": problem.states.gather(states),
        "value": values.V[states],
    }
    if values.optimal_pairs is not None:
        columns["action"] = problem.actions.gather(problem.pair_action[values.optimal_pairs[states]])
    if values.return_sd is not None:
        columns["return_sd"] = values.return_sd[states]
    if values.target_sd is not None:
        columns["target_sd"] = values.target_sd[states]
    return pl.DataFrame(columns).fill_nan(None)


def build_action_value_table(problem: Problem, values: ValueFunction) -> pl.DataFrame:
    """Return the columns state, action and value for every state-action pair. `values` must contain Q."""
    assert values.Q is not None
    return _build_pair_table(problem, np.arange(len(values.Q)), "value", values.Q).fill_nan(None)


def build_policy_table(problem: Problem, policy: FloatArray) -> pl.DataFrame:
    """Return the columns state, action and probability for the pairs where `policy` is not 0."""
    return _build_pair_table(problem, np.flatnonzero(policy), "probability", policy)


def defer_optimal_action_table(problem: Problem, values: ValueFunction) -> Callable[[], pl.DataFrame] | None:
    """Return a function that builds the columns state, action and value for every optimal pair.

    The function can be pickled, and does not keep the transitions of `problem` in memory. Return None if
    `values` are not optimal values.
    """
    if values.is_optimal_pair is None:
        return None
    pairs = np.flatnonzero(values.is_optimal_pair)
    state_indices = problem.pair_state[pairs]
    return partial(
        _build_optimal_action_table,
        problem.states,
        problem.actions,
        state_indices,
        problem.pair_action[pairs],
        values.V,
    )


def _build_optimal_action_table(
    states: pl.Series, actions: pl.Series, state_indices: IntArray, action_indices: IntArray, V: FloatArray
) -> pl.DataFrame:
    return pl.DataFrame(
        {
            "state": states.gather(state_indices),
            "action": actions.gather(action_indices),
            "value": V[state_indices],
        }
    )


def _build_pair_table(
    problem: Problem, pairs: IntArray, column_name: str, column: FloatArray
) -> pl.DataFrame:
    return pl.DataFrame(
        {
            "state": problem.states.gather(problem.pair_state[pairs]),
            "action": problem.actions.gather(problem.pair_action[pairs]),
            column_name: column[pairs],
        }
    )
