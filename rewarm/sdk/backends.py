"""The two ways to run the SDK's coroutines.

Every wait in the SDK goes through a backend. The asyncio backend suspends. The blocking backend
blocks the calling thread and never suspends, so `run_inline` can run its coroutines without an
event loop. That works in any thread, also one that has a running loop, and Ctrl-C raises inside
the call that it interrupts.
"""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeAlias, TypeVar, cast

from rewarm.client.api import Api
from rewarm.client.clients import AsyncClient, Client
from rewarm.client.methods import Paginated, Stream

T = TypeVar("T")
Job: TypeAlias = asyncio.Future[T] | concurrent.futures.Future[T]

# An event loop keeps only weak references to its tasks.
_tasks: set[asyncio.Task[Any]] = set()


class Backend:
    """The asyncio backend."""

    def __init__(self, client: AsyncClient) -> None:
        self.client = client

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, function: Callable[..., T], *args: object) -> T:
        """Call a function that may block, such as a read of a local file."""
        return await asyncio.to_thread(function, *args)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Job[T]:
        """Start a job that continues if its caller is interrupted."""
        _tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(_tasks.discard)
        return task

    async def wait(self, *jobs: Job[Any], seconds: float | None = None) -> None:
        """Wait until the jobs have ended, one has failed, or the time has passed."""
        tasks = cast("list[asyncio.Future[Any]]", jobs)
        await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)


class BlockingBackend(Backend):
    def __init__(self, client: Client) -> None:
        super().__init__(cast(AsyncClient, _InlineClient(client)))

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def offload(self, function: Callable[..., T], *args: object) -> T:
        return function(*args)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Job[T]:
        def run() -> None:
            try:
                job.set_result(run_inline(coroutine))
            except BaseException as error:
                job.set_exception(error)

        job = concurrent.futures.Future[T]()
        job.set_running_or_notify_cancel()
        # A pool's threads would keep the program from exiting while one waits for input.
        threading.Thread(target=run, name="rewarm", daemon=True).start()
        return job

    async def wait(self, *jobs: Job[Any], seconds: float | None = None) -> None:
        futures = cast("list[concurrent.futures.Future[Any]]", jobs)
        concurrent.futures.wait(futures, seconds, concurrent.futures.FIRST_EXCEPTION)


class _InlineClient:
    """A blocking client with the interface of an `AsyncClient`."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def with_options(self, **options: Any) -> "_InlineClient":
        return _InlineClient(self._client.with_options(**options))

    def __getattr__(self, name: str) -> Any:
        is_stream = isinstance(getattr(Api, name), Stream | Paginated)
        method = getattr(self._client, name)

        async def call(*args: Any, **fields: Any) -> Any:
            inline = (iterate_inline(a) if isinstance(a, AsyncGenerator) else a for a in args)
            return method(*inline, **fields)

        async def stream(*args: Any, **fields: Any) -> AsyncGenerator[Any, None]:
            with contextlib.closing(method(*args, **fields)) as responses:
                for response in responses:
                    yield response

        return stream if is_stream else call


def run_inline(awaitable: Awaitable[T]) -> T:
    """Run a coroutine of the blocking backend to its end."""
    try:
        next(awaitable.__await__())
    except StopIteration as stop:
        return cast(T, stop.value)
    raise TypeError("the blocking SDK cannot await; use rewarm.AsyncSandbox")


def iterate_inline(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Iterate over an async generator of the blocking backend, and close it afterwards."""
    try:
        while True:
            yield run_inline(anext(items))
    except StopAsyncIteration:
        return
    finally:
        run_inline(items.aclose())


def closing(stream: AsyncIterable[T]) -> contextlib.aclosing[AsyncGenerator[T, None]]:
    """Close a client's stream at the end of an `async with`, which cancels its call."""
    return contextlib.aclosing(cast("AsyncGenerator[T, None]", stream))
