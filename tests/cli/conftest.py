import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

from stateworth import progress
from stateworth.cli import main


class CommandOutput(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Return a function that runs a command line in this process and captures its output."""
    monkeypatch.setattr(progress, "display", None)
    monkeypatch.setattr("stateworth.cli.error_handling._discard_output", lambda: None)

    def run_command_line(command_line, *extra_arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([*command_line.split(), *extra_arguments])
        captured = capsys.readouterr()
        return CommandOutput(exit_info.value.code, captured.out, captured.err)

    return run_command_line


@pytest.fixture
def start_python():
    """Return a function that starts Python in a subprocess, whose output is piped by default."""
    processes = []

    def spawn_python(*arguments, **popen_options):
        defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([sys.executable, *arguments], **defaults | popen_options)
        processes.append(process)
        return process

    # A background job ignores SIGINT, and its subprocesses would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield spawn_python
    signal.signal(signal.SIGINT, previous_handler)
    for process in processes:
        process.kill()
        process.wait()
