"""Keeps the worker's disk from filling, by evicting what has been idle for longest."""

import asyncio
import errno
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

import structlog

from rewarm._values.units import format_bytes
from rewarm.errors import FailedPrecondition, RewarmError

log = structlog.get_logger()

_INTERVAL = 1.0
# Anything used this recently is evicted only when the space is needed at once.
_RECENT_SECONDS = 600
_MIN_INODES = 100


class Evictable(NamedTuple):
    last_used: float
    size: int
    evict: Callable[[], Awaitable[None]]


class Disk:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sources: list[Callable[[], Iterable[Evictable]]] = []
        self._evicting = asyncio.Lock()
        stats = os.statvfs(folder)
        size = stats.f_blocks * stats.f_frsize
        self._min_free = min(max(size // 50, 4 * 2**20), 256 * 2**20)
        self._target_free = min(max(size // 10, 2 * self._min_free), 5 * 2**30)

    def add_source(self, source: Callable[[], Iterable[Evictable]]) -> None:
        self._sources.append(source)

    @property
    def free(self) -> int:
        stats = os.statvfs(self._folder)
        is_out_of_inodes = stats.f_files and stats.f_favail < _MIN_INODES
        return 0 if is_out_of_inodes else stats.f_bavail * stats.f_frsize

    @property
    def problem(self) -> str:
        """Why the disk is too full to start a sandbox, or "" if it is not."""
        if self.free >= self._min_free:
            return ""
        free = f"less than {format_bytes(self._min_free)} free"
        return f"the disk of {self._folder} is full: it has {free}, and nothing more can be evicted"

    async def reclaim(self, size: int = 0) -> None:
        """Evict until `size` bytes fit, unless even evicting everything would be too little."""
        if self.free >= size or self.free + sum(item.size for item in self._idle()) >= size:
            await self._evict(size + 2 * self._min_free, time.time())

    async def reclaim_more(self) -> bool:
        """Evict for a write of unknown size that failed. Return whether any space was freed."""
        await self._evict(2 * ((before := self.free) + self._min_free), time.time())
        return self.free > before

    async def wait_for_space(self) -> None:
        while self.problem:  # noqa: ASYNC110
            await asyncio.sleep(_INTERVAL)

    async def watch(self) -> NoReturn:
        while True:
            await self._evict(self._target_free, time.time() - _RECENT_SECONDS)
            await self.reclaim()
            await asyncio.sleep(_INTERVAL)

    def _idle(self) -> list[Evictable]:
        return [item for source in self._sources for item in source()]

    async def _evict(self, target: int, used_before: float) -> None:
        if self.free >= target:
            return
        async with self._evicting:
            for item in sorted(self._idle(), key=lambda item: item.last_used):
                if self.free >= target or item.last_used > used_before:
                    break
                try:
                    await item.evict()
                except OSError as error:
                    log.warning("could not evict", error=str(error))


def full_error(task: str) -> FailedPrecondition:
    return FailedPrecondition("DISK_FULL", f"cannot {task}: the worker's disk is full")


def check_not_full(output: str, task: str) -> None:
    """Raise DISK_FULL if another program's error output reports a full disk."""
    if any(os.strerror(code).lower() in output.lower() for code in (errno.ENOSPC, errno.EDQUOT)):
        raise full_error(task)


def is_full(error: BaseException) -> bool:
    if isinstance(error, RewarmError):
        return error.reason == "DISK_FULL"
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
