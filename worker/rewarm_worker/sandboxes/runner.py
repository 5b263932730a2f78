"""Runs one sandbox: launch or adopt it, supervise it, end it, and tear it down.

The runner is a task of its own, so a caller that gives up does not cancel it. Only the worker's
shutdown does, and that leaves the sandbox running for the next process to adopt.
"""

import asyncio
import contextlib
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial

import tenacity

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._rpc import statuses
from rewarm._system import tasks
from rewarm._values.sandboxes import DEFAULT_GRACE_SECONDS
from rewarm._values.times import timestamp
from rewarm.errors import FailedPrecondition, Internal, RewarmError, SetupError
from rewarm_worker.admission.ledger import Intent
from rewarm_worker.driver import ExitResult
from rewarm_worker.sandboxes import handover, readiness, reboot, states, virtual_gpus
from rewarm_worker.sandboxes.checkpoint import Checkpoint
from rewarm_worker.sandboxes.launch import Launch
from rewarm_worker.sandboxes.sandbox import PendingCheckpoint, Sandbox
from rewarm_worker.sandboxes.standby_pool import StandbyPool
from rewarm_worker.sandboxes.states import Event, Phase
from rewarm_worker.system import disk, original_id

_LAST_EXIT_SECONDS = 2
_KILL_SECONDS = 5
# Capacity is freed after this long, even if the snapshot store has not taken a claim back.
_RELEASE_SECONDS = 5


class SandboxRunner:
    def __init__(self, sandbox: Sandbox, standbys: StandbyPool) -> None:
        self._standbys = standbys
        self._context = sandbox.context
        self._sandbox = sandbox
        self._folder = sandbox.folder
        self._status = sandbox.status
        self._intent: Intent | None = None
        self._stop_reason = ""

    async def run(self, request: calls.LaunchRequest | None) -> None:
        """Launch the sandbox, or adopt it if there is no request, and run it to its end."""
        if not self._sandbox.is_gone:
            try:
                await (self._launch(request) if request else self._adopt())
                enrollment = virtual_gpus.keep_enrolled(self._sandbox)
                await tasks.race(self._supervise(), self._keep_deleting_spent(), enrollment)
            except Exception as error:
                self._sandbox.failure = self._to_user_error(error, "HOST_UNFIT")
            await self._retry("end", self._end)
        await self._retry("tear down", self._tear_down)

    async def _launch(self, request: calls.LaunchRequest) -> None:
        launch = Launch(self._sandbox, request)
        await self._until_stopped(launch.resolve_recipe(self._standbys.find_snapshot(launch)))
        if self._sandbox.state.was_stopped:
            return
        self._intent = await launch.admit()
        self._folder.record.claim.CopyFrom(self._intent.claim)
        self._status.gpu_ids[:] = self._intent.claim.gpu_ids
        with self._standbys.delay_refills():
            await self._until_stopped(self._start(launch, self._intent))

    async def _start(self, launch: Launch, intent: Intent) -> None:
        if await self._standbys.claim(self._sandbox, launch, intent):
            await readiness.prepare_guest(self._sandbox)
            return
        self._folder.save()
        self._context.status_changed.set()
        await launch.start(intent)

    async def _adopt(self) -> None:
        sandbox, record, handle = self._sandbox, self._folder.record, self._sandbox.handle
        if interrupted := Location.parse(record.pending_location):
            self._context.uploads.adopt(interrupted)
            record.pending_location = ""
        sandbox.log.info("adopted", state=sandbox.state_word)
        self._status.ClearField("leave_reason")
        if sandbox.state.phase is Phase.FROZEN:
            await self._retry("hold its capacity", self._hold_capacity)
            await self._stay_frozen()
        elif self._status.state == pb.SANDBOX_STATE_STARTING:
            if not handle.is_alive and (await handle.exit_result()).code is None:
                raise FailedPrecondition("START_FAILED", "the worker was restarted as it launched")
            await self._until_stopped(readiness.wait_ready(sandbox))
        elif self._status.state == pb.SANDBOX_STATE_STOPPING:
            self._stop_reason = self._status.state_reason
            left = record.kill_time - time.time() if record.kill_time else DEFAULT_GRACE_SECONDS
            sandbox.request_stop(max(0, left))
        elif self._status.state == pb.SANDBOX_STATE_CHECKPOINTING:
            await self._retry("hold its capacity", self._hold_capacity)
            await self._resume()

    async def _supervise(self) -> None:
        """Take the checkpoints that are requested, until the sandbox exits or must be ended."""
        sandbox = self._sandbox
        sandbox.apply(Event.READY)
        if sandbox.state.phase is Phase.RUNNING:
            handover.mark_claim_used(sandbox)
            handover.describe_constraints(sandbox)
        while sandbox.state.phase is Phase.RUNNING:
            # The sandbox is in its driver's inventory, which holds its capacity from here on.
            self._release_intent()
            sandbox.set_status(pb.SANDBOX_STATE_RUNNING)
            await self._context.snapshots.release(sandbox.launch_id)
            await self._until_stopped(sandbox.handle.wait(), sandbox.wait_for(Phase.CHECKPOINTING))
            if sandbox.pending_checkpoint is None or sandbox.state.was_stopped:
                return
            await self._checkpoint(sandbox.pending_checkpoint)

    async def _checkpoint(self, pending: PendingCheckpoint) -> None:
        sandbox, request, failure = self._sandbox, pending.request, None
        # Use a new message, since protobuf retains every string that one was given.
        sandbox.progress = pb.Progress()
        checkpoint = Checkpoint(sandbox, pending)
        try:
            intent = await self._hold_capacity()
            # This save must succeed, or a restarted worker would never resume the sandbox.
            self._status.state = pb.SANDBOX_STATE_CHECKPOINTING
            self._folder.save()
            self._context.status_changed.set()
            await self._until_stopped(checkpoint.take(intent))
            if pending.handover and checkpoint.location and not sandbox.state.was_stopped:
                is_suspend = pending.handover.is_suspend
                await handover.freeze(sandbox, checkpoint.location, is_suspend=is_suspend)
        except Exception as error:
            failure = self._to_user_error(error, "CHECKPOINT_FAILED")
            log = sandbox.log.bind(snapshot_id=request.snapshot_id)
            log.warning("checkpoint failed", error=str(failure))
        if self._status.HasField("handover"):
            sandbox.pending_checkpoint = None
            sandbox.set_status(pb.SANDBOX_STATE_CHECKPOINTING)
            pending.respond(None)
            await self._stay_frozen()
            return
        if sandbox.state.was_stopped:
            await sandbox.checkpointer.cancel()
            return
        # A handover gets here without a failure if it was thawed while its record was flushed.
        if failure or request.leave_running or pending.handover:
            await self._resume()
            sandbox.set_status(pb.SANDBOX_STATE_RUNNING)
            if failure and checkpoint.has_paused and not sandbox.handle.is_alive:
                sandbox.failure = failure
        else:
            sandbox.apply(Event.CHECKPOINTED)
        sandbox.pending_checkpoint = None
        pending.respond(failure)

    async def _stay_frozen(self) -> None:
        """Wait until the launch is thawed or must end. A suspend ends it once it is recorded."""
        sandbox, status = self._sandbox, self._status
        await sandbox.wait_until(
            lambda state: state.phase is not Phase.FROZEN or status.handover.is_suspend
        )
        if sandbox.state.phase is Phase.FROZEN:
            record = partial(handover.record_suspension, sandbox)
            await self._until_stopped(self._retry("record its suspension", record))
            sandbox.apply(Event.CHECKPOINTED)
        elif sandbox.state.phase is Phase.CHECKPOINTING:
            await self._resume()

    async def _keep_deleting_spent(self) -> None:
        sandbox, record = self._sandbox, self._folder.record
        while True:
            await sandbox.wait_until(
                lambda state: bool(record.spent_locations) and state.phase is Phase.RUNNING
            )
            await self._retry("delete a used snapshot", partial(handover.delete_spent, sandbox))

    async def _resume(self) -> None:
        """Retry until stopped: the checkpoint may be the only copy of the sandbox's state."""
        sandbox = self._sandbox

        async def attempt(intent: Intent) -> None:
            try:
                await sandbox.checkpointer.resume([intent.descriptor], sandbox.progress)
                await reboot.continue_processes(sandbox)
            except RewarmError as error:
                why = self._folder.redact(f"it cannot resume, and keeps trying: {error}")
                sandbox.set_status(pb.SANDBOX_STATE_CHECKPOINTING, why)
                if pending := sandbox.pending_checkpoint:
                    pending.respond(FailedPrecondition("RESTORE_FAILED", why))
                raise

        if self._intent:
            await self._until_stopped(virtual_gpus.enroll_before_resume(sandbox))
            await self._until_stopped(self._retry("resume", partial(attempt, self._intent)))
        sandbox.apply(Event.RESUMED)

    async def _end(self) -> None:
        sandbox, status, result = self._sandbox, self._status, ExitResult()
        if self._folder.record.HasField("claim"):
            await self._terminate()
            await sandbox.link.close("the sandbox has ended")
            result = await sandbox.handle.exit_result()
            # The control plane tries the next launch as soon as it hears of this end.
            with contextlib.suppress(RewarmError, OSError):
                await tasks.finishes_within(_RELEASE_SECONDS, handover.release_claim(sandbox))
        sandbox.apply(Event.FINISHED)
        sandbox.apply(Event.DIED)
        reason, limit = self._stop_reason, status.resources.memory_bytes
        final = states.final_status(sandbox.state, result, sandbox.failure, reason, limit)
        status.MergeFrom(final)
        status.end_time.CopyFrom(timestamp(time.time()))
        status.ClearField("endpoints")
        status.ClearField("gpu_ids")
        if status.constraints.gpu_connection:
            status.constraints.gpu_connection = ""
        status.ClearField("leave_reason")
        sandbox.set_status(final.state, reason := final.state_reason)
        code = final.exit_code if final.HasField("exit_code") else None
        sandbox.log.info("ended", state=sandbox.state_word, exit_code=code, reason=reason)

    async def _terminate(self) -> None:
        """Send SIGTERM if there is a grace period, and then SIGKILL until the sandbox is dead."""
        sandbox, handle = self._sandbox, self._sandbox.handle
        if sandbox.state.was_stopped and not sandbox.state.was_checkpointed:
            sandbox.set_status(pb.SANDBOX_STATE_STOPPING, self._stop_reason)
        has_grace_period = sandbox.state.phase is Phase.STOPPING
        if has_grace_period:
            # Signal in the background, since a sandbox that hangs blocks the signal too.
            signalling = asyncio.ensure_future(handle.signal(signal.SIGTERM))
            await tasks.race(sandbox.wait_for(Phase.KILLING), handle.wait())
            signalling.cancel()
            if sandbox.state.phase is Phase.KILLING:
                # SIGURG makes init exit at once. SIGKILL would lose the main command's exit code.
                signalling = asyncio.ensure_future(handle.signal(signal.SIGURG))
                await tasks.finishes_within(_LAST_EXIT_SECONDS, handle.wait())
                signalling.cancel()
        sandbox.apply(Event.FINISHED)
        if not sandbox.state.has_started:
            await handle.abort()
        while True:
            await handle.signal(signal.SIGKILL)
            if await tasks.finishes_within(_KILL_SECONDS, handle.wait()):
                return
            sandbox.apply(Event.SURVIVED_KILL)
            sandbox.set_status(pb.SANDBOX_STATE_STOPPING, "it has survived SIGKILL")

    async def _tear_down(self) -> None:
        """Release all that the sandbox held. The record is marked only once all has succeeded."""
        context, folder, record = self._context, self._folder, self._folder.record
        was_admitted = record.HasField("claim")
        try:
            if was_admitted:
                await context.driver.destroy(folder.path)
                self._release_intent()
                await context.images.release(folder.launch_id)
                await context.snapshots.release(folder.launch_id)
                await context.network.detach(original_id.read(folder.path))
                await asyncio.to_thread(folder.prune)
        finally:
            self._sandbox.apply(Event.RELEASED)
            context.status_changed.set()
        if was_admitted:
            await context.gpu_provider(record.claim.resources).release(folder)
        context.uploads.release_holds(folder.launch_id)
        await handover.release_claim(self._sandbox)
        await handover.delete_spent(self._sandbox)
        record.torn_down = True
        self._sandbox.try_save()

    async def _hold_capacity(self) -> Intent:
        """Write an intent, since a sandbox can drop out of the inventory during a checkpoint."""
        claim = self._folder.record.claim
        self._intent = await asyncio.to_thread(self._context.ledger.admit, lambda _: claim)
        return self._intent

    def _release_intent(self) -> None:
        if self._intent:
            self._intent.release()
            self._intent = None
        else:
            self._context.ledger.remove_intent(self._folder.launch_id)

    async def _until_stopped(self, *jobs: Awaitable[object]) -> None:
        await tasks.race(self._sandbox.wait_until(lambda state: state.was_stopped), *jobs)

    async def _retry(self, action: str, step: Callable[[], Awaitable[object]]) -> None:
        def log_failure(attempt: tenacity.RetryCallState) -> None:
            error = self._folder.redact(str(attempt.outcome and attempt.outcome.exception()))
            self._sandbox.log.warning(f"could not {action}; will keep trying", error=error)

        async for attempt in tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Exception),
            wait=tenacity.wait_random_exponential(multiplier=0.25, max=30),
            before_sleep=log_failure,
        ):
            with attempt:
                await step()

    def _to_user_error(self, error: Exception, default_reason: str) -> RewarmError:
        """Convert any error to one that is safe to show to the sandbox's owner."""
        if not isinstance(error, RewarmError | SetupError | OSError):
            self._sandbox.log.error("failed unexpectedly", exc_info=error)
            return Internal("WORKER_BUG", "an internal error; the worker's log has the details")
        message = self._folder.redact(str(error))
        if isinstance(error, RewarmError):
            return statuses.with_message(error, message)
        if disk.is_full(error):
            return disk.full_error("write the sandbox's files")
        return FailedPrecondition(default_reason, message)
