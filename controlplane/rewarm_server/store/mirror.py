"""One partition, followed into memory.

Reads come from the view. Writes are decided on the view and checked by the store, so a stale view
costs a second attempt and never a wrong write. Only the log changes the view, and each round trip
that commits also reads the log: that is how a replica sees its own writes at once.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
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
        """Take a record's new value. While loading, records come in any order, and some twice."""

    def retire(self) -> None:
        """A freshly loaded view has taken this one's place."""


V = TypeVar("V", bound=View)


class _Copy(Generic[V]):
    """A view, and the point in the log that it stands at."""

    def __init__(self, view: V, position: int) -> None:
        self.view = view
        self.position = position
        self.revisions: dict[str, int] = {}
        self.contact = float("-inf")
        """When it was last known to be current, on this process's clock."""
        self.store_time = 0.0
        """The store's clock then."""

    def apply(self, key: str, revision: int, value: bytes | None) -> None:
        try:
            self.view.apply(key, revision, value)
        except DecodeError:
            raise StoreUnavailable(f"the stored record {key} is damaged", may_pass=False) from None
        if value is None:
            self.revisions.pop(key, None)
        else:
            self.revisions[key] = revision

    def advance(self, changes: Changes) -> bool:
        """False if the log does not continue from here: it was trimmed, emptied or rolled back."""
        if not changes.commits:
            return changes.head == self.position
        for commit in changes.commits:
            if commit.parent != self.position:
                return False
            for key, value in commit.writes:
                self.apply(key, commit.revision, value)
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
        """After a reload, `recover` gives the edits that put back what must outlive a rollback."""
        self._recover = recover
        self.partition = partition
        self._store = store
        self._new_view = new_view
        self._stale_after = stale_after
        self._copy = _Copy(new_view(), position=0)
        self._loaded = False
        self._batcher = Batcher(self._exchange, _TRANSACTIONS_PER_CALL)

    @property
    def view(self) -> V:
        """The view as it stands, however old."""
        return self._copy.view

    @property
    def lag(self) -> float:
        """Seconds since the view was last known to be current."""
        return time.monotonic() - self._copy.contact

    def now(self) -> float:
        """The store's clock, which all replicas share."""
        return self._copy.store_time + self.lag

    async def recent(self) -> V:
        """The view without a round trip, unless the store has been out of touch for too long."""
        if self.lag <= self._stale_after:
            return self._copy.view
        return await self.latest()

    async def latest(self) -> V:
        """The view with every write that was acknowledged before this call, by any replica."""
        await self._batcher.submit(None)
        return self._copy.view

    async def deadlines(self, keys: Sequence[str]) -> list[float | None]:
        """Leases are not in the log, and so not in the view."""
        return await self._store.deadlines(self.partition, keys)

    def submit(self, edit: Edit) -> asyncio.Future[bool]:
        """Commit an edit that was decided just now, with no `await` between. False if outdated."""
        return self._batcher.submit(edit.against(self._copy.revisions))

    async def commit(self, edit: Edit) -> None:
        if not await self.submit(edit):
            raise Conflict

    async def decide(self, decision: Callable[[V], T]) -> T:
        """Run a decision on the view, and let a refusal stand only on the latest state."""
        view = await self.recent()
        try:
            return decision(view)
        except RewarmError:
            return decision(await self.latest())

    async def transact(self, decision: Callable[[V], tuple[Edit, T]]) -> T:
        """Decide and commit, until the decision holds."""

        async def attempt() -> T:
            edit, result = await self.decide(decision)
            await self.commit(edit)
            return result

        return await retry_on_conflict(attempt)

    async def _exchange(self, batch: list[Transaction | None]) -> list[bool | StoreFull]:
        outcomes = iter(await self._commit_and_follow([each for each in batch if each]))
        return [each is None or next(outcomes) for each in batch]

    async def _commit_and_follow(self, transactions: list[Transaction]) -> list[bool | StoreFull]:
        outcomes: list[bool | StoreFull] = []
        if not self._loaded:
            await self._load()
            self._loaded = True
        reading = self._store.changes(self.partition, self._copy.position)
        if transactions:
            (outcomes, head), changes = await asyncio.gather(self._commit(transactions), reading)
        else:
            head, changes = 0, await reading
        if not await self._follow(self._copy, changes, head):
            log.warning("the store's log has a gap; reloading", partition=self.partition.name)
            await self._load()
        return outcomes

    async def _commit(self, transactions: list[Transaction]) -> tuple[list[bool | StoreFull], int]:
        """Give each one's outcome, and the last revision. One that finds no room fails alone."""
        refusals: dict[int, StoreFull] = {}
        try:
            revisions = await self._store.commit(self.partition, transactions)
        except StoreFull as full:
            revisions, refusals = full.revisions, dict.fromkeys(full.refused, full)
        outcomes = [refusals.get(n) or each is not None for n, each in enumerate(revisions)]
        return outcomes, max(filter(None, revisions), default=0)

    async def _follow(self, copy: _Copy[V], changes: Changes, at_least: int = 0) -> bool:
        """Read on to the head as it was first seen. False at a gap."""
        target = max(changes.head, at_least)
        while copy.advance(changes):
            if copy.position >= target:
                copy.contact, copy.store_time = time.monotonic(), changes.now
                return True
            changes = await self._store.changes(self.partition, copy.position)
            if changes.head < target:
                break
        return False

    async def _load(self) -> None:
        """A scan is not atomic, so replay the log over it from the moment before it began."""
        copy = _Copy(self._new_view(), (await self._store.changes(self.partition, None)).head)
        after, more = "", True
        while more:
            records, more = await self._store.scan(self.partition, "", after, _RECORDS_PER_SCAN)
            for record in records:
                copy.apply(*record)
                after = record.key
        await self._catch_up(copy)
        # The old view stays until this is done, so a failure here forgets nothing.
        await retry_on_conflict(partial(self._write_back, copy))
        old, self._copy = self._copy, copy
        old.view.retire()

    async def _write_back(self, copy: _Copy[V]) -> None:
        if edits := self._recover(self._copy.view, copy.view, copy.store_time):
            log.warning("writing back lost state", partition=self.partition.name, edits=len(edits))
        for first in range(0, len(edits), _TRANSACTIONS_PER_CALL):
            batch = edits[first : first + _TRANSACTIONS_PER_CALL]
            transactions = [each.essential().against(copy.revisions) for each in batch]
            revisions = await self._store.commit(self.partition, transactions)
            await self._catch_up(copy)
            if None in revisions:
                raise Conflict

    async def _catch_up(self, copy: _Copy[V]) -> None:
        if not await self._follow(copy, await self._store.changes(self.partition, copy.position)):
            raise StoreUnavailable("the store changed faster than it could be loaded")
