"""Training on an environment without a transition model, with Monte Carlo evaluation of the policy."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from stateworth import methods, progress
from stateworth.array_types import IntArray
from stateworth.engine.action_masks import build_availability_matrix, get_allowed_action_indices
from stateworth.engine.env_learners import EnvControlLearner
from stateworth.engine.env_runner import (
    TransitionRecorder,
    make_distinct_state_labels,
    open_env_run,
    sort_states,
)
from stateworth.episodes import Episodes, TruncationMode
from stateworth.messages import format_estimate
from stateworth.methods.dictionaries import KeyDefaultDict
from stateworth.problems.builder import Transitions
from stateworth.problems.mdp import Action, EnvProblem
from stateworth.results.base import Finding
from stateworth.runtime.spill import make_memory_loader
from stateworth.studies.findings import make_model_free_finding
from stateworth.studies.planning import estimate_mean_rewards, solve_empirical_model
from stateworth.studies.training import (
    DEFAULT_METHOD,
    LearnedValues,
    TrainingConfig,
    TrainingResult,
    ValueEstimate,
    build_policy_table,
    extract_learned_values,
)
lazy from stateworth.estimation.tabular import fit_tabular_values
lazy from stateworth.logs.dataset import EpisodeDataset

_DEFAULT_STEP_COUNT = 500_000

_TRAINING_RUN_INDEX = 0
_EVALUATION_RUN_INDEX = 1  # A different random stream makes the evaluation independent of training.
_SELECTION_RUN_INDEX = 2  # Selecting a policy on the evaluation episodes would bias its reported value.
_SELECTION_STEPS = 10_000
# These fractions are evaluation steps / training steps.
_EVALUATION_FRACTION = 0.05
_EVALUATION_FRACTION_WITH_DEFAULTS = 0.1
_MIN_EVALUATION_STEPS = 2_000
_MAX_EVALUATION_STEPS = 50_000
_MIN_EVALUATION_EPISODES = 10
_DEFAULT_EVALUATION_TIME_LIMIT = 2_000  # Without one, a non-terminating policy would run forever.
_MAX_TRUNCATED_FRACTION = 0.5  # A policy counts as terminating if fewer of its episodes are truncated.


class _EvaluationLog(NamedTuple):
    episodes: Episodes
    state_count: int


@dataclass(frozen=True, kw_only=True)
class EnvTrainer:
    """The `Trainer` for an environment. The two problems differ at most in their discount."""

    evaluation_problem: EnvProblem
    training_problem: EnvProblem

    @property
    def gamma(self) -> float:
        return self.evaluation_problem.gamma

    @property
    def default_method(self) -> methods.Method:
        return methods.method(DEFAULT_METHOD)

    @property
    def default_step_count(self) -> int:
        return _DEFAULT_STEP_COUNT

    @property
    def optimal_value(self) -> float:
        return np.nan

    def with_training_gamma(self, gamma: float) -> Self:
        return replace(self, training_problem=replace(self.training_problem, gamma=gamma))

    def train_once(self, config: TrainingConfig) -> TrainingResult:
        problem = self.evaluation_problem
        recorder = TransitionRecorder()
        with progress.track_task("Training", config.budget.size) as report_progress:
            with open_env_run(self.training_problem, config.seed, _TRAINING_RUN_INDEX) as env_run:
                learner_config = config.make_learner_config(report_progress)
                learner = EnvControlLearner(self.training_problem, env_run, learner_config, method_index=0)
                if config.uses_defaults:
                    learner.on_transition = recorder.wrap_callback(learner.on_transition)
                learner.learn_until(config.budget.size)

            agent = learner.agent
            states = sort_states(agent.state_indices)
            rows = np.array([agent.state_indices[state] for state in states])
            is_available = build_availability_matrix(states, len(problem.actions))
            values = extract_learned_values(agent.agents, rows, is_available, config)
            if config.uses_defaults:
                samples, counts = _count_transitions(recorder, states, problem.actions)
                planned_values = solve_empirical_model(
                    samples, counts, self.training_problem.gamma, fallback=values
                )
                if planned_values is not None:
                    values = _select_better_policy(problem, states, values, planned_values, config.seed)

            pair_actions = pl.Series(problem.actions).gather(np.nonzero(is_available)[1])
            labels = make_distinct_state_labels(states)
            table = build_policy_table(values, labels, pair_actions, is_available, config.by_action)
            fraction = _EVALUATION_FRACTION_WITH_DEFAULTS if config.uses_defaults else _EVALUATION_FRACTION
            step_count = int(
                np.clip(env_run.step_count * fraction, _MIN_EVALUATION_STEPS, _MAX_EVALUATION_STEPS)
            )
            log = _collect_episodes(problem, states, values, config.seed, _EVALUATION_RUN_INDEX, step_count)
            return _evaluate_policy(problem, config, values.label, table, log)


def _count_transitions(
    recorder: TransitionRecorder, states: Sequence[Hashable], actions: Sequence[Action]
) -> tuple[Transitions, IntArray]:
    """Return the arguments `samples` and `counts` of `solve_empirical_model` for the recorded steps."""
    state_indices = {state: index for index, state in enumerate(states)}
    action_indices = {action: index for index, action in enumerate(actions)}
    steps = pl.DataFrame(
        {
            "state": [state_indices[state] for state in recorder.state],
            "action": [action_indices[action] for action in recorder.action],
            # A terminal state has no index, so any valid index is a placeholder for it.
            "next_state": [
                0 if terminated else state_indices[state]
                for state, terminated in zip(recorder.next_state, recorder.terminated, strict=True)
            ],
            "terminated": np.array(recorder.terminated, bool),
        }
    )
    transition_indices = steps.select(pl.struct(pl.all()).rank("dense") - 1).to_series().to_numpy()
    _, first_steps, counts = np.unique(transition_indices, return_index=True, return_counts=True)
    transitions = steps[first_steps]
    is_episode_end = np.logical_or(recorder.terminated, recorder.truncated)
    samples = Transitions(
        state=transitions["state"].to_numpy(),
        action=transitions["action"].to_numpy(),
        next_state=transitions["next_state"].to_numpy(),
        probability=np.zeros(len(counts)),
        reward=estimate_mean_rewards(transition_indices, np.array(recorder.reward), is_episode_end),
        terminated=transitions["terminated"].to_numpy(),
    )
    return samples, counts


def _select_better_policy(
    problem: EnvProblem, states: Sequence[Hashable], first: LearnedValues, second: LearnedValues, seed: int
) -> LearnedValues:
    """Return the candidate whose greedy policy has the higher estimated value, or `first` if they tie."""

    def estimate_value(values: LearnedValues) -> float:
        log = _collect_episodes(problem, states, values, seed, _SELECTION_RUN_INDEX, _SELECTION_STEPS)
        return np.nan_to_num(_estimate_start_value(log, problem.gamma, "continue").value, nan=-np.inf)

    if np.array_equal(first.greedy_actions, second.greedy_actions):
        return first
    return max(first, second, key=estimate_value)


def _collect_episodes(
    problem: EnvProblem,
    states: Sequence[Hashable],
    values: LearnedValues,
    seed: int,
    run_index: int,
    min_step_count: int,
) -> _EvaluationLog:
    """Return whole episodes under the greedy policy, with the first allowed action outside `states`."""
    action_by_state = KeyDefaultDict[Hashable, Action](
        lambda state: problem.actions[get_allowed_action_indices(state, len(problem.actions))[0]]
    )
    action_by_state.update(
        zip(states, (problem.actions[index] for index in values.greedy_actions), strict=True)
    )
    select_action = action_by_state.__getitem__
    recorder = TransitionRecorder()
    limited_problem = replace(problem, time_limit=problem.time_limit or _DEFAULT_EVALUATION_TIME_LIMIT)
    with open_env_run(limited_problem, seed, run_index) as env_run:
        env_run.run_until(min_step_count, "steps", select_action, recorder.record_transition)
        # Adding 1 finishes the current episode.
        episode_count = max(env_run.episode_count + 1, _MIN_EVALUATION_EPISODES)
        env_run.run_until(episode_count, "episodes", select_action, recorder.record_transition)
    return _encode_episodes(recorder)


def _encode_episodes(recorder: TransitionRecorder) -> _EvaluationLog:
    """Convert the recorded transitions to episodes, with state codes in order of first appearance."""
    codes: dict[Hashable, int] = {}
    state_codes = []
    next_state_codes = []
    for state, next_state, terminated in zip(
        recorder.state, recorder.next_state, recorder.terminated, strict=True
    ):
        state_codes.append(codes.setdefault(state, len(codes)))
        # A terminal state needs no code, so any valid code is a placeholder for it.
        next_state_codes.append(codes.setdefault(state if terminated else next_state, len(codes)))
    is_terminated = np.array(recorder.terminated, bool)
    is_episode_end = is_terminated | np.array(recorder.truncated, bool)
    episodes = Episodes(
        state=np.array(state_codes, np.int32),
        reward=np.array(recorder.reward),
        next_state=np.array(next_state_codes, np.int32),
        terminated=is_terminated,
        offsets=np.append(0, np.flatnonzero(is_episode_end) + 1),
    )
    return _EvaluationLog(episodes, len(codes))


def _evaluate_policy(
    problem: EnvProblem, config: TrainingConfig, label: str, table: pl.DataFrame, log: _EvaluationLog
) -> TrainingResult:
    """Return the policy `table` with the value that its evaluation episodes in `log` estimate."""
    episode_count = len(log.episodes.offsets) - 1
    truncated_count = episode_count - int(log.episodes.terminated.sum())
    estimate = _estimate_start_value(log, problem.gamma, "continue")
    episode_return = _estimate_start_value(log, 1.0, "end")
    has_value = not np.isnan(estimate.value)
    is_terminating = has_value and truncated_count < _MAX_TRUNCATED_FRACTION * episode_count

    findings = [
        make_model_free_finding(problem, "The policy's value is an estimate from evaluation episodes.")
    ]
    if not is_terminating:
        message = (
            f"The greedy policy may never terminate: {truncated_count:,} of {episode_count:,} evaluation "
            "episodes were truncated."
        )
        if not has_value and problem.time_limit:
            estimate = _estimate_start_value(log, problem.gamma, "end")
            message += " Its value includes only the rewards up to the time limit."
        elif not has_value:
            message += " Its value is undetermined."
        advice = f"If the task is episodic, increase `{config.budget.unit}`."
        findings.append(Finding("never-ends", message, advice, count=truncated_count))

    time_limit = problem.time_limit or _DEFAULT_EVALUATION_TIME_LIMIT
    summary = (
        f"The policy's value is {format_estimate(*estimate)} at gamma {problem.gamma:g}, estimated from "
        f"{episode_count:,} evaluation episodes.",
        f"Their mean undiscounted return is {format_estimate(*episode_return)}"
        + (f", in at most {time_limit:,} steps." if truncated_count else "."),
    )
    return TrainingResult(
        label=label,
        table=table,
        overall=pl.DataFrame([estimate._asdict()]).fill_nan(None),
        episode_return=pl.DataFrame([episode_return._asdict()]).fill_nan(None),
        value=estimate.value,
        is_terminating=is_terminating,
        summary=summary,
        findings=tuple(findings),
    )


def _estimate_start_value(log: _EvaluationLog, gamma: float, mode: TruncationMode) -> ValueEstimate:
    """Return the Monte Carlo estimate of the expected return, as `estimate` computes it for any log."""
    state_groups = np.zeros(log.state_count, np.int32)  # All states are in one group.
    dataset = EpisodeDataset([make_memory_loader(log.episodes)], state_groups)
    fit = fit_tabular_values(dataset, methods.MonteCarlo(), gamma, mode)
    # The entry after those of the states is the value from the start of an episode.
    return ValueEstimate(value=float(fit.value[-1]), low=float(fit.low[-1]), high=float(fit.high[-1]))
