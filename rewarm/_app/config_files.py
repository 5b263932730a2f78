"""The TOML file that --config names: a key for each flag."""

import difflib
from functools import cache
from pathlib import Path
from typing import NoReturn

from cyclopts import App, ArgumentCollection

from rewarm._app.program import walk
from rewarm._setup_errors import SetupError
from rewarm._system.files import read_toml
from rewarm._values.text import quote


def read(path: Path, app: App, arguments: ArgumentCollection) -> dict[str, object]:
    """The values for one command. The file may also hold those of the program's other commands."""

    def refuse(fault: str) -> NoReturn:
        raise SetupError(f"the config file {path} {fault}")

    flags, values = {each.name for each in arguments}, dict[str, object]()
    # Slow, and needed only for a key of another command.
    known = cache(lambda: _all_flags(app))
    for key, value in read_toml(path, "the config file").items():
        name = key.strip().lower().replace("_", "-")
        if f"--{name}" not in flags and f"--{name}" not in known():
            refuse(f"has an unknown key {quote(key)}{_hint(name, value, known())}")
        if isinstance(value, dict):
            refuse(f'has a table for {quote(key)}; write a value, or a list such as ["KEY=VALUE"]')
        if any("\0" in str(each) for each in (value if isinstance(value, list) else [value])):
            refuse(f"has a NUL character in {quote(key)}")
        if name in values:
            refuse(f"has the key {quote(key)} twice, spelled in two ways")
        if f"--{name}" in flags:
            values[name] = value.strip() if isinstance(value, str) else value
    return values


def _hint(name: str, value: object, known: set[str]) -> str:
    if name == "token":
        return "; a secret goes in a file that token_file names, or in REWARM_TOKEN"
    if isinstance(value, dict):
        return "; keys stand at the top of the file, under no [section]"
    names = [each.removeprefix("--") for each in known if each.startswith("--")]
    close = difflib.get_close_matches(name, names, n=1)
    return f"; did you mean {close[0].replace('-', '_')}?" if close else "; --help lists the flags"


def _all_flags(app: App) -> set[str]:
    verbs = (each for _, each in walk(app) if each.default_command)
    return {argument.name for each in verbs for argument in each.assemble_argument_collection()}
