"""Lets concurrent callers share one call to Thunder, and move on to another if it hangs."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from rewarm_server.thunder.api import Kind, Member, ThunderApi

T = TypeVar("T")

SHARE_SECONDS = 2.0
# A zone is listed at most five times a second, however many revocations are waiting.
_BATCH_SECONDS = 0.2


def start(call: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(call)
    # Retrieve the error here, because every caller may have stopped waiting.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


async def first_result(join: Callable[[], asyncio.Task[T]]) -> T:
    """Wait for the task from `join`, and join another whenever SHARE_SECONDS pass."""
    joined: set[asyncio.Task[T]] = set()
    while not (done := [call for call in joined if call.done()]):
        joined.add(join())
        await asyncio.wait(joined, timeout=SHARE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    return done[0].result()


class MemberLister:
    def __init__(self, api: ThunderApi) -> None:
        self._api = api
        self._pending: dict[tuple[Kind, str], asyncio.Task[list[Member]]] = {}

    async def list_members(self, kind: Kind, zone_id: str) -> list[Member]:
        """List a zone through a shared call that has not begun yet, so the result is current."""

        async def call() -> list[Member]:
            await asyncio.sleep(_BATCH_SECONDS)
            del self._pending[kind, zone_id]
            return await self._api.list_members(kind, zone_id)

        def join() -> asyncio.Task[list[Member]]:
            if (kind, zone_id) not in self._pending:
                self._pending[kind, zone_id] = start(call())
            return self._pending[kind, zone_id]

        return await first_result(join)
