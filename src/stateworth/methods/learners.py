"""Online learners, which run an update rule in plain Python, on any hashable states, in the caller's loop.

An attribute lookup or a function call costs about as much as an update. The learners therefore precompute
their method's rule and schedules, and validate arguments only after an exception (see `step_validation`).
Rewards are converted to `float`, because a float32 reward would reduce the values to single precision.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

lazy import polars as pl

from stateworth.methods import migration
from stateworth.methods.base import Method
from stateworth.methods.dictionaries import (
    KeyDefaultDict,
    create_memory,
    get_pending_update,
)
from stateworth.methods.schedules import evaluate_schedule
from stateworth.methods.signature import adapt_to_full_signature
from stateworth.methods.step_validation import ARGUMENT_ERRORS, make_reward_error, validate_step_arguments

# Comparing a reward with these constants is faster than calling `math.isfinite`.
NEGATIVE_INFINITY = -math.inf
INFINITY = math.inf

# These attributes may hold generated functions, which cannot be pickled. `_precompute_attributes` sets them.
_FUNCTION_ATTRIBUTES = ("_rule", "_terminal_rule", "_select", "_config")


class OnlineLearner:
    """The base of the online learners, which can be copied and pickled.

    Attributes:
        method: The method that the learner runs.
        gamma: The discount factor.
    """

    def __init__(self, method: Method, gamma: float) -> None:
        self.method = method
        self.gamma = gamma
        self._precompute_attributes()

    def _precompute_attributes(self) -> None:
        config = self.method.rule_config
        self._step_schedule = config.step.to_table()[:]  # Slicing gives a plain tuple, which unpacks faster.
        # None makes `Learner.update` count visits, which averaging needs even with a constant step size.
        self._constant_step = None if config.average else config.step.constant
        self._needs_only_alpha = self.method.optional_parameters == ("alpha",)
        self._parameter_values = config.parameter_values
        if self._needs_only_alpha:
            self._rule = config.rule
        else:
            self._rule = adapt_to_full_signature(
                config.rule, self.method.is_control, config.custom_parameters
            )
        # A built-in rule multiplies the next value by `discount`, so any state can stand for a terminal one.
        self._terminal_rule = self._apply_terminal_rule if self.method.is_user_defined else self._rule

    def _apply_terminal_rule(self, *arguments: object) -> None:
        """Call the rule for a terminating step, with a next state whose value is 0 in place of S_next."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in _FUNCTION_ATTRIBUTES}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(migration.migrate_attributes("OnlineLearner", state))
        self._precompute_attributes()


class Learner(OnlineLearner):
    """An online learner of state values. `PredictionMethod.learner` creates it."""

    def __init__(self, method: Method, gamma: float) -> None:
        super().__init__(method, gamma)
        self._V: dict[Hashable, float]
        if isinstance(method.initial, float):
            self._V = defaultdict(partial(float, method.initial))  # Faster than a KeyDefaultDict.
        else:
            self._V = KeyDefaultDict(method.get_initial_value)
        self._visit_counts: dict[Hashable, int] = defaultdict(int)
        # For averaging: the sum of each state's estimates after its visits, excluding the latest visit.
        self._value_sums: dict[Hashable, float] | None = None
        if method.rule_config.average:
            self._value_sums = defaultdict(float)
        self._memory = create_memory(method.rule_config, gamma)

    def update(
        self,
        state: Hashable,
        reward: float,
        next_state: Hashable,
        terminated: bool = False,
        truncated: bool = False,
    ) -> None:
        """Update the estimates with one step.

        Args:
            state: The state before the step.
            reward: The reward of the step.
            next_state: The state after the step. None implies `terminated`.
            terminated: Whether `next_state` is terminal.
            truncated: Whether the episode stops here in a non-terminal state, as at a time limit.

        Raises:
            InputError: If a state is not hashable, or `reward` is not a finite number.
        """
        try:
            if not NEGATIVE_INFINITY < reward < INFINITY:
                raise make_reward_error(state, reward)
            reward = float(reward)
            alpha = self._constant_step
            if alpha is None:
                self._visit_counts[state] = visit_count = self._visit_counts[state] + 1
                alpha = evaluate_schedule(self._step_schedule, visit_count)
                if self._value_sums is not None and visit_count > 1:
                    self._value_sums[state] += self._V[state]
            if terminated or next_state is None:
                rule = self._terminal_rule
                S_next, discount, ended = state, 0.0, True
            else:
                rule = self._rule
                S_next, discount, ended = next_state, self.gamma, truncated
            if self._needs_only_alpha:
                rule(self._V, state, reward, S_next, discount, alpha)
            else:
                rule(
                    self._V,
                    state,
                    reward,
                    S_next,
                    discount,
                    alpha,
                    ended,
                    self._memory,
                    self._parameter_values,
                )
        except ARGUMENT_ERRORS:
            validate_step_arguments([state, next_state], reward, terminated=terminated, truncated=truncated)
            raise

    def _apply_terminal_rule(self, *arguments: object) -> None:
        V, S, R, _, *remaining = arguments
        self._V[S] += 0.0  # Lists S in `values`, even if the rule defers its update.
        self._V[None] = 0.0
        try:
            self._rule(V, S, R, None, *remaining)
        finally:
            self._V.pop(None, None)

    def value(self, state: Hashable) -> float:
        """Return the current estimate of `state`, or its initial value if it has not been seen."""
        try:
            if state not in self._V:
                return self.method.get_initial_value(state)
        except ARGUMENT_ERRORS:
            validate_step_arguments([state])
            raise
        latest_value = self._V[state] + get_pending_update(self._memory, state)
        if self._value_sums is None:
            return latest_value
        return (self._value_sums[state] + latest_value) / max(self._visit_counts[state], 1)

    @property
    def values(self) -> dict[Hashable, float]:
        """The current estimate of each state seen so far."""
        return {state: self.value(state) for state in self._V}

    @property
    def table(self) -> pl.DataFrame:
        """The current estimates, with the columns "state" and "value"."""
        values = self.values
        return build_value_table({"state": list(values)}, list(values.values()))


class ConstantStepLearner(Learner):
    """A faster `Learner` for a rule that needs only a constant step size: no visit counts and no memory."""

    def update(
        self,
        state: Hashable,
        reward: float,
        next_state: Hashable,
        terminated: bool = False,
        truncated: bool = False,
    ) -> None:
        """Update the estimates with one step. See `Learner.update` for the arguments."""
        try:
            if not NEGATIVE_INFINITY < reward < INFINITY:
                raise make_reward_error(state, reward)
            reward = float(reward)
            if terminated or next_state is None:
                rule = self._terminal_rule
                rule(self._V, state, reward, state, 0.0, self._constant_step)
            else:
                rule = self._rule
                rule(self._V, state, reward, next_state, self.gamma, self._constant_step)
        except ARGUMENT_ERRORS:
            validate_step_arguments([state, next_state], reward, terminated=terminated)
            raise


def build_value_table(label_columns: dict[str, Sequence[object]], values: list[float]) -> pl.DataFrame:
    """Return `label_columns` and a "value" column. A label column is text unless it has only integers."""
    columns = {
        name: labels if set(map(type, labels)) <= {int} else [str(label) for label in labels]
        for name, labels in label_columns.items()
    }
    return pl.DataFrame({**columns, "value": pl.Series(values, dtype=pl.Float64)})


def __getattr__(name: str) -> type:
    return migration.resolve_renamed_class(__name__, name)
