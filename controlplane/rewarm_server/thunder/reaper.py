"""The leader's periodic comparison of a namespace's zones with its stored enrollments."""

import asyncio
import copy
from collections.abc import Awaitable, Sequence
from typing import TypeVar

import structlog

from rewarm import v1 as pb
from rewarm._values.text import format_list, quote
from rewarm.errors import NotFound, RewarmError
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder import clients, orphans
from rewarm_server.thunder.api import Member, ThunderApi, Zone
from rewarm_server.thunder.errors import with_retries
from rewarm_server.thunder.orphans import Comparison, ZoneListing
from rewarm_server.thunder.surveyor import Surveyor

log = structlog.get_logger()

T = TypeVar("T")


class Reaper:
    def __init__(self, api: ThunderApi, surveyor: Surveyor, mirror: Mirror[Fleet]) -> None:
        self._api = api
        self._surveyor = surveyor
        self._mirror = mirror
        # Lists can lag and owners may be about to confirm, so act only on what two passes show.
        self._suspects: dict[str, set[str]] = {}
        self._logged_unknown: dict[str, set[str]] = {}

    async def reap(self, listing: ZoneListing) -> None:
        """Run one pass. A step that fails is logged and left for the next pass."""
        comparisons = (
            _log_failure(self._reap_zone(zone, members, listing), "compare a zone", zone=zone.name)
            for zone, members in listing
        )
        await asyncio.gather(*comparisons)
        await self._mirror.submit_all(
            clients.update_problems(self._mirror.view, self._mirror.now())
        )

    async def _reap_zone(self, zone: Zone, members: list[Member], listing: ZoneListing) -> None:
        fleet = await self._mirror.latest()
        result = orphans.compare(fleet, zone.id, members, listing)
        records = fleet.thunder.records
        tokens = {records[key].enrollment.enrollment_token_id: key for key in result.missing}
        previous = self._suspects.get(zone.id, set())
        self._suspects[zone.id] = {*tokens, *(member.id for member in result.orphans)}
        missing = [key for token_id, key in tokens.items() if token_id in previous]
        await self._mirror.submit_all(correct_records(fleet, result, missing))
        for member in result.orphans:
            if member.id in previous:
                # No revocation is stored: if this fails, the next pass finds the orphan again.
                await _log_failure(self._revoke(zone, member), "revoke an orphan", id=member.id)
        unknown = {member.id for member in result.unknown}
        if unknown - self._logged_unknown.get(zone.id, set()):
            ids = format_list(sorted(unknown), 20)
            log.warning("ignoring members that are not accounted for", zone=zone.name, ids=ids)
        self._logged_unknown[zone.id] = unknown

    async def revoke_member(self, member_id: str, retry_seconds: float) -> str:
        """Revoke a member for an admin, and return the id of the sandbox that owned it, if any."""
        listing = await self._surveyor.list_zones(retry_seconds / 2)
        found = [(zone, it) for zone, members in listing for it in members if it.id == member_id]
        if not found:
            message = f"this namespace's zones have no live client or node {quote(member_id)}"
            raise NotFound("MEMBER_NOT_FOUND", f"{message}; see `rewarm thunder list`")
        zone, member = found[0]

        def decide(fleet: Fleet) -> tuple[Edit, str]:
            owners = orphans.compare(fleet, zone.id, [member], listing).matched
            return clients.revoke_for_admin(fleet, next(iter(owners), ""), self._mirror.now())

        sandbox_id = await self._mirror.transact(decide)
        await with_retries(retry_seconds / 4, lambda: self._api.revoke(member.kind, member.id))
        await self._surveyor.refresh_within(retry_seconds / 4)
        return sandbox_id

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
