"""Reports this worker's sandboxes, free capacity and health to the control plane."""

import asyncio
import time
from typing import NoReturn

from rewarm import v1 as pb
from rewarm._values.sandboxes import has_ended
from rewarm._values.text import some
from rewarm_worker.admission import claims
from rewarm_worker.admission.claims import HostUsage
from rewarm_worker.api.enrollments import EnrollmentConfirmer
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.manager import SandboxManager
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.sandboxes.states import Phase

# Other workers on the host change what is free. Polling takes at most a fiftieth of the time.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL, _IDLE_FACTOR = 0.25, 5.0, 50


class Reporter:
    def __init__(self, context: WorkerContext, manager: SandboxManager, why_unfit: str) -> None:
        """`why_unfit` says why this worker runs no sandboxes at all, if that is so."""
        self._context = context
        self._manager = manager
        self._registration = context.registration
        self._why_unfit = why_unfit
        self._usage = HostUsage()
        self._reported_free: pb.Resources | None = None
        self._enrollments = EnrollmentConfirmer(context)

    async def flush(self) -> None:
        """Report at once, and wait briefly for the control plane to receive the report."""
        self._report()
        await self._context.wait_reported()

    async def poll_ledger(self) -> float:
        """Reconcile the sandboxes with the ledger, and return the seconds that reading it took."""
        start, now = time.monotonic(), time.time()
        self._usage = await asyncio.to_thread(self._context.ledger.read)
        elapsed = time.monotonic() - start
        self._manager.reconcile(self._usage, now)
        await self._manager.delete_old()
        if not self._usage.problem:
            await self._manager.clean_up_orphans()
        self._report()
        self._enrollments.confirm_all(self._manager.admitted(), self._registration.times_registered)
        return elapsed

    async def watch_ledger(self) -> NoReturn:
        while True:
            interval = _IDLE_FACTOR * await self.poll_ledger()
            await asyncio.sleep(min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL))

    async def watch_sandboxes(self) -> NoReturn:
        while True:
            await self._context.status_changed.wait()
            self._report()

    def _report(self) -> None:
        admitted = self._manager.admitted()
        free = self._free_resources(admitted)
        if self._context.status_changed.is_set() or free != self._reported_free:
            self._context.status_changed.clear()
            self._reported_free = free
            self._send(admitted, free)
        survivors = [
            each.status.sandbox_id for each in admitted if each.state.phase is Phase.UNKILLABLE
        ]
        stuck = f"sandboxes have survived SIGKILL: {some(survivors, 5)}" if survivors else ""
        problem = self._context.disk.problem or self._why_unfit or self._usage.problem or stuck
        self._registration.report_health(problem)

    def _send(self, admitted: list[Sandbox], free: pb.Resources) -> None:
        # The list has one entry for each id: the latest launch.
        listed = {each.status.sandbox_id: _summarize(each.status) for each in admitted}
        # An end is reported together with the capacity that it frees, so its id is free at once.
        details = [each.status for each in admitted if not has_ended(each.status)]
        ended = [each.status for each in self._manager.pop_gone()]
        self._registration.report(listed.values(), free=free, details=details, ended=ended)

    def _free_resources(self, admitted: list[Sandbox]) -> pb.Resources:
        """Count this worker's current sandboxes, and other workers' as of the last poll."""
        own = self._manager.sandboxes
        held = {key: claim for key, claim in self._usage.claims.items() if key not in own}
        held |= {each.launch_id: each.folder.record.claim for each in admitted}
        cpu, memory, gpu_ids = claims.free_capacity(
            self._context.capacity, HostUsage(held, self._usage.problem)
        )
        return pb.Resources(cpu_millis=cpu, memory_bytes=memory, gpu_count=len(gpu_ids))


def _summarize(status: pb.Sandbox) -> pb.ReportedSandbox:
    return pb.ReportedSandbox(
        sandbox_id=status.sandbox_id,
        resources=status.resources,
        runtime_id=status.runtime_id,
        create_time=status.create_time,
    )
