"""Background work: jobs that repeat, and work that outlives the call that asked for it."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

import structlog

from rewarm.errors import Unavailable

log = structlog.get_logger()

T = TypeVar("T")


class Job:
    """A step that fails is simply due again; until one succeeds, `failure` says why."""

    def __init__(self, step: Callable[[], Awaitable[object]], interval: float) -> None:
        self.failure = ""
        # A call may have started it, but it does not work for that call.
        self._task = asyncio.create_task(
            self._repeat(step, interval), context=contextvars.Context()
        )

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _repeat(self, step: Callable[[], Awaitable[object]], interval: float) -> None:
        while True:
            try:
                await step()
                self.failure = ""
            except Unavailable as error:
                self.failure = str(error)
            except Exception as error:
                if self.failure != repr(error):
                    log.exception("background work failed")
                self.failure = repr(error)
            await asyncio.sleep(interval)


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    for task in (cancelled := list(tasks)):
        task.cancel()
    await asyncio.gather(*cancelled, return_exceptions=True)


class DetachedWork:
    """Runs a call's work to its end, even if the call is cancelled."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._forget)
        await asyncio.wait([task])
        return task.result()

    async def stop(self, grace: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace)
        await cancel_all(self._tasks)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        # Or asyncio would log the error of work whose caller has left.
        if not task.cancelled():
            task.exception()
