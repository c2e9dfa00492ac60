"""The two problem types: a finite MDP with a known model, and an environment without one."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.grid_layout import GridLayout
from stateworth.messages import format_list
from stateworth.numerics.csr import get_row_indices

DEFAULT_GAMMA = 0.99  # Applies if neither the source nor the caller specifies a discount factor.

_MAX_LISTED_STATES = 8

type Action = int | str  # An element of `EnvProblem.actions`.


class Environment(Protocol):
    """The part of Gymnasium's interface that a run uses."""

    def reset(self, *, seed: int | None = None) -> tuple[object, dict[str, object] | None]: ...

    def step(self, action: object, /) -> tuple[object, float, bool, bool, dict[str, object] | None]: ...


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Problem:
    """A finite Markov decision process (MDP), with a discount factor, a start distribution and a policy.

    Create one with `stateworth.problem`. To modify one, edit its `table` and pass that to
    `stateworth.problem`.

    A *pair* is a state with one of its available actions. A *transition* is one possible result of a pair.
    Both are stored in compressed sparse row (CSR) form, so states may have different actions, and pairs may
    have different numbers of transitions. Transitions with the same next state are not merged, because their
    rewards may differ. A state with no pairs is terminal.

    Attributes:
        name: The name used in titles and messages.
        states: The label of each state, including terminal states.
        actions: The label of each action.
        pair_indptr: State s has the pairs `pair_indptr[s]:pair_indptr[s + 1]` (int64).
        pair_action: For each pair, the index of its action in `actions` (int32).
        policy: For each pair, the probability that the policy selects its action in its state.
        transition_indptr: Pair p has the transitions `transition_indptr[p]:transition_indptr[p + 1]` (int64).
        probability: For each transition, its probability given its pair. It is always positive.
        next_state: For each transition, the index of its next state in `states` (int32).
        reward: For each transition, its mean reward.
        terminated: For each transition, whether it ends the episode. It does if its next state is terminal.
        start: For each state, the probability that an episode starts in it. It is 0 for a terminal state.
        gamma: The discount factor, from 0 to 1.
        reward_sd: For each transition, the standard deviation of normal noise added to its reward. None
            means no noise.
        time_limit: The number of steps after which a simulated episode is truncated. None means no limit.
        layout: The map and moves of a grid problem, for plots. None for other problems.
        original_keys: For a transition dictionary or function, the state of each text label.
        unlisted_states: The indices of the non-terminal states that a user's policy omitted, in which the
            previous policy still applies. None if there are no such states.
        terminal_rewards: For each state, the reward for ending an episode in it. `reward` includes gamma
            times that of the next state. None if there are no such rewards.
        notes: Sentences for a result's summary that say how an ambiguous source was read.
        input_files: The files that the problem was read from. Saving a result never overwrites them.
    """

    name: str
    states: pl.Series
    actions: pl.Series
    pair_indptr: IntArray
    pair_action: IntArray
    policy: FloatArray
    transition_indptr: IntArray
    probability: FloatArray
    next_state: IntArray
    reward: FloatArray
    terminated: BoolArray
    start: FloatArray
    gamma: float
    reward_sd: FloatArray | None = None
    time_limit: int | None = None
    layout: GridLayout | None = None
    original_keys: dict[str, Hashable] | None = None
    unlisted_states: IntArray | None = None
    terminal_rewards: FloatArray | None = None
    notes: tuple[str, ...] = ()
    input_files: tuple[Path, ...] = ()

    @cached_property
    def nonterminal_states(self) -> IntArray:
        """The indices of the states that have at least one action."""
        return np.flatnonzero(np.diff(self.pair_indptr))

    @property
    def pair_state(self) -> IntArray:
        """For each pair, the index of its state in `states`."""
        return get_row_indices(self.pair_indptr)

    @property
    def table(self) -> pl.DataFrame:
        """The transition table, which `stateworth.problem` accepts as a source.

        It has a row for each transition, and the columns state, action, next_state, probability, reward and
        terminated, followed by reward_sd if the rewards are noisy.
        """
        pair_indices = get_row_indices(self.transition_indptr)
        columns = {
            "state": self.states.gather(self.pair_state[pair_indices]),
            "action": self.actions.gather(self.pair_action[pair_indices]),
            "next_state": self.states.gather(self.next_state),
            "probability": self.probability,
            "reward": self.reward,
            "terminated": self.terminated,
        }
        if self.reward_sd is not None:
            columns["reward_sd"] = self.reward_sd
        return pl.DataFrame(columns)

    def format_states(self, states: IntArray) -> str:
        """Return the labels of the state indices `states` for a message: "state a" or "states a, b, ..."."""
        labels = self.states.gather(states[: _MAX_LISTED_STATES + 1])  # One extra label produces the "...".
        noun = "state" if len(states) == 1 else "states"
        return f"{noun} {format_list(labels, _MAX_LISTED_STATES)}"

    def __repr__(self) -> str:
        sizes = f"{len(self.nonterminal_states):,} non-terminal states, {len(self.actions):,} actions"
        return f"<Problem {self.name}: {sizes}, gamma {self.gamma:g}>"


class Bounds(NamedTuple):
    """The lower and the upper limit of each component of a continuous state. A limit may be infinite."""

    low: FloatArray
    high: FloatArray


class Dynamics(NamedTuple):
    """The step function of a continuous problem, which Numba can compile."""

    function: Callable[..., tuple[Sequence[float], float, bool]]  # See `problems.continuous`.
    start: Bounds  # The initial state is uniform within these bounds.


@dataclass(frozen=True, kw_only=True, eq=False)
class EnvProblem:
    """An environment with no reliable transition model, which can only be run through `step` and `reset`.

    Attributes:
        name: The name used in titles and messages.
        open_env: Returns a context manager that yields the environment for one run.
        actions: The label of each action: an integer for a Discrete space, and the text of a list, such as
            "[0, 2]", for a MultiDiscrete space.
        gamma: The discount factor, from 0 to 1.
        time_limit: The number of steps after which an episode is truncated. None means no limit.
        env_time_limit: The limit that the environment's own wrapper enforces, regardless of `time_limit`.
        policy: A function from an observation to an action, or a table from `read_policy`. None is uniform.
        is_shared: Whether `open_env` yields the user's own object, which the user may change after a call.
        bounds: The declared bounds of continuous observations, flattened. None if the states are discrete.
        dynamics: The step function that `open_env` wraps, if it can be compiled.
        layout: The map and moves of a grid environment, for plots.
        model_free_reason: A clause for messages that explains why no transition model is used.
        notes: Sentences for a result's summary that say how an ambiguous source was read.
        input_files: The files that the policy was read from. Saving a result never overwrites them.
    """

    name: str
    open_env: Callable[[], AbstractContextManager[Environment]]
    actions: tuple[Action, ...]
    gamma: float = DEFAULT_GAMMA
    time_limit: int | None = None
    env_time_limit: int | None = None
    policy: Callable[[Any], Any] | pl.DataFrame | None = None
    is_shared: bool = False
    bounds: Bounds | None = None
    dynamics: Dynamics | None = None
    layout: GridLayout | None = None
    model_free_reason: str = "it has no transition table"
    notes: tuple[str, ...] = ()
    input_files: tuple[Path, ...] = ()
