"""Records each upload in the snapshot store, so that any worker can clean up a failed one.

NAMESPACE/.unfinished/WORKER/UPLOAD    an Upload, from before its first file until it succeeds

The folder cannot be named .uploads, since SeaweedFS leaves that name out of every listing.

A reindex skips a snapshot that still has an entry here. To commit, the owner deletes the entry
and then looks for an abandonment marker. To abandon, anyone stores the marker and then reads the
entry again. So the files of a checkpoint that was reported as successful are never deleted.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from copy import copy
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from rewarm import AsyncClient
from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm._values.ids import is_id
from rewarm.errors import FailedPrecondition
from rewarm_worker.snapshots import manifests, markers
from rewarm_worker.snapshots.layers import LayerStore, PinnedBase
from rewarm_worker.snapshots.manager import SnapshotManager, unpin
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.pages import PagedFiles
from rewarm_worker.snapshots.roots import StoredRoot
from rewarm_worker.system import records
from rewarm_worker.v1 import Layer, Manifest, Upload

_CALL_SECONDS = 10
# A base that was read whole and found intact is trusted for this long.
_TRUST_SECONDS = 3600
# This prefix marks the uploads that only hold a pin. They are common, so a reindex skips them.
_HOLD = "hold-"


class UploadEntry(NamedTuple):
    """The object in a snapshot store that records one upload."""

    store: ObjectStore
    namespace: str
    worker_id: str
    upload_id: str

    @property
    def key(self) -> str:
        return f"{self.namespace}/.unfinished/{self.worker_id}/{self.upload_id}"

    @property
    def marker(self) -> str:
        return markers.abandoned_key(self.namespace, self.upload_id)

    async def read(self) -> Upload | None:
        """Return the upload, or None if it is gone or unreadable."""
        with contextlib.suppress(records.Unreadable):
            return records.loads(Upload, await self.store.read(self.key) or b"")
        return None

    async def write(self, upload: Upload) -> None:
        await self.store.put(self.key, records.dumps(upload).encode())


class OpenUpload:
    def __init__(self, entry: UploadEntry, tree_digest: str, base_id: str) -> None:
        self.id = entry.upload_id
        self.record = Upload(id=self.id, tree_digest=tree_digest, base_id=base_id)
        self._entry = entry
        self._layers = LayerStore(entry.store, entry.namespace)
        self._base: PinnedBase | None = None

    async def pin_base(self, base: Layer) -> None:
        self._base = await self._layers.open_base(base, self.id)

    async def write_layers(
        self,
        manifest: Manifest,
        folder: Path,
        cached_base: PagedFiles | None,
        progress: pb.Progress,
    ) -> None:
        """Store the pages of the manifest's files, and enter their layers in it."""
        # Once the upload is abandoned, no entry would name these pages if this worker died.
        await self.check()
        files = manifests.paged_files(manifest, folder)
        base, delta = await self._layers.write(self.id, files, self._base, cached_base, progress)
        manifest.MergeFrom(Manifest(base=base, delta=delta))

    async def set_location(self, location: Location) -> None:
        """Record where the snapshot's files go, before the first is sent."""
        self.record.location = str(location)
        await self._entry.write(self.record)

    async def check(self) -> None:
        if await self._entry.store.has(self._entry.marker):
            message = "another worker deleted the upload while this one was LOST; try again"
            raise FailedPrecondition("CHECKPOINT_FAILED", message)


class _Hold(NamedTuple):
    """A pin for running launches. Its upload stays open, so it is cleaned up if the worker dies."""

    entry: UploadEntry
    record: Upload
    launch_ids: set[str]


class UploadTracker:
    """Begins this worker's uploads, and cleans up after those that fail."""

    def __init__(self, snapshots: SnapshotManager, client: AsyncClient, worker_id: str) -> None:
        self.has_failed = asyncio.Event()
        """Set when one of this worker's uploads fails, so that its files are cleaned up."""
        self.snapshots = snapshots
        self._client = client.with_options(timeout=_CALL_SECONDS, retry=False)
        self._worker_id = worker_id
        self._open: set[str] = set()
        # This worker's failed uploads, whose entries may be missing from the snapshot store.
        self._failed: dict[UploadEntry, Upload] = {}
        self._pinning: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # The pins that launches hold, by store and by a root's digest or a base's id.
        self._holds: dict[tuple[ObjectStore, str], _Hold] = {}
        # When each base, by its id, was found intact.
        self._verified: dict[str, float] = {}

    @contextlib.asynccontextmanager
    async def begin(
        self,
        store: ObjectStore,
        namespace: str,
        tree: Path,
        tree_digest: str,
        base: Layer,
        scratch: Path,
        progress: pb.Progress,
    ) -> AsyncIterator[OpenUpload]:
        """Pin the root file system and any base. The upload succeeds unless the block raises."""
        entry = UploadEntry(store, namespace, self._worker_id, secrets.token_hex(8))
        upload = OpenUpload(entry, tree_digest, base.id)
        self._open.add(upload.id)
        try:
            progress.CopyFrom(pb.Progress(step="uploading the root file system"))
            await entry.write(upload.record)
            async with self._pinning.setdefault(tree_digest, asyncio.Lock()):
                root = StoredRoot(entry.store, namespace, tree_digest)
                await root.pin(upload.id, tree, scratch, progress)
            if base.id:
                progress.CopyFrom(pb.Progress(step="checking its base"))
                if await self._is_intact(LayerStore(store, namespace), base):
                    await upload.pin_base(base)
            yield upload
            await entry.store.delete(entry.key)
            await upload.check()
        except BaseException:
            self._abandon(entry, copy(upload.record))
            raise
        self._open.remove(upload.id)

    async def _is_intact(self, layers: LayerStore, base: Layer) -> bool:
        """Verify a stored base once an hour, since restores from a cached copy never read it."""
        async with self._pinning.setdefault(f"verify/{base.id}", asyncio.Lock()):
            oldest = time.monotonic() - _TRUST_SECONDS
            self._verified = {key: at for key, at in self._verified.items() if at > oldest}
            if base.id not in self._verified and await layers.is_intact(base):
                self._verified[base.id] = time.monotonic()
            return base.id in self._verified

    async def hold_root(
        self, store: ObjectStore, namespace: str, digest: str, tree: Path, folder: Path
    ) -> None:
        """Keep a root file system stored until the launch in `folder` releases it."""
        root = StoredRoot(store, namespace, digest)
        pin = partial(root.pin, tree=tree, scratch=folder, progress=pb.Progress())
        await self._hold(store, namespace, Upload(tree_digest=digest), folder.name, pin)

    async def hold_base(
        self, store: ObjectStore, namespace: str, base: Layer, launch_id: str
    ) -> None:
        """Keep a base, if it is still stored, until the launch releases it."""
        pin = partial(LayerStore(store, namespace).pin, base)
        await self._hold(store, namespace, Upload(base_id=base.id), launch_id, pin)

    async def _hold(
        self,
        store: ObjectStore,
        namespace: str,
        record: Upload,
        launch_id: str,
        pin: Callable[[str], Awaitable[object]],
    ) -> None:
        name = record.tree_digest or record.base_id
        async with self._pinning.setdefault(name, asyncio.Lock()):
            if (store, name) not in self._holds:
                record.id = _HOLD + secrets.token_hex(8)
                entry = UploadEntry(store, namespace, self._worker_id, record.id)
                self._open.add(record.id)
                try:
                    await entry.write(record)
                    await pin(record.id)
                except BaseException:
                    self._abandon(entry, record)
                    raise
                self._holds[store, name] = _Hold(entry, record, set())
            self._holds[store, name].launch_ids.add(launch_id)

    def release_holds(self, launch_id: str) -> None:
        for key, hold in list(self._holds.items()):
            hold.launch_ids.discard(launch_id)
            if not hold.launch_ids:
                del self._holds[key]
                self._abandon(hold.entry, hold.record)

    async def delete_spent(self, location: Location) -> None:
        """Delete the snapshot of a suspend or a move that is over, and have it uncatalogued."""
        await self.snapshots.discard(location)
        if self.snapshots.find_store(location):
            await self._client.settle_upload(
                worker_id=self._worker_id,
                owner_worker_id=self._worker_id,
                location=str(location),
                is_spent=True,
            )

    def _abandon(self, entry: UploadEntry, upload: Upload) -> None:
        """Have the collector clean up after an upload."""
        self._open.discard(entry.upload_id)
        self._failed[entry] = upload
        self.has_failed.set()

    def adopt(self, location: Location) -> None:
        """Take over an upload of release 0.1, which kept it in the sandbox's record."""
        if store := self.snapshots.find_store(location):
            entry = UploadEntry(store, location.namespace, self._worker_id, secrets.token_hex(8))
            self._abandon(entry, Upload(location=str(location)))

    async def list_unfinished(
        self, store: ObjectStore, namespace: str, worker_id: str = ""
    ) -> set[str]:
        """List the locations of one worker's uploads, or of all, that may not have succeeded."""
        entries = await _entries(store, namespace, worker_id)
        uploads = [await it.read() for it in entries if not it.upload_id.startswith(_HOLD)]
        return {upload.location for upload in uploads if upload}

    async def discard_earlier(self, location: Location) -> None:
        """Delete the earlier snapshots of this id, or a reindex would put one in its place.

        They exist if Redis lost their entries, and the id was then used again.
        """
        for earlier in await self.snapshots.list_earlier(location):
            response = await self._client.settle_upload(
                worker_id=self._worker_id, owner_worker_id=self._worker_id, location=str(earlier)
            )
            if response.outcome == pb.UPLOAD_OUTCOME_ABANDONED:
                await self.snapshots.discard(earlier)

    async def settle_own(self, store: ObjectStore, namespace: str) -> None:
        for entry, upload in list(self._failed.items()):
            if entry.store is store:
                await entry.write(upload)
                del self._failed[entry]
        for entry in await _entries(store, namespace, self._worker_id):
            await self._settle(entry)

    async def settle_all(self, store: ObjectStore, namespace: str) -> None:
        """Settle the uploads of dead workers too."""
        for entry in await _entries(store, namespace):
            await self._settle(entry)

    async def _settle(self, entry: UploadEntry) -> None:
        """Keep the upload's files if the catalogue has the snapshot, or else delete them."""
        if entry.upload_id in self._open or (upload := await entry.read()) is None:
            return
        response = await self._client.settle_upload(
            worker_id=self._worker_id, owner_worker_id=entry.worker_id, location=upload.location
        )
        if response.outcome == pb.UPLOAD_OUTCOME_UNDER_WAY:
            return
        if response.outcome == pb.UPLOAD_OUTCOME_ABANDONED:
            await entry.store.put(entry.marker)
            if await entry.read() != upload:
                return
            # Only now is it certain that the upload cannot commit.
            await entry.store.put(entry.marker, records.dumps(upload).encode())
            if location := Location.parse(upload.location):
                await self.snapshots.discard(location)
            await unpin(entry.store, entry.namespace, upload)
        await entry.store.delete(entry.key)


async def expire_abandoned(store: ObjectStore, namespace: str) -> None:
    """Delete old abandonment markers, and whatever their uploads stored after their cleanup."""
    for upload_id in await markers.list_expired(store, f"{namespace}/.abandoned"):
        marker = markers.abandoned_key(namespace, upload_id)
        # An empty marker can sit on an upload that committed.
        with contextlib.suppress(records.Unreadable):
            await unpin(store, namespace, records.loads(Upload, await store.read(marker) or b""))
        await store.delete(marker)


async def _entries(store: ObjectStore, namespace: str, worker_id: str = "") -> list[UploadEntry]:
    listing = store.list(f"{namespace}/.unfinished/{worker_id}".removesuffix("/"))
    names = [name.rpartition("/") async for name, _ in listing]
    found = (UploadEntry(store, namespace, worker_id or owner, key) for owner, _, key in names)
    return [entry for entry in found if is_id(entry.worker_id) and is_id(entry.upload_id)]
