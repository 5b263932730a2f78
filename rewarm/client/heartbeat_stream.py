"""A worker's heartbeat stream, used one request and response at a time."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, AsyncIterator

from rewarm import v1 as pb
from rewarm._values.times import seconds
from rewarm.client.clients import AsyncClient
from rewarm.client.heartbeat_loop import CALL_TIMEOUT
from rewarm.errors import DeadlineExceeded, Unavailable


class HeartbeatStream:
    """Sends heartbeats over one long stream, and opens another when that fails."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client.with_options(stream_timeout=math.inf)
        self._timeout = CALL_TIMEOUT
        self._requests: asyncio.Queue[pb.StreamHeartbeatsRequest | None] = asyncio.Queue()
        self._responses: AsyncGenerator[pb.StreamHeartbeatsResponse] | None = None

    async def send(self, request: pb.StreamHeartbeatsRequest) -> pb.StreamHeartbeatsResponse:
        """Send a heartbeat. If the replica has stopped or hangs, try a new stream at once."""
        if self._responses:
            with contextlib.suppress(Unavailable, DeadlineExceeded):
                return await self._exchange(self._responses, request, self._timeout)
        self._requests = asyncio.Queue()
        self._responses = self._client.stream_heartbeats(_iterate(self._requests))
        return await self._exchange(self._responses, request, CALL_TIMEOUT)

    async def close(self) -> None:
        responses, self._responses = self._responses, None
        self._requests.put_nowait(None)
        if responses:
            await responses.aclose()

    async def _exchange(
        self,
        responses: AsyncGenerator[pb.StreamHeartbeatsResponse],
        request: pb.StreamHeartbeatsRequest,
        seconds_allowed: float,
    ) -> pb.StreamHeartbeatsResponse:
        self._requests.put_nowait(request)
        try:
            async with asyncio.timeout(seconds_allowed):
                response = await anext(responses)
        except BaseException as error:
            await self.close()
            if isinstance(error, TimeoutError | StopAsyncIteration):
                self._client._reconnect()
                raise DeadlineExceeded("DEADLINE_EXCEEDED", "a heartbeat got no response") from None
            raise
        # Half an interval leaves time to find another replica within the lease.
        self._timeout = min(CALL_TIMEOUT, max(1, seconds(response.heartbeat_interval) / 2))
        return response


async def _iterate(
    requests: "asyncio.Queue[pb.StreamHeartbeatsRequest | None]",
) -> AsyncIterator[pb.StreamHeartbeatsRequest]:
    while request := await requests.get():
        yield request
