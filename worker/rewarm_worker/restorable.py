"""Keeps the registration true about what this worker can restore.

An earlier runsc is offered while something needs it. Nothing is offered while the snapshot store is
not mounted.
"""

import asyncio
import time
from typing import NoReturn

import structlog

from rewarm import Registration, compat
from rewarm.errors import RewarmError, SetupError
from rewarm_worker.probe.builds import BuildCopies
from rewarm_worker.probe.equipment import Equipment
from rewarm_worker.sandboxes.roster import Roster
from rewarm_worker.sandboxes.works import Works

log = structlog.get_logger()

_MAX_RESTORABLE = 32
_INTERVAL, _LONGEST_PAUSE, _CALL_SECONDS = 1.0, 30.0, 10


class RestorableRuntimes:
    def __init__(
        self,
        works: Works,
        roster: Roster,
        registration: Registration,
        found: Equipment,
        copies: BuildCopies,
    ) -> None:
        self._works = works
        self._roster = roster
        self._registration = registration
        self._copies = copies
        self._named = found.offers[1:]
        self._earlier = found.earlier[: max(0, _MAX_RESTORABLE - len(self._named))]
        # Until the control plane has answered, each may be needed.
        self._needed = {offer.build for offer in self._earlier}

    async def report(self) -> None:
        offers = [*self._named, *(each for each in self._earlier if each.build in self._needed)]
        why_not = self._works.cannot_restore or await self._works.library.why_unusable()
        self._registration.report_restorable((each.runtime for each in offers), why_not)

    async def run(self) -> NoReturn:
        pause, asked_at, times_registered = _INTERVAL, 0.0, 0
        while True:
            await asyncio.sleep(_INTERVAL)
            # After a registration the catalogue may have been lost, and may be back any moment.
            if times_registered != self._registration.times_registered:
                pause, times_registered = _INTERVAL, self._registration.times_registered
            if self._earlier and time.monotonic() - asked_at >= pause:
                pause, asked_at = min(pause * 1.5, _LONGEST_PAUSE), time.monotonic()
                try:
                    await self._find_needed()
                except (RewarmError, SetupError, OSError) as error:
                    log.info("cannot tell which earlier builds are needed", error=str(error))
            await self.report()

    async def _find_needed(self) -> None:
        client = self._works.client.with_options(timeout=_CALL_SECONDS, retry=False)
        answer = await client.find_needed_runtimes(
            runtimes=[each.runtime for each in self._earlier]
        )
        # What is on this host counts even if the catalogue has lost it.
        own = [each.folder.record.recipe.runtime for each in self._roster.living()]
        own += await asyncio.to_thread(self._works.library.runtimes_of_copies)
        self._needed = {
            compat.Runtime.from_proto(each).attribute("gvisor_asset_hash") for each in own
        }
        self._needed |= {
            each.build
            for each in self._earlier
            if compat.runtime_id(each.runtime) in answer.runtime_ids
        }
        kept = {
            build
            for build in {each.build for each in self._earlier}
            if self._copies.note_need(build, is_needed=build in self._needed)
        }
        self._earlier = [each for each in self._earlier if each.build in kept]
