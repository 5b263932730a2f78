"""Deletes the snapshots of stopped sandboxes, on the leader, once a worker can reach them."""

import asyncio
from functools import partial

from rewarm.errors import RewarmError
from rewarm_server.controllers.attempts import Attempts, Rotation
from rewarm_server.operations import suspended
from rewarm_server.operations.context import Namespace
from rewarm_server.time_slicing import TimeSlicer

INTERVAL = 0.25
_MAX_ATTEMPTS, _RETRY_SECONDS = 1024, 1.0
# The replica that took the stop usually deletes the snapshot itself within this time.
_TAKEOVER_SECONDS = 1.0


class DiscardController:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._mirror = namespace.mirror
        self._attempts = Attempts(_MAX_ATTEMPTS, _RETRY_SECONDS)
        self._backlog = Rotation(self._list_backlog)
        # These have left the catalogue, which needs no worker. The rest waits for a live one.
        self._uncatalogued: set[str] = set()

    async def reconcile(self) -> None:
        fleet, slicer = await self._mirror.recent(), TimeSlicer()
        for snapshot_id in self._backlog.take():
            launch, is_first = (
                fleet.discards.get(snapshot_id),
                snapshot_id not in self._uncatalogued,
            )
            if launch and (is_first or suspended.has_reader(fleet, launch)):
                self._attempts.start(snapshot_id, partial(self._discard, snapshot_id))
            await slicer.pause()

    async def close(self) -> None:
        await self._attempts.close()

    def _list_backlog(self) -> list[str]:
        snapshot_ids = self._mirror.view.discards.keys()
        self._uncatalogued = snapshot_ids & self._uncatalogued
        return list(snapshot_ids)

    async def _discard(self, snapshot_id: str) -> None:
        await asyncio.sleep(_TAKEOVER_SECONDS)
        if launch := (await self._mirror.latest()).discards.get(snapshot_id):
            try:
                await suspended.discard(self._namespace, launch)
            except RewarmError as error:
                if error.reason == "SNAPSHOT_UNREACHABLE":
                    self._uncatalogued.add(snapshot_id)
                raise
