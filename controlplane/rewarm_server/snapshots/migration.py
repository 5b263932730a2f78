"""Rewrites the snapshots of store format 1, which were not counted by where their files are.

Each snapshot moves in one transaction with its counts, and its record says which counts it is in.
There is no other record of progress, so a crash, a deletion, a second replica or a rollback of
Redis leaves nothing to repair: a shard's counts always say how many are left.
"""

import asyncio
import contextvars
import random
from collections.abc import Sequence

import structlog

from rewarm_server.jobs import cancel_all
from rewarm_server.snapshots import entries
from rewarm_server.snapshots.entries import SNAPSHOTS, Entry
from rewarm_server.store.base import Partition, Store

log = structlog.get_logger()

# A script call blocks Redis, and this many records take a few milliseconds.
_RECORDS_PER_COMMIT = 200
# A caller waits this long, which is well within the client's default deadline.
_WAIT_SECONDS = 3


class Migration:
    def __init__(self, store: Store, namespace: str) -> None:
        self._store = store
        self._namespace = namespace
        self._task: asyncio.Task[None] | None = None

    async def advance(self, shards: Sequence[Partition]) -> None:
        """Start migrating these shards unless a migration is running, and wait briefly for it."""
        if self._task is None or self._task.done():
            # The task outlives the call that starts it, so it gets an empty context.
            self._task = asyncio.create_task(self._run(shards), context=contextvars.Context())
            self._task.add_done_callback(self._log_end)
        done, _ = await asyncio.wait([self._task], timeout=_WAIT_SECONDS)
        for task in done:
            task.result()

    async def stop(self) -> None:
        if self._task:
            await cancel_all([self._task])

    async def _run(self, shards: Sequence[Partition]) -> None:
        log.info("migrating snapshots", namespace=self._namespace, shards=len(shards))
        # A random order lets replicas share the work.
        for shard in random.sample(shards, len(shards)):
            await self._migrate(shard)

    def _log_end(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            return
        if error := task.exception():
            log.warning("could not migrate snapshots", namespace=self._namespace, error=str(error))
        else:
            log.info("migrated snapshots", namespace=self._namespace)

    async def _migrate(self, shard: Partition) -> None:
        after, more = "", True
        while more:
            found, more = await self._store.scan(shard, SNAPSHOTS, after, _RECORDS_PER_COMMIT)
            # A conflict needs no retry: whoever changed the record has migrated or deleted it.
            if rewrites := [
                entries.build_replace(self._namespace, entry, entry.record)
                for entry in map(Entry.parse, found)
                if not entry.record.format
            ]:
                await self._store.commit(shard, rewrites)
            after = found[-1].key if found else ""
