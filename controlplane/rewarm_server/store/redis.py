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
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import msgpack
import redis.asyncio
from redis.asyncio.connection import parse_url
from redis.exceptions import (
    AuthenticationError,
    NoPermissionError,
    NoScriptError,
    ReadOnlyError,
    RedisError,
)

from rewarm.errors import SetupError
from rewarm.files import read_text
from rewarm_server.store import base
from rewarm_server.store.base import (
    Changes,
    Clock,
    Commit,
    Page,
    Partition,
    Record,
    StoreUnavailable,
    Transaction,
)
from rewarm_server.store.batching import Batcher

# Long enough for a busy Redis, and short enough that callers hear of a dead one within seconds.
TIMEOUT = 3.0
_MICRO = 1_000_000
# The first three name files. redis-py's other options would change its replies or its timeouts.
_URL_OPTIONS = (
    *("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname"),
    *("db", "username", "password", "client_name"),
)

Command = tuple[str | bytes | int, ...]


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


_CHANGES, _COMMIT, _DUE, _PULSE, _SCAN = map(_Script, ("changes", "commit", "due", "pulse", "scan"))


class RedisStore:
    def __init__(self, url: str, password: str | None = None) -> None:
        settings = _settings(url)
        if password:
            settings["password"] = password
        try:
            # No retries here: after a lost reply, only the caller can tell what is safe.
            pool = redis.asyncio.ConnectionPool(**settings, protocol=2, socket_timeout=None)
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (TypeError, RedisError) as error:
            raise SetupError(f"the Redis URL has a bad option: {error}") from None
        self._client = redis.asyncio.Redis.from_pool(pool)
        self._where = settings.get("path") or f"{settings['host']}:{settings.get('port', 6379)}"
        self._pipeline = Batcher(self._send, limit=1024)

    async def get(self, keys: Sequence[tuple[Partition, str]]) -> list[Record | None]:
        wanted = defaultdict[Partition, list[str]](list)
        for partition, key in keys:
            wanted[partition].append(key)
        commands = [("HMGET", _keys(each).records, *names) for each, names in wanted.items()]
        replies = await self._pipeline.submit(commands)
        found = {
            each: iter(self._checked(reply)) for each, reply in zip(wanted, replies, strict=True)
        }
        return [_record(key, value) if (value := next(found[each])) else None for each, key in keys]

    async def scan(self, partition: Partition, prefix: str, after: str, limit: int) -> Page:
        start = f"({after}" if after >= prefix else f"[{prefix}"
        end = b"(" + prefix.encode() + b"\xff"
        found, more = await self._run(_SCAN, partition, start, end, limit, base.BYTES_PER_SCAN)
        return Page([_record(key.decode(), value) for key, value in found], bool(more))

    async def counts(self, partition: Partition) -> dict[str, int]:
        (reply,) = await self._pipeline.submit([("HGETALL", _keys(partition).counts)])
        return {name.decode(): int(count) for name, count in self._checked(reply).items()}

    async def commit(
        self, partition: Partition, transactions: Sequence[Transaction]
    ) -> list[int | None]:
        # Redis's MessagePack predates the binary type.
        packed = msgpack.packb([_as_tables(each) for each in transactions], use_bin_type=False)
        log_length = base.LOG_COMMITS if partition.logged else 0
        revisions = await self._run(_COMMIT, partition, packed, log_length)
        return [None if revision < 0 else revision for revision in revisions]

    async def changes(self, partition: Partition, after: int | None) -> Changes:
        start = "" if after is None else after
        head, now, entries = await self._run(_CHANGES, partition, start, base.COMMITS_PER_READ)
        return Changes(head, now / _MICRO, [_commit(entry) for entry in entries])

    async def due(self, partition: Partition, limit: int) -> list[str]:
        return [key.decode() for key in await self._run(_DUE, partition, limit)]

    async def deadlines(self, partition: Partition, keys: Sequence[str]) -> list[float | None]:
        if not keys:
            return []
        (reply,) = await self._pipeline.submit([("ZMSCORE", _keys(partition).leases, *keys)])
        return [None if each is None else float(each) / _MICRO for each in self._checked(reply)]

    async def pulse(self, partition: Partition, outage: float) -> Clock:
        limits = round(outage * _MICRO), base.GRACE_FACTOR, base.LOG_SECONDS * _MICRO
        return Clock(*(each / _MICRO for each in await self._run(_PULSE, partition, *limits)))

    async def close(self) -> None:
        await self._client.aclose()

    async def _run(self, script: _Script, partition: Partition, *args: str | bytes | int) -> Any:
        tail = (len(_Keys._fields), *_keys(partition), base.FORMAT, *args)
        (reply,) = await self._pipeline.submit([("EVALSHA", script.digest, *tail)])
        if isinstance(reply, NoScriptError):
            # A restart or a failover has emptied Redis's cache of scripts. EVAL fills it again.
            (reply,) = await self._pipeline.submit([("EVAL", script.source, *tail)])
        return self._checked(reply)

    async def _send(self, calls: list[Sequence[Command]]) -> list[list[Any]]:
        """Send the commands of concurrent calls in one round trip."""
        pipeline = self._client.pipeline(transaction=False)
        for commands in calls:
            for command in commands:
                pipeline.execute_command(*command)
        try:
            async with asyncio.timeout(TIMEOUT):
                answered = await pipeline.execute(raise_on_error=False)
                if any(isinstance(reply, ReadOnlyError) for reply in answered):
                    # A failover has demoted this Redis. The address may lead to its successor now.
                    await self._client.connection_pool.disconnect()
        except (RedisError, OSError) as error:
            raise self._unavailable(error) from None
        replies = iter(answered)
        return [[next(replies) for _ in commands] for commands in calls]

    def _checked(self, reply: Any) -> Any:
        if isinstance(reply, RedisError):
            raise self._unavailable(reply)
        return reply

    def _unavailable(self, error: Exception) -> StoreUnavailable:
        where = f"Redis at {self._where}"
        if newer := re.search(r"REWARM_FORMAT (\d+)", str(error)):
            return base.future_format(newer[1])
        if isinstance(error, AuthenticationError):
            return StoreUnavailable(f"{where} wants a password, or another one", may_pass=False)
        if isinstance(error, TimeoutError):
            return StoreUnavailable(f"{where} did not answer within {TIMEOUT:g} s")
        may_pass = not isinstance(error, NoPermissionError)
        return StoreUnavailable(f"{where} is unavailable: {error}", may_pass=may_pass)


def _settings(url: str) -> dict[str, Any]:
    # The parser's own messages can quote a piece of a password that was not percent-encoded.
    malformed = SetupError(
        "the Redis URL is malformed: it takes the form redis://HOST:PORT/DB, or rediss:// for TLS; "
        "percent-encode a password in it, or use --redis-password-file"
    )
    try:
        settings: dict[str, Any] = dict(parse_url(url.strip()))
    except ValueError:
        raise malformed from None
    tcp = re.fullmatch(r"rediss?://[^/?#]+(/\d*)?(\?[^@#]*)?", url.strip())
    if not settings.get("path") and not (tcp and settings.get("host")):
        raise malformed
    for option, value in parse_qsl(urlsplit(url.strip()).query):
        if option not in _URL_OPTIONS:
            raise SetupError(f"the Redis URL has a bad option; it takes {', '.join(_URL_OPTIONS)}")
        if option in _URL_OPTIONS[:3]:
            read_text(Path(value), f"the Redis URL's {option}")
    return settings


def _as_tables(transaction: Transaction) -> tuple[object, ...]:
    """None travels as false, since a Lua table cannot hold nil."""
    writes = {key: value is not None and value for key, value in transaction.writes.items()}
    terms = {key: term is not None and term * _MICRO for key, term in transaction.leases.items()}
    return transaction.expect, transaction.expect_due, writes, terms, transaction.counts


def _record(key: str, stored: bytes) -> Record:
    return Record(key, int(stored[:16]), stored[16:])


def _commit(entry: bytes) -> Commit:
    parent, revision, writes = msgpack.unpackb(entry, raw=True)
    pairs = [(key.decode(), None if value is False else value) for key, value in writes.items()]
    return Commit(parent, revision, pairs)
