"""Type aliases for NumPy arrays and records."""

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.floating]
type IntArray = NDArray[np.integer]
type BoolArray = NDArray[np.bool_]
type BitsArray = NDArray[np.uint64]  # Random bits, stream keys or hashes.
type RecordArray = NDArray[np.void]  # An array with a structured dtype.
