"""A range of a file as a request's body, which reports its progress as it is sent."""

import asyncio
import io
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

from rewarm._objects.backend import Watchdog

# After the last byte is sent, proxies may still hold megabytes, so the reply gets extra time. That
# is a multiple of the time that sending took, so a stall on a fast connection is still noticed.
_DRAIN_FACTOR, _LONGEST_DRAIN_SECONDS = 10, 300


class FilePart(io.RawIOBase):
    """A part is created on the event loop, and read in threads."""

    def __init__(self, path: Path, start: int, size: int, watchdog: Watchdog) -> None:
        self._file = path.open("rb", buffering=0)
        self._start, self._size = start, size
        self._position = self._reported = 0
        self._watchdog, self._loop = watchdog, asyncio.get_running_loop()
        self._started_at = 0.0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        """Read for the connection. The bytes of a retry are progress, but are counted once."""
        if self._position == 0:
            self._started_at = time.monotonic()
        left = self._size - self._position
        piece = self._read(left if size < 0 else min(size, left))
        drain = min(_DRAIN_FACTOR * (time.monotonic() - self._started_at), _LONGEST_DRAIN_SECONDS)
        is_sent = self._position == self._size
        self._report(max(0, self._position - self._reported), drain if is_sent else 0)
        self._reported = max(self._reported, self._position)
        return piece

    def readinto(self, buffer: Any) -> int:
        """Read for the checksum. That is progress too, but nothing has been sent."""
        piece = self._read(min(len(buffer), self._size - self._position))
        buffer[: len(piece)] = piece
        self._report(0, 0)
        return len(piece)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _report(self, new_bytes: int, extra_seconds: float) -> None:
        reset = partial(self._watchdog.reset, new_bytes, extra_seconds=extra_seconds)
        self._loop.call_soon_threadsafe(reset)

    def _read(self, size: int) -> bytes:
        piece = os.pread(self._file.fileno(), size, self._start + self._position)
        self._position += len(piece)
        return piece
