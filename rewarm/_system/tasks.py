"""Running coroutines concurrently, and stopping them cleanly."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Iterable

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
    """Run the jobs until `stop` is set or one of them ends, and then cancel the rest."""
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
    # Raise real errors first: a job that fails can cancel another, as on a gRPC stream.
    for task in sorted(done, key=asyncio.Future.cancelled):
        task.result()


async def run_to_end(job: Awaitable[object]) -> None:
    """Await the job, and delay any cancellation until it ends. A thread cannot be cancelled."""
    task = asyncio.ensure_future(job)
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.gather(task, return_exceptions=True)


async def run_limited(limit: int, jobs: Iterable[Callable[[], Awaitable[object]]]) -> None:
    """Run the jobs, `limit` at a time. If one fails, cancel the others and raise its error."""
    waiting = iter(jobs)

    async def run_some() -> None:
        for job in waiting:
            await job()

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(limit):
                group.create_task(run_some())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def finishes_within(seconds: float, job: Awaitable[object]) -> bool:
    """Await the job, cancel it if it takes longer, and return whether it finished."""
    try:
        async with asyncio.timeout(seconds):
            await job
    except TimeoutError:
        return False
    return True
