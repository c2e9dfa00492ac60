"""Implementations of `Learner` that sample a transition model in compiled code, for many runs at once.

A run is one independent repetition of the experiment. A kernel is a learning loop compiled by Numba.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from stateworth.array_types import FloatArray, IntArray, RecordArray
from stateworth.engine.learner_records import (
    ActionValues,
    LearnerConfig,
    Snapshot,
    SnapshotCallback,
    add_totals,
)
from stateworth.engine.rollout import PolicyChain, RolloutBlock, RolloutSampler
from stateworth.engine.tabular.agents import TabularAgents
from stateworth.engine.tabular.batch_td import BatchTDPredictor
from stateworth.engine.tabular.control import IntervalTotals, create_checkpoint_runner, resample_start_states
from stateworth.engine.tabular.control_kernel import CompiledMDP
from stateworth.engine.tabular.prediction import TabularPredictor, get_kernel_key
from stateworth.methods.base import Method
from stateworth.problems.mdp import Problem
lazy from stateworth.engine.linear.learners import LinearPredictor, LSTDPredictor

MAX_ENTRIES_PER_LEARNER = 2**24  # Value-table entries, over all runs and methods of a prediction learner.
_MAX_METHODS_PER_PREDICTOR = 128


class Predictor(Protocol):
    """Estimates state values from blocks of sampled steps, for several runs and methods."""

    @property
    def visit_counts(self) -> IntArray:
        """The number of visits, by run and state."""

    def update(self, transitions: RecordArray, block: RolloutBlock, /) -> None:
        """Learn from the steps of `block`, which are indices into `transitions`."""

    def get_values(self) -> FloatArray:
        """Return the estimates, by run, method and state."""


class _PredictorGroup(NamedTuple):
    """A predictor, and the indices in `LearnerConfig.methods` of the methods that it runs."""

    method_indices: IntArray
    predictor: Predictor


def build_initial_values(method: Method, problem: Problem) -> FloatArray:
    """Return the initial estimate of `method` for each state of `problem`."""
    if isinstance(method.initial, float):
        return np.full(len(problem.states), method.initial)
    return np.array(method.get_initial_values(problem.states.to_list()), float)


def partition_methods(config: LearnerConfig, state_count: int) -> Iterator[range]:
    """Yield ranges of indices into `config.methods` whose tables fit in `MAX_ENTRIES_PER_LEARNER`."""
    method_indices = range(len(config.methods))
    partition_size = max(MAX_ENTRIES_PER_LEARNER // (len(config.runs) * state_count), 1)
    for start in method_indices[::partition_size]:
        yield method_indices[start : start + partition_size]


class ModelPredictionLearner:
    """Prediction methods that learn from the same episodes, so that the steps are sampled only once.

    Args:
        problem: Supplies the states and the discount.
        chain: The Markov chain of `problem` under its policy.
        config: The methods and runs.
        method_indices: Which of `config.methods` to run.
    """

    def __init__(
        self, problem: Problem, chain: PolicyChain, config: LearnerConfig, method_indices: range
    ) -> None:
        self._config = config
        self._method_count = len(method_indices)
        self._transitions = chain.transitions
        self._groups = [
            _PredictorGroup(np.array(indices), _create_predictor(problem, chain, config, indices))
            for indices in _group_methods_by_kernel(config.methods, method_indices)
        ]
        self._sampler = RolloutSampler(chain, config.seed, config.runs)
        self._reported_count = 0

    def learn_until(self, target_count: int) -> None:
        unit = self._config.budget_unit
        for block in self._sampler.sample_blocks(target_count, unit):
            for group in self._groups:
                group.predictor.update(self._transitions, block)
            completed_count = int(self._sampler.get_completed_counts(unit).sum())
            self._config.report_progress((completed_count - self._reported_count) * self._method_count)
            self._reported_count = completed_count

    def replace_model(self, chain: PolicyChain) -> None:
        self._transitions = chain.transitions
        self._sampler.replace_chain(chain)

    def emit_snapshots(self, on_snapshot: SnapshotCallback) -> None:
        for method_indices, predictor in self._groups:
            on_snapshot(Snapshot(method_indices, predictor.get_values(), predictor.visit_counts))


def _group_methods_by_kernel(methods: Sequence[Method], method_indices: range) -> list[list[int]]:
    """Group `method_indices` by the predictor that runs them. A batch or linear method has its own."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index in method_indices:
        method = methods[index]
        if method.is_incremental and not method.features:
            groups[get_kernel_key(method), index // _MAX_METHODS_PER_PREDICTOR].append(index)
        else:
            groups[index].append(index)
    return list(groups.values())


def _create_predictor(
    problem: Problem, chain: PolicyChain, config: LearnerConfig, method_indices: Sequence[int]
) -> Predictor:
    methods = [config.methods[index] for index in method_indices]
    if methods[0].features and methods[0].is_incremental:
        return LinearPredictor(config, method_indices[0], problem.gamma)
    if methods[0].features:
        return LSTDPredictor(chain.transitions, config.feature_maps[method_indices[0]], len(config.runs))
    initial_values = np.array([build_initial_values(method, problem) for method in methods])
    if methods[0].is_incremental:
        return TabularPredictor(methods, initial_values, len(config.runs), problem.gamma)
    return BatchTDPredictor(chain.transitions, initial_values, len(config.runs))


class ModelControlLearner:
    """One control method, with an independent agent for each run.

    Args:
        problem: Supplies the states and the discount.
        mdp: The compiled form of `problem`.
        config: The methods and runs.
        method_index: Which of `config.methods` to run.
    """

    def __init__(self, problem: Problem, mdp: CompiledMDP, config: LearnerConfig, method_index: int) -> None:
        method = config.methods[method_index]
        # An action that a state does not have gets the value -inf, so that it is never greedy.
        initial_Q = np.where(mdp.action_mask, build_initial_values(method, problem)[:, None], -np.inf)
        self.agents = TabularAgents(
            method, initial_Q, problem.gamma, config.seed, config.runs, config.include_action_values
        )
        self._run_agents = create_checkpoint_runner(
            self.agents, mdp, config.budget_unit, config.report_progress
        )
        self._config = config
        self._method_index = method_index
        self._action_mask = mdp.action_mask
        self._unreported_totals: list[IntervalTotals] = []
        self._previous_action_counts: IntArray | int = 0

    def learn_until(self, target_count: int) -> None:
        self._unreported_totals.append(self._run_agents(target_count))

    def replace_model(self, mdp: CompiledMDP) -> None:
        config = self._config
        resample_start_states(mdp, self.agents.records)
        self._run_agents = create_checkpoint_runner(
            self.agents, mdp, config.budget_unit, config.report_progress
        )

    def emit_snapshots(self, on_snapshot: SnapshotCallback) -> None:
        V, greedy_actions, visit_counts = self.agents.compute_greedy_policy()
        snapshot = Snapshot(
            method_indices=np.array([self._method_index]),
            V=V[:, None],
            visit_counts=visit_counts,
            totals=add_totals(self._unreported_totals),
            action_values=self._collect_action_values() if self._config.include_action_values else None,
            greedy_actions=greedy_actions,
        )
        self._unreported_totals.clear()
        on_snapshot(snapshot)

    def _collect_action_values(self) -> ActionValues:
        total_counts = self.agents.get_action_counts()[:, self._action_mask]
        new_counts = total_counts - self._previous_action_counts
        self._previous_action_counts = total_counts
        return ActionValues(self.agents.get_action_values()[:, self._action_mask], new_counts)
