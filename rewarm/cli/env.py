"""A sandbox's variables, from --env and --env-file. Errors never quote a value: it is secret."""

import os
import re
from collections.abc import Sequence

from rewarm._setup_errors import SetupError, UsageError
from rewarm._values.text import is_utf8, quote, unquote

_ASSIGNMENT = re.compile(r"""(?:export\s+)?([^\s="']+)(?:\s+=\s*|=)(.*)""")
_BARE_NAME = re.compile(r"(?:export\s+)?([\w.-]+)\s*")


def parse_env(text: str, source: str) -> dict[str, str]:
    """Parse an env file. As in Docker a value is literal, but it may have quotes around it."""
    env: dict[str, str] = {}
    open_quote = None
    for number, line in enumerate(text.split("\n"), 1):
        # Joining files with `cat` leaves a BOM at the start of a line.
        line = line.removeprefix("\ufeff").lstrip()
        if not line or line.startswith("#"):
            continue
        if match := _BARE_NAME.fullmatch(line):
            if match[1] in os.environ:
                env.update([_parse_variable(match[1])])
            continue
        match = _ASSIGNMENT.fullmatch(line)
        # Refuse a value that spans lines. Its last line can look like NAME=VALUE, as in `Zm8="`.
        if not match or match[2].strip("= ") == open_quote:
            advice = "; pass a value of several lines with --env NAME" if open_quote else ""
            raise SetupError(f"line {number} of {source} is not NAME=VALUE{advice}")
        name, value = match.groups()
        unquoted = unquote(value.strip())
        env[name] = value if unquoted == value.strip() else unquoted
        if value.startswith(("'", '"')) and value.count(value[0]) == 1:
            open_quote = value[0]
    return env


def parse_variables(words: Sequence[str]) -> dict[str, str]:
    """Parse the values of --env. A bare NAME takes its value from this process's environment."""
    return dict(map(_parse_variable, words))


def _parse_variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise UsageError("--env names a variable that is not set here")
    value = value if equals else os.environ[name]
    if not is_utf8(value):
        raise UsageError(f"the value of {quote(name)} is not valid UTF-8")
    return name, value
