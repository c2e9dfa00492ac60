"""The methods that estimate state values: their parameters, defaults and capabilities."""

from collections.abc import Mapping
from typing import Unpack

from stateworth.errors import InputError
from stateworth.methods import prediction
from stateworth.methods.base import RuleConfig, TargetKind
from stateworth.methods.families import BatchEstimator, PredictionMethod
from stateworth.methods.features import FeatureKeywords, parse_features
from stateworth.methods.grid import Sweepable
from stateworth.methods.initial_values import parse_initial_values
from stateworth.methods.parameters import (
    parse_hidden,
    parse_n_and_lambda,
    parse_trace,
    parse_visits,
    select_multi_step_rule,
)
from stateworth.methods.schedules import ScheduleSpec, parse_schedule
from stateworth.methods.signature import Rule
from stateworth.methods.user_rules import get_custom_defaults, parse_custom_values
from stateworth.validation import parse_bool

_SAMPLE_MEAN_STEP = parse_schedule("step", "1/n")


class MonteCarlo(PredictionMethod):
    """Monte Carlo prediction (Sutton and Barto, section 5.1), whose target is the return G.

    A list of values for any parameter except `initial` creates a parameter sweep, which `compare` accepts.

    Args:
        visits: "first" uses the return after the first visit in each episode, and "every" after all visits.
        step: The step size: a number from 0 to 1, a formula such as "1/n" or "n^-0.7", or a function of n,
            where n counts the updates of the state. "1/n" gives the sample mean of the returns.
        initial: The initial estimate: a number, a mapping from states to values, a sequence with a value for
            each state, or a result or table with the columns "state" and "value".
        hidden: The number of hidden units of the neural network that learns a game. Only for games.
        label: The name in result tables. The default is the method's name and the arguments given.
        features: The keys of a linear value function: `features` ("tiles", "fourier", "aggregate", a matrix
            or a function), `tilings`, `tiles`, `order`, `groups` and `anneal`. By default it learns a table.

    Raises:
        InputError: If a parameter is unknown or a value is invalid.
    """

    name = "mc"
    requires_termination = True

    def __init__(
        self,
        *,
        visits: Sweepable[str] = "first",
        step: Sweepable[ScheduleSpec] = "1/n",
        initial: object = 0,
        hidden: Sweepable[int] | None = None,
        label: str | None = None,
        **features: Unpack[FeatureKeywords],
    ) -> None:
        self.visits = parse_visits(visits)
        self.step = parse_schedule("step", step)
        self.initial = parse_initial_values(initial)
        self.hidden = parse_hidden(hidden)
        self.features = parse_features(features)
        super().__init__(label=label)

    @property
    def rule_config(self) -> RuleConfig:
        return RuleConfig(prediction.MONTE_CARLO_RULES[self.visits], self.step)

    @property
    def is_first_visit(self) -> bool:
        return self.visits == "first"

    @property
    def is_sample_mean(self) -> bool:
        """Whether the step size is 1/n, so that each estimate is the mean of the returns."""
        return self.step == _SAMPLE_MEAN_STEP

    @property
    def batch_targets(self) -> tuple[TargetKind, ...]:
        self.check_is_tabular("a log")
        return ("mc",) if self.is_sample_mean else ()

    @property
    def analytic_curve(self) -> TargetKind | None:
        return "mc" if self.is_first_visit and self.is_sample_mean and not self.features else None

    @property
    def one_step_rule(self) -> Rule:
        return prediction.td0


class TD(PredictionMethod):
    """Temporal-difference prediction: TD(0), n-step TD or TD(lambda) (Sutton and Barto, chapters 6, 7, 12).

    A list of values for any parameter except `initial` creates a parameter sweep, which `compare` accepts.

    Args:
        step: The step size: a number from 0 to 1, a formula such as "1/n" or "n^-0.7", or a function of n,
            where n counts the updates of the state.
        initial: The initial estimate: a number, a mapping from states to values, a sequence with a value for
            each state, or a result or table with the columns "state" and "value".
        n: The number of rewards in the n-step return. With n=1, the target is R + gamma V(S').
        lambda_: The trace decay parameter, from 0 to 1. It cannot be combined with `n` above 1.
        trace: "accumulating", "replacing" or "true-online". Requires `lambda_`.
        average: Whether to report the mean of a state's estimates after each of its visits (Polyak-Ruppert
            averaging) in place of the latest estimate.
        hidden: The number of hidden units of the neural network that learns a game. Only for games.
        label: The name in result tables. The default is the method's name and the arguments given.
        features: The keys of a linear value function: `features` ("tiles", "fourier", "aggregate", a matrix
            or a function), `tilings`, `tiles`, `order`, `groups` and `anneal`. By default it learns a table.

    Raises:
        InputError: If a parameter is unknown or a value is invalid.
    """

    name = "td"

    def __init__(
        self,
        *,
        step: Sweepable[ScheduleSpec] = "n^-0.7",
        initial: object = 0,
        n: Sweepable[int] = 1,
        lambda_: Sweepable[float] = 0,
        trace: Sweepable[str] = "accumulating",
        average: Sweepable[bool] = False,
        hidden: Sweepable[int] | None = None,
        label: str | None = None,
        **features: Unpack[FeatureKeywords],
    ) -> None:
        self.step = parse_schedule("step", step)
        self.initial = parse_initial_values(initial)
        self.n, self.lambda_ = parse_n_and_lambda(n, lambda_)
        self.trace = parse_trace(trace)
        self.average = parse_bool("average", average)
        self.hidden = parse_hidden(hidden)
        self.features = parse_features(features)
        if self.average and self.features:
            raise InputError("average applies only to a table. Omit it, or omit the feature keys.")
        super().__init__(label=label)

    @property
    def rule_config(self) -> RuleConfig:
        rule = select_multi_step_rule(self.n, self.lambda_, self.trace) or prediction.td0
        return RuleConfig(rule, self.step, n=self.n, lambda_=self.lambda_, average=self.average)

    @property
    def analytic_curve(self) -> TargetKind | None:
        is_plain_td0 = self.n == 1 and self.lambda_ == 0 and not (self.average or self.features)
        return "td" if is_plain_td0 and self.step.constant is not None else None

    @property
    def one_step_rule(self) -> Rule:
        return prediction.td0


class BatchMonteCarlo(PredictionMethod):
    """The fixed point of batch Monte Carlo (Sutton and Barto, section 6.3): the mean return over all visits.

    A mean can be updated incrementally, so unlike batch TD this method has an online learner.

    Args:
        initial: The initial estimate: a number, a mapping from states to values, a sequence with a value for
            each state, or a result or table with the columns "state" and "value".
        label: The name in result tables. The default is the method's name and the arguments given.

    Raises:
        InputError: If a parameter is unknown or a value is invalid.
    """

    name = "batch-mc"
    requires_termination = True
    step = _SAMPLE_MEAN_STEP

    def __init__(self, *, initial: object = 0, label: str | None = None) -> None:
        self.initial = parse_initial_values(initial)
        super().__init__(label=label)

    @property
    def rule_config(self) -> RuleConfig:
        return RuleConfig(prediction.every_visit_mc, self.step)

    @property
    def batch_targets(self) -> tuple[TargetKind, ...]:
        return ("mc",)


class PredictionRule(PredictionMethod):
    """Prediction with a user-defined update rule.

    A list of values for any parameter except `initial` creates a parameter sweep, which `compare` accepts.

    Args:
        function: A plain function of `V, S, R, S_next, discount` that updates V in place. It may also declare
            the parameters `alpha`, `ended` and `memory`. The function's name becomes the method's name.
        step: The step size: a number from 0 to 1, a formula such as "1/n" or "n^-0.7", or a function of n,
            where n counts the updates of the state.
        initial: The initial estimate: a number, a mapping from states to values, a sequence with a value for
            each state, or a result or table with the columns "state" and "value".
        n: A positive integer that the rule can read as `memory.n`.
        lambda_: A number from 0 to 1 that the rule can read as `memory.lambda_`. Requires `n` to be 1.
        average: Whether to report the mean of a state's estimates after each of its visits (Polyak-Ruppert
            averaging) in place of the latest estimate.
        label: The name in result tables. The default is the method's name and the arguments given.
        parameters: Values for the rule's custom parameters, which are those that have a default number.

    Raises:
        InputError: If `function` is not a valid rule, a parameter is unknown or a value is invalid.
    """

    name = "prediction-rule"
    is_user_defined = True
    parameters: Mapping[str, float] = frozendict()  # The default for a pickle that lacks the attribute.

    def __init__(
        self,
        function: Rule,
        /,
        *,
        step: Sweepable[ScheduleSpec] = "n^-0.7",
        initial: object = 0,
        n: Sweepable[int] = 1,
        lambda_: Sweepable[float] = 0,
        average: Sweepable[bool] = False,
        label: str | None = None,
        **parameters: Sweepable[float],
    ) -> None:
        self.function = function
        self.name = function.__name__
        self.parameters = parse_custom_values(get_custom_defaults(function, is_control=False), parameters)
        self.step = parse_schedule("step", step)
        self.initial = parse_initial_values(initial)
        self.n, self.lambda_ = parse_n_and_lambda(n, lambda_)
        self.average = parse_bool("average", average)
        super().__init__(label=label)

    @property
    def rule_config(self) -> RuleConfig:
        return RuleConfig(
            self.function,
            self.step,
            n=self.n,
            lambda_=self.lambda_,
            average=self.average,
            custom_values=tuple(self.parameters.items()),
        )


class BatchTD(BatchEstimator):
    """The fixed point of batch TD(0) (Sutton and Barto, section 6.3): the certainty-equivalence estimate.

    The estimates solve the Bellman equation of the maximum-likelihood model of the episodes.
    With `features`, the method is least-squares TD (LSTD, section 9.8).

    Args:
        initial: The initial estimate: a number, a mapping from states to values, a sequence with a value for
            each state, or a result or table with the columns "state" and "value".
        label: The name in result tables. The default is the method's name and the arguments given.
        features: The keys of a linear value function: `features` ("tiles", "fourier", "aggregate", a matrix
            or a function), `tilings`, `tiles`, `order`, `groups` and `anneal`. By default it learns a table.

    Raises:
        InputError: If a parameter is unknown or a value is invalid.
    """

    name = "batch-td"
    off_policy_estimator = "model"

    def __init__(
        self, *, initial: object = 0, label: str | None = None, **features: Unpack[FeatureKeywords]
    ) -> None:
        self.initial = parse_initial_values(initial)
        self.features = parse_features(features)
        super().__init__(label=label)

    @property
    def batch_targets(self) -> tuple[TargetKind, ...]:
        self.check_is_tabular("a log")
        return ("td",)


class Auto(BatchEstimator):
    """A weighted combination of batch TD and batch Monte Carlo, for logs only.

    It favors batch TD where the log is consistent with the Markov property, and Monte Carlo elsewhere.

    Args:
        label: The name in result tables. The default is "auto".
    """

    name = "auto"
    is_log_only = True
    off_policy_estimator = "guarded-model"

    @property
    def batch_targets(self) -> tuple[TargetKind, ...]:
        return ("td", "mc")


class WeightedImportanceSampling(BatchEstimator):
    """Off-policy evaluation by weighted importance sampling (Sutton and Barto, section 5.5), for logs only.

    Args:
        label: The name in result tables. The default is "wis".
    """

    name = "wis"
    is_log_only = True
    off_policy_estimator = "importance-sampling"
