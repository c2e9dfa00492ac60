"""The interface that every method has, and the configuration that a learning loop reads from it."""

import inspect
from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import FrozenInstanceError
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

from stateworth.errors import InputError, make_unknown_name_error
from stateworth.methods import migration
from stateworth.methods.exploration import (
    PolicyFunction,
    fill_greedy_policy,
    fill_softmax_policy,
    fill_ucb_policy,
)
from stateworth.methods.initial_values import InitialValues
from stateworth.methods.planning import PlanningConfig
from stateworth.methods.schedules import Schedule
from stateworth.methods.signature import (
    SELECTION_SIGNATURE,
    CustomParameter,
    Rule,
    SelectionFunction,
    get_optional_parameters,
    parse_parameters,
)
lazy from stateworth.methods.features import FeatureSpec

type TargetKind = Literal["td", "mc"]
type OffPolicyEstimator = Literal["model", "importance-sampling", "guarded-model"]

_MAX_SUGGESTION_CANDIDATES = 1000  # Bounds the search for the state label closest to an unknown one.


class RuleConfig(NamedTuple):
    """An update rule and the parameters that a learning loop runs it with. The defaults disable a feature."""

    rule: Rule
    step: Schedule
    epsilon: Schedule = Schedule("epsilon", 0.0)
    n: int = 1
    lambda_: float = 0.0
    max_episode_steps: int = 0
    average: bool = False
    temperature: float = 0.0
    ucb: float = 0.0
    planning: PlanningConfig | None = None  # Its planner takes the place of `rule`.

    # Only for user-defined rules. The `signature` module defines these terms.
    select: SelectionFunction | None = None
    custom_values: tuple[tuple[str, float], ...] = ()  # The name and the value of each custom parameter.
    table_count: int = 0
    table_initial: float | None = None  # None starts each table as a copy of Q.

    @property
    def custom_parameters(self) -> tuple[CustomParameter, ...]:
        """The name and the type of each custom parameter."""
        return tuple((name, type(value).__name__) for name, value in self.custom_values)

    @property
    def parameter_values(self) -> tuple[float, ...]:
        """The value of each custom parameter."""
        return tuple(value for _, value in self.custom_values)

    @property
    def fill_policy(self) -> PolicyFunction:
        """The function that computes the action probabilities, unless there is a `select` function."""
        if self.temperature:
            return fill_softmax_policy
        return fill_ucb_policy if self.ucb else fill_greedy_policy

    @property
    def policy_scale(self) -> float:
        """The parameter of `fill_policy`."""
        return self.temperature or self.ucb

    @property
    def is_epsilon_greedy(self) -> bool:
        """Whether `sample_epsilon_greedy` selects the actions."""
        return not (self.policy_scale or self.select)


class Method:
    """An immutable description of a learning algorithm and its parameters.

    Callers test attributes such as `is_control`, not a method's class. A concrete method derives from
    one of the classes in `families`, and stores each constructor parameter in an attribute of the same name.

    Attributes:
        name: The algorithm's name in text such as "td:step=0.1".
        label: The name of this instance in result tables.
        initial: The initial estimates.
        step: The step size schedule. It is the constant 1 for a method that has no step size.
        features: The features of its linear value function, or None if it learns a table.
        hidden: The number of hidden units of the neural network that learns a game, or None if not given.
        given_parameters: The names of the parameters that the caller passed, such as "step" and "lambda".
    """

    is_control: ClassVar[bool] = False  # Whether it selects actions and learns action values.
    is_user_defined: ClassVar[bool] = False  # Whether its update rule is a user's function.
    is_incremental: ClassVar[bool] = True  # Whether it has an update rule, which learns one step at a time.
    is_log_only: ClassVar[bool] = False  # Whether only `estimate` accepts it.
    requires_termination: ClassVar[bool] = False  # Whether it learns only when an episode ends.
    off_policy_estimator: ClassVar[OffPolicyEstimator | None] = None  # How it evaluates a target policy.

    name: str
    label: str
    initial: InitialValues = 0.0
    step: Schedule = Schedule("step")
    trace: str = "accumulating"
    features: FeatureSpec | None = None
    hidden: int | None = None
    given_parameters: frozenset[str] = frozenset()

    def __init__(self, *, label: str | None = None) -> None:
        """Set `label`, after which `__setattr__` rejects assignments. A subclass must call this last."""
        self.label = label or self.name

    @property
    def batch_targets(self) -> tuple[TargetKind, ...]:
        """The batch estimates that give this method's values on a log. Empty if episode order matters."""
        self.check_is_tabular("a log")
        return ()

    @property
    def is_first_visit(self) -> bool:
        """Whether only the first visit to a state in each episode contributes a return."""
        return False

    @property
    def analytic_curve(self) -> TargetKind | None:
        """The kind of closed-form learning curve: "mc" (first-visit, step 1/n) or "td" (constant step)."""
        return None

    @property
    def rule_config(self) -> RuleConfig:
        """The update rule and its parameters. Defined only if `is_incremental`."""
        raise NotImplementedError

    @property
    def one_step_rule(self) -> Rule:
        """The tabular rule whose target, R + gamma times a next value, the method's linear updates use."""
        return self.rule_config.rule

    @property
    def supports_features(self) -> bool:
        """Whether the method can learn a linear value function."""
        return "features" in inspect.signature(type(self)).parameters and not self.is_user_defined

    @cached_property
    def optional_parameters(self) -> tuple[str, ...]:
        """The optional parameters of the update rule and of any selection function, such as "alpha"."""
        config = self.rule_config
        selection_parameters = parse_parameters(config.select, SELECTION_SIGNATURE) if config.select else ()
        return (*get_optional_parameters(config.rule, self.is_control), *selection_parameters)

    def learner(self, gamma: float = 0.99, *, actions: object = None, seed: int = 0) -> Any:
        """Create an online learner. Each class in `families` defines its type and its arguments."""
        raise NotImplementedError

    def check_has_no_network(self, subject: str) -> None:
        """Raise `InputError` if `hidden` was given. `subject` names what the method is applied to."""
        if self.hidden is not None:
            raise InputError(
                f"In the method {self.label}: hidden={self.hidden} sets the size of the neural network that "
                f"learns a game by self-play, but {subject} is not a game. Omit hidden."
            )

    def check_is_tabular(self, subject: str) -> None:
        """Raise `InputError` unless the method learns a table, which `subject` requires."""
        self.check_has_no_network(subject)
        if self.features is not None:
            raise InputError(
                f"In the method {self.label}: features specifies a linear value function, which compare and "
                f"train can learn, but {subject} requires a tabular method. Omit the feature keys."
            )

    def with_label(self, label: str) -> Self:
        """Return a copy of this method with the given `label`."""
        return self.with_attributes(label=label)

    def with_attributes(self, **attributes: object) -> Self:
        """Return a copy of this method in which `attributes`, which are already parsed, are replaced."""
        modified = copy(self)
        vars(modified).update(attributes)
        return modified

    def get_initial_value(self, state: object) -> float:
        """Return the initial estimate of `state`, which is 0 if `initial` omits it."""
        if isinstance(self.initial, float):
            return self.initial
        return self._initial_by_label.get(str(state), 0.0)

    def get_initial_values(self, states: Sequence[Hashable]) -> list[float]:
        """Return the initial estimate of each of `states`, which must be all the states of a problem.

        Raises:
            InputError: If `initial` is a sequence whose length is not `len(states)`, or has an unknown state.
        """
        if isinstance(self.initial, tuple):
            if len(self.initial) != len(states):
                raise InputError(
                    f"{self.label} has {len(self.initial):,} initial values for {len(states):,} states, "
                    "including terminal states. Give one value for each state, or a mapping from states to "
                    "values."
                )
            return list(self.initial)
        if isinstance(self.initial, dict):
            unknown_labels = self._initial_by_label.keys() - set(map(str, states))
            if unknown_labels:
                candidates = map(str, states[:_MAX_SUGGESTION_CANDIDATES])
                location = f"the initial values of {self.label}"
                raise make_unknown_name_error("state", min(unknown_labels), candidates, location)
        return [self.get_initial_value(state) for state in states]

    @cached_property
    def _initial_by_label(self) -> dict[str, float]:
        """The per-state initial values, keyed by text so that the state 1 matches the label "1"."""
        if isinstance(self.initial, dict):
            return {str(state): value for state, value in self.initial.items()}
        if isinstance(self.initial, tuple):
            return {str(index): value for index, value in enumerate(self.initial)}
        return {}

    def __repr__(self) -> str:
        return f"method({self.label!r})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._get_parameters() == self._get_parameters()

    def __hash__(self) -> int:
        return hash((type(self), self.label))

    def __setattr__(self, name: str, value: object) -> None:
        if "label" in vars(self):
            raise FrozenInstanceError(f"Cannot assign to {name!r}: a method is immutable.")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        raise FrozenInstanceError(f"Cannot delete {name!r}: a method is immutable.")

    def __getstate__(self) -> dict[str, object]:
        return {**self._get_parameters(), "given_parameters": self.given_parameters}

    def _get_parameters(self) -> dict[str, object]:
        """Return the name and the parsed constructor parameters, without any cached attribute."""
        names = ("name", *inspect.signature(type(self)).parameters)
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, object]) -> None:
        migration.restore_method(self, state)
