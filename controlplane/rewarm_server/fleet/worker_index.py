"""Indexes workers by id, slot, pool, label and state."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from posixpath import commonpath
from typing import NamedTuple

from pyroaring import BitMap
from sortedcontainers import SortedList

from rewarm import v1 as pb
from rewarm_server.fleet.bitmaps import (
    NO_SLOTS,
    Column,
    Groups,
    Key,
    Slots,
    SparseGroups,
    assign,
    union,
)
from rewarm_server.fleet.model import Worker
from rewarm_server.v1.records_pb2 import MachineRecord


class Status(NamedTuple):
    state: pb.WorkerState.ValueType
    reason: str = ""


READY = Status(pb.WORKER_STATE_READY)
LOST = Status(pb.WORKER_STATE_LOST, "no heartbeat for a whole lease")
LOST_IN_MASS_LOSS = Status(
    pb.WORKER_STATE_LOST,
    f"{LOST.reason}; purging is paused, since much of the fleet fell silent at once",
)


def status_of(worker: Worker, drain: pb.Drain | None, machine: MachineRecord | None) -> Status:
    if worker.lost_time:
        return LOST_IN_MASS_LOSS if worker.purge_paused else LOST
    if drain:
        subject = f"pool {drain.pool} is drained" if drain.pool else "drained"
        return Status(
            pb.WORKER_STATE_DRAINING, f"{subject}: {drain.reason}" if drain.reason else subject
        )
    if worker.unhealthy_reason:
        return Status(pb.WORKER_STATE_UNHEALTHY, worker.unhealthy_reason)
    if machine and machine.machine.unhealthy_reason:
        reported = machine.machine
        if not machine.confined or reported.pool == worker.pool:
            reason = f"machine {reported.machine_id}: {reported.unhealthy_reason}"
            return Status(pb.WORKER_STATE_UNHEALTHY, reason)
    return READY


class WorkerIndex:
    def __init__(self) -> None:
        self.slots: dict[str, int] = {}
        self.by_slot: dict[int, Worker] = {}
        self.all_slots = BitMap()
        self.by_pool = Groups[str]()
        self.by_label = SparseGroups[tuple[str, str]]()
        self.by_machine = SparseGroups[str]()
        self.managed = BitMap()
        """The rewarm-workers: those that accept the control plane's calls."""
        self.unmanaged = BitMap()
        """The other workers, which only register and report."""
        self.sharing_a_host = BitMap()
        """The rewarm-workers that have another on their machine, and so share its capacity."""
        self._by_store_url = Groups[str]()
        self._by_store_id = Groups[tuple[str, str]]()
        # None groups the workers of release 0.1, which do not report their allowed paths.
        self._by_allowed_path = Groups[str | None]()
        self.by_capability = Groups[str]()
        self.by_snapshot_format = Groups[int]()
        self.by_state = Groups[int]()
        self.by_status = Groups[Status]()
        self._statuses = Column(READY)
        # Slots are reused, so that the bitmaps stay dense.
        self._free_slots: list[int] = []
        # This holds each pool's worker ids, and the whole fleet's under "".
        self._sorted_ids: defaultdict[str, SortedList[str]] = defaultdict(SortedList)

    def __len__(self) -> int:
        return len(self.slots)

    def get(self, worker_id: str) -> Worker | None:
        slot = self.slots.get(worker_id)
        return None if slot is None else self.by_slot[slot]

    def status(self, worker_id: str) -> Status:
        return self._statuses[self.slots[worker_id]]

    @property
    def ready(self) -> Slots:
        return self.by_state.get(pb.WORKER_STATE_READY, NO_SLOTS)

    @property
    def lost(self) -> Slots:
        return self.by_state.get(pb.WORKER_STATE_LOST, NO_SLOTS)

    def slots_of(self, worker_ids: Iterable[str]) -> BitMap:
        """Return the slots of these workers, skipping any that is not registered."""
        return BitMap([self.slots[name] for name in worker_ids if name in self.slots])

    def with_snapshot_store(self, url: str, store_id: str) -> Slots:
        """Return the workers with this snapshot store. If either id is empty, compare only URLs."""
        if not (url and store_id):
            return self._by_store_url.of(url)
        return self._by_store_id.of((url, store_id)) | self._by_store_id.of((url, ""))

    def allowing_mount(self, folder: str) -> Slots:
        """Return the rewarm-workers that may let a sandbox mount this folder or a path in it."""
        return union(
            slots
            for path, slots in self._by_allowed_path.items()
            if path is None or commonpath(["/" + path, "/" + folder]) in (path, folder)
        )

    def current_holders(self, worker_ids: Iterable[str], local_store_id: str) -> Slots:
        """Return those of a snapshot's holders that still have the folder with its files."""
        slots = self.slots_of(worker_ids)
        if not local_store_id:
            return slots
        return self.slots_of(
            w.id for w in self.in_slots(slots) if w.local_store_id in ("", local_store_id)
        )

    def drained_by(self, drain: pb.Drain) -> BitMap:
        return self.slots_of([drain.worker_id]) | self.by_pool.of(drain.pool)

    def copy_statuses(self) -> Iterator[tuple[Worker, Status]]:
        """Return a copy of every worker and its status, unaffected by later changes."""
        # A stalled watch keeps this copy, and dicts would take six times the memory of lists.
        statuses = list(map(self._statuses.__getitem__, self.by_slot))
        return zip(list(self.by_slot.values()), statuses, strict=True)

    def in_slots(self, slots: Slots) -> Iterator[Worker]:
        return (self.by_slot[slot] for slot in slots)

    def sample_ids(self, slots: Slots, limit: int = 5) -> list[str]:
        return sorted(worker.id for worker in islice(self.in_slots(slots), limit))

    def choose_random(self, slots: Slots, limit: int) -> list[Worker]:
        """Return up to `limit` of these workers, in random order."""
        chosen = random.sample(range(len(slots)), min(len(slots), limit))
        return [self.by_slot[slots[index]] for index in chosen]

    def in_order(self, pool: str = "", after: str = "") -> Iterator[Worker]:
        if pool in self._sorted_ids:
            for worker_id in self._sorted_ids[pool].irange(after, inclusive=(False, True)):
                yield self.by_slot[self.slots[worker_id]]

    def put(self, worker: Worker, status: Status) -> int:
        if (old := self.get(worker.id)) is None:
            self.slots[worker.id] = self._free_slots.pop() if self._free_slots else len(self)
        slot = self.slots[worker.id]
        self.by_slot[slot] = worker
        self._regroup(slot, worker.id, old, worker)
        self._set_status(slot, self._statuses[slot] if old else None, status)
        return slot

    def remove(self, worker: Worker) -> int:
        slot = self.slots.pop(worker.id)
        del self.by_slot[slot]
        self._regroup(slot, worker.id, worker, None)
        self._set_status(slot, self._statuses[slot], None)
        self._free_slots.append(slot)
        return slot

    def _regroup(self, slot: int, worker_id: str, old: Worker | None, new: Worker | None) -> None:
        assign(self.all_slots, slot, new is not None)
        for label in old.labels if old else ():
            self.by_label.discard(label, slot)
        for label in new.labels if new else ():
            self.by_label.add(label, slot)
        self._regroup_managed(slot, old, new)
        self._regroup_machine(slot, old, new)
        if old and new and old.pool == new.pool:
            return
        self.by_pool.switch(slot, old.pool if old else "", new.pool if new else "")
        for pool in (old.pool, "") if old else ():
            self._sorted_ids[pool].remove(worker_id)
            if not self._sorted_ids[pool]:
                del self._sorted_ids[pool]
        for pool in (new.pool, "") if new else ():
            self._sorted_ids[pool].add(worker_id)

    def _regroup_managed(self, slot: int, old: Worker | None, new: Worker | None) -> None:
        """Update the groups that only rewarm-workers are in."""
        before = [old] if old and old.access_digest else []
        after = [new] if new and new.access_digest else []
        assign(self.managed, slot, bool(after))
        assign(self.unmanaged, slot, bool(new and not after))
        if not (before or after):
            return

        def move(groups: Groups[Key], keys_of: Callable[[Worker], Iterable[Key]]) -> None:
            groups.move(slot, chain(*map(keys_of, before)), chain(*map(keys_of, after)))

        move(self._by_store_url, lambda w: filter(None, [w.snapshot_store]))
        move(self._by_store_id, lambda w: [(w.snapshot_store, w.snapshot_store_id)])
        move(self._by_allowed_path, lambda w: w.allowed_paths if w.local_store_id else [None])
        move(self.by_capability, lambda w: w.capabilities)
        move(self.by_snapshot_format, lambda w: w.snapshot_formats or [1])

    def _regroup_machine(self, slot: int, old: Worker | None, new: Worker | None) -> None:
        if old and old.machine_id:
            self.by_machine.discard(old.machine_id, slot)
        if new and new.machine_id:
            self.by_machine.add(new.machine_id, slot)
        self.sharing_a_host.discard(slot)
        for worker in (old, new):
            if worker and worker.access_digest:
                slots = self.by_machine.of(worker.machine_id) & self.managed
                if len(slots) > 1:
                    self.sharing_a_host |= slots
                else:
                    self.sharing_a_host -= slots

    def _set_status(self, slot: int, old: Status | None, status: Status | None) -> None:
        self.by_status.switch(slot, old, status)
        self.by_state.switch(slot, old.state if old else None, status.state if status else None)
        self._statuses.replace(slot, status or READY)
