"""Reads the client stream of WriteFile, and tells its real end from a caller that has left."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import grpc

from rewarm import v1 as pb
from rewarm.errors import Unavailable
from rewarm_server import validation


class UploadReader:
    def __init__(self, context: "grpc.aio.ServicerContext[bytes, Any]") -> None:
        self._context = context
        self._probe: asyncio.Future[None] | None = None

    async def read_chunks(self, first: pb.WriteFileRequest) -> AsyncGenerator[bytes, None]:
        """Yield the data of the later messages. Raise unless the caller ends the stream itself."""
        while isinstance(encoded := await self._context.read(), bytes):
            yield validation.parse_chunk(first, encoded)
        # A read also returns EOF after a cancellation, a deadline or a lost connection, and
        # `context.cancelled()` lags behind it. Only a call that is still open can send.
        self._probe = asyncio.ensure_future(self._context.send_initial_metadata(()))
        try:
            await asyncio.shield(self._probe)
        except grpc.aio.BaseError:
            raise Unavailable("UPLOAD_INTERRUPTED", "the caller left before the end") from None

    async def aclose(self) -> None:
        """Wait until the call can be ended.

        While the probe's metadata is in flight, gRPC would send it again, and lose the status.
        """
        if self._probe:
            await asyncio.gather(self._probe, return_exceptions=True)
