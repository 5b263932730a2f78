"""A snapshot's records in its shard, and the transactions that keep them in step.

snapshots/ID            SnapshotRecord; lease: until it expires
by-runtime/RUNTIME/ID   empty, for lists
runtimes/RUNTIME        the runtime, and a count of its snapshots; both go with the last of them
storage/RUNTIME/JSON    a count only: the snapshots with this Storage, unless that is ANYWHERE
formats/2               a count only: the snapshots that are counted so; see migration.py
local/RUNTIME/HOLDERS   a count only, until they are migrated: the local_only snapshots of format 1
garbage/ID/DIGEST       GarbageRecord; lease: until the next attempt to delete its files
abandoned/ID/DIGEST     empty; lease: for as long as a late CreateSnapshot could still arrive
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm._values.times import seconds
from rewarm.compat import Runtime
from rewarm.errors import NotFound
from rewarm_server.fleet import runtimes
from rewarm_server.fleet.model import SnapshotFiles
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.store.base import Record, Transaction
from rewarm_server.v1.records_pb2 import GarbageRecord, SnapshotRecord

SNAPSHOTS = "snapshots/"
BY_RUNTIME = "by-runtime/"
RUNTIMES = "runtimes/"
STORAGE = "storage/"
FORMATS = "formats/"
GARBAGE = "garbage/"
ABANDONED = "abandoned/"
# The last of the store's formats that changed how a snapshot is counted.
_FORMAT = 2


class RestoreRequirements(NamedTuple):
    """What a restore asks of a worker."""

    stamp: NamedRuntime
    holders: Sequence[str] = ()
    local_only: bool = False
    files: SnapshotFiles | None = None
    """None unless rewarm-worker took it."""


class Entry(NamedTuple):
    revision: int
    record: SnapshotRecord

    @classmethod
    def parse(cls, stored: Record) -> "Entry":
        return cls(stored.revision, SnapshotRecord.FromString(stored.value))

    def has_expired(self, now: float) -> bool:
        """The sweep may be seconds away, and until then readers pass over the record."""
        snapshot = self.record.snapshot
        return snapshot.HasField("expire_time") and seconds(snapshot.expire_time) <= now


class Storage(NamedTuple):
    """Where a snapshot's files are. With its runtime, this decides who can restore it."""

    local_only: bool = False
    holders: tuple[str, ...] = ()
    """Empty unless it is local_only: other holders only rank first."""
    files: SnapshotFiles | None = None

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "Storage":
        local_only, holders, files = json.loads(text)
        return cls(
            local_only,
            tuple(holders),
            files and SnapshotFiles(*files)._replace(mount_roots=tuple(files[-1])),
        )


ANYWHERE = Storage()


class SnapshotCounts(NamedTuple):
    """The snapshots of one runtime, as counts."""

    runtime: Runtime
    by_storage: Counter[Storage]


def not_found(snapshot_id: str) -> NotFound:
    return NotFound("SNAPSHOT_NOT_FOUND", f'snapshot "{snapshot_id}" is unknown, or has expired')


def files_of(snapshot: pb.Snapshot, namespace: str) -> SnapshotFiles | None:
    location = Location.of(snapshot.location, namespace, snapshot.snapshot_id)
    return location and SnapshotFiles(
        location.store, snapshot.store_id, snapshot.format or 1, tuple(snapshot.mount_roots)
    )


def creation(namespace: str, new: SnapshotRecord, runtime: Runtime, ttl: float) -> Transaction:
    transaction = replacement(namespace, None, new)
    transaction.writes[RUNTIMES + runtime.id] = runtimes.encode(runtime)
    transaction.leases[SNAPSHOTS + new.snapshot.snapshot_id] = ttl or None
    return transaction


def removal(namespace: str, old: Entry) -> Transaction:
    snapshot = old.record.snapshot
    transaction = replacement(namespace, old, None)
    if location := Location.of(snapshot.location, namespace, snapshot.snapshot_id):
        files = GarbageRecord(
            location=snapshot.location,
            holder_worker_ids=snapshot.holder_worker_ids,
            store_id=snapshot.store_id,
            format=snapshot.format,
        )
        transaction.writes[garbage_key(location)] = files.SerializeToString()
        transaction.leases[garbage_key(location)] = 0
    return transaction


def garbage_key(location: Location) -> str:
    return f"{GARBAGE}{location.snapshot_id}/{location.digest}"


def replacement(namespace: str, old: Entry | None, new: SnapshotRecord | None) -> Transaction:
    """Take the old record out of the counts that it is in, and write the new in today's format."""
    transaction, counts = Transaction(), Counter[str]()
    if old:
        key = SNAPSHOTS + old.record.snapshot.snapshot_id
        transaction.expect[key] = old.revision
        transaction.writes |= {key: None, _index_key(old.record.snapshot): None}
        counts.subtract(_count_names(namespace, old.record))
    if new:
        key, new = SNAPSHOTS + new.snapshot.snapshot_id, copy(new)
        new.format = _FORMAT
        transaction.expect.setdefault(key, 0)
        transaction.writes |= {key: new.SerializeToString(), _index_key(new.snapshot): b""}
        counts.update(_count_names(namespace, new))
    transaction.counts = {name: amount for name, amount in counts.items() if amount}
    return transaction


def unmigrated(counts: Mapping[str, int]) -> int:
    """Count a shard's snapshots that are still in format 1."""
    total = sum(amount for name, amount in counts.items() if name.startswith(RUNTIMES))
    return total - counts.get(f"{FORMATS}{_FORMAT}", 0)


def read_counts(shards: Sequence[Mapping[str, int]]) -> dict[str, Counter[Storage]]:
    """Add up the counts of migrated shards, by runtime id."""
    totals = Counter[str]()
    for counts in shards:
        totals.update(counts)
    found = defaultdict[str, Counter[Storage]](Counter)
    for name, amount in totals.items():
        if name.startswith(RUNTIMES):
            found[name.removeprefix(RUNTIMES)][ANYWHERE] += amount
        elif name.startswith(STORAGE):
            _, runtime_id, storage = name.split("/", 2)
            found[runtime_id][Storage.decode(storage)] = amount
            found[runtime_id][ANYWHERE] -= amount
    return {runtime_id: +by_storage for runtime_id, by_storage in found.items()}


def _index_key(snapshot: pb.Snapshot) -> str:
    return f"{BY_RUNTIME}{snapshot.runtime_id}/{snapshot.snapshot_id}"


def _count_names(namespace: str, record: SnapshotRecord) -> list[str]:
    snapshot = record.snapshot
    names = [RUNTIMES + snapshot.runtime_id]
    holders = tuple(snapshot.holder_worker_ids) if snapshot.local_only else ()
    if record.format:
        names.append(f"{FORMATS}{record.format}")
        storage = Storage(snapshot.local_only, holders, files_of(snapshot, namespace))
        if storage != ANYWHERE:
            names.append(f"{STORAGE}{snapshot.runtime_id}/{storage.encode()}")
    elif snapshot.local_only:
        names.append(f"local/{snapshot.runtime_id}/{' '.join(holders)}")
    return names
