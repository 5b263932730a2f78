"""Builds the stored inventory from Thunder's lists."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._values.times import seconds, timestamp
from rewarm_server.fleet import keys, zone_capacity
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.thunder.api import Member, Zone
from rewarm_server.thunder.meters import ClientList
from rewarm_server.thunder.orphans import Comparison
from rewarm_server.thunder.zones import choose_zone
from rewarm_server.v1.records_pb2 import InventoryRecord, NodeInventory, ZoneInventory

MAX_UNACCOUNTED = 1000
# A failed mint counts as an outage for this long, unless a later one succeeds.
_OUTAGE_SECONDS = 60


class ZoneSurvey(NamedTuple):
    zone: Zone
    members: list[Member]
    targets: Mapping[str, float]
    clients: ClientList


def is_current(fleet: Fleet) -> bool:
    """Return whether the lists were read since the last gap, and since a node joined or left."""
    stored = fleet.thunder.inventory
    wanted = fleet.gap_time, fleet.thunder.nodes_digest
    return stored is not None and (stored.gap_time, stored.nodes_digest) == wanted


def has_adopted_members(fleet: Fleet) -> bool:
    """Return whether an unaccounted member has since been confirmed, so its GPUs count twice."""
    unaccounted = (entry.zone.unaccounted_ids for entry in fleet.thunder.zones.values())
    return any(it in fleet.thunder.keys_by_member for ids in unaccounted for it in ids)


def build_zone(fleet: Fleet, survey: ZoneSurvey, result: Comparison, now: float) -> ZoneInventory:
    hosts = [member for member in survey.members if member.kind == "host"]
    clients = [member for member in survey.members if member.kind == "client"]
    strays = result.orphans + result.unknown
    stray_clients = [member for member in strays if member.kind == "client"]
    unaccounted = _list_unaccounted(fleet, survey.zone.id, strays, now)
    zone = pb.Zone(
        zone_id=survey.zone.id,
        name=survey.zone.name,
        gpus=_sum_gpus(host for host in hosts if host.is_online and not host.is_cordoned),
        gpus_in_use=_sum_gpus(clients),
        host_count=len(hosts),
        client_count=len(clients),
        unaccounted_ids=sorted(member.member_id for member in unaccounted),
        unaccounted=unaccounted,
    )
    owner_keys = {member.id: key for key, member in result.matched.items() if member.kind == "host"}
    return ZoneInventory(
        zone=zone,
        nodes=[
            _describe_node(fleet, host, owner_keys.get(host.id, ""))
            for host in sorted(hosts, key=lambda host: host.id)
            # A node that is being revoked is about to leave.
            if not owner_keys.get(host.id, "").startswith(keys.REVOCATIONS)
        ],
        targets=survey.targets,
        unaccounted_gpus=_sum_gpus(stray_clients),
        unaccounted_client_count=len(stray_clients),
    )


def keep_last(fleet: Fleet, zone: Zone, error: str, now: float) -> ZoneInventory:
    """Return the last inventory of a zone that cannot be listed, marked with the error."""
    empty = ZoneInventory(zone=pb.Zone(zone_id=zone.id, name=zone.name))
    kept = copy.copy(fleet.thunder.zones.get(zone.id, empty))
    if not kept.zone.list_error:
        kept.zone.list_error_time.CopyFrom(timestamp(now))
    kept.zone.list_error = error
    return kept


def store(fleet: Fleet, new: InventoryRecord, zones: Sequence[Zone]) -> Edit:
    """Store an inventory if it differs, unless a later pass has stored its own."""
    edit, old = Edit(keys.INVENTORY).essential(), fleet.thunder.inventory
    if old and old.gap_time == new.gap_time and old.list_time > new.list_time:
        return edit
    # After a loss of the store, this finds the zones again before anything enrolls.
    for name in {zone.name for zone in zones if not fleet.thunder.zone_ids.get(zone.name)}:
        edit.put(keys.ZONES + name, choose_zone(zones, name).encode())
    is_recent = old and new.list_time < old.mint_failure_time + _OUTAGE_SECONDS
    new.mint_failure_time = old.mint_failure_time if old and is_recent else 0
    unchanged = copy.copy(new)
    unchanged.list_time = old.list_time if old else 0
    return edit if unchanged == old else edit.put(keys.INVENTORY, new)


def record_mint_failure(fleet: Fleet, now: float) -> Edit:
    """Record that Thunder mints no tokens, so that no replica retries a launch on other workers."""
    edit, stored = Edit(keys.INVENTORY), copy.copy(fleet.thunder.inventory)
    if stored and stored.mint_failure_time < now - 1:
        stored.mint_failure_time = now
        edit.put(keys.INVENTORY, stored)
    return edit


def clear_mint_failure(edit: Edit, fleet: Fleet) -> None:
    if fleet.thunder.inventory and fleet.thunder.inventory.mint_failure_time:
        cleared = copy.copy(fleet.thunder.inventory)
        cleared.mint_failure_time = 0
        edit.put(keys.INVENTORY, cleared)


def describe_zones(fleet: Fleet) -> list[pb.Zone]:
    zones = [copy.copy(entry.zone) for entry in fleet.thunder.zones.values()]
    for zone in zones:
        zone.capacities.extend(zone_capacity.describe(fleet, zone.zone_id))
    return zones


def _describe_node(fleet: Fleet, host: Member, owner_key: str) -> NodeInventory:
    return NodeInventory(
        machine_id=fleet.thunder.records[owner_key].enrollment.machine_id if owner_key else "",
        gpu_type=host.gpu_type,
        gpu_count=host.gpu_count,
        is_online=host.is_online,
        is_cordoned=host.is_cordoned,
    )


def _list_unaccounted(
    fleet: Fleet, zone_id: str, members: Iterable[Member], now: float
) -> list[pb.UnaccountedMember]:
    earlier = fleet.thunder.zones.get(zone_id, ZoneInventory()).zone.unaccounted
    first_seen = {entry.member_id: seconds(entry.create_time) for entry in earlier}
    described = [
        pb.UnaccountedMember(
            member_id=member.id,
            is_node=member.kind == "host",
            name=member.display_name,
            gpu_type=member.gpu_type,
            gpu_count=member.gpu_count,
            create_time=timestamp(member.create_time or first_seen.get(member.id, int(now))),
        )
        for member in members
    ]
    described.sort(key=lambda entry: (entry.create_time.seconds, entry.member_id))
    return described[:MAX_UNACCOUNTED]


def _sum_gpus(members: Iterable[Member]) -> Counter[str]:
    totals = Counter[str]()
    for member in members:
        totals[member.gpu_type] += member.gpu_count
    return +totals
