"""Publishes, fetches and deletes snapshots, in the local cache and the snapshot store."""

import asyncio
import contextlib
import math
import os
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog

from rewarm import compat
from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm._system import tasks
from rewarm._values.times import seconds
from rewarm.errors import FailedPrecondition
from rewarm_worker.snapshots import downloads, manifests, markers
from rewarm_worker.snapshots.holders import HolderUpdater
from rewarm_worker.snapshots.layers import LayerStore
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.pages import PagedFiles
from rewarm_worker.snapshots.roots import StoredRoot
from rewarm_worker.system import env_file, file_ops, logs, records
from rewarm_worker.system.cache import Cache
from rewarm_worker.system.disk import Disk
from rewarm_worker.v1 import Layer, Manifest, Upload

log = structlog.get_logger()

_LOCATION = ".location"
_PINS = ".pins"


class LoadedSnapshot(NamedTuple):
    location: Location
    manifest: Manifest
    encoded_manifest: bytes
    env: dict[str, str]

    @property
    def next_base(self) -> Layer:
        return manifests.next_base(self.location, self.manifest)


class SnapshotManager:
    def __init__(
        self, folder: Path, store: ObjectStore | None, size: int, disk: Disk, holders: HolderUpdater
    ) -> None:
        self.store_url = store.url if store else ""
        self.local_store = ObjectStore((folder / "store").as_uri())
        """The root file systems and markers of local-only snapshots."""
        self.local_store.identify(folder / "store")
        self.store = store or self.local_store
        """The snapshot store that this worker's checkpoints go to."""
        self._runtimes: dict[str, pb.SandboxRuntime] = {}
        self._checks: dict[Path, asyncio.Future[bool]] = {}
        self.holders = holders
        self._cached = Cache(folder / "snapshot-cache", size, disk, self._on_evict)
        # Local-only snapshots have no other copy, so they are never evicted.
        self._local_only = Cache(folder / "snapshots", math.inf, disk)

    def find_store(self, location: Location) -> ObjectStore | None:
        """Return the snapshot's store, or None if this worker does not use that store."""
        if not location.store_url:
            return self.local_store
        return self.store if location.store_url == self.store_url else None

    def store_of(self, location: Location) -> ObjectStore:
        """Return the snapshot's store. Raise if this worker does not use that store."""
        return self._shared_store(location) if location.store_url else self.local_store

    def locate(self, manifest: Manifest, store: ObjectStore) -> Location:
        digest = manifests.digest(records.dumps(manifest).encode())
        url = "" if store is self.local_store else self.store_url
        return Location(url, manifest.namespace, manifest.snapshot_id, digest)

    async def publish(self, location: Location, manifest: Manifest, files: Path) -> None:
        """Store a snapshot's plain files, and then its manifest, which makes it visible."""

        async def upload(path: Path) -> None:
            await self.store.upload(f"{location.prefix}/{path.name}", path, pb.Progress())

        async def fill(draft: Path) -> None:
            for file in manifest.files:
                (draft / file.name).hardlink_to(files / file.name)
            (draft / manifests.NAME).write_text(records.dumps(manifest))
            (draft / _LOCATION).write_text(str(location))
            if not location.store_url:
                await asyncio.to_thread(file_ops.sync, *draft.iterdir(), draft)
                return
            pins = records.dumps(_pins_of(manifest)).encode()
            jobs = [partial(self.store.put, f"{location.prefix}/{_PINS}", pins)]
            jobs += (partial(upload, draft / file.name) for file in manifests.plain_files(manifest))
            await tasks.run_limited(len(jobs), jobs)
            await upload(draft / manifests.NAME)

        try:
            copy = await self._copies(location).get(location.digest, location.digest, fill)
            await asyncio.to_thread(file_ops.sync, copy.parent)
        except BaseException:
            await self.release(location.digest)
            raise

    async def read(self, location: Location) -> LoadedSnapshot:
        """Read and check a snapshot's manifest and env, which is all that a cold start needs."""

        def verify(encoded: bytes, env: bytes) -> LoadedSnapshot:
            manifest = manifests.parse(location, encoded)
            manifests.check_content(location, manifest, env_file.NAME, env)
            return LoadedSnapshot(location, manifest, encoded, env_file.decode(env))

        names = manifests.NAME, env_file.NAME
        if copy := self._copies(location).find(location.digest):
            try:
                return verify(*(_read(location, copy / name) for name in names))
            except FailedPrecondition as error:
                await self._drop_damaged(location, error)
        return verify(*[await self._read_stored(location, name) for name in names])

    async def fetch_files(self, loaded: LoadedSnapshot, owner: str, progress: pb.Progress) -> Path:
        """Return a folder of the snapshot's checked files, held until the owner releases it."""
        location = loaded.location
        copies = self._copies(location)
        copies.hold(location.digest, owner)
        fill = partial(self._download, loaded, progress)
        if copies.find(location.digest):
            copy = await copies.get(location.digest, owner, fill)
            if await self._check_copy(loaded, copy):
                return copy
        copy = await copies.get(location.digest, owner, fill)
        self.holders.update(location.snapshot_id, True)
        return copy

    def find_cached_base(self, base: Layer) -> PagedFiles | None:
        """Return the cached files of the snapshot that wrote this base, and mark them as used."""
        if (digest := base.origin_digest) and (copy := self._cached.find(digest)):
            with contextlib.suppress(OSError, records.Unreadable):
                if manifests.digest(encoded := (copy / manifests.NAME).read_bytes()) == digest:
                    os.utime(copy)
                    return manifests.paged_files(records.loads(Manifest, encoded), copy)
        return None

    async def prefetch(self, loaded: LoadedSnapshot, owner: str) -> None:
        """Cache a snapshot, or mark its copy as recently used."""
        fill = partial(self._download, loaded, pb.Progress())
        await self._copies(loaded.location).get(loaded.location.digest, owner, fill)

    def share_of(self, loaded: LoadedSnapshot) -> float:
        """Return the fraction of the cache's limit that a copy of the snapshot takes."""
        return self._copies(loaded.location).share_for(_size(loaded.manifest))

    async def evict(self, namespace: str, snapshot_ids: Container[str]) -> None:
        """Drop the cached copies of these snapshots, unless a launch is using them."""
        for location in _locations(self._cached, namespace):
            if location.snapshot_id in snapshot_ids and (
                copy := self._cached.find(location.digest)
            ):
                await self._cached.evict(copy)

    async def fetch_root(self, loaded: LoadedSnapshot, progress: pb.Progress, tree: Path) -> None:
        location, digest = loaded.location, loaded.manifest.recipe.root.tree_digest
        root = StoredRoot(self.store_of(location), location.namespace, digest)
        await root.download(progress, tree)

    async def read_log(self, location: Location) -> bytes:
        """Read and check the tail of the log that a suspend has saved."""
        manifest, name = (await self.read(location)).manifest, logs.INHERITED
        copy = self._local_only.find(location.digest)
        content = _read(location, copy / name) if copy else await self._read_stored(location, name)
        manifests.check_content(location, manifest, name, content)
        return content

    async def exists(self, location: Location) -> bool:
        if location.store_url:
            return await self._shared_store(location).has(f"{location.prefix}/{manifests.NAME}")
        return self.has_copy(location)

    async def release(self, owner: str) -> None:
        await self._cached.release(owner)
        await self._local_only.release(owner)

    def has_copy(self, location: Location) -> bool:
        return self._copies(location).find(location.digest) is not None

    async def discard(self, location: Location) -> None:
        """Mark the snapshot as deleted, and delete its files. Safe to repeat."""
        store = self.find_store(location)
        if location.store_url:
            await self._drop_copy(location)
        if store is None:
            return
        await store.put(markers.deleted_key(location))
        # Unpin first, since only the snapshot's files name its pins.
        if pins := await self._find_pins(location):
            await unpin(store, location.namespace, pins)
        await store.delete_all(location.prefix)
        await self._drop_copy(location)

    async def list_stored(self, namespace: str) -> list[Location]:
        """List the complete snapshots in the shared store: those that have a manifest."""
        # Skip the folders whose names start with a dot. They sort first, and hold most objects.
        keys = (name.rpartition("/") async for name, _ in self.store.list(namespace, after=".~"))
        prefixes = [prefix async for prefix, _, name in keys if name == manifests.NAME]
        found = (Location.parse(f"{self.store_url}/{namespace}/{prefix}") for prefix in prefixes)
        return list(filter(None, found))

    async def list_earlier(self, location: Location) -> list[Location]:
        """List the snapshots that have this one's id, and were taken before it."""
        if not (self.find_store(location) and (own := await self._find_manifest(location))):
            return []
        if location.store_url:
            listing = self.store.list(f"{location.namespace}/{location.snapshot_id}")
            digests = {name.partition("/")[0] async for name, _ in listing}
        else:
            local = self.list_local_only(location.namespace)
            digests = {other.digest for other in local if other.snapshot_id == location.snapshot_id}
        earlier = []
        for other in (location._replace(digest=digest) for digest in digests - {location.digest}):
            manifest = await self._find_manifest(other)
            if manifest and seconds(manifest.create_time) < seconds(own.create_time):
                earlier.append(other)
        return earlier

    def list_local_only(self, namespace: str) -> list[Location]:
        """List the snapshots that are on this worker, and in no shared store."""
        return _locations(self._local_only, namespace)

    async def list_cached(self, namespace: str) -> list[Location]:
        """List the copies of the snapshots that the shared store still has."""
        await self.drop_deleted_copies(namespace)
        cached = filter(self.find_store, _locations(self._cached, namespace))
        return [copy for copy in cached if await self.exists(copy)]

    async def drop_deleted_copies(self, namespace: str) -> None:
        """Drop the copies of snapshots that were deleted while this worker was down."""
        for location in _locations(self._cached, namespace):
            await self._drop_if_deleted(location)

    async def list_runtimes(self) -> list[pb.SandboxRuntime]:
        """List the runtimes that this worker's copies need."""
        return list((await asyncio.to_thread(self._read_runtimes)).values())

    async def drop_deleted_runtimes(self) -> None:
        """Remove from `list_runtimes` each runtime whose snapshots have all been deleted.

        One live snapshot keeps its runtime listed, so the runtime's other copies are not checked.
        """
        live_ids = set()
        for key, runtime in (await asyncio.to_thread(self._read_runtimes)).items():
            if (runtime_id := compat.runtime_id(runtime)) not in live_ids:
                location = _read_location(copy) if (copy := self._cached.find(key)) else None
                if location and not await self._drop_if_deleted(location):
                    live_ids.add(runtime_id)

    async def _drop_if_deleted(self, location: Location) -> bool:
        if self.find_store(location) and await self.store.has(markers.deleted_key(location)):
            await self._drop_copy(location)
            return True
        return False

    def _read_runtimes(self) -> dict[str, pb.SandboxRuntime]:
        """Return each copy's runtime, by the copy's name. It blocks."""
        previous, self._runtimes = self._runtimes, {}
        for copy in (*self._local_only.entries(), *self._cached.entries()):
            with contextlib.suppress(OSError, records.Unreadable):
                if (runtime := previous.get(copy.name)) is None:
                    encoded = (copy / manifests.NAME).read_bytes()
                    runtime = records.loads(Manifest, encoded).recipe.runtime
                self._runtimes[copy.name] = runtime
        return self._runtimes

    async def _check_copy(self, loaded: LoadedSnapshot, copy: Path) -> bool:
        """Return whether a copy is intact, and drop it if not. A burst of starts shares a check."""

        async def run_check() -> bool:
            try:
                await asyncio.to_thread(
                    manifests.check_files, loaded.location, loaded.manifest, copy
                )
            except FailedPrecondition as error:
                await self._drop_damaged(loaded.location, error)
                return False
            return True

        if (check := self._checks.get(copy)) is None:
            check = self._checks[copy] = asyncio.ensure_future(run_check())
            check.add_done_callback(lambda _: self._checks.pop(copy))
        return await asyncio.shield(check)

    async def _drop_copy(self, location: Location) -> None:
        copy = self._copies(location).find(location.digest)
        if copy and _read_location(copy) == location:
            await self._copies(location).drop(location.digest)

    async def _find_manifest(self, location: Location) -> Manifest | None:
        """Return the manifest, or None if it is missing or damaged. An outage raises."""
        encoded = None
        if location.store_url:
            encoded = await self.store.read(f"{location.prefix}/{manifests.NAME}")
        elif (copy := self._local_only.find(location.digest)) and (copy / manifests.NAME).exists():
            encoded = (copy / manifests.NAME).read_bytes()
        with contextlib.suppress(FailedPrecondition):
            return manifests.parse(location, encoded or b"")
        return None

    async def _find_pins(self, location: Location) -> Upload | None:
        """Return what the snapshot has pinned, even if its manifest is damaged."""
        if manifest := await self._find_manifest(location):
            return _pins_of(manifest)
        if location.store_url:
            with contextlib.suppress(records.Unreadable):
                encoded = await self.store.read(f"{location.prefix}/{_PINS}")
                return records.loads(Upload, encoded or b"")
        return None

    async def _read_stored(self, location: Location, name: str) -> bytes:
        found = await self._shared_store(location).read(f"{location.prefix}/{name}")
        if found is None:
            raise manifests.damaged(location, f"{name} is missing from {location.store_url}")
        return found

    async def _download(self, snapshot: LoadedSnapshot, progress: pb.Progress, draft: Path) -> None:
        location, manifest = snapshot.location, snapshot.manifest
        store = self._shared_store(location)
        (draft / manifests.NAME).write_bytes(snapshot.encoded_manifest)
        (draft / _LOCATION).write_text(str(location))
        download = partial(downloads.download, store, location, manifest, draft)
        check = partial(manifests.check_files, location, manifest, draft)
        await download(cached_base := self.find_cached_base(manifest.base), progress)
        try:
            await asyncio.to_thread(check)
        except FailedPrecondition as error:
            if cached_base is None:
                raise
            # If the stored base gives the right files, the damage is in the cached one.
            await download(None, progress)
            await asyncio.to_thread(check)
            copy = self._cached.find(manifest.base.origin_digest)
            if copy and (origin := _read_location(copy)):
                await self._drop_damaged(origin, error)

    async def _drop_damaged(self, location: Location, error: FailedPrecondition) -> None:
        """Drop a damaged copy so that it is downloaded again. Raise if it is the only one."""
        if not location.store_url:
            raise error
        log.warning("dropped a damaged copy", location=str(location), error=str(error))
        await self._cached.drop(location.digest)
        self.holders.update(location.snapshot_id, False)

    def _copies(self, location: Location) -> Cache:
        return self._cached if location.store_url else self._local_only

    def _shared_store(self, location: Location) -> ObjectStore:
        if (url := location.store_url) and url == self.store_url:
            return self.store
        why = f"its --snapshot-store is not {url}" if url else "no store has one"
        raise FailedPrecondition("SNAPSHOT_UNREACHABLE", f"the worker has no copy, and {why}")

    def _on_evict(self, copy: Path) -> None:
        if location := _read_location(copy):
            self.holders.update(location.snapshot_id, False)


async def unpin(store: ObjectStore, namespace: str, upload: Upload) -> None:
    """Release an upload's layers and its root file system. Safe to repeat."""
    if upload.id:
        await LayerStore(store, namespace).unpin(upload.id, upload.base_id)
    if upload.id and upload.tree_digest:
        await StoredRoot(store, namespace, upload.tree_digest).unpin(upload.id)


def _pins_of(manifest: Manifest) -> Upload:
    tree_digest = manifest.recipe.root.tree_digest
    return Upload(id=manifest.upload_id, tree_digest=tree_digest, base_id=manifest.base.id)


def _locations(copies: Cache, namespace: str) -> list[Location]:
    locations = filter(None, map(_read_location, copies.entries()))
    return [location for location in locations if location.namespace == namespace]


def _read_location(copy: Path) -> Location | None:
    with contextlib.suppress(OSError, ValueError):
        return Location.parse((copy / _LOCATION).read_text())
    return None


def _read(location: Location, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise manifests.damaged(location, f"{path.name} is missing") from None


def _size(manifest: Manifest) -> int:
    return sum(file.size_bytes for file in manifest.files)
