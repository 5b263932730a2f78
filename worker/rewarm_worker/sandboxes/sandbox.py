"""One sandbox as calls see it: what they can wait for, and what they can ask. Its `Life` acts."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence

import structlog

from rewarm import v1 as pb
from rewarm._system import tasks
from rewarm._values.sandboxes import has_ended
from rewarm._values.text import enum_word
from rewarm.errors import FailedPrecondition, RewarmError
from rewarm_worker.sandboxes import checkpoint, execs
from rewarm_worker.sandboxes.folder import Folder
from rewarm_worker.sandboxes.orders import CheckpointOrder, StopOrder
from rewarm_worker.sandboxes.works import Works

MAX_EXECS = 256
# From the death of a sandbox until its state says so.
_ENDING_SECONDS = 5


class Sandbox:
    def __init__(self, works: Works, folder: Folder) -> None:
        self.folder = folder
        self.status = folder.record.sandbox
        self.progress = pb.Progress()
        self.log = structlog.get_logger().bind(
            sandbox_id=self.status.sandbox_id, launch_id=folder.launch_id
        )
        self.failure: RewarmError | None = None
        """Why it has ended, or is about to, as FAILED."""
        self.has_started = asyncio.Event()
        self.survives_kill = asyncio.Event()
        self.is_gone = asyncio.Event()
        """It has ended, and has given up its room."""
        if has_ended(self.status):
            self.is_gone.set()
        self.stop_order = StopOrder()
        self.checkpoint_order: CheckpointOrder | None = None
        """The one that is under way. There is never a second."""
        self.has_checkpoint_order = asyncio.Event()
        self._works = works
        self._execs = 0

    @property
    def state_word(self) -> str:
        return enum_word(pb.SandboxState, self.status.state)

    async def started(self) -> None:
        """Wait until its command may run. Every waiter hears of an aborted start."""
        await tasks.first_of(self.has_started.wait(), self.is_gone.wait())
        if not self.has_started.is_set() and self.status.state != pb.SANDBOX_STATE_EXITED:
            raise self.failure or self._not_running()

    async def execute(self, command: Sequence[str]) -> AsyncGenerator[pb.ExecSandboxResponse]:
        await self.started()
        self._check_running()
        if self._execs == MAX_EXECS:
            raise FailedPrecondition("TOO_MANY_EXECS", f"{MAX_EXECS} execs are running in it")
        self._execs += 1
        try:
            async with (
                self._works.driver.exec_command(self.folder, command) as on_host,
                contextlib.aclosing(execs.run(on_host, self.folder.path)) as outputs,
            ):
                async for output in outputs:
                    at = self._works.driver.lost_sandbox_at(output.stderr)
                    if at is not None and output.stderr.endswith(b": try again\n"):
                        message = "it has as many processes as its max_processes allows"
                        raise FailedPrecondition("TOO_MANY_PROCESSES", message)
                    if at is not None and await self._is_ending():
                        if at:
                            yield pb.ExecSandboxResponse(stderr=output.stderr[:at])
                        raise self._not_running()
                    yield output
        finally:
            self._execs -= 1

    async def checkpoint(self, request: pb.CheckpointSandboxRequest) -> None:
        """The same request again waits for the same checkpoint."""
        await self.started()
        if self.checkpoint_order is None:
            self._check_checkpoint()
            await checkpoint.make_room(self._works, self.folder)
        order = self.checkpoint_order
        if order is None or order.request != request:
            self._check_checkpoint()
            order = self.checkpoint_order = CheckpointOrder(request)
            self.has_checkpoint_order.set()
        await tasks.first_of(order.is_answered.wait(), self.is_gone.wait())
        if not order.is_answered.is_set():
            raise self._not_running()
        if order.failure:
            raise order.failure
        if not request.leave_running:
            await tasks.first_of(self.is_gone.wait(), self.survives_kill.wait())

    async def stop(self, grace: float) -> None:
        self.stop_order.give(grace)
        await tasks.first_of(self.is_gone.wait(), self.survives_kill.wait())
        if not self.is_gone.is_set():
            message = "it has survived SIGKILL, so it keeps its room, and its worker is unhealthy"
            raise FailedPrecondition("SANDBOX_UNKILLABLE", message)

    def enter(self, state: pb.SandboxState.ValueType, reason: str = "") -> None:
        self.progress.Clear()
        self.status.state = state
        # A message keeps every string that it was ever given, and a retry repeats its reason.
        if reason != self.status.state_reason:
            self.status.state_reason = reason
        self.save()
        self._works.changed()

    def save(self) -> None:
        """A full disk must not keep a sandbox from ending."""
        try:
            self.folder.save()
        except OSError as error:
            self.log.error("could not save its record", error=error.strerror)

    async def _is_ending(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ENDING_SECONDS):
                await self.is_gone.wait()
        return self.is_gone.is_set() or has_ended(self.status)

    def _check_checkpoint(self) -> None:
        self._check_running()
        if self._execs:
            raise FailedPrecondition("EXEC_RUNNING", "an exec is running in it; wait for that")
        checkpoint.check_possible(self._works, self.folder)

    def _check_running(self) -> None:
        if self.status.state != pb.SANDBOX_STATE_RUNNING or self.checkpoint_order:
            raise self._not_running()

    def _not_running(self) -> FailedPrecondition:
        is_ordered = self.checkpoint_order and not has_ended(self.status)
        state = "checkpointing" if is_ordered else self.state_word
        why = f": {self.status.state_reason}" if self.status.state_reason else ""
        message = f'sandbox "{self.status.sandbox_id}" is not running, but {state}{why}'
        return FailedPrecondition("SANDBOX_NOT_RUNNING", message)
