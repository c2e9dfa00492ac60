"""Formatting of the shell command or Python call that reproduces a result."""

import os
import shlex
from collections.abc import Iterable, Mapping
from numbers import Real

from stateworth.messages import format_list

_POSITIONAL_PARAMETERS = ("problem", "log", "model", "rows")
_METHOD_PARAMETERS = ("method", "methods")
_IGNORED_PARAMETERS = ("workers", "executor", "keep_runs")  # They do not affect the table.
_REPEATABLE_PARAMETERS = ("log", "rows", "methods")  # The command takes each item as a separate argument.
_UNSPLIT_PARAMETERS = ("problem", "policy", "start")  # The command does not split their values at commas.
_MAX_LISTED_LABELS = 20


def format_reproduction_command(command: str, arguments: Mapping[str, object]) -> str:
    """Return a shell command that runs `command` with `arguments`.

    If the command line cannot express one of the arguments, such as a DataFrame, return a Python call.
    """
    builtin_arguments = {
        name: _convert_argument(name, value)
        for name, value in arguments.items()
        if name not in _IGNORED_PARAMETERS
    }
    if all(_has_command_line_form(name, value) for name, value in builtin_arguments.items()):
        return _format_shell_command(command, builtin_arguments)
    return _format_python_call(command, builtin_arguments)


def _format_shell_command(command: str, arguments: Mapping[str, object]) -> str:
    tokens = ["stateworth", command]
    for name in sorted(arguments, key=lambda name: name not in _POSITIONAL_PARAMETERS):
        tokens += _build_argument_tokens(name, arguments[name])
    return shlex.join(tokens)


def _format_python_call(command: str, arguments: Mapping[str, object]) -> str:
    """Return a call in which each object that has no literal is a variable, described in a comment."""
    comments = []
    keywords = []
    for name, value in arguments.items():
        if _is_literal(value):
            keywords.append(f"{name}={value!r}")
        else:
            keywords.append(f"{name}={name}")
            comments.append(f"# {name}: {_describe_object(value)}")
    return "\n".join([*comments, f"stateworth.{command}({', '.join(keywords)})"])


def _convert_argument(name: str, value: object) -> object:
    """Return the argument `name` in built-in types, as far as that preserves its meaning."""
    if name == "runs" and isinstance(value, range):  # It selects runs by index, so it must not become a list.
        return value
    if name == "changes" and isinstance(value, Iterable):
        return {_to_builtin_type(count): _to_builtin_type(source) for count, source in dict(value).items()}
    return _to_builtin_type(value)


def _to_builtin_type(value: object) -> object:
    """Convert paths to strings, sequences and 1-D arrays to lists, and NumPy scalars to Python numbers."""
    dimension_count = getattr(value, "ndim", None)
    if isinstance(value, list | tuple | range) or (dimension_count == 1 and isinstance(value, Iterable)):
        return [_to_builtin_type(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dimension_count == 0 and hasattr(value, "item"):
        return value.item()
    return value


def _is_literal(value: object) -> bool:
    return all(isinstance(item, str | Real | None) for item in _as_list(value))


def _has_command_line_form(name: str, value: object) -> bool:
    if name == "changes" and isinstance(value, dict):
        return all(isinstance(source, str) for source in value.values())
    if not _is_literal(value):
        return False
    if not isinstance(value, list) or name in _REPEATABLE_PARAMETERS:
        return True
    # Any other list is joined with commas, which is valid only if splitting at commas restores its items.
    return name not in _UNSPLIT_PARAMETERS and not any("," in str(item) for item in value)


def _build_argument_tokens(name: str, value: object) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, dict):  # Only `changes` has a command-line form.
        return [token for count, source in value.items() for token in ("--change", f"{count}={source}")]
    texts = [str(item) for item in _as_list(value)]
    if name in _POSITIONAL_PARAMETERS:
        # A path with a leading hyphen would be parsed as an option.
        return [f"./{text}" if text.startswith("-") else text for text in texts]
    if name in _METHOD_PARAMETERS:
        return [token for text in texts for token in ("-m", text)]
    return [flag, ",".join(texts)]


def _describe_object(value: object) -> str:
    """Return a one-line description of `value`: the labels of methods, or else the name of its type."""
    if isinstance(value, range):
        return repr(value)
    labels = [item if isinstance(item, str) else getattr(item, "label", None) for item in _as_list(value)]
    if all(isinstance(label, str) for label in labels):
        return " ".join(format_list(labels, _MAX_LISTED_LABELS).split())
    return f"the {type(value).__name__} that was passed in"


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
