"""What a machine's report changes, and what its silence does."""

import copy

from rewarm import v1 as pb
from rewarm_server.access.caller import Caller
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.thunder import enrollments
from rewarm_server.v1.records_pb2 import MachineRecord
from rewarm_server.workers.liveness import LeasePolicy, LossTimes


def report(fleet: Fleet, request: pb.ReportMachineRequest, caller: Caller, lease: float) -> Edit:
    machine = pb.Machine(
        machine_id=request.machine_id,
        pool=request.pool,
        unhealthy_reason=request.unhealthy_reason,
        thunder_status=request.thunder_status,
    )
    old = _owned(fleet, request.machine_id, request.pool, caller)
    new = MachineRecord(machine=machine, confined=bool(caller.pool))
    key = keys.MACHINES + request.machine_id
    edit = Edit(key).lease(key, lease)
    return edit if new == old else edit.put(key, new)


def renew(fleet: Fleet, machine_id: str, pool: str, caller: Caller, lease: float) -> Edit:
    """A node's enrollment must have a machine whose silence can end it, even before any report."""
    last = fleet.machines.get(machine_id, MachineRecord()).machine
    request = pb.ReportMachineRequest(
        machine_id=machine_id,
        pool=pool,
        unhealthy_reason=last.unhealthy_reason,
        thunder_status=last.thunder_status,
    )
    return report(fleet, request, caller, lease)


def delete(fleet: Fleet, machine_id: str, caller: Caller) -> tuple[Edit, bool]:
    old = _owned(fleet, machine_id, None, caller)
    return _remove(fleet, machine_id), old is not None


def silence(fleet: Fleet, policy: LeasePolicy) -> LossTimes:
    lost_times = (each.lost_time for each in fleet.machines.values() if each.lost_time)
    return LossTimes(lost_times, len(fleet.machines), policy)


def expire(
    fleet: Fleet, record: MachineRecord, others: LossTimes, policy: LeasePolicy, now: float
) -> Edit:
    """A revocation is for good, and cuts off the node's clients, so it waits for the purge."""
    key = keys.MACHINES + record.machine.machine_id
    edit = Edit().lease(key, policy.purge_after)
    if not record.lost_time:
        lost = copy.copy(record)
        lost.lost_time, lost.machine.lost = now, True
        return edit.put(key, lost)
    return (
        edit
        if others.mass_loss_size(record.lost_time)
        else _remove(fleet, record.machine.machine_id)
    )


def _owned(fleet: Fleet, machine_id: str, pool: str | None, caller: Caller) -> MachineRecord | None:
    caller.check_machine(machine_id, pool)
    if old := fleet.machines.get(machine_id):
        caller.check_machine(machine_id, old.machine.pool)
    return old


def _remove(fleet: Fleet, machine_id: str) -> Edit:
    edit = Edit().delete(keys.MACHINES + machine_id)
    enrollments.end(edit, fleet, keys.enrollment(machine_id=machine_id))
    return edit
