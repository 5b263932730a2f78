"""Generate docs/flags.md from the programs' parsers; with --check, fail if it is out of date."""

import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import cyclopts
from cyclopts import App, Argument, ArgumentCollection, Group
from cyclopts.annotations import resolve_optional
from cyclopts.help import create_parameter_help_panel, format_usage
from generate import ROOT
from markdown_pages import render_table, write_pages

from rewarm._app.settings import walk
from rewarm._app.variables import variable_name
from rewarm.cli.main import app as cli
from rewarm_agent.main import app as agent
from rewarm_server.main import app as server
from rewarm_worker.main import app as worker

PAGE = ROOT / "docs/flags.md"
INTRODUCTION = """\
# Flags

<!-- This page is generated from the programs' parsers by `make generate`: do not edit. -->

This page lists every argument and flag of every program. `--help` prints the same text, with
examples. [The CLI](cli.md) explains how to write [amounts](cli.md#amounts) and
[lists](cli.md#lists-pairs-and-addresses). A flag that has a variable is a
[setting](cli.md#settings), which you can also give in the environment or in the `--config` file."""
# A link costs the reader a jump, so a group is listed apart only if that saves this many rows.
MIN_ROWS_SAVED = 4
# Help is plain text, so flags, variables, URL patterns and placeholders get their backticks here.
CODE = re.compile(
    r"`[^`]*`|(?<![\w-])(--[a-z][a-z0-9-]*|[A-Z]+([_=:][A-Z]+)+|\S+://(\S*[^\s,.])?|\*\.\w+)"
)


class Row(NamedTuple):
    flag: str
    meaning: str
    variable: str


@dataclass(frozen=True)
class FlagGroup:
    """The flags that one dataclass declares. Those of a command's own function have no title."""

    title: str
    rows: tuple[Row, ...]


@dataclass(frozen=True)
class Command:
    name: str
    usage: str
    description: str
    groups: list[FlagGroup]


def to_markdown(text: str) -> str:
    text = " ".join(text.split())
    return CODE.sub(lambda match: f"`{match[1]}`" if match[1] else match[0], text)


def link(title: str, text: str = "") -> str:
    return f"[{text or title}](#{title.lower().replace(' ', '-')})"


def describe_argument(command: str, argument: Argument) -> Row:
    """Describe an argument as --help does. Exit if it has no help, so that none is left bare."""
    if not argument.parameter.help:
        sys.exit(f"{argument.name} of `{command}` has no help: give it a docstring")
    panel = create_parameter_help_panel(Group(), ArgumentCollection([argument]), "plaintext")
    (entry,) = panel.entries
    flag = ", ".join(entry.display_labels)
    if entry.metavar and not entry.positional_label:
        flag += f" {entry.metavar}"
    meaning = [to_markdown(argument.parameter.help)]
    if entry.choices:
        meaning.append(f"Choices: {', '.join(f'`{choice}`' for choice in entry.choices)}.")
    if entry.default:
        meaning.append(f"Default: `{entry.default}`.")
    if entry.required:
        meaning.append("Required.")
    variable = f"`{variable_name(argument.name)}`" if argument.parameter.show_env_var else ""
    return Row(f"`{flag}`", " ".join(meaning), variable)


def find_group_titles(arguments: ArgumentCollection) -> Iterator[tuple[str, str]]:
    """Yield each flag that is a dataclass's field, with a title such as "Spec flags"."""
    for parent in arguments:
        for child in parent.children:
            bases = resolve_optional(parent.hint).__mro__
            owner = next(base for base in bases if child.keys[-1] in inspect.get_annotations(base))
            yield child.name, f"{owner.__name__.removesuffix('Flags')} flags"


def read_command(program: App, words: tuple[str, ...], app: App) -> Command:
    name = " ".join(words)
    # A command inherits its program's defaults, such as how a default value is shown.
    with program.app_stack(words[1:]):
        arguments = app.assemble_argument_collection(parse_docstring=True)
        usage = app.usage or format_usage(program, words[1:]).plain.removeprefix("Usage: ")
    titles = dict(find_group_titles(arguments))
    shown = arguments.filter_by(show=True)
    groups = [
        FlagGroup(title, tuple(describe_argument(name, argument) for argument in members))
        for title, members in groupby(shown, lambda argument: titles.get(argument.name, ""))
    ]
    paragraphs = inspect.cleandoc(app.help).partition("\nArgs:")[0].strip().split("\n\n")
    prose = (to_markdown(text) for text in paragraphs if not text.startswith("$ "))
    return Command(name, usage.strip(), " ".join(prose), groups)


def read_commands(program: App) -> list[Command]:
    commands = walk(program, program.name[0])
    return [read_command(program, words, app) for words, app in commands if app.default_command]


def render_rows(rows: Sequence[Row]) -> str:
    width = 3 if any(row.variable for row in rows) else 2
    return render_table(["Flag", "Meaning", "Variable"][:width], (row[:width] for row in rows))


def render_command(command: Command, level: int, shared: Sequence[FlagGroup]) -> Iterator[str]:
    yield f"{'#' * level} {command.name}"
    yield f"`{command.usage}`"
    yield command.description
    if rows := [row for group in command.groups if group not in shared for row in group.rows]:
        yield render_rows(rows)
    links = [
        link(group.title, group.rows[0].flag if len(group.rows) == 1 else "")
        for group in command.groups
        if group in shared
    ]
    if links:
        yield f"Shared flags: {', '.join(links)}."


def render_contents(daemons: Sequence[Command], commands: Sequence[Command]) -> str:
    nouns: dict[str, list[str]] = {}
    for command in commands:
        noun, _, verb = command.name.rpartition(" ")
        nouns.setdefault(f"`{noun}`", []).append(link(command.name, verb))
    rows = {"Daemons": [link(daemon.name) for daemon in daemons]} | nouns
    return "\n".join(f"- {title}: {', '.join(links)}" for title, links in rows.items())


def render_page() -> str:
    daemons = [command for app in (server, worker, agent) for command in read_commands(app)]
    commands = sorted(read_commands(cli), key=lambda command: command.name.count(" "))
    uses = Counter(group for command in (*daemons, *commands) for group in command.groups)
    shared = [
        group
        for group, count in uses.items()
        if group.title and (count - 1) * len(group.rows) >= MIN_ROWS_SAVED
    ]
    parts = [INTRODUCTION, render_contents(daemons, commands)]
    for daemon in daemons:
        parts += render_command(daemon, 2, shared)
    parts.append("## rewarm")
    for command in commands:
        parts += render_command(command, 3, shared)
    parts.append("## Shared flags")
    for group in shared:
        parts += [f"### {group.title}", render_rows(group.rows)]
    return "\n\n".join(parts) + "\n"


def main(*, check: bool = False) -> None:
    write_pages({PAGE: render_page()}, check=check)


if __name__ == "__main__":
    cyclopts.run(main)
