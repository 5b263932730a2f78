"""One Redis process: a pipeline to it, and its failures in plain words."""

import asyncio
import re
from typing import Any

import redis.asyncio
from redis.exceptions import AuthenticationError, NoPermissionError, ReadOnlyError, RedisError

from rewarm._values.addresses import Address
from rewarm.errors import SetupError
from rewarm_server.store import base
from rewarm_server.store.base import StoreUnavailable
from rewarm_server.store.batching import Batcher
from rewarm_server.store.redis_url import Endpoint

# Long enough for a busy Redis, and short enough that callers hear of a dead one within seconds.
TIMEOUT = 3.0
_ACKNOWLEDGEMENT_MILLIS = 1000
_IN_THE_CLEAR = (
    "{} is not on loopback, so its password and the workers' secrets would cross the network in "
    "the clear; use rediss:// in --redis-url, or say --allow-plaintext"
)

Command = tuple[str | bytes | int, ...]


class Node:
    def __init__(
        self, endpoint: Endpoint, connection: dict[str, Any], *, allow_plaintext: bool
    ) -> None:
        self.endpoint = host, port = endpoint
        self.name = f"Redis at {host}:{port}" if port else f"Redis at {host}"
        is_private = not port or Address(host, port).is_loopback or "connection_class" in connection
        self.refusal = "" if is_private or allow_plaintext else _IN_THE_CLEAR.format(self.name)
        """Why nothing may be sent to it, or nothing."""
        where = {"host": host, "port": port} if port else {"path": host}
        try:
            # No retries here: after a lost reply, only the caller can tell what is safe.
            pool = redis.asyncio.ConnectionPool(
                **connection | where, protocol=2, socket_timeout=None
            )
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (TypeError, RedisError) as error:
            raise SetupError(f"the Redis URL has a bad option: {error}") from None
        self._client = redis.asyncio.Redis.from_pool(pool)
        self.pipeline = Batcher(self._send, limit=1024)
        """Takes a command, and how many replicas must acknowledge it. Errors are its results."""

    async def ask(self, *command: str) -> Any:
        """Outside the pipeline, so that nothing waits behind it."""
        self._check_allowed()
        try:
            async with asyncio.timeout(TIMEOUT):
                return await self._client.execute_command(*command)  # type: ignore[no-untyped-call]
        except (RedisError, OSError) as error:
            raise self.unavailable(error) from error

    async def close(self) -> None:
        await self._client.aclose()

    def unavailable(self, error: Exception) -> StoreUnavailable:
        if newer := re.search(r"REWARM_FORMAT (\d+)", str(error)):
            return base.future_format(newer[1])
        if isinstance(error, AuthenticationError):
            return StoreUnavailable(f"{self.name} wants a password, or another one", may_pass=False)
        if isinstance(error, TimeoutError):
            return StoreUnavailable(f"{self.name} did not answer within {TIMEOUT:g} s")
        may_pass = not isinstance(error, NoPermissionError)
        return StoreUnavailable(f"{self.name} is unavailable: {error}", may_pass=may_pass)

    def _check_allowed(self) -> None:
        if self.refusal:
            raise StoreUnavailable(self.refusal, may_pass=False)

    async def _send(self, calls: list[tuple[Command, int]]) -> list[Any]:
        """The commands of concurrent calls share one round trip, and one wait for replicas."""
        self._check_allowed()
        pipeline = self._client.pipeline(transaction=False)
        for command, _ in calls:
            pipeline.execute_command(*command)
        if replicas := max((needed for _, needed in calls), default=0):
            pipeline.execute_command("WAIT", replicas, _ACKNOWLEDGEMENT_MILLIS)
        try:
            async with asyncio.timeout(TIMEOUT):
                replies: list[Any] = await pipeline.execute(raise_on_error=False)
                if any(isinstance(reply, ReadOnlyError) for reply in replies):
                    # A failover has demoted this Redis. The address may lead to its successor now.
                    await self._client.connection_pool.disconnect()
        except (RedisError, OSError) as error:
            raise self.unavailable(error) from None
        if replicas and not (isinstance(copies := replies.pop(), int) and copies >= replicas):
            short = RedisError(f"fewer than {replicas} of its replicas have acknowledged a write")
            pairs = zip(calls, replies, strict=True)
            return [
                short if needed and not isinstance(each, RedisError) else each
                for (_, needed), each in pairs
            ]
        return replies
