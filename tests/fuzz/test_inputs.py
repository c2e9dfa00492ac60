import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from fuzz.generators import CATEGORIES, INPUT_FILES
from fuzz.runner import is_accepted, write_file

import stateworth as sw

REPOSITORY_ROOT = Path(__file__).parents[2]

# Cases that once raised an exception other than InputError.
REGRESSION_CASES = [
    "run_command(['solve', '~nobody/a.toml'])",
    "run_command(['solve', 'model.csv', '--start', '\\udc80'])",
    "sw.problem('~no-such-user/a.toml')",
    "sw.problem('slippery-grid', size=10**5000)",
    "sw.problem('cliff', gamma=10**5000)",
    "sw.problem('cliff', start=10**5000)",
    "sw.problem('gym:FrozenLake-v1:is_slippery=flase')",
    "sw.problem({0: {'a': [(1, '\\udc80', 0, True)]}})",
    "sw.problem({'state': [pl.DataFrame()], 'next_state': ['b'], 'probability': [1], 'reward': [2]})",
    "sw.estimate('log.csv', weight='reward *\\udc80')",
    "sw.estimate('log.csv', reward=\"DATE '2024-01-01' + INTERVAL '9999999 day'\")",
    "sw.estimate({'episode': [1], 'state': pl.Series([2**31 - 1]).cast(pl.Date), 'reward': [1]})",
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in INPUT_FILES.items():
        write_file(name, text)


@pytest.mark.parametrize("source", REGRESSION_CASES)
def test_regression_case_raises_input_error(source):
    assert not is_accepted(source)


@pytest.mark.parametrize(
    ("file_name", "read_table"),
    [("out.csv", pl.read_csv), ("out.json", pl.read_json), ("out.parquet", pl.read_parquet)],
)
def test_save_with_credit_accepts_any_column_type(file_name, read_table):
    extra_columns = {"bytes": [b"a"], "nested": [{"part": b"b"}], "object": pl.Series([1j], dtype=pl.Object)}
    log = pl.DataFrame({"episode": [1], "state": ["a"], "reward": [1], **extra_columns})
    sw.estimate(log, credit=True).save(file_name)
    assert read_table(file_name)["object"].to_list() == ["1j"]


@pytest.mark.skipif(os.name != "posix", reason="requires SIGALRM and resource limits")
def test_fuzzer_finds_no_failure_in_short_run():
    names = [name for name, category in CATEGORIES.items() if not category.is_slow_to_start]
    command = [sys.executable, "-m", "tests.fuzz", "2000", "0", *names]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
