"""Relays the gateway's connections to a sandbox's ports."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from rewarm._host import v1 as calls
from rewarm_worker.guest import GuestClient
from rewarm_worker.guest.tunnel import Tunnel
from rewarm_worker.sandboxes import guest_calls
from rewarm_worker.sandboxes.sandbox import Sandbox


async def relay(
    sandbox: Sandbox, first: calls.TunnelRequest, rest: AsyncIterator[calls.TunnelRequest]
) -> AsyncGenerator[calls.TunnelResponse]:
    """Connect to the port, and carry bytes both ways until the gateway cancels the call."""
    with contextlib.ExitStack() as cleanup:
        async with _admit(sandbox, first) as client, client.open_tunnel(first.port) as tunnel:
            cleanup.callback((sending := asyncio.create_task(_send(rest, tunnel))).cancel)
            yield calls.TunnelResponse()
            while data := await tunnel.read():
                yield calls.TunnelResponse(data=data)
        yield calls.TunnelResponse(is_reset=tunnel.is_reset)
        # If the call ended here, a write of the gateway could fail, and drop its unread responses.
        await sending


def _admit(
    sandbox: Sandbox, request: calls.TunnelRequest
) -> contextlib.AbstractAsyncContextManager[GuestClient]:
    if request.is_long_lived:
        return guest_calls.connect(sandbox, "The gateway")
    return guest_calls.connect_counted(sandbox, "The gateway", sandbox.unary_calls)


async def _send(requests: AsyncIterator[calls.TunnelRequest], tunnel: Tunnel) -> None:
    async for request in requests:
        await tunnel.write(request.data)
