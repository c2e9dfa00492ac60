"""Handling of the arguments that is common to all public functions."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import wraps

import numpy as np

from stateworth.errors import InputError, make_unknown_name_error
from stateworth.messages import truncate_repr
from stateworth.results import Result, Simulation
from stateworth.runtime.parallel import check_not_forked


def record_arguments[**P, R: Result](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function so that its result holds the arguments that reproduce it.

    The wrapper also raises `InputError` for an unknown keyword, and for a boolean parameter that receives
    another type. An iterator of `methods` is converted to a list, because it can be read only once.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def call_and_record(*args: P.args, **kwargs: P.kwargs) -> R:
        check_not_forked()
        if unknown_names := sorted(kwargs.keys() - signature.parameters.keys()):
            raise make_unknown_name_error("keyword", unknown_names[0], signature.parameters)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if isinstance(signature.parameters[name].default, bool) and not isinstance(
                value, bool | np.bool_
            ):
                raise InputError(f"`{name}` must be True or False, not {truncate_repr(value)}.")
            if isinstance(value, Iterator) and name == "methods":
                bound.arguments[name] = list(value)
        result = function(*bound.args, **bound.kwargs)
        return replace(result, arguments=_select_reproducing_arguments(signature, bound.arguments))

    return call_and_record


def resolve_log_gamma(gamma: float | None, log: object) -> float:
    """Return `gamma` if it is given, and otherwise that of the simulation `log`, or 1 for any other log."""
    if gamma is not None:
        return gamma
    return log.gamma if isinstance(log, Simulation) else 1.0


def _select_reproducing_arguments(
    signature: inspect.Signature, arguments: Mapping[str, object]
) -> dict[str, object]:
    """Return the seed and the non-default arguments, without the executor, which cannot be pickled."""

    def is_default(name: str) -> bool:
        default = signature.parameters[name].default
        return type(arguments[name]) is type(default) and arguments[name] == default

    return {
        name: value
        for name, value in arguments.items()
        if name == "seed" or (name != "executor" and not is_default(name))
    }
