"""Routes each command to the master of its partition: standalone, under Sentinel or in a Cluster.

redis-py's Cluster client does not fit, for two reasons. Its pipeline waits for the slowest node, so
one slow shard would stall every partition. And WAIT needs the connection that made the write.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import tenacity
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import (
    AskError,
    MovedError,
    NoScriptError,
    RedisError,
    ResponseError,
    TryAgainError,
)

from rewarm.errors import SetupError
from rewarm_server.store.base import StoreUnavailable
from rewarm_server.store.redis_node import TIMEOUT, Command, Node
from rewarm_server.store.redis_url import Endpoint, RedisUrl

# A master that was cut off does not know that it has been replaced, so we keep asking the others.
_SURVEY_INTERVAL, _SURVEY_PATIENCE = 1.0, 0.5


class Masters:
    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._nodes: dict[Endpoint, Node] = {}
        self._seeds = [*map(self._sentinel if url.master_name else self._node, url.seeds)]
        if refusal := next((each.refusal for each in self._seeds if each.refusal), ""):
            raise SetupError(refusal)
        self._informants = deque(self._seeds)
        # Empty until a survey has succeeded. Outside a Cluster, it has the one master.
        self._by_slot: list[Node | None] = []
        self._next_survey = 0.0
        self._survey: asyncio.Task[StoreUnavailable | None] | None = None

    async def run(self, tag: str, command: Command, replicas: int = 0) -> Any:
        """The reply from the master of a hash tag. Raises NoScriptError or StoreUnavailable."""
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

    async def all(self) -> list[Node]:
        await self._master("")
        return [each for each in dict.fromkeys(self._by_slot) if each]

    async def close(self) -> None:
        if self._survey:
            self._survey.cancel()
        for node in {*self._nodes.values(), *self._seeds}:
            await node.close()

    @property
    def _is_cluster(self) -> bool:
        return len(self._by_slot) > 1

    async def _run(self, tag: str, command: Command, replicas: int) -> Any:
        node = await self._master(tag)
        reply = await node.pipeline.submit((command, replicas))
        if not isinstance(reply, RedisError):
            return reply
        if isinstance(reply, MovedError):
            self._note_move(node, reply)
        # To redis-py, MOVED is a kind of ASK.
        if isinstance(reply, AskError | TryAgainError | NoScriptError):
            raise reply
        raise node.unavailable(reply)

    def _note_move(self, node: Node, moved: MovedError) -> None:
        if not self._is_cluster:
            # Its refusal to list the slots was taken for a standalone Redis's. So ask again.
            self._next_survey = 0
            raise StoreUnavailable(
                f"{node.name} is in a Cluster, but refused CLUSTER SLOTS; allow it for this user"
            )
        # The node's word is newer than any survey.
        self._by_slot[moved.slot_id] = self._node((moved.host or node.endpoint[0], moved.port))

    async def _master(self, tag: str) -> Node:
        if self._survey is None or (self._survey.done() and time.monotonic() >= self._next_survey):
            self._survey = asyncio.create_task(self._take_survey())
        if not self._by_slot and (failure := await asyncio.shield(self._survey)):
            raise failure
        if node := self._by_slot[key_slot(tag.encode()) if self._is_cluster else 0]:
            return node
        raise StoreUnavailable("Redis Cluster has no master for a slot")

    async def _take_survey(self) -> StoreUnavailable | None:
        """Asks one informant after another, until one knows."""
        failure = None
        for informant in list(self._informants):
            # Each has its turn, so that one that was cut off cannot mislead us for long.
            self._informants.rotate(-1)
            if not (failure := await self._consult(informant)):
                break
        if self._by_slot:
            self._next_survey = max(self._next_survey, time.monotonic() + _SURVEY_INTERVAL)
        return failure

    async def _consult(self, informant: Node) -> StoreUnavailable | None:
        ask = self._ask_sentinel if self._url.master_name else self._ask_node
        try:
            # A failover should not wait for a dead informant. A first contact may take its time.
            async with asyncio.timeout(_SURVEY_PATIENCE if self._by_slot else None):
                await ask(informant)
        except StoreUnavailable as error:
            return error
        except TimeoutError:
            return StoreUnavailable(f"{informant.name} did not answer")
        return None

    async def _ask_sentinel(self, sentinel: Node) -> None:
        name = self._url.master_name
        if not (found := await sentinel.ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)):
            raise StoreUnavailable(f'the Sentinel, {sentinel.name}, knows no master "{name}"')
        self._by_slot = [self._node((found[0].decode(), int(found[1])))]

    async def _ask_node(self, node: Node) -> None:
        try:
            ranges: Sequence[Any] = await node.ask("CLUSTER", "SLOTS")
        except StoreUnavailable as error:
            if self._is_cluster or not isinstance(error.__cause__, ResponseError):
                raise
            if len(self._seeds) > 1:
                message = f"the URL has several hosts, but {node.name} is in no Cluster"
                raise StoreUnavailable(message, may_pass=False) from None
            self._by_slot, self._next_survey = [node], float("inf")
            return
        if not ranges:
            # As one that has been removed from its Cluster, and left running.
            raise StoreUnavailable(f"{node.name} knows of no slots; is it part of the Cluster?")
        self._learn_slots(node, ranges)

    def _learn_slots(self, informant: Node, ranges: Sequence[Any]) -> None:
        """Slots that it does not know of stay as they were: it may only just have joined."""
        if not self._is_cluster:
            self._by_slot = [None] * REDIS_CLUSTER_HASH_SLOTS
        members = list(self._seeds)
        for first, last, *endpoints in ranges:
            master, *replicas = (
                self._node(((host or b"").decode() or informant.endpoint[0], port))
                for host, port, *_ in endpoints
            )
            self._by_slot[first : last + 1] = [master] * (last + 1 - first)
            members += master, *replicas
        # Those that have left are asked no more: their addresses may go to another Cluster.
        staying = [each for each in self._informants if each in members]
        self._informants = deque(dict.fromkeys(staying + members))

    def _node(self, endpoint: Endpoint) -> Node:
        if endpoint not in self._nodes:
            self._nodes[endpoint] = self._open(endpoint, self._url.connection)
        return self._nodes[endpoint]

    def _sentinel(self, endpoint: Endpoint) -> Node:
        """It has no databases, and a password of its own, if any."""
        connection = self._url.connection | {"password": self._url.sentinel_password}
        kept = {k: v for k, v in connection.items() if k not in ("db", "username")}
        return self._open(endpoint, kept)

    def _open(self, endpoint: Endpoint, connection: dict[str, Any]) -> Node:
        return Node(endpoint, connection, allow_plaintext=self._url.allow_plaintext)
