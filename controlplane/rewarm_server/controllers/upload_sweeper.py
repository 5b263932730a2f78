"""Has one worker of each snapshot store delete the uploads that dead workers left unfinished.

A snapshot store is swept every hour, and whenever one of its workers joins or leaves.
"""

import asyncio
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

_FULL_SWEEP_INTERVAL, _COOLDOWN_SECONDS, _CALL_TIMEOUT = 3600, 5, 600
_MAX_CONCURRENT_SWEEPS = 32

# A snapshot store is identified by its URL and its id.
SnapshotStoreKey = tuple[str, str]


class UploadSweeper:
    def __init__(self, namespace: str, worker_clients: WorkerClients) -> None:
        self._namespace = namespace
        self._worker_clients = worker_clients
        self._alive = BitMap()
        self._store_by_slot: dict[int, SnapshotStoreKey] = {}
        self._next_full_sweep = 0.0
        self._due: set[SnapshotStoreKey] = set()
        self._running: dict[SnapshotStoreKey, asyncio.Task[None]] = {}

    def sweep_due(self, fleet: Fleet) -> None:
        workers = fleet.workers
        alive = BitMap(workers.by_capability.of(protocol.DELETION_MARKERS) - workers.lost)
        changed, self._alive = alive ^ self._alive, alive
        if time.monotonic() >= self._next_full_sweep:
            self._next_full_sweep = time.monotonic() + _FULL_SWEEP_INTERVAL
            changed |= alive
        for slot in changed:
            if store := self._store_by_slot.pop(slot, None):
                self._due.add(store)
            if slot in alive and (worker := workers.by_slot[slot]).snapshot_store:
                self._store_by_slot[slot] = worker.snapshot_store, worker.snapshot_store_id
                self._due.add(self._store_by_slot[slot])
        self._running = {store: task for store, task in self._running.items() if not task.done()}
        limit = _MAX_CONCURRENT_SWEEPS - len(self._running)
        for store in list(self._due - self._running.keys())[:limit]:
            self._due.remove(store)
            for worker in workers.choose_random(workers.with_snapshot_store(*store) & alive, 1):
                self._running[store] = asyncio.create_task(self._sweep(store, worker))

    async def close(self) -> None:
        await cancel_all(self._running.values())

    async def _sweep(self, store: SnapshotStoreKey, worker: Worker) -> None:
        try:
            async with self._worker_clients.connect(worker) as client:
                request = calls.SweepRequest(namespace=self._namespace)
                await client.call(request, calls.SweepResponse, _CALL_TIMEOUT)
        except RewarmError as error:
            log.warning("could not sweep a snapshot store", store=store[0], error=str(error))
            self._due.add(store)
        await asyncio.sleep(_COOLDOWN_SECONDS)
