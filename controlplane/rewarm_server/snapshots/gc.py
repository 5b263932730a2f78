"""Has workers delete the files of snapshots that were removed from the catalogue.

The write that removes a snapshot also adds a garbage record, which stays until the files are gone.
"""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import compress

import structlog

from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm.errors import RewarmError
from rewarm_server.fleet.bitmaps import NO_SLOTS, Slots
from rewarm_server.fleet.state import Fleet
from rewarm_server.jobs import cancel_all
from rewarm_server.snapshots import entries
from rewarm_server.store.base import Partition, Record, Store, Transaction
from rewarm_server.store.mirror import Mirror
from rewarm_server.v1.records_pb2 import GarbageRecord
from rewarm_server.worker_clients import WorkerClients

log = structlog.get_logger()

GIVE_UP_SECONDS = 7 * 86_400
_MIN_BACKOFF, _MAX_BACKOFF = 2, 300
_CALL_TIMEOUT = 60
_MAX_CONCURRENT_CALLS, _MAX_TASKS = 32, 1000


class SnapshotGc:
    def __init__(self, store: Store, mirror: Mirror[Fleet], worker_clients: WorkerClients) -> None:
        self._store = store
        self._mirror = mirror
        self._worker_clients = worker_clients
        self._calls = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self._running: dict[str, asyncio.Task[None]] = {}
        # Garbage that awaits a retry is kept here, with the workers that were available last time.
        self._postponed: dict[str, tuple[Partition, GarbageRecord, Slots]] = {}

    def collect(self, garbage: Iterable[tuple[Partition, str]]) -> Sequence[asyncio.Task[None]]:
        """Start deleting in the background. Garbage beyond the limit stays due for a later call."""
        tasks = []
        for shard, key in garbage:
            if key not in self._running and len(self._running) < _MAX_TASKS:
                self._running[key] = asyncio.create_task(self._collect(shard, key))
            if key in self._running:
                tasks.append(self._running[key])
        return tasks

    def retry_for_returned_workers(self) -> None:
        """Retry at once when a worker returns: until then, losing the store undoes a deletion."""
        fleet = self._mirror.view
        self.collect(
            (shard, key)
            for key, (shard, record, tried) in self._postponed.items()
            if not _available_workers(fleet, record) <= tried
        )

    async def stop(self) -> None:
        await cancel_all(self._running.values())

    async def _collect(self, shard: Partition, key: str) -> None:
        try:
            (stored,) = await self._store.get([(shard, key)])
            self._postponed.pop(key, None)
            if stored:
                record = GarbageRecord.FromString(stored.value)
                available = _available_workers(await self._mirror.recent(), record)
                await self._delete(record)
                progress = _record_progress(stored, record, self._mirror.now())
                if key in progress.leases and len(self._postponed) < _MAX_TASKS:
                    self._postponed[key] = shard, record, available
                await self._store.commit(shard, [progress])
        except RewarmError as error:
            log.debug("could not collect garbage; will retry", key=key, error=str(error))
        finally:
            del self._running[key]

    async def _delete(self, record: GarbageRecord) -> None:
        """Ask workers to delete the files, and update `record` with the copies that remain."""
        fleet, location = await self._mirror.recent(), Location.parse(record.location)
        store = location.store_url if location else ""
        holders = list(record.holder_worker_ids)
        store_workers = _store_workers(fleet, record)
        targets = set(holders)
        if not record.store_is_clean:
            targets.update(worker.id for worker in fleet.workers.choose_random(store_workers, 1))
        succeeded = await asyncio.gather(*(self._discard(key, record.location) for key in targets))
        done = set(compress(targets, succeeded))
        record.store_is_clean |= not store or bool(fleet.workers.slots_of(done) & store_workers)
        # A cached copy is evicted eventually, but a local snapshot must wait for its holder.
        record.holder_worker_ids[:] = [
            key for key in holders if key not in done and (not store or fleet.workers.get(key))
        ]

    async def _discard(self, worker_id: str, location: str) -> bool:
        request = calls.DiscardRequest(location=location)
        try:
            async with self._calls:
                worker = self._mirror.view.worker(worker_id)
                async with self._worker_clients.connect(worker) as client:
                    await client.call(request, calls.DiscardResponse, _CALL_TIMEOUT)
        except RewarmError as error:
            log.warning("could not delete a snapshot's files", location=location, error=str(error))
            return False
        return True


def _store_workers(fleet: Fleet, record: GarbageRecord) -> Slots:
    """Return the live workers that can delete the shared copy, preferring those that mark it."""
    workers, location = fleet.workers, Location.parse(record.location)
    if not (location and location.store_url):
        return NO_SLOTS
    slots = workers.with_snapshot_store(location.store_url, record.store_id) - workers.lost
    slots &= workers.by_snapshot_format.of(record.format or 1)
    return slots & workers.by_capability.of(protocol.DELETION_MARKERS) or slots


def _available_workers(fleet: Fleet, record: GarbageRecord) -> Slots:
    holders = fleet.workers.slots_of(record.holder_worker_ids) - fleet.workers.lost
    return holders | _store_workers(fleet, record)


def _record_progress(stored: Record, record: GarbageRecord, now: float) -> Transaction:
    transaction = Transaction(expect={stored.key: stored.revision}, writes={stored.key: None})
    if record.store_is_clean and not record.holder_worker_ids:
        # Fence the location off, since a running reindex may have read the manifest already.
        location = Location.parse(record.location)
        return entries.add_fence(transaction, location) if location else transaction
    record.first_failure_time = record.first_failure_time or now
    if (waited := now - record.first_failure_time) > GIVE_UP_SECONDS:
        log.error("gave up deleting a snapshot's files", location=record.location)
        return transaction
    transaction.writes[stored.key] = record.SerializeToString()
    transaction.leases[stored.key] = min(max(_MIN_BACKOFF, waited / 2), _MAX_BACKOFF)
    return transaction
