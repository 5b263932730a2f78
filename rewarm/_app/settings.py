"""Settings: the flags that can also come from REWARM_* variables and the --config file.

The command line overrides the environment, which overrides the file. Only connection flags and
the daemons' flags are settings, so that a forgotten variable cannot change what a command does.
"""

import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NoReturn

from cyclopts import App, ArgumentCollection, Parameter

from rewarm._setup_errors import SetupError, UsageError
from rewarm._values.text import printable, quote

SETTING = Parameter(show_env_var=True)
_SOURCES = "a variable (--some-flag is REWARM_SOME_FLAG) or as a key in the --config file."
DAEMON_HELP = f"Any flag can also be set as {_SOURCES}"
CLI_HELP = f"Only a Connection flag can also be set as {_SOURCES}"
# Ignoring one of these would delete, stop or print what the user meant to protect.
_SAFETY_FLAGS = {"--dry-run", "--list-time", "--leave-running", "--out"}


def load(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Fill in the settings that the command line leaves out, and warn about ignored values."""
    from cyclopts import config

    flags = [flag for flag in arguments if flag.name.startswith("--")]
    settings = arguments.copy()
    settings[:] = [flag for flag in flags if flag.parameter.show_env_var]
    config.Env("REWARM_", command=False)(app, commands, settings)
    values: dict[str, object] = {}
    tokens = [token for flag in flags if flag.name == "--config" for token in flag.tokens]
    if tokens:
        path = tokens[-1].value
        values = _read_config(Path(path), app, {flag.name for flag in flags})
        names = {flag.name for flag in settings}
        allowed = {key: value for key, value in values.items() if f"--{key}" in names}
        source = config.Dict(allowed, use_commands_as_keys=False, source=path)
        source(App(), commands, arguments)
    for flag in flags:
        if not flag.tokens and not flag.parameter.show_env_var:
            if (variable := variable_name(flag.name)) in os.environ:
                _report_ignored(app, flag.name, variable)
            elif (key := flag.name.removeprefix("--")) in values:
                _report_ignored(app, flag.name, f"{key.replace('-', '_')} in {path}")


def fold_choices(_: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Accept a choice in any case, as in REWARM_LOG_LEVEL=INFO."""
    for arg in arguments:
        if arg.tokens and arg.get_choices():
            arg.tokens = [token.evolve(value=token.value.strip().lower()) for token in arg.tokens]


def variable_name(flag: str) -> str:
    return "REWARM_" + flag.removeprefix("--").replace("-", "_").upper()


def walk(app: App, *path: str) -> Iterator[tuple[tuple[str, ...], App]]:
    """Yield the app and every command under it, each with its words appended to `path`."""
    yield path, app
    for name in app:
        if not name.startswith("-"):
            yield from walk(app[name], *path, name)


def _report_ignored(app: App, flag: str, source: str) -> None:
    rule = f"{flag} is read only from the command line"
    if flag in _SAFETY_FLAGS:
        raise UsageError(f"{source} is set, but {rule}; remove it, and pass {flag} there")
    print(printable(f"{app.name[0]}: ignoring {source}: {rule}"), file=sys.stderr)


def _read_config(path: Path, app: App, flags: set[str]) -> dict[str, object]:
    """Return the file's values for these flags. It may also have keys for other commands."""
    from rewarm._system.files import read_toml

    def reject(problem: str) -> NoReturn:
        raise SetupError(f"the config file {path} {problem}")

    values: dict[str, object] = {}
    all_flags = cache(lambda: _all_flags(app))
    for key, value in read_toml(path, "the config file").items():
        name = key.strip().lower().replace("_", "-")
        if f"--{name}" not in flags and f"--{name}" not in all_flags():
            reject(f"has an unknown key {quote(key)}; {_suggest_key(name, value, all_flags())}")
        if isinstance(value, dict):
            reject(f'has a table for {quote(key)}; write a value, or a list such as ["KEY=VALUE"]')
        if any("\0" in str(item) for item in (value if isinstance(value, list) else [value])):
            reject(f"has a NUL character in {quote(key)}")
        if name in values:
            reject(f"has the key {quote(key)} twice, spelled in two ways")
        if f"--{name}" in flags:
            values[name] = value.strip() if isinstance(value, str) else value
    return values


def _suggest_key(name: str, value: object, flags: dict[str, bool]) -> str:
    import difflib

    if name == "token":
        return "put the secret in a file that token_file names, or in REWARM_TOKEN"
    if isinstance(value, dict):
        return "keys belong at the top of the file, under no [section]"
    keys = [flag.removeprefix("--") for flag, is_setting in flags.items() if is_setting]
    matches = difflib.get_close_matches(name, keys, n=1)
    return f"did you mean {matches[0].replace('-', '_')}?" if matches else "--help lists the flags"


def _all_flags(app: App) -> dict[str, bool]:
    """Return every command's flags, and whether each is a setting. This loads all commands."""
    commands = (command for _, command in walk(app) if command.default_command)
    found: dict[str, bool] = {}
    for flag in (flag for command in commands for flag in command.assemble_argument_collection()):
        found[flag.name] = found.get(flag.name) or bool(flag.parameter.show_env_var)
    return found
