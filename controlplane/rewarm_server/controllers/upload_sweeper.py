"""Has one worker of each snapshot store clear away the uploads that dead workers have left.

A store is swept when one of its workers comes or goes, and every hour besides.
"""

import asyncio
import random
import time

import structlog
from pyroaring import BitMap

from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm.errors import RewarmError
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.jobs import cancel_all
from rewarm_server.worker_clients import WorkerClients

log = structlog.get_logger()

_HOURLY, _REST_SECONDS, _CALL_SECONDS, _STORES_AT_ONCE = 3600, 5, 600, 32

# A snapshot store's URL and id.
StoreName = tuple[str, str]


class UploadSweeper:
    def __init__(self, namespace: str, worker_clients: WorkerClients) -> None:
        self._namespace = namespace
        self._worker_clients = worker_clients
        self._alive = BitMap()
        self._store_by_slot: dict[int, StoreName] = {}
        self._next_full_round = 0.0
        self._due: set[StoreName] = set()
        self._under_way: dict[StoreName, asyncio.Task[None]] = {}

    def sweep_due(self, fleet: Fleet) -> None:
        workers = fleet.workers
        alive = BitMap(workers.by_capability.of(protocol.DELETION_MARKERS) - workers.lost)
        changed, self._alive = alive ^ self._alive, alive
        if time.monotonic() >= self._next_full_round:
            self._next_full_round = time.monotonic() + _HOURLY
            changed |= alive
        for slot in changed:
            if store := self._store_by_slot.pop(slot, None):
                self._due.add(store)
            if slot in alive and (worker := workers.by_slot[slot]).snapshot_store:
                self._store_by_slot[slot] = worker.snapshot_store, worker.snapshot_store_id
                self._due.add(self._store_by_slot[slot])
        free_turns = _STORES_AT_ONCE - len(self._under_way)
        for store in list(self._due - self._under_way.keys())[:free_turns]:
            self._due.remove(store)
            if able := workers.with_store(*store) & alive:
                worker = workers.by_slot[able[random.randrange(len(able))]]
                self._under_way[store] = asyncio.create_task(self._sweep(store, worker))

    async def stop(self) -> None:
        await cancel_all(self._under_way.values())

    async def _sweep(self, store: StoreName, worker: Worker) -> None:
        try:
            async with self._worker_clients.connect(worker) as reached:
                request = calls.SweepRequest(namespace=self._namespace)
                await reached.call(request, calls.SweepResponse, _CALL_SECONDS)
        except RewarmError as error:
            log.warning("could not sweep a snapshot store", store=store[0], error=str(error))
            self._due.add(store)
        await asyncio.sleep(_REST_SECONDS)
        del self._under_way[store]
