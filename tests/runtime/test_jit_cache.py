"""Tests of the compilation cache. Each runs a kernel in new processes."""

import os
import subprocess
import sys
from typing import NamedTuple

import pytest

MAIN_SCRIPT = """
import sys
exec(sys.argv[1])

from stateworth.runtime.jit import nonallocating_kernel
from callee import scale_value

@nonallocating_kernel
def compute_output(x):
    return scale_value(x) + 1

print("output:", compute_output(2.0))
"""


class KernelRun(NamedTuple):
    output: float
    wrote_cache: bool


def write_callee(directory, factor=10, expression="FACTOR * x"):
    (directory / "callee.py").write_text(f"FACTOR = {factor}\ndef scale_value(x):\n    return {expression}\n")


@pytest.fixture
def script_directory(tmp_path):
    (tmp_path / "main.py").write_text(MAIN_SCRIPT)
    write_callee(tmp_path)
    return tmp_path


def start_script(directory, setup_code="", **environment_overrides):
    environment = {
        **os.environ,
        "NUMBA_CACHE_DIR": str(directory / "cache"),
        "NUMBA_DEBUG_CACHE": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        **environment_overrides,
    }
    command = [sys.executable, directory / "main.py", setup_code]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def wait_for_script(process):
    stdout, _ = process.communicate()
    assert process.returncode == 0
    _, output_text = stdout.split("output:")
    return KernelRun(float(output_text), wrote_cache="data saved" in stdout)


def run_script(directory, setup_code="", **environment_overrides):
    return wait_for_script(start_script(directory, setup_code, **environment_overrides))


def test_kernel_recompiles_only_after_callee_changes(script_directory):
    assert run_script(script_directory) == KernelRun(21, wrote_cache=True)
    assert run_script(script_directory) == KernelRun(21, wrote_cache=False)
    write_callee(script_directory, expression="FACTOR + x")
    assert run_script(script_directory) == KernelRun(13, wrote_cache=True)
    write_callee(script_directory, factor=20)
    assert run_script(script_directory) == KernelRun(41, wrote_cache=True)


def test_cache_tolerates_concurrent_writers_and_corrupt_file(script_directory):
    processes = [start_script(script_directory), start_script(script_directory)]
    assert [wait_for_script(process).output for process in processes] == [21, 21]

    (cache_file,) = (script_directory / "cache").rglob("*.nbc")
    content = bytearray(cache_file.read_bytes())
    content[len(content) // 2] ^= 0xFF
    cache_file.write_bytes(content)
    assert run_script(script_directory) == KernelRun(21, wrote_cache=True)


def test_kernel_runs_uncached_without_writable_directory(script_directory):
    (script_directory / "__pycache__").touch()
    invalid_directory = str(script_directory / "main.py" / "cache")  # Its parent is a file.
    environment = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], invalid_directory)
    assert run_script(script_directory, **environment) == KernelRun(21, wrote_cache=False)


@pytest.mark.parametrize(
    "setup_code",
    [
        "from numba.core import caching; del caching.CompileResultCacheImpl",
        "from numba.core import caching; del caching.IndexDataCacheFile._load_data",
        "from numba.core import codegen; del codegen.CPUCodegen.magic_tuple",
    ],
)
def test_kernel_runs_uncached_without_private_numba_attribute(script_directory, setup_code):
    assert run_script(script_directory, setup_code) == KernelRun(21, wrote_cache=False)
