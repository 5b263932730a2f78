"""The leader's periodic comparison of a namespace's zones with its stored enrollments."""

import asyncio
import copy
from collections import Counter
from collections.abc import Awaitable, Sequence
from typing import TypeVar

import structlog

from rewarm import v1 as pb
from rewarm._values.text import format_list
from rewarm.errors import RewarmError
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder import orphans
from rewarm_server.thunder.api import Member, ThunderApi, Zone
from rewarm_server.thunder.errors import with_retries
from rewarm_server.thunder.orphans import Comparison, ZoneListing
from rewarm_server.thunder.zones import Zones

log = structlog.get_logger()

T = TypeVar("T")

_RETRY_SECONDS = 7.0


class Reaper:
    def __init__(self, api: ThunderApi, zones: Zones, mirror: Mirror[Fleet]) -> None:
        self._api = api
        self._zones = zones
        self._mirror = mirror
        # Lists can lag and owners may be about to confirm, so act only on what two passes show.
        self._suspects: dict[str, set[str]] = {}
        self._logged_unknown: dict[str, set[str]] = {}

    async def list_zones(self, retry_seconds: float) -> ZoneListing:
        """List the members of all our zones. Raise if any zone cannot be listed."""
        zones = await with_retries(retry_seconds / 3, self._zones.list_ours)
        return await asyncio.gather(*(self._list_zone(zone, retry_seconds / 3) for zone in zones))

    async def reap(self) -> None:
        """Run one pass. A step that fails is logged and left for the next pass."""
        list_zones = with_retries(_RETRY_SECONDS, self._zones.list_ours)
        calls = (
            _log_failure(self._list_zone(zone, _RETRY_SECONDS), "list a zone", zone=zone.name)
            for zone in await _log_failure(list_zones, "list the zones") or ()
        )
        listing = list(filter(None, await asyncio.gather(*calls)))
        comparisons = (
            _log_failure(self._reap_zone(zone, members, listing), "compare a zone", zone=zone.name)
            for zone, members in listing
        )
        await asyncio.gather(*comparisons)

    async def _list_zone(self, zone: Zone, retry_seconds: float) -> tuple[Zone, list[Member]]:
        list_members = self._api.list_members
        hosts = await with_retries(retry_seconds, lambda: list_members("host", zone.id))
        clients = await with_retries(retry_seconds, lambda: list_members("client", zone.id))
        return zone, hosts + clients

    async def _reap_zone(self, zone: Zone, members: list[Member], listing: ZoneListing) -> None:
        fleet = await self._mirror.latest()
        result = orphans.compare(fleet, zone.id, members, listing)
        records = fleet.thunder.records
        tokens = {records[key].enrollment.enrollment_token_id: key for key in result.missing}
        previous = self._suspects.get(zone.id, set())
        self._suspects[zone.id] = {*tokens, *(member.id for member in result.orphans)}
        missing = [key for token_id, key in tokens.items() if token_id in previous]
        await asyncio.gather(*map(self._mirror.submit, correct_records(fleet, result, missing)))
        for member in result.orphans:
            if member.id in previous:
                # No revocation is stored: if this fails, the next pass finds the orphan again.
                await _log_failure(self._revoke(zone, member), "revoke an orphan", id=member.id)
        unknown = {member.id for member in result.unknown}
        if unknown - self._logged_unknown.get(zone.id, set()):
            ids = format_list(sorted(unknown), 20)
            log.warning("ignoring members that are not accounted for", zone=zone.name, ids=ids)
        self._logged_unknown[zone.id] = unknown

    async def _revoke(self, zone: Zone, member: Member) -> None:
        await self._api.revoke(member.kind, member.id)
        log.warning("revoked an orphan", zone=zone.name, kind=member.kind, id=member.id)


async def _log_failure(step: Awaitable[T], action: str, **fields: str) -> T | None:
    try:
        return await step
    except RewarmError as error:
        log.warning(f"the reaper cannot {action}", error=str(error), **fields)
        return None


def correct_records(fleet: Fleet, result: Comparison, missing: Sequence[str]) -> list[Edit]:
    """Return edits that store members' ids, and mark enrollments as missing or found again."""
    edits = []
    for key in (*result.matched, *missing):
        record, member = copy.copy(fleet.thunder.records[key]), result.matched.get(key)
        enrollment = record.enrollment
        if member is None:
            enrollment.state = pb.ENROLLMENT_STATE_MISSING
        elif enrollment.state == pb.ENROLLMENT_STATE_MISSING:
            enrollment.state = pb.ENROLLMENT_STATE_CONFIRMED
        elif orphans.is_named_for(member, enrollment):
            enrollment.member_id, record.member_is_certain = member.id, True
        if record != fleet.thunder.records[key]:
            edits.append(Edit().put(key, record))
    return edits


def describe(fleet: Fleet, zone: Zone, members: Sequence[Member], listing: ZoneListing) -> pb.Zone:
    result = orphans.compare(fleet, zone.id, members, listing)
    gpus = {"host": Counter[str](), "client": Counter[str]()}
    for member in members:
        if member.usable and member.gpu_count:
            gpus[member.kind][member.gpu_type] += member.gpu_count
    kinds = Counter(member.kind for member in members)
    return pb.Zone(
        zone_id=zone.id,
        name=zone.name,
        gpus=gpus["host"],
        gpus_in_use=gpus["client"],
        host_count=kinds["host"],
        client_count=kinds["client"],
        unaccounted_ids=sorted(member.id for member in result.orphans + result.unknown)[:1000],
    )
