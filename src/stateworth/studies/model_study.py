"""A simulated study (a comparison of methods) on a transition model, whose exact values are known."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from stateworth import limits
from stateworth.array_types import FloatArray, IntArray
from stateworth.engine.model_learners import build_initial_values
from stateworth.errors import InputError
from stateworth.exact.evaluation import compute_policy_values, find_reachable_states
from stateworth.exact.optimal import compute_optimal_values
from stateworth.numerics.csr import make_uniform_rows, sum_rows
from stateworth.problems.alignment import align_problem, check_same_pairs, pad_terminal_states
from stateworth.problems.mdp import Problem
from stateworth.results.base import Finding
from stateworth.studies.accumulators import make_metrics_config
from stateworth.studies.config import StudyConfig, StudyTables
from stateworth.studies.findings import make_state_finding
from stateworth.studies.metrics import ErrorFloor, compute_error_floor
from stateworth.studies.runner import accumulate_runs
from stateworth.studies.simulated import ProblemDescription, StateActionPairs, build_study_tables
lazy from stateworth.engine.linear.feature_maps import FeatureMap, build_state_features, fit_weights


@np.errstate(all="ignore")  # Diverged runs overflow, and undefined statistics are NaN.
def run_model_study(problems: Sequence[Problem], config: StudyConfig) -> StudyTables:
    """Simulate the runs of `config`, and return the study's tables.

    Args:
        problems: The initial problem, followed by one for each of `config.budget.change_counts`.
        config: The options of the study.

    Raises:
        InputError: If the problems differ in their states or, for control, in their actions.
    """
    first = problems[0]
    problems = [first, *(align_problem(problem, first, config.is_control) for problem in problems[1:])]
    padded_problems = pad_terminal_states(problems)
    reference_values = np.array([_compute_reference_values(problem, config) for problem in problems])
    states = np.flatnonzero(np.isfinite(reference_values).any(axis=0))
    reference_values = reference_values.take(states, axis=1)
    can_terminate = any(map(_can_terminate, problems)) if config.is_control else False
    if config.is_control:
        for problem in padded_problems[1:]:
            check_same_pairs(problem, padded_problems[0])
        config = config.with_objective(first.gamma, is_continuing=not can_terminate)
        divergence_threshold = limits.DIVERGENCE_THRESHOLD
    else:
        exact_values = np.nan_to_num(reference_values)
        value_scale = max(_compute_value_scale(problem, config, exact_values) for problem in problems)
        divergence_threshold = limits.DIVERGENCE_RATIO * value_scale
    pair_count = len(padded_problems[0].pair_action)
    metrics_config = make_metrics_config(config, states, pair_count, reference_values, divergence_threshold)
    feature_maps = {
        index: build_state_features(method, padded_problems[0])
        for index, method in enumerate(config.methods)
        if method.features
    }
    accumulator = accumulate_runs(padded_problems, config, metrics_config, feature_maps)

    description = ProblemDescription(
        has_model=True,
        gamma=first.gamma,
        can_terminate=can_terminate,
        state_labels=first.states.gather(states),
        findings=(),
    )
    if config.is_control:
        problem_indices = config.budget.problem_indices
        description = replace(
            description,
            compute_optimal_values=partial(_compute_optimal_state_values, padded_problems, problem_indices),
            pairs=_describe_pairs(padded_problems, problem_indices) if config.by_action else None,
        )
    else:
        findings = (finding for problem in problems for finding in _diagnose_unreachable_states(problem))
        error_floor = compute_error_floor(first, config.budget, states)
        if feature_maps:
            error_floor = _add_approximation_errors(
                error_floor, config, feature_maps, states, reference_values
            )
        description = replace(description, findings=tuple(dict.fromkeys(findings)), error_floor=error_floor)
    tables = build_study_tables(config, accumulator, description)
    if feature_maps and not config.is_control:
        note = "For a linear method, 'floor' is the smallest RMS error that its features allow."
        tables = tables._replace(summary=(*tables.summary, note))
    return tables


def _add_approximation_errors(
    tabular_floor: ErrorFloor,
    config: StudyConfig,
    feature_maps: Mapping[int, FeatureMap],
    states: IntArray,
    reference_values: FloatArray,
) -> ErrorFloor:
    """Return `tabular_floor`, with the RMS error of the least-squares fit as each linear method's floor.

    `reference_values` holds the exact values, by problem and by item of `states`.
    """
    is_linear = np.isin(np.arange(len(config.methods)), list(feature_maps))
    errors = np.zeros((len(reference_values), len(config.methods)))
    for (method_index, features), (problem_index, V) in product(
        feature_maps.items(), enumerate(reference_values)
    ):
        assert features.matrix is not None
        has_value = np.isfinite(V)
        X = features.matrix[states[has_value]]
        residuals = X @ fit_weights(X, V[has_value]) - V[has_value]
        errors[problem_index, method_index] = np.sqrt(np.mean(residuals**2))
    return ErrorFloor(
        rms=np.where(is_linear, errors[config.budget.problem_indices], tabular_floor.rms),
        state_sd=np.where(is_linear[:, None], np.nan, tabular_floor.state_sd),
        td_gain=np.where(is_linear[:, None], np.nan, tabular_floor.td_gain),
    )


def _compute_reference_values(problem: Problem, config: StudyConfig) -> FloatArray:
    """Return each state's exact value for prediction, or 0 for control. It is NaN if it is not evaluated."""
    # At gamma 1 an unreachable state may have no value, and is then not evaluated.
    V = 0.0 if config.is_control else compute_policy_values(problem, require_all_defined=False)
    return np.where((np.diff(problem.pair_indptr) > 0) & np.isfinite(V), V, np.nan)


def _can_terminate(problem: Problem) -> bool:
    """Return whether any policy can reach a terminating transition from an initial state."""
    if not problem.terminated.any():
        return False
    is_reachable = find_reachable_states(replace(problem, policy=make_uniform_rows(problem.pair_indptr)))
    is_terminating_pair = sum_rows(problem.transition_indptr, problem.terminated) > 0
    return bool(is_reachable[problem.pair_state[is_terminating_pair]].any())


def _compute_value_scale(problem: Problem, config: StudyConfig, exact_values: FloatArray) -> float:
    """Return the maximum of 1, |exact value|, |reward|, reward standard deviation and |initial value|."""

    def compute_max_magnitude(values: FloatArray) -> float:
        return np.abs(values).max(initial=1)

    magnitudes = [compute_max_magnitude(exact_values), compute_max_magnitude(problem.reward)]
    if problem.reward_sd is not None:
        magnitudes.append(compute_max_magnitude(problem.reward_sd))
    magnitudes += [compute_max_magnitude(build_initial_values(method, problem)) for method in config.methods]
    return max(magnitudes)


def _solve_for_optimal_values(problem: Problem) -> tuple[FloatArray, FloatArray]:
    """Return the optimal values by non-terminal state and by pair. They are NaN if there is no optimum."""
    try:
        V, Q, _ = compute_optimal_values(problem)
    except InputError:
        return np.full(len(problem.nonterminal_states), np.nan), np.full(len(problem.pair_action), np.nan)
    return V[problem.nonterminal_states], Q


def _compute_optimal_state_values(problems: Sequence[Problem], problem_indices: list[int]) -> FloatArray:
    return np.array([V for V, _ in map(_solve_for_optimal_values, problems)])[problem_indices, None]


def _describe_pairs(problems: Sequence[Problem], problem_indices: list[int]) -> StateActionPairs:
    first = problems[0]
    return StateActionPairs(
        state_index=np.searchsorted(first.nonterminal_states, first.pair_state),
        action_labels=first.actions.gather(first.pair_action),
        optimal_values=np.array([Q for _, Q in map(_solve_for_optimal_values, problems)])[
            problem_indices, None
        ],
    )


def _diagnose_unreachable_states(problem: Problem) -> Iterator[Finding]:
    is_reachable = find_reachable_states(problem)[problem.nonterminal_states]
    unreachable_states = problem.nonterminal_states[~is_reachable]
    if len(unreachable_states):
        yield make_state_finding(
            "unreachable",
            f"The policy never reaches {problem.format_states(unreachable_states)}, so no method can learn "
            "a value there.",
            "The initial error of such states counts in 'rms' and 'bias', but not in 'floor'. "
            "To see each state's error, use `by_state=True`.",
            problem,
            unreachable_states,
        )
