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
from typing import Any

import msgpack
from redis.exceptions import NoScriptError

from rewarm_server.store import base, redis_probe, redis_url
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
from rewarm_server.store.redis_url import Login

_MICRO = 1_000_000
# commit.lua returns this in place of a revision when Redis is full.
_FULL = -2


@lru_cache(maxsize=4096)
def _keys(partition: Partition) -> dict[str, str]:
    """Return a partition's Redis keys by suffix, in the order that prelude.lua expects."""
    suffixes = ("meta", "records", "index", "leases", "counts", "log")
    return {suffix: f"rewarm:{{{partition.name}}}:{suffix}" for suffix in suffixes}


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
        sentinel_username: str | None = None,
        sentinel_password: str | None = None,
        replicas: int = 0,
        allow_plaintext: bool = False,
    ) -> None:
        """Create the store. A commit succeeds only once `replicas` replicas acknowledge it."""
        parsed = redis_url.parse(url)
        if password:
            parsed.connection["password"] = password
        self._masters = Masters(
            parsed, Login(sentinel_username, sentinel_password), allow_plaintext
        )
        self._replicas = replicas

    async def get(self, keys: Sequence[tuple[Partition, str]]) -> list[Record | None]:
        by_partition = defaultdict[Partition, list[str]](list)
        for partition, key in keys:
            by_partition[partition].append(key)
        reads = [
            (part.name, ("HMGET", _keys(part)["records"], *names))
            for part, names in by_partition.items()
        ]
        replies = await self._masters.read_many(reads)
        values = dict(zip(by_partition, map(iter, replies), strict=True))
        return [_parse_record(key, raw) if (raw := next(values[p])) else None for p, key in keys]

    async def scan(self, partition: Partition, prefix: str, after: str, limit: int) -> Page:
        start = f"({after}" if after >= prefix else f"[{prefix}"
        end = b"(" + prefix.encode() + b"\xff"
        rows, more = await self._run(_SCAN, partition, start, end, limit, base.BYTES_PER_SCAN)
        return Page([_parse_record(key.decode(), value) for key, value in rows], bool(more))

    async def counts(self, partition: Partition) -> dict[str, int]:
        reply = await self._masters.run(partition.name, ("HGETALL", _keys(partition)["counts"]))
        return {name.decode(): int(count) for name, count in reply.items()}

    async def commit(
        self, partition: Partition, transactions: Sequence[Transaction]
    ) -> list[int | None]:
        # Redis's MessagePack predates the binary type.
        packed = msgpack.packb(list(map(_to_lua, transactions)), use_bin_type=False)
        log_length = base.LOG_COMMITS if partition.logged else 0
        replies = await self._run(
            _COMMIT, partition, packed, log_length, self._replicas, replicas=self._replicas
        )
        revisions = [None if reply < 0 else reply for reply in replies]
        if _FULL in replies:
            raise StoreFull(revisions, {n for n, reply in enumerate(replies) if reply == _FULL})
        return revisions

    async def changes(self, partition: Partition, after: int | None) -> Changes:
        start = "" if after is None else after
        head, now, entries = await self._run(_CHANGES, partition, start, base.COMMITS_PER_READ)
        return Changes(head, now / _MICRO, [_parse_commit(entry) for entry in entries])

    async def due(self, partition: Partition, limit: int) -> list[str]:
        return [key.decode() for key in await self._run(_DUE, partition, limit)]

    async def deadlines(self, partition: Partition, keys: Sequence[str]) -> list[float | None]:
        if not keys:
            return []
        command = ("ZMSCORE", _keys(partition)["leases"], *keys)
        scores = await self._masters.run(partition.name, command)
        return [None if score is None else float(score) / _MICRO for score in scores]

    async def tick(self, partition: Partition, outage: float) -> Clock:
        ages = base.LOG_SECONDS * _MICRO, base.LOG_SECONDS_WHEN_FULL * _MICRO
        limits = round(outage * _MICRO), base.GRACE_FACTOR, *ages
        return Clock(*(micros / _MICRO for micros in await self._run(_TICK, partition, *limits)))

    async def check_access(self) -> None:
        for node, tag in (await self._masters.sample_tags()).items():
            # A Cluster may serve while one master is away, so only its refusals stop a start.
            try:
                await redis_probe.check_commands(node, tag, self._replicas)
            except StoreUnavailable as error:
                if not (error.transient and self._masters.is_cluster):
                    raise

    async def risks(self) -> list[Risk]:
        by_node = await asyncio.gather(*map(_check_node, await self._masters.all()))
        return [risk for risks in by_node for risk in risks]

    async def close(self) -> None:
        await self._masters.close()

    async def _run(
        self, script: _Script, partition: Partition, *args: str | bytes | int, replicas: int = 0
    ) -> Any:
        tag, keys = partition.name, _keys(partition).values()
        tail = (len(keys), *keys, base.FORMAT, *args)
        try:
            return await self._masters.run(tag, ("EVALSHA", script.digest, *tail), replicas)
        except NoScriptError:
            # The script cache is empty after a restart or a failover. EVAL fills it.
            return await self._masters.run(tag, ("EVAL", script.source, *tail), replicas)


async def _check_node(node: Node) -> list[Risk]:
    if node.plaintext_error:
        return [Risk(RiskKind.PLAINTEXT, node.plaintext_error)]
    try:
        # Use INFO, because managed services disable CONFIG.
        return list(_find_risks(await node.execute("INFO"), node.name))
    except StoreUnavailable as error:
        return [Risk(RiskKind.UNCHECKED, f"could not check how Redis keeps data: {error}")]


def _find_risks(info: dict[str, Any], name: str) -> Iterator[Risk]:
    # Rewarm's keys have no TTL, so the volatile policies never evict them.
    if (policy := str(info.get("maxmemory_policy"))).startswith("allkeys"):
        message = f"{name} may evict Rewarm's keys ({policy}); set maxmemory-policy noeviction"
        yield Risk(RiskKind.EVICTION, message)
    if not (info.get("aof_enabled") or info.get("connected_slaves")):
        message = (
            f"{name} has neither an append-only file nor a replica, so a restart would lose "
            "acknowledged writes; set appendonly yes, add a replica, or pass --redis-disposable"
        )
        yield Risk(RiskKind.DURABILITY, message)
    if info.get("used_memory", 0) > 0.9 * info.get("maxmemory", 0) > 0:
        yield Risk(RiskKind.MEMORY, f"{name} has used over 90% of its maxmemory; raise the limit")


def _to_lua(transaction: Transaction) -> tuple[object, ...]:
    """Return a transaction as commit.lua reads it. None becomes false: a table cannot hold nil."""
    writes = {key: value is not None and value for key, value in transaction.writes.items()}
    leases = {key: ttl is not None and ttl * _MICRO for key, ttl in transaction.leases.items()}
    conditions = transaction.expect, transaction.expect_due
    return *conditions, writes, leases, transaction.counts, transaction.is_allowed_when_full


def _parse_record(key: str, stored: bytes) -> Record:
    return Record(key, int(stored[:16]), stored[16:])


def _parse_commit(entry: bytes) -> Commit:
    parent, revision, writes = msgpack.unpackb(entry, raw=True)
    pairs = [(key.decode(), None if value is False else value) for key, value in writes.items()]
    return Commit(parent, revision, pairs)
