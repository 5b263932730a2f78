"""The snapshots that this worker can get at: its own copies, and those in its store."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

import structlog

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition
from rewarm.host.locations import Location
from rewarm_worker import stored
from rewarm_worker.cache import Cache
from rewarm_worker.sandboxes.folder import ENVIRONMENT, decode_env
from rewarm_worker.snapshots import manifests
from rewarm_worker.snapshots.store import Store
from rewarm_worker.v1 import Manifest

log = structlog.get_logger()

_LOCATION = ".location"


class Library:
    def __init__(
        self, folder: Path, store: Store | None, limit: int, announce: Callable[[str, bool], None]
    ) -> None:
        """`announce` hears a snapshot's id, and whether this worker now has a copy."""
        self.store_url = store.url if store else ""
        self._store = store
        self._announce = announce
        self._cached = Cache(folder / "snapshot-cache", limit, self._evicting)
        # These are in no store, so none is ever evicted.
        self._kept = Cache(folder / "snapshots", math.inf)

    def locate(self, manifest: Manifest) -> Location:
        digest = manifests.digest(stored.dumps(manifest).encode())
        return Location(self.store_url, manifest.namespace, manifest.snapshot_id, digest)

    async def publish(self, manifest: Manifest, files: Path, progress: pb.Progress) -> None:
        """The manifest goes last, and the local copy after that: neither shows a partial one."""
        location, names = self.locate(manifest), [each.name for each in manifest.files]

        async def fill(draft: Path) -> None:
            for name in names:
                (draft / name).hardlink_to(files / name)
            (draft / manifests.NAME).write_text(stored.dumps(manifest))
            (draft / _LOCATION).write_text(str(location))
            if self._store is None:
                await asyncio.to_thread(stored.sync, *draft.iterdir(), draft)
                return
            progress.CopyFrom(
                pb.Progress(step="uploading the snapshot", total_bytes=_size(manifest))
            )
            for name in (*names, manifests.NAME):
                await self._store.upload(location, draft / name, progress)

        try:
            copy = await self._copies(location).get(location.digest, location.digest, fill)
            await asyncio.to_thread(stored.sync, copy.parent)
        except BaseException:
            await self.release(location.digest)
            raise

    async def read(self, location: Location) -> tuple[Manifest, dict[str, str]]:
        """Its manifest and its env, which is all that a cold start needs."""

        def checked(encoded: bytes, env: bytes) -> tuple[Manifest, dict[str, str]]:
            manifest = manifests.parse(location, encoded)
            manifests.check_environment(location, manifest, env)
            return manifest, decode_env(env)

        names = manifests.NAME, ENVIRONMENT
        if copy := self._copies(location).find(location.digest):
            try:
                return checked(*(_read(location, copy / name) for name in names))
            except FailedPrecondition as error:
                await self._drop_damaged(location, error)
        store = self._store_of(location)
        return checked(*[await store.read(location, name) for name in names])

    async def image(
        self, location: Location, manifest: Manifest, holder: str, progress: pb.Progress
    ) -> Path:
        """A folder of its files, each just checked, which stays until the holder releases it."""
        copies = self._copies(location)
        copies.hold(location.digest, holder)
        fill = partial(self._download, location, manifest, progress)
        if copies.find(location.digest):
            copy = await copies.get(location.digest, holder, fill)
            try:
                await asyncio.to_thread(manifests.check_files, location, manifest, copy)
                return copy
            except FailedPrecondition as error:
                await self._drop_damaged(location, error)
        copy = await copies.get(location.digest, holder, fill)
        self._announce(location.snapshot_id, True)
        return copy

    async def release(self, holder: str) -> None:
        for copies in (self._cached, self._kept):
            await copies.release(holder)

    def has_copy(self, location: Location) -> bool:
        return self._copies(location).find(location.digest) is not None

    async def discard(self, location: Location) -> None:
        if (copy := self._copies(location).find(location.digest)) and _noted(copy) == location:
            await self._copies(location).drop(location.digest)
        if self._store and location.store == self._store.url:
            await self._store.delete(location)

    def own_copies(self, namespace: str) -> list[Location]:
        noted = map(_noted, (*self._kept.entries(), *self._cached.entries()))
        return [each for each in noted if each and each.namespace == namespace]

    async def in_store(self, namespace: str) -> AsyncIterator[Location]:
        if self._store:
            async for location in self._store.locations(namespace):
                yield location

    async def _download(
        self, location: Location, manifest: Manifest, progress: pb.Progress, draft: Path
    ) -> None:
        store = self._store_of(location)
        progress.CopyFrom(pb.Progress(step="downloading the snapshot", total_bytes=_size(manifest)))
        (draft / manifests.NAME).write_bytes(await store.read(location, manifests.NAME))
        (draft / _LOCATION).write_text(str(location))
        for each in manifest.files:
            await store.download(location, draft / each.name, progress)
        await asyncio.to_thread(manifests.check_files, location, manifest, draft)

    async def _drop_damaged(self, location: Location, error: FailedPrecondition) -> None:
        """Raises, unless the store may have a sound copy."""
        if not location.store:
            raise error
        log.warning("dropped a damaged copy", location=str(location), error=str(error))
        await self._cached.drop(location.digest)
        self._announce(location.snapshot_id, False)

    def _copies(self, location: Location) -> Cache:
        return self._cached if location.store else self._kept

    def _store_of(self, location: Location) -> Store:
        if self._store and location.store == self._store.url:
            return self._store
        where = (
            f"its --snapshot-store is not {location.store}"
            if location.store
            else "no store has one"
        )
        raise FailedPrecondition("SNAPSHOT_UNREACHABLE", f"the worker has no copy, and {where}")

    def _evicting(self, copy: Path) -> None:
        if location := _noted(copy):
            self._announce(location.snapshot_id, False)


def _noted(copy: Path) -> Location | None:
    with contextlib.suppress(OSError, ValueError):
        return Location.parse((copy / _LOCATION).read_text())
    return None


def _read(location: Location, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise manifests.damaged(location, f"{path.name} is missing") from None


def _size(manifest: Manifest) -> int:
    return sum(each.size_bytes for each in manifest.files)
