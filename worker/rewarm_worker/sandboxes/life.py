"""One sandbox's life: launch or adopt, attend, end, tear down.

It is one task, which no caller's impatience cancels. Only the worker's own end does, and that
leaves everything standing for the next process to adopt.
"""

import asyncio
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
from rewarm._values.sandboxes import DEFAULT_GRACE_SECONDS, has_ended
from rewarm._values.times import timestamp
from rewarm.errors import FailedPrecondition, Internal, RewarmError, SetupError
from rewarm_worker import disk
from rewarm_worker.accounts.ledger import Intent
from rewarm_worker.sandboxes import endings, waits
from rewarm_worker.sandboxes.checkpoint import Checkpoint
from rewarm_worker.sandboxes.launch import Launch
from rewarm_worker.sandboxes.orders import CheckpointOrder
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.sandboxes.works import Works

_KILL_SECONDS = 5


class Life:
    def __init__(self, works: Works, sandbox: Sandbox) -> None:
        self._works = works
        self._sandbox = sandbox
        self._folder = sandbox.folder
        self._status = sandbox.status
        self._stop = sandbox.stop_order
        self._intent: Intent | None = None
        self._was_checkpointed = False

    async def run(self, request: calls.LaunchRequest | None) -> None:
        """Launch it, or without a request adopt it; and see it through."""
        if not has_ended(self._status):
            try:
                await (self._launch(request) if request else self._adopt())
                await self._attend()
            except Exception as error:
                self._sandbox.failure = self._explain(error, "HOST_UNFIT")
            await self._persistently("end", self._end)
        await self._persistently("tear down", self._tear_down)

    async def _launch(self, request: calls.LaunchRequest) -> None:
        launch = Launch(self._works, self._folder, request, self._sandbox.progress)
        await tasks.until_set(self._stop.is_given, launch.read_recipe())
        if self._stop.is_given.is_set():
            return
        self._intent = await launch.admit()
        self._folder.record.claim.CopyFrom(self._intent.claim)
        self._status.gpu_ids[:] = self._intent.claim.gpu_ids
        self._folder.save()
        self._works.changed()
        await tasks.until_set(self._stop.is_given, launch.run(self._intent))

    async def _adopt(self) -> None:
        driver, folder, status = self._works.driver, self._folder, self._status
        driver.adopt(folder)
        if cut_off := Location.parse(folder.record.pending_location):
            self._works.uploads.adopt(cut_off)
            folder.record.pending_location = ""
        self._sandbox.log.info("adopted", state=self._sandbox.state_word)
        if status.state == pb.SANDBOX_STATE_STARTING:
            if not folder.process.is_alive and folder.process.exit_code is None:
                raise FailedPrecondition("START_FAILED", "the worker was restarted as it launched")
            started = waits.started(driver, folder, is_restore=status.start == pb.START_KIND_WARM)
            await tasks.until_set(self._stop.is_given, started)
            return
        self._sandbox.has_started.set()
        if status.state == pb.SANDBOX_STATE_STOPPING:
            self._stop.give(DEFAULT_GRACE_SECONDS, status.state_reason)
        elif status.state == pb.SANDBOX_STATE_CHECKPOINTING:
            await self._persistently("hold its room", self._hold_room)
            await self._carry_on(Checkpoint(self._works, folder, self._sandbox.progress))

    async def _attend(self) -> None:
        """Until it ends by itself, or must be ended."""
        sandbox, stop = self._sandbox, self._stop.is_given
        while not (stop.is_set() or self._was_checkpointed):
            # Its label now holds its room.
            self._settle_intent()
            sandbox.has_started.set()
            sandbox.enter(pb.SANDBOX_STATE_RUNNING)
            await self._works.library.release(self._folder.launch_id)
            gone = waits.gone(self._works.driver, self._folder)
            await tasks.until_set(stop, gone, sandbox.has_checkpoint_order.wait())
            if sandbox.checkpoint_order is None or stop.is_set():
                return
            sandbox.has_checkpoint_order.clear()
            await self._checkpoint(sandbox.checkpoint_order)

    async def _checkpoint(self, order: CheckpointOrder) -> None:
        sandbox, request = self._sandbox, order.request
        # A new one, since a message keeps every string that it was ever given.
        sandbox.progress = pb.Progress()
        checkpoint, failure = Checkpoint(self._works, self._folder, sandbox.progress), None
        try:
            intent = await self._hold_room()
            # Not `enter`: unless this is on the disk, no later worker would resume it.
            self._status.state = pb.SANDBOX_STATE_CHECKPOINTING
            self._folder.save()
            self._works.changed()
            await tasks.until_set(self._stop.is_given, checkpoint.take(request, intent))
        except Exception as error:
            failure = self._explain(error, "CHECKPOINT_FAILED")
            sandbox.log.warning(
                "checkpoint failed", snapshot_id=request.snapshot_id, error=str(failure)
            )
        if self._stop.is_given.is_set():
            await checkpoint.abandon()
            return
        if failure or request.leave_running:
            await self._carry_on(checkpoint)
            sandbox.enter(pb.SANDBOX_STATE_RUNNING)
            if failure and checkpoint.has_touched_sandbox and not self._folder.process.is_alive:
                sandbox.failure = failure
        else:
            self._was_checkpointed = True
        sandbox.checkpoint_order = None
        order.answer(failure)

    async def _carry_on(self, checkpoint: Checkpoint) -> None:
        """Its image is all that is left of it, so this gives up only when it is stopped."""

        async def resume(intent: Intent) -> None:
            try:
                await checkpoint.carry_on(intent)
            except RewarmError as error:
                why = self._folder.without_secrets(f"it cannot resume, and keeps trying: {error}")
                self._sandbox.enter(pb.SANDBOX_STATE_CHECKPOINTING, why)
                if order := self._sandbox.checkpoint_order:
                    order.answer(FailedPrecondition("RESTORE_FAILED", why))
                raise

        if self._intent:
            resuming = self._persistently("resume", partial(resume, self._intent))
            await tasks.until_set(self._stop.is_given, resuming)

    async def _end(self) -> None:
        sandbox, folder, status = self._sandbox, self._folder, self._status
        is_out_of_memory = False
        if folder.record.HasField("claim"):
            await self._terminate()
            if folder.process.exit_code != 0:
                is_out_of_memory = (await self._works.driver.ending(folder)).out_of_memory
        verdict = endings.verdict(
            failure=sandbox.failure,
            was_checkpointed=self._was_checkpointed,
            stop_reason=self._stop.reason if self._stop.is_given.is_set() else None,
            has_started=sandbox.has_started.is_set(),
            code=folder.process.exit_code,
            exceeded_bytes=status.resources.memory_bytes if is_out_of_memory else 0,
        )
        status.MergeFrom(verdict)
        status.end_time.CopyFrom(timestamp(time.time()))
        status.ClearField("endpoints")
        status.ClearField("gpu_ids")
        sandbox.enter(verdict.state, verdict.state_reason)
        code = verdict.exit_code if verdict.HasField("exit_code") else None
        sandbox.log.info(
            "ended", state=sandbox.state_word, exit_code=code, reason=verdict.state_reason
        )

    async def _terminate(self) -> None:
        """SIGTERM if it has a grace period, and then SIGKILL for as long as it takes."""
        sandbox, driver, folder, stop = self._sandbox, self._works.driver, self._folder, self._stop
        if stop.is_given.is_set():
            sandbox.enter(pb.SANDBOX_STATE_STOPPING, stop.reason)
            if sandbox.has_started.is_set() and not stop.grace_is_up.is_set():
                # Together, since a sandbox that hangs holds up the signal too.
                asking = asyncio.ensure_future(driver.send(folder, signal.SIGTERM))
                await tasks.until_set(stop.grace_is_up, waits.gone(driver, folder))
                asking.cancel()
        if not sandbox.has_started.is_set():
            await folder.process.kill()
        while not await waits.killed(driver, folder, _KILL_SECONDS):
            sandbox.survives_kill.set()
            sandbox.enter(pb.SANDBOX_STATE_STOPPING, "it has survived SIGKILL")
        sandbox.survives_kill.clear()

    async def _tear_down(self) -> None:
        """The record stays until all of this has succeeded. No step holds a lock."""
        works, folder, record = self._works, self._folder, self._folder.record
        was_admitted = record.HasField("claim")
        try:
            if was_admitted:
                await works.driver.remove(folder)
                self._settle_intent()
                await works.library.release(folder.launch_id)
                await works.network.detach(folder.launch_id)
                await asyncio.to_thread(folder.empty)
        finally:
            self._sandbox.is_gone.set()
            works.changed()
        if was_admitted:
            await works.gpus(record.claim.resources).release(folder)
        record.torn_down = True
        self._sandbox.save()

    async def _hold_room(self) -> Intent:
        """For a sandbox that the inventory may lose sight of. It has been admitted before."""
        claim = self._folder.record.claim
        self._intent = await asyncio.to_thread(self._works.ledger.admit, lambda _: claim)
        return self._intent

    def _settle_intent(self) -> None:
        if self._intent:
            self._intent.settle()
            self._intent = None
        else:
            self._works.ledger.forget(self._folder.launch_id)

    async def _persistently(self, what: str, step: Callable[[], Awaitable[object]]) -> None:
        def note(state: tenacity.RetryCallState) -> None:
            error = self._folder.without_secrets(str(state.outcome and state.outcome.exception()))
            self._sandbox.log.warning(f"could not {what}; will keep trying", error=error)

        async for attempt in tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Exception),
            wait=tenacity.wait_random_exponential(multiplier=0.25, max=30),
            before_sleep=note,
        ):
            with attempt:
                await step()

    def _explain(self, error: Exception, reason: str) -> RewarmError:
        """In words that are fit for its owner. `reason` is for an error that has none."""
        if not isinstance(error, RewarmError | SetupError | OSError):
            self._sandbox.log.error("failed unexpectedly", exc_info=error)
            return Internal("WORKER_BUG", "an internal error; the worker's log has the details")
        message = self._folder.without_secrets(str(error))
        if isinstance(error, RewarmError):
            return statuses.retold(error, message)
        if disk.is_full(error):
            return disk.full("write the sandbox's files")
        return FailedPrecondition(reason, message)
