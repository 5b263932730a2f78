"""One sandbox's state, and the calls that wait on it. Its `SandboxRunner` does the work."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import structlog

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._rpc import statuses
from rewarm._system import tasks
from rewarm._system.machine import boot_id
from rewarm._values.sandboxes import describe_gpu_connection, has_ended
from rewarm._values.text import format_enum
from rewarm._values.times import seconds
from rewarm._values.units import format_bytes
from rewarm.errors import FailedPrecondition, RewarmError, Unavailable
from rewarm_worker.driver import Checkpointer, Handle, RecoveryState
from rewarm_worker.gpus import thunder_files
from rewarm_worker.network import conntrack, thunder_access
from rewarm_worker.sandboxes import states
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.idleness import Activity
from rewarm_worker.sandboxes.init_link import InitLink
from rewarm_worker.sandboxes.states import Event, Phase, State
from rewarm_worker.system.sandbox_dir import SandboxDir

# A checkpoint waits this long for execs to end, since it can overtake an exec's cancellation.
_CANCELLATION_SECONDS = 1


class CallCounter:
    """Counts the calls of one kind that are in progress."""

    def __init__(self) -> None:
        self.count = 0
        self._call_ended = asyncio.Event()

    @contextlib.contextmanager
    def track(self) -> Iterator[None]:
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1
            self._call_ended.set()

    async def wait_idle(self) -> None:
        while self.count:
            self._call_ended.clear()
            await self._call_ended.wait()


class PendingCheckpoint(NamedTuple):
    request: pb.CheckpointSandboxRequest
    outcome: asyncio.Future[RewarmError | None]
    handover: calls.HandOverRequest | None = None

    def respond(self, failure: RewarmError | None) -> None:
        """Set the outcome, unless it is already set."""
        if not self.outcome.done():
            self.outcome.set_result(failure)


class Sandbox:
    """One launch of a sandbox on this worker."""

    def __init__(self, context: WorkerContext, folder: SandboxDir, *, is_adopted: bool) -> None:
        self.context = context
        self.folder = folder
        self.launch_id = folder.launch_id
        self.status = folder.record.sandbox
        self.state = states.initial_state(self.status)
        self.progress = pb.Progress()
        self.failure: RewarmError | None = None
        """Why the sandbox has ended, or is about to, as FAILED."""
        self.failure_output = ""
        """The output that explains `failure`. It stays out of the status, which viewers read."""
        self.pending_checkpoint: PendingCheckpoint | None = None
        self.last_handover: PendingCheckpoint | None = None
        self.handover_lock = asyncio.Lock()
        """Held by the call that hands the launch over, thaws it or updates it."""
        self.enrollment_lock = asyncio.Lock()
        """Held while the sandbox's client at Thunder is being replaced or revoked."""
        self._node_flows: set[conntrack.Flow] = set()
        self._activity = Activity(time.monotonic(), time.monotonic())
        ids = {"sandbox_id": self.status.sandbox_id, "launch_id": self.launch_id}
        self.log = structlog.get_logger().bind(**ids)
        self._state_changed = asyncio.Event()
        self.execs, self.unary_calls, self.transfers = CallCounter(), CallCounter(), CallCounter()
        self.all_calls = CallCounter()
        self.link = InitLink(lambda: self.handle.open_init_stream(), is_adopted=is_adopted)

    @cached_property
    def handle(self) -> Handle:
        """The driver's handle. Unless a launch has set it, it is recovered on first use."""
        return self._recover_handle()

    def use_standby(self, link: InitLink) -> None:
        """Take over a standby's process and its link to init, once its folder is this sandbox's."""
        link.open_stream, link.is_kept_open = self.link.open_stream, False
        self.handle, self.link = self._recover_handle(), link

    def _recover_handle(self) -> Handle:
        record = self.folder.record
        state = RecoveryState(
            runtime=record.recipe.runtime,
            image_digest=record.recipe.rootfs_digest,
            cpu_millis=record.recipe.spec.resources.cpu_millis,
            memory_bytes=record.recipe.spec.resources.memory_bytes,
            has_network=bool(record.address),
            has_gpus=bool(record.claim.gpu_ids),
            is_restore=self.status.start == pb.START_KIND_WARM,
            is_from_this_boot=record.claim.boot_id == boot_id(),
        )
        return self.context.driver.recover(self.folder.path, state)

    @property
    def checkpointer(self) -> Checkpointer:
        if checkpointer := self.handle.checkpointer:
            return checkpointer
        message = f"the class {self.context.settings.sandbox_class} takes no snapshots"
        raise FailedPrecondition("CLASS_TAKES_NO_SNAPSHOTS", message)

    @property
    def has_init(self) -> bool:
        return self.handle.legacy_exec is None

    @property
    def has_virtual_gpus(self) -> bool:
        resources = self.folder.record.claim.resources
        return resources.gpu_virtualized and resources.gpu_count > 0

    @property
    def is_gone(self) -> bool:
        return self.state.phase is Phase.GONE

    @property
    def is_handing_over(self) -> bool:
        pending = self.pending_checkpoint
        is_under_way = bool(pending and pending.handover) and not self.state.was_stopped
        return is_under_way or self.status.HasField("handover")

    @property
    def state_word(self) -> str:
        return format_enum(pb.SandboxState, self.status.state)

    def apply(self, event: Event) -> None:
        """Advance the state, and wake everything that waits on it."""
        self.state = states.advance(self.state, event)
        self._wake_waiters()

    def touch(self) -> None:
        """Note that a call is using the sandbox."""
        self._activity = self._activity.touch(time.monotonic())
        self._set_idle(False)

    def poll_idleness(self) -> None:
        """Read the sandbox's CPU time, and report whether it has been idle for its idle_timeout."""
        idle_timeout = seconds(self.status.lifecycle.idle_timeout)
        is_in_use = self.all_calls.count or self.status.constraints.gpu_connection
        if not idle_timeout or is_in_use or self.state.phase is not Phase.RUNNING:
            self.touch()
            return
        cpu_millis = self.status.resources.cpu_millis
        self._activity = self._activity.sample(
            time.monotonic(), self.handle.cpu_seconds, cpu_millis
        )
        self._set_idle(self._activity.is_idle(idle_timeout))

    def record_flows(self, flows: Iterable[conntrack.Flow]) -> None:
        """Report any open connection to a Thunder node. A new flow is activity, even if closed."""
        access, constraints = self.folder.record.thunder_access, self.status.constraints
        to_nodes = {flow for flow in flows if thunder_access.is_to_node(access, flow)}
        if to_nodes - self._node_flows:
            self.touch()
        self._node_flows = to_nodes
        nodes = (flow.destination for flow in to_nodes if flow.is_open)
        if (node := min(nodes, default="")) != constraints.gpu_connection:
            constraints.gpu_connection = node
            self.context.status_changed.set()

    async def refresh_flows(self) -> None:
        if self.has_virtual_gpus and (address := self.folder.record.address):
            try:
                self.record_flows(await asyncio.to_thread(conntrack.list_flows, [address]))
            except OSError as error:
                message = f"cannot tell whether it uses its GPUs, since conntrack fails: {error}"
                raise FailedPrecondition("CHECKPOINT_FAILED", message) from None

    async def check_gpus_unused(self) -> None:
        """Raise if the sandbox is connected to a Thunder node. Pause it first to be sure."""
        await self.refresh_flows()
        if node := self.status.constraints.gpu_connection:
            raise FailedPrecondition("GPU_IN_USE", describe_gpu_connection(node))

    def _set_idle(self, is_idle: bool) -> None:
        reason = pb.LEAVE_REASON_IDLE if is_idle else pb.LEAVE_REASON_UNSPECIFIED
        if self.status.leave_reason != reason and not self.context.terminating.is_set():
            self.status.leave_reason = reason
            self.context.status_changed.set()

    async def wait_until(self, condition: Callable[[State], bool]) -> None:
        while not condition(self.state):
            await self._state_changed.wait()

    async def wait_for(self, *phases: Phase) -> None:
        await self.wait_until(lambda state: state.phase in phases)

    async def wait_started(self) -> None:
        """Wait until the command runs or has run. Raise if the start failed or was stopped."""
        await self.wait_until(lambda state: state.has_started or state.phase is Phase.GONE)
        if not self.state.has_started and self.status.state != pb.SANDBOX_STATE_EXITED:
            if self.failure and self.failure_output:
                message = f"{self.failure}; its output ends with: {self.failure_output}"
                raise statuses.with_message(self.failure, message)
            raise self.failure or self.not_running_error()

    async def wait_running(self) -> None:
        """Wait for a start or a checkpoint to finish. Raise unless the sandbox then runs."""
        await self.wait_started()
        # A checkpointing sandbox has a reason only while it cannot resume.
        await self.wait_until(
            lambda state: state.phase is not Phase.CHECKPOINTING or bool(self.status.state_reason)
        )
        if self.state.phase in (Phase.KILLING, Phase.CLEANING_UP):
            # Its status is about to change, and the error should name the final one.
            await self.wait_for(Phase.GONE, Phase.UNKILLABLE)
        self._check_running()

    async def checkpoint(
        self, request: pb.CheckpointSandboxRequest, handover: calls.HandOverRequest | None = None
    ) -> None:
        """Request a checkpoint and wait for it. A repeated request waits for the same one."""
        await self.wait_started()
        if self.pending_checkpoint is None:
            await tasks.finishes_within(_CANCELLATION_SECONDS, self.execs.wait_idle())
        if self.pending_checkpoint is None:
            self._check_can_checkpoint()
            await self.check_gpus_unused()
            # The changed files are in memory, so a reboot's snapshot has them twice.
            copies = 2 if handover and handover.is_reboot else 1
            await self._reclaim_disk(copies * self.checkpointer.estimate_size())
        pending = self.pending_checkpoint
        if pending is None or pending.request != request:
            self._check_can_checkpoint()
            pending = self.pending_checkpoint = PendingCheckpoint(
                request, asyncio.Future(), handover
            )
            self.last_handover = pending if handover else self.last_handover
            self.apply(Event.CHECKPOINT_REQUESTED)
        await self.wait_checkpointed(pending)
        if not (request.leave_running or handover):
            await self.wait_for(Phase.GONE, Phase.UNKILLABLE)

    async def wait_checkpointed(self, pending: PendingCheckpoint) -> None:
        await tasks.race(asyncio.shield(pending.outcome), self.wait_for(Phase.GONE))
        if not pending.outcome.done():
            raise self.not_running_error()
        if failure := pending.outcome.result():
            raise failure

    def request_stop(self, grace_seconds: float) -> None:
        """Begin a stop. Of several grace periods, the one that expires first counts."""
        record = self.folder.record
        record.kill_time = min(record.kill_time or math.inf, time.time() + grace_seconds)
        if self.status.state == pb.SANDBOX_STATE_STOPPING:
            self.try_save()
        self.apply(Event.STOP_REQUESTED)
        if grace_seconds:
            asyncio.get_running_loop().call_later(grace_seconds, self.apply, Event.GRACE_EXPIRED)
        else:
            self.apply(Event.GRACE_EXPIRED)

    async def stop(self, grace_seconds: float) -> None:
        self.request_stop(grace_seconds)
        await self.wait_for(Phase.GONE, Phase.UNKILLABLE)
        if not self.is_gone:
            message = "the sandbox has survived SIGKILL, so it keeps its capacity"
            raise FailedPrecondition("SANDBOX_UNKILLABLE", f"{message} and its worker is unhealthy")

    def set_status(self, state: pb.SandboxState.ValueType, reason: str = "") -> None:
        """Set the state that users see, save it, and have it reported."""
        self.progress.Clear()
        self.status.state = state
        # Protobuf retains every string that a message was given, and a retry repeats its reason.
        if reason != self.status.state_reason:
            self.status.state_reason = reason
        self.try_save()
        self.context.status_changed.set()
        self._wake_waiters()

    def try_save(self) -> None:
        """Save the record, and only log a failure: a full disk must not block a sandbox's end."""
        try:
            self.folder.save()
        except OSError as error:
            self.log.error("could not save its record", error=error.strerror)

    def _wake_waiters(self) -> None:
        self._state_changed.set()
        self._state_changed.clear()

    def _check_can_checkpoint(self) -> None:
        self._check_running()
        if self.execs.count:
            message = "an exec is running in the sandbox; wait for it to end"
            raise FailedPrecondition("EXEC_RUNNING", message)
        self.check_takes_snapshots()

    def check_takes_snapshots(self) -> None:
        checkpointer, record = self.checkpointer, self.folder.record
        if not record.HasField("recipe"):
            raise FailedPrecondition("RUNTIME_GONE", "the sandbox's record was lost")
        if record.claim.gpu_ids:
            message = (
                "a sandbox with physical GPUs takes no snapshots, which would lack their memory"
            )
            raise FailedPrecondition("GPU_SANDBOX", message)
        if self.has_virtual_gpus and not thunder_files.has_library(self.folder.path):
            message = "a sandbox that got its virtual GPUs from release 0.1 takes no snapshots"
            raise FailedPrecondition("GPU_SANDBOX", message)
        if why := self.context.fingerprint.why_cannot_restore:
            message = f"the worker cannot restore snapshots, so it takes none: {why}"
            raise FailedPrecondition("COLD_ONLY", message)
        checkpointer.check()

    async def _reclaim_disk(self, size: int) -> None:
        await self.context.disk.reclaim(size)
        if (free := self.context.disk.free) < size:
            needed, available = format_bytes(size), format_bytes(free)
            message = f"the snapshot may need {needed}, and the worker's disk has {available}"
            raise FailedPrecondition("DISK_FULL", message)

    def _check_running(self) -> None:
        if self.status.state != pb.SANDBOX_STATE_RUNNING or self.pending_checkpoint:
            raise self.not_running_error()

    def moving_error(self) -> Unavailable:
        """Return the error that refuses a call during a handover. The control plane retries it."""
        message = f'sandbox "{self.status.sandbox_id}" is being suspended or moved; try again'
        return Unavailable("SANDBOX_MOVING", message)

    def not_running_error(self) -> RewarmError:
        if self.status.HasField("handover"):
            return self.moving_error()
        is_checkpointing = self.pending_checkpoint and not has_ended(self.status)
        state = "checkpointing" if is_checkpointing else self.state_word
        why = f": {self.status.state_reason}" if self.status.state_reason else ""
        message = f'sandbox "{self.status.sandbox_id}" is not running, but {state}{why}'
        return FailedPrecondition("SANDBOX_NOT_RUNNING", message)
