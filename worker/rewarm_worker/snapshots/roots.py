"""Root file systems in a snapshot store: one for each digest, kept for as long as it has a pin.

NAMESPACE/.roots/DIGEST/copies/COPY/root.tar.zst
                        copies/COPY/size      written once the archive is whole

pins.py has the rules of pins, and their keys.
"""

import asyncio
from functools import partial
from pathlib import Path

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition
from rewarm_worker.images import trees
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.pins import SharedCopy
from rewarm_worker.system import file_ops

_ARCHIVE, _SIZE = "root.tar.zst", "size"


class StoredRoot:
    def __init__(self, store: ObjectStore, namespace: str, digest: str) -> None:
        self._store = store
        self._digest = digest
        self._prefix = f"{namespace}/.roots/{digest}"

    async def pin(self, upload_id: str, tree: Path, scratch: Path, progress: pb.Progress) -> None:
        """Pin a copy for this upload. If the store has none, pack the tree in `scratch` for it."""
        store = self._store
        for copy in map(self._copy, await self._list("copies") - await self._list("deleted")):
            if await copy.try_pin(upload_id, partial(self._is_complete, copy)):
                return
        await (own := self._copy(upload_id)).pin_new()
        archive = scratch / _ARCHIVE
        try:
            progress.CopyFrom(pb.Progress(step="packing the root file system"))
            await trees.pack(tree, archive)
            size = archive.stat().st_size
            progress.CopyFrom(pb.Progress(step="uploading the root file system", total_bytes=size))
            await store.upload(f"{own.folder}/{_ARCHIVE}", archive, progress)
            await store.put(f"{own.folder}/{_SIZE}", b"%d" % size)
        finally:
            archive.unlink(missing_ok=True)

    async def unpin(self, upload_id: str) -> None:
        """Undo `pin`, even a partial one. Safe to repeat."""
        for copy_id in {upload_id} | await self._list("copies") | await self._list("deleted"):
            await self._copy(copy_id).unpin(upload_id)

    async def download(self, progress: pb.Progress, tree: Path) -> None:
        """Unpack the first intact copy at `tree`, and mark damaged copies as deleted."""
        archive = tree.with_name(_ARCHIVE)
        for copy in map(self._copy, await self._list("copies")):
            progress.CopyFrom(pb.Progress(step="downloading the root file system"))
            if await self._store.download(f"{copy.folder}/{_ARCHIVE}", archive, progress):
                progress.CopyFrom(pb.Progress(step="unpacking the root file system"))
                is_intact = await trees.unpack(archive, tree)
                archive.unlink()
                if is_intact and await asyncio.to_thread(trees.digest, tree) == self._digest:
                    return
                # The next checkpoint then stores a new copy, which also fixes earlier snapshots.
                await copy.retire()
                await asyncio.to_thread(file_ops.remove_tree, tree)
        message = f"the root file system in {self._prefix} is missing or damaged"
        raise FailedPrecondition("SNAPSHOT_DAMAGED", message)

    async def _is_complete(self, copy: SharedCopy) -> bool:
        size = await self._store.size(f"{copy.folder}/{_ARCHIVE}")
        return size is not None and await self._store.read(f"{copy.folder}/{_SIZE}") == b"%d" % size

    async def _list(self, kind: str) -> set[str]:
        listing = self._store.list(f"{self._prefix}/{kind}")
        return {name.partition("/")[0] async for name, _ in listing}

    def _copy(self, copy_id: str) -> SharedCopy:
        return SharedCopy(self._store, self._prefix, copy_id)
