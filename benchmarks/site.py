"""A real server on a real Redis."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2

from benchmarks import fleet
from benchmarks.calls import Target
from rewarm import v1 as pb
from rewarm._rpc import request_ids
from rewarm_server.access.caller import ROOT
from rewarm_server.fleet import keys
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations import reports
from rewarm_server.snapshots import entries, stamping
from rewarm_server.snapshots.catalog import Catalog
from rewarm_server.store.redis import RedisStore
from tests.support.processes import Redis
from tests.support.web import WebServer

EMPTY = health_pb2.HealthCheckRequest()
# The workers send no heartbeats.
LEASE = 86_400


async def write_workers(redis: Redis, workers: Iterable[pb.RegisterWorkerRequest]) -> None:
    """Write registrations directly with the server's code, which is much faster than calls."""
    store, empty, pending = RedisStore(redis.url), Fleet(), iter(workers)
    while requests := list(itertools.islice(pending, 250)):
        edits = (reports.on_register(empty, it, ROOT, LEASE, time.time())[0] for it in requests)
        transactions = [edit.to_transaction({}) for edit in edits]
        for transaction in transactions:
            # A worker that is already there is overwritten.
            transaction.expect.clear()
        assert all(await store.commit(keys.partition("default"), transactions))
    await store.close()


class Site(Target):
    def __init__(self, server: WebServer, redis: Redis, channel: grpc.aio.Channel) -> None:
        super().__init__(channel, server.popen.pid, redis.popen.pid)
        self.server, self.redis = server, redis
        self._scheduler = self._issue(role=pb.ROLE_SCHEDULER)
        self._worker = self._issue(role=pb.ROLE_WORKER, pool=fleet.POOL)

    def _issue(self, **grant) -> tuple[tuple[str, str], ...]:
        if not self.server.auth:
            return ()
        return (("authorization", f"Bearer {self.server.client().issue_token(**grant).secret}"),)

    def route(self, request: Message) -> tuple[str, tuple[tuple[str, str], ...]]:
        (service,) = request.DESCRIPTOR.file.services_by_name.values()
        method = next(rpc for rpc in service.methods if rpc.input_type is request.DESCRIPTOR)
        headers = self._worker if service.name == "WorkerService" else self._scheduler
        # Send a request id, as the Python client does.
        headers += ((request_ids.HEADER, request_ids.new()),)
        return f"/{service.full_name}/{method.name}", () if request is EMPTY else headers

    async def register(self, workers: Iterable[pb.RegisterWorkerRequest]) -> None:
        await write_workers(self.redis, workers)
        # A list is answered once the server has caught up with the store.
        self.server.client(timeout=300).list_workers(page_size=1)

    @property
    def resident_mib(self) -> float:
        return self.server.resident_bytes / 2**20

    async def add_snapshots(self, numbers: range) -> None:
        """Write snapshots directly with the server's code, since a million calls would be slow."""
        store = RedisStore(self.redis.url)
        catalog = Catalog(store, "default", time.time)
        for start in numbers[::20_000]:
            by_shard = defaultdict(list)
            for request in map(fleet.snapshot, range(start, min(start + 20_000, numbers.stop))):
                stamp = NamedRuntime.from_proto(request.runtime)
                record = stamping.new_record(request, stamp, time.time())
                creation = entries.build_create("default", record, stamp.runtime, 0)
                by_shard[catalog.shard(request.snapshot_id)].append(creation)
            for shard, creations in by_shard.items():
                assert all(await store.commit(shard, creations))
        await store.close()


@contextlib.asynccontextmanager
async def site(folder: Path, workers: int, *, auth: bool = True) -> AsyncIterator[Site]:
    """Start a server with registered workers."""
    async with contextlib.AsyncExitStack() as running:
        redis = Redis(folder, "--auto-aof-rewrite-percentage", "0").start()
        running.callback(redis.kill)
        server = WebServer(folder, "--lease-ttl", LEASE, redis_url=redis.url, auth=auth).start()
        running.callback(server.stop)
        channel = await running.enter_async_context(grpc.aio.insecure_channel(server.address))
        ready = Site(server, redis, channel)
        await ready.register(map(fleet.worker, range(workers)))
        yield ready
