"""The store's interface. It knows records, leases, counts and a log, and nothing of workers.

State is split into partitions, and a transaction stays within one. In Redis a partition is a hash
tag, so this is exactly what Redis Cluster can do atomically.

A revision is the store's clock in microseconds, or one more than the last revision if that is
higher. So a store that came back empty or older never repeats one: an expectation cannot hold by
accident, and each commit's `parent` proves that a follower has missed nothing.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from rewarm.errors import Unavailable

# The version of the key layout and of the records. A store of a later one is refused.
FORMAT = 2

# The log only has to bridge a follower's pauses: after a gap, it loads everything again.
LOG_COMMITS = 50_000
LOG_SECONDS = 120
# In a full store, the log makes way for the records.
LOG_SECONDS_WHEN_FULL = 2
# Heartbeats come three times a lease, so only an outage of a third of one needs a whole new term.
# If every short stall gave that too, nothing would ever expire on a store that stalls often.
GRACE_FACTOR = 3
COMMITS_PER_READ = 500
# Records can be half a megabyte, and a scan must not hold up the store.
BYTES_PER_SCAN = 4 * 2**20


class Partition(NamedTuple):
    name: str
    logged: bool = True


class Record(NamedTuple):
    key: str
    revision: int
    value: bytes


class Page(NamedTuple):
    records: list[Record]
    more: bool


@dataclass(slots=True)
class Transaction:
    """Applied whole if its conditions hold, or else not at all. Keys are ASCII."""

    expect: dict[str, int] = field(default_factory=dict)
    """The revision that each record must have; 0 for none."""
    expect_due: list[str] = field(default_factory=list)
    """Records whose leases must have run out."""
    writes: dict[str, bytes | None] = field(default_factory=dict)
    """None deletes a record, and its lease."""
    leases: dict[str, float | None] = field(default_factory=dict)
    """Seconds from now, or None to end a lease. Leases stay out of the log."""
    counts: dict[str, int] = field(default_factory=dict)
    """Amounts to add. A count that reaches 0 goes, and with it, unlogged, a record of its name."""
    is_essential: bool = False
    """A full store takes it although it only adds, since freeing room or safety depends on it."""

    @property
    def passes_when_full(self) -> bool:
        """A full store still takes deletions, with what they record, and changes of leases."""
        return self.is_essential or not self.writes or None in self.writes.values()


class Commit(NamedTuple):
    parent: int
    revision: int
    writes: list[tuple[str, bytes | None]]


class Changes(NamedTuple):
    head: int
    now: float
    commits: list[Commit]


class Clock(NamedTuple):
    now: float
    up_since: float
    """When the last outage, of the store or of every server, ended."""
    grace_until: float
    """The latest time at which an outage is less than GRACE_FACTOR of its own lengths ago."""

    def grace_left(self, term: float) -> float:
        """After an outage a lease gets one full term, or less if the outage was short."""
        return min(self.up_since + term, self.grace_until) - self.now


class RiskKind(enum.StrEnum):
    EVICTION = enum.auto()
    DURABILITY = enum.auto()
    MEMORY = enum.auto()
    PLAINTEXT = enum.auto()
    UNCHECKED = enum.auto()


class Risk(NamedTuple):
    kind: RiskKind
    message: str


class StoreUnavailable(Unavailable):
    def __init__(self, cause: str, *, may_pass: bool = True) -> None:
        super().__init__("STORE_UNAVAILABLE", cause)
        self.may_pass = may_pass


class StoreFull(StoreUnavailable):
    """Some transactions of a commit were refused for lack of room. The others took their course."""

    def __init__(self, revisions: list[int | None], refused: set[int]) -> None:
        super().__init__(
            "Redis has reached its maxmemory, and takes nothing new until there is room; "
            "delete what you can spare, or raise maxmemory"
        )
        self.revisions = revisions
        self.refused = refused
        """Their places in the commit."""


def future_format(found: object) -> StoreUnavailable:
    cause = f"the store has format {found}, and this server reads up to {FORMAT}: upgrade Rewarm"
    return StoreUnavailable(cause, may_pass=False)


class Store(Protocol):
    """Every method raises StoreUnavailable within seconds if the store cannot answer."""

    async def get(self, keys: Sequence[tuple[Partition, str]]) -> list[Record | None]: ...

    async def scan(self, partition: Partition, prefix: str, after: str, limit: int) -> Page:
        """Records whose keys start with `prefix` and sort behind `after`, in order."""

    async def counts(self, partition: Partition) -> dict[str, int]: ...

    async def commit(
        self, partition: Partition, transactions: Sequence[Transaction]
    ) -> list[int | None]:
        """Apply each in turn. Gives the partition's revision after it, or None for a conflict.

        Raises StoreFull if there was no room for some.
        """

    async def changes(self, partition: Partition, after: int | None) -> Changes:
        """The latest revision, and the first logged commits behind `after`, if that is given."""

    async def due(self, partition: Partition, limit: int) -> list[str]:
        """Keys whose leases have run out, the oldest first."""

    async def deadlines(self, partition: Partition, keys: Sequence[str]) -> list[float | None]:
        """When these leases run out, on the store's clock."""

    async def tick(self, partition: Partition, outage: float) -> Clock:
        """Note that a server is here, and trim the log. A longer gap than `outage` was one."""

    async def risks(self) -> list[Risk]:
        """Find what in the store's own set-up could lose state, or keep it from serving."""

    async def close(self) -> None: ...
