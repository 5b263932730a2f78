"""Which runtimes are still needed. Workers ask, to know when an old runsc can go."""

import asyncio
import time
from collections.abc import Iterable

from rewarm.compat import Runtime
from rewarm_server.fleet.state import Fleet
from rewarm_server.snapshots.catalog import Catalog

# A whole fleet asks during a rollout, and each count reads every shard of the catalogue.
_CACHE_SECONDS = 5


class NeededRuntimes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._counting = asyncio.Lock()
        self._counted_at = float("-inf")
        self._needs: set[Runtime] = set()

    async def among(self, offered: Iterable[Runtime], fleet: Fleet) -> list[str]:
        """Give the ids of those that restore a snapshot, or the next snapshot of a sandbox."""
        async with self._counting:
            if time.monotonic() - self._counted_at > _CACHE_SECONDS:
                # Sandboxes first: one that has ended with a checkpoint is in the catalogue by then.
                running = fleet.runtimes_in_use()
                self._needs = running | {
                    counts.runtime for counts in await self._catalog.snapshot_counts()
                }
                self._counted_at = time.monotonic()
        return sorted({each.id for each in offered if any(map(each.restores, self._needs))})
