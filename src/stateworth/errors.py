"""The exception for invalid input."""

from collections.abc import Iterable
from difflib import get_close_matches

from stateworth.messages import format_list, truncate_repr

_MAX_LISTED_NAMES = 20
_MAX_COMPARED_LENGTH = 100  # Matching costs quadratic time in the length of a name.


class InputError(ValueError):
    """Invalid input: an argument, a file or its contents.

    The message names the parameter or the location, the value received, and how to correct it. Parameters
    are written as Python keywords in backticks, such as `cut_off='end'`. The command prints them as flags.
    """


def make_unknown_name_error(
    kind: str, name: object, known_names: Iterable[str], location: str = ""
) -> InputError:
    """Return the error for a name that is not in `known_names`, with the closest match as a suggestion.

    Args:
        kind: What the name should identify, such as "column".
        name: The name received.
        known_names: The valid names.
        location: Where the name was searched for, such as a file name.
    """
    names_by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    matches = get_close_matches(str(name).lower()[:_MAX_COMPARED_LENGTH], names_by_lowercase, n=1)
    message = f"Unknown {kind} {truncate_repr(name)}{location and f' in {location}'}."
    if matches:
        message += f" Did you mean {names_by_lowercase[matches[0]]!r}?"
    if names_by_lowercase:
        message += f" Choose from: {format_list(names_by_lowercase.values(), _MAX_LISTED_NAMES)}."
    return InputError(message)
