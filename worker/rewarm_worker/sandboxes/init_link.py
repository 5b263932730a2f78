"""The worker's one connection to a sandbox's init, which all calls into the sandbox share."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from rewarm._system import tasks
from rewarm_worker.driver import InitStream
from rewarm_worker.guest import ConnectionLost, GuestClient

IDLE_SECONDS = 30.0
# Losing the connection kills its execs, so a busy sandbox gets ample time to answer.
ANSWER_SECONDS = 30.0
_PINGS_PER_TIMEOUT = 6


class _Connection:
    """One attempt to connect, and the connection that it yields."""

    def __init__(self) -> None:
        self.client: GuestClient | None = None
        self.failure = ""
        self.is_settled = asyncio.Event()
        self.must_close = asyncio.Event()

    @property
    def is_usable(self) -> bool:
        return not (self.failure or (self.client and self.client.is_closed))

    def close(self, detail: str) -> None:
        self.failure = self.failure or detail
        if self.client:
            self.client.close(detail)
        self.is_settled.set()
        self.must_close.set()


class InitLink:
    """Connects on first use and after a failure, and disconnects when idle or unanswered."""

    def __init__(
        self,
        open_stream: Callable[[], Awaitable[InitStream]],
        *,
        is_adopted: bool = False,
        idle_seconds: float = IDLE_SECONDS,
        answer_seconds: float = ANSWER_SECONDS,
    ) -> None:
        self.open_stream = open_stream
        self.is_kept_open = False
        """Whether an idle connection stays open."""
        self._idle_seconds = idle_seconds
        self._answer_seconds = answer_seconds
        self._connection: _Connection | None = None
        # A new connection would replace the old one, so each waits for the last to be closed.
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._user_count = 0
        self._last_used = 0.0
        self._may_have_stale_stream = is_adopted

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and self._connection.is_usable

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[GuestClient]:
        """Yield the shared client. Raise ConnectionLost if init cannot be reached."""
        if not (self._connection and self._connection.is_usable):
            self._connection = _Connection()
            # A task of its own holds the connection, so that a cancelled call does not end it.
            self._tasks.add(task := asyncio.create_task(self._hold(self._connection)))
            task.add_done_callback(self._tasks.discard)
        connection = self._connection
        self._user_count += 1
        try:
            await connection.is_settled.wait()
            if connection.client is None:
                raise ConnectionLost(connection.failure)
            yield connection.client
        finally:
            self._user_count -= 1
            self._last_used = time.monotonic()

    async def close(self, detail: str) -> None:
        """End the connection, if there is one, and fail its calls with this detail."""
        if connection := self._connection:
            connection.close(detail)
        self._connection = None
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def close_for_checkpoint(self) -> None:
        """Leave no stream open in the sandbox, since a snapshot that has one cannot be restored."""
        detail = "the sandbox is being checkpointed; try again"
        await self.close(detail)
        if self._may_have_stale_stream:
            # Init kills the previous bridge when a new one connects.
            with contextlib.suppress(ConnectionLost):
                async with self.use():
                    pass
            await self.close(detail)

    async def _hold(self, connection: _Connection) -> None:
        async with self._lock:
            if connection.failure:
                return
            try:
                stream = await self.open_stream()
            except OSError as error:
                connection.close(f"the worker cannot start the bridge: {error.strerror}")
                return
            try:
                await tasks.race(connection.must_close.wait(), self._serve(connection, stream))
            finally:
                connection.close("the worker closed it")
                if not await stream.close():
                    self._may_have_stale_stream = True

    async def _serve(self, connection: _Connection, stream: InitStream) -> None:
        try:
            client = await GuestClient.connect(stream.reader, stream.writer, self._answer_seconds)
        except ConnectionLost as error:
            connection.close(f"{error.detail}; it may be at its limit of processes or memory")
            return
        connection.client, self._may_have_stale_stream = client, False
        connection.is_settled.set()
        await tasks.race(client.wait_closed(), self._watch(connection, client))

    async def _watch(self, connection: _Connection, client: GuestClient) -> None:
        """Close the connection once it is idle, or once init stops answering."""
        while True:
            await asyncio.sleep(min(self._idle_seconds, self._answer_seconds / _PINGS_PER_TIMEOUT))
            if not self._user_count:
                is_idle = time.monotonic() - self._last_used >= self._idle_seconds
                if is_idle and not self.is_kept_open:
                    return connection.close("it was idle")
                continue
            with contextlib.suppress(ConnectionLost):
                if not await tasks.finishes_within(self._answer_seconds, client.ping()):
                    return connection.close(f"init did not answer in {self._answer_seconds:g} s")
