"""Problems from Gymnasium environments.

An environment becomes a `Problem` if its transition table `P` is known to match its `step` and `reset`, and
otherwise an `EnvProblem`. Gymnasium is optional, so environments and spaces are inspected by duck typing.
"""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from stateworth.errors import InputError, make_unknown_name_error
from stateworth.grid_layout import GridLayout
from stateworth.problems.env_instances import (
    GlobalRandomState,
    open_new_env,
    open_user_env,
    unwrap_environment,
)
from stateworth.problems.grids import CARDINAL_MOVES, EMPTY_SYMBOL, START_SYMBOL
from stateworth.problems.mdp import Action, Bounds, EnvProblem, Problem
from stateworth.problems.transition_dictionary import from_dictionary
from stateworth.validation import import_optional_module, parse_bool, parse_float

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

# Classes are identified by qualified name, so that a user's class with the same short name does not match.
_FROZEN_LAKE_ENTRY_POINT = "gymnasium.envs.toy_text.frozen_lake:FrozenLakeEnv"
_TABULAR_ENV_CLASSES = {
    "gymnasium.envs.toy_text.frozen_lake.FrozenLakeEnv",
    "gymnasium.envs.toy_text.cliffwalking.CliffWalkingEnv",
    "gymnasium.envs.toy_text.taxi.TaxiEnv",
}
# These wrappers change no observation, action or reward.
_TRANSPARENT_WRAPPERS = {
    "gymnasium.wrappers.common.TimeLimit",
    "gymnasium.wrappers.common.OrderEnforcing",
    "gymnasium.wrappers.common.PassiveEnvChecker",
    "gymnasium.wrappers.common.RecordEpisodeStatistics",
}

_CONSTANTS_BY_TEXT = {"true": True, "false": False, "none": None}
# These are parsed strictly, because Gymnasium would treat any nonempty string as true, including "no".
_BOOLEAN_SETTINGS = ("is_slippery", "is_rainy", "fickle_passenger", "natural", "sab")

# The direction of each action, in order of action index.
_FROZEN_LAKE_DIRECTIONS = ("left", "down", "right", "up")
_CLIFF_WALKING_DIRECTIONS = ("up", "right", "down", "left")

# An integer Box space is discrete if it has few elements (coordinates) or a small range (a game board).
# Otherwise it is assumed to be an image.
_MAX_COORDINATE_COUNT = 16
_MAX_BOARD_VALUE_RANGE = 16
_MAX_CONTINUOUS_MATRIX_SIZE = 64  # A larger floating-point Box with several axes is an image too.

_MAX_COMBINED_ACTION_COUNT = 100_000  # For a MultiDiscrete space, whose combinations are all listed.

_START_PROBABILITY_TOLERANCE = 1e-9


def from_env_id(env_id: str, settings: Mapping[str, object], seed: int) -> Problem | EnvProblem:
    """Build a problem from a registered environment.

    Args:
        env_id: The id in Gymnasium's registry, such as "FrozenLake-v1", or "module:Env-v0" to import the
            module that registers it.
        settings: Keyword arguments for `gymnasium.make`.
        seed: The seed of the constructor's random draws. It is the same for all runs.

    Raises:
        InputError: Gymnasium is not installed, or the environment cannot be created or is unsupported.
    """
    name = f"gym:{env_id}"
    gymnasium = import_optional_module("gymnasium", "gym", name)
    try:
        with warnings.catch_warnings(action="ignore"), GlobalRandomState(seed).use_as_global():
            env = gymnasium.make(env_id, **settings)
            if _has_random_map(env.spec):  # FrozenLake's constructor takes no seed for its map.
                env.close()
                random_map = gymnasium.envs.toy_text.frozen_lake.generate_random_map(seed=seed)
                env = gymnasium.make(env_id, **{**settings, "desc": random_map})
    except gymnasium.error.UnregisteredEnv:
        raise make_unknown_name_error("Gymnasium environment", env_id, gymnasium.registry) from None
    except Exception as error:  # An environment's constructor may raise any exception.
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"Gymnasium cannot create {env_id} ({cause}). Check its id and settings.") from error
    with env:
        problem = from_environment(env, name)
    if isinstance(problem, Problem):
        return problem
    # This instance is now closed. Each run creates its own from the specification.
    return replace(
        problem, open_env=partial(open_new_env, partial(gymnasium.make, env.spec), seed), is_shared=False
    )


def _has_random_map(spec: EnvSpec) -> bool:
    is_frozen_lake = spec.entry_point == _FROZEN_LAKE_ENTRY_POINT
    return is_frozen_lake and spec.kwargs.get("desc") is None and spec.kwargs.get("map_name", "") is None


def parse_env_setting(key: str, text: str) -> object:
    """Return the argument of `gymnasium.make` for the setting `key=text`.

    A slash separates the rows of FrozenLake's "desc", and the rewards of its "reward_schedule".
    """
    if key in _BOOLEAN_SETTINGS:
        return parse_bool(key, text)
    if key == "reward_schedule":
        return tuple(parse_float(key, reward) for reward in text.split("/"))
    if key == "desc":
        return text.split("/")
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return _CONSTANTS_BY_TEXT.get(text.lower(), text)


def from_environment(env: object, name: str | None = None) -> Problem | EnvProblem:
    """Build a problem from an environment object.

    Args:
        env: An object with Gymnasium's interface, which may be wrapped.
        name: The name of the problem. None uses the environment's id or class name.

    Raises:
        InputError: The observation space or the action space is unsupported, or the model is invalid.
    """
    wrappers, base_env = unwrap_environment(env)
    if not name:
        name = str(getattr(getattr(base_env, "spec", None), "id", type(base_env).__name__))
    bounds = _read_continuous_bounds(env, name)
    actions = _list_actions(env, name)
    wrapper_limits = [
        limit for wrapper in wrappers if (limit := getattr(wrapper, "_max_episode_steps", None))
    ]
    time_limit = min(wrapper_limits, default=None)
    if (mismatch := _find_model_mismatch(wrappers, base_env)) is None:
        return _build_tabular_problem(base_env, name, time_limit)
    return EnvProblem(
        name=name,
        open_env=partial(open_user_env, env),
        actions=actions,
        time_limit=time_limit,
        env_time_limit=time_limit,
        is_shared=True,
        bounds=bounds,
        model_free_reason=mismatch,
    )


def _find_model_mismatch(wrappers: list[object], base_env: object) -> str | None:
    """Return a clause that says why `base_env.P` may differ from the dynamics, or None if it is reliable."""
    if not hasattr(base_env, "P"):
        return "it has no transition table"
    for wrapper in wrappers:
        if _get_qualified_name(type(wrapper)) not in _TRANSPARENT_WRAPPERS:
            return f"its wrapper {type(wrapper).__name__} may make it differ from its transition table"
    for method_name in ("step", "reset"):
        defining_class = next((cls for cls in type(base_env).__mro__ if method_name in vars(cls)), object)
        if _get_qualified_name(defining_class) not in _TABULAR_ENV_CLASSES or any(
            method_name in vars(instance) for instance in (*wrappers, base_env)
        ):
            return (
                f"its custom {method_name} method may differ from its transition table "
                "(if they agree, pass env.unwrapped.P instead)"
            )
    if getattr(base_env, "fickle_passenger", False):
        return "its transition table does not model fickle_passenger"
    return None


def _get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _read_continuous_bounds(env: object, name: str) -> Bounds | None:
    """Return the bounds of a Box of floating-point observations, or None for discrete observations.

    Raises:
        InputError: The observations are images, or are continuous but not in one Box.
    """
    space = getattr(env, "observation_space", None)
    if space is None or _is_discrete_space(space):
        return None
    if not hasattr(space, "low"):
        raise InputError(
            f"{name} has a composite observation space ({type(space).__name__}) that is not discrete. Add a "
            "wrapper that gives it one Box, such as gymnasium.wrappers.FlattenObservation."
        )
    if space.low.dtype.kind != "f" or (space.low.ndim > 1 and space.low.size > _MAX_CONTINUOUS_MATRIX_SIZE):
        raise InputError(
            f"{name} has an image observation space (a Box of {space.low.dtype} with the shape "
            f"{space.low.shape}), which neither a table nor linear features can represent. Add a wrapper "
            "that reduces an observation to a few numbers."
        )
    return Bounds(space.low.astype(float).ravel(), space.high.astype(float).ravel())


def _is_discrete_space(space: Any) -> bool:
    if (subspaces := getattr(space, "spaces", None)) is not None:  # Dict or Tuple
        return all(map(_is_discrete_space, subspaces.values() if isinstance(subspaces, dict) else subspaces))
    if hasattr(space, "low"):  # Box
        is_integer = space.low.dtype.kind in "biu"  # Boolean, signed or unsigned.
        has_small_range = (space.high.astype(float) - space.low <= _MAX_BOARD_VALUE_RANGE).all()
        return is_integer and (space.low.size <= _MAX_COORDINATE_COUNT or has_small_range)
    return hasattr(space, "n") or hasattr(space, "nvec")  # Discrete, MultiBinary or MultiDiscrete


def _list_actions(env: object, name: str) -> tuple[Action, ...]:
    """Return the action labels of `env`. Raise `InputError` unless they are Discrete or MultiDiscrete."""
    space = getattr(env, "action_space", None)
    if space is not None and hasattr(space, "nvec"):
        sizes = space.nvec.ravel().tolist()
        if prod(sizes) > _MAX_COMBINED_ACTION_COUNT:
            raise InputError(
                f"The MultiDiscrete action space of {name} has {prod(sizes):,} combinations, but the limit "
                f"is {_MAX_COMBINED_ACTION_COUNT:,}. Add a wrapper that reduces them."
            )
        offsets = np.reshape(list(product(*map(range, sizes))), (-1, *space.nvec.shape))
        return tuple(map(str, (offsets + np.asarray(space.start, np.int64)).tolist()))
    action_count = getattr(space, "n", None)
    if not isinstance(action_count, int | np.integer) or getattr(space, "shape", None):
        raise InputError(
            f"{name} has a continuous or composite action space ({type(space).__name__}). "
            "Add a wrapper that gives it a Discrete or MultiDiscrete action space."
        )
    first_action = int(getattr(space, "start", 0))
    return tuple(range(first_action, first_action + action_count))


def _build_tabular_problem(base_env: Any, name: str, time_limit: int | None) -> Problem:
    problem = from_dictionary(base_env.P, name)
    start_probabilities = np.array(base_env.initial_state_distrib, np.float64)
    is_valid_start = (
        start_probabilities.shape == problem.start.shape
        and abs(start_probabilities[problem.nonterminal_states].sum() - 1) < _START_PROBABILITY_TOLERANCE
    )
    if not is_valid_start:
        raise InputError(
            f"The start distribution of {name} does not sum to 1 over its non-terminal states. "
            "Check its map or initial_state_distrib."
        )
    return replace(
        problem, start=start_probabilities, time_limit=time_limit, layout=_build_grid_layout(base_env)
    )


def _build_grid_layout(base_env: Any) -> GridLayout | None:
    """Return the layout of FrozenLake or CliffWalking, or None for another environment."""
    if hasattr(base_env, "nrow"):  # FrozenLake, in which F is an ordinary frozen cell.
        rows = tuple(row.tobytes().decode().replace("F", EMPTY_SYMBOL) for row in base_env.desc)
        directions = _FROZEN_LAKE_DIRECTIONS
    elif hasattr(base_env, "_cliff"):  # CliffWalking, whose goal is the last cell.
        symbols = np.where(base_env._cliff, "C", EMPTY_SYMBOL)
        symbols.flat[base_env.start_state_index] = START_SYMBOL
        symbols.flat[-1] = "G"
        rows = tuple("".join(row) for row in symbols)
        directions = _CLIFF_WALKING_DIRECTIONS
    else:
        return None
    return GridLayout(
        rows, {action: CARDINAL_MOVES[direction] for action, direction in enumerate(directions)}
    )
