"""Worker changes for watchers. They share one buffer, so a slow watcher costs no extra memory."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from rewarm.errors import Aborted
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.worker_index import Status

BUFFERED_CHANGES = 65_536


class Change(NamedTuple):
    worker: Worker
    status: Status
    deleted: bool = False


class Feed:
    def __init__(self) -> None:
        self._changes: deque[Change] = deque(maxlen=BUFFERED_CHANGES)
        self._end = 0
        self._readers = 0
        self._closed = False
        self._changed = asyncio.Event()

    def publish(self, change: Change) -> None:
        if self._readers:
            self._changes.append(change)
            self._end += 1
            self._changed.set()

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    @contextmanager
    def subscribe(self) -> Iterator[int]:
        """Buffer changes during the block, and yield the position from which to read."""
        self._readers += 1
        try:
            yield self._end
        finally:
            self._readers -= 1
            if not self._readers:
                self._changes.clear()

    async def read(self, position: int) -> list[Change]:
        """Wait for a change, then return every change from `position` on."""
        while position == self._end and not self._closed:
            self._changed.clear()
            await self._changed.wait()
        if self._closed:
            raise Aborted("LIST_AGAIN", "the server has reloaded its index; watch again")
        behind = self._end - position
        if behind > len(self._changes):
            raise Aborted("LIST_AGAIN", f"this watch fell {behind:,} changes behind; watch again")
        return list(islice(reversed(self._changes), behind))[::-1]
