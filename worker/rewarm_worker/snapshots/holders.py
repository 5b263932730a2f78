"""Tells the catalogue which snapshots this worker has a copy of."""

import asyncio
from typing import NoReturn

import structlog

from rewarm import AsyncClient
from rewarm.errors import RewarmError, SetupError

log = structlog.get_logger()


class HolderUpdater:
    """Reports to the catalogue, in order and in the background, which snapshots this worker holds.

    Best effort: if an update is lost, the scheduler just does not prefer this worker.
    """

    def __init__(self, client: AsyncClient, worker_id: str) -> None:
        self._client = client
        self._worker_id = worker_id
        self._updates: asyncio.Queue[tuple[str, bool]] = asyncio.Queue()

    def update(self, snapshot_id: str, has_copy: bool) -> None:
        self._updates.put_nowait((snapshot_id, has_copy))

    async def run(self) -> NoReturn:
        while True:
            snapshot_id, has_copy = await self._updates.get()
            try:
                await self._client.update_snapshot_holders(
                    snapshot_id=snapshot_id,
                    add_worker_ids=[self._worker_id] if has_copy else (),
                    remove_worker_ids=() if has_copy else [self._worker_id],
                )
            except (RewarmError, SetupError) as error:
                log.info("holders not updated", snapshot_id=snapshot_id, error=str(error))
