"""Waits for a condition without blocking the load, which runs on the same event loop."""

import asyncio
import time


async def within(seconds, condition):
    """Return whether the condition became true in time. The checker judges a timeout."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.05)
    return True


async def until(what, condition):
    assert await within(60, condition), f"gave up waiting until {what}"
