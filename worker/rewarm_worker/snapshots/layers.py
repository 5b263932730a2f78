"""Stores a snapshot's pages in compressed layers: a base, and at most one delta against it.

NAMESPACE/.pages/copies/LAYER/0, 1, ...    zstd objects, each of 4 MiB of the layer's pages
                        LAYER/table        a base's page digests, or a delta's runs in its base
                        LAYER/table.1, ... the rest of a table of 4 MiB or more

A whole snapshot is a new base with no delta. A base is stored outside the snapshot that wrote it,
and stays for as long as it has a pin (pins.py). So that snapshot can be deleted like any other.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import NamedTuple

import zstandard
from blake3 import blake3

from rewarm import v1 as pb
from rewarm._system import tasks
from rewarm.errors import FailedPrecondition
from rewarm_worker.snapshots import pages
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.pages import PagedFiles, PageIndex
from rewarm_worker.snapshots.patches import Patcher, xor
from rewarm_worker.snapshots.pins import SharedCopy
from rewarm_worker.v1 import Layer

_TABLE = "table"
_ZSTD_LEVEL = 1
# This bounds a transfer's memory, at about 8 MiB for each.
_PARALLEL_OBJECTS = 6


class DamagedLayer(Exception):
    """An object is missing or damaged. The message names it."""


class PinnedBase(NamedTuple):
    layer: Layer
    page_index: PageIndex


class StoredLayers(NamedTuple):
    base: Layer
    delta: Layer | None = None


class LayerStore:
    def __init__(self, store: ObjectStore, namespace: str) -> None:
        self._store = store
        self._prefix = f"{namespace}/.pages"

    async def pin(self, base: Layer, upload_id: str) -> bool:
        """Pin a base for this upload. Return False if it is incomplete, retired or deleted."""
        copy = self._copy(base.id)

        async def is_complete() -> bool:
            return await self._store.total_size(copy.folder) == base.stored_bytes

        return await copy.try_pin(upload_id, is_complete)

    async def open_base(self, base: Layer, upload_id: str) -> PinnedBase | None:
        """Pin a base and read its index. Return None if the next snapshot must be whole."""
        if not await self.pin(base, upload_id):
            return None
        try:
            digests = await self._read_table(base, base.page_count * pages.DIGEST_BYTES)
        except DamagedLayer:
            await self._copy(base.id).unpin(upload_id)
            return None
        return PinnedBase(base, await asyncio.to_thread(PageIndex, digests))

    async def is_intact(self, base: Layer) -> bool:
        """Read all of a base's pages. If any are damaged, retire it and return False."""
        names = map(str, range(pages.count_objects(base.page_count)))
        jobs = (partial(self._read_object, base, name) for name in names)
        try:
            await tasks.run_limited(_PARALLEL_OBJECTS, jobs)
        except DamagedLayer:
            return False
        return True

    async def unpin(self, upload_id: str, base_id: str) -> None:
        """Release an upload's own layer and its base, even if partly written. Safe to repeat."""
        for layer_id in filter(None, dict.fromkeys([upload_id, base_id])):
            await self._copy(layer_id).unpin(upload_id)

    async def finish_deletions(self) -> None:
        """Finish the deletions that were cut short."""
        for layer_id in [name async for name, _ in self._store.list(f"{self._prefix}/deleted")]:
            await self._copy(layer_id).finish_deletion()

    async def write(
        self,
        upload_id: str,
        files: PagedFiles,
        base: PinnedBase | None,
        cached_base: PagedFiles | None,
        progress: pb.Progress,
    ) -> StoredLayers:
        """Store the files as a delta, or whole if that would outgrow half of the base."""
        if files.page_count > pages.MAX_PAGES:
            limit = f"{pages.MAX_PAGES * pages.PAGE_BYTES // 2**30} GiB"
            message = f"a snapshot store takes at most {limit} of files for each snapshot"
            raise FailedPrecondition("CHECKPOINT_FAILED", message)
        digests = pages.allocate(files.page_count * pages.DIGEST_BYTES)
        read_object: Callable[[int], bytearray] = partial(_digest_object, files, digests)
        if base:
            copy = self._copy(base.layer.id)
            progress.CopyFrom(pb.Progress(step="finding the changed pages"))
            for number in range(pages.count_objects(files.page_count)):
                await asyncio.to_thread(read_object, number)
            shared = await asyncio.to_thread(pages.encode, base.page_index.match(digests))
            own_count = files.page_count - await asyncio.to_thread(pages.count_pages, shared)
            # The base may have been found damaged since it was pinned.
            if 2 * own_count <= base.layer.page_count and not await copy.is_retired():
                delta, patcher = Layer(id=upload_id, page_count=own_count), None
                if cached_base:
                    patcher = await asyncio.to_thread(Patcher, cached_base, base.page_index, shared)
                await self._write_delta(delta, files, shared, patcher, progress)
                return StoredLayers(base.layer, delta)
            await copy.unpin(upload_id)
            read_object = files.read_object
        whole = Layer(id=upload_id, page_count=files.page_count)
        await self._write_objects(whole, read_object, progress)
        await self._write_table(whole, digests)
        return StoredLayers(whole)

    async def read(
        self,
        layers: StoredLayers,
        files: PagedFiles,
        cached_base: PagedFiles | None,
        progress: pb.Progress,
    ) -> None:
        """Write the snapshot's files. The caller must check their digests."""
        base, delta = layers
        shared, patched = pages.encode([pages.Run(0, 0, files.page_count)]), b""
        if delta:
            table = await self._read_table(delta, files.page_count * pages.RUN_BYTES)
            split = delta.patched_page_count * pages.RUN_BYTES
            patched, shared = bytes(table[:split]), bytes(table[split:])
        for runs in (shared, patched):
            if not await asyncio.to_thread(
                pages.are_valid, runs, files.page_count, base.page_count
            ):
                raise DamagedLayer("its pages are not those of its base")

        can_patch = asyncio.Event()

        async def copy_object(number: int, runs: bytes) -> None:
            # The cached copy can be evicted at any time, and its disk can fail.
            with contextlib.suppress(OSError):
                if cached_base:
                    await asyncio.to_thread(files.scatter_from, cached_base, number, runs)
                    return
            content = await self._read_object(base, str(number))
            await asyncio.to_thread(files.scatter, runs, content)

        async def copy_base() -> None:
            objects = await _split(pages.merge(shared, patched))
            # The pages under the patches go first, so that patching overlaps the rest of the copy.
            first = {number: objects.pop(number) for number in await _split(pages.decode(patched))}
            await _for_each_object(first, copy_object, progress)
            can_patch.set()
            await _for_each_object(objects, copy_object, progress)

        async def apply_object(layer: Layer, number: int, runs: bytes) -> None:
            content = await self._read_object(layer, str(number))
            await can_patch.wait()
            # By now the files have the base's page under each patch, and zeros under the rest.
            await asyncio.to_thread(lambda: files.scatter(runs, xor(content, files.gather(runs))))

        async def apply_delta() -> None:
            if delta:
                own_runs = pages.remainder(pages.decode(shared), files.page_count)
                objects = await _split(own_runs)
                await _for_each_object(objects, partial(apply_object, delta), progress)

        await asyncio.to_thread(files.create)
        # Copying a cached base leaves the link idle, so the delta's download starts meanwhile.
        await tasks.run_limited(2 if cached_base else 1, [copy_base, apply_delta])

    async def _write_delta(
        self,
        delta: Layer,
        files: PagedFiles,
        shared: bytes,
        patcher: Patcher | None,
        progress: pb.Progress,
    ) -> None:
        own_runs = pages.remainder(pages.decode(shared), files.page_count)
        by_object = await _split(own_runs)

        def read_object(number: int) -> bytes | bytearray:
            content = files.gather(by_object[number])
            return patcher.patch(number, by_object[number], content) if patcher else content

        await self._write_objects(delta, read_object, progress)
        patched = patcher.patched_runs if patcher else b""
        delta.patched_page_count = len(patched) // pages.RUN_BYTES
        await self._write_table(delta, memoryview(patched + shared))

    async def _write_objects(
        self, layer: Layer, read_object: Callable[[int], bytes | bytearray], progress: pb.Progress
    ) -> None:
        total_bytes = layer.page_count * pages.PAGE_BYTES
        progress.CopyFrom(pb.Progress(step="uploading the snapshot", total_bytes=total_bytes))

        async def write(number: int) -> None:
            await self._put(layer, str(number), partial(read_object, number))
            _advance(progress, pages.OBJECT_BYTES)

        jobs = (partial(write, number) for number in range(pages.count_objects(layer.page_count)))
        await tasks.run_limited(_PARALLEL_OBJECTS, [self._copy(layer.id).pin_new, *jobs])

    async def _write_table(self, layer: Layer, table: memoryview) -> None:
        """Store a table in objects, the last of which is not full."""
        digest = blake3()
        for number in range(len(table) // pages.OBJECT_BYTES + 1):
            part = table[number * pages.OBJECT_BYTES :][: pages.OBJECT_BYTES]
            await self._put(layer, _table_name(number), part.tobytes)
            digest.update(part)
        layer.table_blake3 = digest.hexdigest()

    async def _put(self, layer: Layer, name: str, read: Callable[[], bytes | bytearray]) -> None:
        packed = await asyncio.to_thread(lambda: _compress(read()))
        await self._store.put(f"{self._copy(layer.id).folder}/{name}", packed)
        layer.stored_bytes += len(packed)

    async def _read_table(self, layer: Layer, max_bytes: int) -> memoryview:
        table, size, digest = pages.allocate(max_bytes), 0, blake3()
        for name in map(_table_name, itertools.count()):
            part = await self._read_object(layer, name, max_bytes - size)
            table[size : size + len(part)] = part
            size += len(part)
            digest.update(part)
            if len(part) < pages.OBJECT_BYTES:
                break
        if digest.hexdigest() != layer.table_blake3:
            raise await self._retire(layer, _TABLE, "is damaged (it has another digest)")
        return table[:size]

    async def _read_object(
        self, layer: Layer, name: str, max_bytes: int = pages.OBJECT_BYTES
    ) -> bytes:
        max_bytes = min(max_bytes, pages.OBJECT_BYTES)
        # zstd adds under 1% to what it cannot compress.
        limit = max_bytes + max_bytes // 100 + 1024
        packed = await self._store.read(f"{self._copy(layer.id).folder}/{name}", limit)
        if packed is None:
            raise await self._retire(layer, name, "is missing")
        if (content := await asyncio.to_thread(_try_decompress, packed, max_bytes)) is None:
            raise await self._retire(layer, name, "is damaged (it does not decompress)")
        return content

    async def _retire(self, layer: Layer, name: str, fault: str) -> DamagedLayer:
        """Keep later checkpoints from relying on a damaged layer."""
        copy = self._copy(layer.id)
        # A store that serves only restores refuses this, which must not hide the damage.
        with contextlib.suppress(FailedPrecondition):
            await copy.retire()
        return DamagedLayer(f"{copy.folder}/{name} {fault}")

    def _copy(self, layer_id: str) -> SharedCopy:
        return SharedCopy(self._store, self._prefix, layer_id)


def _table_name(number: int) -> str:
    return f"{_TABLE}.{number}" if number else _TABLE


def _digest_object(files: PagedFiles, digests: memoryview, number: int) -> bytearray:
    """Return an object's pages, and enter their digests in `digests`."""
    content, start = files.read_object(number), number * pages.OBJECT_PAGES * pages.DIGEST_BYTES
    found = pages.digest_pages(content)
    digests[start : start + len(found)] = found
    return content


async def _split(runs: Iterable[pages.Run]) -> dict[int, bytes]:
    return await asyncio.to_thread(pages.split_by_object, runs)


async def _for_each_object(
    by_object: dict[int, bytes], job: Callable[[int, bytes], Awaitable[None]], progress: pb.Progress
) -> None:
    async def run(number: int, own_runs: bytes) -> None:
        await job(number, own_runs)
        _advance(progress, pages.count_pages(own_runs) * pages.PAGE_BYTES)

    await tasks.run_limited(_PARALLEL_OBJECTS, (partial(run, *item) for item in by_object.items()))


def _advance(progress: pb.Progress, size: int) -> None:
    progress.done_bytes = min(progress.done_bytes + size, progress.total_bytes)


def _compress(content: bytes | bytearray) -> bytes:
    # The checksum tells which layer is damaged. The files' digests are what a restore trusts.
    return zstandard.ZstdCompressor(_ZSTD_LEVEL, write_checksum=True).compress(content)


def _try_decompress(packed: bytes, max_bytes: int) -> bytes | None:
    with contextlib.suppress(zstandard.ZstdError):
        if 0 <= zstandard.frame_content_size(packed) <= max_bytes:
            return zstandard.ZstdDecompressor().decompress(packed)
    return None
