"""From exported records to the transactions that add them."""

from collections import defaultdict

from google.protobuf.message import DecodeError

from rewarm import v1 as pb
from rewarm._values.times import seconds
from rewarm.errors import FailedPrecondition, InvalidArgument
from rewarm_server.access.directory import EXPORTS, REVOKED, SYSTEM, TOKENS, Directory
from rewarm_server.fleet import keys, runtimes
from rewarm_server.fleet.state import Fleet
from rewarm_server.snapshots import catalog, entries
from rewarm_server.store import base
from rewarm_server.store.base import Partition, Transaction
from rewarm_server.v1.records_pb2 import GarbageRecord, SnapshotRecord

# The time that the move takes counts against no worker and no reservation.
GRACE_SECONDS = 120
# Only a lease ends these. An export has none for one that was deleted while it ran.
_LEASED = (
    *(keys.WORKERS, keys.MACHINES, keys.RESERVATIONS, keys.SANDBOXES, keys.STOPS),
    *(keys.DEPARTED, keys.FAILURES, entries.GARBAGE, EXPORTS),
)


def transactions(given: pb.StoredRecords, now: float) -> dict[Partition, list[Transaction]]:
    """Each record is read first, since one that replicas cannot load would stop them all."""
    if given.format > base.FORMAT:
        fault = f"the export has format {given.format}, and this server reads up to {base.FORMAT}"
        raise FailedPrecondition("FORMAT_TOO_NEW", f"{fault}: upgrade Rewarm")
    by_partition = defaultdict[Partition, list[Transaction]](list)
    shards, view = catalog.shards(given.namespace), Fleet() if given.namespace else Directory()
    for index, record in enumerate(given.records):
        is_leased = record.HasField("lease") or record.key.startswith(_LEASED)
        lease = max(seconds(record.lease), GRACE_SECONDS) if is_leased else None
        key, partition = record.key, keys.partition(given.namespace) if given.namespace else SYSTEM
        transaction = Transaction({key: 0}, writes={key: record.value}, leases={key: lease})
        if partition == SYSTEM:
            _uphold_revocation(transaction, key)
        try:
            if given.namespace and key.startswith((entries.SNAPSHOTS, entries.GARBAGE)):
                partition = shards[catalog.shard_number(key.split("/")[1])]
                if key.startswith(entries.SNAPSHOTS):
                    transaction = _snapshot(given.namespace, record, now)
                else:
                    GarbageRecord.FromString(record.value)
            else:
                view.apply(key, 1, record.value)
        except (DecodeError, ValueError, LookupError):
            raise InvalidArgument.of([(f"records.records[{index}]", "is damaged")]) from None
        by_partition[partition].append(transaction)
    return by_partition


def _uphold_revocation(transaction: Transaction, key: str) -> None:
    """Let a revocation win over its token, whichever of them the store gets first."""
    if key.startswith(TOKENS):
        transaction.expect[REVOKED + key.removeprefix(TOKENS)] = 0
    elif key.startswith(REVOKED):
        transaction.writes[TOKENS + key.removeprefix(REVOKED)] = None


def _snapshot(namespace: str, exported: pb.StoredRecord, now: float) -> Transaction:
    record, runtime = SnapshotRecord.FromString(exported.value), runtimes.decode(exported.runtime)
    snapshot = record.snapshot
    if (entries.SNAPSHOTS + snapshot.snapshot_id, snapshot.runtime_id) != (
        exported.key,
        runtime.id,
    ):
        raise ValueError
    ttl = max(seconds(snapshot.expire_time) - now, 0.001) if snapshot.HasField("expire_time") else 0
    return entries.creation(namespace, record, runtime, ttl)
