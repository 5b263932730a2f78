"""Takes a snapshot of a sandbox: has the driver save it, stores the files, and catalogues them."""

import asyncio
import contextlib
import shutil
import time
from pathlib import Path

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm._system import tasks
from rewarm._values.times import seconds, timestamp
from rewarm.errors import DeadlineExceeded, FailedPrecondition, NotFound, RewarmError, Unavailable
from rewarm_worker.admission.ledger import Intent
from rewarm_worker.gpus import thunder_files
from rewarm_worker.sandboxes import reboot, rootfs, virtual_gpus
from rewarm_worker.sandboxes.sandbox import PendingCheckpoint, Sandbox
from rewarm_worker.snapshots import manifests
from rewarm_worker.system import env_file, logs
from rewarm_worker.v1 import Layer, Manifest

_CATALOGUE_SECONDS = 30
# A checkpoint waits this long for unary calls. A write to a process that never reads then fails.
_UNARY_CALL_SECONDS = 5
_EVICTION_SECONDS = 30


class Checkpoint:
    """One attempt to take a snapshot of a sandbox."""

    def __init__(self, sandbox: Sandbox, pending: PendingCheckpoint) -> None:
        self.has_paused = False
        self.location: Location | None = None
        """Where the snapshot is, once it is in the catalogue."""
        self._sandbox = sandbox
        self._context = sandbox.context
        self._folder = sandbox.folder
        self._request = pending.request
        self._tail = logs.Tail(sandbox.folder.path) if pending.handover else None
        self._is_reboot = bool(pending.handover and pending.handover.is_reboot)
        # A sandbox that cannot leave this worker is suspended on its disk, so it resumes only here.
        stays = pending.handover and sandbox.status.constraints.pinned_reason
        snapshots = sandbox.context.snapshots
        self._store = snapshots.local_store if stays else snapshots.store
        # Two kinds of snapshot are stored as plain files, without layers. A local-only one is
        # restored from where it lies. For a move, copying to a folder is faster than compressing.
        is_move = pending.handover and not pending.handover.is_suspend
        is_plain = self._store is snapshots.local_store or (is_move and self._store.folder)
        self._has_layers = not is_plain

    async def take(self, intent: Intent) -> None:
        """Return once the snapshot is in the catalogue. The caller resumes or ends the sandbox."""
        with contextlib.closing(self._tail) if self._tail else contextlib.nullcontext():
            self.location = await self._take(intent)
        if not self._tail:
            self._folder.record.sandbox.last_snapshot_id = self.location.snapshot_id
            self._context.status_changed.set()

    async def _evict_proc_cache(self) -> None:
        """Keep exited processes out of the checkpoint. A failure only makes it larger."""
        with contextlib.suppress(RewarmError):
            async with self._sandbox.link.use() as client:
                await tasks.finishes_within(_EVICTION_SECONDS, client.evict_proc_cache())

    async def _take(self, intent: Intent) -> Location:
        sandbox, record = self._sandbox, self._folder.record
        snapshots, progress = self._context.snapshots, sandbox.progress
        # The sandbox runs on while its root and its base are pinned, and most of its log is read.
        tree = await rootfs.find_tree(sandbox)
        if self._tail:
            await asyncio.to_thread(self._tail.catch_up)
        async with self._context.uploads.begin(
            self._store,
            record.namespace,
            tree,
            record.recipe.root.tree_digest,
            record.base if self._has_layers else Layer(),
            self._folder.path,
            progress,
        ) as upload:
            await tasks.finishes_within(_UNARY_CALL_SECONDS, sandbox.unary_calls.wait_idle())
            if self._is_reboot:
                await reboot.export_changes(sandbox)
            progress.CopyFrom(pb.Progress(step="saving its memory"))
            if sandbox.has_init:
                await self._evict_proc_cache()
                await sandbox.link.close_for_checkpoint()
            await sandbox.checkpointer.pause()
            self.has_paused = True
            await sandbox.check_gpus_unused()
            files = await sandbox.checkpointer.save([intent.descriptor])
            if sandbox.has_virtual_gpus:
                await virtual_gpus.revoke(sandbox, is_handover=bool(self._tail))
            manifest = await asyncio.to_thread(self._build_manifest, upload.id, files)
            if self._has_layers:
                cached_base = snapshots.find_cached_base(record.base)
                await upload.write_layers(manifest, files, cached_base, progress)
            elif record.base.id:
                manifest.earlier_base.CopyFrom(record.base)
            location = snapshots.locate(manifest, self._store)
            if self._tail:
                # List it for deletion, in case the handover fails. `freeze` takes it off the list.
                record.spent_locations.append(str(location))
                self._folder.save()
            await upload.set_location(location)
            await snapshots.publish(location, manifest, files)
            try:
                await upload.check()
                await self._add_to_catalogue(location, manifest)
            finally:
                await snapshots.release(location.digest)
        record.base.CopyFrom(manifests.next_base(location, manifest))
        return location

    def _build_manifest(self, upload_id: str, files: Path) -> Manifest:
        """Add the env and any log to the files, make them private, and digest them. Blocks."""
        record, request, now = self._folder.record, self._request, time.time()
        shutil.copyfile(self._folder.path / env_file.NAME, files / env_file.NAME)
        if self._tail:
            self._tail.catch_up()
            (files / logs.INHERITED).write_bytes(self._tail.encode())
        if self._is_reboot:
            (files / reboot.CHANGES).hardlink_to(self._folder.path / reboot.CHANGES)
        for path in files.iterdir():
            path.chmod(0o600)
        thunder_files.link_files(self._folder.path, files)
        mount_sources = (mount.source for mount in record.recipe.spec.mounts)
        return Manifest(
            namespace=record.namespace,
            snapshot_id=request.snapshot_id,
            sandbox_id=record.sandbox.sandbox_id,
            worker_id=self._context.worker_id,
            recipe=record.recipe,
            files=map(manifests.describe_file, sorted(files.iterdir())),
            labels=request.labels,
            upload_id=upload_id,
            mount_roots=self._context.allowed_paths.find_roots(mount_sources),
            create_time=timestamp(now),
            expire_time=timestamp(now + seconds(request.ttl)) if request.HasField("ttl") else None,
        )

    async def _add_to_catalogue(self, location: Location, manifest: Manifest) -> None:
        context = self._context
        entry = manifests.catalogue_entry(location, manifest, self._store.id)
        entry.worker_id, entry.sandbox_id = manifest.worker_id, manifest.sandbox_id
        entry.sandbox_runtime.CopyFrom(manifest.recipe.runtime)
        try:
            await context.wait_reported()
            await context.client.with_options(timeout=_CATALOGUE_SECONDS).create_snapshot(entry)
        except (Unavailable, DeadlineExceeded, NotFound) as error:
            message = f"the catalogue did not confirm the snapshot: {error}"
            raise FailedPrecondition("CHECKPOINT_FAILED", message) from None
