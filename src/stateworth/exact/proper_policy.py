"""Graph searches that prepare an undiscounted problem for policy iteration.

A policy is proper if its episodes terminate with probability 1. At gamma 1, policy iteration must start from
a proper policy, because the Bellman equations of an improper policy are singular. A pair is a state-action
pair.
"""

import numpy as np

from stateworth.array_types import BoolArray, IntArray
from stateworth.errors import InputError
from stateworth.exact.bellman import NO_ACTION, BellmanOperator
from stateworth.numerics.csr import counts_to_indptr, gather_row_entries, sum_rows
from stateworth.numerics.graphs import compute_bfs_order, transpose_graph
from stateworth.problems.mdp import Problem


def find_proper_policy(bellman: BellmanOperator, has_zero_reward_policy: BoolArray) -> IntArray:
    """Return the pair in each state that is most likely to move closer to termination.

    Args:
        bellman: The operator of the problem.
        has_zero_reward_policy: Whether each state can avoid all further rewards. If such a state has no
            path to termination, it is treated as terminal and gets `NO_ACTION`.

    Raises:
        InputError: If a state can reach neither termination nor a state in `has_zero_reward_policy`.
    """
    problem = bellman.problem
    indptr = bellman.state_transition_indptr
    state_count = len(has_zero_reward_policy)
    reversed_indptr, reversed_indices = transpose_graph(indptr, problem.next_state, ~problem.terminated)
    order = compute_bfs_order(reversed_indptr, reversed_indices, ~bellman.can_terminate_immediately)
    is_treated_as_terminal = np.zeros(state_count, bool)
    if len(order) < state_count:
        is_treated_as_terminal = has_zero_reward_policy.copy()
        is_treated_as_terminal[order] = False
        root_mask = bellman.can_terminate_immediately | is_treated_as_terminal
        order = compute_bfs_order(reversed_indptr, reversed_indices, ~root_mask)

    rank = np.full(state_count, -1)
    rank[order] = np.arange(len(order))
    if len(nonterminating_states := np.flatnonzero(rank < 0)):
        raise InputError(
            f"Under every policy, an episode never ends from {problem.format_states(nonterminating_states)} "
            f"of {problem.name} and keeps receiving nonzero rewards, so the values are undefined with "
            "`gamma=1`. Use a `gamma` below 1, or add a path from those states to a terminal state."
        )
    moves_closer = problem.terminated | (rank[problem.next_state] < np.repeat(rank, np.diff(indptr)))
    closer_probability = sum_rows(problem.transition_indptr, problem.probability * moves_closer)
    _, policy_pairs = bellman.compute_greedy(closer_probability)
    return np.where(is_treated_as_terminal, NO_ACTION, policy_pairs)


def find_zero_reward_policy(problem: Problem) -> IntArray:
    """Return a pair for each state from which all further rewards can be kept at 0, and else `NO_ACTION`.

    The candidates are the pairs whose transitions all have the reward 0. A candidate is eliminated when any
    of its next states is eliminated, and a state is eliminated when it has no candidates left. One
    breadth-first search propagates both rules, in a bipartite graph of the states and the candidates.
    """
    has_reward = problem.reward != 0
    if problem.reward_sd is not None:
        has_reward |= problem.reward_sd != 0
    candidate_pairs = np.flatnonzero(sum_rows(problem.transition_indptr, has_reward) == 0)
    candidate_states = problem.pair_state[candidate_pairs]
    transitions = gather_row_entries(problem.transition_indptr, candidate_pairs)
    state_count, candidate_count = len(problem.states), len(candidate_pairs)

    candidates_per_state = np.bincount(candidate_states, minlength=state_count)
    indptr = counts_to_indptr(
        np.concatenate([candidates_per_state, np.diff(problem.transition_indptr)[candidate_pairs]])
    )
    indices = np.concatenate([state_count + np.arange(candidate_count), problem.next_state[transitions]])
    edge_mask = np.concatenate([np.ones(candidate_count, bool), ~problem.terminated[transitions]])
    reversed_indptr, reversed_indices = transpose_graph(indptr, indices, edge_mask)
    required_edge_counts = np.concatenate([candidates_per_state, np.ones(candidate_count, int)])
    is_retained = np.ones(state_count + candidate_count, bool)
    is_retained[compute_bfs_order(reversed_indptr, reversed_indices, required_edge_counts)] = False

    is_candidate_retained = is_retained[state_count:]
    policy_pairs = np.full(state_count, NO_ACTION)
    policy_pairs[candidate_states[is_candidate_retained]] = candidate_pairs[is_candidate_retained]
    return policy_pairs
