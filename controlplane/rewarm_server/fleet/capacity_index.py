"""Free room: capacity less reservations and reported sandboxes, each sandbox counted once."""

from typing import NamedTuple

from pyroaring import BitMap

from rewarm_server.fleet.bitmaps import Amounts, Groups, assign
from rewarm_server.fleet.model import Resources, Worker


class Usage(NamedTuple):
    cpu_millis: int = 0
    memory_bytes: int = 0
    gpu_count: int = 0
    sandboxes: int = 0

    @classmethod
    def of(cls, *claims: Resources) -> "Usage":
        """What one sandbox takes. Where its reservation and its report differ, the larger."""
        cpu = memory = gpus = 0
        for claim in claims:
            cpu = max(cpu, claim.cpu_millis)
            memory = max(memory, claim.memory_bytes)
            gpus = max(gpus, 0 if claim.gpu_virtualized else claim.gpu_count)
        return cls(cpu, memory, gpus, 1 if claims else 0)


_NOTHING = Usage()
# Counted like a sandbox, under a name that is no id.
_WITHHELD = ""


def gpu_model(gpu_type: str) -> str:
    return gpu_type.strip().lower()


class CapacityIndex:
    def __init__(self) -> None:
        self.cpu_millis = Amounts()
        self.memory_bytes = Amounts()
        self.gpu_count = Amounts()
        self.with_free_slot = BitMap()
        self.virtual_gpus = BitMap()
        self.by_gpu_model = Groups[str]()
        # By worker id, since a load can bring a worker's sandboxes before the worker.
        self._sandboxes: dict[str, dict[str, Usage]] = {}
        self._used: dict[str, Usage] = {}

    def sandbox_ids(self, worker_id: str) -> list[str]:
        return [each for each in self._sandboxes.get(worker_id, ()) if each != _WITHHELD]

    def used(self, worker_id: str) -> Usage:
        return self._used.get(worker_id, _NOTHING)

    def free(self, worker: Worker) -> Resources:
        capacity, used = worker.capacity, self.used(worker.id)
        return Resources(
            max(0, capacity.cpu_millis - used.cpu_millis),
            max(0, capacity.memory_bytes - used.memory_bytes),
            max(0, capacity.gpu_count - used.gpu_count),
            capacity.gpu_type,
            capacity.gpu_virtualized,
        )

    def count(self, worker_id: str, sandbox_id: str, usage: Usage) -> None:
        """Set what one sandbox takes. Follow with `refresh`."""
        sandboxes = self._sandboxes.setdefault(worker_id, {})
        old = sandboxes.pop(sandbox_id, _NOTHING)
        if usage != _NOTHING:
            sandboxes[sandbox_id] = usage
        amounts = zip(self.used(worker_id), old, usage, strict=True)
        self._used[worker_id] = Usage(*[total - before + after for total, before, after in amounts])
        if not sandboxes:
            del self._sandboxes[worker_id], self._used[worker_id]

    def withhold(self, worker_id: str, amounts: Resources) -> None:
        """Set what others on its host take. Follow with `refresh`."""
        self.count(worker_id, _WITHHELD, Usage(*amounts[:3]))

    def move(self, slot: int, old: Worker | None, new: Worker | None) -> None:
        before, after = ([gpu_model(each.capacity.gpu_type)] if each else [] for each in (old, new))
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
