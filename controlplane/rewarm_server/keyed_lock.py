"""A lock for each key. Placements take their worker's, since concurrent ones would conflict."""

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
        """Hold the key's lock. Yield whether another task had it, which outdates earlier reads."""
        waited = key in self._locks
        async with self._locks.setdefault(key, asyncio.Lock()):
            yield waited
