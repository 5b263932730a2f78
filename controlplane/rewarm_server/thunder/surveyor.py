"""Reads Thunder's lists for a namespace's zones, and stores them as its inventory."""

import asyncio
import math
import time
from collections.abc import Set
from typing import NamedTuple

import structlog

from rewarm.errors import RewarmError
from rewarm_server.fleet.state import Fleet
from rewarm_server.jobs import cancel_all
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder import clients, coalescing, inventory, meters, orphans
from rewarm_server.thunder.api import Kind, Member, ThunderApi, Zone
from rewarm_server.thunder.errors import with_retries
from rewarm_server.thunder.inventory import ZoneSurvey
from rewarm_server.thunder.meters import ClientList
from rewarm_server.thunder.orphans import ZoneListing
from rewarm_server.thunder.zones import Zones
from rewarm_server.v1.records_pb2 import InventoryRecord, ZoneInventory

log = structlog.get_logger()

_RETRY_SECONDS = 7.0
# A placement is refused on lists of at most this age, unless Thunder is failing.
_REFUSAL_AGE_SECONDS = 5
# Thunder's lists can lag, so they are read more often for a while after a node joins or leaves.
_SETTLING_SECONDS, _SETTLING_INTERVAL = 30, 2


class Survey(NamedTuple):
    """What one pass has read. It omits the zones that could not be listed."""

    listing: ZoneListing
    clients: dict[str, ClientList]
    """Each zone's live and metered clients, by zone id."""
    was_enrolled: dict[str, bool]
    """Whether each meter had an enrollment before the lists were read, by the meter's key."""


class Surveyor:
    def __init__(self, api: ThunderApi, zones: Zones, mirror: Mirror[Fleet]) -> None:
        self._api = api
        self._zones = zones
        self._mirror = mirror
        self._shared: asyncio.Task[Survey] | None = None
        self._refreshed_at = self._changed_at = -math.inf

    async def stop(self) -> None:
        await cancel_all([self._shared] if self._shared else [])

    async def list_zones(self, retry_seconds: float) -> ZoneListing:
        """List the members of all our zones. Raise if any zone cannot be listed."""
        zones = await with_retries(retry_seconds / 3, self._zones.list_ours)
        calls = (self._list_members(zone, retry_seconds / 3) for zone in zones)
        return list(zip(zones, await asyncio.gather(*calls), strict=True))

    async def reconcile(self) -> None:
        """Refresh the inventory between the reaper's passes, if the fleet has outdated it."""
        fleet, now = self._mirror.view, time.monotonic()
        if not inventory.is_current(fleet):
            # The first inventory of a new store follows no change.
            self._changed_at = now if fleet.thunder.inventory or fleet.gap_time else -math.inf
        elif now < self._refreshed_at + _SETTLING_INTERVAL or not (
            now < self._changed_at + _SETTLING_SECONDS or inventory.has_adopted_members(fleet)
        ):
            return
        await asyncio.shield(self._join())

    async def refresh_if_old(self) -> bool:
        """Refresh the inventory before a refusal, and return whether to decide again."""
        fleet = self._mirror.view
        is_failing = any(entry.zone.list_error for entry in fleet.thunder.zones.values())
        is_recent = time.monotonic() < self._refreshed_at + _REFUSAL_AGE_SECONDS
        if inventory.is_current(fleet) and (is_recent or is_failing):
            return False
        deadline = time.monotonic() + _RETRY_SECONDS + 1
        # The shared pass may have begun before the change that outdated the inventory.
        while (remaining := deadline - time.monotonic()) > 0:
            done, _ = await asyncio.wait([self._join()], timeout=remaining)
            if done and (done.pop().exception() or inventory.is_current(self._mirror.view)):
                break
        return True

    async def refresh_within(self, seconds: float) -> bool:
        """Refresh for a caller, and return whether that finished in time.

        The pass keeps its usual retries, so that a short deadline cannot mark the lists as failing.
        """
        task = coalescing.start(self.refresh(must_list=True))
        done, _ = await asyncio.wait([task], timeout=seconds)
        if done:
            task.result()
        return bool(done)

    async def refresh(self, *, must_list: bool = False) -> Survey:
        """Store a new inventory, and return what Thunder has listed.

        With `must_list`, raise if there is neither a list of zones nor an earlier one.
        """
        fleet = await self._mirror.latest()
        new = InventoryRecord(
            list_time=self._mirror.now(),
            gap_time=fleet.gap_time,
            nodes_digest=fleet.thunder.nodes_digest,
        )
        known = [
            Zone(zone_id, entry.zone.name, 0) for zone_id, entry in fleet.thunder.zones.items()
        ]
        was_enrolled = {key: meters.is_enrolled(fleet, it) for key, it in fleet.meters.items()}
        metered = meters.list_identifiers(fleet)
        listed: list[Zone] = []
        outcomes: list[ZoneSurvey | str]
        try:
            listed = await with_retries(_RETRY_SECONDS, self._zones.list_ours)
        except RewarmError as error:
            if must_list and not known:
                raise
            log.warning("cannot list the zones", error=str(error))
            new.list_error, zones, outcomes = str(error), known, [str(error)] * len(known)
        else:
            # A zone that has left the list may have been deleted under its clients.
            in_use = {record.enrollment.zone_id for record in fleet.thunder.records.values()}
            unlisted = in_use - {zone.id for zone in listed}
            zones = listed + [zone for zone in known if zone.id in unlisted]
            outcomes = await asyncio.gather(*(self._survey(zone, metered) for zone in zones))
        surveyed = [outcome for outcome in outcomes if isinstance(outcome, ZoneSurvey)]
        listing = [(it.zone, it.members) for it in surveyed]
        await self._store(new, dict(zip(zones, outcomes, strict=True)), listed, listing)
        self._refreshed_at = time.monotonic()
        return Survey(listing, {it.zone.id: it.clients for it in surveyed}, was_enrolled)

    def _join(self) -> asyncio.Task[Survey]:
        if self._shared is None or self._shared.done():
            self._shared = coalescing.start(self.refresh())
        return self._shared

    async def _survey(self, zone: Zone, metered: Set[str]) -> ZoneSurvey | str:
        """Return what Thunder says about a zone, or why it cannot be read."""
        try:
            members = await self._list("host", zone, _RETRY_SECONDS)
            list_time = self._mirror.now()
            lifetimes = await with_retries(
                _RETRY_SECONDS, lambda: self._api.list_client_lifetimes(zone.id, metered)
            )
            members += [client.member for client in lifetimes if not client.is_revoked]
            members = await self._drop_ended_clients(zone, members)
        except RewarmError as error:
            log.warning("cannot list a zone", zone=zone.name, error=str(error))
            return str(error)
        try:
            targets = await with_retries(_RETRY_SECONDS / 3, lambda: self._api.get_targets(zone.id))
        except RewarmError as error:
            log.warning(
                "keeping the last oversubscription targets", zone=zone.name, error=str(error)
            )
            targets = dict(self._mirror.view.thunder.zones.get(zone.id, ZoneInventory()).targets)
        return ZoneSurvey(zone, members, targets, ClientList(lifetimes, list_time))

    async def _list_members(self, zone: Zone, retry_seconds: float) -> list[Member]:
        hosts = await self._list("host", zone, retry_seconds)
        return hosts + await self._list("client", zone, retry_seconds)

    async def _list(self, kind: Kind, zone: Zone, retry_seconds: float) -> list[Member]:
        return await with_retries(retry_seconds, lambda: self._api.list_members(kind, zone.id))

    async def _drop_ended_clients(self, zone: Zone, members: list[Member]) -> list[Member]:
        """Drop the clients that only seem unaccounted, because they were revoked after the list."""
        fleet = await self._mirror.latest()
        result = orphans.compare(fleet, zone.id, members, [])
        known = fleet.thunder.zones.get(zone.id, ZoneInventory()).zone.unaccounted_ids
        strays = {it.id for it in result.orphans + result.unknown if it.kind == "client"}
        if new := strays - set(known):
            new -= {member.id for member in await self._list("client", zone, _RETRY_SECONDS)}
        return [member for member in members if member.kind == "host" or member.id not in new]

    async def _store(
        self,
        new: InventoryRecord,
        outcomes: dict[Zone, ZoneSurvey | str],
        listed: list[Zone],
        listing: ZoneListing,
    ) -> None:
        mirror = self._mirror
        fleet, corrections = await mirror.latest(), []
        # A namespace with no leader and no zone may be a typo, which must leave no trace.
        if not (fleet.leader or outcomes):
            return
        for zone, outcome in sorted(outcomes.items(), key=lambda item: (item[0].name, item[0].id)):
            if isinstance(outcome, str):
                new.zones.append(inventory.keep_last(fleet, zone, outcome, mirror.now()))
            else:
                result = orphans.compare(fleet, zone.id, outcome.members, listing)
                new.zones.append(inventory.build_zone(fleet, outcome, result, mirror.now()))
                corrections += clients.learn_gpus(fleet, result.matched)
        await mirror.submit_all(corrections)
        await mirror.write(lambda fleet: inventory.store(fleet, new, listed))
        await mirror.submit_all(clients.update_problems(mirror.view, mirror.now()))
