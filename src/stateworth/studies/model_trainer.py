"""Training on a transition model, with exact evaluation of the learned policy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from stateworth import methods, progress
from stateworth.array_types import BoolArray, IntArray
from stateworth.engine.model_learners import ModelControlLearner
from stateworth.engine.rollout import RolloutSampler, build_policy_chain
from stateworth.engine.tabular.agents import select_greedy_actions
from stateworth.engine.tabular.control import compile_mdp
from stateworth.engine.tabular.control_kernel import CompiledMDP
from stateworth.errors import InputError
from stateworth.exact.batch_evaluation import evaluate_deterministic_policies
from stateworth.exact.bellman import NO_ACTION, make_deterministic_policy
from stateworth.exact.optimal import compute_optimal_values
from stateworth.exact.value_functions import compute_value_function
from stateworth.numerics.csr import get_row_indices, make_uniform_rows
from stateworth.problems.builder import Transitions
from stateworth.problems.mdp import Problem
from stateworth.problems.overrides import Overrides, apply_model_overrides
from stateworth.results.base import Finding
from stateworth.studies.budget import Budget
from stateworth.studies.findings import make_state_finding
from stateworth.studies.planning import solve_empirical_model
from stateworth.studies.training import (
    DEFAULT_METHOD,
    LearnedValues,
    TrainingConfig,
    TrainingResult,
    build_policy_table,
    extract_learned_values,
    is_suboptimal,
    make_divergence_error,
)
lazy from stateworth.engine.linear.feature_maps import build_state_features
lazy from stateworth.engine.linear.learners import CompiledLinearLearner

_DEFAULT_STEPS_PER_PAIR = 2_000
_MIN_DEFAULT_STEPS = 20_000_000
_MAX_DEFAULT_STEPS = 1_000_000_000

_PLANNING_RUNS = range(1, 2)  # The control method uses the random stream of run 0.
_PLANNING_FINDING = Finding(
    "exploring-starts",
    "Q-learning from the initial state gave a suboptimal policy, so the policy was trained again.",
    "The second attempt sampled the same number of steps from random states and actions (exploring starts), "
    "and solved the model that those steps estimate.",
)

# The return up to a time limit takes one Bellman sweep for each step. These limits bound that computation.
_MAX_SWEEP_COUNT = 100_000
_MAX_SWEPT_TRANSITIONS = 2_000_000_000


@dataclass(frozen=True, kw_only=True)
class ModelTrainer:
    """The `Trainer` for a problem with a transition model.

    `evaluation_problem` and `training_problem` have the same states and actions.
    """

    evaluation_problem: Problem
    training_problem: Problem

    @property
    def gamma(self) -> float:
        return self.evaluation_problem.gamma

    @property
    def default_method(self) -> methods.Method:
        return methods.method(DEFAULT_METHOD)

    @property
    def default_step_count(self) -> int:
        step_count = _DEFAULT_STEPS_PER_PAIR * len(self.evaluation_problem.pair_action)
        return min(max(step_count, _MIN_DEFAULT_STEPS), _MAX_DEFAULT_STEPS)

    @cached_property
    def optimal_value(self) -> float:
        try:
            V, _, _ = compute_optimal_values(self.evaluation_problem)
        except InputError:  # The problem has no optimum.
            return np.nan
        return float(self.evaluation_problem.start @ V)

    def with_training_gamma(self, gamma: float) -> Self:
        return replace(self, training_problem=replace(self.training_problem, gamma=gamma))

    def train_once(self, config: TrainingConfig) -> TrainingResult:
        problem = self.training_problem
        mdp = compile_mdp(problem)
        learn_values = _learn_linear_values if config.method.features else _learn_tabular_values
        with progress.track_task("Training", config.budget.size) as report_progress:
            values = learn_values(problem, mdp, config, report_progress)
        result = _evaluate_policy(self.evaluation_problem, values, mdp.action_mask, config)
        if not (config.uses_defaults and is_suboptimal(result.value, self.optimal_value)):
            return result

        samples, counts = _sample_with_exploring_starts(problem, config)
        planned_values = solve_empirical_model(samples, counts, problem.gamma, fallback=values)
        if planned_values is None:
            return result
        planned = _evaluate_policy(self.evaluation_problem, planned_values, mdp.action_mask, config)
        if np.isnan(planned.value) or planned.value <= result.value:
            return result
        return planned._replace(findings=(_PLANNING_FINDING, *planned.findings))


def _learn_tabular_values(
    problem: Problem, mdp: CompiledMDP, config: TrainingConfig, report_progress: progress.ProgressCallback
) -> LearnedValues:
    learner = ModelControlLearner(problem, mdp, config.make_learner_config(report_progress), method_index=0)
    learner.learn_until(config.budget.size)
    return extract_learned_values(learner.agents, np.arange(len(problem.states)), mdp.action_mask, config)


def _learn_linear_values(
    problem: Problem, mdp: CompiledMDP, config: TrainingConfig, report_progress: progress.ProgressCallback
) -> LearnedValues:
    """Return the values of a linear method, which generalize to the states that it never visited."""
    learner_config = config.make_learner_config(report_progress, build_state_features(config.method, problem))
    learner = CompiledLinearLearner(mdp, problem.gamma, learner_config, method_index=0)
    learner.learn_until(config.budget.size)
    if learner.agents.find_diverged_runs().any():
        raise make_divergence_error(config.method)
    Q = np.where(mdp.action_mask, learner.agents.compute_action_values(), -np.inf)
    V, greedy_actions = select_greedy_actions(Q, learner.agents.records)
    return LearnedValues(config.method.label, Q[0], V[0], greedy_actions[0])


def _sample_with_exploring_starts(problem: Problem, config: TrainingConfig) -> tuple[Transitions, IntArray]:
    """Take `config.budget.size` steps, each from a uniformly random state-action pair.

    Returns:
        The arguments `samples` and `counts` of `solve_empirical_model`. An action is an index among the
        actions of its state.
    """
    start = np.diff(problem.pair_indptr) / len(problem.pair_action)
    policy = make_uniform_rows(problem.pair_indptr)
    chain = build_policy_chain(replace(problem, start=start, policy=policy, time_limit=1))
    transition_count = len(problem.probability)
    counts = np.zeros(transition_count, np.int64)
    noise_sums = np.zeros(transition_count)
    with progress.track_task("Sampling", config.budget.size) as report_progress:
        for block in RolloutSampler(chain, config.seed, _PLANNING_RUNS).sample_blocks(
            config.budget.size, "steps"
        ):
            indices = block.transition_index[0] - transition_count  # Every step is a truncated copy.
            np.add.at(counts, indices, 1)
            if block.reward_noise.size:
                np.add.at(noise_sums, indices, block.reward_noise[0])
            report_progress(len(indices))
    pair_indices = get_row_indices(problem.transition_indptr)
    states = problem.pair_state[pair_indices]
    samples = Transitions(
        state=states,
        action=pair_indices - problem.pair_indptr[states],
        next_state=problem.next_state,
        probability=np.zeros(transition_count),
        reward=problem.reward + noise_sums / np.maximum(counts, 1),
        terminated=problem.terminated,
    )
    return samples, counts


def _evaluate_policy(
    problem: Problem, values: LearnedValues, action_mask: BoolArray, config: TrainingConfig
) -> TrainingResult:
    (value,), (is_terminating,) = evaluate_deterministic_policies(problem, values.greedy_actions[None])
    episode_return = _compute_episode_return(problem, values.greedy_actions)
    value_text = "undefined" if np.isnan(value) else f"{value:.6g}"
    summary = [f"The policy's exact value from the initial state is {value_text} at gamma {problem.gamma:g}."]
    if not np.isnan(episode_return) and (problem.gamma < 1 or problem.time_limit):
        limit = f", within the time limit of {problem.time_limit:,} steps" if problem.time_limit else ""
        summary.append(f"Its expected undiscounted episode return is {episode_return:.6g}{limit}.")
    unvisited_states = np.flatnonzero(action_mask[:, 0] & np.isnan(values.V))
    pair_actions = problem.actions.gather(problem.pair_action)
    return TrainingResult(
        label=values.label,
        table=build_policy_table(values, problem.states, pair_actions, action_mask, config.by_action),
        overall=pl.DataFrame({"value": [float(value)]}).fill_nan(None),
        episode_return=pl.DataFrame({"value": [episode_return]}).fill_nan(None),
        value=value,
        is_terminating=is_terminating,
        summary=tuple(summary),
        findings=tuple(_diagnose_policy(problem, config.budget, value, is_terminating, unvisited_states)),
    )


def _compute_episode_return(problem: Problem, greedy_actions: IntArray) -> float:
    """Return the expected undiscounted return up to the time limit, or NaN if it is not available."""
    problem = apply_model_overrides(problem, Overrides(gamma=1.0, policy=None, start=None, time_limit=None))
    if not problem.time_limit:
        (value,), _ = evaluate_deterministic_policies(problem, greedy_actions[None])
        return float(value)
    if problem.time_limit > min(_MAX_SWEEP_COUNT, _MAX_SWEPT_TRANSITIONS / len(problem.probability)):
        return np.nan
    pairs = np.where(np.diff(problem.pair_indptr), problem.pair_indptr[:-1] + greedy_actions, NO_ACTION)
    problem = replace(problem, policy=make_deterministic_policy(problem, pairs))
    values = compute_value_function(
        problem, optimal=False, by_action=False, sweep_count=problem.time_limit, tolerance=0
    )
    return float(problem.start @ values.V)


def _diagnose_policy(
    problem: Problem, budget: Budget, value: float, is_terminating: bool, unvisited_states: IntArray
) -> Iterator[Finding]:
    if not is_terminating and problem.terminated.any():
        consequence = ", so its value is undefined" if np.isnan(value) else ""
        yield Finding(
            "never-ends",
            f"The greedy policy may never terminate{consequence}.",
            f"Increase `{budget.unit}`, or use a `gamma` below 1.",
        )
    if len(unvisited_states):
        yield make_state_finding(
            "unvisited",
            f"Training never visited {problem.format_states(unvisited_states)}, so the value there is null "
            "and the action is arbitrary.",
            f"If such states are reachable, increase `{budget.unit}` or the method's epsilon.",
            problem,
            unvisited_states,
        )
