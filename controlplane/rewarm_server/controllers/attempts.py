"""Runs a controller's attempts in the background, so that one slow sandbox holds up no other."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Generic, TypeVar

import structlog

from rewarm.errors import RewarmError
from rewarm_server.jobs import cancel_all

log = structlog.get_logger()

T = TypeVar("T")

VISITS_PER_PASS = 1000


class Attempts:
    """Runs at most one attempt for each key, `limit` in all, and `per_worker` on any one worker."""

    def __init__(self, limit: int, pause: float, *, per_worker: int | None = None) -> None:
        """After an attempt that fails, its key waits for `pause` seconds."""
        self._limit, self._per_worker, self._pause = limit, per_worker or limit, pause
        self._running: dict[str, asyncio.Task[None]] = {}
        self._by_worker = Counter[str]()
        # The pause is the same for all, so the keys are in the order in which theirs end.
        self._paused: dict[str, float] = {}

    @property
    def is_full(self) -> bool:
        return len(self._running) >= self._limit

    def is_ready(self, key: str) -> bool:
        while self._paused and self._paused[oldest := next(iter(self._paused))] <= time.monotonic():
            del self._paused[oldest]
        return key not in self._running and key not in self._paused

    def start(self, key: str, attempt: Callable[[], Awaitable[object]], *worker_ids: str) -> bool:
        """Start the attempt unless a limit forbids it, and return whether it has started."""
        is_busy = any(self._by_worker[name] >= self._per_worker for name in worker_ids)
        if is_busy or self.is_full or not self.is_ready(key):
            return False
        self._by_worker.update(worker_ids)
        self._running[key] = asyncio.create_task(self._run(key, attempt, worker_ids))
        return True

    async def close(self) -> None:
        await cancel_all(self._running.values())

    async def _run(
        self, key: str, attempt: Callable[[], Awaitable[object]], worker_ids: tuple[str, ...]
    ) -> None:
        try:
            await attempt()
        except Exception as error:
            report = log.debug if isinstance(error, RewarmError) else log.exception
            report("background work failed; will retry", key=key, error=str(error))
            self._paused[key] = time.monotonic() + self._pause
        finally:
            del self._running[key]
            self._by_worker -= Counter(worker_ids)


class Rotation(Generic[T]):
    """Visits a backlog in rounds, so that a pass costs little and no entry starves the others."""

    def __init__(self, list_all: Callable[[], Iterable[T]]) -> None:
        self._list_all = list_all
        self._left: list[T] = []

    def take(self) -> Iterator[T]:
        """Yield the round's next entries. Each round has a new, random order."""
        left = self._left = self._left or list(self._list_all())
        for _ in range(min(len(left), VISITS_PER_PASS)):
            index = random.randrange(len(left))
            left[index], left[-1] = left[-1], left[index]
            yield left.pop()
