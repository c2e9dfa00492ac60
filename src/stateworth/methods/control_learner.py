"""The online learner of the control methods. The notes on speed in `learners` apply here as well."""

import random
from collections.abc import Callable, Hashable, Iterable

import numpy as np
lazy import polars as pl

from stateworth.errors import InputError
from stateworth.messages import format_list
from stateworth.methods.base import Method
from stateworth.methods.dictionaries import (
    MAX_ACTION_COUNT,
    ArrayRows,
    TableStack,
    create_memory,
    create_model,
    get_pending_update,
)
from stateworth.methods.exploration import (
    EPSILON_GREEDY_BIT_COUNT,
    SAMPLE_BIT_COUNT,
    greedy,
    sample_action,
    sample_epsilon_greedy,
)
from stateworth.methods.learners import INFINITY, NEGATIVE_INFINITY, OnlineLearner, build_value_table
from stateworth.methods.memory import get_pair_index
from stateworth.methods.model import Model
from stateworth.methods.schedules import evaluate_schedule
from stateworth.methods.signature import TERMINAL_STATE, ControlStorage
from stateworth.methods.step_validation import ARGUMENT_ERRORS, make_reward_error, validate_step_arguments
from stateworth.methods.traces import flush_action_values
from stateworth.methods.user_rules import adapt_selection_function
from stateworth.validation import parse_int, parse_seed


class ControlLearner(OnlineLearner):
    """An online learner of action values. `ControlMethod.learner` creates it.

    In each step, call `act` to select an action, take that action, and then call `update`.
    """

    def __init__(self, method: Method, gamma: float, actions: object, seed: int) -> None:
        super().__init__(method, gamma)
        self._action_source = _parse_actions(actions, method.name)
        self._random = random.Random(parse_seed(seed))
        # Rules receive indices. `_state_indices` gives a state's index S in the lists below, and an action's
        # index A is its position in `_available_actions[S]`.
        self._state_indices: dict[Hashable, int] = {}
        self._available_actions: list[list[object]] = []
        table_class = ArrayRows if method.is_user_defined else list
        self._Q: list[list[float]] = table_class()
        self._double_q_tables: list[list[list[float]]] = [table_class(), table_class()]
        self._update_counts: tuple[list[list[int]], ...] = ([], [])  # By Double Q table index, S and A.
        self._visit_counts: list[int] = []
        self._memory = create_memory(method.rule_config, gamma, self._Q)
        # The (S_next, A_next) of the last update's target, stored so that `act` returns A_next in S_next.
        self._pending_action: tuple[int, int] | None = None
        config = method.rule_config
        self._episode_count = 0
        self._storage = ControlStorage(pi=[], counts=table_class(), tables=TableStack())
        if "tables" in method.optional_parameters:
            self._storage.tables.extend(ArrayRows() for _ in range(config.table_count))
        # Planning has its own random stream, so that `planning` does not affect the exploration draws.
        self._planning_state: tuple[Model, random.Random] | None = None
        if config.planning:
            self._planning_state = create_model(config.planning, gamma), random.Random(f"planning {seed}")

    def _precompute_attributes(self) -> None:
        super()._precompute_attributes()
        config = self._config = self.method.rule_config
        declared = self.method.optional_parameters
        self._epsilon_schedule = config.epsilon.to_table()
        self._constant_epsilon = config.epsilon.constant
        self._is_epsilon_greedy = config.is_epsilon_greedy
        self._select = config.select and adapt_selection_function(config.select, config.custom_parameters)
        self._needs_next_action = "A_next" in declared
        self._needs_policy = "pi" in declared
        self._needs_counts = "counts" in declared or config.ucb > 0
        self._has_double_q = "Q1" in declared
        self._has_traces = config.lambda_ > 0

    def __setstate__(self, state: dict[str, object]) -> None:
        # A pickle of version 0.1 lacks these attributes, and its method reads none of their contents.
        storage = ControlStorage(pi=[], counts=[], tables=TableStack())
        super().__setstate__({"_episode_count": 0, "_storage": storage, "_planning_state": None, **state})

    def act(self, state: Hashable, explore: bool = True) -> object:
        """Select an action.

        Args:
            state: The current state.
            explore: True selects an action with the method's exploration, and False a greedy action.

        Returns:
            One of the actions of `state`.

        Raises:
            InputError: If `state` is not hashable or has no actions.
        """
        try:
            S = self._state_indices.get(state) or self._register_state(state)
            if not explore:
                A = greedy(self._get_current_values(S), self._random.getrandbits(SAMPLE_BIT_COUNT))
                return self._available_actions[S][A]
        except ARGUMENT_ERRORS:
            validate_step_arguments([state], explore=explore)
            raise
        if self._pending_action:
            pending_state, A = self._pending_action
            self._pending_action = None
            if pending_state == S:
                return self._available_actions[S][A]
        return self._available_actions[S][self._sample_action(S)]

    def update(
        self,
        state: Hashable,
        action: object,
        reward: float,
        next_state: Hashable,
        terminated: bool = False,
        truncated: bool = False,
    ) -> None:
        """Update the action values with one step.

        A method such as Sarsa selects its next action here, and the next call of `act` returns that action.

        Args:
            state: The state before the step.
            action: The action taken.
            reward: The reward of the step.
            next_state: The state after the step. None implies `terminated`.
            terminated: Whether `next_state` is terminal.
            truncated: Whether the episode stops here in a non-terminal state, as at a time limit.

        Raises:
            InputError: If a state is not hashable, `state` lacks `action`, or `reward` is not finite.
        """
        try:
            if not NEGATIVE_INFINITY < reward < INFINITY:
                raise make_reward_error(state, reward)
            reward = float(reward)
            S = self._state_indices.get(state) or self._register_state(state)
            if terminated or next_state is None:
                rule = self._terminal_rule
                S_next, discount, ended = S, 0.0, True
            else:
                rule = self._rule
                S_next = self._state_indices.get(next_state) or self._register_state(next_state)
                discount, ended = self.gamma, bool(truncated)
        except ARGUMENT_ERRORS:
            validate_step_arguments([state, next_state], reward, terminated=terminated, truncated=truncated)
            raise
        try:
            A = self._available_actions[S].index(action)
        except TypeError, ValueError:
            available = format_list(map(repr, self._available_actions[S]))
            raise InputError(f"State {state!r} has no action {action!r}. Choose from: {available}.") from None

        table_index = self._random.getrandbits(1) if self._has_double_q else 0
        self._visit_counts[S] += 1
        if self._needs_counts:
            self._storage.counts[S][A] += 1
        update_counts = self._update_counts[table_index][S]
        update_counts[A] += 1
        alpha = self._constant_step or evaluate_schedule(self._step_schedule, update_counts[A])
        if self._planning_state:
            self._learn_and_plan(*self._planning_state, (S, A, reward, S_next, discount, alpha))
        elif self._needs_only_alpha:
            rule(self._Q, S, A, reward, S_next, discount, alpha)
        else:
            A_next = self._sample_action(S_next) if self._needs_next_action else 0
            self._pending_action = (S_next, A_next) if self._needs_next_action and not ended else None
            epsilon = self._constant_epsilon or self._get_epsilon(S_next)
            if self._needs_policy:
                self._storage = self._storage._replace(pi=np.array(self._compute_policy(S_next)))
            random_bits = self._random.getrandbits(SAMPLE_BIT_COUNT)
            Q1, Q2 = self._double_q_tables[table_index], self._double_q_tables[1 - table_index]
            rule(
                self._Q, S, A, reward, S_next, discount, alpha, ended, self._memory,
                A_next, epsilon, random_bits, Q1, Q2, self._storage, self._parameter_values,
            )  # fmt: skip
        if ended:
            self._episode_count += 1

    def _learn_and_plan(self, model: Model, planning_random: random.Random, step: tuple[float, ...]) -> None:
        """Pass the real `step` to the planner, and then perform the planning updates."""
        assert self._config.planning
        learn, simulate = self._config.planning.planner
        learn(self._Q, *step, model)
        if simulate:
            rule, Q = self._rule, self._Q
            for _ in range(model.update_count):
                rule(Q, *simulate(model, planning_random.getrandbits(2 * SAMPLE_BIT_COUNT)))

    def _apply_terminal_rule(self, *arguments: object) -> None:
        Q, S, A, R, _, *remaining = arguments
        assert isinstance(S, int)
        tables = (self._Q, *self._double_q_tables, self._storage.counts, *self._storage.tables)
        for table in tables:
            table.append([0.0] * len(self._Q[S]))
        try:
            self._rule(Q, S, A, R, TERMINAL_STATE, *remaining)
        finally:
            for table in tables:
                table.pop()

    def action_values(self, state: Hashable) -> dict[object, float]:
        """Return the current estimate of each action of `state`."""
        S = self._register_state(state)
        return dict(zip(self._available_actions[S], self._get_current_values(S), strict=True))

    def probabilities(self, state: Hashable) -> dict[object, float]:
        """Return the probability that `act` selects each action of `state`.

        Raises:
            InputError: If the method has a `select` function, whose probabilities are unknown.
        """
        if self._select:
            raise InputError(
                f"{self.method.label} has a `select` function, so its probabilities are unknown."
            )
        S = self._register_state(state)
        return dict(zip(self._available_actions[S], self._compute_policy(S), strict=True))

    @property
    def values(self) -> dict[Hashable, dict[object, float]]:
        """The current action values of each state seen so far."""
        return {state: self.action_values(state) for state in self._state_indices}

    @property
    def table(self) -> pl.DataFrame:
        """The current estimates, with the columns "state", "action" and "value"."""
        states: list[object] = []
        actions: list[object] = []
        values: list[float] = []
        for state, action_values in self.values.items():
            states += [state] * len(action_values)
            actions += action_values.keys()
            values += action_values.values()
        return build_value_table({"state": states, "action": actions}, values)

    def _register_state(self, state: Hashable) -> int:
        """Return the index of `state`, after adding its rows to the tables if it is new."""
        if state not in self._state_indices:
            raw_actions = self._action_source(state) if callable(self._action_source) else self._action_source
            actions = list(raw_actions) if np.iterable(raw_actions) else []
            if not actions:
                raise InputError(f"State {state!r} has no actions. If it is terminal, pass terminated=True.")
            self._state_indices[state] = len(self._available_actions)
            self._available_actions.append(actions)
            initial_value = self.method.get_initial_value(state)
            for table in (self._Q, *self._double_q_tables):
                table.append([initial_value] * len(actions))
            table_initial = self._config.table_initial
            for table in self._storage.tables:
                table.append([initial_value if table_initial is None else table_initial] * len(actions))
            for counts in self._update_counts:
                counts.append([0] * len(actions))
            if self._needs_counts:
                self._storage.counts.append([0] * len(actions))
            self._visit_counts.append(0)
        return self._state_indices[state]

    def _get_epsilon(self, S: int) -> float:
        count = self._episode_count if self._config.epsilon.counts_episodes else self._visit_counts[S]
        return evaluate_schedule(self._epsilon_schedule, count + 1)

    def _sample_action(self, S: int) -> int:
        if self._has_traces:
            flush_action_values(self._memory, S, len(self._Q[S]))
        epsilon = self._constant_epsilon or self._get_epsilon(S)
        random_bits = self._random.getrandbits(EPSILON_GREEDY_BIT_COUNT)
        if self._is_epsilon_greedy:
            return sample_epsilon_greedy(self._Q[S], epsilon, random_bits)
        if self._select:
            luck = random_bits >> SAMPLE_BIT_COUNT
            return self._select(
                self._Q, S, epsilon, luck, self._memory, self._storage, self._parameter_values
            )
        return sample_action(self._compute_policy(S), random_bits)

    def _compute_policy(self, S: int) -> list[float]:
        """Return the probability of each action in S."""
        pi = [0.0] * len(self._Q[S])
        counts = self._storage.counts[S] if self._needs_counts else ()
        config = self._config
        config.fill_policy(self._get_current_values(S), counts, self._get_epsilon(S), config.policy_scale, pi)
        return pi

    def _get_current_values(self, S: int) -> list[float]:
        """Return Q[S] including pending trace updates, without modifying it."""
        return [
            value + get_pending_update(self._memory, get_pair_index(self._memory, S, A))
            for A, value in enumerate(self._Q[S])
        ]


def _parse_actions(
    actions: object, method_name: str
) -> list[object] | Callable[[Hashable], Iterable[object]]:
    if actions is None:
        raise InputError(
            f"A {method_name} learner needs `actions`: the number of actions, a list of actions, "
            "or a function from a state to its actions."
        )
    if callable(actions):
        return actions
    if np.iterable(actions):
        return list(actions)
    return list(range(parse_int("actions", actions, 1, MAX_ACTION_COUNT)))
