"""A cache of folders. The least recently used are evicted at a size limit or on a full disk."""

import asyncio
import contextlib
import math
import os
import secrets
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from rewarm_worker.system.disk import Disk, Evictable, full_error, is_full
from rewarm_worker.system.file_ops import remove_tree, tree_size

_SIZE, _TEMP_PREFIX = ".size", ".scrap-"


class Cache:
    def __init__(
        self, folder: Path, limit: float, disk: Disk, on_evict: Callable[[Path], None] | None = None
    ) -> None:
        """With an infinite `limit`, nothing is ever evicted."""
        self._folder = folder
        self._limit = limit
        self._disk = disk
        self._on_evict = on_evict
        self._holds: dict[str, set[str]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        folder.mkdir(mode=0o700, exist_ok=True)
        for leftover in folder.glob(f"{_TEMP_PREFIX}*"):
            remove_tree(leftover)
        if limit < math.inf:
            disk.add_source(self._evictable)

    def entries(self) -> list[Path]:
        return [path for path in self._folder.iterdir() if not path.name.startswith(_TEMP_PREFIX)]

    def find(self, key: str) -> Path | None:
        return path if (path := self._folder / key).exists() else None

    def share_of(self, key: str) -> float:
        """Return the fraction of the limit that an entry takes."""
        return self.share_for(_entry_size(self._folder / key))

    def share_for(self, size: int) -> float:
        return size / max(self._limit, 1)

    def hold(self, key: str, owner: str) -> None:
        """Keep the entry, whatever the limit, until the owner releases it."""
        self._holds.setdefault(owner, set()).add(key)

    async def release(self, owner: str) -> None:
        if self._holds.pop(owner, None):
            await self._trim()

    async def get(self, key: str, owner: str, fill: Callable[[Path], Awaitable[None]]) -> Path:
        """Return the entry and hold it. A missing one is filled atomically, under its own lock."""
        self.hold(key, owner)
        path = self._folder / key
        async with self._locks.setdefault(key, asyncio.Lock()):
            if path.exists():
                os.utime(path)
                return path
            while not await self._fill(path, fill):
                pass
        await self._trim()
        return path

    async def drop(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await asyncio.to_thread(remove_tree, (self._folder / key).rename(self._temp_path()))

    async def _fill(self, path: Path, fill: Callable[[Path], Awaitable[None]]) -> bool:
        """Fill the entry. Return False if the disk filled up and eviction has freed space."""
        draft = self._temp_path()
        try:
            draft.mkdir()
            await fill(draft)
            (draft / _SIZE).write_text(str(await asyncio.to_thread(tree_size, draft)))
            draft.rename(path)
        except Exception as error:
            # Check the disk too, since a full one can also swallow a program's error message.
            is_disk_full = is_full(error) or self._disk.problem
            await asyncio.to_thread(remove_tree, draft)
            if not is_disk_full:
                raise
            if await self._disk.reclaim_more():
                return False
            raise full_error("fetch its files") from None
        finally:
            await asyncio.to_thread(remove_tree, draft)
        return True

    async def _trim(self) -> None:
        if self._limit == math.inf:
            return
        entries = sorted(self.entries(), key=lambda path: path.stat().st_mtime)
        sizes = {path: _entry_size(path) for path in entries}
        excess = sum(sizes.values()) - self._limit
        for path, size in sizes.items():
            if excess > 0 and not self._is_held(path.name):
                excess -= size
                await self.evict(path)

    def _evictable(self) -> Iterator[Evictable]:
        for path in self.entries():
            if not self._is_held(path.name):
                yield Evictable(path.stat().st_mtime, _entry_size(path), partial(self.evict, path))

    async def evict(self, path: Path) -> None:
        """Remove an entry, unless it is held."""
        if not self._is_held(path.name) and path.exists():
            if self._on_evict:
                self._on_evict(path)
            await self.drop(path.name)

    def _is_held(self, key: str) -> bool:
        return any(key in keys for keys in self._holds.values())

    def _temp_path(self) -> Path:
        return self._folder / f"{_TEMP_PREFIX}{secrets.token_hex(8)}"


def _entry_size(entry: Path) -> int:
    with contextlib.suppress(OSError, ValueError):
        return int((entry / _SIZE).read_text())
    return tree_size(entry)
