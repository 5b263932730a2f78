"""Compares this namespace's zones with its records, now and then, on the leader."""

import asyncio
import copy
from collections import Counter
from collections.abc import Awaitable, Sequence
from typing import TypeVar

import structlog

from rewarm import v1 as pb
from rewarm._values.text import some
from rewarm.errors import RewarmError
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder import orphans
from rewarm_server.thunder.api import Member, ThunderApi, Zone
from rewarm_server.thunder.failures import with_retries
from rewarm_server.thunder.orphans import Comparison, ZoneListing
from rewarm_server.thunder.zones import Zones

log = structlog.get_logger()

T = TypeVar("T")

_PATIENCE = 7.0


class Reaper:
    def __init__(self, api: ThunderApi, zones: Zones, mirror: Mirror[Fleet]) -> None:
        self._api = api
        self._zones = zones
        self._mirror = mirror
        # Lists can lag, and owners may be about to confirm. So act only on what is seen twice.
        self._suspects: dict[str, set[str]] = {}
        self._reported: dict[str, set[str]] = {}

    async def survey(self, retry_seconds: float) -> ZoneListing:
        """Of every zone, or it raises."""
        zones = await with_retries(retry_seconds / 3, self._zones.ours)
        return await asyncio.gather(*(self._look(zone, retry_seconds / 3) for zone in zones))

    async def reap(self) -> None:
        """What fails is logged and left for the next pass, and the rest goes ahead."""
        zones = await _logged(with_retries(_PATIENCE, self._zones.ours), "list the zones") or []
        looks = (
            _logged(self._look(zone, _PATIENCE), "list a zone", zone=zone.name) for zone in zones
        )
        survey = list(filter(None, await asyncio.gather(*looks)))
        await asyncio.gather(
            *(
                _logged(self._reap_zone(zone, members, survey), "compare a zone", zone=zone.name)
                for zone, members in survey
            )
        )

    async def _look(self, zone: Zone, retry_seconds: float) -> tuple[Zone, list[Member]]:
        hosts = await with_retries(retry_seconds, lambda: self._api.members("host", zone.id))
        clients = await with_retries(retry_seconds, lambda: self._api.members("client", zone.id))
        return zone, hosts + clients

    async def _reap_zone(self, zone: Zone, members: list[Member], survey: ZoneListing) -> None:
        fleet = await self._mirror.latest()
        found = orphans.compare(fleet, zone.id, members, survey)
        tokens = {
            fleet.thunder.records[key].enrollment.enrollment_token_id: key for key in found.missing
        }
        earlier = self._suspects.get(zone.id, set())
        self._suspects[zone.id] = {*tokens, *(member.id for member in found.orphans)}
        missing = [key for token_id, key in tokens.items() if token_id in earlier]
        await asyncio.gather(*map(self._mirror.submit, corrections(fleet, found, missing)))
        for member in found.orphans:
            if member.id in earlier:
                # Nothing to write down first: if this fails, the next pass finds it again.
                await _logged(self._revoke(zone, member), "revoke an orphan", id=member.id)
        strangers = {member.id for member in found.strangers}
        if strangers - self._reported.get(zone.id, set()):
            log.warning(
                "left alone what is not accounted for",
                zone=zone.name,
                ids=some(sorted(strangers), 20),
            )
        self._reported[zone.id] = strangers

    async def _revoke(self, zone: Zone, member: Member) -> None:
        await self._api.revoke(member.kind, member.id)
        log.warning("revoked an orphan", zone=zone.name, kind=member.kind, id=member.id)


async def _logged(step: Awaitable[T], what: str, **about: str) -> T | None:
    try:
        return await step
    except RewarmError as error:
        log.warning(f"the reaper cannot {what}", error=str(error), **about)
        return None


def corrections(fleet: Fleet, found: Comparison, missing: Sequence[str]) -> list[Edit]:
    """Learn the ids that owners have not confirmed, and mark what Thunder no longer has."""
    edits = []
    for key in (*found.found, *missing):
        record, member = copy.copy(fleet.thunder.records[key]), found.found.get(key)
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


def describe(fleet: Fleet, zone: Zone, members: Sequence[Member], survey: ZoneListing) -> pb.Zone:
    found = orphans.compare(fleet, zone.id, members, survey)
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
        unaccounted_ids=sorted(member.id for member in found.orphans + found.strangers)[:1000],
    )
