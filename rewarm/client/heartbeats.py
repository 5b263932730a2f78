"""One worker's stream of heartbeats, used like a call."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, AsyncIterator

from rewarm import v1 as pb
from rewarm._values.times import seconds
from rewarm.client.clients import AsyncClient
from rewarm.client.pulse import CALL_TIMEOUT
from rewarm.errors import DeadlineExceeded, Unavailable


class Heartbeats:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client.with_options(stream_timeout=math.inf)
        self._patience = CALL_TIMEOUT
        self._requests: asyncio.Queue[pb.StreamHeartbeatsRequest | None] = asyncio.Queue()
        self._responses: AsyncGenerator[pb.StreamHeartbeatsResponse] | None = None

    async def send(self, request: pb.StreamHeartbeatsRequest) -> pb.StreamHeartbeatsResponse:
        """If its replica has stopped or hangs, a new stream is tried at once."""
        if self._responses:
            with contextlib.suppress(Unavailable, DeadlineExceeded):
                return await self._exchange(self._responses, request, self._patience)
        self._requests = asyncio.Queue()
        self._responses = self._client.stream_heartbeats(_drained(self._requests))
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
        patience: float,
    ) -> pb.StreamHeartbeatsResponse:
        self._requests.put_nowait(request)
        try:
            async with asyncio.timeout(patience):
                response = await anext(responses)
        except BaseException as error:
            await self.close()
            if isinstance(error, TimeoutError | StopAsyncIteration):
                self._client._reconnect()
                raise DeadlineExceeded("DEADLINE_EXCEEDED", "a heartbeat got no answer") from None
            raise
        # Half an interval leaves time to find another replica within the lease.
        self._patience = min(CALL_TIMEOUT, max(1, seconds(response.heartbeat_interval) / 2))
        return response


async def _drained(
    requests: "asyncio.Queue[pb.StreamHeartbeatsRequest | None]",
) -> AsyncIterator[pb.StreamHeartbeatsRequest]:
    while request := await requests.get():
        yield request
