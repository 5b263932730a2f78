"""One standby: a template's variant that is restored and frozen, until a launch claims it.

A standby has no sandbox id yet, only the template's env, and no egress but DNS. `on_restore` has
not run. Its folder is outside the folder of sandboxes, so a restarted worker does not adopt it. A
claim moves the folder there, in one rename.
"""

import asyncio
import contextlib
import secrets
import signal
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._values.times import timestamp
from rewarm.errors import ResourceExhausted
from rewarm_worker import guest
from rewarm_worker.admission import claims
from rewarm_worker.admission.ledger import Intent
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.launch import Launch
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.snapshots.manager import LoadedSnapshot
from rewarm_worker.system import original_id
from rewarm_worker.system.cgroup import Cgroup
from rewarm_worker.system.freezer import Freezer
from rewarm_worker.system.sandbox_dir import SandboxDir
from rewarm_worker.v1 import Claim, SandboxRecord

_FREEZE_SECONDS, _THAW_SECONDS = 30, 5


class StandbyKind(NamedTuple):
    """What a launch must share with a standby in order to claim it.

    That includes CPU and memory, since the sandbox's kernel sizes itself as it is restored.
    """

    location: str
    runtime_id: str
    cpu_millis: int
    memory_bytes: int

    @classmethod
    def of(cls, location: str, runtime_id: str, resources: pb.Resources) -> Self:
        return cls(location, runtime_id, resources.cpu_millis, resources.memory_bytes)


class Standby:
    def __init__(
        self, context: WorkerContext, parent: Path, namespace: str, kind: StandbyKind
    ) -> None:
        self.id, self.kind = secrets.token_hex(8), kind
        self.is_ready = self.is_claimed = False
        status = pb.Sandbox(
            sandbox_id="standby",
            launch_id=self.id,
            state=pb.SANDBOX_STATE_STARTING,
            start=pb.START_KIND_WARM,
            resources=pb.Resources(cpu_millis=kind.cpu_millis, memory_bytes=kind.memory_bytes),
            create_time=timestamp(time.time()),
        )
        request = calls.LaunchRequest(
            sandbox=status,
            namespace=namespace,
            location=kind.location,
            runtime_id=kind.runtime_id,
            egress=pb.Egress(deny=["0.0.0.0/0"]),
        )
        self._context = context
        self._folder = SandboxDir(parent / self.id, SandboxRecord(sandbox=status))
        self._sandbox = Sandbox(context, self._folder, is_adopted=False)
        self._launch = Launch(self._sandbox, request)
        self._freezer = Freezer(Cgroup(self.id))
        self._guard = contextlib.AsyncExitStack()

    @property
    def snapshot(self) -> LoadedSnapshot | None:
        return self._launch.snapshot

    @property
    def has_died(self) -> bool:
        return self.is_ready and not self._sandbox.handle.is_alive

    async def start(self) -> None:
        """Restore the variant, connect to its init, and freeze it."""
        context, sandbox = self._context, self._sandbox
        await self._launch.resolve_recipe()
        claim = await self._launch.prepare_claim()
        claim.scope = claims.STANDBY_SCOPE
        original_id.save(self._folder.path, self.id)
        await self._guard.enter_async_context(self._freezer.guard(self._folder.path))
        decide = partial(self._check_capacity, claim)
        admitting = asyncio.ensure_future(asyncio.to_thread(context.ledger.admit, decide))
        try:
            await self._launch.create(await asyncio.shield(admitting))
            await sandbox.handle.wait_ready()
        finally:
            (await admitting).release()
            await context.snapshots.release(self.id)
        sandbox.link.is_kept_open = True
        await self._ping()
        async with asyncio.timeout(_FREEZE_SECONDS):
            await self._freezer.freeze()
        self.is_ready = True

    def has_mounts_of(self, launch: Launch) -> bool:
        """Return whether the mounts' sources are still the files that a restore would mount."""
        return self._launch.mounted_files == launch.mounted_files

    async def hand_to(self, sandbox: Sandbox, launch: Launch, intent: Intent) -> None:
        """Apply the launch's egress rules, thaw the standby, and make it the launch's sandbox.

        If this raises, the launch is unchanged, and can restore the snapshot as usual.
        """
        context, own, folder = self._context, self._sandbox, self._folder
        folder.record.recipe.spec.egress.CopyFrom(sandbox.folder.record.recipe.spec.egress)
        await context.network.update_rules(folder)
        self._freezer.thaw()

        claimed = SandboxDir(folder.path, SandboxRecord(address=folder.record.address))
        claimed.record.MergeFrom(sandbox.folder.record)
        claimed.record.sandbox.endpoints.extend(own.status.endpoints)
        claimed.record.sandbox.command_line = own.status.command_line
        claimed.record.sandbox.is_from_standby = True
        claimed.save_env(launch.env)
        claimed.save()
        async with asyncio.timeout(_THAW_SECONDS):
            await self._ping()

        context.ledger.claim_standby(self.id, intent)
        folder.path.rename(sandbox.folder.path)
        self.is_claimed = True
        sandbox.folder.record.address = claimed.record.address
        sandbox.status.CopyFrom(claimed.record.sandbox)
        sandbox.use_standby(own.link)

    async def close(self) -> None:
        """Kill the standby unless it is claimed, and release its guard, its link or its image."""
        async with self._guard:
            if self.is_claimed:
                await self._context.images.release(self.id)
                return
            try:
                if self._folder.path.exists():
                    await self._sandbox.handle.abort()
                    await self._sandbox.handle.signal(signal.SIGKILL)
            finally:
                await self._sandbox.link.close("the standby is no longer needed")

    def _check_capacity(self, claim: Claim, usage: claims.HostUsage) -> Claim:
        host, limit = self._context.capacity, self._context.settings.max_sandboxes
        if (
            claims.free_memory_for_standbys(host, limit, claim.owner, usage)
            < self.kind.memory_bytes
        ):
            raise ResourceExhausted("HOST_FULL", "the host has no capacity for a standby")
        return claim

    async def _ping(self) -> None:
        async with self._sandbox.link.use() as client:
            await client.ping()
            if client.is_closed:
                raise guest.ConnectionLost("the standby has died")
