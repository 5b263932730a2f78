"""The register-and-heartbeat loop, for rewarm-worker and for third-party workers."""

import asyncio
import copy
import secrets
import time
from collections.abc import Iterable, Sequence
from itertools import takewhile

from rewarm import v1 as pb
from rewarm._app import logs
from rewarm._values.sandboxes import MAX_RETAINED, RETENTION_SECONDS
from rewarm._values.text import shorten
from rewarm._values.times import seconds
from rewarm.client.clients import AsyncClient
from rewarm.client.heartbeat_loop import CALL_TIMEOUT, HeartbeatLoop
from rewarm.client.heartbeat_stream import HeartbeatStream
from rewarm.errors import NotFound, RewarmError, SetupError

_DEREGISTER_TIMEOUT = 3.0


class Registration:
    """Keeps one worker registered for as long as `run` runs.

    It registers again when the server has lost its state, and retries with jittered backoff while
    the server is down or another instance owns the id. When cancelled, it deregisters unless it
    reports sandboxes.

        registration = rewarm.Registration(client, pb.RegisterWorkerRequest(worker_id="w1", ...))
        running = asyncio.create_task(registration.run())
        registration.report([pb.ReportedSandbox(sandbox_id="box", ...)])
    """

    def __init__(self, client: AsyncClient, request: pb.RegisterWorkerRequest) -> None:
        self._client = client.with_options(timeout=CALL_TIMEOUT, retry=False)
        self._stream = HeartbeatStream(self._client)
        self._request = copy.copy(request)
        # Without an instance id, two processes could share the worker's id unnoticed.
        self._request.instance_id = request.instance_id or secrets.token_hex(10)
        # Each report is a new message, since a message frees no memory until it is dropped.
        self._report = _take_report(self._request)
        self._unhealthy_reason = request.unhealthy_reason
        # This maps a sandbox id to its report's sequence number and details, oldest report first.
        self._ended: dict[str, tuple[int, pb.Sandbox]] = {}
        self._delivered: pb.RegisterWorkerRequest | None = None
        self._delivery = asyncio.Condition()
        self._accepted: pb.Worker | None = None
        self._log = logs.library_logger().bind(worker_id=request.worker_id)
        self._heartbeat_loop = HeartbeatLoop(self._log)
        self.registered = self._heartbeat_loop.accepted
        """Set once the first registration has been accepted."""
        self._has_just_registered = False
        self.times_registered = 0
        """The number of registrations. After each, enrollments must be confirmed again."""
        self.duplicate_sandbox_ids: Sequence[str] = ()
        """The sandboxes to stop, because another worker runs a later launch of them."""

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
        Pass each ended sandbox once, in `ended`. Later registrations repeat the last 1,000 of
        them, for a day.
        """
        # Build the report first, so that the last one stands if an argument is wrong.
        report = pb.RegisterWorkerRequest(sandboxes=sandboxes, free=free, sandbox_details=details)
        report.report_sequence = self._report.report_sequence + 1
        for sandbox in list(map(copy.copy, ended)):
            self._record_ended(report.report_sequence, sandbox)
        self._report = report
        self.duplicate_sandbox_ids = ()
        self._heartbeat_loop.wake()

    async def delivered(self) -> None:
        """Wait until the server has the last report, or a later one."""
        wanted = self._report.report_sequence
        async with self._delivery:
            await self._delivery.wait_for(
                lambda: self._delivered is not None and self._delivered.report_sequence >= wanted
            )

    async def registered_more_than(self, times: int) -> None:
        """Wait until `times_registered` is above this number."""
        async with self._delivery:
            await self._delivery.wait_for(lambda: self.times_registered > times)

    def report_health(self, unhealthy_reason: str) -> None:
        """Report why this worker cannot take sandboxes, or "" when it can again."""
        if (reason := shorten(unhealthy_reason, 1024)) != self._unhealthy_reason:
            self._unhealthy_reason = reason
            self._heartbeat_loop.wake()

    def report_restorable(
        self, runtimes: Iterable[pb.SandboxRuntime], cold_only_reason: str = ""
    ) -> None:
        """Report the runtimes that the worker restores besides its default, or why it cannot."""
        request = copy.copy(self._request)
        request.ClearField("restorable_runtimes")
        request.restorable_runtimes.extend(runtimes)
        request.cold_only_reason = shorten(cold_only_reason, 1024)
        if request != self._request:
            self._request = request
            self._heartbeat_loop.wake()

    async def run(self) -> None:
        """Loop until cancelled. Raise a `RewarmError` if the server refuses permanently."""
        try:
            await self._heartbeat_loop.run(self._send)
        except asyncio.CancelledError:
            await self._deregister()
            raise
        finally:
            await self._stream.close()

    def _record_ended(self, sequence: int, sandbox: pb.Sandbox) -> None:
        """Record an ended sandbox, keeping only the latest launch of each id."""
        _, existing = self._ended.get(sandbox.sandbox_id, (0, sandbox))
        if seconds(existing.create_time) <= seconds(sandbox.create_time):
            self._ended.pop(sandbox.sandbox_id, None)
            self._ended[sandbox.sandbox_id] = sequence, sandbox
        if len(self._ended) > MAX_RETAINED:
            del self._ended[next(iter(self._ended))]

    def _ended_since(self, sequence: int) -> list[pb.Sandbox]:
        later = takewhile(lambda entry: entry[0] > sequence, reversed(self._ended.values()))
        oldest = time.time() - RETENTION_SECONDS
        return [sandbox for _, sandbox in later if seconds(sandbox.end_time) > oldest]

    async def _send(self) -> float:
        """Send a heartbeat, or register if that is needed. Return the seconds until the next."""
        request = self._build_request()
        if (response := await self._heartbeat(request)) is None:
            self._accepted = None
            # A report may have come meanwhile, and must match the list of ended sandboxes.
            request = self._build_request()
            complete = pb.RegisterWorkerRequest(sandbox_details=self._ended_since(0))
            complete.MergeFrom(request)
            registered = await self._client.register_worker(complete)
            self._accepted = registered.worker
            self.times_registered += 1
            self._log.info("registered", runtime_id=registered.worker.default_runtime_id)
            # ReconcilePool spares a worker only after a heartbeat, so send one at once. Skip that
            # after two registrations in a row, or failing heartbeats would make a busy loop.
            if not self._has_just_registered:
                self._heartbeat_loop.wake()
        self._has_just_registered = response is None
        current = request.report_sequence == self._report.report_sequence
        self.duplicate_sandbox_ids = response.duplicate_sandbox_ids if response and current else ()
        async with self._delivery:
            self._delivered = request
            self._delivery.notify_all()
        return seconds((response or registered).heartbeat_interval)

    def _build_request(self) -> pb.RegisterWorkerRequest:
        """Build the current registration request, without the ended sandboxes."""
        request = copy.copy(self._request)
        request.MergeFrom(self._report)
        request.unhealthy_reason = self._unhealthy_reason
        return request

    async def _heartbeat(
        self, request: pb.RegisterWorkerRequest
    ) -> pb.StreamHeartbeatsResponse | None:
        """Send a heartbeat. Return None if the worker must register instead."""
        if self._accepted is None or self._delivered is None:
            return None
        # Only a registration can change the restorable runtimes.
        if _restorable(request) != _restorable(self._delivered):
            return None
        heartbeat = pb.StreamHeartbeatsRequest(
            worker_id=request.worker_id,
            instance_id=request.instance_id,
            unhealthy_reason=request.unhealthy_reason,
        )
        if request.report_sequence != self._delivered.report_sequence:
            heartbeat.sandbox_details.extend(self._ended_since(self._delivered.report_sequence))
            delivered = {_launch_key(item): item for item in self._delivered.sandbox_details}
            heartbeat.sandbox_details.extend(
                item for item in request.sandbox_details if delivered.get(_launch_key(item)) != item
            )
            heartbeat.sandboxes.extend(request.sandboxes)
            if request.HasField("free"):
                heartbeat.free.CopyFrom(request.free)
            heartbeat.report_sequence = request.report_sequence
            heartbeat.base_report_sequence = self._delivered.report_sequence
        try:
            response = await self._stream.send(heartbeat)
        except NotFound:
            return None
        # A store that was restored from a backup has an outdated record of the worker.
        is_same = response.register_time == self._accepted.register_time
        return response if is_same and response.report_sequence == request.report_sequence else None

    async def _deregister(self) -> None:
        if not self.registered.is_set() or self._report.sandboxes:
            return
        try:
            await self._client.with_options(timeout=_DEREGISTER_TIMEOUT).delete_worker(
                worker_id=self._request.worker_id, instance_id=self._request.instance_id
            )
            self._log.info("deregistered")
        except (RewarmError, SetupError) as error:
            self._log.warning("could not deregister; the lease will expire", error=str(error))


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


def _launch_key(sandbox: pb.Sandbox) -> tuple[str, str]:
    return sandbox.sandbox_id, sandbox.launch_id
