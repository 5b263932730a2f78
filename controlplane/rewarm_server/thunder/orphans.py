"""Thunder's lists beside our records: what is accounted for, and what is provably an orphan.

The absence of a record proves nothing, since Redis may have been emptied while sandboxes run. The
lists must have been read before the fleet, so that each member's record is already there.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import NO_REPORT
from rewarm_server.fleet.state import Fleet
from rewarm_server.thunder import enrollments, names
from rewarm_server.thunder.api import Member, Zone

ZoneListing = list[tuple[Zone, list[Member]]]

# Seconds, for a redemption that began just before the expiry.
EXPIRY_MARGIN = 5


class Comparison(NamedTuple):
    found: dict[str, Member]
    """By the key of the enrollment or revocation that accounts for it."""
    orphans: list[Member]
    strangers: list[Member]
    """Not accounted for, and not provably ours to revoke."""
    missing: list[str]
    """Keys of confirmed enrollments that have no live member."""


def is_named_for(member: Member, enrollment: pb.Enrollment) -> bool:
    return names.member(enrollment) in member.names


def is_claimed_by(member: Member, enrollment: pb.Enrollment) -> bool:
    """A name of ours says whose it is. Only for another does the owner's word count."""
    if any(map(names.origin, member.names)):
        return is_named_for(member, enrollment)
    return member.id == enrollment.member_id


def named_for(enrollment: pb.Enrollment, survey: ZoneListing) -> list[Member]:
    kind, name = enrollments.kind_of(enrollment), names.member(enrollment)
    every = (member for _, members in survey for member in members)
    return [member for member in every if member.kind == kind and name in member.names]


def home_of(
    claimed: pb.Enrollment, stored: pb.Enrollment | None, survey: ZoneListing
) -> Zone | None:
    """The zone of the live member that an owner claims, if it may take the `stored` one's place."""
    kind = enrollments.kind_of(claimed)
    alike = [(zone, each) for zone, members in survey for each in members if each.kind == kind]
    sure = next((zone for zone, each in alike if is_claimed_by(each, claimed)), None)
    if stored:
        return None if any(is_claimed_by(each, stored) for _, each in alike) else sure
    # A host's owner knows no id. Should Thunder not keep our name, any unnamed host may be it.
    possible = (zone for zone, each in alike if not any(map(names.origin, each.names)))
    return sure or (None if claimed.member_id else next(possible, None))


def of_revocation(
    fleet: Fleet, enrollment: pb.Enrollment, members: Iterable[Member]
) -> tuple[list[Member], list[Member]]:
    """Those of its zone's members that came of this enrollment, and those that may have."""
    own_key = keys.revocation(enrollment.enrollment_token_id)
    # An owner that enrolled under its bare id is told apart only while it has no other enrollment.
    bare_id = enrollment.sandbox_id or enrollment.machine_id
    vacated = (
        enrollments.key_of(enrollment) not in fleet.thunder.records
        and bare_id not in fleet.reporters
    )
    name = names.member(enrollment)
    sure: list[Member] = []
    doubtful: list[Member] = []
    for member in members:
        # The rest, which is nearly all of a large zone, is plainly someone else's.
        if member.names.isdisjoint((name, bare_id)) and member.id != enrollment.member_id:
            continue
        unclaimed = set(fleet.thunder.claims.get(member.id, ())) <= {own_key}
        if name in member.names or (unclaimed and is_claimed_by(member, enrollment)):
            sure.append(member)
        elif unclaimed and bare_id in member.names:
            (sure if vacated else doubtful).append(member)
    return sure, doubtful


def compare(
    fleet: Fleet, zone_id: str, members: Sequence[Member], survey: ZoneListing
) -> Comparison:
    records = {
        key: each.enrollment
        for key, each in fleet.thunder.records.items()
        if each.enrollment.zone_id == zone_id
    }
    by_name = {names.member(each): key for key, each in records.items()}
    by_id = {(enrollments.kind_of(each), each.member_id): key for key, each in records.items()}
    result, witnesses = Comparison({}, [], [], []), _Witnesses(fleet, survey)
    for member in members:
        named = (by_name[name] for name in member.names if name in by_name)
        if key := next(named, None) or by_id.get((member.kind, member.id)):
            result.found[key] = member
        else:
            (result.orphans if witnesses.disown(member) else result.strangers).append(member)
    strange_kinds = {member.kind for member in result.strangers}
    for key, each in records.items():
        # Without its id, any stranger might be it, under a name that Thunder chose itself.
        sure = each.member_id or enrollments.kind_of(each) not in strange_kinds
        if each.state == pb.ENROLLMENT_STATE_CONFIRMED and key not in result.found and sure:
            result.missing.append(key)
    return result


class _Witnesses:
    """Only its owner can say that a member without a record is not in use."""

    def __init__(self, fleet: Fleet, survey: ZoneListing) -> None:
        self._fleet = fleet
        self._survey = survey

    def disown(self, member: Member) -> bool:
        origin = next(filter(None, map(names.origin, member.names)), None)
        if origin is None:
            return False
        if (member.kind, origin) in self._confirmed_otherwise:
            return True
        worker_id = self._reporting.get(origin.worker) if member.kind == "client" else None
        if worker_id is None:
            return False
        return origin.owner not in map(names.digest, self._fleet.capacity.sandbox_ids(worker_id))

    @cached_property
    def _confirmed_otherwise(self) -> set[tuple[str, names.Origin | None]]:
        """A record whose own member is gone may be from an older store, and the other its heir."""
        live = [member for _, members in self._survey for member in members]
        live_names = {name for member in live for name in member.names}
        unnamed = {member.id for member in live if not any(map(names.origin, member.names))}
        current = (record.enrollment for record in self._fleet.thunder.records.values())
        return {
            (enrollments.kind_of(each), names.origin(names.member(each)))
            for each in current
            if each.state == pb.ENROLLMENT_STATE_CONFIRMED
            and (names.member(each) in live_names or each.member_id in unnamed)
        }

    @cached_property
    def _reporting(self) -> dict[str, str]:
        """The live workers that have listed their sandboxes, by the digest of their ids."""
        workers = self._fleet.workers
        live = workers.among(workers.everyone - workers.lost)
        return {
            names.digest(each.id): each.id
            for each in live
            if self._fleet.report(each.id) is not NO_REPORT
        }
