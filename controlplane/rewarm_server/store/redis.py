"""The store on Redis 7 or later. A partition is six keys under one hash tag:

rewarm:{PARTITION}:meta     hash: format, head (the last revision), seen, up_since, grace_until
rewarm:{PARTITION}:records  hash: key -> its revision in 16 digits, then its value
rewarm:{PARTITION}:index    sorted set of the keys, for scans in order
rewarm:{PARTITION}:leases   sorted set: key -> deadline
rewarm:{PARTITION}:counts   hash: name -> count
rewarm:{PARTITION}:log      stream of commits, each under its revision
"""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

import msgpack
from redis.exceptions import NoScriptError

from rewarm_server.store import base, redis_url
from rewarm_server.store.base import (
    Changes,
    Clock,
    Commit,
    Page,
    Partition,
    Record,
    Risk,
    RiskKind,
    StoreFull,
    StoreUnavailable,
    Transaction,
)
from rewarm_server.store.redis_masters import Masters
from rewarm_server.store.redis_node import Node

_MICRO = 1_000_000
# In place of a revision, from commit.lua.
_FULL = -2


class _Keys(NamedTuple):
    meta: str
    records: str
    order: str
    leases: str
    counts: str
    log: str


@lru_cache(maxsize=4096)
def _keys(partition: Partition) -> _Keys:
    suffixes = ("meta", "records", "index", "leases", "counts", "log")
    return _Keys(*(f"rewarm:{{{partition.name}}}:{suffix}" for suffix in suffixes))


class _Script:
    def __init__(self, name: str) -> None:
        folder = files(__package__) / "lua"
        self.source = (folder / "prelude.lua").read_text() + (folder / f"{name}.lua").read_text()
        self.digest = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


_CHANGES, _COMMIT, _DUE, _TICK, _SCAN = map(_Script, ("changes", "commit", "due", "tick", "scan"))


class RedisStore:
    def __init__(
        self,
        url: str,
        password: str | None = None,
        *,
        sentinel_password: str | None = None,
        replicas: int = 0,
        allow_plaintext: bool = False,
    ) -> None:
        """A commit counts only once this many `replicas` have acknowledged it."""
        parsed = redis_url.parse(url)._replace(
            sentinel_password=sentinel_password, allow_plaintext=allow_plaintext
        )
        if password:
            parsed.connection["password"] = password
        self._masters = Masters(parsed)
        self._replicas = replicas

    async def get(self, keys: Sequence[tuple[Partition, str]]) -> list[Record | None]:
        wanted = defaultdict[Partition, list[str]](list)
        for partition, key in keys:
            wanted[partition].append(key)
        reads = [
            self._masters.run(each.name, ("HMGET", _keys(each).records, *names))
            for each, names in wanted.items()
        ]
        # Most read one record, which a task of its own would make dearer by half.
        replies = [await reads[0]] if len(reads) == 1 else await asyncio.gather(*reads)
        found = dict(zip(wanted, map(iter, replies), strict=True))
        return [_record(key, value) if (value := next(found[each])) else None for each, key in keys]

    async def scan(self, partition: Partition, prefix: str, after: str, limit: int) -> Page:
        start = f"({after}" if after >= prefix else f"[{prefix}"
        end = b"(" + prefix.encode() + b"\xff"
        found, more = await self._run(_SCAN, partition, start, end, limit, base.BYTES_PER_SCAN)
        return Page([_record(key.decode(), value) for key, value in found], bool(more))

    async def counts(self, partition: Partition) -> dict[str, int]:
        reply = await self._masters.run(partition.name, ("HGETALL", _keys(partition).counts))
        return {name.decode(): int(count) for name, count in reply.items()}

    async def commit(
        self, partition: Partition, transactions: Sequence[Transaction]
    ) -> list[int | None]:
        # Redis's MessagePack predates the binary type.
        packed = msgpack.packb([_as_tables(each) for each in transactions], use_bin_type=False)
        log_length = base.LOG_COMMITS if partition.logged else 0
        replies = await self._run(
            _COMMIT, partition, packed, log_length, self._replicas, replicas=self._replicas
        )
        revisions = [None if each < 0 else each for each in replies]
        if _FULL in replies:
            raise StoreFull(revisions, {n for n, each in enumerate(replies) if each == _FULL})
        return revisions

    async def changes(self, partition: Partition, after: int | None) -> Changes:
        start = "" if after is None else after
        head, now, entries = await self._run(_CHANGES, partition, start, base.COMMITS_PER_READ)
        return Changes(head, now / _MICRO, [_commit(entry) for entry in entries])

    async def due(self, partition: Partition, limit: int) -> list[str]:
        return [key.decode() for key in await self._run(_DUE, partition, limit)]

    async def deadlines(self, partition: Partition, keys: Sequence[str]) -> list[float | None]:
        if not keys:
            return []
        reply = await self._masters.run(partition.name, ("ZMSCORE", _keys(partition).leases, *keys))
        return [None if each is None else float(each) / _MICRO for each in reply]

    async def tick(self, partition: Partition, outage: float) -> Clock:
        ages = base.LOG_SECONDS * _MICRO, base.LOG_SECONDS_WHEN_FULL * _MICRO
        limits = round(outage * _MICRO), base.GRACE_FACTOR, *ages
        return Clock(*(each / _MICRO for each in await self._run(_TICK, partition, *limits)))

    async def risks(self) -> list[Risk]:
        found = await asyncio.gather(*map(_risks_of, await self._masters.all()))
        return [risk for risks in found for risk in risks]

    async def close(self) -> None:
        await self._masters.close()

    async def _run(
        self, script: _Script, partition: Partition, *args: str | bytes | int, replicas: int = 0
    ) -> Any:
        tail = (len(_Keys._fields), *_keys(partition), base.FORMAT, *args)
        try:
            return await self._masters.run(
                partition.name, ("EVALSHA", script.digest, *tail), replicas
            )
        except NoScriptError:
            # A restart, a failover or a new master has an empty cache of scripts. EVAL fills it.
            return await self._masters.run(partition.name, ("EVAL", script.source, *tail), replicas)


async def _risks_of(node: Node) -> list[Risk]:
    if node.refusal:
        return [Risk(RiskKind.PLAINTEXT, node.refusal)]
    try:
        # INFO, since managed services turn CONFIG off.
        return list(_risks_in(await node.ask("INFO"), node.name))
    except StoreUnavailable as error:
        return [Risk(RiskKind.UNCHECKED, f"could not check how Redis keeps data: {error}")]


def _risks_in(info: dict[str, Any], name: str) -> Iterator[Risk]:
    # No key of ours expires, so the volatile policies spare them all.
    if (policy := str(info.get("maxmemory_policy"))).startswith("allkeys"):
        message = f"{name} may evict Rewarm's keys ({policy}); set maxmemory-policy noeviction"
        yield Risk(RiskKind.EVICTION, message)
    if not (info.get("aof_enabled") or info.get("connected_slaves")):
        message = (
            f"{name} has neither an append-only file nor a replica, so its restart would take back "
            "acknowledged writes; set appendonly yes, add a replica, or say --redis-disposable"
        )
        yield Risk(RiskKind.DURABILITY, message)
    if info.get("used_memory", 0) > 0.9 * info.get("maxmemory", 0) > 0:
        yield Risk(RiskKind.MEMORY, f"{name} has used over 90% of its maxmemory; raise that")


def _as_tables(transaction: Transaction) -> tuple[object, ...]:
    """None travels as false, since a Lua table cannot hold nil."""
    writes = {key: value is not None and value for key, value in transaction.writes.items()}
    policy = {key: term is not None and term * _MICRO for key, term in transaction.leases.items()}
    conditions = transaction.expect, transaction.expect_due
    return *conditions, writes, policy, transaction.counts, transaction.passes_when_full


def _record(key: str, stored: bytes) -> Record:
    return Record(key, int(stored[:16]), stored[16:])


def _commit(entry: bytes) -> Commit:
    parent, revision, writes = msgpack.unpackb(entry, raw=True)
    pairs = [(key.decode(), None if value is False else value) for key, value in writes.items()]
    return Commit(parent, revision, pairs)
