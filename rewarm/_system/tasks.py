"""Running coroutines concurrently, and stopping them cleanly."""

import asyncio
import signal
from collections.abc import Awaitable, Callable

import uvloop


def run_until_stopped(main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Run a daemon's main coroutine, with an event that SIGTERM and SIGINT set."""

    async def with_signals() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await main(stop)

    uvloop.run(with_signals())


async def run_until(stop: asyncio.Event, *jobs: Awaitable[object]) -> None:
    await race(stop.wait(), *jobs)


async def race(*jobs: Awaitable[object]) -> None:
    """Run the jobs until one ends, then cancel the others. Raise its error if it failed."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def finishes_within(seconds: float, job: Awaitable[object]) -> bool:
    """Await the job, cancel it if it takes longer, and return whether it finished."""
    try:
        async with asyncio.timeout(seconds):
            await job
    except TimeoutError:
        return False
    return True
