"""Sending calls to real processes, and what those cost them."""

import abc
import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import grpc
import psutil
from google.protobuf.message import Message

WARM_UP, ROUNDS, CALLS = 3, 21, 500
_STREAMED = ("StreamHeartbeatsRequest", "LeaseKeepAliveRequest")


class Cost(NamedTuple):
    """Of one round. Times are microseconds for one call."""

    server: float
    store: float
    per_second: float
    latencies: list[float]


def cpu_seconds(pid: int) -> float:
    """Of all its threads. Linux's clock for a process is exact, where its tick counts are not."""
    if psutil.LINUX:
        return time.clock_gettime(~pid << 3 | 2)
    return sum(psutil.Process(pid).cpu_times()[:2])


class Target(abc.ABC):
    """A server, and its store if that is another process."""

    def __init__(self, channel: grpc.aio.Channel, server_pid: int, store_pid: int = 0) -> None:
        self.channel, self._pids, self._streams = channel, (server_pid, store_pid), {}

    @abc.abstractmethod
    def route(self, request: Message) -> tuple[str, tuple[tuple[str, str], ...]]:
        """Its path, and its headers."""

    async def call(self, request: Message, caller: int = 0) -> bytes:
        """Any error ends the run: a refused call would be a cheap one."""
        path, headers = self.route(request)
        if request.DESCRIPTOR.name not in _STREAMED:
            return await self.channel.unary_unary(path)(
                request.SerializeToString(), metadata=headers
            )
        if caller not in self._streams:
            self._streams[caller] = self.channel.stream_stream(path)(metadata=headers)
        await self._streams[caller].write(request.SerializeToString())
        return await self._streams[caller].read()

    async def send(self, requests: Iterable[Message], callers: int) -> list[float]:
        pending, latencies = iter(requests), []

        async def caller(number: int) -> None:
            for given in pending:
                # A function gives each caller a request of its own, as each worker has its stream.
                request = given(number) if callable(given) else given
                start = time.perf_counter()
                await self.call(request, number)
                latencies.append((time.perf_counter() - start) * 1e6)

        await asyncio.gather(*map(caller, range(callers)))
        return latencies

    def clocks(self) -> tuple[float, float, float]:
        server, store = (cpu_seconds(pid) if pid else 0 for pid in self._pids)
        return server, store, time.monotonic()

    async def cost(self, requests: Sequence[Message], callers: int) -> Cost:
        before = self.clocks()
        latencies = await self.send(requests, callers)
        server, store, wall = (
            end - start for start, end in zip(before, self.clocks(), strict=True)
        )
        return Cost(
            server / len(requests) * 1e6,
            store / len(requests) * 1e6,
            len(requests) / wall,
            latencies,
        )


Load = tuple[Target, Callable[[], Sequence[Message]]]


async def compare(
    loads: Mapping[str, Load], callers: int, warm_up: int = WARM_UP
) -> dict[str, list[Cost]]:
    """Short rounds in which the loads take turns, so that a slow moment hits them all alike."""
    costs = {name: [] for name in loads}
    for _ in range(warm_up + ROUNDS):
        for name, (where, make) in loads.items():
            costs[name].append(await where.cost(make(), callers))
    return {name: each[warm_up:] for name, each in costs.items()}


def server(rounds: Sequence[Cost], queries_in_each: int = 1) -> list[float]:
    return [each.server / queries_in_each for each in rounds]


def with_store(rounds: Sequence[Cost]) -> list[float]:
    return [each.server + each.store for each in rounds]
