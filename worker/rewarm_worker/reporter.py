"""Keeps the control plane told of what runs here and what is free."""

import asyncio
import contextlib
import time
from typing import NoReturn

from rewarm import Registration
from rewarm import v1 as pb
from rewarm._values.sandboxes import has_ended
from rewarm._values.text import some
from rewarm_worker.accounts import claims
from rewarm_worker.accounts.claims import Accounts
from rewarm_worker.confirmations import Confirmations
from rewarm_worker.sandboxes.roster import Roster
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.sandboxes.works import Works

# Other workers on the host change what is free. Looking takes at most a fiftieth of the time.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL, _IDLE_FACTOR = 0.25, 5.0, 50
_REPORT_SECONDS = 3


class Reporter:
    def __init__(
        self, works: Works, roster: Roster, registration: Registration, unfit: str
    ) -> None:
        """`unfit` says why this host runs no sandboxes at all."""
        self._works = works
        self._roster = roster
        self._registration = registration
        self._unfit = unfit
        self._accounts = Accounts()
        self._reported_free: pb.Resources | None = None
        self._has_changed = asyncio.Event()
        self._confirmations = Confirmations(works)

    def changed(self) -> None:
        """Whoever changes a sandbox's status must say so: nothing compares them."""
        self._has_changed.set()

    async def reported(self) -> None:
        """So that a caller's next step finds the control plane up to date, if that can be."""
        self._report()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REPORT_SECONDS):
                await self._registration.delivered()

    async def look(self) -> float:
        """Gives the seconds that reading the accounts took."""
        start, now = time.monotonic(), time.time()
        self._accounts = await asyncio.to_thread(self._works.ledger.read)
        took = time.monotonic() - start
        self._roster.reconcile(self._accounts, now)
        await self._roster.forget_old()
        if not self._accounts.trouble:
            await self._roster.clear_recordless()
        self._report()
        self._confirmations.catch_up(self._roster.living(), self._registration.times_registered)
        return took

    async def watch_host(self) -> NoReturn:
        while True:
            pause = _IDLE_FACTOR * await self.look()
            await asyncio.sleep(min(max(pause, _SHORTEST_INTERVAL), _LONGEST_INTERVAL))

    async def watch_sandboxes(self) -> NoReturn:
        while True:
            await self._has_changed.wait()
            self._report()

    def _report(self) -> None:
        living = self._roster.living()
        free = self._free(living)
        if self._has_changed.is_set() or free != self._reported_free:
            self._has_changed.clear()
            self._reported_free = free
            self._send(living, free)
        survivors = [each.status.sandbox_id for each in living if each.survives_kill.is_set()]
        stuck = f"sandboxes have survived SIGKILL: {some(survivors, 5)}" if survivors else ""
        trouble = self._works.disk.trouble or self._unfit or self._accounts.trouble or stuck
        self._registration.report_health(trouble)

    def _send(self, living: list[Sandbox], free: pb.Resources) -> None:
        # The list has one entry for each id: the latest launch.
        listed = {each.status.sandbox_id: _listed(each.status) for each in living}
        # An end is reported together with the room that it frees, so that its id is free at once.
        details = [each.status for each in living if not has_ended(each.status)]
        ended = [each.status for each in self._roster.take_gone()]
        self._registration.report(listed.values(), free=free, details=details, ended=ended)

    def _free(self, living: list[Sandbox]) -> pb.Resources:
        """Our own sandboxes as they are now, and the others' as they were at the last look."""
        ours = self._roster.sandboxes
        held = {key: claim for key, claim in self._accounts.claims.items() if key not in ours}
        held |= {each.folder.launch_id: each.folder.record.claim for each in living}
        cpu, memory, gpu_ids = claims.free(self._works.room, Accounts(held, self._accounts.trouble))
        return pb.Resources(cpu_millis=cpu, memory_bytes=memory, gpu_count=len(gpu_ids))


def _listed(status: pb.Sandbox) -> pb.ReportedSandbox:
    return pb.ReportedSandbox(
        sandbox_id=status.sandbox_id,
        resources=status.resources,
        runtime_id=status.runtime_id,
        create_time=status.create_time,
    )
