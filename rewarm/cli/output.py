"""Tables for people, and JSON for scripts. Users' text is never read as markup."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rewarm import v1 as pb
from rewarm.text import enum_word, printable, some

Cell = str | int | Text


def as_dict(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def as_json(message: Message, *, one_line: bool = False) -> None:
    print(json.dumps(as_dict(message), indent=None if one_line else 2), flush=True)


def say(line: str) -> None:
    print(printable(line), flush=True)


def warn(line: str) -> None:
    """For people only, so that a pipe carries nothing but data."""
    print(printable(line), file=sys.stderr, flush=True)


def result(message: Message, line: str, *, json: bool) -> None:
    """The answer to a change."""
    if json:
        as_json(message)
    else:
        say(line)


def table(headers: Sequence[str], rows: Iterable[Sequence[Cell]], empty: str = "") -> None:
    grid = Table(box=None, pad_edge=False, show_header=any(headers))
    for header in headers:
        grid.add_column(header, overflow="fold")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else styled(cell) for cell in row))
    if not grid.row_count:
        warn(empty)
        return
    # In a pipe each row stays on one line, for grep.
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def fields(values: Iterable[tuple[str, Cell]]) -> None:
    """One thing, a field a line. Empty fields are left out."""
    table(("", ""), [(styled(name, "bold"), value) for name, value in values if value != ""])


def styled(value: str | int, style: str = "") -> Text:
    return Text(printable(str(value)) or "-", style=style)


def time(stamp: Timestamp) -> str:
    return f"{stamp.ToDatetime(UTC):%Y-%m-%dT%H:%M:%SZ}" if stamp.seconds else ""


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


def rejections(found: Sequence[pb.Rejection]) -> None:
    rows = (
        (
            enum_word(pb.RejectionReason.Name(each.reason), "REJECTION_REASON_"),
            each.worker_count,
            some(each.worker_ids[:3], 3),
            each.detail,
        )
        for each in found
    )
    table(("WHY NOT", "WORKERS", "SUCH AS", "DETAIL"), rows, "No worker was turned away.")
