"""Kernels that avoid importing Numba for small inputs."""

from collections.abc import Callable
from functools import cached_property

lazy from stateworth.runtime.jit import nonallocating_kernel


class LazyKernel[**P, R]:
    """A function that is interpreted until it has done enough work to justify the cost of importing Numba.

    Args:
        function: A function that creates no arrays, and takes positional arguments only.
        jit_threshold: The total work at which it is compiled. The work of one call is the number of
            elements in its largest array argument.
    """

    def __init__(self, function: Callable[P, R], jit_threshold: int = 100_000) -> None:
        self._function = function
        self._remaining_work = jit_threshold

    @cached_property
    def _compiled_function(self) -> Callable[..., R]:
        return nonallocating_kernel(self._function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._remaining_work > 0:
            self._remaining_work -= max(getattr(argument, "size", 1) for argument in args)
        if self._remaining_work > 0:
            return self._function(*args, **kwargs)
        return self._compiled_function(*args, **kwargs)
