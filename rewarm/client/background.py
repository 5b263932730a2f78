"""Worker registration for programs without asyncio."""

import asyncio
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, Unpack

from rewarm import v1 as pb
from rewarm.client.channel import Options
from rewarm.client.clients import AsyncClient
from rewarm.client.registration import Registration

_CLEANUP_SECONDS = 1


class BackgroundRegistration:
    """A `Registration` that runs on a thread of its own.

    Entering the `with` block waits for the first registration. If the server later refuses the
    worker permanently, the next report or the end of the block raises that error. The loop has
    its own timing, so the options `timeout` and `retry` have no effect.

        with rewarm.BackgroundRegistration("127.0.0.1:7411", request, token=secret) as worker:
            worker.report([pb.ReportedSandbox(sandbox_id="box", ...)])
    """

    def __init__(
        self, address: str, request: pb.RegisterWorkerRequest, **options: Unpack[Options]
    ) -> None:
        self._address, self._request, self._options = address, request, options
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_log_loop_error)
        self._task = self._loop.create_task(self._run())
        self._thread = threading.Thread(target=self._run_loop, name="rewarm", daemon=True)
        self._started: Future[Registration] = Future()
        self._error: Exception | None = None

    @property
    def times_registered(self) -> int:
        """The number of registrations. After each, enrollments must be confirmed again."""
        return self._started.result().times_registered

    @property
    def duplicate_sandbox_ids(self) -> Sequence[str]:
        """The sandboxes to stop, because another worker runs a later launch of them."""
        return self._started.result().duplicate_sandbox_ids

    def report(
        self, sandboxes: Iterable[pb.ReportedSandbox], *, free: pb.Resources | None = None
    ) -> None:
        """Send the complete list of sandboxes, as `Registration.report` does."""
        self._raise_if_failed()
        # Build the message here, so that a wrong argument raises in the caller's thread.
        request = pb.RegisterWorkerRequest(sandboxes=sandboxes, free=free)
        send = partial(self._started.result().report, free=request.free if free else None)
        self._loop.call_soon_threadsafe(send, request.sandboxes)

    def report_health(self, unhealthy_reason: str) -> None:
        """Report why this worker cannot take sandboxes, or "" when it can again."""
        self._raise_if_failed()
        self._loop.call_soon_threadsafe(self._started.result().report_health, unhealthy_reason)

    def __enter__(self) -> Self:
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def _stop(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()
        self._loop.close()

    def _run_loop(self) -> None:
        try:
            self._loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            pass
        except Exception as error:
            self._error = error
            if not self._started.done():
                self._started.set_exception(error)
        # gRPC ends a cancelled call in a task of its own, which must finish before the loop closes.
        if pending := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(pending, timeout=_CLEANUP_SECONDS))

    async def _run(self) -> None:
        async with AsyncClient(self._address, **self._options) as client:
            registration = Registration(client, self._request)

            async def announce() -> None:
                await registration.registered.wait()
                self._started.set_result(registration)

            announcing = asyncio.create_task(announce())
            try:
                await registration.run()
            finally:
                announcing.cancel()


def _log_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # gRPC wakes all of a process's loops through one socket, so all but one find it empty.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)
