"""Implementations of `Learner` that call `env.step`, for one run at a time.

The states of an environment are not known in advance, so each snapshot lists those that it covers.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.engine.env_policies import make_policy_sampler
from stateworth.engine.env_runner import EnvRun, TransitionCallback, convert_to_plain_state
from stateworth.engine.learner_records import (
    ActionValues,
    LearnerConfig,
    Snapshot,
    SnapshotCallback,
    add_totals,
)
from stateworth.engine.tabular.control import IntervalTotals
from stateworth.engine.tabular.env_agent import EnvAgent
from stateworth.observations import MaskedState, to_hashable_state
from stateworth.problems.mdp import Action, EnvProblem


class EnvPredictionLearner:
    """All prediction methods of a study, which learn from the same steps.

    Args:
        problem: Supplies the policy and the discount.
        env_run: The run to step.
        config: The methods.
    """

    def __init__(self, problem: EnvProblem, env_run: EnvRun, config: LearnerConfig) -> None:
        self._env_run = env_run
        self._config = config
        self._select_action = make_policy_sampler(problem, env_run)
        self._online_learners = [method.learner(problem.gamma) for method in config.methods]
        self._visit_counts: dict[Hashable, int] = defaultdict(int)

    def learn_until(self, target_count: int) -> None:
        visit_counts = self._visit_counts
        update_functions = [learner.update for learner in self._online_learners]

        def update_learners(
            state: Hashable,
            action: Action,
            reward: float,
            next_state: Hashable,
            terminated: bool,
            truncated: bool,
        ) -> None:
            if type(state) is MaskedState:
                state = state.state
            if type(next_state) is MaskedState:
                next_state = next_state.state
            visit_counts[state] += 1
            for update in update_functions:
                update(state, reward, next_state, terminated, truncated)

        def report_progress(count: float) -> None:
            self._config.report_progress(count * len(update_functions))

        self._env_run.run_until(
            target_count, self._config.budget_unit, self._select_action, update_learners, report_progress
        )

    def replace_model(self, problem: EnvProblem) -> None:
        self._env_run.replace_env(problem)
        self._select_action = make_policy_sampler(problem, self._env_run)

    def emit_snapshots(self, on_snapshot: SnapshotCallback) -> None:
        states = list(self._visit_counts)
        values = [[learner.value(state) for state in states] for learner in self._online_learners]
        snapshot = Snapshot(
            method_indices=np.arange(len(self._online_learners)),
            V=np.array([values], float),
            visit_counts=np.array([list(self._visit_counts.values())]),
            observed_states=[to_hashable_state(state) for state in states],
        )
        on_snapshot(snapshot)


class EnvControlLearner:
    """One control method.

    Args:
        problem: Supplies the actions and the discount.
        env_run: The run to step.
        config: The methods, and the one run that selects the agent's random stream.
        method_index: Which of `config.methods` to run.

    Attributes:
        agent: The agent, which selects the actions.
        on_transition: Receives each step, and must pass it to `agent.update`.
    """

    def __init__(
        self, problem: EnvProblem, env_run: EnvRun, config: LearnerConfig, method_index: int
    ) -> None:
        self.agent = EnvAgent(config.methods[method_index], problem, config.seed, config.runs.start)
        self._env_run = env_run
        self._config = config
        self._method_index = method_index
        self.on_transition: TransitionCallback = self.agent.update
        self._unreported_totals: list[IntervalTotals] = []
        self._has_terminated = False
        self._previous_action_counts: IntArray = np.zeros((0, len(problem.actions)), np.int64)

    def learn_until(self, target_count: int) -> None:
        config = self._config
        env_run = self._env_run
        initial_step_count, initial_return = env_run.step_count, env_run.episode_return
        episodes = env_run.run_until(
            target_count, config.budget_unit, self.agent.act, self.on_transition, config.report_progress
        )
        self._has_terminated |= any(episode.terminated for episode in episodes)
        return_sum = sum(episode.total_reward for episode in episodes)
        totals = IntervalTotals(
            episode_count=np.array([len(episodes)]),
            return_sum=np.array([return_sum]),
            discounted_return_sum=np.array([sum(episode.discounted_return for episode in episodes)]),
            length_sum=np.array([sum(episode.length for episode in episodes)]),
            step_count=np.array([env_run.step_count - initial_step_count]),
            reward_sum=np.array([return_sum + env_run.episode_return - initial_return]),
        )
        self._unreported_totals.append(totals)

    def replace_model(self, problem: EnvProblem) -> None:
        self._env_run.replace_env(problem)

    def emit_snapshots(self, on_snapshot: SnapshotCallback) -> None:
        states = [convert_to_plain_state(state) for state in self.agent.state_indices]
        # The agent's tables have spare rows, for states that it has not observed yet.
        Q = self.agent.agents.get_action_values()[0, : len(states)]
        action_counts = self.agent.agents.get_action_counts()[0, : len(states)]
        include_action_values = self._config.include_action_values
        snapshot = Snapshot(
            method_indices=np.array([self._method_index]),
            V=Q.max(axis=1).reshape(1, 1, -1),
            visit_counts=action_counts.sum(axis=1).reshape(1, -1),
            totals=add_totals(self._unreported_totals),
            action_values=self._collect_action_values(Q, action_counts) if include_action_values else None,
            observed_states=states,
            has_terminated=self._has_terminated,
        )
        self._unreported_totals.clear()
        on_snapshot(snapshot)

    def _collect_action_values(self, Q: FloatArray, total_counts: IntArray) -> ActionValues:
        """Return copies of `Q` and of the increase in `total_counts`. Both are by state and action."""
        new_counts = total_counts.copy()
        new_counts[: len(self._previous_action_counts)] -= self._previous_action_counts
        self._previous_action_counts = total_counts.copy()
        return ActionValues(Q.copy().reshape(1, -1), new_counts.reshape(1, -1))
