"""A namespace's snapshots in the store: spread over 256 shards, and read on demand."""

import asyncio
import zlib
from collections.abc import Callable, Collection

from rewarm._values.text import count
from rewarm.compat import Runtime
from rewarm.errors import Unavailable
from rewarm_server.fleet import runtimes
from rewarm_server.fleet.runtimes import CACHED_RUNTIMES, NamedRuntime
from rewarm_server.snapshots import entries
from rewarm_server.snapshots.entries import (
    ABANDONED,
    BY_RUNTIME,
    GARBAGE,
    RUNTIMES,
    SNAPSHOTS,
    Entry,
    RestoreRequirements,
    SnapshotCounts,
)
from rewarm_server.snapshots.migration import Migration
from rewarm_server.snapshots.sweep_schedule import SweepSchedule
from rewarm_server.store.base import Partition, Store, Transaction
from rewarm_server.store.edit import Conflict

# Part of the stored format, as is the hash that picks one.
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
        # An id is a digest of its runtime, so what is cached under it is never stale.
        self._runtimes: dict[str, Runtime] = {}

    async def entries(self, snapshot_ids: Collection[str]) -> dict[str, Entry]:
        """The stored ones, expired or not."""
        found = await self._store.get(
            [(self.shard(each), SNAPSHOTS + each) for each in snapshot_ids]
        )
        pairs = zip(snapshot_ids, found, strict=True)
        return {snapshot_id: Entry.parse(stored) for snapshot_id, stored in pairs if stored}

    async def requirements(self, snapshot_ids: Collection[str]) -> dict[str, RestoreRequirements]:
        """What the live ones need."""
        return await self.requirements_of(await self.entries(snapshot_ids))

    async def requirements_of(self, stored: dict[str, Entry]) -> dict[str, RestoreRequirements]:
        now = self._now()
        live = {key: entry.record for key, entry in stored.items() if not entry.has_expired(now)}
        known = await self._fetch(
            {record.snapshot.runtime_id: self.shard(key) for key, record in live.items()}
        )
        needs = {}
        for key, record in live.items():
            snapshot = record.snapshot
            if runtime := known.get(snapshot.runtime_id):
                stamp = NamedRuntime(runtime, record.runtime_name)
                files = entries.files_of(snapshot, self._namespace)
                needs[key] = RestoreRequirements(
                    stamp, snapshot.holder_worker_ids, snapshot.local_only, files
                )
        return needs

    async def runtime(self, runtime_id: str) -> Runtime | None:
        """The runtime, if some snapshot needs it."""
        found = await self._store.get([(shard, RUNTIMES + runtime_id) for shard in self._shards])
        return next((runtimes.decode(stored.value) for stored in found if stored), None)

    async def commit(self, snapshot_id: str, transaction: Transaction) -> None:
        if any(term is not None for term in transaction.leases.values()):
            self._schedule.speed_up()
        if await self._store.commit(self.shard(snapshot_id), [transaction]) == [None]:
            raise Conflict

    async def ids_after(self, after: str, runtime_id: str, wanted: int) -> tuple[list[str], bool]:
        """The next ids in order, and whether more follow. There may be fewer than `wanted`."""
        prefix = f"{BY_RUNTIME}{runtime_id}/" if runtime_id else SNAPSHOTS
        # Ids hash evenly, so a little more than each shard's share nearly always fills the page.
        share = 2 * wanted // SHARDS + 8
        scans = (self._store.scan(shard, prefix, prefix + after, share) for shard in self._shards)
        pages = await asyncio.gather(*scans)
        found = sorted(record.key for page in pages for record in page.records)
        # Behind the first point at which a shard was cut off, its ids would be missing.
        ends = [page.records[-1].key for page in pages if page.more]
        end = min(ends, default=None)
        sure = [key for key in found if end is None or key <= end][:wanted]
        return [key.removeprefix(prefix) for key in sure], bool(ends) or len(found) > wanted

    async def snapshot_counts(self) -> list[SnapshotCounts]:
        """Every runtime that snapshots need, from the shards' counts."""
        counts = await self._migrated_counts()
        by_runtime = entries.read_counts(counts)
        homes = {
            name.removeprefix(RUNTIMES): shard
            for shard, names in zip(self._shards, counts, strict=True)
            for name in names
            if name.startswith(RUNTIMES)
        }
        known = await self._fetch(homes)
        return [
            SnapshotCounts(runtime, by_runtime[runtime_id]) for runtime_id, runtime in known.items()
        ]

    async def stop(self) -> None:
        await self._migration.stop()

    async def _migrated_counts(self) -> list[dict[str, int]]:
        """Read each shard's counts. Those of format 1 would hide stranded snapshots."""
        counts = await asyncio.gather(*map(self._store.counts, self._shards))
        pairs = zip(self._shards, counts, strict=True)
        if outdated := [shard for shard, each in pairs if entries.unmigrated(each)]:
            await self._migration.advance(outdated)
            counts = await asyncio.gather(*map(self._store.counts, self._shards))
            if left := sum(map(entries.unmigrated, counts)):
                message = f"the catalogue is being migrated, with {count(left, 'snapshot')} to go"
                raise Unavailable("CATALOG_MIGRATING", f"{message}; try again shortly")
        return counts

    async def remove(self, entry: Entry) -> list[tuple[Partition, str]]:
        """Gives the garbage that it leaves."""
        snapshot_id = entry.record.snapshot.snapshot_id
        removal = entries.removal(self._namespace, entry)
        await self.commit(snapshot_id, removal)
        return [(self.shard(snapshot_id), key) for key in removal.leases]

    async def has(self, snapshot_id: str, key: str) -> bool:
        """Say whether the snapshot's shard has this record."""
        return any(await self._store.get([(self.shard(snapshot_id), key)]))

    async def expire(self) -> list[tuple[Partition, str]]:
        """Visit the shards whose turn it is. Gives the garbage that is due."""
        visited = [self._shards[number] for number in self._schedule.next_visit()]
        due = await asyncio.gather(*map(self._expire, visited))
        return [(shard, key) for shard, keys in zip(visited, due, strict=True) for key in keys]

    async def _expire(self, shard: Partition) -> list[str]:
        due = await self._store.due(shard, _EXPIRIES_PER_VISIT)
        if due:
            self._schedule.speed_up()
        garbage = [key for key in due if key.startswith(GARBAGE)]
        if fences := [key for key in due if key.startswith(ABANDONED)]:
            await self._store.commit(shard, [Transaction(writes=dict.fromkeys(fences))])
        if expired := [key.removeprefix(SNAPSHOTS) for key in due if key.startswith(SNAPSHOTS)]:
            removals = []
            for snapshot_id, entry in (await self.entries(expired)).items():
                removal = entries.removal(self._namespace, entry)
                removal.expect_due.append(SNAPSHOTS + snapshot_id)
                removals.append(removal)
                garbage += removal.leases
            await self._store.commit(shard, removals)
        return garbage

    def shard(self, snapshot_id: str) -> Partition:
        return self._shards[shard_number(snapshot_id)]

    async def _fetch(self, homes: dict[str, Partition]) -> dict[str, Runtime]:
        """Runtimes by id. One whose last snapshot has just been deleted is left out."""
        known = {key: self._runtimes[key] for key in homes if key in self._runtimes}
        if missing := [(shard, RUNTIMES + key) for key, shard in homes.items() if key not in known]:
            found = (runtimes.decode(each.value) for each in await self._store.get(missing) if each)
            known |= {runtime.id: runtime for runtime in found}
            if len(self._runtimes) >= CACHED_RUNTIMES:
                self._runtimes.clear()
            self._runtimes |= known
        return known
