"""Loading of methods and learners that were pickled by version 0.1.

A pickle records class paths, attribute names and the names of bound methods. This module maps the names
that have changed to their current names. A class with renamed attributes calls `migrate_attributes` or
`restore_method` in its `__setstate__`. A module with a renamed class calls `resolve_renamed_class` in its
`__getattr__`.

Version 0.1 pickles also rely on two things that have not changed: the field order of `Memory` and
`ScheduleTable`, and that the method classes can be imported from `catalog`.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The current module and name of each class, keyed by its old module and name, within `_PACKAGE`.
_PACKAGE = "stateworth.methods."
_RENAMED_CLASSES = {
    ("dictionaries", "Filled"): ("dictionaries", "KeyDefaultDict"),
    ("dictionaries", "Pairs"): ("dictionaries", "PairValues"),
    ("learners", "ControlLearner"): ("control_learner", "ControlLearner"),
    ("learners", "SteadyLearner"): ("learners", "ConstantStepLearner"),
    ("schedules", "Sizes"): ("schedules", "ScheduleTable"),
}

# The current name of each attribute, keyed by class and old name. None discards a derived attribute.
_RENAMED_ATTRIBUTES: dict[str, dict[str, str | None]] = {
    "KeyDefaultDict": {"_make": "_default_factory"},
    "Method": {"_by_text": None, "_options": None, "extras": None},
    "OnlineLearner": {
        "_actions": "_available_actions",
        "_earlier": "_value_sums",
        "_epsilon": None,
        "_fixed_epsilon": None,
        "_fixed_step": None,
        "_has_twins": None,
        "_is_simple": None,
        "_is_traced": None,
        "_looks_ahead": None,
        "_offered": "_action_source",
        "_promised": "_pending_action",
        "_rows": "_state_indices",
        "_step": None,
        "_taken": "_update_counts",
        "_twins": "_double_q_tables",
        "_visits": "_visit_counts",
    },
    "Schedule": {"key": "parameter_name"},
}


# In version 0.1, a method created with `initial=result` kept a reference to the result object. Its pickle
# therefore refers to classes in these modules, which no longer exist.
_REMOVED_MODULES = {
    "stateworth.engine.sampling",
    "stateworth.engine.walk",
    "stateworth.problems.model",
    "stateworth.results.logs",
    "stateworth.studies.simulating",
}


class DiscardedObject:
    """The placeholder for every class of `_REMOVED_MODULES`. `restore_method` discards its instances."""

    def __new__(cls, *_fields: object) -> DiscardedObject:
        return super().__new__(cls)

    def __setstate__(self, _state: object) -> None:
        pass

    # A pickled `simulate` result contains `partial(sampler.pieces, ...)`, and `partial` needs a callable.
    pieces = object


class _RemovedModuleImporter(MetaPathFinder, Loader):
    """Imports each of `_REMOVED_MODULES` as a module in which every name is `DiscardedObject`."""

    def find_spec(self, name: str, *_search_arguments: object, **_options: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _REMOVED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        def get_placeholder(name: str) -> type:
            if name.startswith("__"):
                raise AttributeError(name)
            return DiscardedObject

        vars(module)["__getattr__"] = get_placeholder


sys.meta_path.append(_RemovedModuleImporter())


def resolve_renamed_class(module_name: str, old_name: str) -> type:
    """Return the class that the module `module_name` used to define as `old_name`.

    Raises:
        AttributeError: If there was no such class.
    """
    if (location := _RENAMED_CLASSES.get((module_name.removeprefix(_PACKAGE), old_name))) is None:
        raise AttributeError(f"module {module_name!r} has no attribute {old_name!r}")
    current_module, current_name = location
    return getattr(sys.modules[_PACKAGE + current_module], current_name)


def migrate_attributes(class_name: str, state: dict[str, object]) -> dict[str, object]:
    """Return the pickled `state` of a `class_name` instance with the current attribute names."""
    current_names = _RENAMED_ATTRIBUTES[class_name]
    return {
        current_name: value
        for name, value in state.items()
        if (current_name := current_names.get(name, name)) is not None
    }


def restore_method(method: Any, state: dict[str, object]) -> None:
    """Initialize the empty `Method` instance `method` from its pickled `state`, of any version."""
    # Only version 0.1 has `_options`. It maps each parameter that the caller passed to a list of its values.
    values_by_parameter = state.get("_options")
    if not isinstance(values_by_parameter, dict):
        vars(method).update(state)
    elif any(len(values) > 1 for values in values_by_parameter.values()):
        _restore_sweep(method, state, values_by_parameter)
    else:
        vars(method).update(migrate_attributes("Method", state))
        vars(method)["given_parameters"] = frozenset(name.removesuffix("_") for name in values_by_parameter)
        # A version 0.1 learner with per-state initial values pickled the bound method `initial_value`.
        vars(method)["initial_value"] = method.get_initial_value


def _restore_sweep(
    method: object, state: dict[str, object], values_by_parameter: dict[str, list[object]]
) -> None:
    """Turn `method` into a `MethodGrid`. In version 0.1, a sweep was an instance of its method's class."""
    keywords: dict[str, object] = {"label": state["label"], **values_by_parameter}
    # The constructor reads a list for `initial` as per-state values, so a sweep must be text such as "0|1".
    if initial := values_by_parameter.get("initial"):
        keywords["initial"] = initial[0] if len(initial) == 1 else "|".join(map(str, initial))
    positional = [state["function"]] if "function" in state else []
    grid = type(method)(*positional, **keywords)
    method.__class__ = type(grid)
    vars(method).update(vars(grid))
