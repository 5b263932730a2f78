"""rewarm store. An export is gzipped JSON lines: StoredRecords messages, then the record count."""

from __future__ import annotations

import gzip
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from rewarm._setup_errors import SetupError
from rewarm._values.text import count
from rewarm.cli import output, signals
from rewarm.cli.common import Common, noun
from rewarm.cli.lazy import files, json_format, pb

# This is the last store format that changed the fields of StoredRecords.
_FORMAT = 2
_GZIP_MAGIC = b"\x1f\x8b"

app = noun("store")


@app.command
def export(file: Path, /, *, force: bool = False, common: Common = Common()) -> None:
    """Export the whole store, with every namespace, to a file. The file holds secrets.

    $ rewarm store export backup.jsonl.gz

    Args:
        file: The file to write.
        force: Overwrite the file if it exists.
    """
    if not force and os.path.isfile(files.expand_home(file)):  # noqa: PTH113
        raise SetupError(f"{file} exists; name another file, or pass --force to overwrite it")
    total = 0
    with (
        common.connect() as client,
        signals.exiting_cleanly(),
        files.open_atomic(file, files.SECRET_MODE) as raw,
        gzip.open(raw, "wt", compresslevel=1) as stream,
    ):
        for response in client.export_store():
            print(json.dumps(output.to_dict(response.records)), file=stream)
            total += len(response.records.records)
        print(total, file=stream)
    output.result({"record_count": total}, f"Exported {count(total, 'record')}.", json=common.json)


@app.command(name="import")
def import_store(file: Path, /, *, force: bool = False, common: Common = Common()) -> None:
    """Add an export's records to the store. It overwrites nothing, and is safe to repeat.

    $ rewarm store import backup.jsonl.gz --server new.example:7411

    Args:
        file: A file that `rewarm store export` wrote, gzipped or not.
        force: Also bring back records that were deleted since the export, except revoked tokens.
    """
    # Read the whole file first, so that a damaged one changes nothing.
    for _ in _read(file):
        pass
    client, total = common.connect().with_options(retry=True), pb.ImportStoreResponse()
    is_forced = force
    for records in _read(file):
        if force:
            records.ClearField("export_id")
        is_forced |= not records.export_id
        response = client.import_store(records=records)
        total.added_count += response.added_count
        total.skipped_count += response.skipped_count
    added = count(total.added_count, "record")
    skipped = "are revoked tokens" if is_forced else "were deleted since"
    text = f"Imported {added}; {total.skipped_count:,} were there already, or {skipped}."
    output.result(total, text, json=common.json)
    if is_forced and not force and total.added_count:
        output.warn("This export is from 0.1, so it also brings back what was deleted since.")


def _read(file: Path) -> Iterator[pb.StoredRecords]:
    total, last = 0, None
    try:
        with files.expand_home(file).open("rb") as raw:
            if not raw.seekable():
                raise SetupError(f"{file} is a pipe, but is read twice; save it to a file first")
            stream = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP_MAGIC) else raw
            for last in map(json.loads, filter(str.strip, files.read_lines(stream, str(file)))):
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
    """Parse one line. A newer format is reported here, as its fields cannot reach the server."""
    try:
        return json_format.ParseDict(fields, pb.StoredRecords())
    except json_format.ParseError:
        if isinstance(version := fields.get("format"), int) and version > _FORMAT:
            message = f"{file} has format {version}, and this program reads up to {_FORMAT}"
            raise SetupError(f"{message}: upgrade Rewarm") from None
        raise
