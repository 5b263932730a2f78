"""All of a worker's sandboxes: those that it launches, and those that it finds at its start."""

import asyncio
import contextlib
import re
import shutil
import signal
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import structlog

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._values.sandboxes import KEPT_ENDED, KEPT_SECONDS, has_ended
from rewarm._values.times import seconds
from rewarm.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    RewarmError,
    SetupError,
)
from rewarm_worker import stored
from rewarm_worker.accounts import claims
from rewarm_worker.accounts.claims import Accounts
from rewarm_worker.disk import Evictable
from rewarm_worker.sandboxes import logs
from rewarm_worker.sandboxes.folder import Folder
from rewarm_worker.sandboxes.life import Life
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.sandboxes.works import Works
from rewarm_worker.v1 import Claim, SandboxRecord

log = structlog.get_logger()

# Evicting a smaller log would free next to nothing.
_SMALL_LOG_BYTES = 16 * 2**10
_ARRIVAL_SECONDS, _RETRY_SECONDS = 3, 5
# Accounts that were read this soon after a sandbox's end may have seen it in its teardown.
_TEARDOWN_SECONDS = 2
_LAUNCH_ID = re.compile("[0-9a-f]{16}")


class Roster:
    def __init__(self, works: Works) -> None:
        self.sandboxes: dict[str, Sandbox] = {}
        """By launch id."""
        # Each is in one of these two, so that a start or a stop never looks at the ended ones.
        # Those are in the order of their ends.
        self._current: dict[str, Sandbox] = {}
        self._gone: dict[str, Sandbox] = {}
        self._works = works
        self._lives: dict[str, asyncio.Task[None]] = {}
        self._has_grown = asyncio.Event()
        self._called_off: deque[str] = deque(maxlen=KEPT_ENDED)
        # The folders whose records are lost, and when to try next to clear each.
        self._recordless: dict[Path, float] = {}

    def adopt_all(self) -> None:
        for path in self._works.folder.iterdir():
            try:
                self._begin(Folder.load(path), None)
            except stored.FromTheFuture as error:
                raise SetupError(f"the record of the sandbox in {path} {error}") from None
            except (stored.Unreadable, OSError) as error:
                # If it still runs, its label tells enough to adopt it by.
                log.error("cannot read a sandbox's record", path=str(path), error=str(error))
                if _LAUNCH_ID.fullmatch(path.name) and isinstance(
                    error, stored.Unreadable | FileNotFoundError
                ):
                    self._recordless[path] = 0

    def launch(self, request: calls.LaunchRequest) -> Sandbox:
        """The same launch again is the same sandbox."""
        launch_id, env = request.sandbox.launch_id, dict(request.spec.env)
        if not _LAUNCH_ID.fullmatch(launch_id):
            raise InvalidArgument.of([("sandbox.launch_id", "must be 16 hex digits")])
        if launch_id in self._called_off:
            raise FailedPrecondition("SANDBOX_NOT_RUNNING", "it was stopped before it started")
        if known := self.sandboxes.get(launch_id):
            if request.HasField("spec") and known.folder.env not in ({}, env):
                message = (
                    f'sandbox "{known.status.sandbox_id}" runs with another env; stop it first'
                )
                raise AlreadyExists("SANDBOX_EXISTS", message)
            return known
        record = SandboxRecord(sandbox=request.sandbox, namespace=request.namespace)
        return self._begin(Folder(self._works.folder / launch_id, record), request)

    def find(self, launch_id: str) -> Sandbox:
        if sandbox := self.sandboxes.get(launch_id):
            return sandbox
        raise NotFound("SANDBOX_NOT_FOUND", "its worker does not know it, or no longer")

    async def await_launch(self, launch_id: str) -> Sandbox:
        """The control plane shows a sandbox a moment before its launch arrives here."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ARRIVAL_SECONDS):
                while launch_id not in self.sandboxes:
                    self._has_grown.clear()
                    await self._has_grown.wait()
        return self.find(launch_id)

    def call_off(self, launch_id: str) -> None:
        """A stop has overtaken its launch."""
        self._called_off.append(launch_id)

    def living(self) -> list[Sandbox]:
        """Those that hold room, the oldest first."""
        held = (
            each
            for each in self._current.values()
            if each.folder.record.HasField("claim") and not each.is_gone.is_set()
        )
        return sorted(held, key=lambda each: claims.age(each.folder.record.claim))

    def take_gone(self) -> list[Sandbox]:
        """Give those that have ended, and given up their room, since the last time."""
        gone = [each for each in self._current.values() if each.is_gone.is_set()]
        gone.sort(key=lambda each: seconds(each.status.end_time))
        for each in gone:
            self._gone[each.folder.launch_id] = self._current.pop(each.folder.launch_id)
        return gone

    def reconcile(self, accounts: Accounts, as_of: float) -> None:
        """Bring the sandboxes in line with what really ran at that time."""
        for claim in accounts.claims.values():
            if claim.owner == str(self._works.folder) and claim.launch_id not in self._lives:
                self._take_up(claim, as_of)
        holders = claims.gpu_holders(accounts)
        for sandbox in self.living():
            if sandbox.folder.launch_id in accounts.claims and not has_ended(sandbox.status):
                self._settle_gpus(sandbox, holders)

    async def forget_old(self) -> None:
        """Delete the ended sandboxes that are too old, or too many."""
        old: list[Sandbox] = []
        for sandbox in self._gone.values():
            is_recent = seconds(sandbox.status.end_time) >= time.time() - KEPT_SECONDS
            if is_recent and len(self._gone) - len(old) <= KEPT_ENDED:
                break
            if sandbox.folder.record.torn_down:
                old.append(sandbox)
        for sandbox in old:
            del self._gone[sandbox.folder.launch_id], self.sandboxes[sandbox.folder.launch_id]
        for sandbox in old:
            await asyncio.to_thread(shutil.rmtree, sandbox.folder.path, ignore_errors=True)

    def evictable_logs(self) -> Iterator[Evictable]:
        for each in self.sandboxes.values():
            path = each.folder.path
            if each.folder.record.torn_down and (size := logs.size(path)) > _SMALL_LOG_BYTES:
                discard = partial(asyncio.to_thread, logs.discard, path)
                yield Evictable(seconds(each.status.end_time), size, discard)

    async def clear_recordless(self) -> None:
        """Once sound accounts are reconciled, what has not been adopted by its label has ended.

        A loss of power leaves such folders, and they hold the sandbox's env.
        """
        for path, due in list(self._recordless.items()):
            if path.name in self.sandboxes or (due <= time.monotonic() and await self._clear(path)):
                del self._recordless[path]

    async def _clear(self, path: Path) -> bool:
        folder = Folder(path, SandboxRecord())
        try:
            # A part of it, such as runsc's gofer, can outlast the sandbox.
            await folder.process.kill()
            await self._works.driver.send(folder, signal.SIGKILL)
            await self._works.driver.remove(folder)
            await self._works.network.detach(folder.launch_id)
            await asyncio.to_thread(shutil.rmtree, path)
        except (RewarmError, OSError) as error:
            log.warning(
                "could not clear a folder; will keep trying", path=str(path), error=str(error)
            )
            self._recordless[path] = time.monotonic() + _RETRY_SECONDS
        return not path.exists()

    async def let_go(self) -> None:
        """The sandboxes themselves run on."""
        for life in (lives := list(self._lives.values())):
            life.cancel()
        await asyncio.gather(*lives, return_exceptions=True)

    def _begin(self, folder: Folder, request: calls.LaunchRequest | None) -> Sandbox:
        sandbox = self.sandboxes[folder.launch_id] = Sandbox(self._works, folder)
        self._current[folder.launch_id] = sandbox
        self._gone.pop(folder.launch_id, None)
        self._has_grown.set()
        if request is None:
            self._works.changed()
        if not folder.record.torn_down:
            life = asyncio.create_task(Life(self._works, sandbox).run(request))
            self._lives[folder.launch_id] = life
            life.add_done_callback(lambda _: self._lives.pop(folder.launch_id))
        return sandbox

    def _take_up(self, claim: Claim, as_of: float) -> None:
        if (known := self.sandboxes.get(claim.launch_id)) is None:
            self._begin(self._from_label(claim), None)
        elif seconds(known.status.end_time) < as_of - _TEARDOWN_SECONDS:
            # A launch that was given up has appeared after all.
            known.folder.record.torn_down = False
            self._begin(known.folder, None)

    def _from_label(self, claim: Claim) -> Folder:
        sandbox = pb.Sandbox(
            sandbox_id=claim.sandbox_id,
            worker_id=self._works.worker_id,
            state=pb.SANDBOX_STATE_RUNNING,
            resources=claim.resources,
            create_time=claim.create_time,
            launch_id=claim.launch_id,
            warnings=["its record was lost, so it takes no snapshots"],
        )
        return Folder(
            self._works.folder / claim.launch_id, SandboxRecord(sandbox=sandbox, claim=claim)
        )

    def _settle_gpus(self, sandbox: Sandbox, holders: dict[str, list[Claim]]) -> None:
        """It owns those of this host's GPUs that its label names, and that nobody had before it."""
        status, launch_id = sandbox.status, sandbox.folder.launch_id
        named = {
            gpu_id: sharing
            for gpu_id, sharing in holders.items()
            if gpu_id in self._works.room.gpu_ids and any(c.launch_id == launch_id for c in sharing)
        }
        owned = [key for key, (first, *_) in named.items() if first.launch_id == launch_id]
        conflicts = [
            f"GPU conflict: {gpu_id} is claimed by {', '.join(c.sandbox_id for c in sharing[:3])}"
            for gpu_id, sharing in named.items()
            if len(sharing) > 1
        ][:8]
        others = [each for each in status.warnings if not each.startswith("GPU conflict")]
        for conflict in set(conflicts) - set(status.warnings):
            sandbox.log.error(conflict)
        if status.gpu_ids != owned or status.warnings != others + conflicts:
            status.gpu_ids[:], status.warnings[:] = owned, others + conflicts
            self._works.changed()
