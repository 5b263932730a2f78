"""Every durable record, in an order in which they can be imported."""

import secrets
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence

from rewarm import v1 as pb
from rewarm._values.times import duration
from rewarm_server.access.directory import DEFAULT_NAMESPACE, EXPORTS, NAMESPACES, SYSTEM
from rewarm_server.fleet import keys
from rewarm_server.snapshots import catalog, entries
from rewarm_server.snapshots.entries import Entry
from rewarm_server.store import base
from rewarm_server.store.base import Partition, Store, Transaction
from rewarm_server.store.mirror import Mirror

_RECORDS_PER_MESSAGE, _BYTES_PER_MESSAGE = 500, 2**20
_REMEMBERED_FOR = 365 * 86_400
# These only order concurrent writes.
_PASSING = (keys.LEADER, keys.MARKS, keys.TURNS)


class _Values(dict[str, bytes]):
    """A view that keeps records as they are."""

    def apply(self, key: str, revision: int, value: bytes | None) -> None:
        if value is None:
            self.pop(key, None)
        else:
            self[key] = value

    def retire(self) -> None:
        """It is read once."""


async def everything(store: Store, only: str) -> AsyncIterator[pb.StoredRecords]:
    """Give all records, and last a marker. A store that has the marker has had them all."""
    export_id = secrets.token_hex(16)
    async for records in _records(store, only):
        records.export_id = export_id
        yield records
    key = EXPORTS + export_id
    note = Transaction(writes={key: b""}, leases={key: _REMEMBERED_FOR}, is_essential=True)
    await store.commit(SYSTEM, [note])
    marker = pb.StoredRecord(key=key, lease=duration(_REMEMBERED_FOR))
    yield pb.StoredRecords(format=base.FORMAT, records=[marker], export_id=export_id)


async def _records(store: Store, only: str) -> AsyncIterator[pb.StoredRecords]:
    system = await _at_one_moment(store, SYSTEM)
    names = {key.removeprefix(NAMESPACES) for key in system if key.startswith(NAMESPACES)}
    for name in [only] if only else sorted({DEFAULT_NAMESPACE, *names}):
        fleet = await _at_one_moment(store, partition := keys.partition(name))
        # Backwards, so that workers come before their reservations and reports.
        kept = (key for key in sorted(fleet, reverse=True) if not key.startswith(_PASSING))
        for chunk in _chunks(pb.StoredRecord(key=key, value=fleet[key]) for key in kept):
            yield await _with_leases(store, partition, name, chunk)
        for shard in catalog.shards(name):
            async for records in _snapshots(store, shard):
                for chunk in _chunks(records):
                    yield await _with_leases(store, shard, name, chunk)
    # Backwards, so that the markers of earlier exports come behind all else.
    ours = (key for key in sorted(system, reverse=True) if only in ("", key.split("/")[1]))
    for chunk in _chunks(pb.StoredRecord(key=key, value=system[key]) for key in ours):
        yield await _with_leases(store, SYSTEM, "", chunk)


async def _at_one_moment(store: Store, partition: Partition) -> _Values:
    return await Mirror(store, partition, _Values, stale_after=0).latest()


async def _snapshots(store: Store, shard: Partition) -> AsyncIterator[list[pb.StoredRecord]]:
    """Without their indexes and counts, which the import makes anew."""
    for prefix in (entries.GARBAGE, entries.SNAPSHOTS):
        after, more = "", True
        while more:
            found, more = await store.scan(shard, prefix, after, _RECORDS_PER_MESSAGE)
            records = [pb.StoredRecord(key=each.key, value=each.value) for each in found]
            if found and prefix == entries.SNAPSHOTS:
                needed = (Entry.parse(each).record.snapshot.runtime_id for each in found)
                bodies = await store.get([(shard, entries.RUNTIMES + each) for each in needed])
                for record, body in zip(records, bodies, strict=True):
                    record.runtime = body.value if body else b""
                # One without a runtime has just been deleted.
                records = [each for each in records if each.runtime]
            after = found[-1].key if found else ""
            yield records


def _chunks(records: Iterable[pb.StoredRecord]) -> Iterator[list[pb.StoredRecord]]:
    chunk, size = list[pb.StoredRecord](), 0
    for record in records:
        chunk.append(record)
        size += record.ByteSize()
        if len(chunk) == _RECORDS_PER_MESSAGE or size >= _BYTES_PER_MESSAGE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


async def _with_leases(
    store: Store, partition: Partition, namespace: str, records: Sequence[pb.StoredRecord]
) -> pb.StoredRecords:
    now = (await store.changes(partition, None)).now
    deadlines = await store.deadlines(partition, [each.key for each in records])
    for record, deadline in zip(records, deadlines, strict=True):
        if deadline is not None:
            record.lease.CopyFrom(duration(max(0, deadline - now)))
    return pb.StoredRecords(format=base.FORMAT, namespace=namespace, records=records)
