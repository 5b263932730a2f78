"""The fleet's records as immutable values, which take a fraction of their messages' memory.

Repeated fields are sliced before a loop, since protobuf ends each loop with a slow exception.
"""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Final, NamedTuple

from rewarm import v1 as pb
from rewarm._values.times import seconds, set_timestamp
from rewarm.compat import Runtime
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.v1 import records_pb2 as records

DEFAULT_POOL = "default"


@lru_cache(4096, typed=True)
def _intern(value: Hashable) -> Any:
    """Return an equal value that is already in memory, if there is one. Most workers are alike."""
    return value


@lru_cache(4096)
def _label(key: str, value: str) -> tuple[str, str]:
    return _intern(key), _intern(value)


@lru_cache(4096)
def _shared_runtimes(*entries: tuple[str, NamedRuntime]) -> Mapping[str, NamedRuntime]:
    return dict(entries)


class Resources(NamedTuple):
    cpu_millis: int = 0
    memory_bytes: int = 0
    gpu_count: int = 0
    gpu_type: str = ""
    gpu_virtualized: bool = False

    @classmethod
    def from_proto(cls, amounts: pb.Resources | pb.Capacity) -> "Resources":
        return cls(
            amounts.cpu_millis,
            amounts.memory_bytes,
            amounts.gpu_count,
            sys.intern(amounts.gpu_type),
            amounts.gpu_virtualized,
        )

    def fill(self, message: pb.Resources | pb.Capacity) -> None:
        """Fill in an empty message, which then counts as present even if every amount is 0."""
        message.cpu_millis = self.cpu_millis
        message.memory_bytes = self.memory_bytes
        if self.gpu_count or self.gpu_type or self.gpu_virtualized:
            message.gpu_count = self.gpu_count
            message.gpu_type = self.gpu_type
            message.gpu_virtualized = self.gpu_virtualized

    def to_proto(self) -> pb.Resources:
        self.fill(message := pb.Resources())
        return message


def runtimes_of(record: records.WorkerRecord) -> tuple[NamedRuntime, ...]:
    stored = (record.default_runtime, *record.restorable_runtimes[:])
    runtimes: tuple[NamedRuntime, ...] = _intern(tuple(map(NamedRuntime.from_record, stored)))
    return runtimes


# The fields are Final, because a frozen dataclass takes five times as long to build.
@dataclass(slots=True, unsafe_hash=True)
class Worker:
    """A registered worker. Two are equal if replacing one with the other needs no write."""

    id: Final[str]
    runtimes: Final[tuple[NamedRuntime, ...]]
    """The default runtime, then the restorable ones."""
    capacity: Final[Resources]
    max_sandboxes: Final[int]
    pool: Final[str]
    sandbox_class: Final[str]
    labels: Final[tuple[tuple[str, str], ...]]
    address: Final[str]
    machine_id: Final[str]
    instance_id: Final[str]
    superseded: Final[tuple[str, ...]]
    unhealthy_reason: Final[str]
    cold_only_reason: Final[str]
    access_digest: Final[bytes]
    snapshot_store: Final[str]
    snapshot_store_id: Final[str]
    local_store_id: Final[str]
    allowed_paths: Final[tuple[str, ...]]
    capabilities: Final[tuple[str, ...]]
    snapshot_formats: Final[tuple[int, ...]]
    lost_time: Final[float] = 0
    purge_paused: Final[bool] = False
    register_time: Final[float] = field(default=0, compare=False)
    revision: Final[int] = field(default=0, compare=False)

    @property
    def default_runtime(self) -> Runtime:
        return self.runtimes[0].runtime

    @classmethod
    def from_record(cls, worker_id: str, revision: int, record: records.WorkerRecord) -> "Worker":
        capacity, labels = record.capacity, record.labels
        return cls(
            id=worker_id,
            runtimes=runtimes_of(record),
            capacity=_intern(Resources.from_proto(capacity)),
            max_sandboxes=_intern(capacity.max_sandboxes),
            pool=sys.intern(record.pool),
            sandbox_class=sys.intern(record.sandbox_class),
            labels=tuple([_label(key, labels[key]) for key in sorted(labels)]),
            address=record.address,
            machine_id=_intern(record.machine_id),
            instance_id=record.instance_id,
            superseded=tuple(record.superseded_instance_ids[:]),
            unhealthy_reason=record.unhealthy_reason,
            cold_only_reason=sys.intern(record.cold_only_reason),
            access_digest=record.access_digest,
            snapshot_store=sys.intern(record.snapshot_store),
            snapshot_store_id=sys.intern(record.snapshot_store_id),
            local_store_id=record.local_store_id,
            allowed_paths=_intern(tuple(record.allowed_paths[:])),
            capabilities=_intern(tuple(record.capabilities[:])),
            snapshot_formats=_intern(tuple(record.snapshot_formats[:])),
            lost_time=record.lost_time or 0,
            purge_paused=record.purge_paused,
            register_time=record.register_time,
            revision=revision,
        )

    def to_record(self) -> records.WorkerRecord:
        record = records.WorkerRecord(
            pool=self.pool,
            sandbox_class=self.sandbox_class,
            labels=dict(self.labels),
            address=self.address,
            machine_id=self.machine_id,
            instance_id=self.instance_id,
            superseded_instance_ids=self.superseded or None,
            unhealthy_reason=self.unhealthy_reason,
            cold_only_reason=self.cold_only_reason,
            access_digest=self.access_digest,
            snapshot_store=self.snapshot_store,
            snapshot_store_id=self.snapshot_store_id,
            local_store_id=self.local_store_id,
            allowed_paths=self.allowed_paths or None,
            capabilities=self.capabilities or None,
            snapshot_formats=self.snapshot_formats or None,
            lost_time=self.lost_time,
            purge_paused=self.purge_paused,
            register_time=self.register_time,
        )
        self.runtimes[0].fill(record.default_runtime)
        for named in self.runtimes[1:]:
            named.fill(record.restorable_runtimes.add())
        self.capacity.fill(record.capacity)
        record.capacity.max_sandboxes = self.max_sandboxes
        return record


class SnapshotFiles(NamedTuple):
    """What a rewarm-worker needs to read the files of a snapshot that a rewarm-worker took."""

    store: str
    """The snapshot store's URL, or empty for a snapshot that only its holders have."""
    store_id: str
    format: int
    mount_roots: tuple[str, ...] = ()
    has_virtual_gpus: bool = False


class ReportedSandbox(NamedTuple):
    resources: Resources
    runtime_id: str
    since: float
    launch_time: float
    """When the launch was requested, or 0 if that is unknown."""


class Report(NamedTuple):
    """A worker's latest list of its sandboxes."""

    sequence: int
    sandboxes: Mapping[str, ReportedSandbox]
    runtimes: Mapping[str, NamedRuntime]
    withheld: Resources = Resources()
    """The part of its capacity that other workers on its host use."""

    @classmethod
    def from_record(cls, record: records.ReportRecord) -> "Report":
        sandboxes, boxes, stored = {}, record.sandboxes, record.runtimes
        for sandbox_id in boxes:
            box = boxes[sandbox_id]
            resources = _intern(Resources.from_proto(box.resources))
            sandboxes[sandbox_id] = ReportedSandbox(
                resources, sys.intern(box.runtime_id), box.since, box.launch_time or 0
            )
        runtimes = [(key, NamedRuntime.from_record(stored[key])) for key in stored]
        withheld = _intern(Resources.from_proto(record.withheld))
        return cls(record.sequence, sandboxes, _shared_runtimes(*runtimes), withheld)

    def to_record(self) -> records.ReportRecord:
        record = records.ReportRecord(sequence=self.sequence)
        for sandbox_id, sandbox in self.sandboxes.items():
            box = record.sandboxes[sandbox_id]
            resources, box.runtime_id, box.since, box.launch_time = sandbox
            resources.fill(box.resources)
        for key, named in self.runtimes.items():
            named.fill(record.runtimes[key])
        self.withheld.fill(record.withheld)
        return record


NO_REPORT = Report(0, {}, {})


class Reservation(NamedTuple):
    sandbox_id: str
    worker_id: str
    address: str
    runtime_id: str
    cold_reason: str
    """Empty for a warm start."""
    resources: Resources
    snapshot_id: str
    request_digest: bytes
    sandbox_runtime: NamedRuntime
    ttl: float
    create_time: float
    outcome: pb.RestoreOutcome.ValueType = pb.RESTORE_OUTCOME_UNSPECIFIED

    @classmethod
    def from_record(cls, record: records.ReservationRecord) -> "Reservation":
        reservation = record.reservation
        return cls(
            sandbox_id=reservation.sandbox_id,
            worker_id=sys.intern(reservation.worker_id),
            address=sys.intern(reservation.address),
            runtime_id=sys.intern(reservation.runtime_id),
            cold_reason=reservation.cold_reason,
            resources=Resources.from_proto(reservation.resources),
            snapshot_id=reservation.snapshot_id,
            request_digest=record.request_digest,
            sandbox_runtime=NamedRuntime.from_record(record.runtime),
            ttl=record.ttl,
            create_time=seconds(reservation.create_time),
            outcome=record.outcome,
        )

    def fill(self, message: pb.Reservation) -> None:
        """Fill in an empty message. Building one and copying it there would cost twice as much."""
        message.sandbox_id = self.sandbox_id
        message.worker_id = self.worker_id
        message.address = self.address
        message.runtime_id = self.runtime_id
        message.start = pb.START_KIND_COLD if self.cold_reason else pb.START_KIND_WARM
        message.cold_reason = self.cold_reason
        self.resources.fill(message.resources)
        message.snapshot_id = self.snapshot_id
        message.sandbox_runtime_id = self.sandbox_runtime.runtime.id
        if self.create_time:
            set_timestamp(message.create_time, self.create_time)

    def to_proto(self) -> pb.Reservation:
        self.fill(message := pb.Reservation())
        return message

    def to_record(self) -> records.ReservationRecord:
        record = records.ReservationRecord(
            request_digest=self.request_digest, ttl=self.ttl, outcome=self.outcome
        )
        self.fill(record.reservation)
        self.sandbox_runtime.fill(record.runtime)
        return record
