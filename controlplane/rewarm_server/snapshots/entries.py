"""A snapshot's records in its shard, and the transactions that keep them in step.

snapshots/ID            SnapshotRecord; lease: until it expires
by-runtime/RUNTIME/ID   empty, for lists
runtimes/RUNTIME        the runtime, and a count of its snapshots; both go with the last of them
local/RUNTIME/HOLDERS   a count only: the local_only snapshots with exactly these holders
garbage/ID/DIGEST       GarbageRecord; lease: until the next attempt to delete its files
abandoned/ID/DIGEST     empty; lease: for as long as a late CreateSnapshot could still arrive
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm.errors import NotFound
from rewarm.host.locations import Location
from rewarm.times import seconds
from rewarm_server.fleet import runtimes
from rewarm_server.fleet.model import SnapshotFiles
from rewarm_server.fleet.runtimes import Named
from rewarm_server.store.base import Record, Transaction
from rewarm_server.v1.records_pb2 import GarbageRecord, SnapshotRecord

SNAPSHOTS = "snapshots/"
BY_RUNTIME = "by-runtime/"
RUNTIMES = "runtimes/"
LOCAL = "local/"
GARBAGE = "garbage/"
ABANDONED = "abandoned/"


class Need(NamedTuple):
    """What a restore asks of a worker."""

    stamp: Named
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


class Stock(NamedTuple):
    """The snapshots of one runtime, as counts."""

    runtime: Runtime
    total: int
    confined: Counter[tuple[str, ...]]
    """The local_only ones, by their holders."""


def not_found(snapshot_id: str) -> NotFound:
    return NotFound("SNAPSHOT_NOT_FOUND", f'snapshot "{snapshot_id}" is unknown, or has expired')


def files_of(snapshot: pb.Snapshot, namespace: str) -> SnapshotFiles | None:
    location = Location.of(snapshot.location, namespace, snapshot.snapshot_id)
    return location and SnapshotFiles(location.store, snapshot.store_id, snapshot.format or 1)


def creation(new: SnapshotRecord, runtime: Runtime, ttl: float) -> Transaction:
    transaction = replacement(new.snapshot.snapshot_id, None, new)
    transaction.writes[RUNTIMES + runtime.id] = runtimes.encode(runtime)
    transaction.leases[SNAPSHOTS + new.snapshot.snapshot_id] = ttl or None
    return transaction


def removal(namespace: str, old: Entry) -> Transaction:
    snapshot = old.record.snapshot
    transaction = replacement(snapshot.snapshot_id, old, None)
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


def replacement(snapshot_id: str, old: Entry | None, new: SnapshotRecord | None) -> Transaction:
    key = SNAPSHOTS + snapshot_id
    transaction = Transaction(expect={key: old.revision if old else 0})
    counts = Counter[str]()
    if old:
        transaction.writes |= {key: None, _index_key(old.record.snapshot): None}
        counts.subtract(_count_names(old.record.snapshot))
    if new:
        transaction.writes |= {key: new.SerializeToString(), _index_key(new.snapshot): b""}
        counts.update(_count_names(new.snapshot))
    transaction.counts = {name: amount for name, amount in counts.items() if amount}
    return transaction


def read_counts(
    shards: Sequence[dict[str, int]],
) -> tuple[Counter[str], dict[str, Counter[tuple[str, ...]]]]:
    """By runtime id: how many snapshots, and how many of them are confined to which holders."""
    totals = Counter[str]()
    confined: dict[str, Counter[tuple[str, ...]]] = {}
    for counts in shards:
        for name, amount in counts.items():
            if name.startswith(RUNTIMES):
                totals[name.removeprefix(RUNTIMES)] += amount
            else:
                _, runtime_id, holders = name.split("/")
                confined.setdefault(runtime_id, Counter())[tuple(holders.split())] += amount
    return totals, confined


def _index_key(snapshot: pb.Snapshot) -> str:
    return f"{BY_RUNTIME}{snapshot.runtime_id}/{snapshot.snapshot_id}"


def _count_names(snapshot: pb.Snapshot) -> list[str]:
    names = [RUNTIMES + snapshot.runtime_id]
    if snapshot.local_only:
        names.append(f"{LOCAL}{snapshot.runtime_id}/{' '.join(snapshot.holder_worker_ids)}")
    return names
