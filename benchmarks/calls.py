"""Sends calls to real processes, and measures the CPU that they use."""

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
    """The cost of one round. Times are in microseconds per call."""

    server: float
    store: float
    per_second: float
    latencies: list[float]


def cpu_seconds(pid: int) -> float:
    """Return a process's CPU time. On Linux, use its clock, since tick counts are inexact."""
    if psutil.LINUX:
        return time.clock_gettime(~pid << 3 | 2)
    return sum(psutil.Process(pid).cpu_times()[:2])


class Target(abc.ABC):
    """A server, and its store if that is another process."""

    def __init__(self, channel: grpc.aio.Channel, server_pid: int, store_pid: int = 0) -> None:
        self.channel, self._pids, self._streams = channel, (server_pid, store_pid), {}

    @abc.abstractmethod
    def route(self, request: Message) -> tuple[str, tuple[tuple[str, str], ...]]:
        """Return a request's method path and headers."""

    async def call(self, request: Message, caller: int = 0) -> bytes:
        """Send one request. An error ends the run, because a refused call would look cheap."""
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
            for item in pending:
                # A callable builds a request for each caller, since each worker has its own stream.
                request = item(number) if callable(item) else item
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
    """Measure the loads in short, alternating rounds, so that noise affects them all alike."""
    costs = {name: [] for name in loads}
    for _ in range(warm_up + ROUNDS):
        for name, (target, make) in loads.items():
            costs[name].append(await target.cost(make(), callers))
    return {name: rounds[warm_up:] for name, rounds in costs.items()}


def server_cpu(rounds: Sequence[Cost], queries_per_call: int = 1) -> list[float]:
    return [cost.server / queries_per_call for cost in rounds]


def total_cpu(rounds: Sequence[Cost]) -> list[float]:
    return [cost.server + cost.store for cost in rounds]
