"""A real etcd, as a baseline for control planes that are built on it."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import grpc
from google.protobuf.message import Message

from benchmarks.calls import Target
from tests.support.processes import Process, free_port

api = grpc.protos("benchmarks/etcd.proto")
LEASES = 1000
_SERVICES = {"LeaseGrant": "Lease", "LeaseKeepAlive": "Lease"}


class Etcd(Target):
    def route(self, request: Message) -> tuple[str, tuple[()]]:
        method = request.DESCRIPTOR.name.removesuffix("Request")
        return f"/etcdserverpb.{_SERVICES.get(method, 'KV')}/{method}", ()

    async def fill(self, values: Iterable[bytes]) -> None:
        puts = (
            {"request_put": {"key": b"workers/%d" % n, "value": value}}
            for n, value in enumerate(values)
        )
        chunks = iter(lambda: list(itertools.islice(puts, 128)), [])
        await self.send((api.TxnRequest(success=chunk) for chunk in chunks), 4)
        await self.send((api.LeaseGrantRequest(ttl=86_400, id=n + 1) for n in range(LEASES)), 64)

    async def read_workers(self) -> list[bytes]:
        encoded = await self.call(api.RangeRequest(key=b"workers/", range_end=b"workers0"))
        return [entry.value for entry in api.RangeResponse.FromString(encoded).kvs]


@contextlib.asynccontextmanager
async def running(folder: Path) -> AsyncIterator[Etcd]:
    address, peer = (f"127.0.0.1:{free_port()}" for _ in range(2))
    flags = [f"--{kind}-client-urls=http://{address}" for kind in ("listen", "advertise")]
    flags += [f"--{kind}-peer-urls=http://{peer}" for kind in ("listen", "initial-advertise")]
    process = Process(
        ["etcd", *flags, f"--initial-cluster=default=http://{peer}"], folder, "etcd"
    ).start()
    try:
        process.wait_for_log("ready to serve client requests")
        async with grpc.aio.insecure_channel(
            address, [("grpc.max_receive_message_length", -1)]
        ) as channel:
            yield Etcd(channel, process.popen.pid)
    finally:
        process.kill()
