"""Constant-time sampling from discrete distributions, by Walker's alias method.

A distribution with k outcomes is divided into k bins of equal probability, each holding at most two outcomes.
In the 128-bit product of k and a 64-bit random number, the high half is the bin and the low half is a uniform
position within it. One draw therefore suffices, and it resolves probabilities as small as 1e-15.
"""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import BitsArray, FloatArray, IntArray
from stateworth.numerics.csr import counts_to_indptr
from stateworth.runtime.intrinsics import multiply_wide
from stateworth.runtime.jit import nonallocating_kernel, u32, u64

_LARGEST_FLOAT_BELOW_ONE = 1 - 2.0**-53


class AliasTable(NamedTuple):
    """The alias tables of several distributions, one per row."""

    indptr: IntArray  # uint32: row r has the bins `indptr[r]:indptr[r + 1]`
    threshold: BitsArray  # per bin: a position at or above this selects the bin's alias
    outcomes: IntArray  # uint32, two per bin: its own outcome, and then its alias


def build_alias_table(sizes: IntArray, probability: FloatArray) -> AliasTable:
    """Build the alias table of several distributions.

    Args:
        sizes: The number of outcomes in each row.
        probability: The probabilities of all rows, concatenated. An outcome is an index into this array.
    """
    indptr = counts_to_indptr(sizes).astype(np.uint32)
    bin_mass = probability * np.repeat(sizes, sizes)
    outcomes = np.repeat(np.arange(len(bin_mass), dtype=np.uint32), 2)
    _assign_aliases(indptr, bin_mass, outcomes, np.empty(sizes.max(), np.int64))
    threshold = (np.clip(bin_mass, 0, _LARGEST_FLOAT_BELOW_ONE) * 2.0**64).astype(np.uint64)
    return AliasTable(indptr, threshold, outcomes)


@nonallocating_kernel
def _assign_aliases(indptr: IntArray, bin_mass: FloatArray, outcomes: IntArray, stack: IntArray) -> None:
    """Fill each bin whose `bin_mass` is below 1 from a bin whose mass is at least 1 (Vose's algorithm).

    `bin_mass` and `outcomes` are updated in place. `stack` is scratch space for the underfull bins of a row.
    """
    for row in range(len(indptr) - 1):
        stack_size = 0
        for bin_index in range(indptr[row], indptr[row + 1]):
            # A branchless push: the slot is always written, but kept only if the bin is underfull.
            stack[stack_size] = bin_index
            stack_size += bin_mass[bin_index] < 1
        for donor_index in range(indptr[row], indptr[row + 1]):
            while stack_size and bin_mass[donor_index] >= 1:
                stack_size -= 1
                underfull_index = stack[stack_size]
                outcomes[2 * underfull_index + 1] = donor_index
                bin_mass[donor_index] -= 1 - bin_mass[underfull_index]
                stack[stack_size] = donor_index
                stack_size += bin_mass[donor_index] < 1


def sample_outcome(table: AliasTable, row: int | np.integer, bits: int | np.integer) -> int:
    """Sample an outcome from `row` of `table`, using the 64 random `bits`. Only for Numba-compiled code."""
    first_bin = table.indptr[u32(row)]
    bin_count = table.indptr[u32(row + 1)] - first_bin
    return _sample_from_bins(table, first_bin, bin_count, bits)


def sample_initial_state(table: AliasTable, bits: int | np.integer) -> int:
    """Sample from the single-row `table`, reusing the `bits` that sampled the previous episode's last step.

    That step's outcome depended almost entirely on the high 32 bits. Swapping the halves makes this sample
    depend on the low 32 bits. Only for Numba-compiled code.
    """
    swapped_bits = (bits << u64(32)) | (bits >> u64(32))
    return _sample_from_bins(table, 0, len(table.threshold), swapped_bits)


def _sample_from_bins(table: AliasTable, first_bin: int, bin_count: int, bits: int | np.integer) -> int:
    bin_index, position = multiply_wide(bits, u64(bin_count))
    bin_index += u64(first_bin)
    is_alias = position >= table.threshold[bin_index]
    # `2 * bin_index` would convert the index to a signed type.
    return table.outcomes[bin_index + bin_index + u64(is_alias)]
