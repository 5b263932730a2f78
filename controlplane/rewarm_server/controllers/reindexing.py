"""Reindexes each snapshot store whenever the control plane's store may have lost writes.

A replica that finds a gap in the log, or the store's clock set back, records the time. A snapshot
store is due until it has been read since then.
"""

import time
from functools import partial

from pyroaring import BitMap

from rewarm._host import protocol
from rewarm_server.controllers.attempts import Attempts, Rotation
from rewarm_server.fleet import keys
from rewarm_server.fleet.bitmaps import Slots
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import record_gap
from rewarm_server.operations.context import Namespace
from rewarm_server.operations.reindex import Reindexer
from rewarm_server.store.base import Clock
from rewarm_server.store.edit import Edit
from rewarm_server.time_slicing import TimeSlicer

INTERVAL = 0.25
_MAX_READS, _RETRY_SECONDS = 32, 2.0
# A new worker can take a departed one's slot unnoticed, so all are checked at this interval.
_FULL_CHECK_SECONDS = 60
# The record of a reindex expires, in case its snapshot store is gone. A live one is read again.
_INDEXED_TTL = 30 * 86_400


class ReindexController:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._mirror = namespace.mirror
        self._reads = Attempts(_MAX_READS, _RETRY_SECONDS)
        self._last_tick, self._has_unrecorded_loss = 0.0, False
        self._checked = BitMap()
        self._unchecked = Rotation(self._list_unchecked)
        self._checked_since, self._full_check_due = 0.0, 0.0

    async def check_clock(self, clock: Clock) -> None:
        """Record a gap if the store's clock shows a rollback. Every replica does this."""
        self._has_unrecorded_loss |= clock.may_have_lost_writes(self._last_tick)
        self._last_tick = clock.now
        if self._has_unrecorded_loss:
            gap = record_gap(clock.now).essential()
            self._has_unrecorded_loss = not await self._mirror.submit(gap)

    async def reconcile(self) -> None:
        fleet, slicer = await self._mirror.recent(), TimeSlicer()
        since = fleet.gap_time
        if since != self._checked_since or time.monotonic() >= self._full_check_due:
            self._checked, self._checked_since = BitMap(), since
            self._full_check_due = time.monotonic() + _FULL_CHECK_SECONDS
        if since > self._mirror.now():
            return
        # The order is random, so that one broken worker cannot keep a shared store unread.
        for slot in self._unchecked.take():
            if (worker := fleet.workers.by_slot.get(slot)) and not self._start_reads(worker, since):
                self._checked.add(slot)
            await slicer.pause()

    async def close(self) -> None:
        await self._reads.close()

    def _list_unchecked(self) -> Slots:
        workers = self._mirror.view.workers
        alive = workers.by_capability.of(protocol.HANDOVERS) - workers.lost
        self._checked &= alive
        return alive - self._checked

    def _start_reads(self, worker: Worker, since: float) -> bool:
        """Start reading those of the worker's stores that are due, and return whether any is."""
        stores = {False: keys.indexed("", worker.local_store_id)}
        if worker.snapshot_store:
            stores[True] = keys.indexed(worker.snapshot_store, worker.snapshot_store_id)
        indexed = self._mirror.view.indexed
        due = {is_shared: key for is_shared, key in stores.items() if indexed.get(key, -1) < since}
        for is_shared, key in due.items():
            self._reads.start(key, partial(self._read, worker, key, is_shared))
        return bool(due)

    async def _read(self, worker: Worker, key: str, is_shared: bool) -> None:
        await self._mirror.latest()
        started = repr(self._mirror.now()).encode()
        await Reindexer(self._namespace).read_store(worker, is_shared=is_shared)
        await self._mirror.write(lambda _: Edit().put(key, started).lease(key, _INDEXED_TTL))
