"""Deletes, in the background, what failed checkpoints and missed deletions have left."""

import asyncio
import time
from typing import NoReturn

import structlog

from rewarm import AsyncClient
from rewarm._system import tasks
from rewarm.client.registration import Registration
from rewarm.errors import RewarmError, SetupError
from rewarm_worker.snapshots import markers, saved_templates
from rewarm_worker.snapshots.layers import LayerStore
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.uploads import UploadTracker, expire_abandoned

log = structlog.get_logger()

_HOUR, _SHORTEST_PAUSE, _LONGEST_PAUSE = 3600, 0.5, 10


class SnapshotGc:
    def __init__(self, uploads: UploadTracker, client: AsyncClient) -> None:
        self._snapshots = uploads.snapshots
        self._uploads = uploads
        self._client = client
        self._markers_expired_at = float("-inf")

    async def run(self, registration: Registration) -> NoReturn:
        """Collect after each registration and each failed checkpoint, and every hour.

        A worker that registers again may have been purged, and so have missed deletions.
        """
        await registration.registered.wait()
        pause = _SHORTEST_PAUSE
        while True:
            self._uploads.has_failed.clear()
            times = registration.times_registered
            try:
                await self._collect()
            except (RewarmError, SetupError, OSError) as error:
                level = log.warning if pause == _SHORTEST_PAUSE else log.debug
                level("could not clean up snapshots; will keep trying", error=str(error))
                pause = min(pause * 2, _LONGEST_PAUSE)
            else:
                pause = _SHORTEST_PAUSE
                causes = self._uploads.has_failed.wait(), registration.registered_more_than(times)
                await tasks.finishes_within(_HOUR, tasks.race(*causes))
            # The pause also lets a cancelled write finish before its files are listed.
            await asyncio.sleep(pause)

    async def sweep(self, namespace: str) -> None:
        """Clean up the shared store on behalf of all its workers."""
        await self._uploads.settle_all(self._snapshots.store, namespace)
        await LayerStore(self._snapshots.store, namespace).finish_deletions()
        if time.monotonic() - self._markers_expired_at > _HOUR / 2:
            await _expire_markers(self._snapshots.store, namespace)
            self._markers_expired_at = time.monotonic()

    async def _collect(self) -> None:
        snapshots = self._snapshots
        namespace = (await self._client.get_caller()).token.namespace
        for store in dict.fromkeys([snapshots.local_store, snapshots.store]):
            await self._uploads.settle_own(store, namespace)
            await LayerStore(store, namespace).finish_deletions()
        await _expire_markers(snapshots.local_store, namespace)
        await snapshots.drop_deleted_copies(namespace)


async def _expire_markers(store: ObjectStore, namespace: str) -> None:
    await markers.expire(store, namespace)
    await expire_abandoned(store, namespace)
    await saved_templates.expire_deleted(store, namespace)
