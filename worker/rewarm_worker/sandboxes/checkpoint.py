"""Taking a snapshot so that the state is always somewhere: in the sandbox, or in a whole image.

Newer builds of runsc keep the sandbox, paused. Older ones end it, so to carry on is to restore it
in place. Either way an intent holds its room meanwhile.
"""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm._system.machine import boot_id
from rewarm._values.times import seconds, timestamp
from rewarm._values.units import format_bytes
from rewarm.errors import DeadlineExceeded, FailedPrecondition, NotFound, RewarmError, Unavailable
from rewarm_worker import disk
from rewarm_worker.accounts.ledger import Intent
from rewarm_worker.drivers.gvisor import Gvisor, checkpointer
from rewarm_worker.sandboxes import logs, waits
from rewarm_worker.sandboxes.folder import ENVIRONMENT, Folder
from rewarm_worker.sandboxes.supervised import Supervised
from rewarm_worker.sandboxes.works import Works
from rewarm_worker.snapshots import manifests
from rewarm_worker.v1 import Manifest

_CATALOGUE_SECONDS = 30
# After a failed checkpoint, an old build's sandbox either ends at once or was never touched.
_DYING_SECONDS = 2


async def make_room(works: Works, folder: Folder) -> None:
    """Evict what stands in a checkpoint's way, or raise DISK_FULL."""
    await works.disk.make_room(size := checkpointer(works.driver).checkpoint_size(folder))
    if (free := works.disk.free) < size:
        needs, has = format_bytes(size), format_bytes(free)
        message = f"the snapshot may need {needs}, and the worker's disk has {has}"
        raise FailedPrecondition("DISK_FULL", message)


def check_possible(works: Works, folder: Folder) -> None:
    runsc = checkpointer(works.driver)
    if not folder.record.HasField("recipe"):
        raise FailedPrecondition("RUNTIME_GONE", "its record was lost, so it takes no snapshots")
    if folder.record.claim.resources.gpu_count:
        message = "a sandbox with GPUs takes no snapshots: what the GPUs hold would not be in one"
        raise FailedPrecondition("GPU_SANDBOX", message)
    if why := works.cannot_restore:
        message = f"its worker could not bring it back, so it takes no snapshots: {why}"
        raise FailedPrecondition("COLD_ONLY", message)
    runsc.check_checkpoint(folder)


class ImageWriter(Supervised):
    """`runsc checkpoint`, under a shim of its own, so that it too outlives the worker."""

    def __init__(self, sandbox: Folder) -> None:
        super().__init__(sandbox.path / "checkpoint")
        self.image = self.folder / "image"
        self.has_started = False
        self._sandbox = sandbox

    async def write(self, runsc: Gvisor, held: Sequence[int]) -> None:
        self.image.mkdir(parents=True)
        await self.start(await runsc.freeze(self._sandbox, self.image), held)
        self.has_started = True
        await self.ended()
        if self.exit_code != 0:
            disk.check_output(said := logs.complaint(self.folder), "write the snapshot")
            raise FailedPrecondition("CHECKPOINT_FAILED", said or "runsc checkpoint was killed")


class Checkpoint:
    def __init__(self, works: Works, folder: Folder, progress: pb.Progress) -> None:
        self._works = works
        self._folder = folder
        self._progress = progress
        self._runsc = checkpointer(works.driver)
        self._writer = ImageWriter(folder)
        self._image = self._writer.image

    @property
    def has_touched_sandbox(self) -> bool:
        return self._writer.has_started

    async def take(self, request: pb.CheckpointSandboxRequest, intent: Intent) -> None:
        """Returns once the snapshot is in the catalogue."""
        record, library, progress = self._folder.record, self._works.library, self._progress
        # The sandbox runs on while its root file system is stored.
        tree = await self._runsc.describe_root(self._folder, progress)
        async with self._works.uploads.begin(
            record.namespace, tree, record.recipe.root.tree_digest, self._folder.path, progress
        ) as upload:
            progress.CopyFrom(pb.Progress(step="saving its memory"))
            await self._writer.write(self._runsc, [intent.descriptor])
            manifest = await asyncio.to_thread(self._seal, request, upload.id)
            await upload.set_location(location := library.locate(manifest))
            await library.publish(manifest, self._image, progress)
            try:
                await upload.check()
                await self._catalogue(location, manifest)
            finally:
                await library.release(location.digest)
        record.sandbox.last_snapshot_id = manifest.snapshot_id
        self._works.changed()

    async def carry_on(self, intent: Intent) -> None:
        """Have the sandbox run as before, however far `take` came. It raises to be tried again."""
        folder = self._folder
        await self._writer.ended()
        is_this_boot = folder.record.claim.boot_id == boot_id()
        if (
            self._writer.folder.exists()
            and is_this_boot
            and not self._runsc.survives_checkpoint(folder)
        ):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DYING_SECONDS):
                    await folder.process.ended()
            if self._writer.exit_code == 0 and not folder.process.is_alive:
                self._progress.CopyFrom(pb.Progress(step="resuming"))
                command = self._runsc.restore_command(folder, self._image)
                await folder.process.start(command, [intent.descriptor])
                await waits.started(self._runsc, folder, is_restore=True)
        await self._runsc.thaw(folder)
        await asyncio.to_thread(shutil.rmtree, self._writer.folder, ignore_errors=True)

    async def abandon(self) -> None:
        """The sandbox is being stopped, and a paused one would not hear SIGTERM."""
        await self._writer.kill()
        await self._writer.ended()
        with contextlib.suppress(RewarmError):
            await self._runsc.thaw(self._folder)

    def _seal(self, request: pb.CheckpointSandboxRequest, upload_id: str) -> Manifest:
        record, now = self._folder.record, time.time()
        shutil.copyfile(self._folder.path / ENVIRONMENT, self._image / ENVIRONMENT)
        files: list[Path] = sorted(self._image.iterdir())
        for path in files:
            path.chmod(0o600)
        return Manifest(
            namespace=record.namespace,
            snapshot_id=request.snapshot_id,
            sandbox_id=record.sandbox.sandbox_id,
            worker_id=self._works.worker_id,
            recipe=record.recipe,
            files=map(manifests.describe, files),
            labels=request.labels,
            upload_id=upload_id,
            mount_roots=self._works.paths.roots_of(
                each.source for each in record.recipe.spec.mounts
            ),
            create_time=timestamp(now),
            expire_time=timestamp(now + seconds(request.ttl)) if request.HasField("ttl") else None,
        )

    async def _catalogue(self, location: Location, manifest: Manifest) -> None:
        entry = manifests.catalogue_entry(location, manifest, self._works.library.store.id)
        entry.worker_id, entry.sandbox_id = manifest.worker_id, manifest.sandbox_id
        entry.sandbox_runtime.CopyFrom(manifest.recipe.runtime)
        try:
            await self._works.reported()
            await self._works.client.with_options(timeout=_CATALOGUE_SECONDS).create_snapshot(entry)
        except (Unavailable, DeadlineExceeded, NotFound) as error:
            message = f"the catalogue did not confirm the snapshot: {error}"
            raise FailedPrecondition("CHECKPOINT_FAILED", message) from None
