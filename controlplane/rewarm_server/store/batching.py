"""Group commit: what arrives while one round trip is under way shares the next."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from rewarm_server.store.base import StoreFull

Item = TypeVar("Item")
Result = TypeVar("Result")

# When work queues up, more is on its way. A round trip costs as much as several items do.
_LINGER = 0.002


class Batcher(Generic[Item, Result]):
    """One batch at a time, in order. A lone item waits for nothing, but the seconds of `gather`."""

    def __init__(
        self,
        send: Callable[[list[Item]], Awaitable[Sequence[Result | StoreFull]]],
        limit: int,
        gather: float = 0,
    ) -> None:
        self._gather = gather
        self._send = send
        self._limit = limit
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._task: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if self._task is None:
            self._task = asyncio.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        try:
            while self._waiting:
                if self._gather and len(self._waiting) < self._limit:
                    await asyncio.sleep(self._gather)
                batch = [each for each in self._waiting[: self._limit] if not each[1].done()]
                del self._waiting[: self._limit]
                await self._settle(batch)
                if 0 < len(self._waiting) < self._limit:
                    await asyncio.sleep(_LINGER)
        finally:
            self._task = None

    async def _settle(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        try:
            results = await self._send([item for item, _ in batch])
        except Exception as error:
            # Those still waiting fail too, or each batch would sit out a timeout of its own.
            failed, self._waiting = batch + self._waiting, []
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
