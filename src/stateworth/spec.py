"""Parsing of the `name:key=value,...` syntax that specifies a method or a problem."""

from stateworth.errors import InputError


def parse_spec(text: str) -> tuple[str, dict[str, str]]:
    """Split `text` into a name and its parameters. Values are stripped of spaces, and never evaluated.

    Raises:
        InputError: If a parameter is not of the form key=value, or is repeated.
    """
    name, _, parameter_text = text.partition(":")
    parameters: dict[str, str] = {}
    for item in filter(str.strip, parameter_text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if not (key and value):
            raise InputError(f"In {text!r}, {item.strip()!r} is not of the form key=value.")
        if key in parameters:
            raise InputError(f"In {text!r}, the parameter {key!r} is given twice. Remove one of them.")
        parameters[key] = value
    return name.strip(), parameters
