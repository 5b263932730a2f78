"""The handlers of SandboxService."""

from collections.abc import AsyncIterator
from itertools import islice

from rewarm import v1 as pb
from rewarm._host import v1 as host_pb
from rewarm._values.sandboxes import DEFAULT_GRACE_SECONDS, has_ended
from rewarm._values.times import seconds
from rewarm.errors import FailedPrecondition, NotFound
from rewarm_server.api.paging import Pager
from rewarm_server.operations import launch, snapshots, stop
from rewarm_server.rpc.call import Call
from rewarm_server.sandboxes import records
from rewarm_server.worker_clients import WorkerUnreachable

_INSPECT_TIMEOUT = 3
# A page scans at most this many records, so that a rarely matching filter blocks no other call.
_MAX_SCANNED = 5000


async def create_sandbox(request: pb.CreateSandboxRequest, call: Call) -> pb.CreateSandboxResponse:
    return pb.CreateSandboxResponse(sandbox=await launch.launch_sandbox(call.namespace, request))


async def get_sandbox(request: pb.GetSandboxRequest, call: Call) -> pb.GetSandboxResponse:
    sandbox = records.find(await call.mirror.latest(), request.sandbox_id)
    if sandbox.state in (pb.SANDBOX_STATE_STARTING, pb.SANDBOX_STATE_CHECKPOINTING):
        worker_clients = call.namespace.worker_clients
        try:
            async with worker_clients.for_sandbox(call.mirror.view, sandbox) as client:
                inspect = host_pb.InspectRequest(launch_id=sandbox.launch_id)
                response = await client.call(inspect, host_pb.InspectResponse, _INSPECT_TIMEOUT)
                sandbox.progress.CopyFrom(response.sandbox.progress)
        except WorkerUnreachable as error:
            sandbox.warnings.append(str(error))
        except (NotFound, FailedPrecondition):
            pass  # The launch has not reached the worker yet, or the worker was just deleted.
    return pb.GetSandboxResponse(sandbox=sandbox)


async def list_sandboxes(request: pb.ListSandboxesRequest, call: Call) -> pb.ListSandboxesResponse:
    pager = Pager(request, call.namespace.name)
    fleet = await call.mirror.latest()
    ids = list(islice(fleet.sandboxes.ids_after(pager.after), _MAX_SCANNED))
    sandboxes = (records.to_api(fleet, fleet.sandboxes.get(sandbox_id)) for sandbox_id in ids)
    page, token = pager.take(
        (sandbox.sandbox_id, sandbox)
        for sandbox in sandboxes
        if sandbox
        and request.worker_id in ("", sandbox.worker_id)
        and (request.include_ended or not has_ended(sandbox))
    )
    if not token and len(ids) == _MAX_SCANNED:
        token = pager.encode_token(ids[-1])
    return pb.ListSandboxesResponse(sandboxes=page, next_page_token=token)


async def exec_sandbox(
    request: pb.ExecSandboxRequest, call: Call
) -> AsyncIterator[pb.ExecSandboxResponse]:
    sandbox = records.find(await call.mirror.latest(), request.sandbox_id)
    async with call.namespace.worker_clients.for_sandbox(call.mirror.view, sandbox) as client:
        worker_request = host_pb.ExecRequest(launch_id=sandbox.launch_id, command=request.command)
        async for response in client.stream(worker_request, host_pb.ExecResponse):
            yield response.output


async def stream_logs(
    request: pb.StreamLogsRequest, call: Call
) -> AsyncIterator[pb.StreamLogsResponse]:
    sandbox = records.find(await call.mirror.latest(), request.sandbox_id)
    async with call.namespace.worker_clients.for_sandbox(call.mirror.view, sandbox) as client:
        worker_request = host_pb.LogsRequest(launch_id=sandbox.launch_id, follow=request.follow)
        async for response in client.stream(worker_request, host_pb.LogsResponse):
            yield response.output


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
