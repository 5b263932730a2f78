"""The handlers of SandboxService."""

import contextlib
from collections.abc import AsyncIterator
from itertools import islice

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._values.sandboxes import DEFAULT_GRACE_SECONDS, has_ended
from rewarm._values.times import seconds
from rewarm.errors import AlreadyExists, FailedPrecondition, NotFound, Unavailable
from rewarm_server.rpc.call import Call
from rewarm_server.rpc.paging import Pager
from rewarm_server.sandboxes import launching, ownership, records
from rewarm_server.sandboxes.hosts import Host, Unreachable
from rewarm_server.snapshots import service as snapshots
from rewarm_server.v1.records_pb2 import SandboxRecord

_INSPECT_SECONDS = 3
# A filter that matches little gives short pages, rather than hold up other calls.
_RECORDS_PER_PAGE = 5000


async def create_sandbox(request: pb.CreateSandboxRequest, call: Call) -> pb.CreateSandboxResponse:
    # If the caller's leaving cancelled it, a placed sandbox would hold room and never be launched.
    sandbox = await call.namespace.launches.run(launching.launch(request, call))
    return pb.CreateSandboxResponse(sandbox=sandbox)


async def get_sandbox(request: pb.GetSandboxRequest, call: Call) -> pb.GetSandboxResponse:
    sandbox = records.find(await call.mirror.latest(), request.sandbox_id)
    if sandbox.state in (pb.SANDBOX_STATE_STARTING, pb.SANDBOX_STATE_CHECKPOINTING):
        try:
            async with _host_of(sandbox, call) as host:
                inspect = calls.InspectRequest(launch_id=sandbox.launch_id)
                answer = await host.call(inspect, calls.InspectResponse, _INSPECT_SECONDS)
                sandbox.progress.CopyFrom(answer.sandbox.progress)
        except Unreachable as error:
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
        for each in (records.shown(fleet, fleet.sandboxes.get(sandbox_id)) for sandbox_id in ids)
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
    async with _host_of(sandbox, call) as host:
        wanted = calls.ExecRequest(launch_id=sandbox.launch_id, command=request.command)
        async for answer in host.stream(wanted, calls.ExecResponse):
            yield answer.output


async def stream_logs(
    request: pb.StreamLogsRequest, call: Call
) -> AsyncIterator[pb.StreamLogsResponse]:
    sandbox = records.find(await call.mirror.latest(), request.sandbox_id)
    async with _host_of(sandbox, call) as host:
        wanted = calls.LogsRequest(launch_id=sandbox.launch_id, follow=request.follow)
        async for answer in host.stream(wanted, calls.LogsResponse):
            yield answer.output


async def checkpoint_sandbox(
    request: pb.CheckpointSandboxRequest, call: Call
) -> pb.CheckpointSandboxResponse:
    sandbox = records.find(await call.mirror.latest(), request.sandbox_id)
    lookup = pb.GetSnapshotRequest(snapshot_id=request.snapshot_id)
    ended_with = sandbox.state == pb.SANDBOX_STATE_CHECKPOINTED and sandbox.last_snapshot_id
    if ended_with != request.snapshot_id:
        if await call.namespace.catalog.needs([request.snapshot_id]):
            message = f'snapshot "{request.snapshot_id}" exists; delete it first, or use another id'
            raise AlreadyExists("SNAPSHOT_EXISTS", message)
        async with _host_of(sandbox, call) as host:
            wanted = calls.CheckpointRequest(launch_id=sandbox.launch_id, request=request)
            await host.call(wanted, calls.CheckpointResponse)
    stored = await snapshots.get_snapshot(lookup, call)
    return pb.CheckpointSandboxResponse(snapshot=stored.snapshot)


async def stop_sandbox(request: pb.StopSandboxRequest, call: Call) -> pb.StopSandboxResponse:
    mirror, sandbox_id = call.mirror, request.sandbox_id
    given = request.HasField("grace_period")
    grace = seconds(request.grace_period) if given else DEFAULT_GRACE_SECONDS
    stop = await mirror.transact(
        lambda fleet: ownership.request_stop(fleet, sandbox_id, grace, mirror.now())
    )
    ended = None
    # Nobody waits for a LOST sandbox. The leader stops it if its worker returns.
    if stop and records.is_live(mirror.view, stop.sandbox):
        try:
            ended = await call.namespace.stopper.carry_out(stop)
        except Unreachable as error:
            message = f"{error} The stop is remembered, and carried out when the worker is back"
            raise Unavailable(error.reason, message) from None
    record = SandboxRecord(sandbox=ended) if ended else mirror.view.sandboxes.get(sandbox_id)
    return pb.StopSandboxResponse(sandbox=records.shown(mirror.view, record))


def _host_of(sandbox: pb.Sandbox, call: Call) -> contextlib.AbstractAsyncContextManager[Host]:
    if worker := call.mirror.view.workers.get(sandbox.worker_id):
        return call.namespace.hosts.reach(worker)
    message = f'sandbox "{sandbox.sandbox_id}" was on worker "{sandbox.worker_id}", which is gone'
    raise FailedPrecondition("WORKER_GONE", message)
