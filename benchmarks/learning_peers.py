"""The peers for TD(0), Q-learning and Dyna-Q: a hand-written Numba loop, and a tuned JAX program.

Like stateworth, both break ties at random and bootstrap at a time limit. Neither scores its runs.
"""

from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numba import njit
lazy import jax
lazy import jax.numpy as jnp
lazy from jax import lax

TD_STEP_EXPONENT = 0.7
ALPHA, EPSILON = 0.1, 0.1
JAX_STEPS_PER_CHUNK = 1000


class DenseTransitions(NamedTuple):
    """Arrays in which entry [s, a, k] describes the k-th transition of action a in state s."""

    cumulative_probability: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


def build_dense_transitions(problem):
    state, transition_counts = problem.pair_state, np.diff(problem.transition_indptr)
    action = get_action_indices(problem)
    k = np.arange(transition_counts.sum()) - np.repeat(problem.transition_indptr[:-1], transition_counts)

    def to_dense(column):
        array = np.zeros((len(problem.states), action.max() + 1, transition_counts.max()), column.dtype)
        array[np.repeat(state, transition_counts), np.repeat(action, transition_counts), k] = column
        return array

    return DenseTransitions(
        to_dense(problem.probability).cumsum(-1),
        to_dense(problem.next_state.astype(int)),
        to_dense(problem.reward),
        to_dense(problem.terminated),
    )


def get_action_indices(problem):
    """Return the index of each state-action pair among the pairs of its state."""
    state = problem.pair_state
    return np.arange(len(state)) - problem.pair_indptr[state]


def get_deterministic_policy(problem):
    """Return, for each state, the index of an action that the problem's policy takes."""
    policy, is_taken = np.zeros(len(problem.states), int), problem.policy > 0
    policy[problem.pair_state[is_taken]] = get_action_indices(problem)[is_taken]
    return policy


@njit(inline="always")
def draw_uniform(rng_state):
    """Return the next state of SplitMix64, and a uniform number in [0, 1)."""
    rng_state += np.uint64(0x9E3779B97F4A7C15)
    z = (rng_state ^ (rng_state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return rng_state, np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@njit
def run_td0(cumulative, next_state, reward, terminated, start_states, policy, gamma, seeds, step_count):
    values = np.zeros((len(seeds), len(cumulative)))
    step_sizes = np.arange(1, step_count + 1) ** -TD_STEP_EXPONENT
    for run_index, rng_state in enumerate(seeds):
        V, visit_counts = values[run_index], np.zeros(len(cumulative), np.int64)
        S, ended = 0, True
        for _ in range(step_count):
            if ended:
                rng_state, u = draw_uniform(rng_state)
                S = start_states[int(u * len(start_states))]
            rng_state, u = draw_uniform(rng_state)
            A, k = policy[S], 0
            for j in range(cumulative.shape[2] - 1):
                k += u >= cumulative[S, A, j]
            S_next, ended = next_state[S, A, k], terminated[S, A, k]
            V[S] += step_sizes[visit_counts[S]] * (reward[S, A, k] + gamma * V[S_next] - V[S])
            visit_counts[S] += 1
            S = S_next
    return values


@njit
def run_q_learning(
    cumulative, next_state, reward, terminated, start_states, time_limit, gamma, seeds, step_count
):
    state_count, action_count, successor_count = cumulative.shape
    values, tied_actions = (
        np.zeros((len(seeds), state_count, action_count)),
        np.zeros(action_count + 1, np.int64),
    )
    for run_index, rng_state in enumerate(seeds):
        Q = values[run_index]
        S, episode_step, ended = 0, 0, True
        for _ in range(step_count):
            if ended:
                rng_state, u = draw_uniform(rng_state)
                S, episode_step = start_states[int(u * len(start_states))], 0
            rng_state, u = draw_uniform(rng_state)
            if u < EPSILON:
                A = min(int(u * (action_count / EPSILON)), action_count - 1)
            else:
                max_value, tie_count = Q[S, 0], 0
                for a in range(1, action_count):
                    max_value = max(max_value, Q[S, a])
                for a in range(action_count):
                    tied_actions[tie_count] = a
                    tie_count += Q[S, a] == max_value
                if tie_count == 1:
                    A = tied_actions[0]
                else:
                    A = tied_actions[min(int((u - EPSILON) * (tie_count / (1 - EPSILON))), tie_count - 1)]
            k = 0
            if successor_count > 1:
                rng_state, u = draw_uniform(rng_state)
                for j in range(successor_count - 1):
                    k += u >= cumulative[S, A, j]
            S_next, ended = next_state[S, A, k], terminated[S, A, k]
            max_value = Q[S_next, 0]
            for a in range(1, action_count):
                max_value = max(max_value, Q[S_next, a])
            Q[S, A] += ALPHA * (reward[S, A, k] + (0.0 if ended else gamma * max_value) - Q[S, A])
            S, episode_step = S_next, episode_step + 1
            ended = ended or episode_step == time_limit
    return values


@njit
def run_dyna_q(cumulative, next_state, reward, terminated, start_states, gamma, seeds, step_count, planning):
    """Run the book's Dyna-Q, whose model is the latest step of each pair, without a time limit.

    It repeats the code of `run_q_learning`, because calls of shared functions make both loops 30% slower.
    """
    state_count, action_count, successor_count = cumulative.shape
    values, tied_actions = (
        np.zeros((len(seeds), state_count, action_count)),
        np.zeros(action_count + 1, np.int64),
    )
    for run_index, rng_state in enumerate(seeds):
        Q = values[run_index]
        model_state, model_reward = np.full(Q.shape, -1), np.zeros(Q.shape)
        model_discount = np.zeros(Q.shape)
        observed_pairs, pair_count = np.zeros((Q.size, 2), np.int64), 0
        S, ended = 0, True
        for _ in range(step_count):
            if ended:
                rng_state, u = draw_uniform(rng_state)
                S = start_states[int(u * len(start_states))]
            rng_state, u = draw_uniform(rng_state)
            if u < EPSILON:
                A = min(int(u * (action_count / EPSILON)), action_count - 1)
            else:
                max_value, tie_count = Q[S, 0], 0
                for a in range(1, action_count):
                    max_value = max(max_value, Q[S, a])
                for a in range(action_count):
                    tied_actions[tie_count] = a
                    tie_count += Q[S, a] == max_value
                if tie_count == 1:
                    A = tied_actions[0]
                else:
                    A = tied_actions[min(int((u - EPSILON) * (tie_count / (1 - EPSILON))), tie_count - 1)]
            k = 0
            if successor_count > 1:
                rng_state, u = draw_uniform(rng_state)
                for j in range(successor_count - 1):
                    k += u >= cumulative[S, A, j]
            S_next, R, ended = next_state[S, A, k], reward[S, A, k], terminated[S, A, k]
            discount = 0.0 if ended else gamma
            max_value = Q[S_next, 0]
            for a in range(1, action_count):
                max_value = max(max_value, Q[S_next, a])
            Q[S, A] += ALPHA * (R + discount * max_value - Q[S, A])
            if model_state[S, A] < 0:
                observed_pairs[pair_count, 0], observed_pairs[pair_count, 1] = S, A
                pair_count += 1
            model_state[S, A], model_reward[S, A], model_discount[S, A] = S_next, R, discount
            for _ in range(planning):
                rng_state, u = draw_uniform(rng_state)
                index = int(u * pair_count)
                s, a = observed_pairs[index, 0], observed_pairs[index, 1]
                s_next = model_state[s, a]
                max_value = Q[s_next, 0]
                for b in range(1, action_count):
                    max_value = max(max_value, Q[s_next, b])
                Q[s, a] += ALPHA * (model_reward[s, a] + model_discount[s, a] * max_value - Q[s, a])
            S = S_next
    return values


@njit
def sum_random_draws(seeds, step_count):
    total = 0.0
    for rng_state in seeds:
        for _ in range(step_count):
            rng_state, u = draw_uniform(rng_state)
            total += u
    return total


def generate_seeds(run_count):
    return np.random.SeedSequence(0).generate_state(run_count, np.uint64)


def prepare_plain_numba(problem, is_control, run_count, step_count):
    model = *build_dense_transitions(problem), np.flatnonzero(problem.start)
    settings = problem.gamma, generate_seeds(run_count), step_count
    if is_control:
        return partial(run_q_learning, *model, problem.time_limit or 0, *settings)
    return partial(run_td0, *model, get_deterministic_policy(problem), *settings)


def prepare_plain_dyna_q(planning, problem, is_control, run_count, step_count):
    model = *build_dense_transitions(problem), np.flatnonzero(problem.start)
    return partial(run_dyna_q, *model, problem.gamma, generate_seeds(run_count), step_count, planning)


def prepare_random_draws(problem, is_control, run_count, step_count):
    """Prepare only the random number generator of the plain loop, with one draw for each step."""
    return partial(sum_random_draws, generate_seeds(run_count), step_count)


def prepare_tuned_jax(problem, is_control, run_count, step_count):
    """Prepare a JAX program with 64-bit floats, the rbg generator, chunked draws and `lax.map` over runs."""
    jax.config.update("jax_enable_x64", True)
    table, gamma = build_dense_transitions(problem), problem.gamma
    state_count, action_count, successor_count = table.cumulative_probability.shape
    thresholds = [
        jnp.asarray(row) for row in table.cumulative_probability.reshape(-1, successor_count).T[:-1]
    ]
    next_state = jnp.asarray(table.next_state.ravel(), jnp.int32)
    start_states = jnp.asarray(np.flatnonzero(problem.start), jnp.int32)
    reward, terminated = jnp.asarray(table.reward.ravel()), jnp.asarray(table.terminated.ravel())
    policy_pair = jnp.asarray(
        np.arange(state_count) * action_count + get_deterministic_policy(problem), jnp.int32
    )
    step_sizes = jnp.asarray(np.arange(1, step_count + 1) ** -TD_STEP_EXPONENT)
    get = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    put = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
    draws_per_step = 1 + (successor_count > 1) + (len(start_states) > 1) if is_control else 2

    def sample_index(u, count):
        return jnp.minimum((u * count).astype(jnp.int32), count - 1)

    def sample_start(u):
        return get(start_states, sample_index(u, len(start_states)))

    def sample_transition(pair, u):
        index = pair * successor_count + sum((u >= get(row, pair)).astype(jnp.int32) for row in thresholds)
        return get(next_state, index), get(reward, index), get(terminated, index)

    def step_td0(carry, u):
        V, visit_counts, S = carry
        S_next, R, ended = sample_transition(get(policy_pair, S), u[0])
        n, value = get(visit_counts, S), get(V, S)
        value += get(step_sizes, n) * (R + gamma * get(V, S_next) - value)
        return (
            put(V, value, S),
            put(visit_counts, n + 1, S),
            jnp.where(ended, sample_start(u[1]), S_next),
        ), None

    def step_q_learning(carry, u):
        Q, q, S, episode_step = carry  # Carrying the row q = Q[S] lets XLA update Q in place.
        explores = u[0] < EPSILON
        rescaled_u = jnp.where(explores, u[0] / EPSILON, (u[0] - EPSILON) / (1 - EPSILON))
        is_candidate = ((q == q.max()) | explores).astype(jnp.int32)
        cumulative_counts = list(accumulate(is_candidate[a] for a in range(action_count)))
        candidate_index = sample_index(rescaled_u, cumulative_counts[-1])
        A = sum((count <= candidate_index).astype(jnp.int32) for count in cumulative_counts[:-1])
        S_next, R, is_terminal = sample_transition(S * action_count + A, u[min(1, draws_per_step - 1)])
        value = get(q, A) + ALPHA * (R + jnp.where(is_terminal, 0, gamma * get(Q, S_next).max()) - get(q, A))
        Q = lax.dynamic_update_slice(Q, value[None, None], (S, A), allow_negative_indices=False)
        ended = is_terminal | (episode_step + 1 == (problem.time_limit or 0))
        S = jnp.where(ended, sample_start(u[-1]), S_next)
        return (Q, get(Q, S), S, jnp.where(ended, 0, episode_step + 1)), None

    def run_chunk(carry, key):
        draws = jax.random.uniform(key, (JAX_STEPS_PER_CHUNK, draws_per_step))
        return lax.scan(step_q_learning if is_control else step_td0, carry, draws)

    def run_agent(key):
        key, start_key = jax.random.split(key)
        S = sample_start(jax.random.uniform(start_key))
        if is_control:
            carry = (jnp.zeros((state_count, action_count)), jnp.zeros(action_count), S, jnp.int32(0))
        else:
            carry = (jnp.zeros(state_count), jnp.zeros(state_count, jnp.int32), S)
        (values, *_), _ = lax.scan(run_chunk, carry, jax.random.split(key, step_count // JAX_STEPS_PER_CHUNK))
        return values

    keys = jax.random.split(jax.random.key(0, impl="rbg"), run_count)
    run_agents = jax.jit(partial(lax.map, run_agent))
    return lambda: run_agents(keys).block_until_ready()
