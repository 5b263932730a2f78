"""Root file systems in a snapshot store: one for each digest, kept for as long as it has a pin.

NAMESPACE/.roots/DIGEST/copies/COPY/root.tar.zst
                        copies/COPY/size      written once the archive is whole
                        pins/COPY/UPLOAD      one for each snapshot that needs the copy
                        deleted/COPY          the copy takes no new pins, and goes with its last

A writer stores its pin and then looks for the marker. A deleter stores the marker and then lists
the pins. So at least one sees the other, and a writer that does stores a copy of its own.
Nothing here asks Redis, whose loss would make every root look unused.
"""

import asyncio
from pathlib import Path

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition
from rewarm_worker.images import trees
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.system.cache import remove_tree

_ARCHIVE = "root.tar.zst"


class StoredRoot:
    def __init__(self, store: ObjectStore, namespace: str, digest: str) -> None:
        self._store = store
        self._digest = digest
        self._prefix = f"{namespace}/.roots/{digest}"

    async def pin(self, upload_id: str, tree: Path, scratch: Path, progress: pb.Progress) -> None:
        """Pin a copy for this upload. If the store has none, pack the tree in `scratch` for it."""
        store = self._store
        for copy in await self._list("copies") - await self._list("deleted"):
            await store.put(f"{self._pins(copy)}/{upload_id}")
            # Check the marker first, since a deleter removes it after the archive.
            if not await store.has(self._marker(copy)) and await self._is_complete(copy):
                return
            await self._release(copy, upload_id)
        await store.put(f"{self._pins(upload_id)}/{upload_id}")
        archive = scratch / _ARCHIVE
        try:
            progress.CopyFrom(pb.Progress(step="packing the root file system"))
            await trees.pack(tree, archive)
            size = archive.stat().st_size
            progress.CopyFrom(pb.Progress(step="uploading the root file system", total_bytes=size))
            await store.upload(self._archive(upload_id), archive, progress)
            await store.put(self._size(upload_id), b"%d" % size)
        finally:
            archive.unlink(missing_ok=True)

    async def unpin(self, upload_id: str) -> None:
        """Undo `pin`, even a partial one. Safe to repeat."""
        for copy in {upload_id} | await self._list("copies") | await self._list("deleted"):
            await self._release(copy, upload_id)

    async def download(self, progress: pb.Progress, tree: Path) -> None:
        """Unpack the first intact copy at `tree`, and mark damaged copies as deleted."""
        archive = tree.with_name(_ARCHIVE)
        for copy in await self._list("copies"):
            progress.CopyFrom(pb.Progress(step="downloading the root file system"))
            if await self._store.download(self._archive(copy), archive, progress):
                progress.CopyFrom(pb.Progress(step="unpacking the root file system"))
                is_intact = await trees.unpack(archive, tree)
                archive.unlink()
                if is_intact and await asyncio.to_thread(trees.digest, tree) == self._digest:
                    return
                # The next checkpoint then stores a new copy, which also fixes earlier snapshots.
                await self._store.put(self._marker(copy))
                await asyncio.to_thread(remove_tree, tree)
        message = f"the root file system in {self._prefix} is missing or damaged"
        raise FailedPrecondition("SNAPSHOT_DAMAGED", message)

    async def _release(self, copy: str, upload_id: str) -> None:
        await self._store.delete(f"{self._pins(copy)}/{upload_id}")
        if await self._is_pinned(copy):
            return
        await self._store.put(self._marker(copy))
        if not await self._is_pinned(copy):
            await self._store.delete_all(f"{self._prefix}/copies/{copy}")
            await self._store.delete(self._marker(copy))

    async def _is_complete(self, copy: str) -> bool:
        size = await self._store.size(self._archive(copy))
        return size is not None and await self._store.read(self._size(copy)) == b"%d" % size

    async def _is_pinned(self, copy: str) -> bool:
        return await anext(self._store.list(self._pins(copy)), None) is not None

    async def _list(self, kind: str) -> set[str]:
        listing = self._store.list(f"{self._prefix}/{kind}")
        return {name.partition("/")[0] async for name, _ in listing}

    def _archive(self, copy: str) -> str:
        return f"{self._prefix}/copies/{copy}/{_ARCHIVE}"

    def _size(self, copy: str) -> str:
        return f"{self._prefix}/copies/{copy}/size"

    def _pins(self, copy: str) -> str:
        return f"{self._prefix}/pins/{copy}"

    def _marker(self, copy: str) -> str:
        return f"{self._prefix}/deleted/{copy}"
