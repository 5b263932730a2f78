"""Waiting for a condition, without holding up the load on the same event loop."""

import asyncio
import time


async def within(seconds, condition):
    """Whether it came true. The checker, not the caller, judges one that did not."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.05)
    return True


async def until(what, condition):
    assert await within(60, condition), f"gave up waiting until {what}"
