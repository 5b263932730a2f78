"""Measures a large fleet: against a scan and etcd, under heartbeats, and at a replica's start."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median, quantiles

import grpc
import psutil

from benchmarks import etcd, fleet
from benchmarks.calls import CALLS, ROUNDS, WARM_UP, Cost, compare, server_cpu, total_cpu
from benchmarks.figures import Figures, ratio
from benchmarks.scheduling import (
    RESERVE_BATCH,
    empty_calls,
    queries,
    reserve_batches,
    reserves,
    rng,
)
from benchmarks.site import Site, site
from rewarm import compat
from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm_server.workers.liveness import LeasePolicy
from tests.support.processes import Server

SCANS, CONNECTIONS = 7, 2000
_numbers = itertools.count()


def _heartbeat(number: int) -> pb.StreamHeartbeatsRequest:
    return pb.StreamHeartbeatsRequest(worker_id=f"worker-{number}", instance_id=f"{number:020x}")


def _listed(number: int) -> pb.Worker:
    """Return a worker with runtime ids, which are ten times cheaper to scan than whole runtimes."""
    request = fleet.worker(number)
    used = request.sandboxes[0].resources
    return pb.Worker(
        worker_id=request.worker_id,
        default_runtime_id=fleet.IDS[request.default_runtime.SerializeToString()],
        restorable_runtime_ids=[
            fleet.IDS[runtime.SerializeToString()] for runtime in request.restorable_runtimes
        ],
        free={
            "cpu_millis": fleet.CORES * 1000 - used.cpu_millis,
            "memory_bytes": fleet.MEMORY - used.memory_bytes,
        },
        **{field: getattr(request, field) for field in ("pool", "labels", "address", "capacity")},
    )


def _scan(workers: Iterable[pb.Worker], runtimes: dict[str, Runtime]) -> list[str]:
    query = fleet.query(rng)
    need, wanted = Runtime.from_proto(query.runtime), query.resources
    fitting = {key for key, runtime in runtimes.items() if runtime.restores(need)}
    return [
        worker.worker_id
        for worker in workers
        if (
            worker.default_runtime_id in fitting
            or not fitting.isdisjoint(worker.restorable_runtime_ids)
        )
        and worker.free.cpu_millis >= wanted.cpu_millis
        and worker.free.memory_bytes >= wanted.memory_bytes
    ]


async def _scans(etcd_server: etcd.Etcd, workers: list[pb.Worker]) -> dict[str, list[Cost]]:
    """Measure full scans. The filter runs in this process, which stands in for the server."""
    runtimes = {
        compat.runtime_id(runtime): Runtime.from_proto(runtime) for runtime in fleet.RUNTIMES
    }
    costs = {"Scan in memory": [], "etcd range read, then a filter": []}
    for _, (name, rounds) in itertools.product(range(SCANS), costs.items()):
        cpu_before, (store, _, start) = time.process_time(), etcd_server.clocks()
        read = (
            map(pb.Worker.FromString, await etcd_server.read_workers())
            if "etcd" in name
            else workers
        )
        assert _scan(read, runtimes)
        store_after, _, end = etcd_server.clocks()
        rounds.append(
            Cost(
                (time.process_time() - cpu_before) * 1e6,
                (store_after - store) * 1e6,
                1 / (end - start),
                [(end - start) * 1e6],
            )
        )
    return costs


async def measure_queries(
    figures: Figures, large: Site, etcd_server: etcd.Etcd, listed: list[pb.Worker]
) -> None:
    cost = await compare(
        {"Empty call": (large, empty_calls), "Restore query": (large, queries())}, 1
    )
    figures.ratio(
        "Query / empty call, both with Redis",
        total_cpu(cost["Restore query"]),
        total_cpu(cost["Empty call"]),
        1.3,
    )
    scans = await _scans(etcd_server, listed)
    figures.operations(cost | scans, 1)
    query_latencies = [median(sample.latencies) for sample in cost["Restore query"]]
    for name, rounds in scans.items():
        figures.ratio(
            f"{name} / query, in time",
            [sample.latencies[0] for sample in rounds],
            query_latencies[:SCANS],
            100,
            at_least=True,
        )


async def measure_writes(
    figures: Figures, large: Site, etcd_server: etcd.Etcd, workers: int
) -> None:
    def round_of(make: Callable[[], object]) -> Callable[[], list]:
        return lambda: [make() for _ in range(CALLS)]

    registration, api = fleet.worker(0).SerializeToString(), etcd.api

    def lease() -> int:
        return rng.randrange(etcd.LEASES) + 1

    def claim():
        key = b"sandboxes/%d" % next(_numbers)
        puts = (
            {"key": key, "value": registration[:1500], "lease": lease()},
            {"key": b"turns/%d" % rng.randrange(workers)},
        )
        return api.TxnRequest(
            compare=[{"target": 1, "key": key, "create_revision": 0}],
            success=[{"request_put": put} for put in puts],
        )

    loads = {
        "Empty call": (large, empty_calls),
        "Heartbeat, streamed": (large, lambda: [_heartbeat] * CALLS),
        "etcd lease keep-alive": (
            etcd_server,
            lambda: [lambda n: api.LeaseKeepAliveRequest(id=n + 1)] * CALLS,
        ),
        "Registration": (large, round_of(lambda: fleet.worker(workers + next(_numbers)))),
        "etcd put with a lease": (
            etcd_server,
            round_of(
                lambda: api.PutRequest(
                    key=b"new/%d" % next(_numbers), value=registration, lease=lease()
                )
            ),
        ),
        "Reserve": (large, reserves(1000)),
        "etcd transaction": (etcd_server, round_of(claim)),
    }
    await large.add_snapshots(range(1000))
    cost = await compare(loads, 64)
    figures.operations(cost, 64)
    for operation, baseline, goal in (
        ("Heartbeat, streamed", "Empty call", 0.5),
        ("Heartbeat, streamed", "etcd lease keep-alive", None),
        ("Registration", "etcd put with a lease", 8),
        ("Reserve", "etcd transaction", None),
        ("Reserve", "Empty call", 4),
    ):
        figures.ratio(
            f"{operation} / {baseline} (64 calling)",
            total_cpu(cost[operation]),
            total_cpu(cost[baseline]),
            goal,
        )
    rate = median(sample.per_second for sample in cost["Reserve"])
    figures.add("Reserves a second (64 calling)", f"{rate:,.0f}", 1000, rate, at_least=True)


def _count_reservations(large: Site) -> int:
    index = "rewarm:{default/fleet}:index"
    return large.redis.client.zlexcount(index, "[reservations/", "(reservations0")


async def measure_batches(figures: Figures, large: Site) -> None:
    """Measure BatchReserve. The snapshots are those of `measure_writes`."""
    before = _count_reservations(large)
    cost = await compare(
        {"empty": (large, empty_calls), "batch": (large, reserve_batches(1000))}, 1
    )
    # A refusal does not fail its batch, and would look cheap.
    assert _count_reservations(large) - before == (WARM_UP + ROUNDS) * CALLS
    each = [cpu / RESERVE_BATCH for cpu in total_cpu(cost["batch"])]
    title = f"Reserve in a batch of {RESERVE_BATCH} / empty call (1 calling)"
    figures.ratio(title, each, total_cpu(cost["empty"]), 0.5)
    rate = median(sample.per_second for sample in cost["batch"]) * RESERVE_BATCH
    figures.add("Reserves a second, in batches", f"{rate:,.0f}", 4000, rate, at_least=True)


async def measure_heartbeats(figures: Figures, large: Site, workers: int) -> None:
    """Measure one interval in which every worker sends a heartbeat, while queries continue."""
    interval, streams = LeasePolicy(30, 300).scaled_to(workers).heartbeat_interval, 200
    before, latencies = large.clocks(), []

    async def beat(first: int) -> None:
        for number in range(first, workers, streams):
            await asyncio.sleep(before[2] + interval * number / workers - time.monotonic())
            await large.call(_heartbeat(number), first)

    beating = asyncio.gather(*map(beat, range(streams)))
    while not beating.done():
        latencies += await large.send([fleet.query(rng)], 1)
        await asyncio.sleep(0.02)
    await beating
    own, store, wall = (end - start for start, end in zip(before, large.clocks(), strict=True))
    shown = (
        f"{wall:.0f} s of {interval:.0f}; CPU: server {own / wall:.0%}, Redis {store / wall:.0%}"
    )
    figures.add(f"{workers:,} workers each beat once", shown)
    cuts = quantiles(latencies, n=100)
    figures.add("Queries meanwhile: p50, p99", f"{cuts[49] / 1000:.1f}, {cuts[98] / 1000:.1f} ms")


async def measure_connections(figures: Figures, small: Site) -> None:
    """Measure the server's memory per connection, since each real worker has its own."""
    before, options = small.resident_mib, [("grpc.use_local_subchannel_pool", True)]
    async with contextlib.AsyncExitStack() as opened:
        streams = []
        for number in range(CONNECTIONS):
            channel = await opened.enter_async_context(
                grpc.aio.insecure_channel(small.server.address, options)
            )
            path, headers = small.route(beat := _heartbeat(number % 1000))
            streams.append(channel.stream_stream(path)(metadata=headers))
            await streams[-1].write(beat.SerializeToString())
            await streams[-1].read()
        kib_each = (small.resident_mib - before) * 1024 / CONNECTIONS
    figures.add(
        f"Memory for a connection with its stream, of {CONNECTIONS:,}", f"{kib_each:.0f} KiB"
    )


def measure_start(figures: Figures, large: Site, tenth: Site) -> None:
    def start(target: Site) -> tuple[float, float]:
        began = time.monotonic()
        replica = Server(
            target.server.folder / "replica", "--lease-ttl", 86_400, redis_url=target.redis.url
        ).start()
        result = (
            (time.monotonic() - began) * 1000,
            psutil.Process(replica.popen.pid).memory_info().rss / 2**20,
        )
        replica.stop()
        return result

    many, few = zip(*((start(large), start(tenth)) for _ in range(3)), strict=True)
    for index, (what, unit) in enumerate((("start", "ms"), ("memory", "MiB"))):
        pair = ([sample[index] for sample in side] for side in (many, few))
        figures.ratio(f"A replica's {what}: large fleet / a tenth of it", *pair, 10, unit=unit)
    used = large.redis.client.info("memory")["used_memory"] / 2**20
    figures.add("Redis's memory for the large fleet", f"{used:,.0f} MiB")


async def measure_runtimes(figures: Figures, large: Site, workers: int) -> None:
    """Compare few runtimes with many. They cannot alternate, so the unit is an empty call."""

    async def in_empty_calls(runtimes: list[pb.SandboxRuntime]) -> float:
        await large.send((fleet.query(rng, among=[runtime]) for runtime in runtimes), 8)
        cost = await compare(
            {"empty": (large, empty_calls), "query": (large, queries(among=runtimes))}, 1
        )
        return ratio(server_cpu(cost["query"]), server_cpu(cost["empty"]))

    usual, many = await in_empty_calls(fleet.RUNTIMES), fleet.runtimes(builds=250)
    await large.register(fleet.worker(number, among=many) for number in range(workers))
    varied = await in_empty_calls(many)
    shown = f"{varied / usual:.2f} ({varied:.2f} / {usual:.2f} empty calls)"
    figures.add(
        f"Query: {len(many):,} distinct runtimes / {len(fleet.RUNTIMES)}", shown, 2, varied / usual
    )


async def measure(figures: Figures, folder: Path, workers: int) -> None:
    async with contextlib.AsyncExitStack() as running:
        large = await running.enter_async_context(site(folder / "large", workers))
        async with site(folder / "tenth", workers // 10) as tenth:
            measure_start(figures, large, tenth)
            await measure_connections(figures, tenth)
        await measure_heartbeats(figures, large, workers)
        async with etcd.running(folder / "etcd") as etcd_server:
            listed = [*map(_listed, range(workers))]
            await etcd_server.fill(worker.SerializeToString() for worker in listed)
            await measure_queries(figures, large, etcd_server, listed)
            del listed
            await measure_writes(figures, large, etcd_server, workers)
        await measure_batches(figures, large)
        await measure_runtimes(figures, large, workers)
