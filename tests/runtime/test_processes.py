"""Behavior across processes: forks, edited constants and NUMBA_DISABLE_JIT."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from enum import IntEnum
from types import ModuleType

import pytest

import stateworth as sw
from stateworth.runtime.jit import Kernel

TIMEOUT_SECONDS = 120


def test_kernel_reads_changed_constant_of_package():
    package = ModuleType("project")
    package.__path__ = []
    package.config = ModuleType("project.config")
    package.config.project = package  # Modules may import each other.
    for expected in (1, 2):
        package.config.K = expected
        assert Kernel(lambda: package.config.K)() == expected


def test_kernel_reads_changed_enum_member():
    def read_member(value):
        level = IntEnum("Level", {"HIGH": value})
        return Kernel(lambda: level.HIGH + 0)()

    assert [read_member(1), read_member(2)] == [1, 2]


def test_forking_executor_is_rejected_and_spawning_executor_works():
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor,
        pytest.raises(sw.InputError, match="start method 'spawn'"),
    ):
        sw.simulate("random-walk", executor=executor)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        actual = sw.simulate("random-walk", executor=executor).table
    assert actual.equals(sw.simulate("random-walk").table)


def test_call_in_forked_child_works_before_use_and_fails_after_use():
    script = """
import os, signal, stateworth as sw
def solve_in_child():
    if not os.fork():
        signal.alarm(100)
        try:
            print(round(sw.solve("random-walk").overall.item(), 6), flush=True)
        except sw.InputError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
solve_in_child()
sw.solve("random-walk")
solve_in_child()
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=TIMEOUT_SECONDS)
    value, message = output.splitlines()
    assert value == "0.5"
    assert "forked" in message


def test_kernels_run_with_jit_disabled(tmp_path):
    script = "import stateworth as sw; print(sw.simulate('random-walk', episodes=20).table.write_csv())"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    actual = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    assert actual.strip() == sw.simulate("random-walk", episodes=20).table.write_csv().strip()
