"""The handlers of MachineService."""

from rewarm import v1 as pb
from rewarm.times import duration
from rewarm_server.machines import reports
from rewarm_server.rpc.call import Call
from rewarm_server.rpc.paging import Pager


async def report_machine(request: pb.ReportMachineRequest, call: Call) -> pb.ReportMachineResponse:
    terms = call.namespace.terms
    response = pb.ReportMachineResponse(
        lease_ttl=duration(terms.lease), heartbeat_interval=duration(terms.heartbeat_interval)
    )
    return await call.mirror.transact(
        lambda fleet: (reports.report(fleet, request, call.caller, terms.lease), response)
    )


async def list_machines(request: pb.ListMachinesRequest, call: Call) -> pb.ListMachinesResponse:
    pager = Pager(request, call.namespace.name)
    page, token = pager.take_sorted((await call.mirror.latest()).machines)
    response = pb.ListMachinesResponse(
        machines=[each.machine for each in page], next_page_token=token
    )
    # The agent cannot know this. Nor is the node moved, which would cut off its clients.
    for machine in response.machines:
        if (broker := call.namespace.broker) and broker.zones.is_misplaced(machine):
            machine.thunder_status = f"outside its pool's zone; {machine.thunder_status}"
    return response


async def delete_machine(request: pb.DeleteMachineRequest, call: Call) -> pb.DeleteMachineResponse:
    deleted = await call.mirror.transact(
        lambda fleet: reports.delete(fleet, request.machine_id, call.caller)
    )
    return pb.DeleteMachineResponse(deleted=deleted)
