"""Reads the output that a shim has logged."""

import asyncio
import contextlib
import os
import re
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from rewarm import v1 as pb
from rewarm_worker.system import shim

_POLL_INTERVAL = 0.05


class _Position:
    passed = 0  # The bytes of the command's output that a reader has passed.


async def read(
    folder: Path, more_may_come: Callable[[], bool]
) -> AsyncGenerator[pb.StreamLogsResponse]:
    with contextlib.ExitStack() as opened:
        current, position = None, _Position()
        while True:
            is_last_poll = not more_may_come()
            printed = shim.read_number(folder / shim.PRINTED) or 0
            # Open newer files before finishing the current one, so that a rotation loses nothing.
            newer = _files_after(folder, current)
            for stream in ([current] if current else []) + newer:
                for piece in _pieces(stream, position):
                    yield piece
                if newer and stream is not newer[-1]:
                    stream.close()
            if newer:
                opened.close()
                current = opened.enter_context(newer[-1])
            if printed > position.passed:
                yield pb.StreamLogsResponse(lost_bytes=printed - position.passed)
                position.passed = printed
            if is_last_poll:
                return
            await asyncio.sleep(_POLL_INTERVAL)


def first_error_line(folder: Path) -> str:
    """Return the first line of stderr, without the Go stack dump that may follow it."""
    with contextlib.suppress(FileNotFoundError), (folder / shim.LOG).open("rb") as stream:
        stderr = b"".join(piece.stderr for piece in _pieces(stream, _Position()))
        text = stderr[:1000].decode(errors="replace").strip()
        return re.split(r"\n|\\n", text)[0].removesuffix(":")
    return ""


def size(folder: Path) -> int:
    paths = folder / shim.LOG, folder / shim.OLDER_LOG
    return sum(path.stat().st_size for path in paths if path.exists())


def discard(folder: Path) -> None:
    """Delete an ended sandbox's output, and keep only its length. It blocks."""
    position = _Position()
    for stream in _files_after(folder, None):
        with stream:
            deque(_pieces(stream, position), maxlen=0)
    for name in (shim.OLDER_LOG, shim.LOG):
        (folder / name).unlink(missing_ok=True)
    (folder / shim.LOG).write_bytes(shim.position_frame(position.passed))


def _files_after(folder: Path, current: BinaryIO | None) -> list[BinaryIO]:
    """Open the log files that are newer than `current`, oldest first."""
    streams: list[BinaryIO] = []
    for name in (shim.LOG, shim.OLDER_LOG):
        with contextlib.suppress(FileNotFoundError):
            stream = (folder / name).open("rb", buffering=0)
            already_open = (each.fileno() for each in (*streams, current) if each)
            if any(os.path.sameopenfile(stream.fileno(), other) for other in already_open):
                stream.close()
                break
            streams.insert(0, stream)
    return streams


def _pieces(stream: BinaryIO, position: _Position) -> Iterator[pb.StreamLogsResponse]:
    """Yield the file's complete frames, joining adjacent ones of the same stream."""
    end, kind, joined = os.fstat(stream.fileno()).st_size, 0, b""
    while stream.tell() + shim.HEADER_BYTES <= end:
        header = stream.read(shim.HEADER_BYTES)
        if stream.tell() + (length := int.from_bytes(header[1:])) > end:
            stream.seek(-shim.HEADER_BYTES, os.SEEK_CUR)
            break
        if joined and (header[0] != kind or len(joined) >= shim.PIECE_BYTES):
            yield _message(kind, joined)
            joined = b""
        kind, content = header[0], stream.read(length)
        if kind == shim.POSITION:
            printed = int.from_bytes(content)
            lost, position.passed = printed - position.passed, printed
            if lost > 0:
                yield pb.StreamLogsResponse(lost_bytes=lost)
        else:
            joined, position.passed = joined + content, position.passed + length
    if joined:
        yield _message(kind, joined)


def _message(kind: int, piece: bytes) -> pb.StreamLogsResponse:
    return pb.StreamLogsResponse(stdout=piece) if kind == 1 else pb.StreamLogsResponse(stderr=piece)
