"""Tables for people, and JSON for scripts. Control characters in users' text are escaped."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rewarm._values.text import format_enum, format_list, printable
from rewarm.cli.lazy import json_format, pb

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from google.protobuf.timestamp_pb2 import Timestamp

Style = Literal["", "bold", "good", "warning", "bad"]
_RICH_STYLES = {"bold": "bold", "good": "green", "warning": "yellow", "bad": "bold red"}
_GAP, _MIN_WRAP_WIDTH = "  ", 20


class Styled(NamedTuple):
    text: str | int
    style: Style


Cell = str | int | Styled


def highlight(number: int, style: Style) -> Styled:
    """Style a count unless it is zero."""
    return Styled(number, style if number else "")


def to_dict(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def print_json(value: Message | dict[str, Any], *, one_line: bool = False) -> None:
    """Print a value as JSON. It may contain protobuf messages at any depth."""
    print(json.dumps(value, default=to_dict, indent=None if one_line else 2), flush=True)


def echo(*parts: Cell) -> None:
    print(" ".join(_paint(_text(part), part) for part in parts), flush=True)


def warn(line: str) -> None:
    """Print a note on standard error, so that a pipe carries only data."""
    print(printable(line), file=sys.stderr, flush=True)


def warn_of_lost_output(size: int) -> None:
    warn(f"[{size:,} bytes of output are missing here: the log did not keep them]")


def print_chunk(chunk: pb.StreamLogsResponse | pb.ExecSandboxResponse, *, json: bool) -> None:
    """Print a chunk of a sandbox's output as it is, or as one line of JSON."""
    if json:
        print_json(chunk, one_line=True)
        return
    if lost := getattr(chunk, "lost_bytes", 0):
        warn_of_lost_output(lost)
    for stream, content in ((sys.stdout, chunk.stdout), (sys.stderr, chunk.stderr)):
        stream.buffer.write(content)
        stream.flush()


def result(message: Message | dict[str, Any], line: str, *, json: bool) -> None:
    """Print the result of a change, as JSON or as one line."""
    if json:
        print_json(message)
    else:
        echo(line)


def table(
    headers: Sequence[str], rows: Iterable[Sequence[Cell]], empty: str = "", *, wrap: int = 1
) -> None:
    """Print a table. On a terminal the last `wrap` columns wrap; in a pipe a row is one line."""
    if not (body := list(rows)):
        warn(empty)
        return
    head = [header_row(headers)] if headers else []
    print("\n".join(format_rows([*head, *body], wrap=wrap)), flush=True)


def header_row(headers: Sequence[str]) -> list[Cell]:
    return [Styled(title, "bold") for title in headers]


def fields(values: Iterable[tuple[str, Cell]]) -> None:
    """Print one object, a field per line. Empty fields are left out."""
    table((), [(Styled(name, "bold"), value) for name, value in values if value != ""])


def details(message: Message, values: Iterable[tuple[str, Cell]], *, json: bool) -> None:
    if json:
        print_json(message)
    else:
        fields(values)


def format_rows(rows: Sequence[Sequence[Cell]], *, wrap: int = 0) -> list[str]:
    """Align the rows in columns.

    rich measures, wraps and colours the cells. Its Table would take a minute for 100,000 rows. Most
    columns repeat a few values, so each distinct cell is laid out once.
    """
    columns = list(zip(*rows, strict=True))
    texts = [{cell: _text(cell) or "-" for cell in dict.fromkeys(column)} for column in columns]
    widths = _fit_terminal([_width(distinct.values()) for distinct in texts], wrap)
    laid_out = []
    for column, distinct, width in zip(columns, texts, widths, strict=True):
        by_cell = {cell: _lay_out(text, cell, width) for cell, text in distinct.items()}
        laid_out.append(map(by_cell.__getitem__, column))
    lines: list[str] = []
    for cells in zip(*laid_out, strict=True):
        if "\n" in (line := _GAP.join(cells)):
            lines += _join_wrapped(cells, widths)
        else:
            lines.append(line.rstrip())
    return lines


def column_widths(rows: Sequence[Sequence[Cell]]) -> list[int]:
    return [max(1, _width([*map(_text, column)])) for column in zip(*rows, strict=True)]


def _lay_out(text: str, cell: Cell, width: int) -> str:
    """Return a cell painted and padded, on several lines if it is too wide."""
    if cell is text and text.isascii() and len(text) <= width:
        return text.ljust(width)
    if (padding := width - _cell_len(text)) >= 0:
        return _paint(text, cell) + " " * padding
    lines = _wrap(text, width)
    return "\n".join(_paint(line, cell) + " " * (width - _cell_len(line)) for line in lines)


def _join_wrapped(cells: Sequence[str], widths: Sequence[int]) -> Iterator[str]:
    for parts in zip_longest(*(cell.split("\n") for cell in cells)):
        padded = (part or " " * width for part, width in zip(parts, widths, strict=True))
        yield _GAP.join(padded).rstrip()


def _width(texts: Collection[str]) -> int:
    return max(map(len if "".join(texts).isascii() else _cell_len, texts))


def _cell_len(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _fit_terminal(natural: list[int], wrap: int) -> list[int]:
    """Narrow the last `wrap` columns if the table is too wide for the terminal."""
    from shutil import get_terminal_size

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
    if isinstance(cell, str) and cell.isprintable():
        return cell
    return printable(str(cell.text if isinstance(cell, Styled) else cell))


def _paint(text: str, cell: Cell) -> str:
    if not (isinstance(cell, Styled) and cell.style and _has_colour()):
        return text
    from rich import style

    return style.Style.parse(_RICH_STYLES[cell.style]).render(text)


def _has_colour() -> bool:
    is_disabled = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not is_disabled and sys.stdout.isatty()


def format_gpus(owner: pb.Resources | pb.Enrollment | pb.UnaccountedMember) -> str:
    return f"{owner.gpu_count} {owner.gpu_type}".strip() if owner.gpu_count else ""


def format_time(timestamp: Timestamp) -> str:
    return f"{timestamp.ToDatetime(UTC):%Y-%m-%dT%H:%M:%SZ}" if timestamp.seconds else ""


def describe_expiry(snapshot: pb.Snapshot) -> str:
    """Return a sentence that says when the snapshot expires, or "" if it never does."""
    when = format_time(snapshot.expire_time)
    return f" It expires at {when}." if when else ""


def format_labels(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in sorted(labels.items()))


def runtime_fields(runtime: pb.SandboxRuntime) -> list[tuple[str, Cell]]:
    compat = runtime.compat_version
    head = {"name": runtime.name, "class": runtime.sandbox_class, "schema": compat.schema_version}
    values = [*head.items(), *((entry.key, entry.value) for entry in compat.attributes)]
    return [(f"  {name}", value) for name, value in values]


def format_reason(rejection: pb.Rejection) -> str:
    return format_enum(pb.RejectionReason, rejection.reason)


def rejections(items: Sequence[pb.Rejection]) -> None:
    rows = (
        (format_reason(item), item.worker_count, format_list(item.worker_ids[:3], 3), item.detail)
        for item in items
    )
    table(("WHY NOT", "WORKERS", "SUCH AS", "DETAIL"), rows, "No worker was rejected.")
