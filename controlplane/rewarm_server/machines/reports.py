"""Edits for a machine's report, its deletion and the expiry of its lease."""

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
    old = _authorized_record(fleet, request.machine_id, request.pool, caller)
    new = MachineRecord(machine=machine, confined=bool(caller.pool))
    key = keys.MACHINES + request.machine_id
    edit = Edit(key).lease(key, lease)
    return edit if new == old else edit.put(key, new)


def renew(fleet: Fleet, machine_id: str, pool: str, caller: Caller, lease: float) -> Edit:
    """Renew or create a machine, so that its node's enrollment has a lease to expire with."""
    last = fleet.machines.get(machine_id, MachineRecord()).machine
    request = pb.ReportMachineRequest(
        machine_id=machine_id,
        pool=pool,
        unhealthy_reason=last.unhealthy_reason,
        thunder_status=last.thunder_status,
    )
    return report(fleet, request, caller, lease)


def delete(fleet: Fleet, machine_id: str, caller: Caller) -> tuple[Edit, bool]:
    existed = _authorized_record(fleet, machine_id, None, caller) is not None
    return _remove(fleet, machine_id), existed


def machine_loss_times(fleet: Fleet, policy: LeasePolicy) -> LossTimes:
    lost_times = (record.lost_time for record in fleet.machines.values() if record.lost_time)
    return LossTimes(lost_times, len(fleet.machines), policy)


def expire(
    fleet: Fleet, record: MachineRecord, loss_times: LossTimes, policy: LeasePolicy, now: float
) -> Edit:
    """Mark a machine as lost, or purge it. Only the purge revokes its node, which is final."""
    key = keys.MACHINES + record.machine.machine_id
    edit = Edit().lease(key, policy.purge_after)
    if not record.lost_time:
        lost = copy.copy(record)
        lost.lost_time, lost.machine.lost = now, True
        return edit.put(key, lost)
    is_mass_loss = loss_times.mass_loss_size(record.lost_time)
    return edit if is_mass_loss else _remove(fleet, record.machine.machine_id)


def _authorized_record(
    fleet: Fleet, machine_id: str, pool: str | None, caller: Caller
) -> MachineRecord | None:
    caller.check_machine(machine_id, pool)
    if record := fleet.machines.get(machine_id):
        caller.check_machine(machine_id, record.machine.pool)
    return record


def _remove(fleet: Fleet, machine_id: str) -> Edit:
    edit = Edit().delete(keys.MACHINES + machine_id)
    enrollments.end(edit, fleet, keys.enrollment(machine_id=machine_id))
    return edit
