"""The Markov reward processes of the coverage benchmark, with their exact values and a log generator."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import distribution

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import bicgstab

from stateworth.array_types import FloatArray, IntArray
from stateworth.episodes import Episodes

TERMINAL = -1  # The next state of a transition that ends the episode.
TRUNCATION_SCHEMES = ("none", "hazard", "uniform", "limit")
TRUNCATED_FRACTION = 0.2  # The approximate fraction of episodes that a scheme other than "none" truncates.

_MAX_DENSE_STATE_COUNT = 2000
_GRID_WIDTH = 4
_GRID_CELL_COUNT = _GRID_WIDTH**2


@dataclass(frozen=True)
class CoverageProblem:
    """A Markov reward process, and the size of the logs to sample from it.

    Attributes:
        next_state: The next state or `TERMINAL`, with a row per state and a column per transition.
        probability: The probability of each transition.
        reward: The expected reward of each transition.
        start_probability: The distribution of the first state.
        gamma: The discount factor.
        episode_count: The number of episodes in a log.
        observation: The label under which the log records each state. If states share a label, the logged
            state is generally not Markov. None records the state itself.
        sample_noise: Returns the given number of zero-mean samples, which are added to the rewards.
        max_episode_steps: The time limit of an episode.
    """

    next_state: IntArray
    probability: FloatArray
    reward: FloatArray
    start_probability: FloatArray
    gamma: float = 1.0
    episode_count: int = 2000
    observation: IntArray | None = None
    sample_noise: Callable[[np.random.Generator, int], FloatArray] | None = None
    max_episode_steps: int = 10**9

    @property
    def state_count(self) -> int:
        return len(self.start_probability)

    def compute_exact_values(self, horizon: int | None = None) -> FloatArray:
        """Return the value of each observation: the mean value of its states, weighted by expected visits."""
        states, transitions = np.nonzero(self.next_state != TERMINAL)
        P = sparse.csr_array(
            (self.probability[states, transitions], (states, self.next_state[states, transitions])),
            shape=(self.state_count, self.state_count),
        )
        identity = sparse.eye_array(self.state_count)
        mean_reward = (self.probability * self.reward).sum(axis=1)
        if horizon is None:
            V = _solve_system(identity - self.gamma * P, mean_reward)
        else:
            V = mean_reward
            for _ in range(horizon - 1):
                V = mean_reward + self.gamma * (P @ V)
        if self.observation is None:
            return V
        visits = _solve_system(identity - P.T, self.start_probability)
        observation_visits = np.maximum(np.bincount(self.observation, visits), 1e-300)  # Avoids 0 / 0.
        return np.bincount(self.observation, visits * V) / observation_visits

    def sample_log(self, rng: np.random.Generator, truncation_scheme: str = "none") -> Episodes:
        """Sample `episode_count` episodes, and truncate them by one of `TRUNCATION_SCHEMES`."""
        episode_indices, states, transitions = self._sample_steps(rng)
        lengths = np.bincount(episode_indices)
        truncated_lengths = np.minimum(lengths, _sample_length_limits(lengths, rng, truncation_scheme))
        step_indices = np.arange(len(episode_indices)) - np.repeat(lengths.cumsum() - lengths, lengths)
        is_logged = step_indices < np.repeat(truncated_lengths, lengths)
        rows = np.argsort(episode_indices, kind="stable")[is_logged]
        states, transitions = states[rows], transitions[rows]

        next_states = self.next_state[states, transitions]
        noise = self.sample_noise(rng, len(rows)) if self.sample_noise else 0.0
        codes = (np.arange(self.state_count) if self.observation is None else self.observation).astype(
            np.int32
        )
        return Episodes(
            state=codes[states],
            reward=self.reward[states, transitions] + noise,
            next_state=codes[next_states],
            terminated=next_states == TERMINAL,
            offsets=np.r_[0, truncated_lengths.cumsum()],
        )

    def _sample_steps(self, rng: np.random.Generator) -> tuple[IntArray, IntArray, IntArray]:
        """Run all episodes in lockstep, and return each step's episode index, state and transition index."""
        thresholds = self.probability.cumsum(axis=1)[:, :-1]
        active_episodes = np.arange(self.episode_count)
        states = rng.choice(self.state_count, self.episode_count, p=self.start_probability)
        episode_history, state_history, transition_history = [], [], []
        while len(active_episodes) and len(state_history) < self.max_episode_steps:
            transitions = (rng.random((len(states), 1)) > thresholds[states]).sum(axis=1)
            episode_history.append(active_episodes)
            state_history.append(states)
            transition_history.append(transitions)
            next_states = self.next_state[states, transitions]
            is_active = next_states != TERMINAL
            active_episodes = active_episodes[is_active]
            states = next_states[is_active]
        return (
            np.concatenate(episode_history),
            np.concatenate(state_history),
            np.concatenate(transition_history),
        )


def _solve_system(matrix: sparse.sparray, b: FloatArray) -> FloatArray:
    if len(b) < _MAX_DENSE_STATE_COUNT:
        return np.linalg.solve(matrix.toarray(), b)
    solution, _ = bicgstab(matrix, b, rtol=1e-12)
    return solution


def _sample_length_limits(lengths: IntArray, rng: np.random.Generator, truncation_scheme: str) -> IntArray:
    """Return the number of steps after which each episode is truncated, unless it has terminated."""
    match truncation_scheme:
        case "hazard":  # The same probability at every step, independent of the rest of the episode.
            truncation_odds = TRUNCATED_FRACTION / (1 - TRUNCATED_FRACTION)
            hazard = min(truncation_odds / max(lengths.mean() - 1, 1e-9), 1)
            return rng.geometric(hazard, len(lengths))
        case "uniform":  # At a uniformly random step, so the hazard depends on the episode's full length.
            limits = rng.integers(1, np.maximum(lengths, 2))
            return np.where(rng.random(len(lengths)) < TRUNCATED_FRACTION, limits, lengths)
        case "limit":  # The same time limit for all episodes.
            return np.full(len(lengths), int(np.quantile(lengths, 1 - TRUNCATED_FRACTION)))
        case _:
            return lengths


def build_grid(slip_probability: float = 0.2) -> CoverageProblem:
    """Return a slippery 4 x 4 grid, under a policy that moves right in four cells and up in the others."""
    goal_cell, pit_cell = 3, 6
    cells = np.arange(_GRID_CELL_COUNT)
    rows, columns = np.divmod(cells[:, None], _GRID_WIDTH)
    # The directions 0 to 3 are up, right, down and left.
    next_rows = np.clip(rows + np.array([-1, 0, 1, 0]), 0, _GRID_WIDTH - 1)
    next_columns = np.clip(columns + np.array([0, 1, 0, -1]), 0, _GRID_WIDTH - 1)
    next_cells = next_rows * _GRID_WIDTH + next_columns

    intended_direction = np.where(np.isin(cells, [0, 1, 2, 10]), 1, 0)[:, None]
    probability_by_rotation = np.array([1 - slip_probability, slip_probability / 2, 0, slip_probability / 2])
    is_nonterminal = ~np.isin(cells, [goal_cell, pit_cell])
    return CoverageProblem(
        next_state=np.where(is_nonterminal[next_cells], next_cells, TERMINAL),
        probability=probability_by_rotation[(np.arange(4) - intended_direction) % 4],
        reward=np.select([next_cells == goal_cell, next_cells == pit_cell], [10.0, -20.0], -1.0),
        start_probability=is_nonterminal / is_nonterminal.sum(),
        gamma=0.9,
    )


def build_hidden_slip_grid() -> CoverageProblem:
    """Return the grid with a slip probability of 0 or 0.6 for each episode, which the log does not record."""
    deterministic, slippery = build_grid(0.0), build_grid(0.6)
    slippery_next_state = np.where(
        slippery.next_state == TERMINAL, TERMINAL, slippery.next_state + _GRID_CELL_COUNT
    )
    return CoverageProblem(
        next_state=np.r_[deterministic.next_state, slippery_next_state],
        probability=np.r_[deterministic.probability, slippery.probability],
        reward=np.r_[deterministic.reward, slippery.reward],
        start_probability=np.tile(deterministic.start_probability, 2) / 2,
        gamma=deterministic.gamma,
        observation=np.arange(2 * _GRID_CELL_COUNT) % _GRID_CELL_COUNT,
    )


def build_random_chain(
    state_count: int, termination_probability: float, success_rate: float | None = None, **fields: object
) -> CoverageProblem:
    """Return a process in which each state has five random successors and two terminal transitions.

    Args:
        state_count: The number of states, which is also the seed.
        termination_probability: The probability that a step terminates.
        success_rate: The mean probability of a final reward of 1, with all other rewards 0. None gives each
            transition a normally distributed reward.
        **fields: Other fields of `CoverageProblem`.
    """
    successor_count = 5
    rng = np.random.default_rng(state_count)
    successors = rng.integers(state_count, size=(state_count, successor_count))
    success_probability = (success_rate or 0) * rng.exponential(size=(state_count, 1))
    probability = np.c_[
        rng.dirichlet(np.ones(successor_count), state_count) * (1 - termination_probability),
        termination_probability * success_probability,
        termination_probability * (1 - success_probability),
    ]
    if success_rate is None:
        reward = rng.normal(size=probability.shape)
    else:
        reward = np.zeros(probability.shape)
        reward[:, successor_count] = 1
    next_state = np.c_[successors, np.full((state_count, 2), TERMINAL)]
    return CoverageProblem(next_state, probability, reward, np.full(state_count, 1 / state_count), **fields)


def build_random_walk(state_count: int, right_probability: float, **fields: object) -> CoverageProblem:
    """Return a walk on a line that terminates at both ends, with a reward of 1 at the right end.

    It starts in the middle, or at the left end if `right_probability` is 1. `fields` are other fields of
    `CoverageProblem`.
    """
    next_positions = np.arange(state_count)[:, None] + np.array([-1, 1])
    start_state = 0 if right_probability == 1 else state_count // 2
    return CoverageProblem(
        next_state=np.where((next_positions < 0) | (next_positions == state_count), TERMINAL, next_positions),
        probability=np.tile([1 - right_probability, right_probability], (state_count, 1)),
        reward=(next_positions == state_count).astype(float),
        start_probability=np.eye(state_count)[start_state],
        **fields,
    )


def load_icu_sepsis(episode_count: int) -> CoverageProblem:
    """Return ICU-Sepsis under its expert policy (Choudhary, Gupta and Thomas, 2024)."""
    nonterminal_count, survival_state = 713, 714
    model = np.load(distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz"))
    probability = np.einsum("sa,sat->st", model["expert_policy"], model["tx_mat"])[:nonterminal_count]
    next_states = np.tile(np.arange(probability.shape[1]), (nonterminal_count, 1))
    start_weights = model["d_0"][:nonterminal_count]
    return CoverageProblem(
        next_state=np.where(next_states < nonterminal_count, next_states, TERMINAL),
        probability=probability,
        reward=(next_states == survival_state).astype(float),
        start_probability=start_weights / start_weights.sum(),
        episode_count=episode_count,
    )


def _sample_pareto_noise(rng: np.random.Generator, count: int) -> FloatArray:
    return rng.pareto(2.5, count) * 3 - 2  # The mean of this Pareto distribution is 2 / 3.


def _sample_normal_noise(rng: np.random.Generator, count: int) -> FloatArray:
    return rng.normal(size=count)


_CELLS = np.arange(_GRID_CELL_COUNT)

PROBLEM_FACTORIES: dict[str, Callable[[], CoverageProblem]] = {
    "grid": build_grid,
    "hidden-slip": build_hidden_slip_grid,
    "shared-label": lambda: replace(build_grid(), observation=np.where(_CELLS == 12, 2, _CELLS)),
    "column-only": lambda: replace(build_grid(), observation=_CELLS % _GRID_WIDTH),
    "chain": lambda: build_random_chain(100, 0.1, gamma=0.95),
    "icu": lambda: load_icu_sepsis(20_000),
    "icu-1000": lambda: load_icu_sepsis(1000),
    "grid-30": lambda: replace(build_grid(), episode_count=30),
    "five-episodes": lambda: build_random_chain(5, 0.1, episode_count=5),
    "two-states": lambda: build_random_chain(2, 0.3, episode_count=200),
    "rare": lambda: build_random_chain(50, 0.2, success_rate=0.01),
    "very-rare": lambda: build_random_chain(50, 0.2, success_rate=0.002),
    "rare-300": lambda: build_random_chain(10, 0.4, success_rate=0.02, episode_count=300),
    "rare-at-end": lambda: build_random_walk(6, 0.28, episode_count=300),
    "heavy-tails": lambda: build_random_chain(30, 0.2, episode_count=500, sample_noise=_sample_pareto_noise),
    "long-walk": lambda: build_random_walk(19, 0.5, episode_count=200),
    "deterministic": lambda: build_random_walk(20, 1.0, episode_count=50, sample_noise=_sample_normal_noise),
    "never-ends": lambda: build_random_chain(20, 0.0, gamma=0.9, episode_count=1, max_episode_steps=5000),
    "hidden-halves": lambda: build_random_chain(200, 0.1, observation=np.arange(200) // 2),
    "100000-states": lambda: build_random_chain(100_000, 0.1, episode_count=50_000),
}
