"""The handlers of SandboxService."""

from collections.abc import AsyncIterator
from itertools import islice

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._values.sandboxes import DEFAULT_GRACE_SECONDS, has_ended
from rewarm._values.times import seconds
from rewarm.errors import FailedPrecondition, NotFound
from rewarm_server.api.paging import Pager
from rewarm_server.operations import launch, snapshots, stop
from rewarm_server.rpc.call import Call
from rewarm_server.sandboxes import records
from rewarm_server.worker_clients import WorkerUnreachable

_INSPECT_SECONDS = 3
# A filter that matches little gives short pages, rather than hold up other calls.
_RECORDS_PER_PAGE = 5000


async def create_sandbox(request: pb.CreateSandboxRequest, call: Call) -> pb.CreateSandboxResponse:
    return pb.CreateSandboxResponse(sandbox=await launch.launch_sandbox(call.namespace, request))


async def get_sandbox(request: pb.GetSandboxRequest, call: Call) -> pb.GetSandboxResponse:
    sandbox = records.find(await call.mirror.latest(), request.sandbox_id)
    if sandbox.state in (pb.SANDBOX_STATE_STARTING, pb.SANDBOX_STATE_CHECKPOINTING):
        try:
            async with call.namespace.worker_clients.for_sandbox(
                call.mirror.view, sandbox
            ) as client:
                inspect = calls.InspectRequest(launch_id=sandbox.launch_id)
                answer = await client.call(inspect, calls.InspectResponse, _INSPECT_SECONDS)
                sandbox.progress.CopyFrom(answer.sandbox.progress)
        except WorkerUnreachable as error:
            sandbox.warnings.append(str(error))
        except (NotFound, FailedPrecondition):
            pass  # The launch has yet to arrive there, or the worker has just gone.
    return pb.GetSandboxResponse(sandbox=sandbox)


async def list_sandboxes(request: pb.ListSandboxesRequest, call: Call) -> pb.ListSandboxesResponse:
    pager = Pager(request, call.namespace.name)
    fleet = await call.mirror.latest()
    ids = list(islice(fleet.sandboxes.ids_after(pager.after), _RECORDS_PER_PAGE))
    page, token = pager.take(
        (each.sandbox_id, each)
        for each in (records.to_api(fleet, fleet.sandboxes.get(sandbox_id)) for sandbox_id in ids)
        if each
        and request.worker_id in ("", each.worker_id)
        and (request.include_ended or not has_ended(each))
    )
    if not token and len(ids) == _RECORDS_PER_PAGE:
        token = pager.token(ids[-1])
    return pb.ListSandboxesResponse(sandboxes=page, next_page_token=token)


async def exec_sandbox(
    request: pb.ExecSandboxRequest, call: Call
) -> AsyncIterator[pb.ExecSandboxResponse]:
    sandbox = records.find(await call.mirror.latest(), request.sandbox_id)
    async with call.namespace.worker_clients.for_sandbox(call.mirror.view, sandbox) as client:
        wanted = calls.ExecRequest(launch_id=sandbox.launch_id, command=request.command)
        async for answer in client.stream(wanted, calls.ExecResponse):
            yield answer.output


async def stream_logs(
    request: pb.StreamLogsRequest, call: Call
) -> AsyncIterator[pb.StreamLogsResponse]:
    sandbox = records.find(await call.mirror.latest(), request.sandbox_id)
    async with call.namespace.worker_clients.for_sandbox(call.mirror.view, sandbox) as client:
        wanted = calls.LogsRequest(launch_id=sandbox.launch_id, follow=request.follow)
        async for answer in client.stream(wanted, calls.LogsResponse):
            yield answer.output


async def checkpoint_sandbox(
    request: pb.CheckpointSandboxRequest, call: Call
) -> pb.CheckpointSandboxResponse:
    snapshot = await snapshots.checkpoint_sandbox(call.namespace, request)
    return pb.CheckpointSandboxResponse(snapshot=snapshot)


async def stop_sandbox(request: pb.StopSandboxRequest, call: Call) -> pb.StopSandboxResponse:
    has_grace = request.HasField("grace_period")
    grace = seconds(request.grace_period) if has_grace else DEFAULT_GRACE_SECONDS
    sandbox = await stop.stop_sandbox(call.namespace, request.sandbox_id, grace)
    return pb.StopSandboxResponse(sandbox=sandbox)
