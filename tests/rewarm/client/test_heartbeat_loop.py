"""The loop that workers and agents send their heartbeats in."""

import asyncio

import structlog

from rewarm.client.heartbeat_loop import HeartbeatLoop
from rewarm.errors import Unavailable


async def test_the_loop_ends_although_the_call_turns_its_cancellation_into_an_error():
    has_begun = asyncio.Event()

    async def call():
        assert not has_begun.is_set(), "the call was retried"
        has_begun.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            raise Unavailable("UNAVAILABLE", "the server has died") from None

    task = asyncio.create_task(HeartbeatLoop(structlog.get_logger()).run(call))
    await has_begun.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
