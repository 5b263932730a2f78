"""Tracks all of a worker's sandboxes: those that it launches, and those that it adopts."""

import asyncio
import contextlib
import re
import shutil
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import structlog

from rewarm import errors
from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._values.sandboxes import MAX_RETAINED, RETENTION_SECONDS, has_ended
from rewarm._values.times import seconds
from rewarm_worker.admission import claims
from rewarm_worker.driver import RecoveryState
from rewarm_worker.sandboxes import orphans
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.runner import SandboxRunner
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.sandboxes.standby_pool import StandbyPool
from rewarm_worker.system import logs, original_id, records
from rewarm_worker.system.disk import Evictable
from rewarm_worker.system.sandbox_dir import SandboxDir
from rewarm_worker.v1 import Claim, SandboxRecord

log = structlog.get_logger()

# Evicting a smaller log would free next to nothing.
_SMALL_LOG_BYTES = 16 * 2**10
_ARRIVAL_SECONDS, _RETRY_SECONDS = 3, 5
# A ledger that was read this soon after a sandbox's end may still list it.
_TEARDOWN_SECONDS = 2
_LAUNCH_ID = re.compile("[0-9a-f]{16}")


class SandboxManager:
    def __init__(self, context: WorkerContext) -> None:
        self.sandboxes: dict[str, Sandbox] = {}
        # Each sandbox is also in `_current` or in `_gone`, so that a start or a stop never scans
        # the ended ones. All three are keyed by launch id, and `_gone` is ordered by end time.
        self._current: dict[str, Sandbox] = {}
        self._gone: dict[str, Sandbox] = {}
        self._context = context
        self.standbys = StandbyPool(context)
        self._runners: dict[str, asyncio.Task[None]] = {}
        self._sandbox_added = asyncio.Event()
        self._cancelled: deque[str] = deque(maxlen=MAX_RETAINED)
        # The folders whose records are lost, and when to try next to clean up each.
        self._orphans: dict[Path, float] = {}

    def adopt_all(self) -> None:
        for path in self._context.sandboxes_dir.iterdir():
            try:
                self._add(SandboxDir.load(path), None)
            except records.NewerFormat as error:
                raise errors.SetupError(f"the record of the sandbox in {path} {error}") from None
            except (records.Unreadable, OSError) as error:
                # If the sandbox still runs, `reconcile` adopts it from its claim label.
                log.error("cannot read a sandbox's record", path=str(path), error=str(error))
                if _LAUNCH_ID.fullmatch(path.name):
                    # This holds its root file system, until it is adopted or cleaned up.
                    self._context.driver.recover(path, RecoveryState())
                    if isinstance(error, records.Unreadable | FileNotFoundError):
                        self._orphans[path] = 0

    def launch(self, request: calls.LaunchRequest) -> Sandbox:
        """Start a sandbox, or return the existing one if the launch is repeated."""
        launch_id = request.sandbox.launch_id
        if not _LAUNCH_ID.fullmatch(launch_id):
            raise errors.InvalidArgument.of([("sandbox.launch_id", "must be 16 hex digits")])
        if launch_id in self._cancelled:
            raise errors.FailedPrecondition("SANDBOX_NOT_RUNNING", "the launch was stopped")
        if existing := self.sandboxes.get(launch_id):
            if _has_other_env(request, existing.folder.env):
                message = f'sandbox "{existing.status.sandbox_id}" runs with another env'
                raise errors.AlreadyExists("SANDBOX_EXISTS", f"{message}; stop it first")
            return existing
        if request.sandbox.template_id and not (request.HasField("spec") or request.location):
            message = "the template has changed since the sandbox was placed; start it again"
            raise errors.Aborted("TEMPLATE_CHANGED", message)
        if self._context.terminating.is_set():
            raise errors.FailedPrecondition("HOST_UNFIT", "the worker is shutting down")
        record = SandboxRecord(sandbox=request.sandbox, namespace=request.namespace)
        # A repeated launch carries the control plane's record, which may have a later state.
        record.sandbox.state = pb.SANDBOX_STATE_STARTING
        return self._add(SandboxDir(self._context.sandboxes_dir / launch_id, record), request)

    def find(self, launch_id: str) -> Sandbox:
        if sandbox := self.sandboxes.get(launch_id):
            return sandbox
        message = f'worker "{self._context.worker_id}" has no launch {launch_id}'
        raise errors.NotFound("SANDBOX_NOT_FOUND", f"{message}; ended ones are kept for a day")

    async def wait_for_launch(self, launch_id: str) -> Sandbox:
        """Find a sandbox, waiting briefly: the control plane shows one before its Launch call."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ARRIVAL_SECONDS):
                while launch_id not in self.sandboxes:
                    self._sandbox_added.clear()
                    await self._sandbox_added.wait()
        return self.find(launch_id)

    def cancel_launch(self, launch_id: str) -> None:
        """Refuse a launch that has yet to arrive, because its stop arrived first."""
        self._cancelled.append(launch_id)

    def unfinished(self) -> list[Sandbox]:
        """Return the sandboxes that have not ended, including those that await admission."""
        return [sandbox for sandbox in self._current.values() if not sandbox.is_gone]

    def admitted(self) -> list[Sandbox]:
        """Return the sandboxes that hold capacity, the oldest first."""
        held = (sandbox for sandbox in self.unfinished() if sandbox.folder.record.HasField("claim"))
        return sorted(held, key=lambda sandbox: claims.age_key(sandbox.folder.record.claim))

    def pop_gone(self) -> list[Sandbox]:
        """Return the sandboxes that have ended and freed their capacity since the last call."""
        gone = [sandbox for sandbox in self._current.values() if sandbox.is_gone]
        gone.sort(key=lambda sandbox: seconds(sandbox.status.end_time))
        for sandbox in gone:
            self._gone[sandbox.launch_id] = self._current.pop(sandbox.launch_id)
        return gone

    def reconcile(self, usage: claims.HostUsage, as_of: float) -> None:
        """Adopt what the ledger shows to be ours and untracked, and check who owns each GPU."""
        own_dir = str(self._context.sandboxes_dir)
        for claim in usage.claims.values():
            if claim.owner == own_dir and claim.launch_id not in self._runners:
                self._adopt_claim(claim, usage.original_ids.get(claim.launch_id), as_of)
        claimants = claims.gpu_claimants(usage)
        for sandbox in self.admitted():
            if sandbox.launch_id in usage.claims and not has_ended(sandbox.status):
                self._assign_gpus(sandbox, claimants)

    async def delete_old(self) -> None:
        """Delete the ended sandboxes that are too old, or too many."""
        old: list[Sandbox] = []
        for sandbox in self._gone.values():
            is_recent = seconds(sandbox.status.end_time) >= time.time() - RETENTION_SECONDS
            if is_recent and len(self._gone) - len(old) <= MAX_RETAINED:
                break
            if sandbox.folder.record.torn_down:
                old.append(sandbox)
        for sandbox in old:
            del self._gone[sandbox.launch_id], self.sandboxes[sandbox.launch_id]
        for sandbox in old:
            await asyncio.to_thread(shutil.rmtree, sandbox.folder.path, ignore_errors=True)

    def evictable_logs(self) -> Iterator[Evictable]:
        for sandbox in self.sandboxes.values():
            path = sandbox.folder.path
            if sandbox.folder.record.torn_down and (size := logs.size(path)) > _SMALL_LOG_BYTES:
                discard = partial(asyncio.to_thread, logs.discard, path)
                yield Evictable(seconds(sandbox.status.end_time), size, discard)

    async def clean_up_orphans(self) -> None:
        """Delete the folders that a loss of power left without a record. They can hold secrets."""
        for path, due in list(self._orphans.items()):
            is_adopted = path.name in self.sandboxes
            if is_adopted or (due <= time.monotonic() and await self._clean_up_orphan(path)):
                del self._orphans[path]

    async def _clean_up_orphan(self, path: Path) -> bool:
        try:
            await orphans.remove(self._context, path)
        except (errors.RewarmError, OSError) as error:
            event = "could not clear a folder; will keep trying"
            log.warning(event, path=str(path), error=str(error))
            self._orphans[path] = time.monotonic() + _RETRY_SECONDS
        return not path.exists()

    async def detach(self) -> None:
        """Cancel the runners and kill the standbys, but leave the sandboxes running."""
        for runner in (runners := list(self._runners.values())):
            runner.cancel()
        await asyncio.gather(*runners, return_exceptions=True)
        await self.standbys.clear()

    def _add(self, folder: SandboxDir, request: calls.LaunchRequest | None) -> Sandbox:
        sandbox = self.sandboxes[folder.launch_id] = Sandbox(
            self._context, folder, is_adopted=request is None
        )
        self._current[folder.launch_id] = sandbox
        self._gone.pop(folder.launch_id, None)
        self._sandbox_added.set()
        if request is None:
            self._context.status_changed.set()
        if not folder.record.torn_down:
            if request is None:
                self._context.images.hold(folder.record.recipe, folder.launch_id)
            runner = asyncio.create_task(SandboxRunner(sandbox, self.standbys).run(request))
            self._runners[folder.launch_id] = runner
            runner.add_done_callback(lambda _: self._runners.pop(folder.launch_id))
        return sandbox

    def _adopt_claim(self, claim: Claim, standby_id: str | None, as_of: float) -> None:
        if (existing := self.sandboxes.get(claim.launch_id)) is None:
            folder = self._from_label(claim)
            if standby_id:
                with contextlib.suppress(OSError):
                    original_id.save(folder.path, standby_id)
            self._add(folder, None)
        elif seconds(existing.status.end_time) < as_of - _TEARDOWN_SECONDS:
            # A launch that was torn down has appeared after all, so tear it down again.
            existing.folder.record.torn_down = False
            self._add(existing.folder, None)

    def _from_label(self, claim: Claim) -> SandboxDir:
        sandbox = pb.Sandbox(
            sandbox_id=claim.sandbox_id,
            worker_id=self._context.worker_id,
            state=pb.SANDBOX_STATE_RUNNING,
            resources=claim.resources,
            create_time=claim.create_time,
            launch_id=claim.launch_id,
            warnings=["its record was lost, so it takes no snapshots"],
        )
        record = SandboxRecord(sandbox=sandbox, claim=claim)
        return SandboxDir(self._context.sandboxes_dir / claim.launch_id, record)

    def _assign_gpus(self, sandbox: Sandbox, claimants: dict[str, list[Claim]]) -> None:
        """Give the sandbox the GPUs of which it is the oldest claimant, and warn of conflicts."""
        status, launch_id, gpus = sandbox.status, sandbox.launch_id, self._context.capacity.gpu_ids
        claimed = {
            gpu_id: sharing
            for gpu_id, sharing in claimants.items()
            if gpu_id in gpus and any(c.launch_id == launch_id for c in sharing)
        }
        owned = [key for key, (first, *_) in claimed.items() if first.launch_id == launch_id]
        conflicts = [
            f"GPU conflict: {gpu_id} is claimed by {', '.join(c.sandbox_id for c in sharing[:3])}"
            for gpu_id, sharing in claimed.items()
            if len(sharing) > 1
        ][:8]
        others = [text for text in status.warnings if not text.startswith("GPU conflict")]
        for conflict in set(conflicts) - set(status.warnings):
            sandbox.log.error(conflict)
        if status.gpu_ids != owned or status.warnings != others + conflicts:
            status.gpu_ids[:], status.warnings[:] = owned, others + conflicts
            self._context.status_changed.set()


def _has_other_env(request: calls.LaunchRequest, saved: dict[str, str]) -> bool:
    """Return whether a repeated launch asks for another env than the one that has been saved."""
    if request.HasField("spec"):
        return saved not in ({}, {**request.spec.env, **request.env})
    return bool(saved) and saved | dict(request.env) != saved
