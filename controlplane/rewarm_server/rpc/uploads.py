"""Reads the client stream of WriteFile, and detects a caller that has left before its end."""

from collections.abc import AsyncIterator

import grpc

from rewarm import v1 as pb
from rewarm.errors import Unavailable
from rewarm_server import validation
from rewarm_server.rpc.responses import Context, send_headers


async def read_chunks(context: Context, first: pb.WriteFileRequest) -> AsyncIterator[bytes]:
    """Yield the data of the later messages. Raise unless the caller ends the stream itself."""
    while isinstance(encoded := await context.read(), bytes):
        yield validation.parse_chunk(first, encoded)
    # A read also returns EOF after a cancellation, a deadline or a lost connection, and
    # `context.cancelled()` lags behind it. Only a call that is still open can send.
    try:
        await send_headers(context)
    except grpc.aio.BaseError:
        raise Unavailable("UPLOAD_INTERRUPTED", "the caller left before the end") from None
