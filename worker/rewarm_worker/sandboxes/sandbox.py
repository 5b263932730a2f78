"""One sandbox, from its launch or adoption to its teardown.

Its life is one task, which no caller's impatience cancels. Only the worker's own end does, and that
leaves everything standing for the next process to adopt.
"""

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

import structlog
import tenacity

from rewarm import tasks
from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition, Internal, RewarmError, SetupError
from rewarm.host import v1 as calls
from rewarm.sandboxes import DEFAULT_GRACE_SECONDS, has_ended
from rewarm.text import enum_word
from rewarm.times import timestamp
from rewarm_worker.accounts.ledger import Intent
from rewarm_worker.drivers.base import Phase
from rewarm_worker.sandboxes import endings, execs, launch
from rewarm_worker.sandboxes.checkpoint import Checkpoint
from rewarm_worker.sandboxes.folder import Folder
from rewarm_worker.sandboxes.launch import Launch
from rewarm_worker.sandboxes.works import Works

MAX_EXECS = 256
_KILL_SECONDS, _LOOK_INTERVAL = 5, 0.25
_EXPECTED = (RewarmError, SetupError, OSError)


class _Asked(NamedTuple):
    """A checkpoint, and the error that it ends with, if any."""

    request: pb.CheckpointSandboxRequest
    failure: "asyncio.Future[RewarmError | None]"

    def answer(self, failure: RewarmError | None) -> None:
        if not self.failure.done():
            self.failure.set_result(failure)


class Sandbox:
    def __init__(self, works: Works, folder: Folder) -> None:
        self.folder = folder
        self.status = folder.record.sandbox
        self.progress = pb.Progress()
        self.has_survived_kill = False
        self.is_gone = asyncio.Event()
        """It has ended, and has given up its room."""
        if has_ended(self.status):
            self.is_gone.set()
        self._works = works
        self._log = structlog.get_logger().bind(sandbox_id=self.status.sandbox_id)
        self._has_started = asyncio.Event()
        self._stop_asked = asyncio.Event()
        self._stop_failed = asyncio.Event()
        self._grace_is_up = asyncio.Event()
        self._known = endings.Circumstances()
        self._intent: Intent | None = None
        self._execs = 0
        self._asked: _Asked | None = None
        self._checkpoint_asked = asyncio.Event()
        self._tidying: set[asyncio.Task[None]] = set()

    async def live(self, request: calls.LaunchRequest | None) -> None:
        """Launch it, or without a request adopt it; and see it through."""
        if not has_ended(self.status):
            try:
                await (self._launch(request) if request else self._adopt())
                await self._attend()
            except Exception as error:
                self._known.failure = self._explain(error, "START_FAILED")
            await self._end()
        await self._persistently("tear down", self._tear_down)

    async def started(self) -> None:
        """Wait until its command may run. Every waiter hears of an aborted start."""
        await tasks.first_of(self._has_started.wait(), self.is_gone.wait())
        if not self._has_started.is_set() and self.status.state != pb.SANDBOX_STATE_EXITED:
            raise self._known.failure or self._not_running()

    async def execute(self, command: Sequence[str]) -> AsyncGenerator[pb.ExecSandboxResponse]:
        await self.started()
        if self.status.state != pb.SANDBOX_STATE_RUNNING or self._asked:
            raise self._not_running()
        if self._execs == MAX_EXECS:
            raise FailedPrecondition("TOO_MANY_EXECS", f"{MAX_EXECS} execs are running in it")
        self._execs += 1
        try:
            async with (
                self._works.driver.exec_command(self.folder, command) as on_host,
                contextlib.aclosing(execs.run(on_host, self.folder.path)) as outputs,
            ):
                async for output in outputs:
                    yield output
        finally:
            self._execs -= 1

    async def checkpoint(self, request: pb.CheckpointSandboxRequest) -> None:
        await self.started()
        if self._asked is None or self._asked.request != request:
            if self.status.state != pb.SANDBOX_STATE_RUNNING or self._asked:
                raise self._not_running()
            if self._execs:
                raise FailedPrecondition("EXEC_RUNNING", "an exec is running in it; wait for that")
            Checkpoint(self._works, self.folder, self.progress).check()
            self._asked = _Asked(request, asyncio.get_running_loop().create_future())
            self._checkpoint_asked.set()
        outcome = self._asked.failure
        await tasks.first_of(asyncio.shield(outcome), self.is_gone.wait())
        if failure := outcome.result() if outcome.done() else self._not_running():
            raise failure
        if not request.leave_running:
            await tasks.first_of(self.is_gone.wait(), self._stop_failed.wait())

    def ask_to_stop(self, grace: float, reason: str = "") -> None:
        """Of several graces, the one that is up first counts."""
        self._known.stop_reason = self._known.stop_reason or reason
        self._stop_asked.set()
        if grace:
            asyncio.get_running_loop().call_later(grace, self._grace_is_up.set)
        else:
            self._grace_is_up.set()

    async def stop(self, grace: float) -> None:
        self.ask_to_stop(grace)
        await tasks.first_of(self.is_gone.wait(), self._stop_failed.wait())
        if self.has_survived_kill:
            message = "it has survived SIGKILL, so it keeps its room, and its worker is unhealthy"
            raise FailedPrecondition("SANDBOX_UNKILLABLE", message)

    async def _launch(self, request: calls.LaunchRequest) -> None:
        launching = Launch(self._works, self.folder, request, self.progress)
        self._intent = await launching.admit()
        self.folder.record.claim.CopyFrom(self._intent.claim)
        self.status.gpu_ids[:] = self._intent.claim.gpu_ids
        self.folder.save()
        self._works.changed()
        await tasks.until_set(self._stop_asked, launching.run(self._intent))

    async def _adopt(self) -> None:
        works, folder = self._works, self.folder
        works.driver.adopt(folder)
        self._log.info("adopted", state=_word(self.status))
        if self.status.state == pb.SANDBOX_STATE_STARTING:
            if not folder.process.is_alive and folder.process.exit_code is None:
                raise FailedPrecondition("START_FAILED", "the worker was restarted as it launched")
            is_restore = self.status.start == pb.START_KIND_WARM
            waiting = launch.started(works.driver, folder, is_restore=is_restore)
            await tasks.until_set(self._stop_asked, waiting)
            return
        self._has_started.set()
        if self.status.state == pb.SANDBOX_STATE_STOPPING:
            self.ask_to_stop(DEFAULT_GRACE_SECONDS, self.status.state_reason)
        elif self.status.state == pb.SANDBOX_STATE_CHECKPOINTING:
            await self._persistently("hold its room", self._hold_room)
            await self._carry_on(Checkpoint(works, folder, self.progress))

    async def _attend(self) -> None:
        """Until it ends by itself, or must be ended."""
        while not self._stop_asked.is_set():
            # Its label now holds its room.
            self._settle()
            self._has_started.set()
            self._enter(pb.SANDBOX_STATE_RUNNING)
            await self._works.library.release(self.folder.launch_id)
            await tasks.until_set(self._stop_asked, self._ended(), self._checkpoint_asked.wait())
            if self._asked is None or self._stop_asked.is_set():
                return
            if await self._take_checkpoint(self._asked):
                return

    async def _take_checkpoint(self, asked: _Asked) -> bool:
        """Whether the sandbox ends with it."""
        checkpoint, failure = Checkpoint(self._works, self.folder, self.progress), None
        self._checkpoint_asked.clear()
        try:
            room = await self._hold_room()
            self.status.state = pb.SANDBOX_STATE_CHECKPOINTING
            self.folder.save()
            self._works.changed()
            await tasks.until_set(self._stop_asked, checkpoint.take(asked.request, room))
        except Exception as error:
            failure = self._explain(error, "CHECKPOINT_FAILED")
        if self._stop_asked.is_set():
            await checkpoint.abandon()
            self._tidy(checkpoint)
            return True
        if failure is None and not asked.request.leave_running:
            self._known.was_checkpointed = True
        else:
            await self._carry_on(checkpoint)
            self._enter(pb.SANDBOX_STATE_RUNNING)
            if failure and not self.folder.process.is_alive:
                self._known.failure = failure
        self._asked = None
        asked.answer(failure)
        return self._known.was_checkpointed

    async def _hold_room(self) -> int:
        """For a sandbox that the inventory may lose sight of. It has been admitted before."""
        claim = self.folder.record.claim
        self._intent = await asyncio.to_thread(self._works.ledger.admit, lambda _: claim)
        return self._intent.descriptor

    async def _carry_on(self, checkpoint: Checkpoint) -> None:
        """Its image is all that is left of it, so this gives up only when it is stopped."""

        async def resume(room: int) -> None:
            try:
                await checkpoint.carry_on(room)
            except RewarmError as error:
                why = self.folder.without_secrets(f"it cannot resume, and keeps trying: {error}")
                self._enter(pb.SANDBOX_STATE_CHECKPOINTING, why)
                if self._asked:
                    self._asked.answer(FailedPrecondition("RESTORE_FAILED", why))
                raise

        if self._intent:
            resuming = self._persistently("resume", partial(resume, self._intent.descriptor))
            await tasks.until_set(self._stop_asked, resuming)
        self._tidy(checkpoint)

    def _tidy(self, checkpoint: Checkpoint) -> None:
        """In the background, since the store may be the very thing that hangs."""
        self._tidying.add(task := asyncio.create_task(checkpoint.tidy()))
        task.add_done_callback(self._tidying.discard)

    async def _ended(self) -> None:
        """A container can outlive its shim. An engine that does not answer proves nothing."""
        await self.folder.process.ended()
        while True:
            with contextlib.suppress(RewarmError):
                if await self._works.driver.phase(self.folder) is Phase.GONE:
                    return
            await asyncio.sleep(_LOOK_INTERVAL)

    async def _ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ended()
            return True
        return False

    async def _end(self) -> None:
        folder, exceeded = self.folder, 0
        if folder.record.HasField("claim"):
            if self._stop_asked.is_set():
                self._enter(pb.SANDBOX_STATE_STOPPING, self._known.stop_reason or "")
            await self._kill()
            if (
                folder.process.exit_code != 0
                and (await self._works.driver.ending(folder)).out_of_memory
            ):
                exceeded = self.status.resources.memory_bytes
        verdict = endings.verdict(
            self._known,
            has_started=self._has_started.is_set(),
            code=folder.process.exit_code,
            exceeded_bytes=exceeded,
        )
        self.status.MergeFrom(verdict)
        self.status.end_time.CopyFrom(timestamp(time.time()))
        self.status.ClearField("endpoints")
        self.status.ClearField("gpu_ids")
        self._enter(verdict.state, verdict.state_reason)
        self._log.info("ended", state=_word(self.status), reason=verdict.state_reason)

    async def _kill(self) -> None:
        driver, folder = self._works.driver, self.folder
        if (
            self._stop_asked.is_set()
            and self._has_started.is_set()
            and not self._grace_is_up.is_set()
        ):
            # Together, since a sandbox that hangs holds up the signal too.
            asking = asyncio.ensure_future(driver.send(folder, signal.SIGTERM))
            await tasks.until_set(self._grace_is_up, self._ended())
            asking.cancel()
        if not self._has_started.is_set():
            folder.process.kill()
        await driver.send(folder, signal.SIGKILL)
        while not await self._ends_within(_KILL_SECONDS):
            self.has_survived_kill = True
            self._stop_failed.set()
            self._enter(pb.SANDBOX_STATE_STOPPING, "it has survived SIGKILL")
            await driver.send(folder, signal.SIGKILL)
        self.has_survived_kill = False

    async def _tear_down(self) -> None:
        """The record stays until all of this has succeeded. No step holds a lock."""
        works, folder, record = self._works, self.folder, self.folder.record
        try:
            if record.HasField("claim") and not record.torn_down:
                await works.driver.remove(folder)
                self._settle()
                await works.library.release(folder.launch_id)
                if record.address:
                    await works.network.detach(folder.launch_id, record.address)
                await asyncio.to_thread(folder.empty)
        finally:
            self.is_gone.set()
            works.changed()
        if record.HasField("claim") and not record.torn_down:
            await works.gpus(record.claim.resources).release(folder)
        record.torn_down = True
        self._save()

    async def _persistently(self, what: str, step: Callable[[], Awaitable[object]]) -> None:
        def note(state: tenacity.RetryCallState) -> None:
            error = self.folder.without_secrets(str(state.outcome and state.outcome.exception()))
            self._log.warning(f"could not {what}; will keep trying", error=error)

        await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Exception),
            wait=tenacity.wait_random_exponential(multiplier=0.25, max=30),
            before_sleep=note,
        )(_awaited, step)

    def _settle(self) -> None:
        if self._intent:
            self._intent.settle()
            self._intent = None
        else:
            self._works.ledger.forget(self.folder.launch_id)

    def _enter(self, state: pb.SandboxState.ValueType, reason: str = "") -> None:
        self.progress.Clear()
        self.status.state, self.status.state_reason = state, reason
        self._save()
        self._works.changed()

    def _save(self) -> None:
        """A full disk must not keep a sandbox from ending."""
        try:
            self.folder.save()
        except OSError as error:
            self._log.error("could not save its record", error=error.strerror)

    def _explain(self, error: Exception, reason: str) -> RewarmError:
        if not isinstance(error, _EXPECTED):
            self._log.error("failed unexpectedly", exc_info=error)
            return Internal("INTERNAL", "an internal error; the worker's log has the details")
        message = self.folder.without_secrets(str(error))
        if isinstance(error, RewarmError):
            return error.retold(message)
        return FailedPrecondition("HOST_UNFIT" if reason == "START_FAILED" else reason, message)

    def _not_running(self) -> FailedPrecondition:
        state = (
            "checkpointing" if self._asked and not has_ended(self.status) else _word(self.status)
        )
        why = f": {self.status.state_reason}" if self.status.state_reason else ""
        message = f'sandbox "{self.status.sandbox_id}" is not running, but {state}{why}'
        return FailedPrecondition("SANDBOX_NOT_RUNNING", message)


async def _awaited(step: Callable[[], Awaitable[object]]) -> None:
    await step()


def _word(status: pb.Sandbox) -> str:
    return enum_word(pb.SandboxState.Name(status.state), "SANDBOX_STATE_")
