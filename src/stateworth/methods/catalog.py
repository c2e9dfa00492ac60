"""The registry of built-in methods, and the parsing of any argument that specifies a method.

To add a method:

1. Write its update rule in `prediction` or `control`.
2. Write its class in `prediction_methods` or `control_methods`. The keyword parameters of its constructor
   become the keys in text such as "td:step=0.1". `rule_config` passes their values to the learning loops.
3. List the class in `METHOD_CLASSES`.
"""

import inspect
from types import FunctionType

from stateworth.errors import InputError, make_unknown_name_error
from stateworth.methods.base import Method
from stateworth.methods.construction import build_method_grid
from stateworth.methods.control_methods import (
    DoubleQ,
    ExpectedSarsa,
    MonteCarloControl,
    QLearning,
    Sarsa,
)
from stateworth.methods.control_rule import ControlRule
from stateworth.methods.grid import MethodGrid
from stateworth.methods.planning_methods import DynaQ, PrioritizedSweeping
from stateworth.methods.prediction_methods import (
    TD,
    Auto,
    BatchMonteCarlo,
    BatchTD,
    MonteCarlo,
    PredictionRule,
    WeightedImportanceSampling,
)
from stateworth.spec import parse_spec

METHOD_CLASSES: tuple[type[Method], ...] = (
    MonteCarlo,
    TD,
    BatchTD,
    BatchMonteCarlo,
    Auto,
    WeightedImportanceSampling,
    Sarsa,
    ExpectedSarsa,
    QLearning,
    DoubleQ,
    MonteCarloControl,
    DynaQ,
    PrioritizedSweeping,
)
_CLASSES_BY_NAME = {method_class.name: method_class for method_class in METHOD_CLASSES}


def parse_method_grid(given: object) -> MethodGrid:
    """Return the methods that `given` specifies, as a grid.

    Args:
        given: Anything that `method` accepts, or a sweep: a `MethodGrid`, or text such as "td:step=0.1|0.2".

    Raises:
        InputError: If the method or a parameter is unknown, or a value is invalid.
    """
    if isinstance(given, MethodGrid):
        return given
    if isinstance(given, Method):
        return MethodGrid.from_method(given)
    if isinstance(given, FunctionType):
        first_parameter = next(iter(inspect.signature(given).parameters), "")
        rule_class = ControlRule if first_parameter.upper() == "Q" else PredictionRule
        return MethodGrid.from_method(rule_class(given))
    if isinstance(given, type) and given in METHOD_CLASSES:
        return MethodGrid.from_method(given())
    name, keywords = parse_spec(str(given))
    if (method_class := _CLASSES_BY_NAME.get(name.lower().replace("_", "-"))) is None:
        raise make_unknown_name_error("method", name, _CLASSES_BY_NAME)
    return build_method_grid(method_class, (), keywords)


def method(given: object) -> Method:
    """Return the single method that `given` specifies.

    Args:
        given: Text such as "td:step=0.1", a method, a method class, or a user-defined update rule. A rule is
            a control rule if its first parameter is named Q. A class or a rule gets the default parameters.

    Raises:
        InputError: If the method or a parameter is unknown, a value is invalid, or `given` is a sweep.
    """
    grid = parse_method_grid(given)
    if grid.swept_values:
        raise InputError(
            f"{grid.label} is a parameter sweep, which only compare accepts. "
            f"Give one value for {' and '.join(grid.swept_values)}."
        )
    return grid.methods[0]
