"""The storage of linear agents: independent runs of one method. `agent_functions` reads and updates it.

An agent counts its actions by state and action. With continuous states, all observations count as state 0.
"""

from typing import NamedTuple

import numpy as np

from stateworth import limits
from stateworth.approximation.bases import Basis, BasisKind
from stateworth.array_types import BoolArray, FloatArray, IntArray, RecordArray
from stateworth.engine.learner_records import LearnerConfig
from stateworth.engine.linear.feature_maps import FeatureMap
from stateworth.engine.tabular.schedule_cache import ScheduleArrays, ScheduleCache
from stateworth.methods.base import Method
from stateworth.methods.exploration import PolicyFunction
from stateworth.methods.linear import WEIGHT_DTYPE
from stateworth.methods.schedules import parse_schedule
from stateworth.methods.signature import Rule, get_optional_parameters
from stateworth.runtime.rng import derive_run_keys

FEATURE_ROW_COUNT = 3  # Rows 0 and 1 alternate between x(S) and x(S'). Row 2 is for a buffered step.
STEP_TABLE_SHAPE = (3, 2)  # Three tables (Q, and the two of Double Q-learning) of two states (S and S').

# Replaces the default 1/n if features overlap: sample averaging then converges arbitrarily slowly.
_OVERLAPPING_FEATURES_STEP = parse_schedule("step", "n^-0.55")
_BYTES_PER_WEIGHT = 32
_BYTES_PER_BUFFERED_STEP = 24  # Excluding the observation.
_UNLIMITED = np.iinfo(np.int64).max


# The scalars of one run. They include the fields of `methods.linear.UpdateState`.
_RECORD_DTYPE = np.dtype(
    [
        ("key", "u8"),  # Identifies the run's random stream.
        ("action", "i8"),
        ("step_count", "i8"),
        ("episode_count", "i8"),
        ("termination_count", "i8"),
        ("episode_step", "i8"),
        ("episode_return", "f8"),
        ("discounted_return", "f8"),
        ("discount_product", "f8"),  # gamma ** episode_step
        ("return_sum", "f8"),  # This field and the next cover the episodes since the previous checkpoint.
        ("discounted_return_sum", "f8"),
        ("error_sum", "f8"),  # The sum of |target - value| over the updates.
        ("reward_magnitude_sum", "f8"),  # The sum of |R| over the steps.
        ("buffer_length", "i8"),  # The number of steps that wait for an n-step or Monte Carlo update.
        ("batch_count", "i8"),  # The number of times that buffered steps have been updated.
        ("step_scale", "f8"),
        ("decay_product", "f8"),
        ("cumulative_error", "f8"),
        ("traced_count", "i8"),
        ("old_value", "f8"),
    ]
)


class KernelConfig(NamedTuple):
    """The compile-time constants of a learning loop."""

    rule: Rule  # The one-step rule that gives the target.
    is_control: bool
    basis_kind: BasisKind
    trace: str | None  # The kind of eligibility trace, if lambda is positive.
    is_buffered: bool  # Whether updates wait for an n-step or Monte Carlo return.
    is_first_visit: bool
    is_step_varying: bool
    is_epsilon_varying: bool
    fill_policy: PolicyFunction | None  # None for epsilon-greedy selection.


class Parameters(NamedTuple):
    """The run-time constants of a learning loop."""

    gamma: float
    lambda_: float
    n: int  # The number of rewards in a target. It is unlimited for Monte Carlo.
    max_episode_steps: int  # After this many steps, Monte Carlo control updates as if truncated.
    step_scale: float  # Multiplies the step size at the start of the run.
    # The fraction of the step size and of epsilon that each step and each episode subtracts.
    annealing_per_step: float
    annealing_per_episode: float
    is_epsilon_by_episode: bool
    policy_scale: float
    step_schedules: ScheduleArrays
    epsilon_schedules: ScheduleArrays


class AgentArrays(NamedTuple):
    """The arrays of all runs. Those that a method does not need have no entries."""

    # The first axis is the run.
    records: RecordArray
    observations: FloatArray  # The current observation. For a transition model, it is the state's index.
    weights: RecordArray  # This field and the next two are those of `LinearMemory`.
    update_counts: IntArray
    traced_indices: IntArray
    action_counts: IntArray  # By state and action.
    visit_batches: IntArray  # By state and action: the `batch_count` of its latest first-visit update.
    buffered_observations: FloatArray  # The step buffer consists of this field and the next three.
    buffered_actions: IntArray
    buffered_rewards: FloatArray
    buffered_returns: FloatArray

    # The runs share these.
    action_mask: BoolArray  # By state and action: whether the action is available.
    pi: FloatArray  # The action probabilities in one state.
    feature_values: FloatArray  # The rows of this field and the next are the storage of `Features`.
    feature_indices: IntArray
    Q: FloatArray  # The tabular rule's view of one step, with the shape (*STEP_TABLE_SHAPE, action count).


class LinearAgents:
    """The runs `config.runs` of the linear `method`.

    Args:
        method: The method.
        features: Its features on the problem.
        gamma: The discount factor.
        action_mask: By state and action: whether the action is available. Prediction has one action.
        config: The runs, the seed and the budget.

    Raises:
        InputError: If the weights do not fit in memory.
    """

    def __init__(
        self,
        method: Method,
        features: FeatureMap,
        gamma: float,
        action_mask: BoolArray,
        config: LearnerConfig,
    ) -> None:
        assert method.features is not None
        self.method, self.features = method, features
        rule_config = method.rule_config
        step, trace = rule_config.step, method.trace
        step_scale = 1 / features.max_squared_norm
        if "step" in method.given_parameters:
            step_scale = step_scale if method.features.kind == "tiles" else 1.0
        elif step.constant is None and not features.is_one_hot:
            step = _OVERLAPPING_FEATURES_STEP
        if "trace" not in method.given_parameters and method.features.kind == "tiles":
            trace = "replacing"  # A tile stays active for many steps, so accumulating traces often diverge.
        self._step_cache, self._epsilon_cache = ScheduleCache([step]), ScheduleCache([rule_config.epsilon])
        self.kernel_config = KernelConfig(
            rule=method.one_step_rule,
            is_control=method.is_control,
            basis_kind=features.kind,
            trace=trace if rule_config.lambda_ else None,
            is_buffered=method.requires_termination or rule_config.n > 1,
            is_first_visit=method.is_first_visit and features.kind == "rows",
            is_step_varying=self._step_cache.is_varying,
            is_epsilon_varying=self._epsilon_cache.is_varying,
            fill_policy=None if rule_config.is_epsilon_greedy else rule_config.fill_policy,
        )
        annealing_rate = 1 / config.budget_size if method.features.anneal else 0.0
        self._parameters = Parameters(
            gamma=gamma,
            lambda_=float(rule_config.lambda_),
            n=_UNLIMITED if method.requires_termination else rule_config.n,
            max_episode_steps=rule_config.max_episode_steps or _UNLIMITED,
            step_scale=step_scale,
            annealing_per_step=annealing_rate * (config.budget_unit == "steps"),
            annealing_per_episode=annealing_rate * (config.budget_unit == "episodes"),
            is_epsilon_by_episode=rule_config.epsilon.counts_episodes,
            policy_scale=rule_config.policy_scale,
            step_schedules=self._step_cache.get_arrays(0),
            epsilon_schedules=self._epsilon_cache.get_arrays(0),
        )
        self.arrays = self._allocate_arrays(action_mask, len(config.runs))
        self.records = self.arrays.records
        self.records["key"] = derive_run_keys(config.seed, config.runs)

    def _allocate_arrays(self, action_mask: BoolArray, run_count: int) -> AgentArrays:
        config, basis = self.kernel_config, self.features.basis
        action_count = action_mask.shape[1]
        vector_count = action_count * (2 if has_double_q(config) else 1)
        weight_count = basis.feature_count * vector_count
        # `traced_indices` holds 32-bit indices, so a run cannot have more weights than 2^32 either.
        limits.check_memory(
            _BYTES_PER_WEIGHT * run_count * weight_count if weight_count < 2**32 else np.inf,
            f"Storing {weight_count:,} weights for each run of {self.method.label}",
            "Use fewer features or actions.",
        )
        records = np.zeros(run_count, _RECORD_DTYPE)
        records["decay_product"] = records["discount_product"] = 1
        weights = np.zeros((run_count, basis.feature_count, vector_count), WEIGHT_DTYPE)
        if self.features.initial_weights.any():  # Pages that are never written use no memory.
            weights["base"] = self.features.initial_weights[:, None]
        return AgentArrays(
            records=records,
            observations=np.zeros((run_count, self.features.dimension_count)),
            weights=weights.reshape(run_count, weight_count),
            update_counts=np.zeros((run_count, weight_count * config.is_step_varying), np.int64),
            traced_indices=np.zeros((run_count, weight_count + 1 if config.trace else 0), np.uint32),
            action_counts=np.zeros((run_count, *action_mask.shape), np.int64),
            visit_batches=np.zeros(
                (run_count, len(action_mask) * config.is_first_visit, action_count), np.int64
            ),
            buffered_observations=np.zeros((run_count, 0, self.features.dimension_count)),
            buffered_actions=np.zeros((run_count, 0), np.int64),
            buffered_rewards=np.zeros((run_count, 0)),
            buffered_returns=np.zeros((run_count, 0)),
            action_mask=np.array(action_mask),
            feature_indices=np.zeros((FEATURE_ROW_COUNT, basis.max_active_count), np.uint32),
            feature_values=np.zeros((FEATURE_ROW_COUNT, basis.max_active_count)),
            Q=np.zeros((*STEP_TABLE_SHAPE, action_count)),
            pi=np.zeros(action_count),
        )

    def prepare_arguments(self, max_step_count: int) -> tuple[AgentArrays, Basis, Parameters]:
        """Return the arguments of a kernel call in which no run takes more than `max_step_count` steps."""
        parameters = self._parameters
        if self.kernel_config.is_buffered:
            required_length = int(self.records["buffer_length"].max()) + max_step_count
            self._reserve_step_buffer(min(required_length, parameters.n, parameters.max_episode_steps))
        max_count = int(self.records["step_count"].max()) + max_step_count
        parameters = parameters._replace(
            step_schedules=self._step_cache.get_arrays(max_count),
            epsilon_schedules=self._epsilon_cache.get_arrays(max_count),
        )
        # Arithmetic on subnormal numbers is slow, and gamma * x never rounds to 0 for them.
        self.records["discount_product"] *= self.records["discount_product"] > 1e-100
        return self.arrays, self.features.basis, parameters

    def _reserve_step_buffer(self, length: int) -> None:
        run_count, capacity, dimension_count = self.arrays.buffered_observations.shape
        if length <= capacity:
            return
        length = max(length, 2 * capacity)
        limits.check_memory(
            run_count * length * (_BYTES_PER_BUFFERED_STEP + 8 * dimension_count),
            f"Storing the unfinished episodes of {self.method.label}",
            "Set `time_limit`.",
        )
        buffers = {}
        for name, array in self.arrays._asdict().items():
            if name.startswith("buffered_"):
                buffers[name] = np.empty((run_count, length, *array.shape[2:]), array.dtype)
                buffers[name][:, :capacity] = array
        self.arrays = self.arrays._replace(**buffers)

    @np.errstate(all="ignore")  # The weights of a diverged run overflow.
    def compute_weights(self) -> FloatArray:
        """Return the weights by run, feature and action. For Double Q, they are the mean of its two sets."""
        stored = self.arrays.weights
        weights = stored["base"] + stored["scaled_trace"] * self.records["cumulative_error"][:, None]
        feature_count, action_count = self.features.basis.feature_count, len(self.arrays.pi)
        return weights.reshape(len(stored), feature_count, -1, action_count).mean(axis=2)

    @np.errstate(all="ignore")
    def compute_action_values(self) -> FloatArray:
        """Return the values by run, state and action. The problem must have a transition model."""
        assert self.features.matrix is not None
        weights = self.compute_weights().swapaxes(0, 1)
        Q = self.features.matrix @ weights.reshape(len(weights), -1)
        return np.ascontiguousarray(Q.reshape(len(Q), *weights.shape[1:]).swapaxes(0, 1))

    def find_diverged_runs(self) -> BoolArray:
        """Return whether each run's errors are NaN, or exceed its rewards by `limits.DIVERGENCE_RATIO`."""
        initial = self.method.initial
        initial_scale = (
            abs(initial) if isinstance(initial, float) else abs(self.features.initial_weights).max()
        )
        scale = self.records["reward_magnitude_sum"] + (initial_scale + 1) * (self.records["step_count"] + 1)
        return ~(self.records["error_sum"] < limits.DIVERGENCE_RATIO * scale)


def has_double_q(config: KernelConfig) -> bool:
    """Return whether the method learns two sets of weights."""
    return config.is_control and "Q1" in get_optional_parameters(config.rule, is_control=True)
