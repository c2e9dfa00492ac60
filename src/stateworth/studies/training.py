"""Training of a policy, with a second attempt if the first policy does not terminate.

The budget is the number of episodes or steps to train for. A finding is a diagnostic attached to the result.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np
import polars as pl

from stateworth import limits
from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.engine.learner_records import LearnerConfig
from stateworth.engine.tabular.agents import TabularAgents
from stateworth.errors import InputError
from stateworth.messages import format_argument
from stateworth.methods.base import Method
from stateworth.progress import ProgressCallback
from stateworth.results.base import Finding
from stateworth.studies.budget import Budget
lazy from stateworth.engine.linear.feature_maps import FeatureMap
lazy from stateworth.results.linear_policy import LinearActionValues

DEFAULT_METHOD = "q-learning:step=n^-0.65,epsilon=0.3"

_RETRAINING_GAMMA = 0.999  # Replaces gamma 1 if the greedy policy does not terminate.

# A policy is suboptimal if its value is below the optimum by more than the sum of these tolerances.
_RELATIVE_TOLERANCE = 0.01
_ABSOLUTE_TOLERANCE = 1e-7


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The options of one training run."""

    method: Method
    budget: Budget
    seed: int
    uses_defaults: bool  # whether the user chose neither the method nor the budget, which allows planning
    by_action: bool

    def make_learner_config(
        self, report_progress: ProgressCallback, features: FeatureMap | None = None
    ) -> LearnerConfig:
        """Return the `LearnerConfig` for a single run. A linear method requires its `features`."""
        method = self.method
        if method.features and method.features.anneal is None:  # Only the final weights matter in training.
            method = method.with_attributes(features=replace(method.features, anneal=True))
        return LearnerConfig(
            methods=[method],
            feature_maps={} if features is None else {0: features},
            runs=range(1),
            seed=self.seed,
            budget_unit=self.budget.unit,
            budget_size=self.budget.size,
            report_progress=report_progress,
            include_action_values=self.by_action,
        )


class LearnedValues(NamedTuple):
    """The estimates of one run, and their greedy policy."""

    label: str  # the name of the method that produced them
    Q: FloatArray  # by state and action index; NaN if the action was never taken, or was not counted
    V: FloatArray  # per state; NaN if it was never visited
    greedy_actions: IntArray  # per state: an action index


class ValueEstimate(NamedTuple):
    """An expected return and its confidence interval. The fields are the columns of `Policy.overall`."""

    value: float
    low: float
    high: float


class TrainingResult(NamedTuple):
    """A greedy policy and its evaluation."""

    label: str  # the name of the method that produced the policy
    table: pl.DataFrame  # see `build_policy_table`
    overall: pl.DataFrame  # one row: value, and also low and high if it is an estimate
    episode_return: pl.DataFrame  # like `overall`, for the undiscounted return up to the time limit
    value: float  # the expected return from the initial state; NaN if it is undefined
    is_terminating: bool
    summary: tuple[str, ...]
    findings: tuple[Finding, ...]
    model: LinearActionValues | None = None  # For continuous states. `table` is then an evaluation episode.


class Trainer(Protocol):
    """Learns a policy on a training problem, and evaluates it on the problem that the user specified.

    The training problem starts as the user's problem. `with_training_gamma` returns a copy of the trainer
    in which only the training problem differs.
    """

    @property
    def gamma(self) -> float:
        """The discount under which policies are evaluated."""

    @property
    def default_method(self) -> Method:
        """The method to use if the user gives none."""

    @property
    def default_step_count(self) -> int:
        """The budget to use if the user gives none."""

    @property
    def optimal_value(self) -> float:
        """The optimal expected return from the initial state, or NaN if it is unknown or unbounded."""

    def train_once(self, config: TrainingConfig) -> TrainingResult:
        """Execute one run, and evaluate its greedy policy. Raise `InputError` if the values diverge."""

    def with_training_gamma(self, gamma: float) -> Self:
        """Return a trainer that learns with the discount `gamma`."""


def train_policy(trainer: Trainer, config: TrainingConfig) -> TrainingResult:
    """Train a policy, retrain it if it does not terminate, and compare it with the optimum.

    Raises:
        InputError: If the action values diverge.
    """
    result = trainer.train_once(config)
    if not result.is_terminating and trainer.gamma == 1:
        result = _retrain_with_discount(trainer, config, result)
    return _add_optimality_report(result, trainer.optimal_value, config.budget)


def extract_learned_values(
    agents: TabularAgents, rows: IntArray, is_available: BoolArray, config: TrainingConfig
) -> LearnedValues:
    """Return the estimates of the single run of `agents`.

    Args:
        agents: The trained agents.
        rows: The states to extract, as indices into the agents' tables.
        is_available: By item of `rows` and action index: whether the state has the action.
        config: The options of the run.

    Raises:
        InputError: If any |Q| is NaN or at least `limits.DIVERGENCE_THRESHOLD`.
    """
    label = config.method.label
    Q = agents.get_action_values()[0, rows]
    if not (np.abs(Q[is_available]) < limits.DIVERGENCE_THRESHOLD).all():
        raise make_divergence_error(config.method)
    V, greedy_actions, visit_counts = (array[0, rows] for array in agents.compute_greedy_policy())
    is_taken = agents.get_action_counts()[0, rows] > 0 if config.by_action else False
    return LearnedValues(
        label, np.where(is_taken, Q, np.nan), np.where(visit_counts, V, np.nan), greedy_actions
    )


def make_divergence_error(method: Method) -> InputError:
    """Return the error for a training run of `method` whose action values diverged."""
    return InputError(
        f"The action values of {method.label} diverged, so there is no policy. Use a smaller step size."
    )


def build_policy_table(
    values: LearnedValues,
    states: pl.Series,
    pair_actions: pl.Series,
    is_available: BoolArray,
    by_action: bool,
) -> pl.DataFrame:
    """Return the table of `Policy`: the greedy action of each state or, with `by_action`, all its actions.

    Args:
        values: The estimates.
        states: The label of each state.
        pair_actions: The action label of each true entry of `is_available`, in row-major order.
        is_available: By state and action index: whether the state has the action.
        by_action: Whether to add the other actions, and the column "probability" of the greedy policy.
    """
    state_indices, action_indices = np.nonzero(is_available)
    is_greedy = action_indices == values.greedy_actions[state_indices]
    if by_action:
        columns = {"value": values.Q[is_available], "probability": is_greedy.astype(float)}
    else:
        state_indices, pair_actions = state_indices[is_greedy], pair_actions.filter(is_greedy)
        columns = {"value": values.V[state_indices]}
    return pl.DataFrame(
        {"state": states.gather(state_indices), "action": pair_actions, **columns}, nan_to_null=True
    )


def is_suboptimal(value: float, optimal_value: float) -> bool:
    """Return whether `optimal_value` is known, and `value` is NaN or lower by more than the tolerance."""
    if np.isnan(optimal_value):
        return False
    tolerance = _RELATIVE_TOLERANCE * abs(optimal_value) + _ABSOLUTE_TOLERANCE
    return not optimal_value - value <= tolerance


def _retrain_with_discount(
    trainer: Trainer, config: TrainingConfig, first_result: TrainingResult
) -> TrainingResult:
    """Retrain with `_RETRAINING_GAMMA`. Return `first_result` if the new policy does not terminate.

    At gamma 1, an action that stays in a zero-reward cycle has the same value as an action that leaves it.
    A discount breaks that tie.
    """
    result = trainer.with_training_gamma(_RETRAINING_GAMMA).train_once(config)
    if not result.is_terminating:
        return first_result
    finding = Finding(
        "discounted",
        "With `gamma=1` the greedy policy did not terminate, so it was trained again with "
        f"{format_argument('gamma', _RETRAINING_GAMMA)}.",
        "The value of each state in the table includes that discount. The overall value does not.",
    )
    return result._replace(findings=(finding, *result.findings))


def _add_optimality_report(result: TrainingResult, optimal_value: float, budget: Budget) -> TrainingResult:
    if np.isnan(optimal_value):
        return result
    result = result._replace(summary=(*result.summary, f"The optimal value is {optimal_value:.6g}."))
    if np.isnan(result.value) or not is_suboptimal(result.value, optimal_value):
        return result
    finding = Finding(
        "not-optimal",
        f"The policy's value is {optimal_value - result.value:.3g} below the optimal value.",
        f"Increase `{budget.unit}`, or use solve with `optimal=True`.",
    )
    return result._replace(findings=(*result.findings, finding))
