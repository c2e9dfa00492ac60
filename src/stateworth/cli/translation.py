"""Translation of the Python keywords in messages to command-line flags.

The library writes a parameter in backticks, as `stateworth.messages` describes. For example:

    `gamma`            --gamma
    `cut_off='end'`    --cut-off end
    `by_action=True`   --by-action
    `weight=''`        --weight ''
    `elapsed='-days'`  --elapsed=-days
"""

import ast
import re
import shlex

from stateworth.cli.options import OPTIONS, get_flags

_OPTION_BY_PARAMETER = {"executor": "scheduler"}  # Any other parameter has the same name as its option.

_KEYWORD_PATTERN = re.compile(
    r"""
    `(?P<name>[a-z_]+)
    (?:=(?P<literal>
        '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*"  # A string, which may contain backticks.
        | [-+]?\d[\d_.]*(?:e[-+]?\d+)?
        | True | False
    ))?`
    """,
    re.VERBOSE,
)


def translate_keywords(message: str) -> str:
    """Return `message` with flags in place of its backticked keywords. Other text is unchanged."""
    return _KEYWORD_PATTERN.sub(_translate_match, message)


def _translate_match(match: re.Match[str]) -> str:
    keyword = _OPTION_BY_PARAMETER.get(match["name"], match["name"])
    if keyword not in OPTIONS:
        return match.group()
    flag = get_flags(keyword)[-1]
    literal = match["literal"]
    if literal is None:
        return flag
    if OPTIONS[keyword].is_boolean:
        return f"no {flag}" if literal == "False" else flag
    try:
        value = ast.literal_eval(literal) if literal.startswith(("'", '"')) else literal
    except SyntaxError, ValueError:  # A message can quote a user's label that only resembles a keyword.
        return match.group()
    separator = "=" if value.startswith("-") else " "  # In "--elapsed -days", -days is a flag.
    return f"{flag}{separator}{shlex.quote(value)}"
