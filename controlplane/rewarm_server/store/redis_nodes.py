"""Which Redis has a partition, standalone, under Sentinel or in a Cluster; and a pipeline to each.

redis-py's Cluster client would send a command again after a lost reply, when only the caller can
tell whether that is safe, and would have a whole pipeline wait for its slowest node.
"""

import asyncio
import re
import time
from collections.abc import Sequence
from typing import Any

import redis.asyncio
import tenacity
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import (
    AskError,
    AuthenticationError,
    NoPermissionError,
    ReadOnlyError,
    RedisError,
    ResponseError,
    TryAgainError,
)

from rewarm.errors import SetupError
from rewarm_server.store import base
from rewarm_server.store.base import StoreUnavailable
from rewarm_server.store.batching import Batcher
from rewarm_server.store.redis_url import Endpoint, RedisUrl

# Long enough for a busy Redis, and short enough that callers hear of a dead one within seconds.
TIMEOUT = 3.0
# A master that was cut off does not know that it has been replaced, so we keep asking the others.
_SURVEY_INTERVAL, _SURVEY_PATIENCE, _ACKNOWLEDGEMENT_MILLIS = 1.0, 0.5, 1000

Command = tuple[str | bytes | int, ...]


class Node:
    def __init__(self, endpoint: Endpoint, connection: dict[str, Any]) -> None:
        self.endpoint = host, port = endpoint
        self.name = f"Redis at {host}:{port}" if port else f"Redis at {host}"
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

    async def _send(self, calls: list[tuple[Command, int]]) -> list[Any]:
        """The commands of concurrent calls share one round trip, and one wait for replicas."""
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


class Nodes:
    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._nodes: dict[Endpoint, Node] = {}
        self._informants = [self._informant(each) for each in url.seeds]
        self._by_slot: list[Node | None] = []
        self._next_survey = 0.0
        self._survey: asyncio.Task[StoreUnavailable | None] | None = None

    async def run(self, tag: str, command: Command, replicas: int = 0) -> Any:
        """The reply from the master of a hash tag. Redis's own errors are raised as they are."""
        try:
            return await self._run(tag, command, replicas)
        except (AskError, TryAgainError):
            pass
        # Its slot has moved, or is on the move. A script needs all of a partition's keys in one
        # place, so there is no use in following an ASK. Nothing was run, so this is safe to repeat.
        try:
            return await tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception_type((AskError, TryAgainError)),
                wait=tenacity.wait_exponential(multiplier=0.005, max=0.1),
                stop=tenacity.stop_after_delay(TIMEOUT),
            )(self._run, tag, command, replicas)
        except tenacity.RetryError:
            raise StoreUnavailable("Redis Cluster is still moving a slot") from None

    async def masters(self) -> list[Node]:
        await self._master("")
        return [each for each in dict.fromkeys(self._by_slot) if each]

    async def close(self) -> None:
        if self._survey:
            self._survey.cancel()
        for node in {*self._nodes.values(), *self._informants}:
            await node.close()

    async def _run(self, tag: str, command: Command, replicas: int) -> Any:
        node = await self._master(tag)
        reply = await node.pipeline.submit((command, replicas))
        if not isinstance(reply, RedisError):
            return reply
        # MOVED, which redis-py makes a kind of ASK. The node's word is newer than any survey.
        if type(reply) is redis.exceptions.MovedError and len(self._by_slot) > 1:
            self._by_slot[reply.slot_id] = self._node((reply.host or node.endpoint[0], reply.port))
        if isinstance(reply, AskError | TryAgainError | redis.exceptions.NoScriptError):
            raise reply
        raise node.unavailable(reply)

    async def _master(self, tag: str) -> Node:
        if self._survey is None or (self._survey.done() and time.monotonic() >= self._next_survey):
            self._survey = asyncio.create_task(self._take_survey())
        if not self._by_slot and (failure := await asyncio.shield(self._survey)):
            raise failure
        if node := self._by_slot[key_slot(tag.encode()) if len(self._by_slot) > 1 else 0]:
            return node
        raise StoreUnavailable("Redis Cluster has no master for a slot")

    async def _take_survey(self) -> StoreUnavailable | None:
        """Asks one node after another, without waiting long for any, until one knows."""
        failure = None
        for informant in list(self._informants):
            try:
                patience = _SURVEY_PATIENCE if len(self._informants) > 1 else None
                async with asyncio.timeout(patience):
                    await (self._ask_sentinel if self._url.master_name else self._ask_node)(
                        informant
                    )
                return None
            except (StoreUnavailable, TimeoutError) as error:
                known = error if isinstance(error, StoreUnavailable) else None
                failure = known or StoreUnavailable(f"{informant.name} did not answer")
            finally:
                # Each has its turn, so that one that was cut off cannot mislead us for long.
                self._informants.append(self._informants.pop(0))
                self._next_survey = max(
                    self._next_survey, time.monotonic() + _SURVEY_INTERVAL * bool(self._by_slot)
                )
        return failure

    async def _ask_sentinel(self, sentinel: Node) -> None:
        name = self._url.master_name
        if not (found := await sentinel.ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)):
            raise StoreUnavailable(f'the Sentinel, {sentinel.name}, knows no master "{name}"')
        self._by_slot = [self._node((found[0].decode(), int(found[1])))]

    async def _ask_node(self, node: Node) -> None:
        try:
            ranges: Sequence[Any] = await node.ask("CLUSTER", "SLOTS")
        except StoreUnavailable as error:
            if len(self._by_slot) > 1 or not isinstance(error.__cause__, ResponseError):
                raise
            if len(self._url.seeds) > 1:
                message = f"the URL has several hosts, but {node.name} is in no Cluster"
                raise StoreUnavailable(message, may_pass=False) from None
            self._by_slot, self._next_survey = [node], float("inf")
            return
        by_slot: list[Node | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        for first, last, *copies in ranges:
            members = [
                self._node(((host or b"").decode() or node.endpoint[0], port))
                for host, port, *_ in copies
            ]
            by_slot[first : last + 1] = members[:1] * (last + 1 - first)
            self._informants += [each for each in members if each not in self._informants]
        self._by_slot = by_slot

    def _node(self, endpoint: Endpoint) -> Node:
        if endpoint not in self._nodes:
            self._nodes[endpoint] = Node(endpoint, self._url.connection)
        return self._nodes[endpoint]

    def _informant(self, endpoint: Endpoint) -> Node:
        if not self._url.master_name:
            return self._node(endpoint)
        # A Sentinel has no databases, and a password of its own, if any.
        shared = {
            k: v for k, v in self._url.connection.items() if k not in ("db", "username", "password")
        }
        return Node(endpoint, shared | {"password": self._url.sentinel_password})
