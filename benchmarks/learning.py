"""Timings of `compare`, `simulate`, `train` and the online learner. `compare` includes the scoring."""

import random
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
lazy import gymnasium as gym

import stateworth as sw
from benchmarks.exact import build_random_problem
from benchmarks.harness import Case
from benchmarks.learning_peers import (
    prepare_plain_dyna_q,
    prepare_plain_numba,
    prepare_random_draws,
    prepare_tuned_jax,
)
from tests.reference.user_rules import maxmin_q, speedy_q

GRID, LAKE, CLIFF, TAXI = "slippery-grid", "gym:FrozenLake8x8-v1", "gym:CliffWalking-v1", "gym:Taxi-v4"
MILLION_CELL_GRID = f"{GRID}:size=1000"
LONG_RANDOM_WALK = "random-walk:states=1001"
NUMBA = {"plain Numba": prepare_plain_numba}
NUMBA_AND_JAX = NUMBA | {"tuned JAX": prepare_tuned_jax}
ONLINE_STEP_COUNT = 500_000
ENV_STEP_COUNT = 50_000


def load_problem(source):
    """Return the problem that `source` names or, if it is a function, builds."""
    return sw.problem(source) if isinstance(source, str) else source()


def prepare_study(source, method, run_count, step_count, workers=1):
    return partial(
        sw.compare, load_problem(source), method, runs=run_count, steps=step_count, workers=workers
    )


def make_case(
    name, source, method, run_count, step_count, peers=None, repeat_count=3, core_count=1, studies=None
):
    """Return a case that times one study.

    `peers` maps labels to the functions of `learning_peers`. `studies` maps labels to the (source, method) of
    other studies, which are timed on one thread for comparison.
    """

    def prepare_peer(prepare):
        return prepare(load_problem(source), sw.method(method).is_control, run_count, step_count)

    setups = {label: partial(prepare_peer, prepare) for label, prepare in (peers or {}).items()}
    for label, (other_source, other_method) in (studies or {}).items():
        setups[label] = partial(prepare_study, other_source, other_method, run_count, step_count)
    return Case(
        f"{name}, {run_count:,} x {step_count:,} steps",
        partial(prepare_study, source, method, run_count, step_count, core_count),
        setups,
        step_count=run_count * step_count,
        core_count=core_count,
        repeat_count=repeat_count,
    )


def custom_td0(V, S, R, S_next, discount, alpha):
    V[S] += alpha * (R + discount * V[S_next] - V[S])


def build_one_step_problem():
    P = np.zeros((21, 21))
    P[:, 20] = 1
    return sw.problem((P, np.arange(21.0)), terminal=[20])


def simulate_steps():
    log = sw.simulate(GRID, steps=ONLINE_STEP_COUNT).table
    return log["state", "reward", "next_state", "terminated"].rows()


def prepare_online_learner(step_size):
    steps, update = simulate_steps(), sw.TD(step=step_size).learner(gamma=0.9).update

    def run_updates():
        for state, reward, next_state, terminated in steps:
            update(state, reward, next_state, terminated)

    return run_updates


def prepare_dictionary_updates(step_size_decays):
    steps, V, visit_counts = simulate_steps(), {}, {}

    def run_updates():
        for state, reward, next_state, terminated in steps:
            alpha, value = 0.1, V.get(state, 0.0)
            if step_size_decays:
                visit_counts[state] = n = visit_counts.get(state, 0) + 1
                alpha = n**-0.7
            V[state] = value + alpha * (
                reward + (0.0 if terminated else 0.9 * V.get(next_state, 0.0)) - value
            )

    return run_updates


def make_model_free_env(env_id):
    """Return the environment inside a wrapper, which prevents the use of its transition table."""
    return gym.Wrapper(gym.make(env_id))


def prepare_env_study(env_id):
    env = make_model_free_env(env_id)
    return partial(sw.compare, env, "q-learning", runs=1, steps=ENV_STEP_COUNT, at=[ENV_STEP_COUNT])


def prepare_random_agent(env_id):
    env = make_model_free_env(env_id)

    def run_steps():
        action_count, rng = int(env.action_space.n), random.Random(0)
        mean_rewards = [0.0] * action_count
        env.reset(seed=0)
        for _ in range(ENV_STEP_COUNT):
            action = rng.randrange(action_count)
            _, reward, terminated, truncated, _ = env.step(action)
            mean_rewards[action] += 0.1 * (reward - mean_rewards[action])
            if terminated or truncated:
                env.reset()

    return run_steps


def prepare_simulation(source, episode_count, file_format):
    problem, path = sw.problem(source), Path(tempfile.gettempdir(), f"stateworth-log.{file_format}")
    return lambda: sw.simulate(problem, episodes=episode_count).save(path)


STEP_SIZE_SWEEP = "td:step=" + "|".join(f"{k / 200}" for k in range(1, 101))
OTHER_CONTROL = (
    "sarsa",
    "expected-sarsa",
    "double-q",
    "mc-control",
    "sarsa:n=4",
    "sarsa:lambda=0.8",
    "q-learning:temperature=1",
    "q-learning:ucb=2",
    "prioritized-sweeping",
)
OTHER_PREDICTION = "mc", "mc:visits=every", "batch-td", "td:n=4", "td:lambda=0.8", "td:average=true"

CASES = [
    make_case(
        "TD(0), grid", GRID, "td", 10_000, 5000, NUMBA_AND_JAX | {"random draws": prepare_random_draws}, 5
    ),
    make_case(
        "TD(0), grid, two workers",
        GRID,
        "td",
        10_000,
        5000,
        repeat_count=9,
        core_count=2,
        studies={"one worker": (GRID, "td")},
    ),
    *(
        make_case(f"Q-learning, {name}", name, "q-learning", 200, 50_000, NUMBA_AND_JAX, 5)
        for name in (LAKE, CLIFF, TAXI)
    ),
    make_case("Q-learning, short runs", CLIFF, "q-learning", 10_000, 1000, NUMBA_AND_JAX),
    *(make_case(f"{method}, cliff", CLIFF, method, 200, 50_000) for method in OTHER_CONTROL),
    *(make_case(f"{method}, grid", GRID, method, 2000, 5000) for method in OTHER_PREDICTION),
    make_case(
        "TD(0) as a custom rule",
        GRID,
        custom_td0,
        10_000,
        5000,
        repeat_count=5,
        studies={"built-in": (GRID, "td")},
    ),
    *(
        make_case(
            name, CLIFF, method, 200, 50_000, repeat_count=5, studies={"built-in": (CLIFF, "q-learning")}
        )
        for name, method in [
            ("Speedy Q-learning as a custom rule", sw.ControlRule(speedy_q)),
            ("Maxmin Q-learning as a custom rule", sw.ControlRule(maxmin_q, tables=4)),
        ]
    ),
    *(
        make_case(
            f"Dyna-Q, {planning} planning updates",
            "dyna-maze",
            sw.DynaQ(planning=planning),
            200,
            step_count,
            {"plain Numba": partial(prepare_plain_dyna_q, planning)},
            5,
        )
        for planning, step_count in [(5, 50_000), (50, 10_000)]
    ),
    make_case(
        "Sweep of 100 step sizes",
        GRID,
        STEP_SIZE_SWEEP,
        1000,
        20_000,
        studies={"one step size": (GRID, "td:step=0.1")},
    ),
    make_case(
        "TD(lambda), 10,000 states",
        f"{GRID}:size=100",
        "td:lambda=0.9",
        16,
        2_000_000,
        studies={"100 states": (f"{GRID}:size=10", "td:lambda=0.9")},
    ),
    make_case("TD(0), one long run", GRID, "td", 1, 10**8, NUMBA, 1),
    make_case("TD(0), one long run", GRID, "td", 1, 10**9, repeat_count=0),
    make_case("Q-learning, one long run", LAKE, "q-learning", 1, 20_000_000, NUMBA),
    make_case("TD(0), short runs", GRID, "td", 10**6, 20, NUMBA),
    make_case("TD(0), one-step episodes", build_one_step_problem, "td", 1000, 20_000, NUMBA),
    make_case("TD(0), very long episodes", LONG_RANDOM_WALK, "td", 32, 10**6, NUMBA),
    make_case("Monte Carlo, very long episodes", LONG_RANDOM_WALK, "mc", 32, 10**6),
    make_case(
        "TD(0), 1,000 successors for each state",
        partial(build_random_problem, 1000, 1, 1000),
        "td",
        32,
        100_000,
        NUMBA,
    ),
    make_case(
        "Q-learning, 100 actions",
        partial(build_random_problem, 100, 100, 5),
        "q-learning",
        32,
        100_000,
        NUMBA,
    ),
    make_case("TD(0), a million states", MILLION_CELL_GRID, "td", 8, 10**7, NUMBA, 1),
    make_case("Q-learning, a million states", MILLION_CELL_GRID, "q-learning", 4, 10**7, NUMBA, 1),
    Case("train, Taxi", lambda: partial(sw.train, TAXI), repeat_count=1),
    Case("Analytic curves, grid", lambda: partial(sw.compare, GRID, ["mc", "td:step=0.05"], exact=True)),
    *(
        Case(
            f"Online learner, step size {step_size}",
            partial(prepare_online_learner, step_size),
            {"dictionary": partial(prepare_dictionary_updates, step_size_decays)},
            ONLINE_STEP_COUNT,
            repeat_count=7,
        )
        for step_size, step_size_decays in [(0.1, False), ("n^-0.7", True)]
    ),
    *(
        Case(
            f"Model-free Q-learning, {env_id}",
            partial(prepare_env_study, env_id),
            {"random agent": partial(prepare_random_agent, env_id)},
            ENV_STEP_COUNT,
            repeat_count=5,
        )
        for env_id in ("Blackjack-v1", "FrozenLake-v1", "Taxi-v4")
    ),
    *(
        Case(
            f"simulate, 2,500,000 episodes to {file_format}",
            partial(prepare_simulation, GRID, 2_500_000, file_format),
            core_count=2,
        )
        for file_format in ("parquet", "csv")
    ),
    Case(
        "simulate, a million states",
        partial(prepare_simulation, MILLION_CELL_GRID, 5000, "parquet"),
        core_count=2,
        repeat_count=1,
    ),
]
