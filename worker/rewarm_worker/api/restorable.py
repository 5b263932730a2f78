"""Keeps the registration's list of restorable runtimes up to date.

An earlier runtime is offered while something needs it. Nothing is offered while the snapshot store
is unusable.
"""

import asyncio
import time
from typing import NoReturn

import structlog

from rewarm import compat
from rewarm.errors import RewarmError, SetupError
from rewarm_worker.driver import EarlierRuntimes
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.manager import SandboxManager

log = structlog.get_logger()

_INTERVAL, _LONGEST_PAUSE, _CALL_SECONDS = 1.0, 30.0, 10


class RestorableRuntimes:
    def __init__(self, context: WorkerContext, manager: SandboxManager) -> None:
        self._context = context
        self._manager = manager
        self._registration = context.registration
        self._earlier = context.fingerprint.earlier
        # Until the control plane has answered, every earlier runtime may be needed.
        self._needed = self._earlier.offers if self._earlier else ()

    async def report(self) -> None:
        fingerprint = self._context.fingerprint
        runtimes = (offer.runtime for offer in (*fingerprint.offers[1:], *self._needed))
        why_not = fingerprint.why_cannot_restore or await self._context.snapshots.why_unusable()
        self._registration.report_restorable(runtimes, why_not)

    async def run(self) -> NoReturn:
        pause, polled_at, times_registered = _INTERVAL, 0.0, 0
        while True:
            await asyncio.sleep(_INTERVAL)
            # A new registration may mean that the catalogue was lost, so poll often again.
            if times_registered != self._registration.times_registered:
                pause, times_registered = _INTERVAL, self._registration.times_registered
            if self._earlier and self._earlier.offers and time.monotonic() - polled_at >= pause:
                pause, polled_at = min(pause * 1.5, _LONGEST_PAUSE), time.monotonic()
                try:
                    await self._retain_needed(self._earlier)
                except (RewarmError, SetupError, OSError) as error:
                    log.info("cannot tell which earlier runtimes are needed", error=str(error))
            await self.report()

    async def _retain_needed(self, earlier: EarlierRuntimes) -> None:
        client = self._context.client.with_options(timeout=_CALL_SECONDS, retry=False)
        runtimes = [offer.runtime for offer in earlier.offers]
        needed_ids = (await client.find_needed_runtimes(runtimes=runtimes)).runtime_ids
        needed = [runtime for runtime in runtimes if compat.runtime_id(runtime) in needed_ids]
        # What is on this worker counts even if the catalogue has lost it.
        needed += [sandbox.folder.record.recipe.runtime for sandbox in self._manager.admitted()]
        needed += await asyncio.to_thread(self._context.snapshots.list_runtimes)
        self._needed = earlier.retain(needed)
