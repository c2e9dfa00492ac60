"""Running an environment that has no transition model, by calling `env.step` from Python."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth import limits
from stateworth.engine.action_masks import ActionMaskReader
from stateworth.engine.rollout import BudgetUnit, check_episode_length
from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.methods.dictionaries import KeyDefaultDict
from stateworth.observations import MaskedState, format_masked_label, strip_action_mask, to_hashable_state
from stateworth.problems.env_instances import GlobalRandomState, derive_env_seeds, seed_spaces
from stateworth.problems.mdp import Action, Environment, EnvProblem
from stateworth.progress import ProgressCallback, ignore_progress
from stateworth.runtime.parallel import raise_if_cancelled
from stateworth.runtime.rng import derive_run_keys

type ActionSelector = Callable[[Hashable], Action]
# Receives state, action, reward, next_state, terminated and truncated.
type TransitionCallback = Callable[[Hashable, Action, float, Hashable, bool, bool], None]

_STEPS_PER_CHECK = 2000  # Cancellation and episode length are checked, and progress reported, this often.


class EpisodeOutcome(NamedTuple):
    """The totals of one finished episode."""

    total_reward: float
    discounted_return: float
    length: int
    terminated: bool  # False if the episode was truncated.


class EnvRun:
    """One run of an environment, which can be paused after any step.

    A hashable observation is used as the state directly. Any other is converted by `to_hashable_state`.
    A continuous observation becomes a flat tuple of numbers.
    If the environment gives an action mask with the observation, the state is a `MaskedState`.

    Args:
        problem: Supplies the environment, which is opened and reset here.
        seed: The run's 64-bit seed. It determines the first reset, the spaces and the global generators.
        exit_stack: Closes the environment. The run must be its only user.

    Attributes:
        episode_return: The undiscounted return of the unfinished episode so far.

    Raises:
        InputError: If `env.reset` does not follow Gymnasium's interface.
    """

    def __init__(self, problem: EnvProblem, seed: int, exit_stack: ExitStack) -> None:
        self.step_count = 0
        self.episode_count = 0
        self._exit_stack = exit_stack
        self._open_env(problem, seed)

    def replace_env(self, problem: EnvProblem) -> None:
        """Close the environment, and continue in a new one from `problem`. Call this between episodes."""
        self._exit_stack.close()
        (seed,) = derive_run_keys(self.seed, range(1))
        self._open_env(problem, int(seed))

    def _open_env(self, problem: EnvProblem, seed: int) -> None:
        env = self._exit_stack.enter_context(problem.open_env())
        reset_seed, space_seed, global_seed = derive_env_seeds(seed, 3)
        seed_spaces(env, space_seed)
        self._global_random_state = GlobalRandomState(global_seed)
        with self._global_random_state.use_as_global():
            reset_result = env.reset(seed=reset_seed)
        is_pair = isinstance(reset_result, tuple) and len(reset_result) == 2
        if not (is_pair and isinstance(reset_result[1], dict | None)):
            raise InputError(
                f"The reset method of {problem.name} must return (observation, info), as in Gymnasium, "
                f"not {truncate_repr(reset_result)}."
            )
        observation, info = reset_result
        self.seed = seed
        self._env = env
        self._gamma = problem.gamma
        self._time_limit = problem.time_limit
        self._is_hashable = _is_hashable(observation) and problem.bounds is None
        self._to_state = to_hashable_state if problem.bounds is None else _flatten_observation
        self._step_env = _make_step_function(problem, env)
        self._mask_reader = ActionMaskReader(problem, env)
        self._state = observation if self._is_hashable else self._convert_observation(observation)
        if info and "action_mask" in info:
            self._state = self._mask_reader.attach_mask(self._state, info["action_mask"], truncated=False)
        self._episode_step = 0
        self.episode_return = 0.0
        self._discounted_return = 0.0
        self._cumulative_discount = 1.0  # gamma ** episode step

    def run_until(
        self,
        target_count: int,
        unit: BudgetUnit,
        select_action: ActionSelector,
        on_transition: TransitionCallback,
        report_progress: ProgressCallback = ignore_progress,
    ) -> list[EpisodeOutcome]:
        """Step the environment until the run has completed `target_count` episodes or steps in total.

        Args:
            target_count: The total to reach, which includes earlier calls.
            unit: What `target_count` counts.
            select_action: Returns the action for a state.
            on_transition: Called after each step.
            report_progress: Receives the number of episodes or steps completed since its last call.

        Returns:
            The episodes that ended during this call.

        Raises:
            InputError: If `env.step` does not follow Gymnasium's interface, or an episode is too long.
        """
        outcomes: list[EpisodeOutcome] = []
        while (completed_count := self._get_completed_count(unit)) < target_count:
            raise_if_cancelled()
            if unit == "episodes":
                check_episode_length(self._episode_step, limits.MAX_ENV_EPISODE_STEPS)
                max_steps, episode_limit = _STEPS_PER_CHECK, target_count
            else:
                max_steps, episode_limit = min(_STEPS_PER_CHECK, target_count - completed_count), None
            with self._global_random_state.use_as_global():
                outcomes += self._run_steps(max_steps, episode_limit, select_action, on_transition)
            report_progress(self._get_completed_count(unit) - completed_count)
        return outcomes

    def get_observation(self, current_state: Hashable) -> object:
        """Return the observation that `current_state` was converted from."""
        return strip_action_mask(current_state) if self._is_hashable else self._observation

    def _get_completed_count(self, unit: BudgetUnit) -> int:
        return self.episode_count if unit == "episodes" else self.step_count

    def _convert_observation(self, observation: object) -> Hashable:
        self._observation = observation
        return self._to_state(observation)

    def _run_steps(
        self,
        max_steps: int,
        episode_limit: int | None,
        select_action: ActionSelector,
        on_transition: TransitionCallback,
    ) -> list[EpisodeOutcome]:
        """Take `max_steps` steps, or stop at `episode_limit` episodes. Return the finished episodes."""
        # Local variables are faster than attributes in the loop.
        step_env = self._step_env
        attach_mask = self._mask_reader.attach_mask
        is_hashable = self._is_hashable
        time_limit = self._time_limit
        state = self._state
        episode_step = self._episode_step
        episode_return = self.episode_return
        discounted_return = self._discounted_return
        cumulative_discount = self._cumulative_discount
        gamma = self._gamma
        outcomes = []
        for step_count in range(1, max_steps + 1):  # noqa: B007 (it is read after the loop)
            action = select_action(state)
            step_result = step_env(action)
            try:
                next_state, reward, terminated, truncated, info = step_result
                reward = float(reward)
                has_mask = info and "action_mask" in info
            except TypeError, ValueError:
                raise InputError(
                    "An environment's step method must return (observation, reward, terminated, truncated, "
                    f"info), with one number for the reward, not {truncate_repr(step_result)}."
                ) from None
            if not is_hashable:
                next_state = self._convert_observation(next_state)
            episode_step += 1
            truncated = truncated or episode_step == time_limit
            if has_mask and info and not terminated:
                next_state = attach_mask(next_state, info["action_mask"], truncated)
            on_transition(state, action, reward, next_state, terminated, truncated)
            state = next_state
            episode_return += reward
            discounted_return += cumulative_discount * reward
            cumulative_discount *= gamma
            if terminated or truncated:
                outcomes.append(EpisodeOutcome(episode_return, discounted_return, episode_step, terminated))
                observation, info = self._env.reset()
                state = observation if is_hashable else self._convert_observation(observation)
                if info and "action_mask" in info:
                    state = attach_mask(state, info["action_mask"], False)
                episode_step = 0
                episode_return = discounted_return = 0.0
                cumulative_discount = 1.0
                self.episode_count += 1
                if self.episode_count == episode_limit:
                    break
        self._state = state
        self._episode_step = episode_step
        self.episode_return = episode_return
        self._discounted_return = discounted_return
        self._cumulative_discount = cumulative_discount
        self.step_count += step_count
        return outcomes


@dataclass
class TransitionRecorder:
    """Stores transitions as columns. Its `record_transition` method is a `TransitionCallback`."""

    state: list[Hashable] = field(default_factory=list)
    action: list[Action] = field(default_factory=list)
    reward: list[float] = field(default_factory=list)
    next_state: list[Hashable] = field(default_factory=list)
    terminated: list[bool] = field(default_factory=list)
    truncated: list[bool] = field(default_factory=list)

    def record_transition(
        self,
        state: Hashable,
        action: Action,
        reward: float,
        next_state: Hashable,
        terminated: bool,
        truncated: bool,
    ) -> None:
        """Append each argument to the column of the same name."""
        self.state.append(state)
        self.action.append(action)
        self.reward.append(reward)
        self.next_state.append(next_state)
        self.terminated.append(terminated)
        self.truncated.append(truncated)

    def wrap_callback(self, callback: TransitionCallback) -> TransitionCallback:
        """Return a callback that records each transition, and then passes it to `callback`."""
        record_transition = self.record_transition

        def record_and_call(*transition: *tuple[Hashable, Action, float, Hashable, bool, bool]) -> None:
            record_transition(*transition)
            callback(*transition)

        return record_and_call


@contextmanager
def open_env_run(problem: EnvProblem, seed: int, run_index: int) -> Iterator[EnvRun]:
    """Yield run `run_index` of `problem` under `seed`, on an environment that no other run has changed."""
    (run_key,) = derive_run_keys(seed, range(run_index, run_index + 1))
    with ExitStack() as exit_stack:
        yield EnvRun(problem, int(run_key), exit_stack)


def _make_step_function(
    problem: EnvProblem, env: Environment
) -> Callable[[Action], tuple[object, float, bool, bool, dict[str, object] | None]]:
    """Return a function that steps `env` with the action that a label in `problem.actions` stands for."""
    if not isinstance(problem.actions[0], str):
        return env.step
    dtype = env.action_space.dtype  # type: ignore[attr-defined]
    arrays = KeyDefaultDict[Action, np.ndarray](lambda label: np.array(json.loads(str(label)), dtype))
    return lambda label: env.step(arrays[label].copy())  # The environment may modify its argument.


def convert_to_plain_state(state: Hashable) -> Hashable:
    """Return `state` as Python scalars and tuples, which compare equal across runs. A mask is kept."""
    if type(state) is MaskedState:
        return state._replace(state=to_hashable_state(state.state))
    return to_hashable_state(state)


def sort_states(states: Collection[Hashable]) -> list[Hashable]:
    """Return `states` sorted by value, or by their text if their types cannot be compared."""
    try:
        return sorted(states, key=to_hashable_state)
    except TypeError:
        return sorted(states, key=str)


def make_state_labels(states: Iterable[Hashable]) -> pl.Series:
    """Return `states`, without masks, as a column of integers if all are integers, and otherwise of text."""
    labels = [to_hashable_state(state.state if type(state) is MaskedState else state) for state in states]
    if all(isinstance(label, int) for label in labels):
        return pl.Series(labels, dtype=pl.Int64)
    return pl.Series(map(str, labels), dtype=pl.String)


def make_distinct_state_labels(states: Collection[Hashable]) -> pl.Series:
    """Return labels for the distinct `states`. The label of a state with several masks includes the mask."""
    mask_counts = Counter(map(strip_action_mask, states))
    return make_state_labels(
        format_masked_label(state.state, state.mask)
        if type(state) is MaskedState and mask_counts[state.state] > 1
        else state
        for state in states
    )


def _flatten_observation(observation: object) -> tuple[float, ...]:
    return tuple(np.asarray(observation).ravel().tolist())


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
