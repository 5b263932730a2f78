"""Sends a client stream, and half-closes it only if its iterator ends without an error."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import grpc


def upload(start: Callable[[Iterator[Any]], Any], requests: Iterable[Any]) -> Any:
    """Send the requests on the future that `start` returns, and return the response.

    The iterator runs on the caller's thread. On gRPC's own thread, its errors would be logged and
    replaced by UNKNOWN, and Ctrl-C would not interrupt it.
    """
    outbox, sent = queue.SimpleQueue[Any](), threading.Semaphore(0)

    def drain() -> Iterator[Any]:
        while (request := outbox.get()) is not None:
            yield request
            sent.release()

    call = start(drain())
    try:
        call.add_done_callback(lambda _: sent.release())
        for request in requests:
            outbox.put(request)
            sent.acquire()
            if call.done():
                break
        outbox.put(None)
        return call.result()
    finally:
        # The cancellation must come first, since the end of `drain` would half-close the stream.
        call.cancel()
        outbox.put(None)


async def upload_async(call: Any, requests: Iterable[Any] | AsyncIterable[Any]) -> Any:
    """Send the requests on a call of grpc.aio, and return the response."""
    sending, response = asyncio.create_task(_send(call, requests)), asyncio.ensure_future(call)
    # A write that fails after the call has ended would replace the call's status with INTERNAL.
    call.add_done_callback(lambda _: sending.cancel())
    try:
        await asyncio.wait((sending, response), return_when=asyncio.FIRST_COMPLETED)
        # Unless the call's end has cancelled it, a CancelledError is the iterator's own.
        if sending.done() and not (sending.cancelled() and call.done()):
            sending.result()
        return await response
    finally:
        call.cancel()
        sending.cancel()
        await asyncio.gather(sending, response, return_exceptions=True)


async def _send(call: Any, requests: Iterable[Any] | AsyncIterable[Any]) -> None:
    async for request in requests if isinstance(requests, AsyncIterable) else _to_async(requests):
        try:
            await call.write(request)
        except (grpc.RpcError, asyncio.InvalidStateError):
            # The call has ended. This error can be a generic INTERNAL; the response has the cause.
            return
    await call.done_writing()


async def _to_async(requests: Iterable[Any]) -> AsyncIterator[Any]:
    for request in requests:
        yield request
