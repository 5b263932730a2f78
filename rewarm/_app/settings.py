"""Settings: the flags that can also come from REWARM_* variables and the --config file.

The command line overrides the environment, which overrides the file. Only connection flags and
the daemons' flags are settings, so that a forgotten variable cannot change what a command does.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, get_args, get_origin

from cyclopts import App, Argument, ArgumentCollection, Parameter, Token

from rewarm._app import variables
from rewarm._app.variables import read_variable, variable_name
from rewarm._setup_errors import UsageError
from rewarm._values import units
from rewarm._values.text import printable, split_list

if TYPE_CHECKING:
    from rewarm._app.config_file import ConfigFile

SETTING = Parameter(show_env_var=True)
PROGRAM = Parameter(metavar="PROGRAM")
"""Marks a setting that is a path, or a name to look for on PATH."""
PATH_OR_URL = Parameter(metavar="PATH|URL")
_SOURCES = "a variable (--some-flag is REWARM_SOME_FLAG) or as a key in the --config file."
DAEMON_HELP = f"Any flag can also be set as {_SOURCES}"
CLI_HELP = f"Only a Connection flag can also be set as {_SOURCES}"
# A variable for one of these is an error: ignoring it could delete workers, stop a sandbox or
# print a secret.
_SAFETY_FLAGS = {"--dry-run", "--list-time", "--leave-running", "--out"}


def load(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Fill in the settings that the command line leaves out, and warn about ignored values."""
    flags = [flag for flag in arguments if flag.name.startswith("--")]
    settings = [flag for flag in flags if flag.parameter.show_env_var]
    if settings:
        _check_variable_names(app, flags, is_daemon=len(settings) == len(flags))
    for flag in settings:
        if not flag.tokens and (text := read_variable(variable := variable_name(flag.name))):
            # cyclopts reads a JSON list later, from one token.
            values = [text] if text.startswith("[") else flag.env_var_split(text)
            for index, value in enumerate(values):
                flag.append(Token(keyword=variable, value=value, source="env", index=index))
    keys: set[str] = set()
    for path in [token.value for flag in flags if flag.name == "--config" for token in flag.tokens]:
        keys = _load_config(app, path, arguments)
    for flag in flags:
        if not flag.tokens and not flag.parameter.show_env_var:
            if read_variable(variable := variable_name(flag.name)):
                _report_ignored(app, flag.name, variable)
            elif _key(flag) in keys:
                _report_ignored(app, flag.name, f"{_key(flag)} in {path}")


def normalize(_: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Accept values as people type them: a choice in any case, `on` for true, ~ in a path."""
    for argument in arguments:
        argument.tokens = [
            token.evolve(value=value)
            for token in argument.tokens
            for value in _normalize(argument, token)
        ]


def walk(app: App, *path: str) -> Iterator[tuple[tuple[str, ...], App]]:
    """Yield the app and every command under it, each with its words appended to `path`."""
    yield path, app
    for name in app:
        if not name.startswith("-"):
            yield from walk(app[name], *path, name)


def _normalize(argument: Argument, token: Token) -> list[str]:
    text, source = token.value, token.keyword or argument.name
    if argument.get_choices():
        is_list = get_origin(argument.hint) is tuple
        return (is_list and split_list(text.lower())) or [text.strip().lower()]
    if argument.hint is bool and text:
        return [str(units.parse_boolean(source, text))]
    if _is_path(argument):
        if not text and token.source == "cli":
            raise UsageError(f"{source} is empty; give a path")
        return [os.path.expanduser(text)]  # noqa: PTH111
    return [text]


def _is_path(flag: Argument) -> bool:
    is_marked = flag.parameter.metavar in (PROGRAM.metavar, PATH_OR_URL.metavar)
    return is_marked or Path in (flag.hint, *get_args(flag.hint))


def _key(flag: Argument) -> str:
    return flag.name.removeprefix("--").replace("-", "_")


def _check_variable_names(app: App, flags: list[Argument], *, is_daemon: bool) -> None:
    """Warn about unknown REWARM_* variables. A daemon, whose log may go unread, exits at a typo."""
    names = {variable_name(flag.name): flag.parameter.show_env_var for flag in flags}
    own = {name for name, is_setting in names.items() if is_setting}
    if "REWARM_TOKEN_FILE" in own:
        own.add("REWARM_TOKEN")
    for name in variables.find_unknown(os.environ):
        if name in names:
            continue
        meant = variables.suggest_name(name, own)
        if meant and is_daemon:
            raise UsageError(f"{name} is not a setting; use {meant}, or unset it")
        if meant or is_daemon:
            advice = f"did you mean {meant}?" if meant else "--help lists them"
            _warn(app, f"ignoring {name}: it is not a setting; {advice}")


def _report_ignored(app: App, flag: str, source: str) -> None:
    rule = f"{flag} is read only from the command line"
    if flag in _SAFETY_FLAGS:
        raise UsageError(f"{source} is set, but {rule}; remove it, and pass {flag} there")
    _warn(app, f"ignoring {source}: {rule}")


def _warn(app: App, message: str) -> None:
    print(printable(f"{app.name[0]}: {message}"), file=sys.stderr)


def _load_config(app: App, path: str, arguments: ArgumentCollection) -> set[str]:
    """Fill in settings from the file, and return its keys. Some may be for other commands."""
    from cyclopts import config

    from rewarm._app.config_file import ConfigFile

    file = ConfigFile(Path(path))
    flags = {_key(flag): flag for flag in arguments if flag.name.startswith("--")}
    if foreign := [key for key in file.values if key not in flags]:
        known = _all_keys(app)
        for key in foreign:
            if key not in known:
                file.reject_key(key, (name for name, is_setting in known.items() if is_setting))
    values = {
        key.replace("_", "-"): _resolve_paths(file, flags[key], value)
        for key, value in file.values.items()
        if key in flags and flags[key].parameter.show_env_var and not flags[key].tokens
        if value != [] or get_origin(flags[key].hint) is not tuple
    }
    config.Dict(values, use_commands_as_keys=False, source=path)(App(), (), arguments)
    return set(file.values)


def _resolve_paths(file: "ConfigFile", flag: Argument, value: object) -> object:
    if isinstance(value, list):
        return [_resolve_paths(file, flag, item) for item in value]
    if not _is_path(flag) or "://" in (text := str(value)):
        return value
    path = file.resolve(_key(flag), text)
    is_on_path = flag.parameter.metavar == PROGRAM.metavar and "/" not in text
    return text if is_on_path and not path.is_file() else str(path)


def _all_keys(app: App) -> dict[str, bool]:
    """Return every command's keys, and whether each is a setting. This loads all commands."""
    commands = (command for _, command in walk(app) if command.default_command)
    found: dict[str, bool] = {}
    for flag in (flag for command in commands for flag in command.assemble_argument_collection()):
        found[_key(flag)] = found.get(_key(flag)) or bool(flag.parameter.show_env_var)
    return found
