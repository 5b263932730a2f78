"""The view of a namespace's fleet partition: every record, and the indexes over them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from pyroaring import BitMap
from sortedcontainers import SortedDict

from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm.errors import NotFound
from rewarm_server.fleet import keys
from rewarm_server.fleet.bitmaps import Slots, assign, toggle_member
from rewarm_server.fleet.candidates import Candidates
from rewarm_server.fleet.capacity_index import CapacityIndex
from rewarm_server.fleet.feed import Change, Feed, SandboxFeed
from rewarm_server.fleet.history import History
from rewarm_server.fleet.launch_ids import LaunchIds
from rewarm_server.fleet.model import NO_REPORT, Report, Reservation, Worker, runtimes_of
from rewarm_server.fleet.runtime_index import RuntimeIndex
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.fleet.standbys import StandbyIndex
from rewarm_server.fleet.tables import SandboxRecords, StopRecords
from rewarm_server.fleet.templates import PrefetchIndex, TemplateTable
from rewarm_server.fleet.thunder_records import ThunderRecords
from rewarm_server.fleet.worker_index import Status, WorkerIndex, status_of
from rewarm_server.fleet.zone_index import ThunderNaming, ZoneIndex
from rewarm_server.store.edit import Edit
from rewarm_server.v1 import records_pb2 as records

T = TypeVar("T")

# One or two failures can be caused by a bad snapshot.
FAILURES_TO_RANK_LAST = 3


def record_gap(now: float) -> Edit:
    """Return an edit that records that the store may have lost writes before `now`."""
    return Edit().put(keys.GAP, repr(now).encode())


class Fleet:
    def __init__(
        self, launch_ids: LaunchIds | None = None, naming: ThunderNaming | None = None
    ) -> None:
        self.launch_ids = launch_ids or LaunchIds()
        self.workers = WorkerIndex()
        self.runtimes = RuntimeIndex()
        self._reports: dict[str, Report] = {}
        self.capacity = CapacityIndex(self.workers, self._reports)
        self.candidates = Candidates(self.runtimes)
        self.history = History()
        self.feed = Feed[Change]()
        self.sandbox_feed = SandboxFeed()
        self.reservations: dict[str, Reservation] = {}
        self.reporters: dict[str, tuple[str, ...]] = {}
        """For each reported sandbox, the workers that report it."""
        self.duplicated: set[str] = set()
        """The sandboxes that more than one worker reports."""
        self.sandboxes = SandboxRecords()
        self.stops = StopRecords()
        self.discards: dict[str, pb.Sandbox] = {}
        """The stopped sandboxes whose snapshots have yet to be deleted, by snapshot id."""
        self.templates = TemplateTable()
        self.prefetches = PrefetchIndex()
        self.standbys = StandbyIndex()
        self.indexed: dict[str, float] = {}
        self.gap_time = 0.0
        self.departed: dict[str, tuple[NamedRuntime, ...]] = {}
        self.failures: dict[str, records.FailureRecord] = {}
        self.failing = BitMap()
        self.drains: SortedDict[str, pb.Drain] = SortedDict()
        self.evacuations: dict[str, pb.Drain] = {}
        """The drains that evacuate."""
        self.pools: dict[str, pb.Pool] = {}
        self.machines: SortedDict[str, records.MachineRecord] = SortedDict()
        self.thunder = ThunderRecords()
        self.meters: dict[str, records.MeterRecord] = {}
        """The meters, by key. Copy one before changing it."""
        self.blocks_change_time = 0.0
        self.leader = ""
        self._zones = ZoneIndex(naming) if naming else None

    @property
    def zones(self) -> ZoneIndex | None:
        """The use of Thunder's zones, or None if the server has no Thunder."""
        if self._zones:
            self._zones.sync(self)
        return self._zones

    def worker(self, worker_id: str) -> Worker:
        if worker := self.workers.get(worker_id):
            return worker
        raise NotFound("WORKER_NOT_FOUND", f'worker "{worker_id}" is not registered')

    def pool_members(self, pool: str) -> Slots:
        if members := self.workers.by_pool.of(pool):
            return members
        raise NotFound("POOL_NOT_FOUND", f'pool "{pool}" has no workers')

    def report(self, worker_id: str) -> Report:
        return self._reports.get(worker_id, NO_REPORT)

    def reservation_on(self, worker_id: str, sandbox_id: str) -> Reservation | None:
        reservation = self.reservations.get(sandbox_id)
        return reservation if reservation and reservation.worker_id == worker_id else None

    def is_retired(self, runtime_id: str) -> bool:
        """Return whether a worker's runtime is retired. For a stamp, use `runtimes.is_retired`."""
        retirements = self.runtimes.retirements
        return bool(retirements) and self.runtimes.find_build(runtime_id) in retirements

    def runtimes_in_use(self) -> set[Runtime]:
        """Return the runtimes that reported sandboxes run under."""
        reports = self._reports.values()
        return {named.runtime for report in reports for named in report.runtimes.values()}

    @contextmanager
    def what_if(self) -> Iterator[Callable[[Reservation], None]]:
        """Yield a function that adds a reservation until the block ends. Never `await` in it."""
        replaced: dict[str, Reservation | None] = {}

        def assume(reservation: Reservation) -> None:
            sandbox_id = reservation.sandbox_id
            replaced.setdefault(sandbox_id, self.reservations.get(sandbox_id))
            self._put_reservation(sandbox_id, reservation)

        try:
            yield assume
        finally:
            for sandbox_id, old in replaced.items():
                self._put_reservation(sandbox_id, old)

    def retire(self) -> None:
        self.feed.close()
        self.sandbox_feed.close()

    def end_commit(self) -> None:
        self.sandbox_feed.end_commit()
        if self._zones:
            self._zones.sync(self)

    def apply(self, key: str, revision: int, value: bytes | None) -> None:  # noqa: C901
        table, name = keys.split(key)
        match table:
            case keys.RESERVATIONS:
                self._set_reservation(name, value)
            case keys.WORKERS:
                self._set_worker(name, revision, value)
            case keys.REPORTS:
                self._set_report(name, value)
            case keys.SANDBOXES:
                self.sandbox_feed.will_change([name])
                self.sandboxes.set(name, value)
            case keys.STOPS:
                self.stops.set(key, value)
            case keys.DISCARDS:
                _set(self.discards, name, pb.Sandbox.FromString(value) if value else None)
            case keys.TEMPLATES:
                self.templates.set(name, value)
            case keys.UNUSED:
                _set(self.templates.unused, name, float(value) if value else None)
            case keys.PREFETCHES:
                self.templates.clear_choices(self.prefetches.set(name, value, self.workers))
            case keys.STANDBYS:
                self.standbys.set(name, value)
            case keys.INDEXED:
                _set(self.indexed, key, float(value) if value else None)
            case keys.GAP:
                self.gap_time = float(value or 0)
            case keys.DEPARTED:
                departed = runtimes_of(records.WorkerRecord.FromString(value)) if value else None
                _set(self.departed, key, departed)
            case keys.FAILURES:
                self._set_failures(name, value)
            case keys.EVENTS:
                self.history.set(name, pb.Event.FromString(value) if value else None)
            case keys.DRAINS:
                self._set_drain(key, value)
            case keys.POOLS:
                _set(self.pools, name, pb.Pool.FromString(value) if value else None)
                if self._zones:
                    self._zones.on_zones_change()
            case keys.MACHINES:
                self._set_machine(name, value)
            case (
                keys.ENROLLMENTS
                | keys.REVOCATIONS
                | keys.ZONES
                | keys.INVENTORY
                | keys.MACHINE_DRAINS
            ):
                self._set_thunder_record(key, value)
            case keys.METERS:
                _set(self.meters, key, records.MeterRecord.FromString(value) if value else None)
            case keys.BLOCKS:
                record = records.BlocksRecord.FromString(value or b"")
                # A record of format 1 has no time. It gets 1, to count as later than no record.
                self.blocks_change_time = record.change_time or float(bool(value))
                self.runtimes.set_blocks(record.blocks, record.retirements)
                self.templates.choices.clear()
            case keys.LEADER:
                self.leader = (value or b"").decode()

    def _set_worker(self, worker_id: str, revision: int, value: bytes | None) -> None:
        old, new = self.workers.get(worker_id), None
        if value:
            new = Worker.from_record(worker_id, revision, records.WorkerRecord.FromString(value))
        if (old and old.lost_time) or (new and new.lost_time):
            self.sandbox_feed.will_change(self.capacity.sandbox_ids(worker_id))
        if new:
            slot = self._put_worker(new, self._status(new))
        elif old:
            self.feed.publish(Change(old, self.workers.status(worker_id), deleted=True))
            slot = self.workers.remove(old)
            self.templates.choices.clear()
        else:
            return
        self.runtimes.move(slot, old, new)
        self.capacity.move(slot, old, new)
        self.candidates.set(slot, new)
        self.prefetches.move(slot, old, new)
        if self._zones:
            self._zones.on_worker_change(slot, self.capacity.sandbox_ids(worker_id))
        assign(self.failing, slot, new is not None and self._keeps_failing(worker_id))

    def _status(self, worker: Worker) -> Status:
        own, pool = keys.drain(worker_id=worker.id), keys.drain(pool=worker.pool)
        drain = self.drains.get(own) or self.drains.get(pool)
        return status_of(worker, drain, self.machines.get(worker.machine_id))

    def _put_worker(self, worker: Worker, status: Status) -> int:
        self.feed.publish(Change(worker, status))
        self.templates.choices.clear()
        return self.workers.put(worker, status)

    def _set_drain(self, key: str, value: bytes | None) -> None:
        drain = self.drains.pop(key, None)
        if value:
            drain = self.drains[key] = pb.Drain.FromString(value)
        _set(self.evacuations, key, drain if value and drain and drain.evacuate else None)
        if drain:
            self._update_statuses(self.workers.drained_by(drain))

    def _set_machine(self, machine_id: str, value: bytes | None) -> None:
        self.machines.pop(machine_id, None)
        if value:
            self.machines[machine_id] = records.MachineRecord.FromString(value)
        self._update_statuses(self.workers.by_machine.of(machine_id))

    def _set_thunder_record(self, key: str, value: bytes | None) -> None:
        client_prefix = keys.ENROLLMENTS + "sandbox/"
        sandbox_id = key.removeprefix(client_prefix) if key.startswith(client_prefix) else ""
        self.sandbox_feed.will_change([sandbox_id] if sandbox_id else [])
        self.thunder.apply(key, value)
        if not self._zones:
            return
        if sandbox_id:
            self._zones.on_sandbox_change(sandbox_id)
        elif key.startswith(keys.ZONES):
            self._zones.on_zones_change()
        elif key.startswith((keys.INVENTORY, keys.MACHINE_DRAINS)):
            self._zones.capacity_cache.clear()

    def _update_statuses(self, slots: Slots) -> None:
        for worker in list(self.workers.in_slots(slots)):
            if (status := self._status(worker)) != self.workers.status(worker.id):
                self._put_worker(worker, status)

    def _set_reservation(self, sandbox_id: str, value: bytes | None) -> None:
        self.sandbox_feed.will_change([sandbox_id])
        record = records.ReservationRecord.FromString(value) if value else None
        self._put_reservation(sandbox_id, Reservation.from_record(record) if record else None)

    def _put_reservation(self, sandbox_id: str, new: Reservation | None) -> None:
        if old := self.reservations.pop(sandbox_id, None):
            self.capacity.release(old.worker_id, sandbox_id)
        if new:
            self.reservations[sandbox_id] = new
            self.capacity.reserve(new.worker_id, sandbox_id, new.resources)
        if self._zones:
            has_gpus = bool(new and new.resources.gpu_virtualized)
            self._zones.on_sandbox_change(sandbox_id, has_gpus=has_gpus)

    def _set_report(self, worker_id: str, value: bytes | None) -> None:
        report = Report.from_record(records.ReportRecord.FromString(value)) if value else NO_REPORT
        before, after = self.report(worker_id).sandboxes, report.sandboxes
        added_or_removed = before.keys() ^ after.keys()
        self.sandbox_feed.will_change(added_or_removed)
        _set(self._reports, worker_id, report if value else None)
        for sandbox_id in added_or_removed:
            toggle_member(self.reporters, sandbox_id, worker_id)
            self.duplicated.discard(sandbox_id)
            if len(self.reporters.get(sandbox_id, ())) > 1:
                self.duplicated.add(sandbox_id)
        if worker := self.workers.get(worker_id):
            self.capacity.recount(worker)
        if self._zones:
            for sandbox_id, sandbox in before.items() ^ after.items():
                has_gpus = sandbox.resources.gpu_virtualized
                self._zones.on_sandbox_change(sandbox_id, has_gpus=has_gpus)

    def _set_failures(self, worker_id: str, value: bytes | None) -> None:
        self.failures.pop(worker_id, None)
        if value:
            self.failures[worker_id] = records.FailureRecord.FromString(value)
        if worker_id in self.workers.slots:
            assign(self.failing, self.workers.slots[worker_id], self._keeps_failing(worker_id))

    def _keeps_failing(self, worker_id: str) -> bool:
        failures = self.failures.get(worker_id)
        return failures is not None and failures.count >= FAILURES_TO_RANK_LAST


def _set(table: dict[str, T], key: str, value: T | None) -> None:
    table.pop(key, None)
    if value is not None:
        table[key] = value
