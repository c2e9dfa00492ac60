"""The on-disk cache of compiled kernels, and every other use of private Numba API.

Any Numba release may remove these attributes. Kernels then still run: they are compiled in each process
instead of being cached, and without the private options.
"""

import hashlib
import pickle
from collections.abc import Sequence
from contextlib import suppress
from types import FunctionType

# These imports are lazy so that a missing name raises an error where it is handled.
lazy from numba import types
lazy from numba.core import caching, cpu, serialize
lazy from numba.core.base import BaseContext
lazy from numba.core.codegen import Codegen
lazy from numba.core.compiler import CompileResult
lazy from numba.core.dispatcher import Dispatcher
lazy from numba.core.runtime import rtsys

from stateworth.runtime.fingerprint import compute_digest

_MISSING_API_ERRORS = (AttributeError, ImportError)


def make_private_options(*, allocates: bool, is_callee: bool) -> dict[str, bool]:
    """Return the undocumented options of `numba.njit` for a function, if this Numba version has them.

    Args:
        allocates: Whether the function creates arrays. If not, reference counting is disabled.
        is_callee: Whether only compiled code calls it, so that it needs no wrapper for Python callers.
    """
    options = {"_nrt": allocates, "no_cfunc_wrapper": True, "no_cpython_wrapper": is_callee}
    try:
        return {name: value for name, value in options.items() if hasattr(cpu.CPUTargetOptions, name)}
    except _MISSING_API_ERRORS:
        return {}


def enable_disk_cache(dispatcher: Dispatcher, function: FunctionType) -> None:
    """Make `dispatcher` cache its machine code on disk, unless the API or a writable directory is missing.

    Args:
        dispatcher: The result of `numba.njit(function)`.
        function: Its `__qualname__` must contain its fingerprint, because it names the cache files.
    """
    with suppress(*_MISSING_API_ERRORS, RuntimeError):  # RuntimeError: no cache directory is writable.
        default_cache = dispatcher._cache
        if hasattr(default_cache, "load_overload") and hasattr(default_cache, "save_overload"):
            dispatcher._cache = _DiskCache(function)


class _DiskCache:
    """A replacement for Numba's `FunctionCache` that stores one checksummed file for each signature.

    It has no index file, so concurrent processes cannot overwrite each other's entries.
    """

    def __init__(self, function: FunctionType) -> None:
        self._backend = caching.CompileResultCacheImpl(function)
        self.cache_path = self._backend.locator.get_cache_path()
        files = caching.IndexDataCacheFile(self.cache_path, self._backend.filename_base, None)
        self._read_file = files._load_data
        self._write_file_atomically = files._save_data

    def load_overload(self, signature: Sequence[types.Type], context: BaseContext) -> CompileResult | None:
        """Return the cached code for `signature`, or None on a cache miss."""
        with suppress(*_MISSING_API_ERRORS):
            # `FunctionCache` calls `context.refresh()`, which spends 0.5 s on imports that only
            # compilation needs. Loading needs only the runtime.
            rtsys.initialize(context)
            entry = self._read_entry(self._get_file_name(signature, context.codegen()))
            if entry is not None:
                return self._backend.rebuild(context, entry)
        return None

    def save_overload(self, signature: Sequence[types.Type], compiled: CompileResult) -> None:
        """Store `compiled`. If that fails, as on a full disk, the next process compiles again."""
        with suppress(*_MISSING_API_ERRORS, OSError):
            if self._backend.check_cachable(compiled):
                self._backend.locator.ensure_cache_path()
                file_name = self._get_file_name(signature, compiled.codegen)
                payload = serialize.dumps(self._backend.reduce(compiled))
                self._write_file_atomically(file_name, (hashlib.sha256(payload).digest(), payload))

    def _read_entry(self, file_name: str) -> object:
        with suppress(Exception):  # A missing or corrupt file is a cache miss.
            checksum, payload = self._read_file(file_name)
            if hashlib.sha256(payload).digest() == checksum:
                return pickle.loads(payload)
        return None

    def _get_file_name(self, signature: Sequence[types.Type], codegen: Codegen) -> str:
        field_names = [getattr(argument_type, "fields", None) for argument_type in signature]
        cpu_description = codegen.magic_tuple()
        return f"{self._backend.filename_base}.{compute_digest(signature, field_names, cpu_description)}.nbc"
