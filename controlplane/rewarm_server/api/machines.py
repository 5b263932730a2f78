"""The handlers of MachineService."""

from copy import copy

from rewarm import v1 as pb
from rewarm._values.times import duration
from rewarm_server.api.paging import Pager
from rewarm_server.fleet import zone_capacity
from rewarm_server.machines import nodes, reports
from rewarm_server.rpc.call import Call


async def report_machine(request: pb.ReportMachineRequest, call: Call) -> pb.ReportMachineResponse:
    policy = call.namespace.policy
    await call.mirror.write(lambda fleet: reports.report(fleet, request, call.caller, policy.lease))
    return pb.ReportMachineResponse(
        lease_ttl=duration(policy.lease), heartbeat_interval=duration(policy.heartbeat_interval)
    )


async def get_machine(request: pb.GetMachineRequest, call: Call) -> pb.GetMachineResponse:
    machine = nodes.find_machine(await call.mirror.latest(), request.machine_id)
    return pb.GetMachineResponse(machine=_describe(machine, call))


async def list_machines(request: pb.ListMachinesRequest, call: Call) -> pb.ListMachinesResponse:
    pager = Pager(request, call.namespace.name)
    page, token = pager.take_sorted((await call.mirror.latest()).machines)
    machines = (_describe(record.machine, call) for record in page)
    return pb.ListMachinesResponse(machines=machines, next_page_token=token)


async def delete_machine(request: pb.DeleteMachineRequest, call: Call) -> pb.DeleteMachineResponse:
    deleted = await call.mirror.transact(
        lambda fleet: reports.delete(fleet, request.machine_id, call.caller)
    )
    return pb.DeleteMachineResponse(deleted=deleted)


async def drain_machine(request: pb.DrainMachineRequest, call: Call) -> pb.DrainMachineResponse:
    await call.mirror.write(lambda fleet: nodes.drain(fleet, request, call.mirror.now()))
    fleet = call.mirror.view
    zone_id = nodes.find_zone_id(fleet, request.machine_id)
    capacities = zone_capacity.describe(fleet, zone_id) if zone_id else []
    return pb.DrainMachineResponse(capacities=capacities)


async def resume_machine(request: pb.ResumeMachineRequest, call: Call) -> pb.ResumeMachineResponse:
    resumed = await call.mirror.transact(lambda fleet: nodes.resume(fleet, request.machine_id))
    return pb.ResumeMachineResponse(resumed=resumed)


def _describe(reported: pb.Machine, call: Call) -> pb.Machine:
    fleet, machine = call.mirror.view, copy(reported)
    machine.thunder_status = nodes.correct_status(fleet, machine)
    # The agent cannot detect a wrong zone. Moving the node would disconnect its clients.
    if (broker := call.namespace.broker) and broker.zones.is_misplaced(machine):
        machine.thunder_status = f"outside its pool's zone; {machine.thunder_status}"
    if drain := fleet.thunder.machine_drains.get(machine.machine_id):
        machine.drain.CopyFrom(drain)
    return machine
