"""Training of a linear policy on continuous states, and the default settings for it.

The defaults depend only on the number of dimensions d, the discount and the rewards of a random policy.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from stateworth import methods, progress
from stateworth.approximation.bases import MAX_JOINT_DIMENSION_COUNT
from stateworth.array_types import FloatArray
from stateworth.engine.env_runner import EpisodeOutcome, open_env_run
from stateworth.engine.learner import runs_compiled
from stateworth.engine.linear.learners import CompiledLinearLearner, EnvLinearLearner
from stateworth.messages import format_estimate
from stateworth.observations import MaskedState, list_observation_columns
from stateworth.problems.mdp import Action, EnvProblem
from stateworth.results.base import Finding
from stateworth.results.linear_policy import LinearActionValues
from stateworth.studies.continuous_setup import (
    build_continuous_features,
    check_has_no_state_table,
    probe_problem,
    with_default_features,
)
from stateworth.studies.metrics import compute_half_width
from stateworth.studies.training import TrainingConfig, TrainingResult, ValueEstimate, make_divergence_error

# The default method. Its settings were chosen on Mountain Car, CartPole, Acrobot, a pendulum and navigation
# tasks. `benchmarks/linear_scores.py` measures the result.
_DEFAULT_METHOD = "sarsa:features=tiles,tilings={tilings},tiles={tiles},step=0.3,lambda=0.85,epsilon=0.05"
_TILING_COUNT = 32  # It is doubled if each tiling covers only some of the dimensions.
_TILE_COUNT_NUMERATOR = 32  # The number of tiles along a dimension is this / d, but at least the minimum.
_MIN_TILE_COUNT = 5
# The default number of steps is this * d^2, within the two limits.
_STEPS_PER_SQUARED_DIMENSION = 25_000
_MIN_DEFAULT_STEPS = 300_000
_MAX_DEFAULT_STEPS = 1_500_000
_COMPILED_STEP_RATIO = 5  # A compiled problem gets this many times as many steps.

_TRAINING_RUN_INDEX = 0
_EVALUATION_RUN_INDEX = 1  # A different random stream makes the evaluation independent of training.
# Evaluation stops at the maximum number of episodes, or once it has reached both of the other limits.
_MAX_EVALUATION_EPISODES = 100
_MIN_EVALUATION_EPISODES = 10
_MIN_EVALUATION_STEPS = 20_000
_DEFAULT_TIME_LIMIT = 2_000  # Without one, a non-terminating policy would be evaluated forever.


@dataclass(frozen=True, kw_only=True)
class ContinuousTrainer:
    """The `Trainer` for continuous states. The two problems differ at most in their discount."""

    evaluation_problem: EnvProblem
    training_problem: EnvProblem

    @property
    def gamma(self) -> float:
        return self.evaluation_problem.gamma

    @property
    def default_method(self) -> methods.Method:
        dimension_count = self._dimension_count
        tiling_count = _TILING_COUNT * (2 if dimension_count > MAX_JOINT_DIMENSION_COUNT else 1)
        tile_count = max(_TILE_COUNT_NUMERATOR // dimension_count, _MIN_TILE_COUNT)
        return methods.method(_DEFAULT_METHOD.format(tilings=tiling_count, tiles=tile_count))

    @property
    def default_step_count(self) -> int:
        step_count = _STEPS_PER_SQUARED_DIMENSION * self._dimension_count**2
        step_count = min(max(step_count, _MIN_DEFAULT_STEPS), _MAX_DEFAULT_STEPS)
        return step_count * (_COMPILED_STEP_RATIO if self.training_problem.dynamics else 1)

    @property
    def optimal_value(self) -> float:
        return np.nan

    @property
    def _dimension_count(self) -> int:
        assert self.training_problem.bounds is not None
        return len(self.training_problem.bounds.low)

    def with_training_gamma(self, gamma: float) -> Self:
        return replace(self, training_problem=replace(self.training_problem, gamma=gamma))

    def train_once(self, config: TrainingConfig) -> TrainingResult:
        problem = self.training_problem
        check_has_no_state_table(problem, by_state=False, by_action=config.by_action)
        probe = probe_problem(problem, config.seed)
        method = with_default_features(config.method)
        if "initial" not in method.given_parameters:
            method = method.with_attributes(initial=_compute_optimistic_value(problem, probe.rewards))
        config = replace(config, method=method)
        features = build_continuous_features(method, probe)
        with progress.track_task("Training", config.budget.size) as report_progress:
            learner_config = config.make_learner_config(report_progress, features)
            learner: CompiledLinearLearner | EnvLinearLearner
            if runs_compiled(problem, method):
                learner = CompiledLinearLearner(problem, problem.gamma, learner_config, method_index=0)
                learner.learn_until(config.budget.size)
            else:
                with open_env_run(problem, config.seed, _TRAINING_RUN_INDEX) as env_run:
                    learner = EnvLinearLearner(problem, env_run, learner_config, method_index=0)
                    learner.learn_until(config.budget.size)
        if learner.agents.find_diverged_runs().any():
            raise make_divergence_error(method)
        model = LinearActionValues(
            basis_kind=features.kind,
            basis=features.basis,
            bounds=np.array(probe.bounds),
            is_estimated=probe.is_estimated,
            function=features.function,
            weights=learner.agents.compute_weights()[0],
            actions=problem.actions,
        )
        return _evaluate_policy(self.evaluation_problem, model, config)


def _compute_optimistic_value(problem: EnvProblem, rewards: FloatArray) -> float:
    """Return an initial value that is high enough to make the agent try unfamiliar states and actions.

    It is the largest of 0, the largest of the random policy's `rewards`, and their mean times the effective
    horizon, 1 / (1 - gamma). If all `rewards` are 0, a goal has yet to be found, and the value is 1.
    """
    if not rewards.any():
        return 1.0
    horizon = 1 / max(1 - problem.gamma, 1 / (problem.time_limit or _DEFAULT_TIME_LIMIT))
    return float(np.max([0, rewards.max(), rewards.mean() * horizon]))


def _evaluate_policy(
    problem: EnvProblem, model: LinearActionValues, config: TrainingConfig
) -> TrainingResult:
    """Return the greedy policy of `model` with the means of its returns, which end at the time limit."""
    time_limit = problem.time_limit or _DEFAULT_TIME_LIMIT
    episodes, first_episode = _collect_episodes(replace(problem, time_limit=time_limit), model, config.seed)
    value = _estimate_mean([episode.discounted_return for episode in episodes])
    episode_return = _estimate_mean([episode.total_reward for episode in episodes])
    truncated_count = sum(not episode.terminated for episode in episodes)
    # With positive rewards, avoiding termination is the goal.
    is_terminating = 2 * truncated_count < len(episodes) or episode_return.value > 0
    findings = []
    if not is_terminating:
        message = (
            f"The greedy policy may never terminate: {truncated_count:,} of {len(episodes):,} evaluation "
            "episodes were truncated."
        )
        advice = f"If the task is episodic, increase `{config.budget.unit}`."
        findings.append(Finding("never-ends", message, advice, count=truncated_count))
    summary = (
        f"The policy's value is {format_estimate(*value)} at gamma {problem.gamma:g}, estimated from "
        f"{len(episodes):,} evaluation episodes.",
        f"Their mean undiscounted return is {format_estimate(*episode_return)}."
        + (f" Both figures count at most {time_limit:,} steps." if truncated_count else ""),
        "The table shows the first of those episodes. A .npz file stores the policy itself.",
    )
    return TrainingResult(
        label=config.method.label,
        table=first_episode,
        overall=pl.DataFrame([value._asdict()]),
        episode_return=pl.DataFrame([episode_return._asdict()]),
        value=value.value,
        is_terminating=is_terminating,
        summary=summary,
        findings=tuple(findings),
        model=model,
    )


def _collect_episodes(
    problem: EnvProblem, model: LinearActionValues, seed: int
) -> tuple[list[EpisodeOutcome], pl.DataFrame]:
    """Return the totals of episodes under the greedy policy, and the steps of the first episode."""
    episodes: list[EpisodeOutcome] = []
    rows = []
    with open_env_run(problem, seed, _EVALUATION_RUN_INDEX) as env_run:

        def select_action(state: Hashable) -> Action:
            allowed_indices = state.action_indices if type(state) is MaskedState else None
            observation = env_run.get_observation(state)
            index, value = model.select_action(observation, allowed_indices)
            if not episodes:
                rows.append((*np.ravel(observation).tolist(), problem.actions[index], value))  # type: ignore[call-overload]
            return problem.actions[index]

        while len(episodes) < _MIN_EVALUATION_EPISODES or (
            len(episodes) < _MAX_EVALUATION_EPISODES and env_run.step_count < _MIN_EVALUATION_STEPS
        ):
            episodes += env_run.run_until(len(episodes) + 1, "episodes", select_action, lambda *_: None)
    columns = [*list_observation_columns(len(rows[0]) - 2), "action", "value"]
    return episodes, pl.DataFrame(rows, columns, orient="row", infer_schema_length=None).with_row_index(
        "step"
    )


def _estimate_mean(returns: list[float]) -> ValueEstimate:
    """Return the mean of `returns` and its Student's t interval."""
    mean = float(np.mean(returns))
    deviations = np.array(returns) - mean
    half_width = compute_half_width(len(returns), deviations.sum(), deviations @ deviations).item()
    return ValueEstimate(mean, mean - half_width, mean + half_width)
