import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest

pty = pytest.importorskip("pty")

NESTED_TASKS_SCRIPT = """
import time
from stateworth import progress
for _ in range(100):
    with progress.track_task("Short", 1) as advance:
        advance(1)
with progress.track_task("Learning", 4) as advance:
    advance(1)
    with progress.track_task("Compiling"):
        time.sleep(1.2)
    advance(1)
    time.sleep(0.4)
print("done")
"""


def capture_terminal_output(script, *, redirect_stdout=False):
    """Run the Python `script` on a pseudoterminal, and return what it wrote there."""
    master_descriptor, terminal_descriptor = pty.openpty()
    stdout = subprocess.PIPE if redirect_stdout else terminal_descriptor
    output = b""
    with subprocess.Popen([sys.executable, "-c", script], stdout=stdout, stderr=terminal_descriptor):
        os.close(terminal_descriptor)
        with suppress(OSError):  # On Linux, reading raises EIO once the child has closed the terminal.
            while chunk := os.read(master_descriptor, 4096):
                output += chunk
        os.close(master_descriptor)
    return output.decode()


def test_progress_bar_shows_long_tasks_and_is_erased():
    output = capture_terminal_output(NESTED_TASKS_SCRIPT)
    assert re.search(r"Compiling \[=+ +\] +25% +\d+:\d\d left.*Learning \[=+ +\] +50%", output)
    assert "Short" not in output
    assert "\x1b" not in output
    assert re.search(r"\r +\rdone\r\n$", output)


def test_progress_bar_is_hidden_when_stdout_is_piped():
    assert capture_terminal_output(NESTED_TASKS_SCRIPT, redirect_stdout=True) == ""


def test_progress_bar_shows_remaining_compilation_time(tmp_path):
    script = f"""
import os
os.environ["NUMBA_CACHE_DIR"] = {str(tmp_path)!r}
import stateworth as sw
sw.progress.DISPLAY_DELAY_SECONDS = 0
sw.train("cliff", steps=10)
"""
    assert re.search(r"Compiling \[=+ +\] +\d+% +\d+:\d\d left", capture_terminal_output(script))
