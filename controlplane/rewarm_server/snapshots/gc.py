"""Has workers delete the files of snapshots that have left the catalogue.

The write that removes a snapshot also records its garbage, which is then due until it is gone.
"""

import asyncio
from collections.abc import Iterable, Sequence
from random import random

import structlog

from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm.errors import RewarmError
from rewarm_server.fleet.bitmaps import NOBODY, Slots
from rewarm_server.fleet.state import Fleet
from rewarm_server.jobs import cancel_all
from rewarm_server.snapshots import uploads
from rewarm_server.store.base import Partition, Record, Store, Transaction
from rewarm_server.store.mirror import Mirror
from rewarm_server.v1.records_pb2 import GarbageRecord
from rewarm_server.worker_clients import WorkerClients

log = structlog.get_logger()

GIVE_UP_SECONDS = 7 * 86_400
_SHORTEST_WAIT, _LONGEST_WAIT = 2, 300
_CALL_SECONDS = 60
_CALLS_AT_ONCE, _UNDER_WAY = 32, 1000


class SnapshotGc:
    def __init__(self, store: Store, mirror: Mirror[Fleet], worker_clients: WorkerClients) -> None:
        self._store = store
        self._mirror = mirror
        self._worker_clients = worker_clients
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._under_way: dict[str, asyncio.Task[None]] = {}
        # What is left for a later attempt, and the workers that the last one could ask.
        self._postponed: dict[str, tuple[Partition, GarbageRecord, Slots]] = {}

    def collect(self, garbage: Iterable[tuple[Partition, str]]) -> Sequence[asyncio.Task[None]]:
        """In the background, since a worker can be slow. What finds no turn now stays due."""
        tasks = []
        for shard, key in garbage:
            if key not in self._under_way and len(self._under_way) < _UNDER_WAY:
                self._under_way[key] = asyncio.create_task(self._collect(shard, key))
            if key in self._under_way:
                tasks.append(self._under_way[key])
        return tasks

    def retry_for_returned_workers(self) -> None:
        """Do not wait out a backoff: until a worker has marked it, a deletion is in Redis alone."""
        fleet = self._mirror.view
        self.collect(
            (shard, key)
            for key, (shard, record, tried) in self._postponed.items()
            if not _able(fleet, record) <= tried
        )

    async def stop(self) -> None:
        await cancel_all(self._under_way.values())

    async def _collect(self, shard: Partition, key: str) -> None:
        try:
            (stored,) = await self._store.get([(shard, key)])
            self._postponed.pop(key, None)
            if stored:
                record = GarbageRecord.FromString(stored.value)
                able = _able(await self._mirror.recent(), record)
                await self._delete(record)
                progress = _progress(stored, record, self._mirror.now())
                if key in progress.leases and len(self._postponed) < _UNDER_WAY:
                    self._postponed[key] = shard, record, able
                await self._store.commit(shard, [progress])
        except RewarmError as error:
            log.debug("garbage stays due", key=key, error=str(error))
        finally:
            del self._under_way[key]

    async def _delete(self, record: GarbageRecord) -> None:
        """Notes in the record what is done."""
        fleet, location = await self._mirror.recent(), Location.parse(record.location)
        store, holders = location.store if location else "", list(record.holder_worker_ids)
        sharing = _sharing(fleet, record)
        asked = set(holders)
        if store and sharing and not record.store_is_clean:
            asked.add(fleet.workers.by_slot[sharing[int(random() * len(sharing))]].id)
        outcomes = await asyncio.gather(*(self._ask(each, record.location) for each in asked))
        done = {each for each, succeeded in zip(asked, outcomes, strict=True) if succeeded}
        record.store_is_clean |= not store or bool(fleet.workers.named(done) & sharing)
        # A cache forgets by itself, but the only copy must wait for its worker's return.
        record.holder_worker_ids[:] = [
            each for each in holders if each not in done and (not store or fleet.workers.get(each))
        ]

    async def _ask(self, worker_id: str, location: str) -> bool:
        try:
            async with (
                self._calls,
                self._worker_clients.connect(self._mirror.view.worker(worker_id)) as reached,
            ):
                request = calls.DiscardRequest(location=location)
                await reached.call(request, calls.DiscardResponse, _CALL_SECONDS)
        except RewarmError as error:
            log.warning("could not delete a snapshot's files", location=location, error=str(error))
            return False
        return True


def _sharing(fleet: Fleet, record: GarbageRecord) -> Slots:
    """Find the live workers that can delete the copy in the store, and mark it if any can."""
    workers, location = fleet.workers, Location.parse(record.location)
    if not (location and location.store):
        return NOBODY
    sharing = workers.with_store(location.store, record.store_id) - workers.lost
    sharing &= workers.by_snapshot_format.of(record.format or 1)
    return sharing & workers.by_capability.of(protocol.DELETION_MARKERS) or sharing


def _able(fleet: Fleet, record: GarbageRecord) -> Slots:
    holders = fleet.workers.named(record.holder_worker_ids) - fleet.workers.lost
    return holders | _sharing(fleet, record)


def _progress(stored: Record, record: GarbageRecord, now: float) -> Transaction:
    transaction = Transaction(expect={stored.key: stored.revision}, writes={stored.key: None})
    if record.store_is_clean and not record.holder_worker_ids:
        # A reindex that is under way may have read the manifest already.
        location = Location.parse(record.location)
        return uploads.add_fence(transaction, location) if location else transaction
    record.first_failure_time = record.first_failure_time or now
    if (waited := now - record.first_failure_time) > GIVE_UP_SECONDS:
        log.error("gave up deleting a snapshot's files", location=record.location)
        return transaction
    transaction.writes[stored.key] = record.SerializeToString()
    transaction.leases[stored.key] = min(max(_SHORTEST_WAIT, waited / 2), _LONGEST_WAIT)
    return transaction
