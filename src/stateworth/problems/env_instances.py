"""Isolation of the runs on an environment: each has its own attributes, seeds and global random state."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from typing import cast

import numpy as np

from stateworth.problems.mdp import Environment

_global_random_lock = threading.RLock()
_user_env_lock = threading.RLock()


class GlobalRandomState:
    """A private state of the global generators of `numpy.random` and `random`, seeded with `seed`."""

    def __init__(self, seed: int) -> None:
        numpy_seed, python_seed = derive_env_seeds(seed, 2)
        self._states = np.random.RandomState(numpy_seed).get_state(), random.Random(python_seed).getstate()

    @contextmanager
    def use_as_global(self) -> Iterator[None]:
        """Make the global generators continue from this state, and restore the caller's state on exit."""
        with _global_random_lock:
            self._swap_states()
            try:
                yield
            finally:
                self._swap_states()

    def _swap_states(self) -> None:
        numpy_state, python_state = self._states
        self._states = np.random.get_state(), random.getstate()
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def derive_env_seeds(seed: int, count: int) -> list[int]:
    """Return `count` independent seeds below 2^31, which `numpy.random.seed` and C libraries accept."""
    return (np.random.SeedSequence(seed).generate_state(count) >> 1).tolist()


def unwrap_environment(env: object) -> tuple[list[object], object]:
    """Return the wrappers of `env`, outermost first, and the base environment inside them."""
    unwrapped_env = getattr(env, "unwrapped", env)
    wrappers: list[object] = []
    while env is not unwrapped_env and hasattr(env, "env"):
        wrappers.append(env)
        env = env.env
    return wrappers, env


def seed_spaces(env: object, seed: int) -> None:
    """Seed the action and observation spaces of `env` and its wrappers, which `env.reset` does not do."""
    wrappers, base_env = unwrap_environment(env)
    names = ("action_space", "observation_space")
    spaces = [getattr(layer, name, None) for layer in (base_env, *wrappers) for name in names]
    seed_functions = {
        id(space): space.seed for space in spaces if space is not None and hasattr(space, "seed")
    }
    space_seeds = derive_env_seeds(seed, len(seed_functions))
    for seed_space, space_seed in zip(seed_functions.values(), space_seeds, strict=True):
        seed_space(space_seed)


@contextmanager
def open_new_env(make_env: Callable[[], Environment], seed: int) -> Iterator[Environment]:
    """Yield the environment that `make_env` constructs with the global generators seeded, then close it."""
    with GlobalRandomState(seed).use_as_global():
        env = make_env()
    with closing(env):  # type: ignore[type-var]
        yield env


@contextmanager
def open_user_env(env: object) -> Iterator[Environment]:
    """Yield `env` with copies of its attributes and those of its wrappers, and restore the originals on exit.

    `deepcopy(env)` would be wrong for a wrapper or policy such as `lambda _: env.unwrapped.position`, which
    would read the original object while the copy is stepped. Runs in different threads take turns.
    """
    with _user_env_lock:
        wrappers, base_env = unwrap_environment(env)
        layers = [layer for layer in (*wrappers, base_env) if hasattr(layer, "__dict__")]
        original_attributes = [dict(vars(layer)) for layer in layers]
        memo: dict[int, object] = {id(layer): layer for layer in layers}
        try:
            for layer, attributes in zip(layers, original_attributes, strict=True):
                for name, value in attributes.items():
                    vars(layer)[name] = _copy_or_share(value, memo)
            yield cast(Environment, env)
        finally:
            for layer, attributes in zip(layers, original_attributes, strict=True):
                vars(layer).clear()
                vars(layer).update(attributes)


def _copy_or_share(value: object, memo: dict[int, object]) -> object:
    """Return `deepcopy(value, memo)`, or `value` itself if it cannot be copied, such as a lock or a file."""
    # The same `memo` object must serve every call. It holds an entry under its own id, which another object
    # could reuse if `memo` were replaced by a copy and freed.
    entry_count = len(memo)
    try:
        return deepcopy(value, memo)
    except Exception:
        while len(memo) > entry_count:  # A failed copy leaves incomplete objects in `memo`.
            memo.popitem()
        return value
