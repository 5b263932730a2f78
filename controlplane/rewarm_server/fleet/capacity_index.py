"""Free capacity: the total less reservations and reported sandboxes, each sandbox counted once."""

from typing import NamedTuple

from pyroaring import BitMap

from rewarm_server.fleet.bitmaps import BitSlicedIndex, Groups, assign
from rewarm_server.fleet.model import Resources, Worker


class Usage(NamedTuple):
    cpu_millis: int = 0
    memory_bytes: int = 0
    gpu_count: int = 0
    sandboxes: int = 0

    @classmethod
    def of(cls, *claims: Resources) -> "Usage":
        """Return one sandbox's usage: the larger of its reservation and its report."""
        cpu = memory = gpus = 0
        for claim in claims:
            cpu = max(cpu, claim.cpu_millis)
            memory = max(memory, claim.memory_bytes)
            gpus = max(gpus, 0 if claim.gpu_virtualized else claim.gpu_count)
        return cls(cpu, memory, gpus, 1 if claims else 0)


_NO_USAGE = Usage()
# Withheld capacity is counted like a sandbox, under a name that is not a valid id.
_WITHHELD = ""


def gpu_model(gpu_type: str) -> str:
    return gpu_type.strip().lower()


class CapacityIndex:
    def __init__(self) -> None:
        self.cpu_millis = BitSlicedIndex()
        self.memory_bytes = BitSlicedIndex()
        self.gpu_count = BitSlicedIndex()
        self.with_free_slot = BitMap()
        self.virtual_gpus = BitMap()
        self.by_gpu_model = Groups[str]()
        # Keyed by worker id and not by slot, since a worker's sandboxes can be loaded before it.
        self._sandboxes: dict[str, dict[str, Usage]] = {}
        self._used: dict[str, Usage] = {}

    def sandbox_ids(self, worker_id: str) -> list[str]:
        return [name for name in self._sandboxes.get(worker_id, ()) if name != _WITHHELD]

    def used(self, worker_id: str) -> Usage:
        return self._used.get(worker_id, _NO_USAGE)

    def free(self, worker: Worker) -> Resources:
        capacity, used = worker.capacity, self.used(worker.id)
        return Resources(
            max(0, capacity.cpu_millis - used.cpu_millis),
            max(0, capacity.memory_bytes - used.memory_bytes),
            max(0, capacity.gpu_count - used.gpu_count),
            capacity.gpu_type,
            capacity.gpu_virtualized,
        )

    def set_usage(self, worker_id: str, sandbox_id: str, usage: Usage) -> None:
        """Set one sandbox's usage. Call `refresh` afterwards."""
        sandboxes = self._sandboxes.setdefault(worker_id, {})
        old = sandboxes.pop(sandbox_id, _NO_USAGE)
        if usage != _NO_USAGE:
            sandboxes[sandbox_id] = usage
        amounts = zip(self.used(worker_id), old, usage, strict=True)
        self._used[worker_id] = Usage(*[total - before + after for total, before, after in amounts])
        if not sandboxes:
            del self._sandboxes[worker_id], self._used[worker_id]

    def set_withheld(self, worker_id: str, amounts: Resources) -> None:
        """Set what other workers on the same host use. Call `refresh` afterwards."""
        self.set_usage(worker_id, _WITHHELD, Usage(*amounts[:3]))

    def move(self, slot: int, old: Worker | None, new: Worker | None) -> None:
        before, after = ([gpu_model(w.capacity.gpu_type)] if w else [] for w in (old, new))
        self.by_gpu_model.move(slot, before, after)
        assign(self.virtual_gpus, slot, bool(new and new.capacity.gpu_virtualized))
        self.refresh(slot, new)

    def refresh(self, slot: int, worker: Worker | None) -> None:
        free = self.free(worker) if worker else Resources()
        self.cpu_millis.set(slot, free.cpu_millis)
        self.memory_bytes.set(slot, free.memory_bytes)
        self.gpu_count.set(slot, free.gpu_count)
        full = worker is None or 0 < worker.max_sandboxes <= self.used(worker.id).sandboxes
        assign(self.with_free_slot, slot, not full)
