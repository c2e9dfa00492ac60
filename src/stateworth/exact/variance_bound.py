"""The asymptotic lower bound on the variance of any estimator of a policy's values.

Let N = (I - gamma P)^-1 be the fundamental matrix, sigma^2 the variance of the one-step TD target, and mu the
expected number of visits per episode. For a large number n of episodes:

- Batch TD has the covariance N diag(sigma^2 / mu) N' / n. No regular estimator has a smaller covariance.
- First-visit Monte Carlo has the variance Var[G] / (n p), where p is the probability that an episode visits
  the state. For state s, p = mu(s) / M(s, s), where M = (I - P)^-1.
"""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import BoolArray, FloatArray
from stateworth.exact.evaluation import MarkovRewardProcess
from stateworth.numerics.csr import CSRMatrix, counts_to_indptr, to_dense_matrix
from stateworth.problems.mdp import Problem

MAX_STATE_COUNT = 2_000  # The fundamental matrix is dense.
NEGLIGIBLE_TRUNCATION_PROBABILITY = 1e-7

_MIN_EXPECTED_VISITS = 1e-100  # The bound divides by mu, so a smaller mu could cause overflow.
_STATIONARY_DISCOUNT = 1 - 1e-9  # Discounted visits approach the stationary distribution as this nears 1.

# The state distribution is propagated for at most this many steps, or until the probability that the episode
# is still running falls below the minimum. The remaining steps are extrapolated as a geometric series.
_MAX_PROPAGATION_STEPS = 10_000
_MIN_SURVIVAL_PROBABILITY = 1e-14
_MAX_SURVIVAL_RATE = 1 - 1e-15  # The geometric sum divides by 1 - rate.


class VarianceBound(NamedTuple):
    """The asymptotic variances of the non-terminal states. They are NaN for a state that is never visited."""

    td_variance: FloatArray  # the variance of batch TD, times the number of episodes
    mc_variance: FloatArray  # the same for first-visit Monte Carlo; NaN unless all episodes terminate
    visits_per_episode: FloatArray
    mean_episode_length: float  # in steps; 1 if `is_per_step`
    is_per_step: bool = False  # For a continuing task, each step counts as one episode in the other fields.


class _Occupancy(NamedTuple):
    """The expected visits to each state within the time limit, and the probability of reaching that limit."""

    visits_per_episode: FloatArray
    truncation_probability: float


def compute_variance_bound(problem: Problem) -> VarianceBound | None:
    """Return the asymptotic variances under `problem.policy`.

    The result is None if the problem has more than `MAX_STATE_COUNT` non-terminal states, if a run may never
    visit some recurrent states, or if a value is undefined.
    """
    states = problem.nonterminal_states
    if len(states) > MAX_STATE_COUNT:
        return None
    process = MarkovRewardProcess(problem)
    is_visited = process.is_reachable
    is_continuing = (process.is_nonterminating & is_visited).any()
    is_truncated = compute_truncation_probability(process) > NEGLIGIBLE_TRUNCATION_PROBABILITY
    mc_variance = np.full(process.state_count, np.nan)
    if is_truncated:
        visits = _compute_truncated_occupancy(process).visits_per_episode
    elif is_continuing:
        is_visited, visits = _compute_stationary_distribution(process)
    else:
        visits, visit_probability = compute_visit_statistics(process)
        np.divide(process.return_variance, visit_probability, out=mc_variance, where=visit_probability > 0)
    has_enough_visits = is_visited.any() and (visits[is_visited] > _MIN_EXPECTED_VISITS).all()
    if not has_enough_visits or process.is_value_undefined[is_visited].any():
        return None
    N = _compute_fundamental_matrix(process, process.gamma * process.bootstrap_mask, is_visited)
    td_variance = np.full(process.state_count, np.nan)
    td_variance[is_visited] = N**2 @ (process.target_variance[is_visited] / visits[is_visited])
    return VarianceBound(
        td_variance=td_variance[states],
        mc_variance=mc_variance[states],
        visits_per_episode=np.where(is_visited, visits, np.nan)[states],
        mean_episode_length=float(visits.sum()),
        is_per_step=bool(is_continuing and not is_truncated),
    )


def compute_visit_statistics(process: MarkovRewardProcess) -> tuple[FloatArray, FloatArray]:
    """Return the expected visits to each state per episode, and the probability of at least one visit.

    The episodes of `process` must terminate.
    """
    is_reachable = process.is_reachable
    N = _compute_fundamental_matrix(process, ~process.terminated, is_reachable)
    visits = np.zeros(process.state_count)
    visits[is_reachable] = process.problem.start[is_reachable] @ N
    visit_probability = np.zeros(process.state_count)
    visit_probability[is_reachable] = np.clip(visits[is_reachable] / N.diagonal(), 0, 1)
    return visits, visit_probability


def compute_truncation_probability(process: MarkovRewardProcess) -> float:
    """Return the probability that the problem's time limit truncates an episode of `process`."""
    if process.problem.time_limit is None:
        return 0.0
    return _compute_truncated_occupancy(process).truncation_probability


def _compute_truncated_occupancy(process: MarkovRewardProcess) -> _Occupancy:
    time_limit = process.problem.time_limit or 0
    continuation_probability = process.probability * ~process.terminated
    distribution = process.problem.start  # Its sum is the probability that the episode is still running.
    visits = np.zeros(process.state_count)
    for step in range(1, time_limit + 1):
        visits += distribution
        previous_survival = distribution.sum()
        transition_mass = distribution[process.state] * continuation_probability
        distribution = np.bincount(process.next_state, transition_mass, process.state_count)
        survival = distribution.sum()
        if survival < _MIN_SURVIVAL_PROBABILITY or step == _MAX_PROPAGATION_STEPS:
            # The survival probability now decays at a constant rate, so the remainder is a geometric series.
            rate = min(survival / previous_survival, _MAX_SURVIVAL_RATE)
            remaining_decay = rate ** (time_limit - step)
            remaining_visits = distribution * (1 - remaining_decay) / (1 - rate)
            return _Occupancy(visits + remaining_visits, float(survival * remaining_decay))
    return _Occupancy(visits, float(distribution.sum()))


def _compute_stationary_distribution(process: MarkovRewardProcess) -> tuple[BoolArray, FloatArray]:
    """Return the mask of the recurrent states of a continuing task, and its stationary distribution.

    The mask is all False unless every run enters the same recurrent class.
    """
    is_reachable = process.is_reachable
    N = _compute_fundamental_matrix(process, _STATIONARY_DISCOUNT * ~process.terminated, is_reachable)
    visits = np.zeros(process.state_count)
    visits[is_reachable] = process.problem.start[is_reachable] @ N
    is_most_visited = np.arange(process.state_count) == visits.argmax()
    if not process.find_ancestors(is_most_visited)[is_reachable].all():
        return np.zeros_like(is_reachable), visits
    is_recurrent = process.find_descendants(is_most_visited)
    return is_recurrent, visits * is_recurrent / visits[is_recurrent].sum()


def _compute_fundamental_matrix(
    process: MarkovRewardProcess, discount: FloatArray | BoolArray, state_mask: BoolArray
) -> FloatArray:
    """Return the expected discounted visits (I - discount * P)^-1 between the states in `state_mask`.

    `discount` has one entry per transition. It must be 0 for a transition that leaves `state_mask`.
    """
    transition_mask = state_mask[process.state]
    compact_index = np.maximum(np.cumsum(state_mask) - 1, 0)
    P = to_dense_matrix(
        CSRMatrix(
            indptr=counts_to_indptr(np.diff(process.indptr)[state_mask]),
            indices=compact_index[process.next_state[transition_mask]],
            data=(process.probability * discount)[transition_mask],
        )
    )
    return np.linalg.inv(np.eye(len(P)) - P)
