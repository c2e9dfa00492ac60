"""The methods that learn action values: their parameters, defaults and capabilities."""

from typing import Unpack

from stateworth.methods import control, prediction
from stateworth.methods.base import RuleConfig
from stateworth.methods.families import ControlMethod
from stateworth.methods.features import FeatureKeywords
from stateworth.methods.grid import Sweepable
from stateworth.methods.parameters import (
    parse_lambda,
    parse_n_and_lambda,
    parse_trace,
    parse_visits,
    select_multi_step_rule,
)
from stateworth.methods.schedules import ScheduleSpec
from stateworth.methods.signature import Rule
from stateworth.validation import parse_int


class Sarsa(ControlMethod):
    """On-policy TD control: Sarsa, n-step Sarsa or Sarsa(lambda) (Sutton and Barto, sections 6.4, 7.2, 12.7).

    A list of values for any parameter except `initial` creates a parameter sweep, which `compare` accepts.

    Args:
        step: The step size: a number from 0 to 1, a formula such as "1/n" or "n^-0.7", or a function of n,
            where n counts the updates of the state-action pair.
        epsilon: The probability of a uniformly random action: like `step`, with n counting state visits, or
            a function of `episode`. The default is 0.1, or 0 with `temperature` or `ucb`.
        temperature: Selects actions with probabilities proportional to exp(Q(S, a) / temperature).
        ucb: Selects the action that maximizes Q(S, a) + ucb sqrt(ln N(S) / N(S, a)).
        initial: The initial action value: a number, or per-state values as for `TD`.
        n: The number of rewards in the n-step return. With n=1, the target is R + gamma Q(S', A').
        lambda_: The trace decay parameter, from 0 to 1. It cannot be combined with `n` above 1.
        trace: "accumulating", "replacing" or "true-online". Requires `lambda_`.
        label: The name in result tables. The default is the method's name and the arguments given.
        features: The keys of a linear value function: `features` ("tiles", "fourier", "aggregate", a matrix
            or a function), `tilings`, `tiles`, `order`, `groups` and `anneal`. By default it learns a table.

    Raises:
        InputError: If a parameter is unknown or a value is invalid.
    """

    name = "sarsa"

    def __init__(
        self,
        *,
        step: Sweepable[ScheduleSpec] = 0.1,
        epsilon: Sweepable[ScheduleSpec] | None = None,
        temperature: Sweepable[float] | None = None,
        ucb: Sweepable[float] | None = None,
        initial: object = 0,
        n: Sweepable[int] = 1,
        lambda_: Sweepable[float] = 0,
        trace: Sweepable[str] = "accumulating",
        label: str | None = None,
        **features: Unpack[FeatureKeywords],
    ) -> None:
        self.n, self.lambda_ = parse_n_and_lambda(n, lambda_)
        self.trace = parse_trace(trace)
        super().__init__(
            step=step, epsilon=epsilon, temperature=temperature, ucb=ucb, initial=initial, label=label,
            **features,
        )  # fmt: skip

    @property
    def rule_config(self) -> RuleConfig:
        multi_step_rule = select_multi_step_rule(self.n, self.lambda_, self.trace)
        rule = control.build_on_policy_rule(multi_step_rule) if multi_step_rule else control.sarsa
        return self._create_config(rule)._replace(n=self.n, lambda_=self.lambda_)

    @property
    def one_step_rule(self) -> Rule:
        return control.sarsa


class ExpectedSarsa(ControlMethod):
    """Expected Sarsa (Sutton and Barto, section 6.6), whose target is R + gamma E[Q(S', A')].

    A list of values for any parameter except `initial` creates a parameter sweep, which `compare` accepts.

    Args:
        step: The step size: a number from 0 to 1, a formula such as "1/n" or "n^-0.7", or a function of n,
            where n counts the updates of the state-action pair.
        epsilon: The probability of a uniformly random action: like `step`, with n counting state visits, or
            a function of `episode`. The default is 0.1, or 0 with `temperature` or `ucb`.
        temperature: Selects actions with probabilities proportional to exp(Q(S, a) / temperature).
        ucb: Selects the action that maximizes Q(S, a) + ucb sqrt(ln N(S) / N(S, a)).
        initial: The initial action value: a number, or per-state values as for `TD`.
        label: The name in result tables. The default is the method's name and the arguments given.
        features: The keys of a linear value function: `features` ("tiles", "fourier", "aggregate", a matrix
            or a function), `tilings`, `tiles`, `order`, `groups` and `anneal`. By default it learns a table.

    Raises:
        InputError: If a parameter is unknown or a value is invalid.
    """

    name = "expected-sarsa"

    @property
    def rule_config(self) -> RuleConfig:
        is_epsilon_greedy = not (self.temperature or self.ucb)
        return self._create_config(
            control.expected_sarsa if is_epsilon_greedy else control.general_expected_sarsa
        )


class QLearning(ControlMethod):
    """Off-policy TD control: Q-learning or Watkins's Q(lambda) (Sutton and Barto, sections 6.5 and 12.10).

    A list of values for any parameter except `initial` creates a parameter sweep, which `compare` accepts.

    Args:
        step: The step size: a number from 0 to 1, a formula such as "1/n" or "n^-0.7", or a function of n,
            where n counts the updates of the state-action pair.
        epsilon: The probability of a uniformly random action: like `step`, with n counting state visits, or
            a function of `episode`. The default is 0.1, or 0 with `temperature` or `ucb`.
        temperature: Selects actions with probabilities proportional to exp(Q(S, a) / temperature).
        ucb: Selects the action that maximizes Q(S, a) + ucb sqrt(ln N(S) / N(S, a)).
        initial: The initial action value: a number, or per-state values as for `TD`.
        lambda_: The trace decay parameter, from 0 to 1. With 0, the target is R + gamma max_a Q(S', a).
        trace: "accumulating", "replacing" or "true-online". Requires `lambda_`.
        label: The name in result tables. The default is the method's name and the arguments given.
        features: The keys of a linear value function: `features` ("tiles", "fourier", "aggregate", a matrix
            or a function), `tilings`, `tiles`, `order`, `groups` and `anneal`. By default it learns a table.

    Raises:
        InputError: If a parameter is unknown or a value is invalid.
    """

    name = "q-learning"

    def __init__(
        self,
        *,
        step: Sweepable[ScheduleSpec] = 0.1,
        epsilon: Sweepable[ScheduleSpec] | None = None,
        temperature: Sweepable[float] | None = None,
        ucb: Sweepable[float] | None = None,
        initial: object = 0,
        lambda_: Sweepable[float] = 0,
        trace: Sweepable[str] = "accumulating",
        label: str | None = None,
        **features: Unpack[FeatureKeywords],
    ) -> None:
        self.lambda_ = parse_lambda(lambda_)
        self.trace = parse_trace(trace)
        super().__init__(
            step=step, epsilon=epsilon, temperature=temperature, ucb=ucb, initial=initial, label=label,
            **features,
        )  # fmt: skip

    @property
    def rule_config(self) -> RuleConfig:
        if not self.lambda_:
            return self._create_config(control.q_learning)
        rule = control.build_watkins_rule(prediction.TD_LAMBDA_RULES[self.trace])
        return self._create_config(rule)._replace(lambda_=self.lambda_)

    @property
    def one_step_rule(self) -> Rule:
        return control.q_learning


class DoubleQ(ControlMethod):
    """Double Q-learning (Sutton and Barto, section 6.7), which avoids the maximization bias of Q-learning.

    It learns two tables of action values, Q1 and Q2. Action selection and results use (Q1 + Q2) / 2.
    A list of values for any parameter except `initial` creates a parameter sweep, which `compare` accepts.

    Args:
        step: The step size: a number from 0 to 1, a formula such as "1/n" or "n^-0.7", or a function of n,
            where n counts the updates of the state-action pair.
        epsilon: The probability of a uniformly random action: like `step`, with n counting state visits, or
            a function of `episode`. The default is 0.1, or 0 with `temperature` or `ucb`.
        temperature: Selects actions with probabilities proportional to exp(Q(S, a) / temperature).
        ucb: Selects the action that maximizes Q(S, a) + ucb sqrt(ln N(S) / N(S, a)).
        initial: The initial action value: a number, or per-state values as for `TD`.
        label: The name in result tables. The default is the method's name and the arguments given.
        features: The keys of a linear value function: `features` ("tiles", "fourier", "aggregate", a matrix
            or a function), `tilings`, `tiles`, `order`, `groups` and `anneal`. By default it learns a table.

    Raises:
        InputError: If a parameter is unknown or a value is invalid.
    """

    name = "double-q"

    @property
    def rule_config(self) -> RuleConfig:
        return self._create_config(control.double_q)


class MonteCarloControl(ControlMethod):
    """On-policy Monte Carlo control (Sutton and Barto, section 5.4), whose target is the return G.

    A list of values for any parameter except `initial` creates a parameter sweep, which `compare` accepts.

    Args:
        step: The step size: a number from 0 to 1, a formula such as "1/n" or "n^-0.7", or a function of n,
            where n counts the updates of the state-action pair.
        epsilon: The probability of a uniformly random action: like `step`, with n counting state visits, or
            a function of `episode`. The default is 0.1, or 0 with `temperature` or `ucb`.
        temperature: Selects actions with probabilities proportional to exp(Q(S, a) / temperature).
        ucb: Selects the action that maximizes Q(S, a) + ucb sqrt(ln N(S) / N(S, a)).
        initial: The initial action value: a number, or per-state values as for `TD`.
        visits: "first" uses the return after the first visit in each episode, and "every" after all visits.
        patience: The maximum number of steps between updates. After that many steps of one episode, the
            method updates as if the episode had been truncated.
        label: The name in result tables. The default is the method's name and the arguments given.
        features: The keys of a linear value function: `features` ("tiles", "fourier", "aggregate", a matrix
            or a function), `tilings`, `tiles`, `order`, `groups` and `anneal`. By default it learns a table.

    Raises:
        InputError: If a parameter is unknown or a value is invalid.
    """

    name = "mc-control"
    requires_termination = True

    def __init__(
        self,
        *,
        step: Sweepable[ScheduleSpec] = "1/n",
        epsilon: Sweepable[ScheduleSpec] | None = None,
        temperature: Sweepable[float] | None = None,
        ucb: Sweepable[float] | None = None,
        initial: object = 0,
        visits: Sweepable[str] = "first",
        patience: Sweepable[int] = 10_000,
        label: str | None = None,
        **features: Unpack[FeatureKeywords],
    ) -> None:
        self.visits = parse_visits(visits)
        self.patience = parse_int("patience", patience)
        super().__init__(
            step=step, epsilon=epsilon, temperature=temperature, ucb=ucb, initial=initial, label=label,
            **features,
        )  # fmt: skip

    @property
    def rule_config(self) -> RuleConfig:
        rule = control.build_mc_control_rule(prediction.MONTE_CARLO_RULES[self.visits])
        return self._create_config(rule)._replace(max_episode_steps=self.patience)

    @property
    def is_first_visit(self) -> bool:
        return self.visits == "first"

    @property
    def one_step_rule(self) -> Rule:
        return control.sarsa
