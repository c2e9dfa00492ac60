"""The definition of a benchmark case, and the measurement of one call."""

import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

type Setup = Callable[[], Callable[[], object]]  # Builds the input, untimed, and returns the call to time.


@dataclass(frozen=True)
class Case:
    """One task, as implemented by stateworth and by its peers.

    Attributes:
        name: The label of the table row.
        product: The setup of stateworth's implementation.
        peers: The setup of each other implementation, by label.
        step_count: The number of steps in the task. If it is set, the table also shows steps per second.
        core_count: The number of cores that the process may use.
        repeat_count: The number of calls after the first, which compiles. With 0, the first call is timed.
    """

    name: str
    product: Setup
    peers: dict[str, Setup] = field(default_factory=dict)
    step_count: int | None = None
    core_count: int = 1
    repeat_count: int = 3


class Timing(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def measure_call(setup: Setup, repeat_count: int) -> Timing:
    """Return the times of the fastest call, and the peak memory of this process or of any child process."""
    call, durations = setup(), []
    for _ in range(repeat_count + 1):
        wall_start, cpu_start = time.perf_counter(), _get_cpu_seconds()
        call()
        durations.append((time.perf_counter() - wall_start, _get_cpu_seconds() - cpu_start))
    peak_kilobytes = max(usage.ru_maxrss for usage in _get_resource_usages())
    return Timing(*min(durations), peak_kilobytes / 1024)


def _get_resource_usages() -> list[resource.struct_rusage]:
    return [resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)]


def _get_cpu_seconds() -> float:
    return sum(usage.ru_utime + usage.ru_stime for usage in _get_resource_usages())
