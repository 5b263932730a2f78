"""Finds the runtimes that are still needed, so that workers know when to delete an old runsc."""

import asyncio
import time
from collections.abc import Iterable

from rewarm.compat import Runtime
from rewarm_server.fleet.state import Fleet
from rewarm_server.snapshots.catalog import Catalog

# Every worker asks during a rollout, and each count reads every shard of the catalogue.
_CACHE_SECONDS = 5


class NeededRuntimes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._lock = asyncio.Lock()
        self._refresh_time = float("-inf")
        self._needed: set[Runtime] = set()

    async def select(self, offered: Iterable[Runtime], fleet: Fleet) -> list[str]:
        """Return the ids of the runtimes that can restore a snapshot or a running sandbox."""
        async with self._lock:
            if time.monotonic() - self._refresh_time > _CACHE_SECONDS:
                # Read sandboxes first, so that one that ends meanwhile is seen as its snapshot.
                running = fleet.runtimes_in_use()
                snapshot_counts = await self._catalog.snapshot_counts()
                self._needed = running | {counts.runtime for counts in snapshot_counts}
                self._refresh_time = time.monotonic()
        return sorted({offer.id for offer in offered if any(map(offer.restores, self._needed))})
