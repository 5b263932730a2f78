"""Sends a stream's headers and responses, so that it can be ended with an error at any moment."""

import asyncio
import contextlib
from typing import Any

import grpc

Context = grpc.aio.ServicerContext[bytes, Any]


async def send_headers(context: Context) -> None:
    """Send the call's headers. A cancellation takes effect only once they have been sent.

    If the call ended while they are in flight, gRPC would send them again and lose its status.
    """
    sending = asyncio.ensure_future(context.send_initial_metadata(()))
    try:
        await asyncio.shield(sending)
    finally:
        # Each enclosing task can cancel this one again.
        while not sending.done():
            with contextlib.suppress(asyncio.CancelledError, grpc.aio.BaseError):
                await asyncio.shield(sending)


class ResponseWriter:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._has_sent_headers = False

    async def write(self, response: Any) -> None:
        if not self._has_sent_headers:
            await send_headers(self._context)
            self._has_sent_headers = True
        await self._context.write(response)
