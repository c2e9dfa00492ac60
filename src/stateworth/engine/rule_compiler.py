"""Compilation of a learning loop for one update rule, with error messages that locate a user's mistake."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from operator import itemgetter
from pathlib import Path

from numba.core.errors import NumbaError, UnsupportedBytecodeError

from stateworth.errors import InputError
from stateworth.methods.base import Method
from stateworth.methods.signature import Rule
from stateworth.runtime.jit import Kernel, extract_compilation_cause


def compile_learning_loop[T](
    build_loop: Callable[..., Callable[..., T]], method: Method, *options: Hashable, nogil: bool = True
) -> Callable[..., T]:
    """Return `build_loop(rule, *options)` as a kernel: a function that Numba compiles on its first call.

    Args:
        build_loop: Returns a plain function that runs the rule.
        method: Supplies the rule.
        options: Compile-time constants of the loop.
        nogil: Whether the kernel releases the GIL.
    """
    rule = method.rule_config.rule
    if not method.is_user_defined:
        return _compile_builtin_loop(build_loop, rule, *options, nogil=nogil)

    # A user's rule may read globals that have changed since its last run, so its kernel is never reused here.
    # The compilation cache still applies: its key is a hash of the code and of the constants it reads.
    return compile_user_loop(build_loop(rule, *options), _list_rules(method), "rule", nogil)


def compile_user_loop[T](
    loop: Callable[..., T], functions: Sequence[Callable[..., object]], noun: str, nogil: bool = True
) -> Callable[..., T]:
    """Return `loop` as a kernel whose errors locate the mistake in one of the user's `functions`.

    Args:
        loop: A plain function that calls `functions`.
        functions: The user's functions.
        noun: What an error message calls those functions.
        nogil: Whether the kernel releases the GIL.
    """
    kernel = Kernel(loop, allocates=False, nogil=nogil)
    allocating_kernel = Kernel(loop, nogil=nogil)

    def run_user_loop(*arguments: object) -> T:
        nonlocal kernel
        attempted_kernel = kernel
        try:
            return attempted_kernel(*arguments)
        except IndexError:
            raise _make_index_error(functions, noun) from None
        except (NumbaError, UnsupportedBytecodeError) as error:
            if attempted_kernel is allocating_kernel:
                raise _make_compilation_error(functions, noun, error) from None
            kernel = allocating_kernel  # The rule may have failed only because it creates arrays.
            return run_user_loop(*arguments)

    return run_user_loop


@contextmanager
def translate_index_errors(method: Method) -> Iterator[None]:
    """Turn an `IndexError` from a compiled loop into an `InputError` that names the rule of `method`.

    Only user-defined code is compiled with bounds checks, so the rule is the cause.
    """
    try:
        yield
    except IndexError:
        raise _make_index_error(_list_rules(method), "rule") from None


def _make_index_error(rules: Sequence[Callable[..., object]], noun: str) -> InputError:
    first_lines = (_format_rule_location(rule, rule.__code__.co_firstlineno) for rule in rules)
    return InputError(f"The {noun} {' or '.join(first_lines)} uses an index past the end of a table.")


def _list_rules(method: Method) -> list[Callable[..., object]]:
    """Return the update rule of `method`, followed by its selection function if it has one."""
    config = method.rule_config
    return [config.rule, config.select] if config.select else [config.rule]


@lru_cache(maxsize=256)
def _compile_builtin_loop(
    build_loop: Callable[..., Callable[..., object]], rule: Rule, *options: Hashable, nogil: bool
) -> Kernel:
    return Kernel(build_loop(rule, *options), allocates=False, nogil=nogil)


def _make_compilation_error(
    rules: Sequence[Callable[..., object]], noun: str, error: Exception
) -> InputError:
    """Return an `InputError` with the cause in Numba's `error`, and the line in the user's function."""
    locations = []
    for rule in rules:
        code = rule.__code__
        file_name = re.escape(Path(code.co_filename).name)
        if match := re.search(rf'File "[^"]*{file_name}", line (\d+)', str(error)):
            # A line outside all the rules belongs to a function that the update rule or `select` calls.
            is_in_rule = int(match[1]) in (line for _, _, line in code.co_lines())
            locations.append((is_in_rule, _format_rule_location(rule, int(match[1]))))
    fallback = " or ".join(_format_rule_location(rule, rule.__code__.co_firstlineno) for rule in rules)
    _, location = max(locations, key=itemgetter(0), default=(False, fallback))
    return InputError(
        f"The {noun} {location} cannot be compiled: {extract_compilation_cause(error)}. "
        "Use only numbers, NumPy arrays and other plain functions."
    )


def _format_rule_location(rule: Callable[..., object], line_number: int) -> str:
    return f"{rule.__name__} ({rule.__code__.co_filename}, line {line_number})"
