"""Fingerprints of functions, used as keys of the compilation cache.

A fingerprint covers the bytecode of a function, the functions that it calls and the constants that they read.
Numba's own cache key covers only the outermost function, so it misses an edit to a callee.
"""

import hashlib
from collections.abc import Iterator, Sequence
from enum import Enum
from types import CodeType, FunctionType, ModuleType

import numpy as np

_DIGEST_LENGTH = 24  # Hexadecimal digits: 96 bits, and short enough for a file name.
_LIBRARY_PACKAGES = {"numba", "numpy", "math"}  # Their constants do not change.


def compute_fingerprint(function: object, *settings: object) -> str:
    """Return a hash of `function`, everything that it references, and the compiler `settings`."""
    return compute_digest(*_iter_dependencies(function, set()), *settings)


def compute_digest(*parts: object) -> str:
    """Return a hexadecimal hash of the `repr` of `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_DIGEST_LENGTH]


def get_referenced_names(function: FunctionType) -> list[str]:
    """Return the sorted names of the globals and attributes in `function` and its nested functions."""
    return sorted({name for code in _iter_code_objects(function.__code__) for name in code.co_names})


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _iter_dependencies(
    value: object, visited_ids: set[object], attribute_names: Sequence[str] = ()
) -> Iterator[object]:
    """Yield every part of `value` that Numba treats as a compile-time constant.

    Args:
        value: A function, or an object that a function references.
        visited_ids: The functions and modules already traversed. Updated in place.
        attribute_names: The attributes that the referencing function may read, if `value` is a module.
    """
    if isinstance(value, ModuleType):
        yield value.__name__
        is_library = value.__name__.partition(".")[0] in _LIBRARY_PACKAGES
        # Modules may import each other, and each function reads its own attributes of a module.
        visit_key = (id(value), *attribute_names)
        if not is_library and visit_key not in visited_ids:
            visited_ids.add(visit_key)
            for name in attribute_names:
                if hasattr(value, name):
                    yield name
                    yield from _iter_dependencies(getattr(value, name), visited_ids, attribute_names)
    elif isinstance(value, FunctionType):
        yield value.__qualname__
        if id(value) not in visited_ids:
            visited_ids.add(id(value))
            yield from _iter_function_dependencies(value, visited_ids)
    elif isinstance(value, tuple):
        yield getattr(value, "_fields", len(value))
        for item in value:
            yield from _iter_dependencies(item, visited_ids, attribute_names)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    elif isinstance(value, type):
        yield value.__qualname__, getattr(value, "_fields", None)
        if issubclass(value, Enum):
            yield [(name, member.value) for name, member in value.__members__.items()]
        yield from _iter_dependencies(tuple(getattr(value, "_field_defaults", {}).values()), visited_ids)
    elif isinstance(value, Enum):
        yield value.name
        yield from _iter_dependencies(type(value), visited_ids)
    elif hasattr(value, "__wrapped__"):
        yield from _iter_dependencies(value.__wrapped__, visited_ids)
    else:
        yield value


def _iter_function_dependencies(function: FunctionType, visited_ids: set[object]) -> Iterator[object]:
    for code in _iter_code_objects(function.__code__):
        constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
        yield code.co_code, code.co_names, code.co_varnames, constants
    names = get_referenced_names(function)
    closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
    global_values = [function.__globals__[name] for name in names if name in function.__globals__]
    referenced_values = (*closure_values, *global_values, function.__defaults__)
    yield from _iter_dependencies(referenced_values, visited_ids, names)
