"""Exports every durable record, in an order in which they can be imported."""

import secrets
from collections.abc import AsyncIterator, Iterable, Iterator

from rewarm import v1 as pb
from rewarm._values.times import duration
from rewarm_server.access.directory import DEFAULT_NAMESPACE, EXPORTS, NAMESPACES, SYSTEM
from rewarm_server.fleet import keys
from rewarm_server.snapshots import catalog, entries
from rewarm_server.store.base import FORMAT, Partition, Store, Transaction
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder import usage_history

_RECORDS_PER_MESSAGE = 500
_BYTES_PER_MESSAGE = 2**20
_MARKER_TTL = 365 * 86_400
# These records only coordinate the servers of one store, or are asked for again at once.
_NOT_EXPORTED = (keys.LEADER, keys.MARKS, keys.TURNS, keys.INDEXED, keys.GAP, keys.STANDBYS)


class RawView(dict[str, bytes]):
    """A view that keeps records as they are."""

    def apply(self, key: str, revision: int, value: bytes | None) -> None:
        self.pop(key, None)
        if value is not None:
            self[key] = value

    def end_commit(self) -> None:
        """Do nothing, since no state here is derived from several records."""

    def retire(self) -> None:
        """Do nothing: the view is read once and never watched."""


async def export_records(store: Store, only: str) -> AsyncIterator[pb.StoredRecords]:
    """Yield all records, then a marker. A store that has the marker has had the whole export."""
    export_id = secrets.token_hex(16)
    async for partition, namespace, records in _sections(store, only):
        for chunk in _chunks(records):
            await _add_leases(store, partition, chunk)
            yield pb.StoredRecords(
                format=FORMAT, namespace=namespace, records=chunk, export_id=export_id
            )
    key = EXPORTS + export_id
    write = Transaction(writes={key: b""}, leases={key: _MARKER_TTL}, is_essential=True)
    await store.commit(SYSTEM, [write])
    marker = pb.StoredRecord(key=key, lease=duration(_MARKER_TTL))
    yield pb.StoredRecords(format=FORMAT, records=[marker], export_id=export_id)


async def _sections(
    store: Store, only: str
) -> AsyncIterator[tuple[Partition, str, Iterable[pb.StoredRecord]]]:
    system = await Mirror(store, SYSTEM, RawView, stale_after=0).latest()
    names = {key.removeprefix(NAMESPACES) for key in system if key.startswith(NAMESPACES)}
    for name in [only] if only else sorted({DEFAULT_NAMESPACE, *names}):
        partition = keys.partition(name)
        fleet = await Mirror(store, partition, RawView, stale_after=0).latest()
        # Reverse order puts workers before their reservations and reports.
        kept = (key for key in sorted(fleet, reverse=True) if not key.startswith(_NOT_EXPORTED))
        yield partition, name, (pb.StoredRecord(key=key, value=fleet[key]) for key in kept)
        async for page in usage_history.scan(store, name):
            spans = (pb.StoredRecord(key=row.key, value=row.value) for row in page)
            yield usage_history.partition(name), name, spans
        for shard in catalog.shards(name):
            async for records in _snapshot_pages(store, shard):
                yield shard, name, records
    # Reverse order puts the markers of earlier exports last.
    kept = (key for key in sorted(system, reverse=True) if only in ("", key.split("/")[1]))
    yield SYSTEM, "", (pb.StoredRecord(key=key, value=system[key]) for key in kept)


async def _snapshot_pages(store: Store, shard: Partition) -> AsyncIterator[list[pb.StoredRecord]]:
    """Yield a shard's garbage and snapshots. The import rebuilds their indexes and counts."""
    for prefix in (entries.GARBAGE, entries.SNAPSHOTS):
        after, more = "", True
        while more:
            page, more = await store.scan(shard, prefix, after, _RECORDS_PER_MESSAGE)
            records = [pb.StoredRecord(key=row.key, value=row.value) for row in page]
            if page and prefix == entries.SNAPSHOTS:
                runtime_ids = (entries.Entry.parse(row).record.snapshot.runtime_id for row in page)
                bodies = await store.get([(shard, entries.RUNTIMES + id_) for id_ in runtime_ids])
                for record, body in zip(records, bodies, strict=True):
                    record.runtime = body.value if body else b""
                # A snapshot without a runtime was deleted after the scan.
                records = [record for record in records if record.runtime]
            after = page[-1].key if page else ""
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


async def _add_leases(store: Store, partition: Partition, records: list[pb.StoredRecord]) -> None:
    now = (await store.changes(partition, None)).now
    deadlines = await store.deadlines(partition, [record.key for record in records])
    for record, deadline in zip(records, deadlines, strict=True):
        if deadline is not None:
            record.lease.CopyFrom(duration(max(0, deadline - now)))
