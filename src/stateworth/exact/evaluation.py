"""Exact policy evaluation: state values, the variances of returns and TD targets, and error bounds.

Let P be the matrix of the policy's non-terminal transitions, and r the expected reward of a step. Then

    V = r + gamma P V
    sigma^2 = Var[R + gamma V(S')], the variance of the one-step TD target
    Var[G] = sigma^2 + gamma^2 P Var[G]

If the Bellman residual of an approximation to V is at most e, its error is at most e * max(T), where
T = 1 + gamma P T is the expected discounted length of an episode.

At gamma 1, a state whose future rewards are all 0 has the value 0, even if its episodes never terminate.
The value of a state is undefined if its episodes may receive nonzero rewards forever.
"""

from functools import cached_property

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.messages import format_argument
from stateworth.numerics.csr import CSRMatrix, counts_to_indptr, gather_row_entries, get_row_indices, sum_rows
from stateworth.numerics.graphs import find_ancestors, find_descendants
from stateworth.numerics.linear_solver import LinearSolver
from stateworth.problems.mdp import Problem

_MACHINE_EPSILON = float(np.finfo(np.float64).eps)
_ROUNDING_ERROR_FACTOR = 4  # Machine epsilons allowed for one Bellman backup and for the model's own entries.
RELATIVE_BACKUP_ERROR = _ROUNDING_ERROR_FACTOR * _MACHINE_EPSILON

# An episode has at least one step, so a computed length far below 1 shows that the solver has failed.
_MIN_VALID_EPISODE_LENGTH = 0.5
# The condition number of I - gamma P is about the episode length, so above this length, fewer than 2 digits
# of a value are correct.
_MAX_VALID_EPISODE_LENGTH = 0.01 / _MACHINE_EPSILON


class MarkovRewardProcess:
    """The Markov reward process that a policy induces in an MDP.

    Args:
        problem: The MDP.
        policy: The probability of each state-action pair. The default is `problem.policy`.

    Attributes:
        indptr: State s has the transitions `indptr[s]:indptr[s + 1]`. Actions of probability 0 are omitted.
        probability: Per transition: the probability of its action times that of its outcome.
        next_state: Per transition.
        reward: Per transition: the mean reward.
        reward_variance: Per transition, or 0.0 if the rewards are deterministic.
        terminated: Per transition: whether it ends the episode.
    """

    def __init__(self, problem: Problem, policy: FloatArray | None = None) -> None:
        if policy is None:
            policy = problem.policy
        pairs = np.flatnonzero(policy > 0)
        transition_counts = np.diff(problem.transition_indptr)
        uses_all_pairs = len(pairs) == len(policy)
        # A slice gives views of the problem's arrays rather than copies.
        transitions = slice(None) if uses_all_pairs else gather_row_entries(problem.transition_indptr, pairs)
        self.problem = problem
        self.gamma = problem.gamma
        self.state_count = len(problem.pair_indptr) - 1
        self.indptr = counts_to_indptr(transition_counts * (policy > 0))[problem.pair_indptr]
        self.probability = (
            np.repeat(policy[pairs], transition_counts[pairs]) * problem.probability[transitions]
        )
        self.next_state = problem.next_state[transitions]
        self.reward = problem.reward[transitions]
        self.terminated = problem.terminated[transitions]
        self.reward_variance = 0.0 if problem.reward_sd is None else problem.reward_sd[transitions] ** 2

    @cached_property
    def state(self) -> IntArray:
        """The source state of each transition."""
        return get_row_indices(self.indptr)

    @cached_property
    def edge_targets(self) -> IntArray:
        """The target of each transition in the state graph, where a terminal transition is a self-loop."""
        return np.where(self.terminated, self.state, self.next_state)

    def find_ancestors(self, state_mask: BoolArray) -> BoolArray:
        """Return whether each state is in `state_mask` or can reach a state in it."""
        return find_ancestors(self.indptr, self.edge_targets, state_mask)

    def find_descendants(self, state_mask: BoolArray) -> BoolArray:
        """Return whether each state is in `state_mask` or is reachable from a state in it."""
        return find_descendants(self.indptr, self.edge_targets, state_mask)

    def _find_source_states(self, transition_mask: BoolArray) -> BoolArray:
        """Return whether each state has a transition in `transition_mask`."""
        is_source = np.zeros(self.state_count, bool)
        is_source[self.state[transition_mask]] = True
        return is_source

    @cached_property
    def is_reachable(self) -> BoolArray:
        """Whether each state is reachable from an initial state."""
        return self.find_descendants(self.problem.start > 0)

    @cached_property
    def is_nonterminating(self) -> BoolArray:
        """Whether each state has no path to termination."""
        is_terminal = np.diff(self.indptr) == 0
        return ~self.find_ancestors(self._find_source_states(self.terminated) | is_terminal)

    @cached_property
    def is_zero_reward_nonterminating(self) -> BoolArray:
        """Whether each state is non-terminating and all its future rewards are 0. False if gamma < 1."""
        if self.gamma < 1 or not self.is_nonterminating.any():
            return np.zeros(self.state_count, bool)
        has_reward = self._find_source_states((self.reward != 0) | (self.reward_variance != 0))
        return self.is_nonterminating & ~self.find_ancestors(has_reward)

    @cached_property
    def is_value_undefined(self) -> BoolArray:
        """Whether an episode from each state may receive nonzero rewards forever. False if gamma < 1."""
        if self.gamma < 1:
            return np.zeros(self.state_count, bool)
        can_reach_zero_reward_state = self.find_ancestors(self.is_zero_reward_nonterminating)
        return self.find_ancestors(self.is_nonterminating & ~can_reach_zero_reward_state)

    @cached_property
    def bootstrap_mask(self) -> BoolArray:
        """Whether the TD target of each transition includes the value of its next state."""
        # The equations of these states would be singular, so their values are fixed at 0.
        is_fixed = self.is_zero_reward_nonterminating | self.is_value_undefined
        return ~(self.terminated | is_fixed[self.state]) if is_fixed.any() else ~self.terminated

    def _create_solver(self, discount: float) -> LinearSolver:
        """Return a solver for x = b + `discount` P x."""
        weights = discount * self.probability * self.bootstrap_mask
        return LinearSolver(CSRMatrix(self.indptr, self.next_state, weights))

    @cached_property
    def _value_solver(self) -> LinearSolver:
        return self._create_solver(self.gamma)

    def compute_expectation(self, per_transition: FloatArray) -> FloatArray:
        """Return the expectation of `per_transition` over the transitions of each state."""
        return sum_rows(self.indptr, self.probability * per_transition)

    @cached_property
    def values(self) -> FloatArray:
        """The value of each state, with the placeholder 0 where it is undefined."""
        expected_reward = self.compute_expectation(self.reward) * ~self.is_value_undefined
        return self._value_solver.solve(expected_reward) + 0.0  # Adding 0.0 converts -0.0 to 0.0.

    @cached_property
    def td_errors(self) -> FloatArray:
        """The expected TD error of each transition: R + gamma V(S') - V(S)."""
        V = self.values
        errors = self.reward + self.gamma * V[self.next_state] * self.bootstrap_mask - V[self.state]
        return errors * ~self.is_value_undefined[self.state] if self.is_value_undefined.any() else errors

    @cached_property
    def target_variance(self) -> FloatArray:
        """The variance of the one-step TD target of each state."""
        return self.compute_expectation(self.td_errors**2 + self.reward_variance) * ~self.is_value_undefined

    @cached_property
    def return_variance(self) -> FloatArray:
        """The variance of the return from each state."""
        solver = self._value_solver if self.gamma == 1 else self._create_solver(self.gamma**2)
        # The maximum only corrects rounding error, which could otherwise give a negative variance.
        return np.maximum(solver.solve(self.target_variance), self.target_variance)

    @cached_property
    def horizon(self) -> float:
        """The maximum over states of the expected discounted length of an episode.

        Raises:
            InputError: If that length is too large to compute in double precision.
        """
        lengths = self._value_solver.solve(np.ones(self.state_count))
        if not (lengths.min() > _MIN_VALID_EPISODE_LENGTH and lengths.max() < _MAX_VALID_EPISODE_LENGTH):
            is_long = ~(abs(lengths) < abs(lengths).max() / 2)  # Also true for NaN.
            raise InputError(
                f"From {self.problem.format_states(np.flatnonzero(is_long))} of {self.problem.name}, "
                "episodes terminate too rarely to compute the values with "
                f"{format_argument('gamma', self.gamma)}. Use a smaller `gamma`."
            )
        return float(lengths.max())

    def compute_error_bound(self, tolerance: float) -> float:
        """Return an upper bound on the error of `values`, including rounding error.

        The bound residual / (1 - gamma) is used if it is within `tolerance`. Otherwise the tighter
        residual * horizon is used, which costs another linear solve.
        """
        residual = abs(self.compute_expectation(self.td_errors)).max()
        residual += estimate_rounding_error(self.values, self.compute_expectation(abs(self.reward)))
        discount_bound = residual / (1 - self.gamma) if self.gamma < 1 else np.inf
        return float(discount_bound if discount_bound <= tolerance else residual * self.horizon)

    def check_values_defined(self, state_mask: BoolArray) -> None:
        """Raise `InputError` if the value of any state in `state_mask` is undefined."""
        if (self.is_value_undefined & state_mask).any():
            states = np.flatnonzero(self.is_value_undefined & self.is_nonterminating)
            raise InputError(
                f"Under the policy, an episode never ends from {self.problem.format_states(states)} of "
                f"{self.problem.name} and keeps receiving nonzero rewards, so the values are undefined with "
                "`gamma=1`. Use a `gamma` below 1, or a `policy` that terminates."
            )


def estimate_rounding_error(values: FloatArray, rewards: FloatArray | None = None) -> float:
    """Return a bound on the rounding error of one Bellman backup with the given `values` and `rewards`."""
    max_abs_reward = 0.0 if rewards is None else abs(rewards).max()
    return float(_ROUNDING_ERROR_FACTOR * _MACHINE_EPSILON * (abs(values).max() + max_abs_reward))


def compute_policy_values(problem: Problem, require_all_defined: bool = True) -> FloatArray:
    """Return the value of each state under `problem.policy`. Terminal states have the value 0.

    Args:
        problem: The MDP and its policy.
        require_all_defined: Whether all values must be defined. If False, only the values of the initial
            states must be defined, and an undefined value is NaN.

    Raises:
        InputError: If a required value is undefined.
    """
    process = MarkovRewardProcess(problem)
    process.check_values_defined((problem.start > 0) | require_all_defined)
    return np.where(process.is_value_undefined, np.nan, process.values)


def check_termination(
    problem: Problem, policy: FloatArray | None = None, advice: str = "Set `steps` or `time_limit`."
) -> None:
    """Raise `InputError` if an episode may never terminate. The problem's time limit is ignored.

    Args:
        problem: The MDP.
        policy: The probability of each state-action pair. The default is `problem.policy`.
        advice: The last sentence of the error message.
    """
    process = MarkovRewardProcess(problem, policy)
    if not process.is_nonterminating.any():
        return
    states = np.flatnonzero(process.is_nonterminating & process.is_reachable)
    if len(states):
        raise InputError(
            f"Under the policy, an episode never ends from {problem.format_states(states)} of "
            f"{problem.name}. {advice}"
        )


def find_reachable_states(problem: Problem) -> BoolArray:
    """Return whether each state is reachable from an initial state under `problem.policy`."""
    return MarkovRewardProcess(problem).is_reachable
