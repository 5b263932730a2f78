"""Group commit: the items that arrive during one round trip share the next."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from rewarm_server.store.base import StoreFull

Item = TypeVar("Item")
Result = TypeVar("Result")

# A round trip costs as much as several items. So when items queue up, wait briefly for more.
_LINGER = 0.002


class Batcher(Generic[Item, Result]):
    """Sends items in order, one batch at a time. A partial batch first waits `delay` seconds.

    After a batch, it waits for more items up to `lingers` times, as long as they keep arriving.
    """

    def __init__(
        self,
        send: Callable[[list[Item]], Awaitable[Sequence[Result | StoreFull]]],
        limit: int,
        delay: float = 0,
        lingers: int = 1,
    ) -> None:
        self._lingers = lingers
        self._delay = delay
        self._send = send
        self._limit = limit
        self._pending: list[tuple[Item, asyncio.Future[Result]]] = []
        self._task: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._pending.append((item, future))
        if self._task is None:
            self._task = asyncio.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        try:
            while self._pending:
                if self._delay and len(self._pending) < self._limit:
                    await asyncio.sleep(self._delay)
                batch = [entry for entry in self._pending[: self._limit] if not entry[1].done()]
                del self._pending[: self._limit]
                await self._send_batch(batch)
                await self._linger()
        finally:
            self._task = None

    async def _linger(self) -> None:
        seen = 0
        for _ in range(self._lingers):
            if not seen < len(self._pending) < self._limit:
                return
            seen = len(self._pending)
            await asyncio.sleep(_LINGER)

    async def _send_batch(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        try:
            results = await self._send([item for item, _ in batch])
        except Exception as error:
            # Fail the queued items too, or each later batch would wait for its own timeout.
            failed, self._pending = batch + self._pending, []
            for _, future in failed:
                if not future.done():
                    future.set_exception(error)
            return
        for (_, future), result in zip(batch, results, strict=True):
            if future.done():
                continue
            if isinstance(result, StoreFull):
                future.set_exception(result)
            else:
                future.set_result(result)
