"""An in-memory copy of one partition, kept current from the store's log.

Reads come from the view. Writes are decided on the view and checked by the store, so a stale view
costs a second attempt and never a wrong write. Only the log changes the view, and each round trip
that commits also reads the log: that is how a replica sees its own writes at once.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

import structlog
from google.protobuf.message import DecodeError

from rewarm.errors import RewarmError
from rewarm_server.store.base import (
    Changes,
    Partition,
    Store,
    StoreFull,
    StoreUnavailable,
    Transaction,
)
from rewarm_server.store.batching import Batcher
from rewarm_server.store.edit import Conflict, Edit, retry_on_conflict

log = structlog.get_logger()
T = TypeVar("T")

_RECORDS_PER_SCAN = 500
_TRANSACTIONS_PER_CALL = 256


class View(Protocol):
    def apply(self, key: str, revision: int, value: bytes | None) -> None:
        """Set or delete a record. During a load, records come in any order, and some twice."""

    def end_commit(self) -> None:
        """Finish a commit from the log, now that all of its records have been applied."""

    def retire(self) -> None:
        """Clean up, because a reloaded view has replaced this one."""


V = TypeVar("V", bound=View)


class _Follower(Generic[V]):
    """A view and its position in the log."""

    def __init__(self, view: V, position: int) -> None:
        self.view = view
        self.position = position
        self.revisions: dict[str, int] = {}
        self.synced_at = float("-inf")
        """When the view was last known to be current, on this process's monotonic clock."""
        self.store_time = 0.0
        """The store's clock at that moment."""

    def apply(self, key: str, revision: int, value: bytes | None) -> None:
        try:
            self.view.apply(key, revision, value)
        except DecodeError:
            raise StoreUnavailable(f"the stored record {key} is damaged", transient=False) from None
        if value is None:
            self.revisions.pop(key, None)
        else:
            self.revisions[key] = revision

    def advance(self, changes: Changes) -> bool:
        """Apply the commits. Return False at a gap: the log was trimmed, emptied or rolled back."""
        if not changes.commits:
            return changes.head == self.position
        for commit in changes.commits:
            if commit.parent != self.position:
                return False
            for key, value in commit.writes:
                self.apply(key, commit.revision, value)
            self.view.end_commit()
            self.position = commit.revision
        return True


class Mirror(Generic[V]):
    def __init__(
        self,
        store: Store,
        partition: Partition,
        new_view: Callable[[], V],
        stale_after: float,
        recover: Callable[[V, V, float], list[Edit]] = lambda old, new, now: [],
    ) -> None:
        """Create a mirror. After a reload, `recover` returns edits that rewrite lost records."""
        self._recover = recover
        self.partition = partition
        self._store = store
        self._new_view = new_view
        self._stale_after = stale_after
        self._follower = _Follower(new_view(), position=0)
        self._loaded = False
        self._batcher = Batcher(self._exchange, _TRANSACTIONS_PER_CALL, lingers=5)

    @property
    def view(self) -> V:
        """The current view, however stale."""
        return self._follower.view

    @property
    def lag(self) -> float:
        """Seconds since the view was last known to be current."""
        return time.monotonic() - self._follower.synced_at

    def now(self) -> float:
        """Return the time on the store's clock, which all replicas share."""
        return self._follower.store_time + self.lag

    async def recent(self) -> V:
        """Return the view, without a round trip unless it lags by more than `stale_after`."""
        if self.lag <= self._stale_after:
            return self._follower.view
        return await self.latest()

    async def latest(self) -> V:
        """Return the view with every write that any replica acknowledged before this call."""
        await self._batcher.submit(None)
        return self._follower.view

    async def deadlines(self, keys: Sequence[str]) -> list[float | None]:
        """Read lease deadlines from the store, since leases are in neither the log nor the view."""
        return await self._store.deadlines(self.partition, keys)

    def submit(self, edit: Edit) -> asyncio.Future[bool]:
        """Commit an edit, giving False on a conflict. Do not `await` between deciding and this."""
        return self._batcher.submit(edit.to_transaction(self._follower.revisions))

    async def submit_all(self, edits: Iterable[Edit]) -> list[bool]:
        """Commit each edit on its own, and return whether each was free of conflicts."""
        return await asyncio.gather(*map(self.submit, edits))

    async def commit(self, edit: Edit) -> None:
        if not await self.submit(edit):
            raise Conflict

    async def decide(self, decision: Callable[[V], T]) -> T:
        """Run a decision on the view. If it raises, run it again on the latest state."""
        view = await self.recent()
        try:
            return decision(view)
        except RewarmError:
            return decision(await self.latest())

    async def transact(self, decision: Callable[[V], tuple[Edit, T]]) -> T:
        """Run a decision and commit its edit, retrying on conflicts."""

        async def attempt() -> T:
            edit, result = await self.decide(decision)
            await self.commit(edit)
            return result

        return await retry_on_conflict(attempt)

    async def write(self, decision: Callable[[V], Edit]) -> None:
        """Like `transact`, for a decision that returns only an edit."""
        await self.transact(lambda view: (decision(view), None))

    async def _exchange(self, batch: list[Transaction | None]) -> list[bool | StoreFull]:
        """Commit a batch and read the log. An item that is None only asks for the read."""
        if not self._loaded:
            await self._load()
            self._loaded = True
        reading = self._store.changes(self.partition, self._follower.position)
        if transactions := list(filter(None, batch)):
            (outcomes, head), changes = await asyncio.gather(self._commit(transactions), reading)
        else:
            outcomes, head, changes = [], 0, await reading
        if not await self._follow(self._follower, changes, head):
            log.warning("the store's log has a gap; reloading", partition=self.partition.name)
            await self._load()
        remaining = iter(outcomes)
        return [item is None or next(remaining) for item in batch]

    async def _commit(self, transactions: list[Transaction]) -> tuple[list[bool | StoreFull], int]:
        """Return each transaction's outcome and the last revision. StoreFull is an outcome."""
        refusals: dict[int, StoreFull] = {}
        try:
            revisions = await self._store.commit(self.partition, transactions)
        except StoreFull as full:
            revisions, refusals = full.revisions, dict.fromkeys(full.refused, full)
        outcomes = [refusals.get(n) or result is not None for n, result in enumerate(revisions)]
        return outcomes, max(filter(None, revisions), default=0)

    async def _follow(self, follower: _Follower[V], changes: Changes, at_least: int = 0) -> bool:
        """Apply the log up to `changes.head` and `at_least`. Return False at a gap."""
        target = max(changes.head, at_least)
        while follower.advance(changes):
            if follower.position >= target:
                follower.synced_at, follower.store_time = time.monotonic(), changes.now
                return True
            changes = await self._store.changes(self.partition, follower.position)
            if changes.head < target:
                break
        return False

    async def _load(self) -> None:
        """Load a new view. A scan is not atomic, so the log is replayed from before the scan."""
        head = (await self._store.changes(self.partition, None)).head
        follower = _Follower(self._new_view(), head)
        after, more = "", True
        while more:
            records, more = await self._store.scan(self.partition, "", after, _RECORDS_PER_SCAN)
            for record in records:
                follower.apply(*record)
                after = record.key
        await self._catch_up(follower)
        # The old view stays until this succeeds, so a failure here loses nothing.
        await retry_on_conflict(partial(self._write_back, follower))
        old, self._follower = self._follower, follower
        old.view.retire()

    async def _write_back(self, follower: _Follower[V]) -> None:
        if edits := self._recover(self._follower.view, follower.view, follower.store_time):
            log.warning("writing back lost state", partition=self.partition.name, edits=len(edits))
        for first in range(0, len(edits), _TRANSACTIONS_PER_CALL):
            batch = edits[first : first + _TRANSACTIONS_PER_CALL]
            transactions = [edit.essential().to_transaction(follower.revisions) for edit in batch]
            revisions = await self._store.commit(self.partition, transactions)
            await self._catch_up(follower)
            if None in revisions:
                raise Conflict

    async def _catch_up(self, follower: _Follower[V]) -> None:
        changes = await self._store.changes(self.partition, follower.position)
        if not await self._follow(follower, changes):
            raise StoreUnavailable("the store changed faster than it could be loaded")
