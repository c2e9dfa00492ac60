"""The predictors and the learners that run linear methods. See `engine.learner` for their protocol.

A run is one independent repetition of the experiment. A kernel is a learning loop compiled by Numba.
"""

import math
import struct
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache

import numpy as np
lazy from scipy.linalg import lstsq
lazy from scipy.sparse import csr_array

from stateworth import limits
from stateworth.array_types import FloatArray, IntArray, RecordArray
from stateworth.engine.env_runner import EnvRun
from stateworth.engine.learner_records import ActionValues, LearnerConfig, Snapshot, SnapshotCallback
from stateworth.engine.linear import loops
from stateworth.engine.linear.agents import LinearAgents
from stateworth.engine.linear.feature_maps import FeatureMap
from stateworth.engine.rollout import RolloutBlock, check_episode_length
from stateworth.engine.rule_compiler import compile_user_loop
from stateworth.engine.tabular.agents import select_greedy_actions
from stateworth.engine.tabular.batch_td import BatchTDPredictor
from stateworth.engine.tabular.control import compute_interval_totals
from stateworth.engine.tabular.control_kernel import CompiledMDP
from stateworth.engine.unrolling import get_unrolled_action_count
from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.methods.step_validation import make_reward_error
from stateworth.observations import MaskedState
from stateworth.problems.mdp import Action, EnvProblem
from stateworth.runtime.jit import Kernel
from stateworth.runtime.parallel import raise_if_cancelled

_OPERATIONS_PER_CALL = 2**26  # Keeps each kernel call short, because a kernel cannot be interrupted.
_MAX_BUFFERED_STEPS_PER_CALL = 2**20  # Over all runs. It bounds the spare capacity of their step buffers.
_STEPS_PER_GENERATOR = 2**12
_MAX_UNROLLED_TILING_COUNT = 32


@lru_cache(maxsize=256)
def _compile_loop(
    build_loop: Callable[..., Callable[..., object]], *options: Hashable, nogil: bool = True
) -> Kernel:
    return Kernel(build_loop(*options), allocates=False, nogil=nogil)


class LinearPredictor:
    """The runs of one incremental prediction method, which learn from blocks of sampled steps."""

    def __init__(self, config: LearnerConfig, method_index: int, gamma: float) -> None:
        features = config.feature_maps[method_index]
        action_mask = np.ones((len(features.basis.indptr) - 1, 1), bool)
        self._agents = LinearAgents(config.methods[method_index], features, gamma, action_mask, config)
        self._kernel = _compile_loop(loops.build_prediction_loop, self._agents.kernel_config)

    @property
    def visit_counts(self) -> IntArray:
        return self._agents.arrays.action_counts[..., 0]

    def update(self, transitions: RecordArray, block: RolloutBlock) -> None:
        self._kernel(*self._agents.prepare_arguments(int(block.step_count.max())), transitions, block)

    def get_values(self) -> FloatArray:
        return self._agents.compute_action_values().swapaxes(1, 2)


class LSTDPredictor(BatchTDPredictor):
    """Least-squares TD (Sutton and Barto, section 9.8): the w for which sum(delta x) = 0 over all steps.

    Where the steps do not determine w, the solution is the one closest to the initial weights. A feature that
    is 0 in every visited state keeps its initial weight.
    """

    def __init__(self, transitions: RecordArray, features: FeatureMap, run_count: int) -> None:
        assert features.matrix is not None
        self._X, self._initial_weights = features.matrix, features.initial_weights
        super().__init__(transitions, (self._X @ self._initial_weights)[None], run_count)

    def get_values(self) -> FloatArray:
        X, transitions = self._X, self._transitions
        state_count = X.shape[0]
        V = np.empty((len(self.visit_counts), 1, state_count))
        for run, counts in enumerate(self._transition_counts):
            raise_if_cancelled()
            taken = np.flatnonzero(counts)
            pairs = (transitions["state"][taken], transitions["next_state"][taken])
            discounted_counts = csr_array(
                (counts[taken] * transitions["discount"][taken], pairs), (state_count,) * 2
            )
            # Row s sums x(S) - gamma x(S') over the steps from s.
            differences = X.multiply(self.visit_counts[run][:, None]).tocsr() - discounted_counts @ X
            norms = np.sqrt(X.multiply(X).T @ self.visit_counts[run])
            seen = np.flatnonzero(norms)
            scales = 1 / norms[seen]  # The rank test of `lstsq` must not depend on the units of a feature.
            A = (X.T @ differences)[seen][:, seen].toarray() * np.outer(scales, scales)
            b = X.T @ (self._reward_sums[run] - differences @ self._initial_weights)
            weights = self._initial_weights.copy()
            if len(seen):
                weights[seen] += scales * lstsq(A, scales * b[seen], 1e-12, lapack_driver="gelsy")[0]
            V[run, 0] = X @ weights
        return V


class LinearControlLearner:
    """The snapshots of one linear control method.

    With continuous states, a snapshot has one placeholder state, whose value is NaN if the run has diverged.

    Attributes:
        agents: The weights and counters of the runs.
    """

    def __init__(
        self, config: LearnerConfig, method_index: int, gamma: float, action_mask: np.ndarray
    ) -> None:
        method, features = config.methods[method_index], config.feature_maps[method_index]
        self.agents = LinearAgents(method, features, gamma, action_mask, config)
        self._config = config
        self._method_index = method_index
        self._previous_records = self.agents.records.copy()
        self._previous_action_counts: IntArray | int = 0

    def emit_snapshots(self, on_snapshot: SnapshotCallback) -> None:
        agents, records = self.agents, self.agents.records
        action_counts, action_mask = agents.arrays.action_counts, agents.arrays.action_mask
        V: FloatArray = np.zeros((len(records), 1))
        greedy_actions = action_values = None
        if agents.features.matrix is not None:
            Q = np.where(action_mask, agents.compute_action_values(), -np.inf)
            V, greedy_actions = select_greedy_actions(Q, records)
            if self._config.include_action_values:
                total_counts = action_counts[:, action_mask]
                action_values = ActionValues(Q[:, action_mask], total_counts - self._previous_action_counts)
                self._previous_action_counts = total_counts
        V[agents.find_diverged_runs()] = np.nan
        snapshot = Snapshot(
            method_indices=np.array([self._method_index]),
            V=V[:, None],
            visit_counts=action_counts.sum(axis=2),
            totals=compute_interval_totals(self._previous_records, records),
            action_values=action_values,
            greedy_actions=greedy_actions,
            has_terminated=bool(records["termination_count"].any()),
        )
        records["return_sum"] = records["discounted_return_sum"] = 0
        self._previous_records = records.copy()
        on_snapshot(snapshot)


class CompiledLinearLearner(LinearControlLearner):
    """One linear control method, whose runs act in a transition model or a step function in compiled code.

    Args:
        model: The compiled transition model, or the problem with the step function.
        gamma: The discount factor.
        config: The methods, their features and the runs.
        method_index: Which of `config.methods` to run.
    """

    def __init__(
        self, model: CompiledMDP | EnvProblem, gamma: float, config: LearnerConfig, method_index: int
    ) -> None:
        action_mask = (
            model.action_mask
            if isinstance(model, CompiledMDP)
            else np.ones((1, len(model.actions)), np.bool_)
        )
        super().__init__(config, method_index, gamma, action_mask)
        self.replace_model(model)

    def replace_model(self, model: CompiledMDP | EnvProblem) -> None:
        agents = self.agents
        self._model: CompiledMDP | loops.ContinuousModel
        self._kernel: Callable[..., object]
        if isinstance(model, CompiledMDP):
            self._model = model
            self._kernel = _compile_loop(
                loops.build_control_loop, agents.kernel_config, None, loops.LoopShape()
            )
            return
        assert model.dynamics is not None
        function = model.dynamics.function
        self._model = loops.ContinuousModel(*model.dynamics.start, model.time_limit or np.iinfo(np.int64).max)
        tiling_count = agents.features.basis.max_active_count if agents.features.kind != "fourier" else 0
        shape = loops.LoopShape(
            agents.features.dimension_count,
            get_unrolled_action_count(len(model.actions)),
            tiling_count if tiling_count <= _MAX_UNROLLED_TILING_COUNT else 0,
        )
        if function.__module__.startswith("stateworth."):
            self._kernel = _compile_loop(loops.build_control_loop, agents.kernel_config, function, shape)
        else:  # The function may read globals that have changed, so its kernel is not reused here.
            loop = loops.build_control_loop(agents.kernel_config, function, shape)
            self._kernel = compile_user_loop(loop, [function], "step function")

    def learn_until(self, target_count: int) -> None:
        agents, records, basis = self.agents, self.agents.records, self.agents.features.basis
        is_episode_unit = self._config.budget_unit == "episodes"
        completed_counts = records["episode_count" if is_episode_unit else "step_count"]  # A view.
        active_count = basis.max_active_count or int(np.diff(basis.indptr).max())
        operations_per_step = active_count * (len(agents.arrays.pi) + 1) + agents.method.rule_config.n
        step_count = _OPERATIONS_PER_CALL // operations_per_step
        if agents.kernel_config.is_buffered:
            step_count = min(step_count, _MAX_BUFFERED_STEPS_PER_CALL)
        step_count = step_count // len(records) + 1
        while remaining_count := target_count * len(records) - completed_counts.sum():
            raise_if_cancelled()
            arguments = agents.prepare_arguments(step_count)
            self._kernel(*arguments, self._model, target_count, is_episode_unit, step_count)
            if not np.isfinite(records["reward_magnitude_sum"].sum() + agents.arrays.observations.sum()):
                raise InputError("The step function returned a state or a reward that is not finite.")
            if is_episode_unit:
                # A diverged run may never finish an episode, so it counts as being at the checkpoint.
                is_diverged = agents.find_diverged_runs()
                completed_counts[is_diverged] = target_count
                check_episode_length(records["episode_step"].max(), limits.MAX_EPISODE_STEPS)
            self._config.report_progress(
                remaining_count - (target_count * len(records) - completed_counts.sum())
            )


class EnvLinearLearner(LinearControlLearner):
    """One run of a linear control method on an environment that is stepped from Python.

    Args:
        problem: Supplies the actions and the discount.
        env_run: The run to step.
        config: The methods, their features, and the one run that selects the agent's random stream.
        method_index: Which of `config.methods` to run.
    """

    def __init__(
        self, problem: EnvProblem, env_run: EnvRun, config: LearnerConfig, method_index: int
    ) -> None:
        super().__init__(config, method_index, problem.gamma, np.ones((1, len(problem.actions)), bool))
        self._problem, self._env_run = problem, env_run
        features = self.agents.features
        self._transition_buffer = np.zeros(loops.OBSERVATION_OFFSET + features.dimension_count)
        self._pack_transition = struct.Struct(f"{len(self._transition_buffer)}d").pack_into
        self._buffer_view = self._transition_buffer.data
        self._feature_function = features.function
        self._input_length = features.dimension_count
        self._input_description = (
            f"{'A feature vector' if features.function else 'An observation'} of {problem.name}"
        )
        self._has_mask = False
        self._action_generator = self._generate_actions()
        self._next_action_index: int | None = None  # None between episodes.

    def learn_until(self, target_count: int) -> None:
        config = self._config
        self._env_run.run_until(
            target_count, config.budget_unit, self._select_action, self._learn_step, config.report_progress
        )

    def replace_model(self, problem: EnvProblem) -> None:
        self._env_run.replace_env(problem)

    def _select_action(self, state: Hashable) -> Action:
        if self._next_action_index is None:
            self._next_action_index = self._send_step(0.0, loops.EPISODE_START, state)
        return self._problem.actions[self._next_action_index]

    def _learn_step(
        self, state: Hashable, action: Action, reward: float, next_state: Hashable,
        terminated: bool, truncated: bool,
    ) -> None:  # fmt: skip
        if not math.isfinite(reward):
            raise make_reward_error(state, reward)
        if terminated:  # The terminal observation is not needed, and may be invalid.
            self._buffer_view[loops.REWARD], self._buffer_view[loops.STEP_TYPE] = reward, loops.TERMINATED  # type: ignore[call-overload]
            next(self._action_generator)
        else:
            step_type = loops.TRUNCATED if truncated else loops.CONTINUING
            self._next_action_index = self._send_step(reward, step_type, next_state)
        if terminated or truncated:
            self._next_action_index = None

    def _send_step(self, reward: float, step_type: int, state: Hashable) -> int:
        """Pass a step that led to `state` to the compiled agent, and return the index of its next action."""
        if type(state) is MaskedState or self._has_mask:
            self._has_mask = type(state) is MaskedState
            self.agents.arrays.action_mask[0] = not self._has_mask
            if type(state) is MaskedState:
                self.agents.arrays.action_mask[0, list(state.action_indices)] = True
                state = state.state
        components = state
        if self._feature_function is not None:
            components = np.ravel(
                np.array(self._feature_function(self._env_run.get_observation(state)))
            ).tolist()
        check_observation(components, self._input_length, self._input_description)
        self._pack_transition(self._buffer_view, 0, reward, step_type, *components)  # type: ignore[misc]
        return next(self._action_generator)

    def _generate_actions(self) -> Iterator[int]:
        """Yield the actions of successive compiled generators, and extend the buffers between them."""
        start_generator = _compile_loop(loops.build_env_generator, self.agents.kernel_config, nogil=False)
        while True:
            # The compiled generator has no reference counting, so this variable must keep its arrays alive.
            arguments = self.agents.prepare_arguments(_STEPS_PER_GENERATOR + 1)
            yield from start_generator(*arguments, self._transition_buffer, _STEPS_PER_GENERATOR)


def check_observation(components: object, length: int, description: str) -> None:
    """Raise `InputError` about `description` unless `components` are `length` finite numbers."""
    try:
        if len(components) == length and math.isfinite(sum(components)):  # type: ignore[arg-type, call-overload]
            return
    except TypeError:
        pass
    raise InputError(
        f"{description} must consist of {length:,} finite numbers, not {truncate_repr(components)}."
    )
