"""Long work on the event loop, in slices between which calls get their turn."""

import asyncio
import time
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

_SLICE = 0.002


class TimeSlicer:
    def __init__(self) -> None:
        self._until = time.monotonic() + _SLICE

    async def pause(self) -> None:
        """The fleet may have changed when this returns."""
        if time.monotonic() > self._until:
            # A call takes several turns of the loop, and sleep(0) would grant it only one.
            await asyncio.sleep(_SLICE / 2)
            self._until = time.monotonic() + _SLICE


async def collect_in_slices(items: Iterable[T]) -> list[T]:
    """Collect items that take work to produce. The fleet may change between any two."""
    slicer, found = TimeSlicer(), []
    for item in items:
        found.append(item)
        await slicer.pause()
    return found
