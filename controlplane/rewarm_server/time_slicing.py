"""Splits long work on the event loop into time slices, so that calls can run in between."""

import asyncio
import time
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

_SLICE = 0.002


class TimeSlicer:
    def __init__(self) -> None:
        self._slice_end = time.monotonic() + _SLICE

    async def pause(self) -> None:
        """Yield to other tasks if the slice is used up. The fleet may change meanwhile."""
        if time.monotonic() > self._slice_end:
            # A call needs several iterations of the event loop, and sleep(0) allows only one.
            await asyncio.sleep(_SLICE / 2)
            self._slice_end = time.monotonic() + _SLICE


async def collect_in_slices(items: Iterable[T]) -> list[T]:
    """Collect a slow iterable, yielding to other tasks. The fleet may change between items."""
    slicer, results = TimeSlicer(), []
    for item in items:
        results.append(item)
        await slicer.pause()
    return results
