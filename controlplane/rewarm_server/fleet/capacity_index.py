"""Free capacity: the total less reservations and reported sandboxes, each sandbox counted once."""

from collections.abc import Mapping
from typing import NamedTuple

from pyroaring import BitMap

from rewarm_server.fleet.bitmaps import BitSlicedIndex, Column, Groups, assign
from rewarm_server.fleet.model import NO_REPORT, Report, Resources, Worker
from rewarm_server.fleet.worker_index import WorkerIndex


class Usage(NamedTuple):
    cpu_millis: int = 0
    memory_bytes: int = 0
    gpu_count: int = 0
    sandboxes: int = 0

    @classmethod
    def of(cls, claim: Resources) -> "Usage":
        """Return one sandbox's usage. Virtual GPUs use nothing of its worker."""
        cpu, memory, gpus, _, is_virtual = claim
        return cls(cpu, memory, 0 if is_virtual else gpus, 1)


def gpu_model(gpu_type: str) -> str:
    return gpu_type.strip().lower()


class CapacityIndex:
    def __init__(self, workers: WorkerIndex, reports: Mapping[str, Report]) -> None:
        self._workers, self._reports = workers, reports
        # These hold what is left, which is negative on a worker that runs more than it offers.
        self.cpu_millis = BitSlicedIndex()
        self.memory_bytes = BitSlicedIndex()
        self.gpu_count = BitSlicedIndex()
        self.with_free_slot = BitMap()
        self.virtual_gpus = BitMap()
        self.by_gpu_model = Groups[str]()
        self._sandbox_counts = Column(0)
        # Keyed by worker id and not by slot, since a reservation can be loaded before its worker.
        self._reserved: dict[str, dict[str, Resources]] = {}

    def sandbox_ids(self, worker_id: str) -> list[str]:
        reported = self._reports.get(worker_id, NO_REPORT).sandboxes
        return sorted({*reported, *self._reserved.get(worker_id, ())})

    def sandbox_count(self, worker: Worker) -> int:
        return self._sandbox_counts[self._workers.slots[worker.id]]

    def free(self, worker: Worker) -> Resources:
        slot, capacity = self._workers.slots[worker.id], worker.capacity
        return Resources(
            max(0, self.cpu_millis.values[slot]),
            max(0, self.memory_bytes.values[slot]),
            max(0, self.gpu_count.values[slot]),
            capacity.gpu_type,
            capacity.gpu_virtualized,
        )

    def reserve(self, worker_id: str, sandbox_id: str, resources: Resources) -> None:
        self._reserved.setdefault(worker_id, {})[sandbox_id] = resources
        self._take(worker_id, sandbox_id, resources, 1)

    def release(self, worker_id: str, sandbox_id: str) -> None:
        self._take(worker_id, sandbox_id, self._reserved[worker_id].pop(sandbox_id), -1)
        if not self._reserved[worker_id]:
            del self._reserved[worker_id]

    def move(self, slot: int, old: Worker | None, new: Worker | None) -> None:
        if old:
            self.by_gpu_model.discard(gpu_model(old.capacity.gpu_type), slot)
        if new:
            self.by_gpu_model.add(gpu_model(new.capacity.gpu_type), slot)
            self.recount(new)
        else:
            self._set(slot, 0, 0, 0, 0)
            self.with_free_slot.discard(slot)
        assign(self.virtual_gpus, slot, bool(new and new.capacity.gpu_virtualized))

    def recount(self, worker: Worker) -> None:
        """Count a worker's free capacity afresh, because it or its report has changed."""
        report, capacity = self._reports.get(worker.id, NO_REPORT), worker.capacity
        usages = [Usage.of(sandbox.resources) for sandbox in report.sandboxes.values()]
        if reserved := self._reserved.get(worker.id):
            usages += [_beyond_report(report, *entry) for entry in reserved.items()]
        cpu, memory, gpus, count = *report.withheld[:3], 0
        for usage in usages:
            cpu += usage.cpu_millis
            memory += usage.memory_bytes
            gpus += usage.gpu_count
            count += usage.sandboxes
        self._set(
            self._workers.slots[worker.id],
            capacity.cpu_millis - cpu,
            capacity.memory_bytes - memory,
            capacity.gpu_count - gpus,
            count,
            worker.max_sandboxes,
        )

    def _take(self, worker_id: str, sandbox_id: str, resources: Resources, sign: int) -> None:
        if (slot := self._workers.slots.get(worker_id)) is None:
            return
        report = self._reports.get(worker_id, NO_REPORT)
        cpu, memory, gpus, count = _beyond_report(report, sandbox_id, resources)
        self._set(
            slot,
            self.cpu_millis.values[slot] - sign * cpu,
            self.memory_bytes.values[slot] - sign * memory,
            self.gpu_count.values[slot] - sign * gpus,
            self._sandbox_counts[slot] + sign * count,
            self._workers.by_slot[slot].max_sandboxes,
        )

    def _set(self, slot: int, cpu: int, memory: int, gpus: int, count: int, limit: int = 0) -> None:
        self.cpu_millis.set(slot, cpu)
        self.memory_bytes.set(slot, memory)
        self.gpu_count.set(slot, gpus)
        self._sandbox_counts.replace(slot, count)
        assign(self.with_free_slot, slot, not 0 < limit <= count)


def _beyond_report(report: Report, sandbox_id: str, reserved: Resources) -> Usage:
    """Return what a reservation uses in addition to its sandbox's entry in the report, if any."""
    if (reported := report.sandboxes.get(sandbox_id)) is None:
        return Usage.of(reserved)
    pairs = zip(Usage.of(reserved), Usage.of(reported.resources), strict=True)
    return Usage(*[max(0, ours - theirs) for ours, theirs in pairs])
