"""Taking a snapshot so that the state is always somewhere: in the sandbox, or in a whole image.

Newer builds of runsc keep the sandbox, paused. Older ones end it, so to carry on is to restore it
in place. Either way an intent holds its room meanwhile.
"""

import asyncio
import contextlib
import shutil
import time
from pathlib import Path

import structlog

from rewarm import v1 as pb
from rewarm.errors import DeadlineExceeded, FailedPrecondition, RewarmError, Unavailable
from rewarm.host.locations import Location
from rewarm.machine import boot_id
from rewarm.times import seconds, timestamp
from rewarm_worker.sandboxes import launch, logs
from rewarm_worker.sandboxes.folder import ENVIRONMENT, Folder
from rewarm_worker.sandboxes.supervised import Supervised
from rewarm_worker.sandboxes.works import Works
from rewarm_worker.snapshots import manifests
from rewarm_worker.v1 import Manifest

log = structlog.get_logger()

_CATALOGUE_SECONDS = 30
# After a failed checkpoint, an old build's sandbox either ends at once or was never touched.
_DYING_SECONDS = 2


class Checkpoint:
    def __init__(self, works: Works, folder: Folder, progress: pb.Progress) -> None:
        self._works = works
        self._folder = folder
        self._progress = progress
        self._runsc = launch.checkpointer(works.driver)
        self._writer = Supervised(folder.path / "checkpoint")
        self._image = self._writer.folder / "image"

    def check(self) -> None:
        if self._folder.record.claim.resources.gpu_count:
            message = (
                "a sandbox with GPUs takes no snapshots: what the GPUs hold would not be in one"
            )
            raise FailedPrecondition("GPU_SANDBOX", message)
        if why := self._works.cannot_restore:
            message = f"its worker could not bring it back, so it takes no snapshots: {why}"
            raise FailedPrecondition("COLD_ONLY", message)
        self._runsc.check_checkpoint(self._folder)

    async def take(self, request: pb.CheckpointSandboxRequest, room: int) -> None:
        """Returns once the snapshot is in the catalogue. `room` is the intent's descriptor."""
        record, library = self._folder.record, self._works.library
        if rootfs := record.recipe.spec.rootfs:
            now = await self._runsc.fetch(self._folder, Path(rootfs).resolve(), self._progress)
            if now.digest != record.recipe.rootfs_digest:
                message = f"the files in {rootfs} have changed under it, so no restore would match"
                raise FailedPrecondition("ROOTFS_DIFFERS", message)
        self._progress.CopyFrom(pb.Progress(step="saving its memory"))
        self._image.mkdir(parents=True)
        await self._writer.start(await self._runsc.freeze(self._folder, self._image), [room])
        await self._writer.ended()
        if self._writer.exit_code != 0:
            said = logs.complaint(self._writer.folder)
            raise FailedPrecondition("CHECKPOINT_FAILED", said or "runsc checkpoint was killed")
        manifest = await asyncio.to_thread(self._seal, request)
        location = library.locate(manifest)
        record.pending_location = str(location)
        self._folder.save()
        await library.publish(manifest, self._image, self._progress)
        record.pending_location = ""
        try:
            await self._enter(location, manifest)
        finally:
            await library.release(location.digest)

    async def carry_on(self, room: int) -> None:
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
                await folder.process.start(self._runsc.restore_command(folder, self._image), [room])
                await launch.started(self._runsc, folder, is_restore=True)
        await self._runsc.thaw(folder)
        await asyncio.to_thread(shutil.rmtree, self._writer.folder, ignore_errors=True)

    async def abandon(self) -> None:
        """The sandbox is being stopped, and a paused one would not hear SIGTERM."""
        self._writer.kill()
        await self._writer.ended()
        with contextlib.suppress(RewarmError):
            await self._runsc.thaw(self._folder)

    async def tidy(self) -> None:
        """A snapshot that was cut off: enter it if it is whole, and delete it if it is not."""
        record, library = self._folder.record, self._works.library
        if location := Location.parse(record.pending_location):
            record.pending_location = ""
            try:
                if library.has_copy(location):
                    await self._enter(location, (await library.read(location))[0])
                else:
                    await library.discard(location)
            except RewarmError as error:
                log.warning("left a snapshot's files", location=str(location), error=str(error))

    def _seal(self, request: pb.CheckpointSandboxRequest) -> Manifest:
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
            create_time=timestamp(now),
            expire_time=timestamp(now + seconds(request.ttl)) if request.HasField("ttl") else None,
        )

    async def _enter(self, location: Location, manifest: Manifest) -> None:
        record, entry = self._folder.record, manifests.catalogue_entry(location, manifest)
        entry.worker_id, entry.sandbox_id = manifest.worker_id, manifest.sandbox_id
        entry.sandbox_runtime.CopyFrom(manifest.recipe.runtime)
        try:
            await self._works.reported()
            await self._works.client.with_options(timeout=_CATALOGUE_SECONDS).create_snapshot(entry)
        except (Unavailable, DeadlineExceeded) as error:
            message = (
                f"the snapshot is stored, and `rewarm snapshot reindex` finds it, but: {error}"
            )
            raise FailedPrecondition("CHECKPOINT_FAILED", message) from None
        except RewarmError:
            await self._works.library.discard(location)
            raise
        record.sandbox.last_snapshot_id = manifest.snapshot_id
