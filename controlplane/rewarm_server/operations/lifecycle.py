"""Suspends, resumes, moves, reboots and updates a sandbox, for a caller or for a controller."""

import asyncio
import contextlib
import secrets
import time
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._rpc import statuses
from rewarm._values.sandboxes import has_ended, is_suspended
from rewarm.errors import NotFound, RewarmError, Unavailable
from rewarm_server import metrics
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations import handovers, stop, suspended
from rewarm_server.operations.context import Namespace
from rewarm_server.sandboxes import intents, lifecycles, records, suspensions
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import INTENT_CAUSE_RETIREMENT, Intent, SandboxRecord

_DEFAULT_WAIT_SECONDS, _CALL_SECONDS = 60, 60
# Each retry can cost a placement and a launch, so the pause grows with the time already waited.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_SHARE = 0.5, 5.0, 0.2
# A call retries after these errors, since capacity, a worker or a snapshot store may come back.
_TRANSIENT_REASONS = protocol.HOST_REFUSALS | {
    *("NO_ROOM", "NO_COMPATIBLE_WORKER", "WORKER_UNREACHABLE", "WORKER_GONE"),
    *("SNAPSHOT_CLAIMED", "SANDBOX_EXISTS", "SANDBOX_MOVING"),
}


class Deadline(NamedTuple):
    """The time at which a call stops waiting, early enough to tell its caller why."""

    time: float
    start: float
    may_resume: bool = True
    """Whether the call resumes a suspended sandbox. If not, it fails at once on one."""

    @classmethod
    def within(cls, seconds: float | None) -> "Deadline":
        wait = _DEFAULT_WAIT_SECONDS if seconds is None else seconds - min(1.0, seconds / 5)
        now = time.monotonic()
        return cls(now + wait, now)

    def at_most(self, seconds: float) -> "Deadline":
        """Return a deadline that is this many seconds from now, unless this one is sooner."""
        now = time.monotonic()
        return self._replace(time=min(self.time, now + seconds), start=now)

    def earlier_by(self, seconds: float) -> "Deadline":
        return self._replace(time=self.time - seconds)

    def next_pause(self, now: float) -> float:
        """Return the seconds until the next attempt, or at most 0 if time is up."""
        pause = max(_SHORTEST_PAUSE, _PAUSE_SHARE * (now - self.start))
        return min(pause, _LONGEST_PAUSE, self.time - now)

    async def pause_or_raise(self, error: RewarmError) -> None:
        """Pause before another attempt. Raise the error if it will last, or if time is up."""
        pause = self.next_pause(time.monotonic())
        if pause <= 0 or error.reason not in _TRANSIENT_REASONS:
            raise error
        await asyncio.sleep(pause)


class Target(NamedTuple):
    """The sandbox that a call is about, and how long the call may wait for it."""

    sandbox_id: str
    uid: str
    deadline: Deadline

    @classmethod
    def without_waiting(cls, launch: pb.Sandbox) -> "Target":
        """Return the target for a single attempt, as controllers make."""
        return cls(launch.sandbox_id, records.uid_of(launch), Deadline.within(0))


async def wake(namespace: Namespace, target: Target, wanted: Intent | None = None) -> pb.Sandbox:
    """Return the sandbox once it is neither suspended nor moving. It may have ended."""
    while is_suspended((record := await _settled(namespace, target)).sandbox):
        if not target.deadline.may_resume:
            raise records.not_running_error(
                records.find(namespace.mirror.view, target.sandbox_id, target.uid)
            )
        intent = _resume_intent(record)
        intent.MergeFrom(wanted or Intent())
        try:
            if await _run_handover(namespace, target, record, intent) and not intent.worker_id:
                await _reboot_if_due(namespace, target)
        except NotFound:
            raise
        except RewarmError as error:
            message = f'sandbox "{target.sandbox_id}" is suspended, and cannot resume: {error}'
            await target.deadline.pause_or_raise(statuses.with_message(error, message))
    if record.suspends_again:
        await _cancel_suspend(namespace, target.sandbox_id)
        return await wake(namespace, target, wanted)
    return records.find(namespace.mirror.view, target.sandbox_id, target.uid)


async def resume(namespace: Namespace, target: Target, *, force: bool) -> pb.Sandbox:
    """Wake the sandbox. With `force`, ignore other launches' claims on its snapshot."""
    record = (await namespace.mirror.latest()).sandboxes.get(target.sandbox_id)
    if force and record and intents.next_step(namespace.mirror.view, record) is intents.Step.THAW:
        records.find(namespace.mirror.view, target.sandbox_id, target.uid)
        await handovers.thaw(namespace, record, force=True)
    await wake(namespace, target, Intent(force=force))
    return _find_launched(namespace, target, record.sandbox.launch_id if record else "")


async def suspend(namespace: Namespace, target: Target) -> pb.Sandbox:
    record = await _settled(namespace, target)
    launch_id = record.sandbox.launch_id
    # The loop repeats only if the store has lost the intent, or if a move got in between.
    while not is_suspended(record.sandbox):
        has_begun = await hand_over(namespace, target, record, Intent(kind=intents.SUSPEND))
        record, launch_id = await _settled(namespace, target), record.sandbox.launch_id
        if has_begun and record.sandbox.launch_id != launch_id:
            break
    return records.find(namespace.mirror.view, target.sandbox_id, target.uid)


async def move(namespace: Namespace, target: Target, worker_id: str) -> pb.Sandbox:
    """Move or resume the sandbox, on the given worker or else on any."""
    record = await _settled(namespace, target)
    origin = record.sandbox.launch_id

    def has_arrived(launch: pb.Sandbox) -> bool:
        is_there = launch.worker_id == worker_id if worker_id else launch.launch_id != origin
        return is_there and not is_suspended(launch)

    while not has_arrived(record.sandbox):
        if is_suspended(record.sandbox):
            await wake(namespace, target, Intent(worker_id=worker_id))
        else:
            await hand_over(
                namespace, target, record, Intent(kind=intents.MOVE, worker_id=worker_id)
            )
        record = await _settled(namespace, target)
    return _find_launched(namespace, target, origin)


async def reboot(namespace: Namespace, record: SandboxRecord, prefer: str) -> None:
    """Try once to reboot a sandbox. If it is suspended, the leader suspends it again afterwards."""
    launch = record.sandbox
    target = Target.without_waiting(launch)
    if is_suspended(launch):
        if not launch.lifecycle.allow_reboot:
            return
        resume = _resume_intent(record)
        resume.cause = INTENT_CAUSE_RETIREMENT
        if not await _run_handover(namespace, target, record, resume, prefer):
            return
        record = await _settled(namespace, target)
    intent = Intent(kind=intents.REBOOT, cause=INTENT_CAUSE_RETIREMENT)
    await hand_over(namespace, target, record, intent, prefer)


async def hand_over(
    namespace: Namespace, target: Target, record: SandboxRecord, intent: Intent, prefer: str = ""
) -> bool:
    """Try once to suspend, move or reboot a running sandbox. Return False if its record changed."""
    sandbox = records.find(namespace.mirror.view, target.sandbox_id, target.uid)
    if has_ended(sandbox) or sandbox.state == pb.SANDBOX_STATE_STOPPING:
        raise records.not_running_error(sandbox)
    if sandbox.state == pb.SANDBOX_STATE_STARTING:
        # Wait, since the worker reports what pins a sandbox only once it runs.
        await target.deadline.pause_or_raise(
            Unavailable("SANDBOX_MOVING", "the sandbox is still starting")
        )
        return False
    intent.snapshot_id = suspensions.new_snapshot_id(target.sandbox_id, secrets.token_hex(8))
    has_begun = await _run_handover(namespace, target, record, intent, prefer)
    # The leader would end the frozen source within seconds, but callers expect its capacity back.
    if source := namespace.mirror.view.stops.of_launch(record.sandbox):
        with contextlib.suppress(RewarmError):
            await stop.end_launch(namespace, source)
    return has_begun


async def update(
    namespace: Namespace, request: pb.UpdateSandboxRequest, deadline: Deadline
) -> pb.Sandbox:
    mirror, target = namespace.mirror, Target(request.sandbox_id, request.sandbox_uid, deadline)
    await _settled(namespace, target)
    await mirror.write(lambda fleet: lifecycles.update(fleet, request, mirror.now()))
    while lifecycles.must_sync(record := await _settled(namespace, target)):
        try:
            await sync(namespace, record)
            break
        except RewarmError as error:
            # The next launch gets the change in any case.
            if is_suspended(record.sandbox):
                break
            if error.reason != "SANDBOX_MOVING":
                message = f"{error} The change is recorded, and will be retried"
                raise statuses.with_message(error, message) from None
            await deadline.pause_or_raise(error)
    return records.find(mirror.view, request.sandbox_id, request.sandbox_uid)


async def sync(namespace: Namespace, record: SandboxRecord) -> None:
    """Send the record's settings to its worker, or if it is suspended, to the snapshot store."""
    launch, mirror = record.sandbox, namespace.mirror
    async with suspended.connect(namespace, launch) as client:
        await client.call(calls.UpdateRequest(sandbox=launch), calls.UpdateResponse, _CALL_SECONDS)

    def confirm(fleet: Fleet) -> Edit:
        current = fleet.sandboxes.get(launch.sandbox_id)
        if not (current and current.needs_sync and current.sandbox == launch):
            return Edit()
        current.needs_sync = False
        return records.put(Edit(), current)

    await mirror.write(confirm)


def _resume_intent(record: SandboxRecord) -> Intent:
    return Intent(kind=intents.RESUME, snapshot_id=record.sandbox.handover.snapshot_id)


async def _reboot_if_due(namespace: Namespace, target: Target) -> None:
    """Reboot a sandbox that a call has resumed on a retired runtime, before that call uses it."""
    fleet, now = namespace.mirror.view, namespace.mirror.now()
    record = records.find_record(fleet, target.sandbox_id, target.uid)
    launch = record.sandbox
    stamp = fleet.report(launch.worker_id).runtimes.get(launch.runtime_id)
    is_due = launch.lifecycle.allow_reboot and stamp and fleet.runtimes.is_retired(stamp.runtime)
    if is_due and not (is_suspended(launch) or lifecycles.is_reboot_backing_off(record, now)):
        # After a failure the sandbox runs on, and serves the call.
        with contextlib.suppress(RewarmError):
            await reboot(namespace, record, "")


async def _cancel_suspend(namespace: Namespace, sandbox_id: str) -> None:
    """Cancel the suspend that would follow a reboot, since a caller wants the sandbox to run."""

    def decide(fleet: Fleet) -> Edit:
        if (record := fleet.sandboxes.get(sandbox_id)) is None:
            return Edit()
        record.suspends_again = False
        return records.put(Edit(), record)

    await namespace.mirror.write(decide)


async def _settled(namespace: Namespace, target: Target) -> SandboxRecord:
    """Return the sandbox's record once no handover is under way."""
    fleet = await namespace.mirror.latest()
    while (record := fleet.sandboxes.get(target.sandbox_id)) and intents.next_step(fleet, record):
        try:
            await handovers.settle(namespace, target.sandbox_id)
        except RewarmError as error:
            await target.deadline.pause_or_raise(error)
        fleet = namespace.mirror.view
    return records.find_record(fleet, target.sandbox_id, target.uid)


def _find_launched(namespace: Namespace, target: Target, origin: str) -> pb.Sandbox:
    """Return the sandbox. Raise if it has ended in the launch `origin`, and not in a later one."""
    sandbox = records.find(namespace.mirror.view, target.sandbox_id, target.uid)
    if has_ended(sandbox) and sandbox.launch_id == origin:
        raise records.not_running_error(sandbox)
    return sandbox


async def _run_handover(
    namespace: Namespace, target: Target, record: SandboxRecord, intent: Intent, prefer: str = ""
) -> bool:
    """Begin a handover and wait for it. Return False if the record changed before it began.

    Raise if the handover fails, or if a concurrent one of the same kind does.
    """
    start = time.monotonic()
    try:
        has_begun = await handovers.begin(namespace, record, intent, prefer)
    except RewarmError:
        if (await _settled(namespace, target)) != record:
            return False
        raise
    after = await _settled(namespace, target)
    has_failed = after.failure.kind == intent.kind and after.failure != record.failure
    is_new_launch = after.sandbox.launch_id != record.sandbox.launch_id
    is_done = is_new_launch or is_suspended(after.sandbox) != is_suspended(record.sandbox)
    if has_begun and (has_failed or is_done):
        outcome, seconds = "failed" if has_failed else "succeeded", time.monotonic() - start
        metrics.observe_handover(namespace.name, intents.kind_name(intent.kind), outcome, seconds)
    if has_failed:
        raise intents.decode(after.failure.error)
    return has_begun
