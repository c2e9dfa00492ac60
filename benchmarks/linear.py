"""Timings of linear control: Sarsa(lambda) with tile coding, and `train` with its defaults."""

from functools import partial
from math import cos

import numpy as np
from numba import float32, njit

import stateworth as sw
from benchmarks.harness import Case

RUN_COUNT, STEP_COUNT = 32, 500_000
TILING_COUNT, TILE_COUNT, ACTION_COUNT = 8, 8, 3
STEP_SIZE, TRACE_DECAY, TIME_LIMIT = 0.3, 0.9, 200
MIN_TRACE = 0.01  # The plain loop drops smaller traces. stateworth keeps them.
METHOD = (
    f"sarsa:features=tiles,tilings={TILING_COUNT},tiles={TILE_COUNT},step={STEP_SIZE},lambda={TRACE_DECAY},"
    "epsilon=0,anneal=true"
)
GYMNASIUM_TASKS = ["MountainCar-v0", "CartPole-v1", "Acrobot-v1"]

compile_function = njit(fastmath=True, error_model="numpy", forceinline=True)


@compile_function
def evaluate_actions(weights, position, velocity, tiles):
    """Store the active tile of each tiling in `tiles`, and return the greedy action and its value."""
    resolution = TILE_COUNT * TILING_COUNT
    column = np.uint32((position + 1.2) / 1.8 * resolution)
    row = np.uint32((velocity + 0.07) / 0.14 * resolution)
    for tiling in range(TILING_COUNT):
        index = tiling * (TILE_COUNT + 1) + (column + tiling) // TILING_COUNT
        tiles[tiling] = index * (TILE_COUNT + 1) + (row + 3 * tiling % TILING_COUNT) // TILING_COUNT
    best_action, best_value = 0, float32(-1e30)
    for action in range(ACTION_COUNT):
        value = float32(0)
        for tiling in range(TILING_COUNT):
            value += weights[np.uint32(tiles[tiling] * ACTION_COUNT + action)]
        if value > best_value:
            best_action, best_value = action, value
    return best_action, best_value


@compile_function
def run_plain_sarsa(step_count, seed):
    """Run greedy Sarsa(lambda) on Mountain Car, and return the mean length of the episodes.

    The weights have single precision. The traces are replacing, and a list holds those that are not 0.
    """
    np.random.seed(seed)
    weight_count = TILING_COUNT * (TILE_COUNT + 1) ** 2 * ACTION_COUNT
    weights, traces = np.zeros(weight_count, np.float32), np.zeros(weight_count, np.float32)
    traced, tiles = np.zeros(weight_count + 1, np.uint32), np.zeros(TILING_COUNT, np.uint32)
    step = episode_count = 0
    while step < step_count:
        position, velocity = np.random.uniform(-0.6, -0.4), 0.0
        alpha = STEP_SIZE / TILING_COUNT * (1 - step / step_count)
        action, _ = evaluate_actions(weights, position, velocity, tiles)
        traced_count = 0
        for _ in range(TIME_LIMIT):
            value = float32(0)
            for tiling in range(TILING_COUNT):
                index = np.uint32(tiles[tiling] * ACTION_COUNT + action)
                value += weights[index]
                traced[np.uint64(traced_count)] = index
                traced_count += traces[index] == 0
                traces[index] = 1
            velocity = min(max(velocity + 0.001 * (action - 1) - 0.0025 * cos(3 * position), -0.07), 0.07)
            position = min(max(position + velocity, -1.2), 0.6)
            velocity = 0.0 if position <= -1.2 and velocity < 0 else velocity
            terminated = position >= 0.5 and velocity >= 0
            action, next_value = evaluate_actions(weights, position, velocity, tiles)
            increment = float32(alpha * (-1 + (0 if terminated else next_value) - value))
            retained_count = 0
            for slot in range(traced_count):
                index = traced[slot]
                trace = traces[index]
                weights[index] += increment * trace
                trace *= float32(TRACE_DECAY)
                is_retained = trace > float32(MIN_TRACE)
                traces[index] = trace * float32(is_retained)
                traced[np.uint64(retained_count)] = index
                retained_count += is_retained
            traced_count = retained_count
            step += 1
            if terminated:
                break
        for slot in range(traced_count):
            traces[traced[slot]] = 0
        episode_count += 1
    return step / episode_count


def prepare_plain_numba():
    return lambda: [run_plain_sarsa(STEP_COUNT, seed) for seed in range(RUN_COUNT)]


def prepare_study():
    options = {"runs": RUN_COUNT, "steps": STEP_COUNT, "time_limit": TIME_LIMIT, "workers": 1}
    return partial(sw.compare, "mountain-car", METHOD, **options)


def prepare_training(env_id):
    return partial(sw.train, f"gym:{env_id}")


CASES = [
    Case(
        f"Sarsa(lambda) on mountain-car, {RUN_COUNT} x {STEP_COUNT:,} steps",
        prepare_study,
        {"plain Numba": prepare_plain_numba},
        step_count=RUN_COUNT * STEP_COUNT,
    ),
    # Each first call is timed, so it includes any compilation that the cache does not hold.
    *(Case(f"train gym:{task}", partial(prepare_training, task), repeat_count=0) for task in GYMNASIUM_TASKS),
]
