"""The method that runs a user-defined control rule."""

from collections.abc import Mapping

from stateworth.errors import InputError
from stateworth.methods.base import RuleConfig
from stateworth.methods.families import ControlMethod
from stateworth.methods.grid import Sweepable
from stateworth.methods.parameters import parse_n_and_lambda
from stateworth.methods.schedules import ScheduleSpec
from stateworth.methods.signature import Rule, SelectionFunction
from stateworth.methods.user_rules import get_custom_defaults, parse_custom_values
from stateworth.validation import parse_float, parse_int

_MAX_TABLE_COUNT = 1000


class ControlRule(ControlMethod):
    """Control with a user-defined update rule.

    A list of values for any parameter except `initial` creates a parameter sweep, which `compare` accepts.

    Args:
        function: A plain function of `Q, S, A, R, S_next, discount` that updates Q in place. It may also
            declare the parameters `alpha`, `ended`, `memory`, `A_next`, `epsilon`, `luck`, `Q1`, `Q2`,
            `pi`, `counts` and `tables`. The function's name becomes the method's name.
        step: The step size: a number from 0 to 1, a formula such as "1/n" or "n^-0.7", or a function of n,
            where n counts the updates of the state-action pair.
        epsilon: The probability of a uniformly random action: like `step`, with n counting state visits, or
            a function of `episode`. The default is 0.1, or 0 with `temperature` or `ucb`.
        temperature: Selects actions with probabilities proportional to exp(Q(S, a) / temperature).
        ucb: Selects the action that maximizes Q(S, a) + ucb sqrt(ln N(S) / N(S, a)).
        initial: The initial action value: a number, or per-state values as for `TD`.
        n: A positive integer that the rule can read as `memory.n`.
        lambda_: A number from 0 to 1 that the rule can read as `memory.lambda_`. Requires `n` to be 1.
        tables: The number of tables by state and action in the rule's `tables` parameter. The default is 1.
        table_initial: The initial entries of those tables. By default, each table starts as a copy of Q.
        select: A plain function of `Q, S` that returns the index of the action to take. It may also declare
            `epsilon`, `luck`, `memory`, `counts` and `tables`. It replaces the built-in exploration.
        label: The name in result tables. The default is the method's name and the arguments given.
        parameters: Values for the custom parameters of `function` and `select`, which are those that have a
            default number.

    Raises:
        InputError: If `function` is not a valid rule, a parameter is unknown or a value is invalid.
    """

    name = "control-rule"
    is_user_defined = True
    # The defaults for a pickle that lacks these attributes.
    tables = 1
    table_initial: float | None = None
    select: SelectionFunction | None = None
    parameters: Mapping[str, float] = frozendict()

    def __init__(
        self,
        function: Rule,
        /,
        *,
        step: Sweepable[ScheduleSpec] = 0.1,
        epsilon: Sweepable[ScheduleSpec] | None = None,
        temperature: Sweepable[float] | None = None,
        ucb: Sweepable[float] | None = None,
        initial: object = 0,
        n: Sweepable[int] = 1,
        lambda_: Sweepable[float] = 0,
        tables: Sweepable[int] | None = None,
        table_initial: Sweepable[float] | None = None,
        select: SelectionFunction | None = None,
        label: str | None = None,
        **parameters: Sweepable[float],
    ) -> None:
        self.function = function
        self.name = function.__name__
        self.n, self.lambda_ = parse_n_and_lambda(n, lambda_)
        self.tables = 1 if tables is None else parse_int("tables", tables, 1, _MAX_TABLE_COUNT)
        self.table_initial = None if table_initial is None else parse_float("table_initial", table_initial)
        self.select = select
        self.parameters = parse_custom_values(get_custom_defaults(function, True, select), parameters)
        super().__init__(
            step=step, epsilon=epsilon, temperature=temperature, ucb=ucb, initial=initial, label=label
        )
        declared = self.optional_parameters
        if "tables" not in declared and (tables is not None or table_initial is not None):
            raise InputError(f"{self.name} has no parameter named tables, so it cannot use its own tables.")
        if select and (temperature is not None or ucb is not None or "pi" in declared):
            raise InputError("`select` replaces the built-in exploration. Remove temperature, ucb and pi.")
        if select and epsilon is not None and "epsilon" not in declared:
            raise InputError(f"epsilon has no effect, because {select.__name__} has no parameter epsilon.")

    @property
    def rule_config(self) -> RuleConfig:
        return self._create_config(self.function)._replace(
            n=self.n,
            lambda_=self.lambda_,
            select=self.select,
            custom_values=tuple(self.parameters.items()),
            table_count=self.tables,
            table_initial=self.table_initial,
        )
