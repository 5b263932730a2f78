"""The handlers of MachineService."""

from copy import copy

from rewarm import v1 as pb
from rewarm._values.times import duration
from rewarm.errors import NotFound
from rewarm_server.api.paging import Pager
from rewarm_server.machines import reports
from rewarm_server.rpc.call import Call


async def report_machine(request: pb.ReportMachineRequest, call: Call) -> pb.ReportMachineResponse:
    policy = call.namespace.policy
    response = pb.ReportMachineResponse(
        lease_ttl=duration(policy.lease), heartbeat_interval=duration(policy.heartbeat_interval)
    )
    return await call.mirror.transact(
        lambda fleet: (reports.report(fleet, request, call.caller, policy.lease), response)
    )


async def get_machine(request: pb.GetMachineRequest, call: Call) -> pb.GetMachineResponse:
    if record := (await call.mirror.latest()).machines.get(request.machine_id):
        return pb.GetMachineResponse(machine=_with_zone_warning(record.machine, call))
    raise NotFound("MACHINE_NOT_FOUND", f'no agent has reported machine "{request.machine_id}"')


async def list_machines(request: pb.ListMachinesRequest, call: Call) -> pb.ListMachinesResponse:
    pager = Pager(request, call.namespace.name)
    page, token = pager.take_sorted((await call.mirror.latest()).machines)
    machines = (_with_zone_warning(record.machine, call) for record in page)
    return pb.ListMachinesResponse(machines=machines, next_page_token=token)


async def delete_machine(request: pb.DeleteMachineRequest, call: Call) -> pb.DeleteMachineResponse:
    deleted = await call.mirror.transact(
        lambda fleet: reports.delete(fleet, request.machine_id, call.caller)
    )
    return pb.DeleteMachineResponse(deleted=deleted)


def _with_zone_warning(machine: pb.Machine, call: Call) -> pb.Machine:
    # The agent cannot detect a wrong zone. Moving the node would disconnect its clients.
    if (broker := call.namespace.broker) and broker.zones.is_misplaced(machine):
        machine = copy(machine)
        machine.thunder_status = f"outside its pool's zone; {machine.thunder_status}"
    return machine
