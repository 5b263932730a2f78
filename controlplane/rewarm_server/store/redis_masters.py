"""Routes each command to the master of its partition: standalone, under Sentinel or in a Cluster.

redis-py's Cluster client does not fit, for two reasons. Its pipeline waits for the slowest node, so
one slow shard would stall every partition. And WAIT needs the connection that made the write.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import (
    AskError,
    AuthenticationError,
    MovedError,
    NoPermissionError,
    NoScriptError,
    RedisError,
    ResponseError,
    TryAgainError,
)

from rewarm.errors import SetupError
from rewarm_server.store.base import StoreUnavailable
from rewarm_server.store.redis_node import TIMEOUT, Command, Node
from rewarm_server.store.redis_url import Endpoint, Login, RedisUrl, list_sentinel_logins

# A partitioned master does not know that it was replaced, so the topology is refreshed regularly.
_REFRESH_INTERVAL = 1.0
_REFRESH_TIMEOUT = 0.5


class Masters:
    def __init__(self, url: RedisUrl, sentinel_login: Login, allow_plaintext: bool) -> None:
        self._url = url
        self._sentinel_logins = list_sentinel_logins(url, sentinel_login)
        self._allow_plaintext = allow_plaintext
        self._nodes: dict[Endpoint, Node] = {}
        # Each Sentinel has a node for each login. The one that last worked is first.
        self._sentinels: dict[Endpoint, deque[Node]] = {}
        self._seeds = [*map(self._sentinel if url.master_name else self._node, url.seeds)]
        for seed in self._seeds:
            if seed.plaintext_error:
                raise SetupError(seed.plaintext_error)
        self._sources = deque(self._seeds)
        # This is empty until a refresh succeeds. Outside a Cluster, it holds only the one master.
        self._by_slot: list[Node | None] = []
        self._next_refresh = 0.0
        self._refreshing: asyncio.Task[StoreUnavailable | None] | None = None

    async def run(self, tag: str, command: Command, replicas: int = 0) -> Any:
        """Run a command on a hash tag's master. Raise NoScriptError or StoreUnavailable."""
        deadline = delay = 0.0
        while True:
            node = await self._master(tag)
            reply = await node.pipeline.submit((command, replicas))
            if not isinstance(reply, RedisError):
                return reply
            if isinstance(reply, MovedError):
                self._record_move(node, reply)
            elif not isinstance(reply, AskError | TryAgainError):
                raise reply if isinstance(reply, NoScriptError) else node.translate_error(reply)
            # The slot has moved or is moving. A script needs all of a partition's keys on one node,
            # so following an ASK would not help. Nothing was run, so it is safe to retry.
            deadline = deadline or time.monotonic() + TIMEOUT
            if time.monotonic() > deadline:
                raise StoreUnavailable("Redis Cluster is still moving a slot")
            await asyncio.sleep(delay)
            delay = min(2 * delay or 0.005, 0.1)

    async def read_many(self, reads: Sequence[tuple[str, Command]]) -> list[Any]:
        """Run each command on its hash tag's master. A task for each would double their cost."""
        if len(reads) == 1:
            return [await self.run(*reads[0])]
        routed = [(await self._master(tag), command) for tag, command in reads]
        replies = await asyncio.gather(*[node.pipeline.submit((it, 0)) for node, it in routed])
        # A read is safe to repeat, and `run` follows a moved slot or raises the error.
        return [
            await self.run(*read) if isinstance(reply, RedisError) else reply
            for read, reply in zip(reads, replies, strict=True)
        ]

    async def all(self) -> list[Node]:
        await self._master("")
        return [node for node in dict.fromkeys(self._by_slot) if node]

    async def sample_tags(self) -> dict[Node, str]:
        """Return a hash tag that each master serves."""
        masters, tags = await self.all(), dict[Node, str]()
        for tag in map("probe-{}".format, itertools.count()):
            if node := self._by_slot[self._slot(tag)]:
                tags.setdefault(node, tag)
            if len(tags) == len(masters):
                break
        return tags

    async def close(self) -> None:
        if self._refreshing:
            self._refreshing.cancel()
        for node in itertools.chain(self._nodes.values(), *self._sentinels.values()):
            await node.close()

    @property
    def is_cluster(self) -> bool:
        return len(self._by_slot) > 1

    def _slot(self, tag: str) -> int:
        return key_slot(tag.encode()) if self.is_cluster else 0

    def _record_move(self, node: Node, moved: MovedError) -> None:
        if not self.is_cluster:
            # The node refused to list its slots, and was mistaken for a standalone Redis.
            self._next_refresh = 0
            raise StoreUnavailable(
                f"{node.name} is in a Cluster, but refused CLUSTER SLOTS; allow it for this user"
            )
        # A MOVED reply is newer than the last refresh.
        self._by_slot[moved.slot_id] = self._node((moved.host or node.endpoint[0], moved.port))

    async def _master(self, tag: str) -> Node:
        task = self._refreshing
        if task is None or (task.done() and time.monotonic() >= self._next_refresh):
            task = self._refreshing = asyncio.create_task(self._refresh())
        if not self._by_slot and (failure := await asyncio.shield(task)):
            raise failure
        if node := self._by_slot[self._slot(tag)]:
            return node
        raise StoreUnavailable("Redis Cluster has no master for a slot")

    async def _refresh(self) -> StoreUnavailable | None:
        """Query the sources until one gives the topology. Return the last error if none does."""
        query = self._query_sentinel if self._url.master_name else self._query_node
        failure = None
        for source in list(self._sources):
            # Rotate, so that a partitioned node's outdated answer is soon replaced.
            self._sources.rotate(-1)
            try:
                # A failover must not wait for a dead source. The first connection may take longer.
                async with asyncio.timeout(_REFRESH_TIMEOUT if self._by_slot else None):
                    await query(source)
                failure = None
                break
            except StoreUnavailable as error:
                failure = error
            except TimeoutError:
                failure = StoreUnavailable(f"{source.name} did not answer")
        if self._by_slot:
            self._next_refresh = max(self._next_refresh, time.monotonic() + _REFRESH_INTERVAL)
        return failure

    async def _query_sentinel(self, sentinel: Node) -> None:
        name = self._url.master_name
        if not (address := await self._ask_for_master(self._sentinels[sentinel.endpoint])):
            raise StoreUnavailable(f'the Sentinel ({sentinel.name}) has no master named "{name}"')
        self._by_slot = [self._node((address[0].decode(), int(address[1])))]

    async def _ask_for_master(self, logins: deque[Node]) -> Any:
        """Ask a Sentinel for the master's address, with the first login that it accepts."""
        for _ in range(len(logins)):
            try:
                name = self._url.master_name
                return await logins[0].execute("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)
            except StoreUnavailable as error:
                if not isinstance(error.__cause__, AuthenticationError | NoPermissionError):
                    raise
                logins.rotate(-1)
        message = (
            f"wrong or missing password for the Sentinel ({logins[0].name}), or its user may not "
            "run SENTINEL GET-MASTER-ADDR-BY-NAME; check --redis-sentinel-username and "
            "--redis-sentinel-password-file"
        )
        raise StoreUnavailable(message, transient=False)

    async def _query_node(self, node: Node) -> None:
        try:
            ranges: Sequence[Any] = await node.execute("CLUSTER", "SLOTS")
        except StoreUnavailable as error:
            if self.is_cluster or not isinstance(error.__cause__, ResponseError):
                raise
            if len(self._seeds) > 1:
                message = f"the URL has several hosts, but {node.name} is not in a Cluster"
                raise StoreUnavailable(message, transient=False) from None
            self._by_slot = [node]
            self._next_refresh = float("inf")
            return
        if not ranges:
            # This happens when a node is removed from its Cluster and left running.
            raise StoreUnavailable(f"{node.name} lists no slots; is it part of the Cluster?")
        self._update_slots(node, ranges)

    def _update_slots(self, source: Node, ranges: Sequence[Any]) -> None:
        """Update the listed slots. Keep the others, since the source may only just have joined."""
        if not self.is_cluster:
            self._by_slot = [None] * REDIS_CLUSTER_HASH_SLOTS
        members = list(self._seeds)
        for first, last, *endpoints in ranges:
            master, *replicas = (
                self._node(((host or b"").decode() or source.endpoint[0], port))
                for host, port, *_ in endpoints
            )
            self._by_slot[first : last + 1] = [master] * (last + 1 - first)
            members += master, *replicas
        # Drop the nodes that have left, because another Cluster may reuse their addresses.
        staying = [node for node in self._sources if node in members]
        self._sources = deque(dict.fromkeys(staying + members))

    def _node(self, endpoint: Endpoint) -> Node:
        if endpoint not in self._nodes:
            self._nodes[endpoint] = Node(endpoint, self._url.connection, self._allow_plaintext)
        return self._nodes[endpoint]

    def _sentinel(self, endpoint: Endpoint) -> Node:
        """Create a Sentinel's nodes, and return the first. A Sentinel has no databases."""
        options = {key: value for key, value in self._url.connection.items() if key != "db"}
        self._sentinels[endpoint] = deque(
            Node(endpoint, options | login._asdict(), self._allow_plaintext)
            for login in self._sentinel_logins
        )
        return self._sentinels[endpoint][0]
