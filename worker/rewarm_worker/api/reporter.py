"""Reports this worker's sandboxes, free capacity, health and restorable runtimes."""

import asyncio
import time
from typing import NoReturn

import structlog

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.sandboxes import has_ended
from rewarm._values.text import format_list
from rewarm.errors import RewarmError, SetupError
from rewarm_worker.admission import claims
from rewarm_worker.driver import EarlierRuntimes
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.manager import SandboxManager
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.sandboxes.states import Phase

log = structlog.get_logger()

# The ledger is polled, since other workers change it. That takes at most a fiftieth of the time.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL, _IDLE_FACTOR = 0.25, 5.0, 50
_RUNTIMES_INTERVAL, _LONGEST_PAUSE, _CALL_SECONDS = 1.0, 30.0, 10
# Polls stay frequent while a needed runtime is retired, since an admin is waiting for it to go.
_RETIRED_PAUSE = 3.0


class Reporter:
    def __init__(self, context: WorkerContext, manager: SandboxManager, why_unfit: str) -> None:
        """`why_unfit` says why this worker runs no sandboxes at all, if that is so."""
        self._context = context
        self._manager = manager
        self._registration = context.registration
        self._why_unfit = why_unfit
        self._usage = claims.HostUsage()
        self._reported_free: pb.Resources | None = None
        self._earlier = context.fingerprint.earlier
        # Until the control plane has answered, every earlier runtime may be needed.
        self._needed = self._earlier.offers if self._earlier else ()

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
        return elapsed

    async def watch_ledger(self) -> NoReturn:
        while True:
            interval = _IDLE_FACTOR * await self.poll_ledger()
            await asyncio.sleep(min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL))

    async def watch_sandboxes(self) -> NoReturn:
        while True:
            await self._context.status_changed.wait()
            self._report()

    async def report_restorable(self) -> None:
        """Offer the restorable runtimes, or none while the snapshot store is unusable."""
        fingerprint, store = self._context.fingerprint, self._context.snapshots.store
        runtimes = (offer.runtime for offer in (*fingerprint.offers[1:], *self._needed))
        why_not = fingerprint.why_cannot_restore or await store.why_unusable()
        self._registration.report_restorable(runtimes, why_not)

    async def watch_restorable(self) -> NoReturn:
        """Keep offering an earlier runtime only while a snapshot or a sandbox needs it."""
        pause, polled_at, times_registered = _RUNTIMES_INTERVAL, 0.0, 0
        while True:
            await asyncio.sleep(_RUNTIMES_INTERVAL)
            # A new registration may mean that the catalogue was lost, so poll often again.
            if times_registered != self._registration.times_registered:
                pause, times_registered = _RUNTIMES_INTERVAL, self._registration.times_registered
            if self._earlier and self._earlier.offers and time.monotonic() - polled_at >= pause:
                pause, polled_at = min(pause * 1.5, _LONGEST_PAUSE), time.monotonic()
                try:
                    if await self._retain_needed(self._earlier):
                        pause = min(pause, _RETIRED_PAUSE)
                except (RewarmError, SetupError, OSError) as error:
                    log.info("cannot tell which earlier runtimes are needed", error=str(error))
            await self.report_restorable()

    async def _retain_needed(self, earlier: EarlierRuntimes) -> bool:
        """Offer only the needed runtimes, and return whether any of those is retired."""
        client = self._context.client.with_options(timeout=_CALL_SECONDS, retry=False)
        runtimes = [offer.runtime for offer in earlier.offers]
        response = await client.find_needed_runtimes(runtimes=runtimes)
        needed_ids = response.runtime_ids
        if any(compat.runtime_id(offer.runtime) not in needed_ids for offer in self._needed):
            # Only a snapshot's known holders hear of its deletion, so this worker may still have
            # a copy, which would keep the build on offer.
            await self._context.snapshots.drop_deleted_runtimes()
        needed = [runtime for runtime in runtimes if compat.runtime_id(runtime) in needed_ids]
        # Local sandboxes and copies keep their runtimes, even if the catalogue has lost them.
        needed += [sandbox.folder.record.recipe.runtime for sandbox in self._manager.admitted()]
        needed += await self._context.snapshots.list_runtimes()
        self._needed = earlier.retain(needed)
        return response.has_retired

    def _report(self) -> None:
        admitted = self._manager.admitted()
        free = self._free_resources(admitted)
        if self._context.status_changed.is_set() or free != self._reported_free:
            self._context.status_changed.clear()
            self._reported_free = free
            self._send(admitted, free)
        stuck = (sandbox for sandbox in admitted if sandbox.state.phase is Phase.UNKILLABLE)
        ids = [sandbox.status.sandbox_id for sandbox in stuck]
        unkillable = f"sandboxes have survived SIGKILL: {format_list(ids, 5)}" if ids else ""
        problem = self._context.disk.problem or self._why_unfit or self._usage.problem or unkillable
        is_terminating = self._context.terminating.is_set()
        self._registration.report_health("it is shutting down" if is_terminating else problem)

    def _send(self, admitted: list[Sandbox], free: pb.Resources) -> None:
        # The list has one entry for each id: the latest launch.
        listed = {sandbox.status.sandbox_id: _summarize(sandbox.status) for sandbox in admitted}
        # An end is reported together with the capacity that it frees, so its id is free at once.
        details = [sandbox.status for sandbox in admitted if not has_ended(sandbox.status)]
        ended = [sandbox.status for sandbox in self._manager.pop_gone()]
        self._registration.report(listed.values(), free=free, details=details, ended=ended)

    def _free_resources(self, admitted: list[Sandbox]) -> pb.Resources:
        """Count this worker's current sandboxes, and other workers' as of the last poll."""
        own = self._manager.sandboxes
        held = {key: claim for key, claim in self._usage.claims.items() if key not in own}
        held |= {sandbox.launch_id: sandbox.folder.record.claim for sandbox in admitted}
        usage = claims.HostUsage(held, self._usage.problem)
        cpu, memory, gpu_ids = claims.free_capacity(self._context.capacity, usage)
        return pb.Resources(cpu_millis=cpu, memory_bytes=memory, gpu_count=len(gpu_ids))


def _summarize(status: pb.Sandbox) -> pb.ReportedSandbox:
    return pb.ReportedSandbox(
        sandbox_id=status.sandbox_id,
        resources=status.resources,
        runtime_id=status.runtime_id,
        create_time=status.create_time,
    )
