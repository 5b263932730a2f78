"""Reservations on one worker take turns within a replica, since all but one would conflict."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary


class KeyedLock:
    def __init__(self) -> None:
        # A lock lives for as long as someone holds it or waits for it.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def acquire(self, worker_id: str) -> AsyncIterator[bool]:
        """Gives whether others went first, so that what was decided before may be outdated."""
        waited = worker_id in self._locks
        lock = self._locks.setdefault(worker_id, asyncio.Lock())
        async with lock:
            yield waited
