"""Reference implementations of the control algorithms, which use the same random bits as the kernels."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stateworth.engine.tabular.control import compile_mdp
from stateworth.runtime.rng import derive_run_keys

INITIAL_VALUE = 0.5
STEP_POWER = 0.6
CONSTANT_EPSILON = 0.25
EPSILON_POWER = 0.3
LAMBDA = 0.7
N_STEP_COUNT = 3
TEMPERATURE = 0.7
UCB_SCALE = 1.5
PLANNING_COUNT = 3
WINDOW = 20
BONUS = 0.01
TABLE_COUNT = 4

_ALGORITHMS_WITH_NEXT_ACTION = ("sarsa", "n_step_sarsa", "monte_carlo", "sarsa_lambda", "watkins_q_lambda")


def compute_splitmix64(key, position):
    z = (key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def sample_alias_table(table, row, random_bits):
    start, stop = map(int, table.indptr[row : row + 2])
    offset, fraction = divmod(random_bits * (stop - start), 2**64)
    column = start + offset
    return int(table.outcomes[2 * column + (fraction >= int(table.threshold[column]))])


def sample_uniform_action(action_mask, random_bits):
    return np.flatnonzero(action_mask)[random_bits % 2**31 * int(action_mask.sum()) >> 31]


class RecordedStep(NamedTuple):
    """One step of a reference run, with the random bits that the agent used."""

    state: int
    action: int
    reward: float
    next_state: int
    terminated: bool
    truncated: bool
    action_bits: int  # Selected `action`, unless the previous step had selected it.
    next_action_bits: int
    rule_bits: int


class ReferenceAgent:
    """One run of the algorithm `update_<algorithm>`. Each of those is the book's pseudocode for one step."""

    def __init__(self, problem, seed, run_index, algorithm, exploration):
        self.problem = problem
        self.mdp = compile_mdp(problem)
        self.key = int(derive_run_keys(seed, range(run_index, run_index + 1))[0])
        self.algorithm = algorithm
        self.exploration = exploration  # "constant", "visits", "episodes", "softmax" or "ucb"
        self.Q = np.where(self.mdp.action_mask, INITIAL_VALUE, -np.inf)
        self.double_q_tables = [self.Q.copy(), self.Q.copy()]
        self.tables = np.stack([self.Q] * TABLE_COUNT)
        self.action_counts = np.zeros(self.Q.shape)
        self.histories = {}  # Each pair's steps (S_next, discount, R), in order of the pairs' first steps.
        self.last_tried = Counter()
        self.z = np.zeros(self.Q.shape)
        self.update_counts = Counter()
        self.visit_counts = Counter()
        self.step_buffer = []
        self.episode_returns = []
        self.recorded_steps = []

    def run_steps(self, step_count):
        problem = self.problem
        update = getattr(self, f"update_{self.algorithm}")
        needs_next_action = self.algorithm in _ALGORITHMS_WITH_NEXT_ACTION
        episode_return = episode_step = 0
        S = self.sample_initial_state(compute_splitmix64(self.key, 0))
        for t in range(1, step_count + 1):
            env_bits = compute_splitmix64(self.key, t)
            agent_bits = compute_splitmix64(self.key, -t)
            action_bits = compute_splitmix64(agent_bits, 0) if needs_next_action else agent_bits
            self.time, self.agent_bits = t, agent_bits
            self.rule_bits = compute_splitmix64(agent_bits, 1)
            if not needs_next_action or episode_step == 0:
                A = self.select_action(S, action_bits)
            index = sample_alias_table(self.mdp.transition_table, S * self.Q.shape[1] + A, env_bits)
            R = problem.reward[index]
            terminated = problem.terminated[index]
            S_next = S if terminated else problem.next_state[index]
            self.visit_counts[S] += 1
            self.action_counts[S, A] += 1
            episode_step += 1
            episode_return += R
            truncated = episode_step == problem.time_limit
            self.ended = terminated or truncated
            A_next = self.select_action(S_next, agent_bits)
            update(S, A, R, S_next, A_next, 0 if terminated else problem.gamma)
            self.recorded_steps.append(
                RecordedStep(S, A, R, S_next, terminated, truncated, action_bits, agent_bits, self.rule_bits)
            )
            S, A = S_next, A_next
            if self.ended:
                self.episode_returns.append(episode_return)
                episode_return = episode_step = 0
                self.z = np.zeros(self.Q.shape)
                S = self.sample_initial_state(env_bits)
        return self

    def sample_initial_state(self, random_bits):
        swapped_halves = (random_bits << 32 | random_bits >> 32) % 2**64
        return sample_alias_table(self.mdp.initial_states, 0, swapped_halves)

    def get_epsilon(self, S):
        counts = {"visits": self.visit_counts[S], "episodes": len(self.episode_returns)}
        if self.exploration in counts:
            return (counts[self.exploration] + 1) ** -EPSILON_POWER
        return CONSTANT_EPSILON

    def get_policy(self, S):
        q, N, is_available = self.Q[S], self.action_counts[S], self.mdp.action_mask[S]
        if self.exploration == "softmax":
            weights = np.exp(q / TEMPERATURE)
        elif self.exploration == "ucb":
            weights = is_available & (N == 0)
            if not weights.any():
                bounds = q + UCB_SCALE * np.sqrt(np.log(N.sum() + 1) / np.maximum(N, 1))
                weights = bounds == bounds.max()
        else:
            weights = q == q.max()
        epsilon = self.get_epsilon(S)
        return epsilon * is_available / is_available.sum() + (1 - epsilon) * weights / weights.sum()

    def select_action(self, S, random_bits):
        if self.exploration in ("softmax", "ucb"):
            return np.searchsorted(self.get_policy(S).cumsum(), random_bits / 2**64, side="right")
        is_exploring = random_bits >> 33 < int(self.get_epsilon(S) * 2**31)
        candidate_mask = self.mdp.action_mask[S] if is_exploring else self.Q[S] == self.Q[S].max()
        return sample_uniform_action(candidate_mask, random_bits >> 2)

    def advance_step_size(self, *key):
        self.update_counts[key] += 1
        return self.update_counts[key] ** -STEP_POWER

    def move_toward_target(self, S, A, target):
        self.Q[S, A] += self.advance_step_size(S, A) * (target - self.Q[S, A])

    def update_sarsa(self, S, A, R, S_next, A_next, discount):
        self.move_toward_target(S, A, R + discount * self.Q[S_next, A_next])

    def update_q_learning(self, S, A, R, S_next, A_next, discount):
        self.move_toward_target(S, A, R + discount * self.Q[S_next].max())

    def update_expected_sarsa(self, S, A, R, S_next, A_next, discount):
        is_available = self.mdp.action_mask[S_next]
        V_next = self.get_policy(S_next)[is_available] @ self.Q[S_next][is_available]
        self.move_toward_target(S, A, R + discount * V_next)

    def update_double_q(self, S, A, R, S_next, A_next, discount):
        table_index = self.rule_bits >> 63
        Q1, Q2 = self.double_q_tables[table_index], self.double_q_tables[1 - table_index]
        A_greedy = sample_uniform_action(Q1[S_next] == Q1[S_next].max(), self.rule_bits >> 1)
        alpha = self.advance_step_size(S, A, table_index)
        Q1[S, A] += alpha * (R + discount * Q2[S_next, A_greedy] - Q1[S, A])
        self.Q = (Q1 + Q2) / 2

    def update_n_step_sarsa(self, S, A, R, S_next, A_next, discount, n=N_STEP_COUNT, first_visit=False):
        gamma = self.problem.gamma
        self.step_buffer.append(((S, A), R))
        bootstrap_value = discount * self.Q[S_next, A_next]
        updated_pairs = set()
        while self.step_buffer and (self.ended or len(self.step_buffer) == n):
            G = sum(gamma**k * reward for k, (_, reward) in enumerate(self.step_buffer))
            G += gamma ** (len(self.step_buffer) - 1) * bootstrap_value
            pair, _ = self.step_buffer.pop(0)
            if not (first_visit and pair in updated_pairs):
                self.move_toward_target(*pair, G)
            updated_pairs.add(pair)

    def update_monte_carlo(self, *step):
        self.update_n_step_sarsa(*step, n=None, first_visit=True)

    def update_sarsa_lambda(self, S, A, R, S_next, A_next, discount):
        self.z[S, A] += self.advance_step_size(S, A)
        self.Q += (R + discount * self.Q[S_next, A_next] - self.Q[S, A]) * self.z
        self.z *= self.problem.gamma * LAMBDA

    def update_watkins_q_lambda(self, S, A, R, S_next, A_next, discount):
        is_greedy = self.Q[S_next, A_next] == self.Q[S_next].max()
        self.update_sarsa_lambda(S, A, R, S_next, self.Q[S_next].argmax(), discount)
        self.z *= is_greedy

    def update_speedy_q(self, S, A, R, S_next, A_next, discount):
        """Azar, Munos, Ghavamzadeh and Kappen (2011), asynchronous version."""
        Q_previous, alpha = self.tables[0], self.advance_step_size(S, A)
        target, previous_target = (R + discount * table[S_next].max() for table in (self.Q, Q_previous))
        Q_previous[S, A] = self.Q[S, A]
        self.Q[S, A] += alpha * (previous_target - self.Q[S, A]) + (1 - alpha) * (target - previous_target)

    def update_maxmin_q(self, S, A, R, S_next, A_next, discount):
        """Lan, Pan, Fyshe and White (2020), algorithm 1, without replay."""
        table = self.tables[(self.rule_bits % 2**32 >> 1) % TABLE_COUNT]
        target = R + discount * self.tables[:, S_next].min(axis=0).max()
        table[S, A] += self.advance_step_size(S, A) * (target - table[S, A])
        self.Q = self.tables.min(axis=0)

    def update_dyna_q(self, S, A, R, S_next, A_next, discount, bonus=0):
        self.update_q_learning(S, A, R, S_next, A_next, discount)
        for action in np.flatnonzero(self.mdp.action_mask[S]) if bonus else [A]:
            self.histories.setdefault((S, action), [])
        self.histories[S, A].append((S_next, discount, R))
        self.last_tried[S, A] = self.time
        for bits in generate_planning_bits(self.agent_bits):
            S, A = list(self.histories)[(bits >> 33) * len(self.histories) >> 31]
            history = self.histories[S, A] or [(S, self.problem.gamma, 0)]
            S_next, discount, R = sample_from_history(history, (bits >> 2) % 2**31 / 2**31)
            R += bonus * np.sqrt(self.time - self.last_tried[S, A])
            alpha = len(history) ** -STEP_POWER
            self.Q[S, A] += alpha * (R + discount * self.Q[S_next].max() - self.Q[S, A])

    def update_dyna_q_plus(self, *step):
        self.update_dyna_q(*step, bonus=BONUS)


def generate_planning_bits(bits):
    for _ in range(PLANNING_COUNT):
        bits = (bits * 6364136223846793005 + 1) % 2**64
        yield bits


def sample_from_history(history, u):
    """Sample (S_next, discount, R) from one pair's steps, weighted as by the step size 1 / min(n, WINDOW)."""
    if sum(first != second for first, second in pairwise(history)) < 2:
        return history[-1]
    weights, reward_sums = Counter(), Counter()
    for n, (*outcome, R) in enumerate(history, 1):
        weight = (1 - 1 / WINDOW) ** (len(history) - max(n, WINDOW)) / WINDOW
        weights[*outcome] += weight
        reward_sums[*outcome] += weight * R
    outcomes = list(reversed(weights))  # The model lists the newest outcome first.
    cumulative = np.cumsum([weights[outcome] for outcome in outcomes])
    outcome = outcomes[np.searchsorted(cumulative, u * cumulative[-1], side="right")]
    return *outcome, reward_sums[outcome] / weights[outcome]
