"""Tables for people, and JSON for scripts. Users' text never steers a terminal."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC
from itertools import zip_longest
from shutil import get_terminal_size
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rewarm._values.text import enum_word, printable, some
from rewarm.cli.lazy import json_format, pb

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from google.protobuf.timestamp_pb2 import Timestamp

Style = Literal["", "bold", "good", "doubtful", "bad"]
_RICH_STYLES = {"bold": "bold", "good": "green", "doubtful": "yellow", "bad": "bold red"}
_GAP, _MIN_WRAP_WIDTH = "  ", 20


class Styled(NamedTuple):
    text: str | int
    style: Style


Cell = str | int | Styled


def as_dict(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def as_json(value: Message | dict[str, Any], *, one_line: bool = False) -> None:
    """Messages may stand anywhere in it."""
    print(json.dumps(value, default=as_dict, indent=None if one_line else 2), flush=True)


def say(*parts: Cell) -> None:
    print(" ".join(_paint(_text(part), part) for part in parts), flush=True)


def warn(line: str) -> None:
    """For people only, so that a pipe carries nothing but data."""
    print(printable(line), file=sys.stderr, flush=True)


def result(message: Message | dict[str, Any], line: str, *, json: bool) -> None:
    """The answer to a change."""
    if json:
        as_json(message)
    else:
        say(line)


def table(
    headers: Sequence[str], rows: Iterable[Sequence[Cell]], empty: str = "", *, wrap: int = 1
) -> None:
    """On a terminal the last `wrap` columns are folded to fit. In a pipe a row is one line."""
    if not (listed := list(rows)):
        warn(empty)
        return
    head = [[Styled(each, "bold") for each in headers]] if headers else []
    print("\n".join(lines([*head, *listed], wrap=wrap)), flush=True)


def fields(values: Iterable[tuple[str, Cell]]) -> None:
    """One thing, a field a line. Empty fields are left out."""
    table((), [(Styled(name, "bold"), value) for name, value in values if value != ""])


def lines(rows: Sequence[Sequence[Cell]], *, wrap: int = 0) -> list[str]:
    """Align the rows in columns.

    rich measures, wraps and colours the cells. Its Table would take a minute for 100,000 rows.
    """
    from rich.cells import cell_len

    limits, result = _fit_terminal(widths(rows), wrap), []
    for row in rows:
        wrapped = [
            [text] if cell_len(text := _text(cell) or "-") <= limit else _wrap(text, limit)
            for cell, limit in zip(row, limits, strict=True)
        ]
        for texts in zip_longest(*wrapped, fillvalue=""):
            padded = (
                _paint(text, cell) + " " * (limit - cell_len(text))
                for text, cell, limit in zip(texts, row, limits, strict=True)
            )
            result.append(_GAP.join(padded).rstrip())
    return result


def widths(rows: Sequence[Sequence[Cell]]) -> list[int]:
    from rich.cells import cell_len

    return [max(1, *map(cell_len, map(_text, column))) for column in zip(*rows, strict=True)]


def _fit_terminal(natural: list[int], wrap: int) -> list[int]:
    """Narrow the last `wrap` columns if the table is too wide for the terminal."""
    fixed, flexible = natural[:-wrap], natural[-wrap:]
    available = get_terminal_size().columns - sum(fixed) - len(_GAP) * (len(natural) - 1)
    if not wrap or not sys.stdout.isatty() or sum(flexible) <= available:
        return natural
    return fixed + [min(width, max(available // wrap, _MIN_WRAP_WIDTH)) for width in flexible]


def _wrap(text: str, width: int) -> list[str]:
    from rich import get_console
    from rich.text import Text

    return [line.plain for line in Text(text).wrap(get_console(), width)]


def _text(cell: Cell) -> str:
    return printable(str(cell.text if isinstance(cell, Styled) else cell))


def _paint(text: str, cell: Cell) -> str:
    if not (isinstance(cell, Styled) and cell.style and _has_colour()):
        return text
    from rich import style

    return style.Style.parse(_RICH_STYLES[cell.style]).render(text)


def _has_colour() -> bool:
    is_disabled = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not is_disabled and sys.stdout.isatty()


def time(stamp: Timestamp) -> str:
    return f"{stamp.ToDatetime(UTC):%Y-%m-%dT%H:%M:%SZ}" if stamp.seconds else ""


def expiry(snapshot: pb.Snapshot) -> str:
    """A sentence to append to an answer, if the snapshot expires."""
    when = time(snapshot.expire_time)
    return f" It expires at {when}." if when else ""


def pairs(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in sorted(labels.items()))


def runtime_fields(runtime: pb.SandboxRuntime) -> list[tuple[str, Cell]]:
    compat = runtime.compat_version
    head = [
        ("name", runtime.name),
        ("class", runtime.sandbox_class),
        ("schema", compat.schema_version),
    ]
    every = head + [(entry.key, entry.value) for entry in compat.attributes]
    return [(f"  {name}", value) for name, value in every]


def reason(rejection: pb.Rejection) -> str:
    return enum_word(pb.RejectionReason, rejection.reason)


def rejections(found: Sequence[pb.Rejection]) -> None:
    rows = (
        (reason(each), each.worker_count, some(each.worker_ids[:3], 3), each.detail)
        for each in found
    )
    table(("WHY NOT", "WORKERS", "SUCH AS", "DETAIL"), rows, "No worker was turned away.")
