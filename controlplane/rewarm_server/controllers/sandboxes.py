"""Enforces timeouts, suspends idle sandboxes, and finishes interrupted work, on the leader."""

import asyncio
import contextlib
from functools import partial
from itertools import chain

from rewarm.errors import RewarmError
from rewarm_server.controllers.attempts import Attempts, Rotation
from rewarm_server.operations import handovers, lifecycle, stop, suspended
from rewarm_server.operations.context import Namespace
from rewarm_server.operations.lifecycle import Target
from rewarm_server.sandboxes import intents, lifecycles
from rewarm_server.time_slicing import TimeSlicer
from rewarm_server.v1.records_pb2 import INTENT_CAUSE_TERMINATION, Intent, SandboxRecord

INTERVAL = 0.25
# A checkpoint is heavy on its worker's disk and network, so each takes only a few at a time.
HANDOVERS_PER_WORKER = 4
_MAX_ATTEMPTS, _RETRY_SECONDS = 256, 1.0
# The replica that took a call usually finishes the work itself within this time.
_TAKEOVER_SECONDS = 1.0


class SandboxController:
    def __init__(self, namespace: Namespace) -> None:
        self.up_since = float("inf")
        """When the store's last outage ended. Until that is known, every timeout is confirmed."""
        self._namespace = namespace
        self._mirror = mirror = namespace.mirror
        self._handovers = Attempts(_MAX_ATTEMPTS, _RETRY_SECONDS, per_worker=HANDOVERS_PER_WORKER)
        self._repairs = Attempts(4 * _MAX_ATTEMPTS, _RETRY_SECONDS)
        self._stops = Attempts(4 * _MAX_ATTEMPTS, _RETRY_SECONDS)
        self._timed_out = Rotation(lambda: mirror.view.sandboxes.timed_out(mirror.now()))
        self._pending = Rotation(lambda: mirror.view.sandboxes.pending)

    async def reconcile(self) -> None:
        await self._mirror.recent()
        slicer = TimeSlicer()
        for sandbox_id in chain(self._timed_out.take(), self._pending.take()):
            if record := self._mirror.view.sandboxes.get(sandbox_id):
                self._start_due_work(record)
            await slicer.pause()

    async def close(self) -> None:
        for attempts in (self._handovers, self._repairs, self._stops):
            await attempts.close()

    def _start_due_work(self, record: SandboxRecord) -> None:
        fleet, now, launch = self._mirror.view, self._mirror.now(), record.sandbox
        sandbox_id, step = launch.sandbox_id, intents.next_step(fleet, record)
        must_stop = lifecycles.must_stop(record, now)
        confirm = lifecycles.needs_confirmation(launch, max(self.up_since, fleet.gap_time), now)
        if must_stop and not (confirm and step):
            if not confirm or suspended.is_reachable(fleet, launch):
                time_out = partial(stop.stop_timed_out, self._namespace, launch, confirm=confirm)
                self._stops.start(sandbox_id, time_out)
        elif step:
            self._repairs.start(sandbox_id, partial(self._finish, sandbox_id))
        elif cause := lifecycles.why_leave(fleet, record, now):
            hand_over = partial(self._suspend_or_move, record, Intent(cause=cause))
            self._handovers.start(sandbox_id, hand_over, launch.worker_id)
        elif record.needs_sync and suspended.is_reachable(fleet, launch):
            self._repairs.start(sandbox_id, partial(self._finish, sandbox_id))

    async def _finish(self, sandbox_id: str) -> None:
        await asyncio.sleep(_TAKEOVER_SECONDS)
        await handovers.settle(self._namespace, sandbox_id)
        record = self._mirror.view.sandboxes.get(sandbox_id)
        if record and lifecycles.must_sync(record):
            await lifecycle.sync(self._namespace, record)

    async def _suspend_or_move(self, record: SandboxRecord, intent: Intent) -> None:
        """Suspend the sandbox, unless its worker is shutting down and it can move."""
        target = Target.without_waiting(record.sandbox)
        has_tried_moving = record.failure.cause == INTENT_CAUSE_TERMINATION
        if intent.cause == INTENT_CAUSE_TERMINATION and not has_tried_moving:
            with contextlib.suppress(RewarmError):
                intent.kind = intents.MOVE
                await lifecycle.hand_over(self._namespace, target, record, intent)
                return
        intent.kind = intents.SUSPEND
        await lifecycle.hand_over(self._namespace, target, record, intent)
