"""The three kinds of method: incremental prediction, incremental control and batch estimation."""

from typing import NoReturn, Unpack

from stateworth.errors import InputError
from stateworth.methods.base import Method, RuleConfig
from stateworth.methods.construction import MethodMeta
from stateworth.methods.control_learner import ControlLearner
from stateworth.methods.features import FeatureKeywords, parse_features
from stateworth.methods.grid import Sweepable
from stateworth.methods.initial_values import parse_initial_values
from stateworth.methods.learners import ConstantStepLearner, Learner
from stateworth.methods.schedules import ScheduleSpec, parse_schedule
from stateworth.methods.signature import Rule
from stateworth.validation import parse_float

DEFAULT_EPSILON = 0.1


class PredictionMethod(Method, metaclass=MethodMeta):
    """A method that learns the state values of a fixed policy, one step at a time."""

    def learner(self, gamma: float = 0.99, *, actions: object = None, seed: int = 0) -> Learner:
        """Create an online learner, which runs this method inside your own loop.

        Args:
            gamma: The discount factor, from 0 to 1.
            actions: Ignored. Only control methods use it.
            seed: Ignored. Prediction draws no random numbers.

        Raises:
            InputError: If `gamma` is out of range.
        """
        self.check_is_tabular("an online learner")
        gamma = parse_float("gamma", gamma, 0, 1)
        needs_visit_counts = self.step.constant is None or self.rule_config.average
        if self.optional_parameters == ("alpha",) and not needs_visit_counts:
            return ConstantStepLearner(self, gamma)
        return Learner(self, gamma)


class ControlMethod(Method, metaclass=MethodMeta):
    """A method that selects actions and learns action values, one step at a time."""

    is_control = True
    temperature: float | None = None
    ucb: float | None = None

    def __init__(
        self,
        *,
        step: Sweepable[ScheduleSpec] = 0.1,
        epsilon: Sweepable[ScheduleSpec] | None = None,
        temperature: Sweepable[float] | None = None,
        ucb: Sweepable[float] | None = None,
        initial: object = 0,
        label: str | None = None,
        **features: Unpack[FeatureKeywords],
    ) -> None:
        self.temperature = None if temperature is None else parse_float("temperature", temperature, 0)
        self.ucb = None if ucb is None else parse_float("ucb", ucb, 0)
        if self.temperature and self.ucb:
            raise InputError(
                f"temperature={self.temperature:g} and ucb={self.ucb:g} specify different ways to explore. "
                "Give only one."
            )
        if epsilon is None:
            epsilon = DEFAULT_EPSILON if temperature is None and ucb is None else 0
        self.step = parse_schedule("step", step)
        self.epsilon = parse_schedule("epsilon", epsilon)
        self.initial = parse_initial_values(initial)
        self.features = parse_features(features)
        super().__init__(label=label)

    def _create_config(self, rule: Rule) -> RuleConfig:
        """Return the configuration of `rule` with the parameters that every control method has."""
        return RuleConfig(
            rule, self.step, self.epsilon, temperature=self.temperature or 0.0, ucb=self.ucb or 0.0
        )

    def learner(self, gamma: float = 0.99, *, actions: object = None, seed: int = 0) -> ControlLearner:
        """Create an online learner, which runs this method inside your own loop.

        Args:
            gamma: The discount factor, from 0 to 1.
            actions: The number of actions, a list of actions, or a function from a state to its actions.
            seed: The seed for exploration and tie-breaking.

        Raises:
            InputError: If `actions` is missing, or an argument is out of range.
        """
        self.check_is_tabular("an online learner")
        return ControlLearner(self, parse_float("gamma", gamma, 0, 1), actions, seed)


class BatchEstimator(Method, metaclass=MethodMeta):
    """A method that computes values from a whole set of episodes at once, and has no update rule."""

    is_incremental = False

    def learner(self, gamma: float = 0.99, *, actions: object = None, seed: int = 0) -> NoReturn:
        """Raise `InputError`, because a batch estimator cannot learn one step at a time."""
        raise InputError(
            f"{self.name} needs a whole log at once, so it has no online learner. Pass it to estimate."
        )
