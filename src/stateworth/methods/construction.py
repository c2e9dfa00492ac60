"""The metaclass that preprocesses a constructor call such as `TD(step=[0.1, 0.2])`.

It rejects unknown parameters, builds a label from the arguments in the order given, and expands a sweep (a
call with several values for a parameter) into one instance for each combination of values. Each `__init__`
therefore receives a label and a single value for each parameter.
"""

import inspect
import math
from collections.abc import Iterable, Mapping
from itertools import product
from numbers import Real

import numpy as np

from stateworth import limits
from stateworth.errors import InputError, make_unknown_name_error
from stateworth.messages import truncate_repr
from stateworth.methods.base import Method
from stateworth.methods.features import FeatureKeywords, is_feature_sweep
from stateworth.methods.grid import MethodGrid
from stateworth.methods.schedules import Schedule
from stateworth.methods.user_rules import get_custom_defaults, parse_user_rule

_SWEEP_SEPARATOR = "|"
_SEQUENCE_PARAMETERS = ("initial",)  # For these parameters, a list is a single value, not a sweep.
_PREREQUISITES = {"trace": "lambda"}  # Each key has no effect unless the parameter it maps to is also given.


class MethodMeta(type):
    """The metaclass of the methods. Calling a class returns an instance, or a `MethodGrid` for a sweep."""

    def __call__(cls, /, *positional: object, **keywords: object) -> Method | MethodGrid:
        assert issubclass(cls, Method)
        grid = build_method_grid(cls, positional, keywords)
        return grid if grid.swept_values else grid.methods[0]

    @property
    def __signature__(cls) -> inspect.Signature:
        """The signature of `__init__` without `self`. Otherwise `help` would describe `__call__`."""
        _, *parameters = inspect.signature(inspect.getattr_static(cls, "__init__")).parameters.values()
        return inspect.Signature(parameters)


def build_method_grid(
    method_class: type[Method], positional: tuple[object, ...], keywords: Mapping[str, object]
) -> MethodGrid:
    """Construct a `method_class` instance for each combination of the values in `keywords`.

    Args:
        method_class: The method to construct.
        positional: The function of a user-defined rule. Empty for a built-in method.
        keywords: The label, and one or several values for each given parameter. Parameter names ignore case
            and a trailing underscore, so "lambda" means `lambda_`.

    Raises:
        InputError: If a parameter is unknown, a value is invalid, or the sweep is empty or too large.
    """
    method_name = _get_method_name(method_class, positional)
    label = keywords.get("label")
    if not isinstance(label, str | None):
        raise InputError(f"`label` must be a string, not {truncate_repr(label)}.")

    python_names = _get_python_names(method_class)
    if method_class.is_user_defined and positional:
        rule = parse_user_rule(positional[0], method_class.is_control)
        select = keywords.get("select")
        _add_custom_names(python_names, get_custom_defaults(rule, method_class.is_control, select))
    given_values = {_normalize_name(name): value for name, value in keywords.items() if name != "label"}
    if unknown_names := given_values.keys() - python_names.keys():
        raise make_unknown_name_error(
            "parameter", min(unknown_names), python_names, f"the method {method_name}"
        )
    value_lists = {name: _split_values(name, value) for name, value in given_values.items()}
    _check_sweep_size(value_lists)
    default_label = _format_label(method_name, value_lists)
    grid_label = label or default_label
    swept_values = {
        name: [_format_value(value) for value in values]
        for name, values in value_lists.items()
        if len(values) > 1
    }

    methods = []
    for combination in product(*value_lists.values()):
        values = dict(zip(value_lists, combination, strict=True))
        arguments = {python_names[name]: value for name, value in values.items()}
        if grid_label == default_label:
            method_label = _format_label(method_name, {name: [value] for name, value in values.items()})
        else:  # A user's label stands for the method and its fixed parameters.
            method_label = _format_label(grid_label, {name: [values[name]] for name in swept_values})
        try:
            # `type.__call__` runs `__init__` directly, without returning to `MethodMeta.__call__`.
            method = type.__call__(method_class, *positional, label=method_label, **arguments)
            _check_prerequisites(values)
        except InputError as error:
            raise InputError(f"In the method {method_label}: {error}") from None
        vars(method)["given_parameters"] = frozenset(values)
        methods.append(method)
    return MethodGrid(grid_label, swept_values, tuple(methods))


def _get_method_name(method_class: type[Method], positional: tuple[object, ...]) -> str:
    if method_class.is_user_defined and positional:
        return parse_user_rule(positional[0], method_class.is_control).__name__
    return method_class.name


def _normalize_name(name: str) -> str:
    return name.lower().removesuffix("_")


def _get_python_names(method_class: type[Method]) -> dict[str, str]:
    """Map each normalized parameter name of `method_class` to its Python keyword: {"lambda": "lambda_"}."""
    parameters = inspect.signature(method_class).parameters
    names = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    if "features" in parameters:
        names += FeatureKeywords.__annotations__
    return {_normalize_name(name): name for name in names if name != "label"}


def _add_custom_names(python_names: dict[str, str], custom_names: Iterable[str]) -> None:
    """Add the custom parameters of a user's rule to `python_names`, the result of `_get_python_names`."""
    for name in custom_names:
        if _normalize_name(name) in (*python_names, "label"):
            raise InputError(
                f"The method already has a parameter named {_normalize_name(name)}. "
                f"Rename the parameter {name} of your function."
            )
        python_names[_normalize_name(name)] = name


def _split_values(name: str, value: object) -> list[object]:
    """Return the values to sweep for the parameter `name`. A single value gives `[value]`."""
    if isinstance(value, str):
        return [text.strip() for text in value.split(_SWEEP_SEPARATOR)]
    if name == "features" and not is_feature_sweep(value):
        return [value]
    if np.iterable(value) and not isinstance(value, Schedule) and name not in _SEQUENCE_PARAMETERS:
        return list(value)
    return [value]


def _check_sweep_size(value_lists: Mapping[str, list[object]]) -> None:
    combination_count = math.prod(map(len, value_lists.values()))
    if not 0 < combination_count <= limits.MAX_METHOD_COUNT:
        raise InputError(
            f"A sweep must have 1 to {limits.MAX_METHOD_COUNT:,} combinations of parameter values, "
            f"not {combination_count:,}."
        )


def _check_prerequisites(values: Mapping[str, object]) -> None:
    for name, prerequisite in _PREREQUISITES.items():
        if name in values and prerequisite not in values:
            raise InputError(f"{name} has no effect without {prerequisite}. Give {prerequisite} as well.")


def _format_label(method_name: str, value_lists: Mapping[str, list[object]]) -> str:
    """Return text such as "td:step=0.1|0.2,n=4"."""
    assignments = [
        f"{name}={_SWEEP_SEPARATOR.join(map(_format_value, values))}" for name, values in value_lists.items()
    ]
    return f"{method_name}:{','.join(assignments)}" if assignments else method_name


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return "none"
    if isinstance(value, int):
        return str(value).lower()  # Booleans are written "true" and "false".
    if isinstance(value, Real):
        return f"{value:.12g}"
    return getattr(value, "__name__", "custom").strip("<>")  # The name of a lambda is "<lambda>".
