"""The operations that depend on whether a problem has a transition model, behind one protocol.

To support a new kind of problem, implement `Backend` and add it to `api.backends.select_backend`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from stateworth import limits
from stateworth.errors import InputError
from stateworth.exact.evaluation import check_termination
from stateworth.messages import truncate_repr
from stateworth.methods.base import Method
from stateworth.numerics.csr import make_uniform_rows
from stateworth.problems.mdp import EnvProblem, Problem
from stateworth.runtime.parallel import TaskExecutor
from stateworth.studies.budget import Budget
from stateworth.studies.config import StudyConfig, StudyTables
from stateworth.studies.memory import check_study_memory
lazy from stateworth.studies.analytic import run_analytic_study
lazy from stateworth.studies.continuous_setup import check_has_no_state_table, check_linear_method
lazy from stateworth.studies.continuous_study import run_continuous_study
lazy from stateworth.studies.continuous_trainer import ContinuousTrainer
lazy from stateworth.studies.env_study import check_env_study_memory, run_env_study
lazy from stateworth.studies.env_trainer import EnvTrainer
lazy from stateworth.studies.log_sampling import (
    BatchSource,
    ModelLogSampler,
    add_episode_columns,
    sample_env_log,
)
lazy from stateworth.studies.model_study import run_model_study
lazy from stateworth.studies.model_trainer import ModelTrainer
lazy from stateworth.studies.training import Trainer

_NONTERMINATION_ADVICE = "Use a budget of `steps`, or set `time_limit`."


class Backend(Protocol):
    """What `compare`, `simulate` and `train` can do with a problem. Only a study applies its changes."""

    def check_config(self, config: StudyConfig) -> None:
        """Raise `InputError` if the runs of `config` could never finish, or cannot be executed."""

    def run_simulated_study(self, config: StudyConfig) -> StudyTables:
        """Estimate the learning curves of `config.methods` from sampled runs."""

    def run_analytic_study(self, config: StudyConfig) -> StudyTables:
        """Compute the learning curves of `config.methods` in closed form, or raise `InputError`."""

    def create_log_source(
        self, budget: Budget, seed: int, worker_count: int, executor: TaskExecutor | None
    ) -> BatchSource:
        """Return a function that yields the same simulated log, in batches of rows, on every call."""

    def create_trainer(self) -> Trainer:
        """Return a trainer that learns and evaluates policies on the problem."""


@dataclass(frozen=True)
class ModelBackend:
    """The backend for a problem with a transition model, which has exact values."""

    problems: Sequence[Problem]  # the initial problem, followed by one for each change

    @property
    def problem(self) -> Problem:
        return self.problems[0]

    def check_config(self, config: StudyConfig) -> None:
        _check_total_work(config)
        for method in config.methods:
            method.check_has_no_network(self.problem.name)
        if config.budget.unit == "episodes":
            self._check_termination(config.is_control, _NONTERMINATION_ADVICE)
        elif any(method.requires_termination for method in config.methods):
            advice = "Monte Carlo methods learn only when an episode ends. Use TD, or set `time_limit`."
            self._check_termination(config.is_control, advice)
        check_study_memory(
            config, len(self.problem.states), len(self.problem.pair_action), keeps_snapshots=False
        )

    def run_simulated_study(self, config: StudyConfig) -> StudyTables:
        return run_model_study(self.problems, config)

    def run_analytic_study(self, config: StudyConfig) -> StudyTables:
        if config.budget.change_counts:
            raise InputError(
                "`exact=True` requires a problem that does not change. Omit it, or omit `changes`."
            )
        return run_analytic_study(self.problem, config)

    def create_log_source(
        self, budget: Budget, seed: int, worker_count: int, executor: TaskExecutor | None
    ) -> BatchSource:
        if budget.unit == "episodes":
            self._check_termination(is_control=False, advice=_NONTERMINATION_ADVICE)
        sampler = ModelLogSampler(self.problem, seed)
        return partial(
            add_episode_columns, partial(sampler.sample_log, budget, worker_count, executor), budget
        )

    def create_trainer(self) -> Trainer:
        return ModelTrainer(evaluation_problem=self.problem, training_problem=self.problem)

    def _check_termination(self, is_control: bool, advice: str) -> None:
        """Raise `InputError` with `advice` if an episode may never end."""
        for problem in self.problems:
            if not problem.time_limit:
                # A control method explores, so it can reach every state that the uniform policy can.
                policy = make_uniform_rows(problem.pair_indptr) if is_control else None
                check_termination(problem, policy, advice)


@dataclass(frozen=True)
class EnvBackend:
    """The backend for an environment that can only be run through `env.step`."""

    problems: Sequence[EnvProblem]  # the initial problem, followed by one for each change

    @property
    def problem(self) -> EnvProblem:
        return self.problems[0]

    def check_config(self, config: StudyConfig) -> None:
        _check_total_work(config)
        for method in config.methods:
            self._check_method(method)
        for problem in self.problems[1:]:
            if _describe_states(problem) != _describe_states(self.problem):
                raise InputError(
                    f"The problems in `changes` must have the same states, but {self.problem.name} has "
                    f"{_describe_states(self.problem)} and {problem.name} has {_describe_states(problem)}."
                )
            if config.budget.unit == "steps":
                raise InputError(
                    f"{self.problem.name} has no transition model, so `changes` can replace it only between "
                    "episodes. Use a budget of `episodes`."
                )
            if problem.actions != self.problem.actions:
                raise InputError(
                    f"The problems in `changes` must have the same actions, but {self.problem.name} has "
                    f"{truncate_repr(self.problem.actions)} and {problem.name} has "
                    f"{truncate_repr(problem.actions)}."
                )
        check_env_study_memory(
            self.problem, config, state_count=1
        )  # The study repeats this as it finds states.

    def _check_method(self, method: Method) -> None:
        method.check_has_no_network(self.problem.name)
        method.check_is_tabular(f"{self.problem.name}, which has discrete states and no transition model,")
        if not method.is_incremental:
            raise InputError(
                f"{method.label} cannot learn step by step from {self.problem.name}, which has no "
                "transition model. Use simulate to sample a log, and then estimate."
            )

    def run_simulated_study(self, config: StudyConfig) -> StudyTables:
        return run_env_study(self.problems, config)

    def run_analytic_study(self, config: StudyConfig) -> StudyTables:
        raise InputError(
            f"{self.problem.name} has no exact learning curves, because {self.problem.model_free_reason}. "
            "Omit `exact=True` to simulate them."
        )

    def create_log_source(
        self, budget: Budget, seed: int, worker_count: int, executor: TaskExecutor | None
    ) -> BatchSource:
        source = partial(add_episode_columns, partial(sample_env_log, self.problem, budget, seed), budget)
        if self.problem.is_shared:
            # Sample now, because the user may step the environment object before reading the log.
            return partial(iter, list(source()))
        return source

    def create_trainer(self) -> Trainer:
        return EnvTrainer(evaluation_problem=self.problem, training_problem=self.problem)


class ContinuousBackend(EnvBackend):
    """The backend for continuous states, on which a control method learns a linear value function."""

    def check_config(self, config: StudyConfig) -> None:
        super().check_config(config)
        check_has_no_state_table(self.problem, config.by_state, config.by_action)

    def _check_method(self, method: Method) -> None:
        check_linear_method(method, self.problem)

    def run_simulated_study(self, config: StudyConfig) -> StudyTables:
        return run_continuous_study(self.problems, config)

    def create_trainer(self) -> Trainer:
        return ContinuousTrainer(evaluation_problem=self.problem, training_problem=self.problem)


def _describe_states(problem: EnvProblem) -> str:
    if problem.bounds is None:
        return "discrete states"
    source = "an environment" if problem.dynamics is None else "a step function"
    return f"{len(problem.bounds.low):,}-dimensional continuous states from {source}"


def _check_total_work(config: StudyConfig) -> None:
    total_work = len(config.runs) * config.work_per_run
    if total_work > limits.MAX_TOTAL_STEPS:
        raise InputError(
            f"The product of `runs`, the number of methods and `{config.budget.unit}` must be at most "
            f"{limits.MAX_TOTAL_STEPS:,}, not {total_work:,}. Reduce one of them."
        )
