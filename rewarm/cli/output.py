"""Tables for people, and JSON for scripts. Users' text never steers a terminal."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rewarm._values.text import enum_word, printable, some
from rewarm.cli.lazy import json_format, pb, tabulate

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from google.protobuf.timestamp_pb2 import Timestamp

Style = Literal["", "bold", "good", "doubtful", "bad"]
_CODES = {"bold": "1", "good": "32", "doubtful": "33", "bad": "1;31"}
_GAP, _NARROWEST_WRAP = 2, 20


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
    print(" ".join(map(_painted, parts)), flush=True)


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
    text = tabulate.tabulate(
        [[_painted(cell) if _plain(cell) else "-" for cell in row] for row in rows],
        tablefmt="plain",
        disable_numparse=True,
        preserve_whitespace=True,
        maxcolwidths=_limits(widths(rows), wrap) if wrap and sys.stdout.isatty() else None,
    )
    return [line.rstrip() for line in text.splitlines()]


def widths(rows: Sequence[Sequence[Cell]]) -> list[int]:
    return [max(len(_plain(cell)) for cell in column) for column in zip(*rows, strict=True)]


def _limits(natural: list[int], wrap: int) -> list[int | None] | None:
    fixed = natural[:-wrap]
    room = shutil.get_terminal_size().columns - sum(fixed) - _GAP * (len(natural) - 1)
    if sum(natural[-wrap:]) <= room:
        return None
    return [*[None] * len(fixed), *[max(room // wrap, _NARROWEST_WRAP)] * wrap]


def _plain(cell: Cell) -> str:
    return printable(str(cell.text if isinstance(cell, Styled) else cell))


def _painted(cell: Cell) -> str:
    if isinstance(cell, Styled) and cell.style and _has_colour():
        return f"\x1b[{_CODES[cell.style]}m{_plain(cell)}\x1b[0m"
    return _plain(cell)


def _has_colour() -> bool:
    refused = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not refused and sys.stdout.isatty()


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
