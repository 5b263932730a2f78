"""One call to Thunder for a burst of callers, which does not hold them up if it hangs."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

SHARED_FOR = 2.0


def start(call: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(call)
    # Its callers may all have left, and then nobody else would collect its error.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


async def first_answer(join: Callable[[], asyncio.Task[T]]) -> T:
    """Join a call, and another each time that none has ended within SHARED_FOR seconds."""
    joined: set[asyncio.Task[T]] = set()
    while not (done := [call for call in joined if call.done()]):
        joined.add(join())
        await asyncio.wait(joined, timeout=SHARED_FOR, return_when=asyncio.FIRST_COMPLETED)
    return done[0].result()
