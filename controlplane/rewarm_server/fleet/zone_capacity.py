"""Admits virtual GPUs against the capacity of Thunder's zones."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterator
from functools import partial

from rewarm import v1 as pb
from rewarm._values.text import format_list, quote
from rewarm.errors import ResourceExhausted
from rewarm_server.fleet import keys
from rewarm_server.fleet.bitmaps import Slots
from rewarm_server.fleet.model import Resources, Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.zone_index import zone_label
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import NodeInventory, ZoneInventory


class NoRoomForVirtualGpus(ResourceExhausted):
    """A refusal for lack of virtual GPUs. The caller may refresh the inventory and try again."""


def takes_capacity(fleet: Fleet, request: Resources) -> bool:
    return request.gpu_virtualized and request.gpu_count > 0 and fleet.zones is not None


def count_gpus(zone: ZoneInventory, include: Callable[[NodeInventory], bool]) -> dict[str, int]:
    """Return the GPUs of these online nodes by type, times the oversubscription target."""
    physical = Counter[str]()
    for node in zone.nodes:
        physical[node.gpu_type] += node.gpu_count if node.is_online and include(node) else 0
    # The margin keeps a product such as 100 times 1.15 from rounding down to 114.
    return {name: math.floor(n * _target(zone, name) + 1e-6) for name, n in physical.items()}


def capacity_of(fleet: Fleet, zone_id: str) -> dict[str, int]:
    """Return a zone's capacity by GPU type."""
    zones, drains = fleet.zones, fleet.thunder.machine_drains
    if zones is None or (zone := fleet.thunder.zones.get(zone_id)) is None:
        return {}
    if zone_id not in zones.capacity_cache:
        zones.capacity_cache[zone_id] = count_gpus(
            zone, lambda node: not node.is_cordoned and node.machine_id not in drains
        )
    return zones.capacity_cache[zone_id]


def count_held(fleet: Fleet, zone_id: str, gpu_type: str) -> int:
    zones, zone = fleet.zones, fleet.thunder.zones.get(zone_id)
    unaccounted = zone.unaccounted_gpus.get(gpu_type, 0) if zone else 0
    return unaccounted + (zones.held[zone_id, gpu_type] if zones else 0)


def count_free(fleet: Fleet, zone_id: str, gpu_type: str) -> int:
    """Return the capacity less what is held, which is negative once nodes have left a full zone."""
    return capacity_of(fleet, zone_id).get(gpu_type, 0) - count_held(fleet, zone_id, gpu_type)


def describe(fleet: Fleet, zone_id: str) -> list[pb.GpuCapacity]:
    zone = fleet.thunder.zones.get(zone_id, ZoneInventory())
    capacity, held = capacity_of(fleet, zone_id), fleet.zones.held if fleet.zones else ()
    held_types = (gpu_type for held_in, gpu_type in held if held_in == zone_id)
    return [
        pb.GpuCapacity(
            gpu_type=gpu_type,
            capacity=capacity.get(gpu_type, 0),
            held=count_held(fleet, zone_id, gpu_type),
            free=max(0, count_free(fleet, zone_id, gpu_type)),
            oversubscription_target=_target(zone, gpu_type),
        )
        for gpu_type in sorted({*capacity, *zone.unaccounted_gpus, *held_types} - {""})
    ]


def zones_holding(fleet: Fleet, sandbox_id: str) -> tuple[str, ...]:
    """Return the zones in which a sandbox already holds its GPUs."""
    holding = fleet.zones.holdings.get(sandbox_id, ()) if fleet.zones else ()
    return tuple(zone_id for zone_id, _ in holding)


def iter_refusals(
    fleet: Fleet, request: Resources, held_in: Container[str]
) -> Iterator[tuple[Slots, Callable[[Worker], str]]]:
    """Yield the workers of each zone that cannot admit the request, and the reason."""
    if (zones := fleet.zones) and request.gpu_count:
        gpu_type, is_known = zones.naming.gpu_type(request.gpu_type), is_trusted(fleet)
        for zone_id, slots in zones.workers.items():
            fits = is_known and count_free(fleet, zone_id, gpu_type) >= request.gpu_count
            if not (fits or zone_id in held_in):
                yield slots, partial(_explain, fleet, zone_id, gpu_type, request.gpu_count)


def guard(edit: Edit, fleet: Fleet, worker: Worker) -> None:
    """Make a placement conflict with any other in its zone, and with a loss of capacity."""
    if zones := fleet.zones:
        edit.put(keys.zone_turn(zones.zone_of(fleet, worker)), b"")
        edit.read(
            keys.INVENTORY, keys.GAP, keys.POOLS + worker.pool, keys.mark("machine-drain", "")
        )


def is_trusted(fleet: Fleet) -> bool:
    """Return whether Thunder's lists were read after the store's last possible loss of writes."""
    inventory = fleet.thunder.inventory
    return inventory is not None and inventory.gap_time == fleet.gap_time


def _target(zone: ZoneInventory, gpu_type: str) -> float:
    return zone.targets.get(gpu_type) or zone.targets.get("") or 1


def _explain(fleet: Fleet, zone_id: str, gpu_type: str, wanted: int, worker: Worker) -> str:
    inventory, zone = fleet.thunder.inventory, fleet.thunder.zones.get(zone_id)
    name = f'zone "{zone_label(fleet, worker.pool)}"'
    start = f"gpu_virtualized: {wanted} of type {quote(gpu_type)} wanted"
    if not (inventory and is_trusted(fleet)):
        return f"{start}, and Thunder's lists have yet to be read"
    error = zone.zone.list_error if zone else inventory.list_error
    if error and not (zone and zone.nodes):
        return f"{start}, and the nodes of {name} are unknown: {error}"
    if not (zone and zone.nodes):
        advice = "run rewarm-agent on a GPU machine, or set the pool's --thunder-zone"
        return f"{start}, and {name} has no node; {advice}"
    rows = sorted(describe(fleet, zone_id), key=lambda row: row.gpu_type != gpu_type)
    amounts = format_list([f"{row.free} of {row.capacity} {row.gpu_type} free" for row in rows], 8)
    excluded = _describe_excluded_nodes(fleet, zone)
    stale = f" (by the last lists, since {error})" if error else ""
    return f"{start}, and {name} has {amounts or 'no GPUs'}{excluded}{stale}"


def _describe_excluded_nodes(fleet: Fleet, zone: ZoneInventory) -> str:
    states = Counter(filter(None, (describe_node(fleet, node) for node in zone.nodes)))
    listed = ", ".join(f"{number} {state}" for state, number in sorted(states.items()))
    return f"; nodes that add none: {listed}" if states else ""


def describe_node(fleet: Fleet, node: NodeInventory) -> str:
    """Return why a node adds no capacity, or "" if it does."""
    if not node.is_online:
        return "offline"
    if node.is_cordoned:
        return "cordoned"
    return "drained" if node.machine_id in fleet.thunder.machine_drains else ""
