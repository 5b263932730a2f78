"""The handlers of SandboxService."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import cast

from google.protobuf.message import Message

from rewarm import v1 as pb
from rewarm._host import v1 as host_pb
from rewarm._values.sandboxes import DEFAULT_GRACE_SECONDS, has_ended
from rewarm._values.times import seconds
from rewarm.errors import FailedPrecondition, Internal, NotFound
from rewarm_server.access.grants import Grant
from rewarm_server.api.paging import Pager
from rewarm_server.operations import guest, launch, lifecycle, logs, snapshots, stop
from rewarm_server.operations.lifecycle import Deadline, Target
from rewarm_server.rpc.call import Call
from rewarm_server.sandboxes import lifecycles, queries, records
from rewarm_server.worker_clients import WorkerUnreachable

_SandboxRequest = (
    pb.CheckpointSandboxRequest
    | pb.SuspendSandboxRequest
    | pb.ResumeSandboxRequest
    | pb.MoveSandboxRequest
)

_INSPECT_TIMEOUT = 3
# A page scans at most this many records, so that a rarely matching filter blocks no other call.
_MAX_SCANNED = 5000
# A longer cursor would make a page token that ListFilesRequest does not accept.
_MAX_CURSOR_LENGTH = 600


async def create_sandbox(request: pb.CreateSandboxRequest, call: Call) -> pb.CreateSandboxResponse:
    return await launch.launch_sandbox(call.namespace, request)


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
    metadata, ended = dict(request.metadata), request.include_ended
    ids, last_id = queries.scan(fleet, metadata, pager.after, _MAX_SCANNED, include_ended=ended)
    sandboxes = (records.get(fleet, sandbox_id) for sandbox_id in ids)
    page, token = pager.take(
        (sandbox.sandbox_id, sandbox)
        for sandbox in sandboxes
        if sandbox
        and request.worker_id in ("", sandbox.worker_id)
        and queries.matches(sandbox, metadata, include_ended=ended)
    )
    if last_id and not token:
        token = pager.encode_token(last_id)
    return pb.ListSandboxesResponse(sandboxes=page, next_page_token=token)


async def watch_sandboxes(
    request: pb.WatchSandboxesRequest, call: Call
) -> AsyncIterator[pb.WatchSandboxesResponse]:
    fleet = await call.mirror.latest()
    async with aclosing(queries.watch(fleet, dict(request.metadata))) as messages:
        async for message in messages:
            yield message


async def checkpoint_sandbox(
    request: pb.CheckpointSandboxRequest, call: Call
) -> pb.CheckpointSandboxResponse:
    sandbox = await lifecycle.wake(call.namespace, _target(request, call))
    record = call.mirror.view.sandboxes.get(sandbox.sandbox_id)
    # A repeated call joins the checkpoint under way, for which a sync would have to wait.
    is_repeated = sandbox.state == pb.SANDBOX_STATE_CHECKPOINTING
    if record and lifecycles.must_sync(record) and not is_repeated:
        # The snapshot takes its egress rules from the worker, which has missed an update.
        await lifecycle.sync(call.namespace, record)
    snapshot = await snapshots.checkpoint_sandbox(call.namespace, sandbox, request)
    return pb.CheckpointSandboxResponse(snapshot=snapshot)


async def stop_sandbox(request: pb.StopSandboxRequest, call: Call) -> pb.StopSandboxResponse:
    has_grace = request.HasField("grace_period")
    grace = seconds(request.grace_period) if has_grace else DEFAULT_GRACE_SECONDS
    sandbox = await stop.stop_sandbox(
        call.namespace, request.sandbox_id, grace, request.sandbox_uid
    )
    return pb.StopSandboxResponse(sandbox=sandbox)


async def suspend_sandbox(
    request: pb.SuspendSandboxRequest, call: Call
) -> pb.SuspendSandboxResponse:
    sandbox = await lifecycle.suspend(call.namespace, _target(request, call))
    return pb.SuspendSandboxResponse(sandbox=sandbox)


async def resume_sandbox(request: pb.ResumeSandboxRequest, call: Call) -> pb.ResumeSandboxResponse:
    sandbox = await lifecycle.resume(call.namespace, _target(request, call), force=request.force)
    return pb.ResumeSandboxResponse(sandbox=sandbox)


async def move_sandbox(request: pb.MoveSandboxRequest, call: Call) -> pb.MoveSandboxResponse:
    sandbox = await lifecycle.move(call.namespace, _target(request, call), request.worker_id)
    return pb.MoveSandboxResponse(sandbox=sandbox)


async def update_sandbox(request: pb.UpdateSandboxRequest, call: Call) -> pb.UpdateSandboxResponse:
    sandbox = await lifecycle.update(call.namespace, request, _deadline(call))
    return pb.UpdateSandboxResponse(sandbox=sandbox)


async def get_sandbox_url(request: pb.GetSandboxUrlRequest, call: Call) -> pb.GetSandboxUrlResponse:
    if (origin := call.namespaces.gateway_origin) is None:
        message = (
            "this server knows of no gateway; start it with --gateway-listen, "
            "or with --gateway-domain if other replicas are the gateways"
        )
        raise FailedPrecondition("GATEWAY_OFF", message)
    sandbox = records.find(await call.mirror.latest(), request.sandbox_id, request.sandbox_uid)
    if has_ended(sandbox):
        raise records.not_running_error(sandbox)
    grant = Grant(call.namespace.name, sandbox.sandbox_id, records.uid_of(sandbox), request.port)
    token = call.namespaces.signer.sign(grant)
    return pb.GetSandboxUrlResponse(url=origin.url(grant.label), access_token=token)


def exec_sandbox(request: pb.ExecSandboxRequest, call: Call) -> AsyncIterator[Message]:
    return guest.exec_command(call.namespace, request, _deadline(call))


def stream_logs(request: pb.StreamLogsRequest, call: Call) -> AsyncIterator[Message]:
    return logs.stream_logs(call.namespace, request)


def attach_process(request: pb.AttachProcessRequest, call: Call) -> AsyncIterator[Message]:
    return guest.attach_process(call.namespace, request, _deadline(call))


def read_file(request: pb.ReadFileRequest, call: Call) -> AsyncIterator[Message]:
    return guest.read_file(call.namespace, request, _deadline(call))


async def write_file(
    first: pb.WriteFileRequest, call: Call, chunks: AsyncIterator[bytes]
) -> pb.WriteFileResponse:
    return await guest.write_file(call.namespace, first, chunks, _deadline(call))


async def list_files(request: pb.ListFilesRequest, call: Call) -> pb.ListFilesResponse:
    """Forward the call, and wrap the worker's cursor in a page token as every other list has."""
    pager = Pager(request, call.namespace.name)
    request.page_size, request.page_token = pager.size, pager.after
    response = cast(
        pb.ListFilesResponse, await guest.call(call.namespace, request, _deadline(call))
    )
    if cursor := response.next_page_token:
        if len(cursor) > _MAX_CURSOR_LENGTH or not cursor.isascii() or cursor == pager.after:
            raise Internal("WORKER_BUG", "the sandbox's worker returned an invalid page cursor")
        response.next_page_token = pager.encode_token(cursor)
    return response


async def _forward(request: guest.UnaryRequest, call: Call) -> Message:
    return await guest.call(call.namespace, request, _deadline(call))


start_process = write_process = resize_process = signal_process = list_processes = _forward
stat_file = make_directory = move_file = remove_file = _forward


def _deadline(call: Call) -> Deadline:
    return Deadline.within(call.time_remaining())._replace(may_resume=call.may_resume)


def _target(request: _SandboxRequest, call: Call) -> Target:
    return Target(request.sandbox_id, request.sandbox_uid, _deadline(call))
