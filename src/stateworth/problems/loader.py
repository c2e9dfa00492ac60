"""The entry point that builds a problem from any supported source."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path

from stateworth.errors import InputError, make_unknown_name_error
from stateworth.problems.arrays import from_arrays
from stateworth.problems.builtin import BUILTIN_PROBLEMS
from stateworth.problems.continuous import from_step_function
from stateworth.problems.grid_toml import from_toml
from stateworth.problems.gym import from_env_id, from_environment, parse_env_setting
from stateworth.problems.mdp import EnvProblem, Problem
from stateworth.problems.overrides import Overrides, apply_env_overrides, apply_model_overrides
from stateworth.problems.transition_dictionary import from_dictionary
from stateworth.problems.transition_function import from_function
from stateworth.problems.transition_table import from_table
from stateworth.runtime.parallel import check_not_forked
from stateworth.spec import parse_spec
from stateworth.tables.paths import expand_user_path, find_input_files, has_path_syntax
from stateworth.validation import parse_float, parse_int
lazy from stateworth.games.catalog import GAME_NAMES

type Settings = Mapping[str, object]

_GYM_PREFIX = "gym:"
# The "module:" of "module:Env-v0". What follows it has no "=", unlike the settings of "Env:key=value".
_GYM_MODULE_PATTERN = re.compile(r"[\w.]+:(?=[^=:]+(:|$))")
# The parameter of `from_arrays` that each lowercase name refers to.
_ARRAY_ALIASES = {"p": "P", "transitions": "P", "r": "R", "reward": "R", "rewards": "R"}


def load_problem(
    source: object = None,
    seed: int = 0,
    /,
    *,
    gamma: object = None,
    policy: object = None,
    start: object = None,
    time_limit: object = None,
    **settings: object,
) -> Problem | EnvProblem:
    """Build a problem from `source`, and override its defaults with the arguments that are not None.

    This implements `stateworth.problem`, except for the policy "optimal", which requires a solver.

    Args:
        source: A built-in name, "gym:ID", an environment, a TOML grid, a transition table or its file, a
            transition dictionary or function, a step function, arrays, or an existing problem. None takes
            the arrays from `settings`.
        seed: The seed of an environment that is generated at random, such as a FrozenLake with no map.
        gamma: The discount factor, from 0 to 1.
        policy: "uniform", a function from a state to an action, or a source for `read_policy`.
        start: A state, a mapping from states to probabilities, or an array of probabilities.
        time_limit: The number of steps after which a simulated episode is truncated.
        **settings: Options of the source, such as `size` for "slippery-grid".

    Returns:
        An `EnvProblem` for an environment without a reliable transition table, and otherwise a `Problem`.

    Raises:
        InputError: The source, a setting or an override is invalid.
    """
    check_not_forked()
    overrides = Overrides(
        gamma=None if gamma is None else parse_float("gamma", gamma, 0, 1),
        policy=policy,
        start=start,
        time_limit=None if time_limit is None else parse_int("time_limit", time_limit),
    )
    if isinstance(source, Mapping) and _is_array_mapping(source):
        # The mapping holds keyword arguments of this function. Explicit arguments take precedence.
        arguments = {str(key): value for key, value in source.items()}
        arguments |= {
            key: value for key, value in (overrides._asdict() | settings).items() if value is not None
        }
        return load_problem(None, seed, **arguments)

    problem: Problem | EnvProblem
    is_function = callable(source) and not (
        isinstance(source, type) or _is_environment(source) or hasattr(source, "table")
    )
    if is_function and "bounds" in settings:
        problem = _call_builder(from_step_function, settings, "a step function", source, start)
        overrides = overrides._replace(start=None)
    elif is_function:
        problem = _call_builder(from_function, settings, "a transition function", source, start)
        # The mapping prevents a tuple state from being read as an array of probabilities.
        overrides = overrides._replace(start=start if isinstance(start, Mapping) else {start: 1})
    else:
        problem = _load_source(source, settings, overrides.time_limit, seed)
    problem = replace(problem, input_files=tuple(find_input_files(source, policy)))
    if isinstance(problem, EnvProblem):
        return apply_env_overrides(problem, overrides)
    return apply_model_overrides(problem, overrides)


def _is_environment(source: object) -> bool:
    return hasattr(source, "step") and hasattr(source, "reset") and not isinstance(source, type)


def _is_array_mapping(source: Mapping[object, object]) -> bool:
    """Return whether `source` has the form {"P": ..., "R": ...}.

    Other mappings can have such keys too. A transition table is recognized by its "state" column, and a
    transition dictionary by values that are mappings.
    """
    return "state" not in source and any(
        str(key).lower() in _ARRAY_ALIASES for key, value in source.items() if not isinstance(value, Mapping)
    )


def _load_source(
    source: object, settings: Settings, time_limit: int | None, seed: int
) -> Problem | EnvProblem:
    """Select the loader for the type of `source`, and call it."""
    if isinstance(source, Problem | EnvProblem):
        _check_setting_keys(settings, (), source.name)
        return source
    if isinstance(source, str) and source.strip().lower().startswith(_GYM_PREFIX):
        return _load_gym_spec(source.strip()[len(_GYM_PREFIX) :], settings, time_limit, seed)
    if isinstance(source, str) and (name := _find_builtin_name(source)):
        return _load_builtin(name, {**parse_spec(source)[1], **settings})
    if isinstance(source, str | PathLike):
        return _load_file(source, settings)
    if _is_environment(source):
        _check_setting_keys(settings, (), "an environment")
        return from_environment(source)
    has_rewards = any(_ARRAY_ALIASES.get(key.lower()) == "R" for key in settings)
    if (hasattr(source, "columns") and not has_rewards) or (
        isinstance(source, Mapping) and "state" in source
    ):
        return _call_builder(from_table, settings, "a transition table", source)
    if isinstance(source, Mapping):
        _check_setting_keys(settings, (), "a transition dictionary")
        return from_dictionary(source)
    return _load_arrays(source, settings)


def _load_gym_spec(spec: str, settings: Settings, time_limit: int | None, seed: int) -> Problem | EnvProblem:
    """Load the environment that `spec` describes in the form "[module:]ID:key=value,..."."""
    module_prefix = match[0] if (match := _GYM_MODULE_PATTERN.match(spec)) else ""
    env_id, text_settings = parse_spec(spec.removeprefix(module_prefix))
    env_settings = {key: parse_env_setting(key, text) for key, text in text_settings.items()}
    env_settings.update(settings)
    if time_limit is not None:
        env_settings["max_episode_steps"] = time_limit
    return from_env_id(module_prefix + env_id, env_settings, seed)


def _find_builtin_name(source: str) -> str | None:
    """Return the built-in problem that `source` names, or None if `source` is a path.

    Raises:
        InputError: `source` is neither.
    """
    prefix = source.partition(":")[0].strip()
    name = prefix.lower().replace("_", "-")
    if name in BUILTIN_PROBLEMS:
        return name
    is_drive_prefix = source[len(prefix) + 1 :].startswith(("\\", "/"))  # As in C:\models.
    if has_path_syntax(prefix) or is_drive_prefix:
        return None
    if name in GAME_NAMES:
        raise InputError(
            f"{name} is a two-player game with no parameters, not a problem with one decision maker. "
            f"Pass {name!r} directly to train, compare or simulate."
        )
    known_names = [*BUILTIN_PROBLEMS, *GAME_NAMES, "gym:ID", "FILE.toml", "FILE.csv"]
    raise make_unknown_name_error("problem", prefix, known_names)


def _load_builtin(name: str, settings: Settings) -> Problem | EnvProblem:
    """Build the built-in problem `name`, and append `settings` to its name."""
    problem = _call_builder(BUILTIN_PROBLEMS[name], settings, name)
    settings_text = ",".join(f"{key}={value}" for key, value in settings.items())
    return replace(problem, name=f"{name}:{settings_text}" if settings else name)


def _load_file(path: str | PathLike[str], settings: Settings) -> Problem:
    # A path with a null character is invalid, and the table reader reports that.
    if "\0" not in str(path) and Path(path).suffix.lower() == ".toml":
        return _call_builder(from_toml, settings, "a grid file", expand_user_path(path))
    return _call_builder(from_table, settings, "a transition table", path)


def _load_arrays(source: object, settings: Settings) -> Problem:
    """Build a problem from `source`, which is (P, R), P or None, and from the arrays in `settings`."""
    arguments = {_ARRAY_ALIASES.get(key.lower(), key): value for key, value in settings.items()}
    if isinstance(source, tuple | list) and len(source) == 2 and "R" not in arguments:
        arguments["P"], arguments["R"] = source
    elif isinstance(source, tuple | list) or hasattr(source, "shape"):
        arguments["P"] = source
    elif source is not None or not arguments:
        raise InputError(
            f"The problem has the unsupported type {type(source).__name__}. Pass a name such as "
            "'slippery-grid', 'gym:ID', an environment, a file, a transition table or function, or arrays as "
            "(P, R)."
        )
    return _call_builder(from_arrays, arguments, "arrays")


def _call_builder[T](
    builder: Callable[..., T], settings: Settings, source_description: str, *arguments: object
) -> T:
    """Call `builder` with `arguments` and `settings`. Its keyword-only parameters are the valid settings."""
    _check_setting_keys(settings, builder.__kwdefaults__ or (), source_description)
    return builder(*arguments, **settings)


def _check_setting_keys(settings: Settings, valid_keys: Collection[str], source_description: str) -> None:
    for key in settings:
        if key not in valid_keys:
            raise make_unknown_name_error("key", key, valid_keys, source_description)
