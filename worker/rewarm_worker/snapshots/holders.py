"""Tells the catalogue which snapshots this worker has a copy of."""

import asyncio
from typing import NoReturn

import structlog

from rewarm import AsyncClient
from rewarm.errors import RewarmError, SetupError

log = structlog.get_logger()


class HolderUpdater:
    """In order, and in the background. A lost word costs a worse rank, and never a restore."""

    def __init__(self, client: AsyncClient, worker_id: str) -> None:
        self._client = client
        self._worker_id = worker_id
        self._news: asyncio.Queue[tuple[str, bool]] = asyncio.Queue()

    def update(self, snapshot_id: str, has_copy: bool) -> None:
        self._news.put_nowait((snapshot_id, has_copy))

    async def run(self) -> NoReturn:
        while True:
            snapshot_id, has_copy = await self._news.get()
            ours = [self._worker_id]
            try:
                await self._client.update_snapshot_holders(
                    snapshot_id=snapshot_id,
                    add_worker_ids=ours if has_copy else (),
                    remove_worker_ids=() if has_copy else ours,
                )
            except (RewarmError, SetupError) as error:
                log.info("holders not updated", snapshot_id=snapshot_id, error=str(error))
