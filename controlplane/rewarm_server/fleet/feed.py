"""Changes for watchers. They share one buffer, so a slow watcher costs no extra memory."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from rewarm import v1 as pb
from rewarm.errors import Aborted
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.worker_index import Status

T = TypeVar("T")

BUFFERED_CHANGES = 65_536
# With their metadata, that many sandboxes could take a gigabyte.
BUFFERED_SANDBOX_BYTES = 32 * 2**20


class Change(NamedTuple):
    worker: Worker
    status: Status
    deleted: bool = False


class Feed(Generic[T]):
    def __init__(self) -> None:
        self._changes: deque[T] = deque(maxlen=BUFFERED_CHANGES)
        self.end = 0
        """The position of the next change."""
        self._readers = 0
        self._closed = False
        self._changed = asyncio.Event()

    def publish(self, change: T) -> None:
        if self._readers:
            self._changes.append(change)
            self.end += 1
            self._changed.set()

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    @contextmanager
    def subscribe(self) -> Iterator[int]:
        """Buffer changes during the block, and yield the position from which to read."""
        self._readers += 1
        try:
            yield self.end
        finally:
            self._readers -= 1
            if not self._readers:
                self._changes.clear()

    async def read(self, position: int, limit: int = BUFFERED_CHANGES) -> list[T]:
        """Wait for a change, then return up to `limit` changes from `position` on."""
        while position == self.end and not self._closed:
            self._changed.clear()
            await self._changed.wait()
        if self._closed:
            raise Aborted("LIST_AGAIN", "the server has reloaded its index; watch again")
        behind = self.end - position
        if behind > len(self._changes):
            raise Aborted("LIST_AGAIN", f"this watch fell {behind:,} changes behind; watch again")
        return list(islice(reversed(self._changes), max(0, behind - limit), behind))[::-1]


class SandboxFeed(Feed[bytes]):
    """Encoded SandboxChanges.

    A sandbox's state is derived from several records, which can disagree halfway through a commit.
    So each affected sandbox is compared before and after the whole commit.
    """

    def __init__(self) -> None:
        super().__init__()
        self._get_sandbox: Callable[[str], pb.Sandbox | None] = lambda _: None
        self._before: dict[str, pb.Sandbox | None] = {}
        self._size = 0

    def publish(self, change: bytes) -> None:
        """Buffer a change, and drop the oldest ones that exceed either limit."""
        if not self._readers:
            return
        self._size = len(change) + (self._size if self._changes else 0)
        while self._size > BUFFERED_SANDBOX_BYTES or len(self._changes) == BUFFERED_CHANGES:
            self._size -= len(self._changes.popleft())
        super().publish(change)

    def watch(self, get_sandbox: Callable[[str], pb.Sandbox | None]) -> AbstractContextManager[int]:
        """Subscribe. `get_sandbox` returns a sandbox as the API shows it."""
        self._get_sandbox = get_sandbox
        return self.subscribe()

    def will_change(self, sandbox_ids: Iterable[str]) -> None:
        """Record these sandboxes as they are before the commit, if anyone watches."""
        if self._readers:
            for sandbox_id in sandbox_ids:
                if sandbox_id not in self._before:
                    self._before[sandbox_id] = self._get_sandbox(sandbox_id)

    def end_commit(self) -> None:
        for sandbox_id, old in self._before.items():
            new = self._get_sandbox(sandbox_id)
            if old and not (new and new.uid == old.uid):
                self.publish(pb.SandboxChange(sandbox=old, deleted=True).SerializeToString())
            if new and new != old:
                self.publish(pb.SandboxChange(sandbox=new).SerializeToString())
        self._before.clear()
