"""Reads the output that a shim has logged."""

import asyncio
import contextlib
import io
import os
import re
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from rewarm import v1 as pb
from rewarm._values.sandboxes import output_length
from rewarm_worker.system import shim

INHERITED = "earlier-log"
"""The tail of the log before a suspend or a move, in the snapshot and in the next launch."""
TAIL_BYTES = 2**20
_POLL_INTERVAL = 0.05

Piece = pb.StreamLogsResponse


class _Position:
    passed = 0  # The bytes of the command's output that a reader has passed.


class Reader:
    """Reads a launch's log, starting with the tail that it inherited from an earlier launch."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._current: BinaryIO | None = None
        self._position: _Position | None = None

    def poll(self) -> Iterator[Piece]:
        """Yield what has been logged since the last call."""
        printed = shim.read_number(self._folder / shim.PRINTED) or 0
        # Open newer files before finishing the current one, so that a rotation loses nothing.
        newer = _files_after(self._folder, self._current)
        if self._position is None:
            with contextlib.suppress(FileNotFoundError):
                inherited = (self._folder / INHERITED).read_bytes()
                self._position = _Position()
                yield from parse(inherited)
        if newer or self._current:
            position = self._position = self._position or _Position()
            for stream in ([self._current] if self._current else []) + newer:
                self._current = stream
                yield from _pieces(stream, position)
                if newer and stream is not newer[-1]:
                    stream.close()
            if printed > position.passed:
                yield Piece(lost_bytes=printed - position.passed)
                position.passed = printed

    def close(self) -> None:
        if self._current:
            self._current.close()


class Tail(Reader):
    """The last TAIL_BYTES of a log."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._pieces = deque[Piece]()
        self._kept = self._dropped = 0

    def catch_up(self) -> None:
        """Read what has been logged since the last call. It blocks."""
        for piece in self.poll():
            self._pieces.append(piece)
            self._kept += output_length(piece)
            while self._kept - (oldest := output_length(self._pieces[0])) >= TAIL_BYTES:
                self._pieces.popleft()
                self._kept, self._dropped = self._kept - oldest, self._dropped + oldest

    def encode(self) -> bytes:
        """Return the tail in the log's own format, which keeps each byte's position."""
        frames, position = [shim.position_frame(self._dropped)], self._dropped
        for piece in self._pieces:
            position += output_length(piece)
            if piece.lost_bytes:
                frames.append(shim.position_frame(position))
            else:
                frames.append(shim.frame(1 if piece.stdout else 2, piece.stdout or piece.stderr))
        return b"".join(frames)


async def read(folder: Path, more_may_come: Callable[[], bool]) -> AsyncGenerator[Piece]:
    with contextlib.closing(Reader(folder)) as reader:
        while True:
            is_last_poll = not more_may_come()
            for piece in reader.poll():
                yield piece
            if is_last_poll:
                return
            await asyncio.sleep(_POLL_INTERVAL)


def parse(encoded: bytes) -> Iterator[Piece]:
    return _pieces(io.BytesIO(encoded), _Position())


def first_error_line(folder: Path) -> str:
    """Return the first line of stderr, without the Go stack dump that may follow it."""
    with contextlib.suppress(FileNotFoundError), (folder / shim.LOG).open("rb") as stream:
        stderr = b"".join(piece.stderr for piece in _pieces(stream, _Position()))
        text = stderr[:1000].decode(errors="replace").strip()
        return re.split(r"\n|\\n", text)[0].removesuffix(":")
    return ""


def size(folder: Path) -> int:
    paths = folder / shim.LOG, folder / shim.OLDER_LOG, folder / INHERITED
    return sum(path.stat().st_size for path in paths if path.exists())


def discard(folder: Path) -> None:
    """Delete an ended sandbox's output, and keep only its length. It blocks."""
    with contextlib.closing(Reader(folder)) as reader:
        total = sum(map(output_length, reader.poll()))
    for name in (INHERITED, shim.OLDER_LOG, shim.LOG):
        (folder / name).unlink(missing_ok=True)
    (folder / shim.LOG).write_bytes(shim.position_frame(total))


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


def _pieces(stream: BinaryIO, position: _Position) -> Iterator[Piece]:
    """Yield the file's complete frames, joining adjacent ones of the same stream."""
    start, end, kind, joined = stream.tell(), stream.seek(0, os.SEEK_END), 0, b""
    stream.seek(start)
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
                yield Piece(lost_bytes=lost)
        else:
            joined, position.passed = joined + content, position.passed + length
    if joined:
        yield _message(kind, joined)


def _message(kind: int, piece: bytes) -> Piece:
    return Piece(stdout=piece) if kind == 1 else Piece(stderr=piece)
