"""The input and the output of a learner: its configuration, and snapshots of its estimates."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.engine.rollout import BudgetUnit
from stateworth.engine.tabular.control import IntervalTotals
from stateworth.methods.base import Method
from stateworth.progress import ProgressCallback
lazy from stateworth.engine.linear.feature_maps import FeatureMap


@dataclass(frozen=True, kw_only=True)
class LearnerConfig:
    """The methods to run, and the runs: independent repetitions, each with its own random stream."""

    methods: Sequence[Method]  # all prediction methods, or all control methods
    runs: range  # the run indices, which select the random streams
    seed: int
    budget_unit: BudgetUnit
    budget_size: int  # the episodes or steps of a whole run
    report_progress: ProgressCallback  # receives episodes or steps, summed over runs and methods
    include_action_values: bool = False  # whether snapshots of control methods have `action_values`
    # The features of each linear method, by its index in `methods`.
    feature_maps: Mapping[int, FeatureMap] = field(default_factory=dict)


class ActionValues(NamedTuple):
    """A control method's estimates, by run and state-action pair."""

    Q: FloatArray
    action_counts: IntArray  # how often each action was taken since the previous snapshot


class Snapshot(NamedTuple):
    """The estimates of one or more methods at a checkpoint. A control snapshot has exactly one method.

    A checkpoint is a total of episodes or steps. On a transition model, the arrays may be views of the
    learner's tables, which are valid only until the next call of `learn_until`.
    """

    method_indices: IntArray  # into `LearnerConfig.methods`
    V: FloatArray  # by run, method and state; for control, the maximum action value
    visit_counts: IntArray  # by run and state

    # Control only.
    totals: IntervalTotals | None = None  # since the previous checkpoint
    action_values: ActionValues | None = None
    # Control on a transition model only. By run and state: an index among that state's actions.
    greedy_actions: IntArray | None = None

    # Environments only: the states observed so far, in the order of the state axis.
    observed_states: Sequence[Hashable] = ()
    has_terminated: bool = False  # Control on environments only: whether any episode has terminated so far.


type SnapshotCallback = Callable[[Snapshot], None]


def add_totals(totals: Sequence[IntervalTotals]) -> IntervalTotals:
    """Return the sum of `totals`, which describe consecutive intervals of the same runs."""
    return IntervalTotals._make(np.sum(arrays, axis=0) for arrays in zip(*totals, strict=True))
