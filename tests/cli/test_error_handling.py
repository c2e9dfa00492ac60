import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import stateworth as sw
from stateworth.cli.error_handling import run_with_error_handling

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires POSIX signals and /dev/full")

LONG_SIMULATION_ARGUMENTS = ["-m", "stateworth", "simulate", "slippery-grid", "--steps", "1e11"]
EXIT_TIMEOUT_SECONDS = 20


def list_file_names():
    return [path.name for path in Path().iterdir()]


@pytest.mark.parametrize(
    "command_line",
    [
        "estimate in.csv -o valid.csv -o missing/out.csv",
        "estimate in.csv -o out.txt",
        "estimate *.csv -o ./in.csv",
        "estimate other.csv --policy in.csv -o in.csv",
    ],
)
def test_output_paths_are_validated_before_computation(run_cli, monkeypatch, command_line):
    monkeypatch.setitem(vars(sw), "estimate", lambda **_: pytest.fail("estimate was called"))
    Path("in.csv").write_text("original")
    assert run_cli(command_line).exit_code == 2
    assert list_file_names() == ["in.csv"]
    assert Path("in.csv").read_text() == "original"


def test_memory_error_prints_one_line(run_cli, monkeypatch):
    monkeypatch.setitem(vars(sw), "solve", lambda **_: bytearray(2**60))
    output = run_cli("solve cliff")
    assert output.exit_code == 1
    assert "memory" in output.stderr
    assert output.stderr.count("\n") == 1


def test_sigint_interrupts_native_call_and_removes_temporary_directory(start_python):
    script = """
import hashlib, tempfile, stateworth, stateworth.cli
def solve(problem):
    directory = tempfile.TemporaryDirectory(dir=".")
    print(flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2_000_000_000)  # Runs for minutes without checking for signals.
stateworth.solve = solve
stateworth.cli.main(["solve", "cliff"])
"""
    process = start_python("-c", script)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate(timeout=EXIT_TIMEOUT_SECONDS)
    assert stderr == "Interrupted.\n"
    assert process.returncode == 130
    assert list_file_names() == []


@pytest.mark.parametrize(
    ("file_name", "signal_number"),
    [("old.csv", signal.SIGTERM), ("old.parquet", signal.SIGINT), ("old.json", signal.SIGHUP)],
)
def test_interrupted_save_leaves_only_original_file(
    start_python, working_directory, file_name, signal_number
):
    original_text = "old"

    def has_started_writing():
        paths = working_directory.iterdir()
        return any(path.is_file() and path.stat().st_size > len(original_text) for path in paths)

    Path(file_name).write_text(original_text)
    restore_sighup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    process = start_python(*LONG_SIMULATION_ARGUMENTS, "-o", file_name, preexec_fn=restore_sighup)
    while process.poll() is None and not has_started_writing():
        time.sleep(0.05)
    process.send_signal(signal_number)
    assert process.wait(EXIT_TIMEOUT_SECONDS) == 130
    assert list_file_names() == [file_name]
    assert Path(file_name).read_text() == original_text


def test_simulate_streams_rows_and_exits_silently_on_broken_pipe(start_python):
    process = start_python(*LONG_SIMULATION_ARGUMENTS, "--format", "csv")
    assert process.stdout.readline().startswith("episode,step,state")
    process.stdout.close()
    assert process.wait(EXIT_TIMEOUT_SECONDS) == 141
    assert "error" not in process.stderr.read().lower()


@pytest.mark.parametrize("command_line", ["solve slippery-grid", "--help", "solve --help", "--version"])
def test_full_disk_prints_one_line(start_python, command_line):
    with Path("/dev/full").open("w") as full_device:
        process = start_python("-m", "stateworth", *command_line.split(), stdout=full_device)
        _, stderr = process.communicate()
    [message] = stderr.splitlines()
    assert process.returncode == 1
    assert "No space left" in message


@pytest.mark.parametrize("module_name", ["stateworth.cli.error_handling", "click", "polars"])
def test_sigint_during_import_prints_no_traceback(start_python, module_name):
    script = f"""
import signal, sys, stateworth.cli
def interrupt_import(event, arguments):
    if event == "import" and arguments[0] == {module_name!r}:
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt_import)
stateworth.cli.main(["solve", "cliff"])
"""
    process = start_python("-c", script)
    _, stderr = process.communicate()
    assert "Traceback" not in stderr
    assert process.returncode == 130


def test_ascii_stdout_gets_ascii_arrows(start_python):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = start_python("-m", "stateworth", "solve", "slippery-grid", env=environment)
    stdout, _ = process.communicate()
    assert "6.48 >" in stdout
    assert process.returncode == 0


def test_ignored_sighup_stays_ignored():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    handlers = []
    try:
        run_with_error_handling(lambda: handlers.append(signal.getsignal(signal.SIGHUP)))
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert handlers == [signal.SIG_IGN]
