"""Timings of whole processes, from start to exit. A cold process starts with an empty compilation cache."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import Case

EXECUTABLE = str(Path(sys.executable).with_name("stateworth"))
COMMAND_LINES = [
    "solve slippery-grid",
    "solve cliff --optimal",
    "simulate slippery-grid",
    "estimate examples/data/shop.csv",
    "improve examples/data/shop.csv",
    "compare slippery-grid -m mc -m td",
    "compare cliff -m sarsa -m q-learning",
    "train cliff",
]


def prepare_warm_run(*command):
    return partial(subprocess.run, command, check=True, capture_output=True)


def prepare_cold_run(*command):
    def run_with_empty_cache():
        with tempfile.TemporaryDirectory() as cache_directory:
            prepare_warm_run(*command)(env=os.environ | {"NUMBA_CACHE_DIR": cache_directory})

    return run_with_empty_cache


CASES = [
    Case("stateworth --help", partial(prepare_warm_run, EXECUTABLE, "--help"), core_count=2),
    *(
        Case(
            f"stateworth {line} ({cache_state})",
            partial(prepare_run, EXECUTABLE, *line.split()),
            core_count=2,
            repeat_count=repeat_count,
        )
        for line in COMMAND_LINES
        for cache_state, prepare_run, repeat_count in [
            ("warm", prepare_warm_run, 3),
            ("cold", prepare_cold_run, 0),
        ]
    ),
    Case(
        "examples/lesson.py (warm)",
        partial(prepare_warm_run, sys.executable, "examples/lesson.py"),
        core_count=2,
    ),
]
