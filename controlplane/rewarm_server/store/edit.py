"""The changes that a decision asks for. A decision is a pure function from a view to an Edit."""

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
    """Changes that commit only if no record that they read or write differs from the view."""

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
        """Commit only if the record's lease has expired and has not been renewed."""
        self.due.append(key)
        return self.read(key)

    def put(self, key: str, value: Message | bytes) -> Self:
        self.writes[key] = value if isinstance(value, bytes) else value.SerializeToString()
        return self

    def touch(self, key: str) -> Self:
        """Make edits that have read this key conflict. Edits that only touch it do not conflict."""
        self._touched[key] = b""
        return self

    def delete(self, key: str) -> Self:
        self.writes[key] = None
        return self

    def lease(self, key: str, seconds: float | None) -> Self:
        self.leases[key] = seconds
        return self

    def essential(self) -> Self:
        """Mark the edit as one that even a full store must accept."""
        self._is_essential = True
        return self

    def merge(self, later: "Edit") -> Self:
        """Add an edit that was decided as if this one were already committed."""
        self._reads += later._reads
        self._touched |= later._touched
        self._is_essential |= later._is_essential
        self.due += later.due
        self.writes |= later.writes
        self.leases |= later.leases
        return self

    def to_transaction(self, revisions: Mapping[str, int]) -> Transaction:
        expect = {key: revisions.get(key, 0) for key in (*self._reads, *self.writes)}
        # Deleting an absent record only checks that it is still absent.
        writes = {
            key: value for key, value in self.writes.items() if value is not None or expect[key]
        }
        writes |= self._touched
        # Leases still expire in a full store, so an edit that renews one must be accepted.
        is_essential = self._is_essential or any(key in revisions for key in self.leases)
        return Transaction(expect, self.due, writes, self.leases, is_essential=is_essential)


class Conflict(Exception):
    """Another writer changed a record that a decision depended on. Run the decision again."""


async def retry_on_conflict(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat an attempt while it raises Conflict. Raise Unavailable after a minute."""
    try:
        # Conflicts are rare, and setting up tenacity costs as much as a decision.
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
        raise Unavailable("CONTENTION", "other writes kept conflicting; try again") from None
