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
# What was used this recently goes only when the room is needed at once.
_RECENT_SECONDS = 600
_FEWEST_INODES = 100


class Evictable(NamedTuple):
    last_used: float
    size: int
    evict: Callable[[], Awaitable[None]]


class Disk:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sources: list[Callable[[], Iterable[Evictable]]] = []
        self._evicting = asyncio.Lock()
        found = os.statvfs(folder)
        size = found.f_blocks * found.f_frsize
        self._least = min(max(size // 50, 4 * 2**20), 256 * 2**20)
        self._spare = min(max(size // 10, 2 * self._least), 5 * 2**30)

    def add_source(self, source: Callable[[], Iterable[Evictable]]) -> None:
        self._sources.append(source)

    @property
    def free(self) -> int:
        found = os.statvfs(self._folder)
        is_out_of_inodes = found.f_files and found.f_favail < _FEWEST_INODES
        return 0 if is_out_of_inodes else found.f_bavail * found.f_frsize

    @property
    def problem(self) -> str:
        """Why nothing more can start here, or nothing."""
        if self.free >= self._least:
            return ""
        free = f"less than {format_bytes(self._least)} free"
        return f"the disk of {self._folder} is full: it has {free}, and nothing more can be evicted"

    async def reclaim(self, size: int = 0) -> None:
        """Evict until this much can be written. Nothing goes if even all of it would not do."""
        if self.free >= size or self.free + sum(each.size for each in self._idle()) >= size:
            await self._evict(size + 2 * self._least, time.time())

    async def reclaim_more(self) -> bool:
        """Evict for something of unknown size that did not fit. False if that gains nothing."""
        await self._evict(2 * ((before := self.free) + self._least), time.time())
        return self.free > before

    async def wait_for_space(self) -> None:
        while self.problem:  # noqa: ASYNC110
            await asyncio.sleep(_INTERVAL)

    async def watch(self) -> NoReturn:
        while True:
            await self._evict(self._spare, time.time() - _RECENT_SECONDS)
            await self.reclaim()
            await asyncio.sleep(_INTERVAL)

    def _idle(self) -> list[Evictable]:
        return [each for source in self._sources for each in source()]

    async def _evict(self, wanted: int, used_before: float) -> None:
        if self.free >= wanted:
            return
        async with self._evicting:
            for each in sorted(self._idle(), key=lambda each: each.last_used):
                if self.free >= wanted or each.last_used > used_before:
                    break
                try:
                    await each.evict()
                except OSError as error:
                    log.warning("could not evict", error=str(error))


def full_error(task: str) -> FailedPrecondition:
    return FailedPrecondition("DISK_FULL", f"cannot {task}: the worker's disk is full")


def check_output(said: str, task: str) -> None:
    """Raise DISK_FULL if that is what another program complains of."""
    if any(os.strerror(each).lower() in said.lower() for each in (errno.ENOSPC, errno.EDQUOT)):
        raise full_error(task)


def is_full(error: BaseException) -> bool:
    if isinstance(error, RewarmError):
        return error.reason == "DISK_FULL"
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
