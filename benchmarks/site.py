"""A real server on a real Redis, and the CPU that calls cost them."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import grpc
import psutil
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2

from benchmarks import fleet
from rewarm import v1 as pb
from rewarm_server.fleet.runtimes import Named
from rewarm_server.snapshots import entries, stamping
from rewarm_server.snapshots.catalog import Catalog
from rewarm_server.store.redis import RedisStore
from tests.support.processes import Redis, Server

EMPTY = health_pb2.HealthCheckRequest()


class Cost(NamedTuple):
    """Microseconds of CPU for one call."""

    server: float
    redis: float
    per_second: float


def _path(request: Message) -> str:
    (service,) = request.DESCRIPTOR.file.services_by_name.values()
    method = next(each for each in service.methods if each.input_type is request.DESCRIPTOR)
    return f"/{service.full_name}/{method.name}"


def _cpu_seconds(pid: int) -> float:
    """Of all its threads. Linux's clock for a process is exact, where its tick counts are not."""
    if psutil.LINUX:
        return time.clock_gettime(~pid << 3 | 2)
    return sum(psutil.Process(pid).cpu_times()[:2])


class Site:
    def __init__(self, server: Server, redis: Redis, channel: grpc.aio.Channel) -> None:
        self.server, self.redis, self._channel = server, redis, channel
        self._headers = {role: self._issue(role) for role in (pb.ROLE_ADMIN, pb.ROLE_SCHEDULER)}

    def _issue(self, role: int) -> tuple[tuple[str, str], ...]:
        if not self.server.auth:
            return ()
        return (("authorization", f"Bearer {self.server.client().issue_token(role=role).secret}"),)

    async def register(self, workers: Iterable[pb.RegisterWorkerRequest]) -> None:
        await self.send(workers, 64, pb.ROLE_ADMIN)

    async def send(
        self, requests: Iterable[Message], callers: int, role: int = pb.ROLE_SCHEDULER
    ) -> None:
        """Any error ends the run: a refused call would be a cheap one."""
        pending = iter(requests)

        async def caller() -> None:
            for request in pending:
                call = self._channel.unary_unary(_path(request))
                headers = () if request is EMPTY else self._headers[role]
                await call(request.SerializeToString(), metadata=headers)

        await asyncio.gather(*(caller() for _ in range(callers)))

    async def cost(self, requests: Sequence[Message], callers: int) -> Cost:
        def read() -> tuple[float, float, float]:
            pids = self.server.popen.pid, self.redis.popen.pid
            return _cpu_seconds(pids[0]), _cpu_seconds(pids[1]), time.monotonic()

        before = read()
        await self.send(requests, callers)
        server, redis, wall = (end - start for start, end in zip(before, read(), strict=True))
        return Cost(server / len(requests) * 1e6, redis / len(requests) * 1e6, len(requests) / wall)

    @property
    def resident_mib(self) -> float:
        return psutil.Process(self.server.popen.pid).memory_info().rss / 2**20

    async def add_snapshots(self, numbers: range) -> None:
        """Straight into the store, through the server's own code: a million calls would be slow."""
        store = RedisStore(self.redis.url)
        catalog = Catalog(store, "default", time.time)
        for start in numbers[::20_000]:
            by_shard = defaultdict(list)
            for request in map(fleet.snapshot, range(start, min(start + 20_000, numbers.stop))):
                stamp = Named.from_proto(request.runtime)
                record = stamping.new_record(request, stamp, time.time())
                creation = entries.creation(record, stamp.runtime, 0)
                by_shard[catalog.shard(request.snapshot_id)].append(creation)
            for shard, creations in by_shard.items():
                assert all(await store.commit(shard, creations))
        await store.close()


@contextlib.asynccontextmanager
async def site(folder: Path, workers: int, *, auth: bool = True) -> AsyncIterator[Site]:
    """Its workers never send a heartbeat, and so get the longest lease."""
    async with contextlib.AsyncExitStack() as running:
        redis = Redis(folder, "--auto-aof-rewrite-percentage", "0").start()
        running.callback(redis.kill)
        server = Server(folder, "--lease-ttl", "86400", redis_url=redis.url, auth=auth).start()
        running.callback(server.stop)
        channel = await running.enter_async_context(grpc.aio.insecure_channel(server.address))
        ready = Site(server, redis, channel)
        await ready.register(map(fleet.worker, range(workers)))
        yield ready
