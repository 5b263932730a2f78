"""Work that repeats for as long as the server runs."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable

import structlog

from rewarm.errors import Unavailable

log = structlog.get_logger()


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
