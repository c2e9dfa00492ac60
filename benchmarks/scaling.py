"""Timings of each command at two input sizes a factor of ten apart, and of the serial part of a study."""

import pickle
import tempfile
from concurrent.futures import Executor, Future
from functools import partial
from pathlib import Path

lazy import pandas as pd

import stateworth as sw
from benchmarks.exact import build_grid
from benchmarks.harness import Case
from benchmarks.log_inputs import ensure_log_file


class CachingExecutor(Executor):
    """Pickles each task and its result as a cluster would, but runs each task only once.

    On a repeated call, the remaining time is therefore the serial part of the study.
    """

    def __init__(self):
        self.pickled_results = {}

    def submit(self, task, runs):
        pickle.dumps(task)
        if runs not in self.pickled_results:
            self.pickled_results[runs] = pickle.dumps(task(runs))
        future = Future()
        future.set_result(pickle.loads(self.pickled_results[runs]))
        return future


def prepare_solve(size, optimal=False):
    return partial(sw.solve, build_grid(size), optimal=optimal)


def prepare_simulation(episode_count):
    problem, path = build_grid(4), Path(tempfile.gettempdir(), "stateworth-log.parquet")
    return lambda: sw.simulate(problem, episodes=episode_count).save(path)


def prepare_file_estimate(row_count):
    return partial(sw.estimate, ensure_log_file(row_count))


def prepare_pandas_estimate(row_count):
    return partial(sw.estimate, pd.read_parquet(ensure_log_file(row_count)))


def prepare_many_runs(run_count):
    return partial(sw.compare, build_grid(4), runs=run_count)


def prepare_many_states(size):
    return partial(sw.compare, build_grid(size), "td", runs=8, steps=int(1.25 * size**2))


def prepare_training(step_count):
    return partial(sw.train, "windy", steps=step_count)


def prepare_large_study(**options):
    return partial(sw.compare, "slippery-grid", "td", runs=200_000, steps=5000, **options)


def make_case(name, setup, large_size, small_size):
    peers = {"a tenth of the input": partial(setup, small_size)}
    return Case(name, partial(setup, large_size), peers, core_count=2, repeat_count=1)


CASES = [
    make_case("solve, a million states", prepare_solve, 1000, 316),
    make_case("solve --optimal, a million states", partial(prepare_solve, optimal=True), 1000, 316),
    make_case("simulate to Parquet, 10M episodes", prepare_simulation, 10**7, 10**6),
    make_case("estimate, 100M rows", prepare_file_estimate, 10**8, 10**7),
    make_case("estimate, 10M rows from pandas", prepare_pandas_estimate, 10**7, 10**6),
    make_case("compare, 100,000 runs", prepare_many_runs, 10**5, 10**4),
    make_case("compare, a million states and 10M steps", prepare_many_states, 1000, 316),
    make_case("train, 200M steps", prepare_training, 2 * 10**8, 2 * 10**7),
    Case(
        "The serial part of a study of 10^9 steps",
        lambda: prepare_large_study(executor=CachingExecutor()),
        {"the whole study on one thread": partial(prepare_large_study, workers=1)},
        repeat_count=1,
    ),
]
