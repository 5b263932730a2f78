"""Finds a sandbox's processes, and follows their output."""

import asyncio
from collections.abc import AsyncGenerator

from rewarm import v1 as pb
from rewarm._values.sandboxes import is_suspended
from rewarm.errors import Aborted, FailedPrecondition, NotFound, Unavailable
from rewarm_server.gateway.e2b.access import Guest
from rewarm_server.gateway.e2b.identity import is_paused

WATCHER = "/dev/rewarm-init", "watch"
_REATTACH_SECONDS = 0.1


async def list_running(guest: Guest) -> list[pb.Process]:
    response = await guest.rpcs.run(pb.ListProcessesRequest(**guest.ref), pb.ListProcessesResponse)
    return [
        process
        for process in response.processes
        if not process.HasField("exit_code")
        and not process.command_line.startswith(" ".join(WATCHER))
    ]


async def find(guest: Guest, pid: int) -> pb.Process:
    for process in await list_running(guest):
        if process.pid == pid:
            return process
    raise NotFound("PROCESS_NOT_FOUND", f"no command with the pid {pid} is running")


async def write(guest: Guest, process_id: str, data: bytes, *, close: bool = False) -> None:
    request = pb.WriteProcessRequest(
        sandbox_id=guest.sandbox.sandbox_id, process_id=process_id, stdin=data, close_stdin=close
    )
    await guest.rpcs.run(request, pb.WriteProcessResponse)


async def signal(guest: Guest, process_id: str, number: int) -> None:
    request = pb.SignalProcessRequest(
        sandbox_id=guest.sandbox.sandbox_id, process_id=process_id, signal=number
    )
    await guest.rpcs.run(request, pb.SignalProcessResponse)


async def follow(guest: Guest, process_id: str) -> AsyncGenerator[pb.AttachProcessResponse]:
    """Yield the output that is kept, and what follows. A snapshot or a move does not end this."""
    request = pb.AttachProcessRequest(sandbox_id=guest.sandbox.sandbox_id, process_id=process_id)
    while True:
        try:
            async with guest.rpcs.stream(request, pb.AttachProcessResponse) as responses:
                async for response in responses:
                    request.offset = response.next_offset
                    if response.exit_code:
                        # A stop signals every process, but E2B reports the sandbox's end instead.
                        await guest.reload()
                    yield response
            return
        except Unavailable as error:
            if error.reason != "SANDBOX_CONNECTION_LOST":
                raise
        except FailedPrecondition:
            sandbox = await guest.reload()
            if is_paused(sandbox) or not is_suspended(sandbox):
                raise
            message = "Rewarm has suspended the sandbox; connect to the command again to resume it"
            raise Aborted("SANDBOX_SUSPENDED", message) from None
        await asyncio.sleep(_REATTACH_SECONDS)
