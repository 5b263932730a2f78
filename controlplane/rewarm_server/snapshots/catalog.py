"""Stores a namespace's snapshots in 256 shards, and reads them on demand."""

import asyncio
import zlib
from collections.abc import Callable, Collection

from rewarm._host.locations import Location
from rewarm._values.text import count
from rewarm.compat import Runtime
from rewarm.errors import FailedPrecondition, Unavailable
from rewarm_server.fleet import runtimes
from rewarm_server.fleet.runtimes import CACHED_RUNTIMES, NamedRuntime
from rewarm_server.snapshots import entries
from rewarm_server.snapshots.entries import SNAPSHOTS, Entry, RestoreRequirements, SnapshotCounts
from rewarm_server.snapshots.migration import Migration
from rewarm_server.snapshots.sweep_schedule import SweepSchedule
from rewarm_server.store.base import Partition, Store, Transaction
from rewarm_server.store.edit import Conflict
from rewarm_server.v1.records_pb2 import SnapshotRecord

# The number of shards and the hash that picks one are part of the stored format.
SHARDS = 256
_EXPIRIES_PER_VISIT = 200


def shards(namespace: str) -> list[Partition]:
    return [
        Partition(f"{namespace}/snapshots/{number:02x}", logged=False) for number in range(SHARDS)
    ]


def shard_number(snapshot_id: str) -> int:
    return zlib.crc32(snapshot_id.encode()) % SHARDS


class Catalog:
    def __init__(self, store: Store, namespace: str, now: Callable[[], float]) -> None:
        self._store = store
        self._namespace = namespace
        self._now = now
        self._shards = shards(namespace)
        self._schedule = SweepSchedule(SHARDS)
        self._migration = Migration(store, namespace)
        # An id is a digest of its runtime, so a cached runtime is never stale.
        self._runtimes: dict[str, Runtime] = {}

    async def get_entries(self, snapshot_ids: Collection[str]) -> dict[str, Entry]:
        """Return the stored entries among these ids, including expired ones."""
        found = await self._store.get([(self.shard(key), SNAPSHOTS + key) for key in snapshot_ids])
        pairs = zip(snapshot_ids, found, strict=True)
        return {snapshot_id: Entry.parse(stored) for snapshot_id, stored in pairs if stored}

    async def get_entry(self, snapshot_id: str) -> Entry | None:
        return (await self.get_entries([snapshot_id])).get(snapshot_id)

    async def lookup(self, snapshot_id: str) -> tuple[Entry | None, RestoreRequirements | None]:
        """Return a snapshot's entry, and its requirements unless it has expired."""
        stored = await self.get_entries([snapshot_id])
        return stored.get(snapshot_id), (await self._requirements_of(stored)).get(snapshot_id)

    async def get_requirements(
        self, snapshot_ids: Collection[str]
    ) -> dict[str, RestoreRequirements]:
        """Return the restore requirements of the snapshots that exist and have not expired."""
        return await self._requirements_of(await self.get_entries(snapshot_ids))

    async def _requirements_of(self, stored: dict[str, Entry]) -> dict[str, RestoreRequirements]:
        now = self._now()
        live = {key: entry.record for key, entry in stored.items() if not entry.has_expired(now)}
        by_id = await self._load_runtimes(
            {record.snapshot.runtime_id: self.shard(key) for key, record in live.items()}
        )
        requirements = {}
        for key, record in live.items():
            snapshot = record.snapshot
            if runtime := by_id.get(snapshot.runtime_id):
                stamp = NamedRuntime(runtime, record.runtime_name)
                files = entries.files_of(snapshot, self._namespace)
                requirements[key] = RestoreRequirements(
                    stamp, snapshot.holder_worker_ids[:], snapshot.local_only, files
                )
        return requirements

    async def find_runtime(self, runtime_id: str) -> Runtime | None:
        """Return the runtime with this id, if any snapshot needs it."""
        key = entries.RUNTIMES + runtime_id
        found = await self._store.get([(shard, key) for shard in self._shards])
        return next((runtimes.decode(stored.value) for stored in found if stored), None)

    async def commit(self, snapshot_id: str, transaction: Transaction) -> None:
        if any(lease is not None for lease in transaction.leases.values()):
            self._schedule.speed_up()
        if await self._store.commit(self.shard(snapshot_id), [transaction]) == [None]:
            raise Conflict

    async def ids_after(self, after: str, runtime_id: str, limit: int) -> tuple[list[str], bool]:
        """Return up to `limit` ids that follow `after`, in order, and whether there are more."""
        prefix = f"{entries.BY_RUNTIME}{runtime_id}/" if runtime_id else SNAPSHOTS
        # Ids hash evenly, so a little more than each shard's share nearly always fills the page.
        share = 2 * limit // SHARDS + 8
        scans = (self._store.scan(shard, prefix, prefix + after, share) for shard in self._shards)
        pages = await asyncio.gather(*scans)
        found = sorted(record.key for page in pages for record in page.records)
        # Beyond the earliest point at which a shard's page ended, that shard's ids are missing.
        ends = [page.records[-1].key for page in pages if page.more]
        end = min(ends, default=None)
        complete = [key for key in found if end is None or key <= end][:limit]
        return [key.removeprefix(prefix) for key in complete], bool(ends) or len(found) > limit

    async def snapshot_counts(self) -> list[SnapshotCounts]:
        """Return the snapshot counts of every runtime that a snapshot needs."""
        counts = await self._migrated_counts()
        by_runtime = entries.read_counts(counts)
        shard_by_id = {
            name.removeprefix(entries.RUNTIMES): shard
            for shard, names in zip(self._shards, counts, strict=True)
            for name in names
            if name.startswith(entries.RUNTIMES)
        }
        by_id = await self._load_runtimes(shard_by_id)
        return [SnapshotCounts(runtime, by_runtime[runtime.id]) for runtime in by_id.values()]

    async def stop(self) -> None:
        await self._migration.stop()

    async def _migrated_counts(self) -> list[dict[str, int]]:
        """Read each shard's counts, migrating first: format 1 would hide stranded snapshots."""
        counts = await asyncio.gather(*map(self._store.counts, self._shards))
        pairs = zip(self._shards, counts, strict=True)
        if outdated := [shard for shard, totals in pairs if entries.count_unmigrated(totals)]:
            await self._migration.advance(outdated)
            counts = await asyncio.gather(*map(self._store.counts, self._shards))
            if left := sum(map(entries.count_unmigrated, counts)):
                message = f"the catalogue is being migrated, with {count(left, 'snapshot')} to go"
                raise Unavailable("CATALOG_MIGRATING", f"{message}; try again shortly")
        return counts

    async def add(self, record: SnapshotRecord, runtime: Runtime, ttl: float) -> None:
        """Add a snapshot. Raise if its location is fenced off, now or before the commit."""
        snapshot = record.snapshot
        transaction = entries.build_create(self._namespace, record, runtime, ttl)
        if location := Location.parse(snapshot.location):
            if await self.has(snapshot.snapshot_id, fence := entries.fence_key(location)):
                message = f"the files in {location} have been deleted"
                raise FailedPrecondition("UPLOAD_ABANDONED", message)
            transaction.expect[fence] = 0
        await self.commit(snapshot.snapshot_id, transaction)

    async def replace(self, old: Entry, new: SnapshotRecord | None) -> None:
        transaction = entries.build_replace(self._namespace, old, new)
        await self.commit(old.record.snapshot.snapshot_id, transaction)

    async def remove(self, entry: Entry) -> list[tuple[Partition, str]]:
        """Remove a snapshot, and return the shard and key of any garbage record that it leaves."""
        snapshot_id = entry.record.snapshot.snapshot_id
        removal = entries.build_remove(self._namespace, entry)
        await self.commit(snapshot_id, removal)
        return [(self.shard(snapshot_id), key) for key in removal.leases]

    async def has(self, snapshot_id: str, key: str) -> bool:
        """Return whether the snapshot's shard has a record with this key."""
        return any(await self._store.get([(self.shard(snapshot_id), key)]))

    async def expire(self) -> list[tuple[Partition, str]]:
        """Expire what is due in the next shards of the schedule, and return their due garbage."""
        visited = [self._shards[number] for number in self._schedule.next_visit()]
        due = await asyncio.gather(*map(self._expire, visited))
        return [(shard, key) for shard, keys in zip(visited, due, strict=True) for key in keys]

    async def _expire(self, shard: Partition) -> list[str]:
        due = await self._store.due(shard, _EXPIRIES_PER_VISIT)
        if due:
            self._schedule.speed_up()
        garbage = [key for key in due if key.startswith(entries.GARBAGE)]
        if fences := [key for key in due if key.startswith(entries.ABANDONED)]:
            await self._store.commit(shard, [Transaction(writes=dict.fromkeys(fences))])
        if expired := [key.removeprefix(SNAPSHOTS) for key in due if key.startswith(SNAPSHOTS)]:
            removals = []
            for snapshot_id, entry in (await self.get_entries(expired)).items():
                removal = entries.build_remove(self._namespace, entry)
                removal.expect_due.append(SNAPSHOTS + snapshot_id)
                removals.append(removal)
                garbage += removal.leases
            await self._store.commit(shard, removals)
        return garbage

    def shard(self, snapshot_id: str) -> Partition:
        return self._shards[shard_number(snapshot_id)]

    async def _load_runtimes(self, shard_by_id: dict[str, Partition]) -> dict[str, Runtime]:
        """Return runtimes by id, omitting any whose last snapshot has just been deleted."""
        by_id = {key: self._runtimes[key] for key in shard_by_id if key in self._runtimes}
        if missing := [key for key in shard_by_id if key not in by_id]:
            keys = [(shard_by_id[key], entries.RUNTIMES + key) for key in missing]
            found = (runtimes.decode(row.value) for row in await self._store.get(keys) if row)
            by_id |= {runtime.id: runtime for runtime in found}
            if len(self._runtimes) >= CACHED_RUNTIMES:
                self._runtimes.clear()
            self._runtimes |= by_id
        return by_id
