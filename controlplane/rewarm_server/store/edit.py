"""What a decision wants done. Decisions are pure: they read a view, and return an Edit."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Self, TypeVar

import tenacity
from google.protobuf.message import Message

from rewarm.errors import Unavailable
from rewarm_server.store.base import Transaction

T = TypeVar("T")

# A caller's own deadline usually comes first, and cancels the attempt.
_CONTENTION_SECONDS = 60


class Edit:
    """It commits only if every record that it read or writes is still as the view had it."""

    __slots__ = ("_is_essential", "_reads", "_touched", "due", "leases", "writes")

    def __init__(self, *reads: str) -> None:
        self._reads = list(reads)
        self._touched: dict[str, bytes] = {}
        self._is_essential = False
        self.due: list[str] = []
        self.writes: dict[str, bytes | None] = {}
        self.leases: dict[str, float | None] = {}

    def read(self, *keys: str) -> Self:
        self._reads += keys
        return self

    def if_due(self, key: str) -> Self:
        """Only if the record's lease has run out, and nobody has renewed it since."""
        self.due.append(key)
        return self.read(key)

    def put(self, key: str, value: Message | bytes) -> Self:
        self.writes[key] = value if isinstance(value, bytes) else value.SerializeToString()
        return self

    def touch(self, key: str) -> Self:
        """Outdate the edits that have read this key, but not those that also touch it."""
        self._touched[key] = b""
        return self

    def delete(self, key: str) -> Self:
        self.writes[key] = None
        return self

    def lease(self, key: str, seconds: float | None) -> Self:
        self.leases[key] = seconds
        return self

    def essential(self) -> Self:
        """Have even a full store take this edit."""
        self._is_essential = True
        return self

    def against(self, revisions: Mapping[str, int]) -> Transaction:
        expect = {key: revisions.get(key, 0) for key in (*self._reads, *self.writes)}
        # Deleting what is not there only checks that it is not.
        writes = {
            key: value for key, value in self.writes.items() if value is not None or expect[key]
        }
        writes |= self._touched
        # Expiry goes on in a full store, so whatever renews a lease must get through too.
        is_essential = self._is_essential or any(key in revisions for key in self.leases)
        return Transaction(expect, self.due, writes, self.leases, is_essential=is_essential)


class Conflict(Exception):
    """Someone else changed what a decision rested on. Decide again."""


async def retry_on_conflict(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat an attempt for as long as it meets conflicts."""
    try:
        # Conflicts are rare, and setting up for them costs as much as a decision.
        return await attempt()
    except Conflict:
        pass
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(Conflict),
        wait=tenacity.wait_random(0, 0.004),
        stop=tenacity.stop_after_delay(_CONTENTION_SECONDS),
    )
    try:
        return await retrying(attempt)
    except tenacity.RetryError:
        raise Unavailable("CONTENTION", "other writers kept getting in first; try again") from None
