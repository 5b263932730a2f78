"""Takes a snapshot of a sandbox: has the driver save it, stores the files, and catalogues them."""

import asyncio
import shutil
import time
from pathlib import Path

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm._values.times import seconds, timestamp
from rewarm._values.units import format_bytes
from rewarm.errors import DeadlineExceeded, FailedPrecondition, NotFound, Unavailable
from rewarm_worker.admission.ledger import Intent
from rewarm_worker.driver import Checkpointer, Handle
from rewarm_worker.sandboxes import rootfs
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.snapshots import manifests
from rewarm_worker.system import env_file
from rewarm_worker.system.sandbox_dir import SandboxDir
from rewarm_worker.v1 import Manifest

_CATALOGUE_SECONDS = 30


def require_checkpointer(handle: Handle) -> Checkpointer:
    if handle.checkpointer is None:
        message = "the sandbox's class takes no snapshots"
        raise FailedPrecondition("CLASS_TAKES_NO_SNAPSHOTS", message)
    return handle.checkpointer


def check_possible(context: WorkerContext, folder: SandboxDir, handle: Handle) -> None:
    """Raise if a snapshot of this sandbox could not be taken, or could not be restored."""
    checkpointer = require_checkpointer(handle)
    if not folder.record.HasField("recipe"):
        message = "the sandbox's record was lost, so it takes no snapshots"
        raise FailedPrecondition("RUNTIME_GONE", message)
    if folder.record.claim.resources.gpu_count:
        message = "a sandbox with GPUs takes no snapshots, since they would lack the GPUs' memory"
        raise FailedPrecondition("GPU_SANDBOX", message)
    if why := context.fingerprint.why_cannot_restore:
        message = f"the worker cannot restore snapshots, so it takes none: {why}"
        raise FailedPrecondition("COLD_ONLY", message)
    checkpointer.check()


async def reclaim_disk(context: WorkerContext, handle: Handle) -> None:
    """Evict until the sandbox's checkpoint fits on the disk, or raise DISK_FULL."""
    await context.disk.reclaim(size := require_checkpointer(handle).estimate_size())
    if (free := context.disk.free) < size:
        needed, available = format_bytes(size), format_bytes(free)
        message = f"the snapshot may need {needed}, and the worker's disk has {available}"
        raise FailedPrecondition("DISK_FULL", message)


class Checkpoint:
    def __init__(
        self, context: WorkerContext, folder: SandboxDir, handle: Handle, progress: pb.Progress
    ) -> None:
        self.has_paused = False
        self._context = context
        self._folder = folder
        self._checkpointer = require_checkpointer(handle)
        self._progress = progress

    async def take(self, request: pb.CheckpointSandboxRequest, intent: Intent) -> None:
        """Return once the snapshot is in the catalogue. The caller resumes or ends the sandbox."""
        record, snapshots, progress = self._folder.record, self._context.snapshots, self._progress
        # The sandbox keeps running while its root file system is stored.
        tree = await rootfs.find_tree(self._context, self._folder, progress)
        async with self._context.uploads.begin(
            record.namespace, tree, record.recipe.root.tree_digest, self._folder.path, progress
        ) as upload:
            progress.CopyFrom(pb.Progress(step="saving its memory"))
            await self._checkpointer.pause()
            self.has_paused = True
            files = await self._checkpointer.save([intent.descriptor])
            manifest = await asyncio.to_thread(self._build_manifest, request, upload.id, files)
            await upload.set_location(location := snapshots.locate(manifest))
            await snapshots.publish(manifest, files, progress)
            try:
                await upload.check()
                await self._add_to_catalogue(location, manifest)
            finally:
                await snapshots.release(location.digest)
        record.sandbox.last_snapshot_id = manifest.snapshot_id
        self._context.status_changed.set()

    def _build_manifest(
        self, request: pb.CheckpointSandboxRequest, upload_id: str, files: Path
    ) -> Manifest:
        """Add the env to the checkpoint files, make them private, and digest them. Blocks."""
        record, now = self._folder.record, time.time()
        shutil.copyfile(self._folder.path / env_file.NAME, files / env_file.NAME)
        for path in (paths := sorted(files.iterdir())):
            path.chmod(0o600)
        mount_sources = (mount.source for mount in record.recipe.spec.mounts)
        return Manifest(
            namespace=record.namespace,
            snapshot_id=request.snapshot_id,
            sandbox_id=record.sandbox.sandbox_id,
            worker_id=self._context.worker_id,
            recipe=record.recipe,
            files=map(manifests.describe, paths),
            labels=request.labels,
            upload_id=upload_id,
            mount_roots=self._context.allowed_paths.find_roots(mount_sources),
            create_time=timestamp(now),
            expire_time=timestamp(now + seconds(request.ttl)) if request.HasField("ttl") else None,
        )

    async def _add_to_catalogue(self, location: Location, manifest: Manifest) -> None:
        context = self._context
        entry = manifests.catalogue_entry(location, manifest, context.snapshots.store.id)
        entry.worker_id, entry.sandbox_id = manifest.worker_id, manifest.sandbox_id
        entry.sandbox_runtime.CopyFrom(manifest.recipe.runtime)
        try:
            await context.wait_reported()
            await context.client.with_options(timeout=_CATALOGUE_SECONDS).create_snapshot(entry)
        except (Unavailable, DeadlineExceeded, NotFound) as error:
            message = f"the catalogue did not confirm the snapshot: {error}"
            raise FailedPrecondition("CHECKPOINT_FAILED", message) from None
