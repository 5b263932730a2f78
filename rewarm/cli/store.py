"""rewarm store. An export is gzipped lines of JSON: a StoredRecords each, and then their count."""

from __future__ import annotations

import gzip
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from rewarm._setup_errors import SetupError
from rewarm._values.text import count
from rewarm.cli import output
from rewarm.cli.common import Common, noun
from rewarm.cli.lazy import files, json_format, pb

# The last of the store's formats that changed the fields of StoredRecords.
_FORMAT = 2

app = noun("store")


@app.command
def export(file: Path, /, *, force: bool = False, common: Common = Common()) -> None:
    """Write all that is stored, in every namespace, to a file. It holds secrets.

    $ rewarm store export backup.jsonl.gz

    Args:
        force: Overwrite the file if it exists.
    """
    if not force and os.path.isfile(files.expanded(file)):  # noqa: PTH113
        raise SetupError(f"{file} exists; name another file, or say --force to overwrite it")
    total = 0
    with (
        common.connect() as client,
        files.writing(file, files.SECRET) as raw,
        gzip.open(raw, "wt", compresslevel=1) as stream,
    ):
        for answer in client.export_store():
            print(json.dumps(output.as_dict(answer.records)), file=stream)
            total += len(answer.records.records)
        print(total, file=stream)
    output.result({"record_count": total}, f"Exported {count(total, 'record')}.", json=common.json)


@app.command(name="import")
def import_store(file: Path, /, *, force: bool = False, common: Common = Common()) -> None:
    """Add an export's records to the store. It overwrites nothing, and is safe to repeat.

    $ rewarm store import backup.jsonl.gz --server new.example:7411

    Args:
        force: Also add what this store has deleted since the export, except revoked tokens.
    """
    # Read through once first, so that a damaged file changes nothing.
    for _ in _read(file):
        pass
    total = pb.ImportStoreResponse()
    with common.connect() as client:
        for records in _read(file):
            if force:
                records.ClearField("export_id")
            answer = client.with_options(retry=True).import_store(records=records)
            total.added_count += answer.added_count
            total.skipped_count += answer.skipped_count
    added = count(total.added_count, "record")
    line = (
        f"Imported {added}; {total.skipped_count:,} were there already, or have been deleted since."
    )
    output.result(total, line, json=common.json)


def _read(file: Path) -> Iterator[pb.StoredRecords]:
    total, last = 0, None
    try:
        with gzip.open(files.expanded(file), "rt") as stream:
            for last in map(json.loads, stream):
                if isinstance(last, dict):
                    yield (records := _parse(last, file))
                    total += len(records.records)
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, json_format.ParseError):
        last = None
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}") from None
    if last != total:
        raise SetupError(f"{file} is not a whole export of `rewarm store export`")


def _parse(fields: dict[str, object], file: Path) -> pb.StoredRecords:
    """The server judges the format, but would never see the fields that are unknown here."""
    try:
        return json_format.ParseDict(fields, pb.StoredRecords())
    except json_format.ParseError:
        if isinstance(found := fields.get("format"), int) and found > _FORMAT:
            message = f"{file} has format {found}, and this program reads up to {_FORMAT}"
            raise SetupError(f"{message}: upgrade Rewarm") from None
        raise
