"""Limits that keep a flood of requests from using up a replica's memory or its event loop."""

import asyncio
import collections
import contextlib

from rewarm_server.access.grants import Grant
from rewarm_server.rpc.streams import StreamLimit

# Of each limit on requests, one sandbox can use a third, and one namespace half.
MAX_CONNECTIONS = 10_000
MAX_WAITING = 3000
MAX_WAIT_SECONDS = 60
MAX_HEAD_BYTES = 64 * 2**10
CHUNK_BYTES = 128 * 2**10
# A transfer ends when its reader, on either side, has taken nothing for this long.
STALL_SECONDS = 300
# With this many, an iteration of the event loop takes about a millisecond under any flood.
_STEPS_PER_ITERATION = 2


class Pacer:
    """Lets a few steps through in each iteration of the event loop, in the order of arrival.

    An RPC needs several iterations. If each of them served every ready connection, a thousand
    busy ones would hold up a heartbeat for seconds.
    """

    def __init__(self) -> None:
        self._started = 0
        self._queue = collections.deque[asyncio.Future[None]]()

    async def take_turn(self) -> None:
        if self._started < _STEPS_PER_ITERATION:
            self._count()
        else:
            self._queue.append(turn := asyncio.get_running_loop().create_future())
            await turn

    def _count(self) -> None:
        if not self._started:
            asyncio.get_running_loop().call_soon(self._next_iteration)
        self._started += 1

    def _next_iteration(self) -> None:
        self._started = 0
        while self._queue and self._started < _STEPS_PER_ITERATION:
            if not (turn := self._queue.popleft()).done():
                turn.set_result(None)
                self._count()


class Limits:
    def __init__(self, max_connections: int) -> None:
        # Use two pacers, so that a flood of new requests does not stall the open streams.
        self.requests, self.chunks = Pacer(), Pacer()
        self._in_progress = StreamLimit(max_connections, "requests in progress", "for this sandbox")
        self._waiting = StreamLimit(MAX_WAITING, "waiting requests", "for this sandbox")

    def in_progress(
        self, grant: Grant, held_bytes: int = 0
    ) -> contextlib.AbstractContextManager[None]:
        return self._in_progress.acquire(grant.namespace, grant.uid, held_bytes)

    def waiting(self, grant: Grant) -> contextlib.AbstractContextManager[None]:
        """Count a request that waits for its sandbox to resume, or to finish a move."""
        return self._waiting.acquire(grant.namespace, grant.uid)
