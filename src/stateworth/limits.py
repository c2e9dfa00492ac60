"""The documented limits on sizes and magnitudes, and the check for sufficient memory."""

import math
import os

from stateworth.errors import InputError

MAX_STATE_COUNT = 20_000_000
MAX_TRANSITION_COUNT = 500_000_000
MAX_RUN_COUNT = 100_000_000
MAX_TOTAL_STEPS = 10**13
MAX_CHECKPOINT_COUNT = 10_000
MAX_EPISODE_STEPS = 100_000_000
MAX_ENV_EPISODE_STEPS = 1_000_000  # For an environment that runs in Python through `env.step`.
MAX_INCREMENTAL_STEPS = 10**10  # For an update rule that is applied to a log.
MAX_METHOD_COUNT = 1_000
MAX_WORKER_COUNT = 1_024
MAX_ABS_REWARD = 1e100  # Ensures that the square of a return does not overflow.

# An estimate has diverged if its magnitude exceeds DIVERGENCE_THRESHOLD or, where the scale of the true
# values is known, DIVERGENCE_RATIO * scale.
DIVERGENCE_THRESHOLD = 1e100
DIVERGENCE_RATIO = 1e9

_MAX_MEMORY_FRACTION = 0.8  # The remainder is for the interpreter and other processes.
_BYTES_PER_GB = 1e9


def get_total_memory() -> float:
    """Return the physical memory in bytes, or infinity if the operating system does not report it."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_memory(byte_count: float, description: str, advice: str) -> None:
    """Raise `InputError` if an allocation would not fit in physical memory.

    Args:
        byte_count: The estimated allocation in bytes.
        description: What needs the memory, as the subject of the error message.
        advice: A sentence that says how to reduce the allocation.
    """
    total_bytes = get_total_memory()
    max_bytes = _MAX_MEMORY_FRACTION * total_bytes
    if byte_count > max_bytes:
        raise InputError(
            f"{description} needs about {byte_count / _BYTES_PER_GB:,.1f} GB of memory, but the limit is "
            f"{max_bytes / _BYTES_PER_GB:,.1f} GB ({_MAX_MEMORY_FRACTION:.0%} of this machine's "
            f"{total_bytes / _BYTES_PER_GB:,.1f} GB). {advice}"
        )
