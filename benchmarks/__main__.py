"""Time each case and its peers in fresh processes, and print a Markdown table for each module.

Usage: python -m benchmarks [MODULE [PATTERN]]
"""

import json
import os
import re
import subprocess
import sys
import time
from importlib import import_module

from benchmarks.harness import Timing, measure_call

MODULES = [
    "learning",
    "linear",
    "games",
    "exact",
    "logs",
    "predictions",
    "attribution",
    "fitted_values",
    "decisions",
    "reports",
    "scaling",
    "commands",
]
CHILD_FLAG = "--child"
PRODUCT = ""  # In place of a peer's name, this selects stateworth.
MAX_ROUND_COUNT = 3
ROUND_TIMEOUT_SECONDS = 15  # No further round starts after a case has run for this long.


def load_cases(module):
    return import_module(f"benchmarks.{module}").CASES


def measure_in_subprocess(module, case_index, peer_name, core_count):
    def pin_to_cores():
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])

    command = [sys.executable, "-m", "benchmarks", CHILD_FLAG, module, str(case_index), peer_name]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, preexec_fn=pin_to_cores).stdout
    return Timing(*json.loads(output.splitlines()[-1]))


def measure_interleaved(module, case_index, case):
    """Return the fastest timing of the product, followed by that of each peer.

    The implementations alternate over several rounds, because the speed of a machine drifts.
    """
    rounds, deadline = [], time.monotonic() + ROUND_TIMEOUT_SECONDS
    while not rounds or (case.peers and len(rounds) < MAX_ROUND_COUNT and time.monotonic() < deadline):
        names = [PRODUCT, *case.peers]
        rounds.append([measure_in_subprocess(module, case_index, name, case.core_count) for name in names])
    return [min(timings, key=lambda timing: timing.wall_seconds) for timings in zip(*rounds, strict=True)]


def format_row(case, timing, peer_timings):
    speedups = [
        f"{name} {peer.wall_seconds / timing.wall_seconds:.3g} ({peer.peak_megabytes:,.0f} MB)"
        for name, peer in zip(case.peers, peer_timings, strict=True)
    ]
    cells = [
        case.name,
        str(case.core_count),
        f"{timing.wall_seconds:.3g}",
        f"{timing.cpu_seconds:.3g}",
        f"{timing.peak_megabytes:,.0f}",
        f"{case.step_count / timing.wall_seconds / 1e6:.3g}" if case.step_count else "",
        "; ".join(speedups),
    ]
    return f"| {' | '.join(cells)} |"


def print_table(module, pattern):
    print(f"\n### {module.capitalize()}\n")
    print("| Task | Cores | Seconds | CPU seconds | Peak MB | M steps/s | Speedup over each peer |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for case_index, case in enumerate(load_cases(module)):
        if re.search(pattern, case.name):
            timing, *peer_timings = measure_interleaved(module, case_index, case)
            print(format_row(case, timing, peer_timings), flush=True)


def print_child_timing(module, case_index, peer_name):
    case = load_cases(module)[int(case_index)]
    setup = case.product if peer_name == PRODUCT else case.peers[peer_name]
    print(json.dumps(measure_call(setup, case.repeat_count)))


def main():
    if sys.argv[1:2] == [CHILD_FLAG]:
        print_child_timing(*sys.argv[2:])
        return
    for module in sys.argv[1:2] or MODULES:
        print_table(module, "".join(sys.argv[2:]))


if __name__ == "__main__":
    main()
