"""How --help is laid out: as kubectl's is. It is kinder to grep than boxes, and quicker to draw."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cyclopts.help import HelpEntry, HelpPanel
    from rich.console import Console, ConsoleOptions

_NARROWEST, _WIDEST, _INDENT = 40, 100, " " * 6


class Layout:
    """A HelpFormatter of cyclopts."""

    def render_usage(self, console: Console, options: ConsoleOptions, usage: object) -> None:
        print(f"Usage: {usage}".rstrip(), file=console.file)

    def render_description(self, console: Console, options: ConsoleOptions, text: object) -> None:
        """Lines that start with "$ " are examples, and stay whole so that they can be pasted."""
        for paragraph in _text(text).split("\n\n"):
            if paragraph.startswith("$ "):
                lines = ["Examples:", *(f"  {line[2:]}" for line in paragraph.splitlines())]
            else:
                lines = _wrapped(paragraph, options)
            print("", *lines, sep="\n", file=console.file)

    def __call__(self, console: Console, options: ConsoleOptions, panel: HelpPanel) -> None:
        names = [" ".join(entry.display_labels_with_metavar) for entry in panel.entries]
        column, lines = max(map(len, names), default=0), []
        for name, entry in zip(names, panel.entries, strict=True):
            if panel.format == "command":
                lines += _wrapped(_describe(entry), options, f"  {name:{column}}  ")
            else:
                lines += [f"  {name}", *_wrapped(_describe(entry), options, _INDENT)]
        if lines:
            print("", f"{panel.title}:", *lines, sep="\n", file=console.file)


def _wrapped(text: str, options: ConsoleOptions, head: str = "") -> list[str]:
    width = min(max(options.max_width, _NARROWEST), _WIDEST)
    return textwrap.wrap(
        text, width, initial_indent=head, subsequent_indent=" " * len(head), break_on_hyphens=False
    )


def _describe(entry: HelpEntry) -> str:
    words = [_text(entry.description)]
    words += [f"One of: {', '.join(entry.choices)}."] if entry.choices else []
    words += [f"Default: {entry.default}."] if entry.default else []
    return " ".join(" ".join(words).split())


def _text(inline: object) -> str:
    return str(getattr(inline, "primary_renderable", ""))
