"""An asyncio lock for each key, such as a worker's id."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary


class KeyedLock:
    def __init__(self) -> None:
        # A lock exists only while a task holds it or waits for it.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def acquire(self, key: str) -> AsyncIterator[bool]:
        """Hold the key's lock. Yield True after a wait, since earlier reads are then stale."""
        waited = key in self._locks
        async with self._locks.setdefault(key, asyncio.Lock()):
            yield waited
