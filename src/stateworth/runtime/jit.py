"""Compilation of Python functions into cached Numba kernels that release the GIL.

A kernel may call any undecorated Python function among its globals or in its closure. Those callees are
compiled and inlined, so the same source runs in both interpreted and compiled code. The cache key is a
fingerprint of the kernel, its callees and their constants: only an edit to one of them causes recompilation.

Compiled code does not check array bounds and ignores Ctrl-C. Validate the input, and keep each call short.
Kernels rely on machine integers and LLVM intrinsics, so they are compiled even under NUMBA_DISABLE_JIT.
"""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from types import CellType, FunctionType
from typing import Any

import numba
import numpy as np
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher

from stateworth import progress
from stateworth.runtime.fingerprint import compute_fingerprint, get_referenced_names
from stateworth.runtime.jit_cache import enable_disk_cache, make_private_options

# Casts for use in kernels. Numba omits the wraparound check for negative values if an index is unsigned.
u32: Any = np.uint32
u64: Any = np.uint64
i64: Any = np.int64

_DEFAULT_OPTIONS = {"nogil": True, "error_model": "numpy"}
_CALLEE_TIME_FRACTION = 0.6  # The typical fraction of a kernel's compilation time that its callees take.
_ANSI_COLOR_PATTERN = r"\x1b\[\d+m"
_MAX_CAUSE_LENGTH = 200

_dispatchers_by_fingerprint: dict[str, Dispatcher] = {}
_dispatchers_lock = threading.Lock()


class Kernel:
    """A function that is compiled, or loaded from the cache, on its first call.

    Args:
        function: The Python function to compile, together with its callees.
        allocates: Whether it may create arrays. If False, its views and tuples are not reference-counted.
        **options: Options of `numba.njit` that override the defaults, such as `nogil=False`.
    """

    def __init__(self, function: Callable[..., object], *, allocates: bool = True, **options: object) -> None:
        self.__wrapped__ = function
        self._allocates = allocates
        self._options = {**_DEFAULT_OPTIONS, **options}

    def __call__(self, *arguments: object) -> Any:
        return self._dispatcher(*arguments)

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        fingerprint = compute_fingerprint(self.__wrapped__, self._allocates, self._options, numba.__version__)
        with _dispatchers_lock:
            if fingerprint not in _dispatchers_by_fingerprint:
                with _enable_jit():
                    _dispatchers_by_fingerprint[fingerprint] = self._create_dispatcher(fingerprint)
            return _dispatchers_by_fingerprint[fingerprint]

    def _create_dispatcher(self, fingerprint: str) -> Dispatcher:
        callee_options = self._options | make_private_options(allocates=self._allocates, is_callee=True)
        kernel_options = self._options | make_private_options(allocates=self._allocates, is_callee=False)
        linker = _Linker(fingerprint, callee_options)
        assert isinstance(self.__wrapped__, FunctionType)
        function = linker.link_function(self.__wrapped__)
        dispatcher = numba.njit(function, **kernel_options)
        dispatcher.compile = partial(_compile_with_progress, dispatcher.compile, linker.callee_dispatchers)
        enable_disk_cache(dispatcher, function)
        return dispatcher


def nonallocating_kernel(function: Callable[..., object]) -> Kernel:
    """Decorate `function` as a kernel that creates no arrays, so it compiles and takes views faster."""
    return Kernel(function, allocates=False)


def extract_compilation_cause(error: Exception) -> str:
    """Return the first line of Numba's message after its "Failed in nopython mode" headers."""
    lines = (line.strip() for line in re.sub(_ANSI_COLOR_PATTERN, "", str(error)).splitlines())
    cause = next(line for line in lines if line and not line.startswith("Failed in"))
    return cause[:_MAX_CAUSE_LENGTH].rstrip(".:")


@contextmanager
def _enable_jit() -> Iterator[None]:
    """Suspend NUMBA_DISABLE_JIT, which continues to apply to the user's own Numba functions."""
    with global_compiler_lock:
        is_disabled = numba.config.DISABLE_JIT
        numba.config.DISABLE_JIT = False
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = is_disabled


class _Linker:
    """Replaces the Python callees of one kernel with Numba dispatchers, recursively."""

    def __init__(self, fingerprint: str, callee_options: Mapping[str, object]) -> None:
        self._fingerprint = fingerprint
        self._callee_options = callee_options
        self.callee_dispatchers: dict[FunctionType, Dispatcher] = {}

    def link_function(self, function: FunctionType) -> FunctionType:
        """Return a copy of `function` that calls compiled callees and has the fingerprint in its name."""
        namespace = dict(function.__globals__)
        for name in get_referenced_names(function):
            if name in namespace:
                namespace[name] = self._link_value(namespace[name])
        closure = tuple(CellType(self._link_value(cell.cell_contents)) for cell in function.__closure__ or ())
        linked = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
        linked.__qualname__ = f"{function.__name__}_{self._fingerprint}"
        return linked

    def _link_value(self, value: object) -> object:
        """Return the dispatcher of `value` if it is a Python function, and otherwise `value` itself."""
        if isinstance(value, Kernel):
            value = value.__wrapped__
        if not isinstance(value, FunctionType) or str(value.__module__).startswith(("numpy", "numba")):
            return value
        if value not in self.callee_dispatchers:
            # Recursion is unsupported. With this placeholder, Numba reports it and linking terminates.
            self.callee_dispatchers[value] = value
            is_user_defined = not str(value.__module__).startswith("stateworth.")
            self.callee_dispatchers[value] = numba.njit(
                self.link_function(value),
                forceinline=True,
                boundscheck=is_user_defined,
                **self._callee_options,
            )
        return self.callee_dispatchers[value]


class _CompilationListener(event.Listener):
    """Reports the bytecode size of each callee as progress when Numba finishes compiling it."""

    def __init__(
        self, bytecode_sizes: dict[Dispatcher, int], report_progress: progress.ProgressCallback
    ) -> None:
        self._bytecode_sizes = bytecode_sizes
        self._report_progress = report_progress

    def on_start(self, compile_event: event.Event) -> None:
        pass

    def on_end(self, compile_event: event.Event) -> None:
        self._report_progress(self._bytecode_sizes.pop(compile_event.data["dispatcher"], 0))


def _compile_with_progress(
    compile_signature: Callable[[Sequence[numba.types.Type]], object],
    callee_dispatchers: Mapping[FunctionType, Dispatcher],
    signature: Sequence[numba.types.Type],
) -> object:
    bytecode_sizes = {
        dispatcher: len(function.__code__.co_code) for function, dispatcher in callee_dispatchers.items()
    }
    with (
        progress.track_task(
            "Compiling", sum(bytecode_sizes.values()) / _CALLEE_TIME_FRACTION
        ) as report_progress,
        _enable_jit(),
        event.install_listener("numba:compile", _CompilationListener(bytecode_sizes, report_progress)),
    ):
        return compile_signature(signature)
