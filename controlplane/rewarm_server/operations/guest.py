"""Forwards calls on a sandbox's processes, files and logs to its worker. Nothing is retried."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from copy import copy
from typing import Any, Protocol

from google.protobuf.message import Message

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._values.text import snake_case
from rewarm.errors import FailedPrecondition
from rewarm_server.operations.context import Namespace
from rewarm_server.sandboxes import records
from rewarm_server.worker_clients import WorkerClient

UnaryRequest = (
    pb.StartProcessRequest
    | pb.WriteProcessRequest
    | pb.ResizeProcessRequest
    | pb.SignalProcessRequest
    | pb.ListProcessesRequest
    | pb.ListFilesRequest
    | pb.StatFileRequest
    | pb.MakeDirectoryRequest
    | pb.MoveFileRequest
    | pb.RemoveFileRequest
)


class _Request(Protocol):
    sandbox_id: str


async def call(namespace: Namespace, request: UnaryRequest) -> Message:
    """Forward a unary call, and return its response. A ListFiles has the worker's page tokens."""
    rpc = request.DESCRIPTOR.name.removesuffix("Request")
    fields: dict[str, Any] = {snake_case(rpc): request}
    async with _connect(namespace, request, rpc) as (client, launch_id):
        forwarded = calls.GuestRequest(launch_id=launch_id, **fields)
        response = await client.call(forwarded, calls.GuestResponse)
    result: Message = getattr(response, snake_case(rpc))
    return result


async def exec_command(
    namespace: Namespace, request: pb.ExecSandboxRequest
) -> AsyncGenerator[pb.ExecSandboxResponse, None]:
    options = copy(request)
    options.ClearField("command")
    options.ClearField("sandbox_uid")
    names = ", ".join(field.name for field, _ in options.ListFields() if field.name != "sandbox_id")
    feature = f"ExecSandbox with {names}" if names else None
    async with _connect(namespace, request, feature) as (client, launch_id):
        forwarded = calls.ExecRequest(
            launch_id=launch_id, command=request.command, options=options if names else None
        )
        async for response in client.stream(forwarded, calls.ExecResponse):
            yield response.output


async def attach_process(
    namespace: Namespace, request: pb.AttachProcessRequest
) -> AsyncGenerator[pb.AttachProcessResponse, None]:
    async with _connect(namespace, request, "AttachProcess") as (client, launch_id):
        forwarded = calls.AttachRequest(launch_id=launch_id, request=request)
        async for response in client.stream(forwarded, calls.AttachResponse):
            yield response.output


async def read_file(
    namespace: Namespace, request: pb.ReadFileRequest
) -> AsyncGenerator[pb.ReadFileResponse, None]:
    async with _connect(namespace, request, "ReadFile") as (client, launch_id):
        forwarded = calls.ReadRequest(launch_id=launch_id, request=request)
        async for response in client.stream(forwarded, calls.ReadResponse):
            yield response.output


async def write_file(
    namespace: Namespace, first: pb.WriteFileRequest, chunks: AsyncIterable[bytes]
) -> pb.WriteFileResponse:
    """Write the data of `first` and then the chunks. If `chunks` raises, nothing is written."""

    async def requests(launch_id: str) -> AsyncIterator[calls.WriteRequest]:
        yield calls.WriteRequest(launch_id=launch_id, request=first)
        async for chunk in chunks:
            # Passing a nested message to the constructor would copy the chunk once more.
            request = calls.WriteRequest()
            request.request.data = chunk
            yield request
        yield calls.WriteRequest(commit=True)

    async with _connect(namespace, first, "WriteFile") as (client, launch_id):
        return (await client.upload(requests(launch_id), calls.WriteResponse)).output


async def stream_logs(
    namespace: Namespace, request: pb.StreamLogsRequest
) -> AsyncGenerator[pb.StreamLogsResponse, None]:
    fleet = await namespace.mirror.latest()
    launch = records.find(fleet, request.sandbox_id, request.sandbox_uid)
    if request.previous:
        launch = records.find_previous(fleet, request.sandbox_id, request.previous)
    async with namespace.worker_clients.for_sandbox(fleet, launch) as client:
        forwarded = calls.LogsRequest(launch_id=launch.launch_id, follow=request.follow)
        async for response in client.stream(forwarded, calls.LogsResponse):
            yield response.output


@contextlib.asynccontextmanager
async def _connect(
    namespace: Namespace, request: _Request, init_feature: str | None
) -> AsyncIterator[tuple[WorkerClient, str]]:
    """Yield a client of the sandbox's worker, and the launch's id, for a call into the sandbox.

    `init_feature` names the part of the call that needs init, if any. A worker without init would
    ignore the fields that it does not know, so the call is refused here.
    """
    fleet = await namespace.mirror.latest()
    # A call on a process has no uid, since no unrelated sandbox has that process's id.
    sandbox = records.find(fleet, request.sandbox_id, getattr(request, "sandbox_uid", ""))
    worker = fleet.workers.get(sandbox.worker_id)
    if init_feature and worker and protocol.INIT not in worker.capabilities:
        raise FailedPrecondition(
            "SANDBOX_HAS_NO_INIT",
            f'{init_feature} needs init, which worker "{worker.id}" does not run in sandbox '
            f'"{sandbox.sandbox_id}"; upgrade rewarm-worker, and create the sandbox again',
        )
    async with namespace.worker_clients.for_sandbox(fleet, sandbox) as client:
        yield client, sandbox.launch_id
