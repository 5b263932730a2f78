"""The JSON in which the worker stores its records. Each carries its format."""

import json
import os
from pathlib import Path
from typing import TypeVar

from google.protobuf import json_format

from rewarm.text import shorten
from rewarm_worker import v1 as records

FORMAT = 1

Record = TypeVar(
    "Record",
    records.Claim,
    records.Engine,
    records.Identity,
    records.Manifest,
    records.SandboxRecord,
)


class Unreadable(Exception):
    """The message continues a sentence that has named the record."""


class FromTheFuture(Unreadable):
    def __init__(self, found: int) -> None:
        super().__init__(
            f"has format {found}, and this worker reads up to {FORMAT}: upgrade Rewarm"
        )


def dumps(record: Record) -> str:
    fields = json_format.MessageToDict(record, preserving_proto_field_name=True)
    return json.dumps(fields | {"format": FORMAT}, sort_keys=True)


def loads(kind: type[Record], text: str | bytes) -> Record:
    try:
        fields = json.loads(text)
        found = fields.pop("format")
        if found > FORMAT:
            raise FromTheFuture(found)
        return json_format.ParseDict(fields, kind())
    except json_format.ParseError as error:
        # Its first words name the field. The rest can quote a value.
        raise Unreadable(f"is damaged ({shorten(str(error).partition(':')[0], 100)})") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, SystemError):
        raise Unreadable("is damaged (it is no JSON object with a format)") from None


def replace(path: Path, content: bytes) -> None:
    """In one step, so that a killed worker leaves the old content or the new."""
    draft = path.with_name(f".{path.name}.draft")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as stream:
        stream.write(content)
    draft.replace(path)


def sync(*paths: Path) -> None:
    """Make files or folders last through a loss of power."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
