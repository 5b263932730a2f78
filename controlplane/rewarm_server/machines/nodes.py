"""Drains of machines' Thunder nodes, and the status of a node as the server knows it."""

from rewarm import v1 as pb
from rewarm._values.times import timestamp
from rewarm.errors import NotFound
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.thunder import inventory

_ENROLLED = "enrolled at "


def find_machine(fleet: Fleet, machine_id: str) -> pb.Machine:
    if record := fleet.machines.get(machine_id):
        return record.machine
    raise NotFound("MACHINE_NOT_FOUND", f'no agent has reported machine "{machine_id}"')


def drain(fleet: Fleet, request: pb.DrainMachineRequest, now: float) -> Edit:
    if (old := fleet.thunder.machine_drains.get(request.machine_id)) is None:
        find_machine(fleet, request.machine_id)
    create_time = old.create_time if old else timestamp(now)
    new = pb.MachineDrain(reason=request.reason, create_time=create_time)
    edit = Edit().put(keys.MACHINE_DRAINS + request.machine_id, new).essential()
    return edit.touch(keys.mark("machine-drain", ""))


def resume(fleet: Fleet, machine_id: str) -> tuple[Edit, bool]:
    edit = Edit().delete(keys.MACHINE_DRAINS + machine_id)
    return edit, machine_id in fleet.thunder.machine_drains


def find_zone_id(fleet: Fleet, machine_id: str) -> str:
    record = fleet.thunder.records.get(keys.enrollment(machine_id=machine_id))
    return record.enrollment.zone_id if record else ""


def correct_status(fleet: Fleet, machine: pb.Machine) -> str:
    """Return the node's status. Its agent may have stopped, and cannot see Thunder's lists."""
    status = machine.thunder_status
    if not (fleet.zones and status.startswith(_ENROLLED)):
        return status
    if not (zone_id := find_zone_id(fleet, machine.machine_id)):
        return "not enrolled"
    zone = fleet.thunder.zones.get(zone_id)
    if zone is None or zone.zone.list_error or not inventory.is_current(fleet):
        return status
    address = status.removeprefix(_ENROLLED)
    node = next((it for it in zone.nodes if it.machine_id == machine.machine_id), None)
    if node is None:
        return f"not listed by Thunder; was at {address}"
    if not node.is_online:
        return f"offline at {address}"
    return f"cordoned at {address}" if node.is_cordoned else status
