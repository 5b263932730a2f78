"""One zone at Thunder for each label, made on first use."""

import asyncio
import time
from collections.abc import Iterable

from rewarm import v1 as pb
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder import names, sharing
from rewarm_server.thunder.account import Account
from rewarm_server.thunder.api import Zone
from rewarm_server.thunder.failures import ThunderUnavailable


def choose(zones: Iterable[Zone], name: str) -> str:
    """Thunder may allow two of one name. The one in use wins, and then the lowest id."""
    named = sorted((zone.members == 0, zone.id) for zone in zones if zone.name == name)
    return named[0][1] if named else ""


class Zones:
    def __init__(self, account: Account, namespace: str, mirror: Mirror[Fleet]) -> None:
        self._account = account
        self._namespace = namespace
        self._mirror = mirror
        self._lookups: dict[tuple[str, str], tuple[float, asyncio.Task[str]]] = {}

    def name_for(self, pool: str) -> str:
        settings = self._mirror.view.pools.get(pool)
        label = (settings and settings.thunder_zone) or pool
        return names.zone(self._account.deployment, self._namespace, label)

    def is_misplaced(self, machine: pb.Machine) -> bool:
        """Whether its node is in another zone than a new one would be."""
        thunder = self._mirror.view.thunder
        record = thunder.records.get(keys.enrollment(machine_id=machine.machine_id))
        wanted = thunder.zone_ids.get(self.name_for(machine.pool))
        return record is not None and record.enrollment.zone_id != wanted

    async def ours(self) -> list[Zone]:
        tenant = self._account.deployment, self._namespace
        return [
            zone
            for zone in await self._account.api.zones()
            if names.is_our_zone(*tenant, zone.name)
        ]

    async def id_of(self, name: str, doubted: str = "") -> str:
        """`doubted` is an id that Thunder has just refused: the zone may have been deleted."""
        if (known := self._mirror.view.thunder.zone_ids.get(name, "")) not in ("", doubted):
            return known
        return await sharing.first_answer(lambda: self._lookup(name, doubted))

    def _lookup(self, name: str, doubted: str) -> asyncio.Task[str]:
        started, task = self._lookups.get((name, doubted), (0, None))
        if task is None or task.done() or time.monotonic() - started > sharing.SHARED_FOR:
            task = sharing.start(self._find_or_create(name, doubted))
            self._lookups[name, doubted] = time.monotonic(), task
        return task

    async def _find_or_create(self, name: str, doubted: str) -> str:
        api = self._account.api
        listed = await api.zones()
        if any(zone.id == doubted for zone in listed):
            return doubted
        found = choose(listed, name) or await api.create_zone(name)
        if not found:
            raise ThunderUnavailable("has the zone, but does not list it yet")

        def agree(fleet: Fleet) -> tuple[Edit, str]:
            """Of racing replicas, the first to write wins."""
            if (known := fleet.thunder.zone_ids.get(name, "")) not in ("", doubted):
                return Edit(keys.ZONES + name), known
            return Edit().put(keys.ZONES + name, found.encode()), found

        return await self._mirror.transact(agree)
