"""The register-and-heartbeat loop: rewarm-worker's own, and anyone's who runs sandboxes."""

import asyncio
import copy
import secrets
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import takewhile
from typing import Self, Unpack

from rewarm import v1 as pb
from rewarm._app import logs
from rewarm._values.sandboxes import KEPT_ENDED, KEPT_SECONDS
from rewarm._values.text import shorten
from rewarm._values.times import seconds
from rewarm.client.channel import Options
from rewarm.client.clients import AsyncClient
from rewarm.client.heartbeats import Heartbeats
from rewarm.client.pulse import CALL_TIMEOUT, Pulse
from rewarm.errors import NotFound, RewarmError, SetupError

_DEREGISTER_TIMEOUT = 3.0


class Registration:
    """Keeps one worker registered for as long as `run` runs.

    It registers again when told to, and waits with jittered backoff while the server is away or
    another instance owns the id. When cancelled, it deregisters unless it reports sandboxes.
    """

    def __init__(self, client: AsyncClient, request: pb.RegisterWorkerRequest) -> None:
        self._client = client.with_options(timeout=CALL_TIMEOUT, retry=False)
        self._heartbeats = Heartbeats(self._client)
        self._request = copy.copy(request)
        # Without one, two processes that share the worker's id would take turns unnoticed.
        self._request.instance_id = request.instance_id or secrets.token_hex(10)
        # Replaced, never refilled: a message frees none of its memory until it is dropped whole.
        self._report = _take_report(self._request)
        self._unhealthy_reason = request.unhealthy_reason
        # By sandbox id, in the order of the reports that told of them, with those reports' numbers.
        self._ended: dict[str, tuple[int, pb.Sandbox]] = {}
        self._delivered: pb.RegisterWorkerRequest | None = None
        self._delivery = asyncio.Condition()
        self._accepted: pb.Worker | None = None
        self._log = logs.library_logger().bind(worker_id=request.worker_id)
        self._pulse = Pulse(self._log)
        self.registered = self._pulse.accepted
        """Set once the first registration has been accepted."""
        self._has_just_registered = False
        self.times_registered = 0
        """Rises with each registration, after which enrollments must be confirmed again."""
        self.duplicate_sandbox_ids: Sequence[str] = ()
        """Sandboxes of which another worker runs a later launch. Stop them."""

    def report(
        self,
        sandboxes: Iterable[pb.ReportedSandbox],
        *,
        free: pb.Resources | None = None,
        details: Iterable[pb.Sandbox] = (),
        ended: Iterable[pb.Sandbox] = (),
    ) -> None:
        """Send the complete list of sandboxes, launches under way included.

        `free` and `details` are RegisterWorkerRequest's `free` and `sandbox_details`.
        `ended` are details that are given only once. Each later registration repeats the last
        1,000 of them, for a day.
        """
        # Built first: if that raises, the last report must stand.
        report = pb.RegisterWorkerRequest(sandboxes=sandboxes, free=free, sandbox_details=details)
        report.report_sequence = self._report.report_sequence + 1
        for sandbox in list(map(copy.copy, ended)):
            self._remember(report.report_sequence, sandbox)
        self._report = report
        self.duplicate_sandbox_ids = ()
        self._pulse.hurry()

    async def delivered(self) -> None:
        """Wait until the server has the last report, or a later one."""
        wanted = self._report.report_sequence
        async with self._delivery:
            await self._delivery.wait_for(
                lambda: self._delivered is not None and self._delivered.report_sequence >= wanted
            )

    def report_health(self, unhealthy_reason: str) -> None:
        """Say why this worker cannot take sandboxes, or with "" that it can again."""
        if (reason := shorten(unhealthy_reason, 1024)) != self._unhealthy_reason:
            self._unhealthy_reason = reason
            self._pulse.hurry()

    def report_restorable(
        self, runtimes: Iterable[pb.SandboxRuntime], cold_only_reason: str = ""
    ) -> None:
        """Say what this worker restores besides its default runtime, or why it restores nothing."""
        request = copy.copy(self._request)
        request.ClearField("restorable_runtimes")
        request.restorable_runtimes.extend(runtimes)
        request.cold_only_reason = shorten(cold_only_reason, 1024)
        if request != self._request:
            self._request = request
            self._pulse.hurry()

    async def run(self) -> None:
        """Raises a `RewarmError` if the server refuses the worker in a way that will not pass."""
        try:
            await self._pulse.run(self._call)
        except asyncio.CancelledError:
            await self._deregister()
            raise
        finally:
            await self._heartbeats.close()

    def _remember(self, sequence: int, sandbox: pb.Sandbox) -> None:
        """Keep the latest launch under each id."""
        _, known = self._ended.get(sandbox.sandbox_id, (0, sandbox))
        if seconds(known.create_time) <= seconds(sandbox.create_time):
            self._ended.pop(sandbox.sandbox_id, None)
            self._ended[sandbox.sandbox_id] = sequence, sandbox
        if len(self._ended) > KEPT_ENDED:
            del self._ended[next(iter(self._ended))]

    def _ended_since(self, sequence: int) -> list[pb.Sandbox]:
        later = takewhile(lambda each: each[0] > sequence, reversed(self._ended.values()))
        oldest = time.time() - KEPT_SECONDS
        return [sandbox for _, sandbox in later if seconds(sandbox.end_time) > oldest]

    async def _call(self) -> float:
        request = self._current()
        if (response := await self._heartbeat(request)) is None:
            self._accepted = None
            # A report may have come meanwhile, and the ended ones must be of the same moment.
            request = self._current()
            whole = pb.RegisterWorkerRequest(sandbox_details=self._ended_since(0))
            whole.MergeFrom(request)
            registered = await self._client.register_worker(whole)
            self._accepted = registered.worker
            self.times_registered += 1
            self._log.info("registered", runtime_id=registered.worker.default_runtime_id)
            # ReconcilePool spares it only after a heartbeat. Not twice running, which could spin.
            if not self._has_just_registered:
                self._pulse.hurry()
        self._has_just_registered = response is None
        current = request.report_sequence == self._report.report_sequence
        self.duplicate_sandbox_ids = response.duplicate_sandbox_ids if response and current else ()
        async with self._delivery:
            self._delivered = request
            self._delivery.notify_all()
        return seconds((response or registered).heartbeat_interval)

    def _current(self) -> pb.RegisterWorkerRequest:
        """Build the registration as it stands, without the ended sandboxes."""
        request = copy.copy(self._request)
        request.MergeFrom(self._report)
        request.unhealthy_reason = self._unhealthy_reason
        return request

    async def _heartbeat(
        self, request: pb.RegisterWorkerRequest
    ) -> pb.StreamHeartbeatsResponse | None:
        """None unless the server still holds what this worker has told it."""
        if self._accepted is None or self._delivered is None:
            return None
        # Only a registration carries these.
        if _restorable(request) != _restorable(self._delivered):
            return None
        heartbeat = pb.StreamHeartbeatsRequest(
            worker_id=request.worker_id,
            instance_id=request.instance_id,
            unhealthy_reason=request.unhealthy_reason,
        )
        if request.report_sequence != self._delivered.report_sequence:
            heartbeat.sandbox_details.extend(self._ended_since(self._delivered.report_sequence))
            known = {_launch(each): each for each in self._delivered.sandbox_details}
            heartbeat.sandbox_details.extend(
                each for each in request.sandbox_details if known.get(_launch(each)) != each
            )
            heartbeat.sandboxes.extend(request.sandboxes)
            if request.HasField("free"):
                heartbeat.free.CopyFrom(request.free)
            heartbeat.report_sequence = request.report_sequence
            heartbeat.base_report_sequence = self._delivered.report_sequence
        try:
            response = await self._heartbeats.send(heartbeat)
        except NotFound:
            return None
        # A store that was restored from a backup knows the worker, but as it used to be.
        same = response.register_time == self._accepted.register_time
        return response if same and response.report_sequence == request.report_sequence else None

    async def _deregister(self) -> None:
        if not self.registered.is_set() or self._report.sandboxes:
            return
        try:
            await self._client.with_options(timeout=_DEREGISTER_TIMEOUT).delete_worker(
                worker_id=self._request.worker_id, instance_id=self._request.instance_id
            )
            self._log.info("deregistered")
        except (RewarmError, SetupError) as error:
            self._log.warning("could not deregister; the lease will run out", error=str(error))


def _take_report(request: pb.RegisterWorkerRequest) -> pb.RegisterWorkerRequest:
    """Move the fields that make up a report into a message of their own."""
    report = pb.RegisterWorkerRequest(
        sandboxes=request.sandboxes,
        free=request.free if request.HasField("free") else None,
        sandbox_details=request.sandbox_details,
        report_sequence=request.report_sequence,
    )
    for field in ("sandboxes", "free", "sandbox_details", "report_sequence"):
        request.ClearField(field)
    return report


def _restorable(request: pb.RegisterWorkerRequest) -> tuple[list[pb.SandboxRuntime], str]:
    return list(request.restorable_runtimes), request.cold_only_reason


def _launch(sandbox: pb.Sandbox) -> tuple[str, str]:
    return sandbox.sandbox_id, sandbox.launch_id


class BackgroundRegistration:
    """A `Registration` on a thread of its own, for programs without asyncio.

    Entering the `with` block waits for the first registration. If the server later refuses the
    worker for good, the next report, or the end of the block, raises its error. It keeps its own
    pace, so the options `timeout` and `retry` have no effect.
    """

    def __init__(
        self, address: str, request: pb.RegisterWorkerRequest, **options: Unpack[Options]
    ) -> None:
        self._address, self._request, self._options = address, request, options
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._run())
        self._thread = threading.Thread(target=self._serve, name="rewarm", daemon=True)
        self._started: Future[Registration] = Future()
        self._error: Exception | None = None

    @property
    def times_registered(self) -> int:
        return self._started.result().times_registered

    @property
    def duplicate_sandbox_ids(self) -> Sequence[str]:
        return self._started.result().duplicate_sandbox_ids

    def report(
        self, sandboxes: Iterable[pb.ReportedSandbox], *, free: pb.Resources | None = None
    ) -> None:
        self._check()
        # Built here, so that a wrong argument raises in the caller's thread.
        given = pb.RegisterWorkerRequest(sandboxes=sandboxes, free=free)
        send = partial(self._started.result().report, free=given.free if free else None)
        self._loop.call_soon_threadsafe(send, given.sandboxes)

    def report_health(self, unhealthy_reason: str) -> None:
        self._check()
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
        self._check()

    def _check(self) -> None:
        if self._error:
            raise self._error

    def _stop(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()
        self._loop.close()

    def _serve(self) -> None:
        try:
            self._loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            pass
        except Exception as error:
            self._error = error
            if not self._started.done():
                self._started.set_exception(error)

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
