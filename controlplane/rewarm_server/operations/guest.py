"""Forwards calls on a sandbox's processes and files to its worker, after waking the sandbox."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from copy import copy
from typing import Any, Protocol, TypeVar

from google.protobuf.message import Message

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._values.sandboxes import has_ended
from rewarm._values.text import snake_case
from rewarm.errors import FailedPrecondition, RewarmError, Unavailable
from rewarm_server.operations import handovers, lifecycle
from rewarm_server.operations.context import Namespace
from rewarm_server.operations.lifecycle import Deadline, Target
from rewarm_server.sandboxes import records
from rewarm_server.worker_clients import Tunnel, WorkerClient, WorkerUnreachable

Response = TypeVar("Response")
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
# A worker restarts in a few seconds, which its self-test takes most of.
_WORKER_RESTART_SECONDS = 15


class _Request(Protocol):
    sandbox_id: str


async def call(namespace: Namespace, request: UnaryRequest, deadline: Deadline) -> Message:
    """Forward a unary call, and return its response. A ListFiles has the worker's page tokens."""
    rpc = request.DESCRIPTOR.name.removesuffix("Request")
    fields: dict[str, Any] = {snake_case(rpc): request}

    async def forward(client: WorkerClient, launch_id: str) -> AsyncIterator[Message]:
        forwarded = calls.GuestRequest(launch_id=launch_id, **fields)
        yield getattr(await client.call(forwarded, calls.GuestResponse), snake_case(rpc))

    (response,) = [
        each async for each in _wake_and_forward(namespace, request, deadline, rpc, forward)
    ]
    return response


def exec_command(
    namespace: Namespace, request: pb.ExecSandboxRequest, deadline: Deadline
) -> AsyncGenerator[pb.ExecSandboxResponse, None]:
    options = copy(request)
    options.ClearField("command")
    options.ClearField("sandbox_uid")
    names = ", ".join(field.name for field, _ in options.ListFields() if field.name != "sandbox_id")

    async def forward(
        client: WorkerClient, launch_id: str
    ) -> AsyncIterator[pb.ExecSandboxResponse]:
        forwarded = calls.ExecRequest(
            launch_id=launch_id, command=request.command, options=options if names else None
        )
        async for response in client.stream(forwarded, calls.ExecResponse):
            yield response.output

    return _wake_and_forward(
        namespace, request, deadline, names and f"ExecSandbox with {names}", forward
    )


def attach_process(
    namespace: Namespace, request: pb.AttachProcessRequest, deadline: Deadline
) -> AsyncGenerator[pb.AttachProcessResponse, None]:
    async def forward(
        client: WorkerClient, launch_id: str
    ) -> AsyncIterator[pb.AttachProcessResponse]:
        forwarded = calls.AttachRequest(launch_id=launch_id, request=request)
        try:
            async for response in client.stream(forwarded, calls.AttachResponse):
                yield response.output
        except Unavailable as error:
            if error.reason == "SANDBOX_CONNECTION_LOST":
                # Wait until a suspend is visible. Otherwise the caller would attach again,
                # which would resume the sandbox.
                with contextlib.suppress(RewarmError):
                    await handovers.settle(namespace, request.sandbox_id)
            raise

    return _wake_and_forward(namespace, request, deadline, "AttachProcess", forward)


def read_file(
    namespace: Namespace, request: pb.ReadFileRequest, deadline: Deadline
) -> AsyncGenerator[pb.ReadFileResponse, None]:
    async def forward(client: WorkerClient, launch_id: str) -> AsyncIterator[pb.ReadFileResponse]:
        forwarded = calls.ReadRequest(launch_id=launch_id, request=request)
        async for response in client.stream(forwarded, calls.ReadResponse):
            yield response.output

    return _wake_and_forward(namespace, request, deadline, "ReadFile", forward)


async def write_file(
    namespace: Namespace,
    first: pb.WriteFileRequest,
    chunks: AsyncIterable[bytes],
    deadline: Deadline,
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

    async def forward(client: WorkerClient, launch_id: str) -> AsyncIterator[pb.WriteFileResponse]:
        try:
            yield (await client.upload(requests(launch_id), calls.WriteResponse)).output
        except Unavailable as error:
            if error.reason != "SANDBOX_MOVING":
                raise
            # Some chunks have been consumed, so only the caller can repeat the write.
            raise Unavailable("WRITE_INTERRUPTED", error.message) from None

    (response,) = [
        each async for each in _wake_and_forward(namespace, first, deadline, "WriteFile", forward)
    ]
    return response


@contextlib.asynccontextmanager
async def open_tunnel(
    namespace: Namespace, target: Target, request: calls.TunnelRequest
) -> AsyncIterator[Tunnel]:
    """Connect to one of the sandbox's ports, and set the request's `launch_id`."""

    async def forward(client: WorkerClient, launch_id: str) -> AsyncIterator[Tunnel]:
        request.launch_id = launch_id
        yield await client.open_tunnel(request)

    sandbox = pb.GetSandboxUrlRequest(sandbox_id=target.sandbox_id, sandbox_uid=target.uid)
    tunnels = _wake_and_forward(namespace, sandbox, target.deadline, "The gateway", forward)
    async with contextlib.aclosing(tunnels):
        yield await anext(tunnels)


async def _wake_and_forward(
    namespace: Namespace,
    request: _Request,
    deadline: Deadline,
    init_feature: str,
    forward: Callable[[WorkerClient, str], AsyncIterator[Response]],
) -> AsyncGenerator[Response, None]:
    """Wake the sandbox, and forward a call to its launch.

    Retry if a handover gets in between, or while the worker restarts.

    `init_feature` names the part of the call that needs init, if any. A worker without init would
    ignore the fields that it does not know, so the call is refused here.
    """
    # Requests about a process have no uid, since the process id already pins the sandbox.
    target = Target(request.sandbox_id, getattr(request, "sandbox_uid", ""), deadline)
    restart: Deadline | None = None
    while True:
        sandbox, fleet = await lifecycle.wake(namespace, target), namespace.mirror.view
        if sandbox.HasField("handover"):
            raise records.not_running_error(sandbox)
        worker = fleet.workers.get(sandbox.worker_id)
        if init_feature and worker and protocol.INIT not in worker.capabilities:
            raise FailedPrecondition(
                "SANDBOX_HAS_NO_INIT",
                f'{init_feature} needs init, which worker "{worker.id}" does not run in sandbox '
                f'"{sandbox.sandbox_id}"; upgrade rewarm-worker, and create the sandbox again',
            )
        client, began = None, time.monotonic()
        try:
            async with namespace.worker_clients.for_sandbox(fleet, sandbox, enters=True) as client:
                async for response in forward(client, sandbox.launch_id):
                    yield response
            return
        except WorkerUnreachable as error:
            # Without a client only the ping has failed, so the call was never sent.
            if client or has_ended(sandbox) or (worker and worker.lost_time):
                raise
            restart = restart or deadline.at_most(_WORKER_RESTART_SECONDS)
            # The next ping may take as long as this one.
            await restart.earlier_by(time.monotonic() - began).pause_or_raise(error)
        except Unavailable as error:
            # A worker gives this reason only before a call has had any effect.
            if error.reason != "SANDBOX_MOVING":
                raise
            await deadline.pause_or_raise(error)
