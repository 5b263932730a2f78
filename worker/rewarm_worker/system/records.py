"""The JSON in which the worker stores its records. Each carries its format."""

import json
from pathlib import Path
from typing import TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from rewarm._system import files
from rewarm._values.text import shorten
from rewarm.errors import SetupError
from rewarm_worker import v1

# The latest format of each kind. A worker reads all formats up to these.
FORMATS = {
    "Claim": 2,
    "Engine": 1,
    "Identity": 1,
    "Manifest": 2,
    "SandboxRecord": 2,
    "SavedTemplate": 1,
    "Suspension": 1,
    "Upload": 1,
}
HOST_LAYOUT, WORKER_LAYOUT = 1, 2

Record = TypeVar("Record", bound=Message)


class Unreadable(Exception):
    """A record cannot be read. The message is a predicate, such as "is damaged"."""


class NewerFormat(Unreadable):
    def __init__(self, found: int, known: int) -> None:
        super().__init__(f"has format {found}, and this worker reads up to {known}: upgrade Rewarm")


def dumps(record: Record) -> str:
    fields = json_format.MessageToDict(record, preserving_proto_field_name=True)
    written = FORMATS[record.DESCRIPTOR.name]
    # Workers of an earlier release may share the host, and they read every claim on it.
    if isinstance(record, v1.Claim) and not record.writable_mounts:
        written = 1
    return json.dumps(fields | {"format": written}, sort_keys=True)


def loads(kind: type[Record], text: str | bytes) -> Record:
    try:
        fields = json.loads(text)
        _check_format(fields.pop("format"), FORMATS[kind.DESCRIPTOR.name])
        record = json_format.ParseDict(fields, kind())
        _check_objects(record, fields)
        return record
    except json_format.ParseError as error:
        # Its first words name the field. The rest can quote a value.
        raise Unreadable(f"is damaged ({shorten(str(error).partition(':')[0], 100)})") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, SystemError):
        raise Unreadable("is damaged (it is no JSON object with a format)") from None


def ensure_layout(folder: Path, layout: int) -> None:
    """Version the folder's layout, and those of its files that carry no format themselves."""
    path = folder / "format"
    try:
        found = int(files.read_text(path, "the format in")) if path.exists() else None
        if found is not None and _check_format(found, layout) == layout:
            return
    except NewerFormat as error:
        raise SetupError(f"{folder} {error}") from None
    except ValueError:
        raise SetupError(f"{path} is damaged (it holds no format); delete it") from None
    files.write_text(path, f"{layout}\n", files.PUBLIC_MODE)


def _check_format(found: object, latest: int) -> int:
    if type(found) is not int or found < 1:
        raise ValueError
    if found > latest:
        raise NewerFormat(found, latest)
    return found


def _check_objects(message: Message, fields: object) -> None:
    """Raise if a message is not a JSON object. protobuf would read "" or [] as an empty one."""
    if not isinstance(fields, dict):
        raise Unreadable(f"is damaged (its {message.DESCRIPTOR.name} is no JSON object)")
    for field, value in message.ListFields():
        kind = field.message_type
        if kind and kind.file.package.startswith("rewarm") and not kind.GetOptions().map_entry:
            given = fields[field.name if field.name in fields else field.json_name]
            for pair in zip(value, given, strict=True) if field.is_repeated else [(value, given)]:
                _check_objects(*pair)
