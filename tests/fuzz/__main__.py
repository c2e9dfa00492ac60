"""A fuzzer that runs under memory and time limits.

Usage: python -m tests.fuzz CASE_COUNT [SEED [CATEGORY ...]]

The categories are the keys of `generators.CATEGORIES`. The exit code is 1 if any case fails.
"""

import faulthandler
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import chdir
from pathlib import Path
from random import Random

from stateworth import progress

from .generators import CATEGORIES, INPUT_FILES
from .runner import is_accepted, write_input_files

MEMORY_LIMIT_BYTES = 4 << 30
CASE_TIMEOUT_SECONDS = 60  # Includes the time to compile kernels.
KILL_TIMEOUT_SECONDS = 4 * CASE_TIMEOUT_SECONDS  # For compiled code, which does not respond to SIGALRM.
LAST_CASE_FILE = "last_case.py"
OUTCOMES = ("accepted", "rejected", "failed")


class CaseTimeout(BaseException):
    """A case ran too long. It is not an `Exception`, which the code under test could catch."""


def raise_timeout(signal_number, frame):
    raise CaseTimeout


def describe_failure(error):
    """Return the type of `error` and its innermost location, in stateworth if the traceback has one."""
    frames = traceback.extract_tb(error.__traceback__)
    package_frames = [frame for frame in frames if "/stateworth/" in frame.filename]
    frame = (package_frames or frames)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}"


def run_cases(case_count, seed=0, *selected_names):
    """Run random cases, print the first case of each distinct failure, and return the number of those."""
    rng = Random(seed)
    names = [name for name in CATEGORIES if not selected_names or name in selected_names]
    weights = [CATEGORIES[name].weight for name in names]
    outcome_counts = Counter()
    failures = set()
    for name in rng.choices(names, weights, k=int(case_count)):
        source = CATEGORIES[name].generate_case(rng)
        Path(LAST_CASE_FILE).write_text(source, "utf-8")
        signal.alarm(CASE_TIMEOUT_SECONDS)
        faulthandler.dump_traceback_later(KILL_TIMEOUT_SECONDS, exit=True)
        try:
            outcome = "accepted" if is_accepted(source) else "rejected"
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            outcome = "failed"
            if (failure := describe_failure(error)) not in failures:
                failures.add(failure)
                print(f"{failure}: {str(error)[:100]!a}\n    {source}", flush=True)
        outcome_counts[name, outcome] += 1
    signal.alarm(0)
    for name in names:
        print(name, *(f"{outcome_counts[name, outcome]} {outcome}" for outcome in OUTCOMES))
    return len(failures)


def main():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    signal.signal(signal.SIGALRM, raise_timeout)
    faulthandler.enable()
    progress.hide()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        print(
            f"If this process crashes, the case that caused it is in {directory}/{LAST_CASE_FILE}", flush=True
        )
        write_input_files(INPUT_FILES)
        failure_count = run_cases(*sys.argv[1:])
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
