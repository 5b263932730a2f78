"""A zone's members, for revocations. Each needs the whole list, so a burst of them shares one."""

import asyncio

from rewarm_server.thunder import sharing
from rewarm_server.thunder.api import Kind, Member, ThunderApi

# So a zone is listed five times a second at most, however many revocations wait.
_GATHER_SECONDS = 0.2


class Listings:
    def __init__(self, api: ThunderApi) -> None:
        self._api = api
        self._gathering: dict[tuple[Kind, str], asyncio.Task[list[Member]]] = {}

    async def members(self, kind: Kind, zone_id: str) -> list[Member]:
        """From a call that began after this one, and so has all who had enrolled by now."""
        return await sharing.first_answer(lambda: self._next_call(kind, zone_id))

    def _next_call(self, kind: Kind, zone_id: str) -> asyncio.Task[list[Member]]:
        async def call() -> list[Member]:
            await asyncio.sleep(_GATHER_SECONDS)
            del self._gathering[kind, zone_id]
            return await self._api.members(kind, zone_id)

        if (kind, zone_id) not in self._gathering:
            self._gathering[kind, zone_id] = sharing.start(call())
        return self._gathering[kind, zone_id]
