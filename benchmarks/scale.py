"""A large fleet: beside a scan and beside etcd, alive, and at a replica's start."""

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
from benchmarks.calls import CALLS, Cost, compare, server, with_store
from benchmarks.figures import Figures
from benchmarks.scheduling import chance, empty_calls, queries, reserves
from benchmarks.site import Site, site
from rewarm import compat
from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm_server.workers.liveness import LeasePolicy
from tests.support.processes import Server

SCANS, CONNECTIONS = 7, 2000
_numbers = itertools.count()


def _beat(number: int) -> pb.StreamHeartbeatsRequest:
    return pb.StreamHeartbeatsRequest(worker_id=f"worker-{number}", instance_id=f"{number:020x}")


def _listed(number: int) -> pb.Worker:
    """With runtime ids, which makes a scan ten times lighter than whole runtimes would."""
    given = fleet.worker(number)
    taken = given.sandboxes[0].resources
    return pb.Worker(
        worker_id=given.worker_id,
        default_runtime_id=fleet.IDS[given.default_runtime.SerializeToString()],
        restorable_runtime_ids=[
            fleet.IDS[each.SerializeToString()] for each in given.restorable_runtimes
        ],
        free={
            "cpu_millis": fleet.CORES * 1000 - taken.cpu_millis,
            "memory_bytes": fleet.MEMORY - taken.memory_bytes,
        },
        **{field: getattr(given, field) for field in ("pool", "labels", "address", "capacity")},
    )


def _scan(workers: Iterable[pb.Worker], known: dict[str, Runtime]) -> list[str]:
    query = fleet.query(chance)
    need, wanted = Runtime.from_proto(query.runtime), query.resources
    fitting = {key for key, runtime in known.items() if runtime.restores(need)}
    return [
        each.worker_id
        for each in workers
        if (
            each.default_runtime_id in fitting
            or not fitting.isdisjoint(each.restorable_runtime_ids)
        )
        and each.free.cpu_millis >= wanted.cpu_millis
        and each.free.memory_bytes >= wanted.memory_bytes
    ]


async def _scans(other: etcd.Etcd, workers: list[pb.Worker]) -> dict[str, list[Cost]]:
    """The filter runs in this process, which so stands for the server."""
    known = {compat.runtime_id(each): Runtime.from_proto(each) for each in fleet.RUNTIMES}
    costs = {"Scan in memory": [], "etcd range read, then a filter": []}
    for _, (name, rounds) in itertools.product(range(SCANS), costs.items()):
        own, (store, _, start) = time.process_time(), other.clocks()
        read = map(pb.Worker.FromString, await other.read_workers()) if "etcd" in name else workers
        assert _scan(read, known)
        store_after, _, end = other.clocks()
        rounds.append(
            Cost(
                (time.process_time() - own) * 1e6,
                (store_after - store) * 1e6,
                1 / (end - start),
                [(end - start) * 1e6],
            )
        )
    return costs


async def measure_queries(
    figures: Figures, large: Site, other: etcd.Etcd, listed: list[pb.Worker]
) -> None:
    cost = await compare(
        {"Empty call": (large, empty_calls), "Restore query": (large, queries())}, 1
    )
    figures.ratio(
        "Query / empty call, both with Redis",
        with_store(cost["Restore query"]),
        with_store(cost["Empty call"]),
        1.5,
    )
    scans = await _scans(other, listed)
    figures.operations(cost | scans, 1)
    ours = [median(each.latencies) for each in cost["Restore query"]]
    for name, rounds in scans.items():
        figures.ratio(
            f"{name} / query, in time",
            [each.latencies[0] for each in rounds],
            ours[:SCANS],
            100,
            at_least=True,
        )


async def measure_writes(figures: Figures, large: Site, other: etcd.Etcd, workers: int) -> None:
    def round_of(make: Callable[[], object]) -> Callable[[], list]:
        return lambda: [make() for _ in range(CALLS)]

    registration, api = fleet.worker(0).SerializeToString(), etcd.api

    def lease() -> int:
        return chance.randrange(etcd.LEASES) + 1

    def claim():
        key = b"sandboxes/%d" % next(_numbers)
        puts = (
            {"key": key, "value": registration[:1500], "lease": lease()},
            {"key": b"turns/%d" % chance.randrange(workers)},
        )
        return api.TxnRequest(
            compare=[{"target": 1, "key": key, "create_revision": 0}],
            success=[{"request_put": each} for each in puts],
        )

    loads = {
        "Empty call": (large, empty_calls),
        "Heartbeat, streamed": (large, lambda: [_beat] * CALLS),
        "etcd lease keep-alive": (
            other,
            lambda: [lambda n: api.LeaseKeepAliveRequest(id=n + 1)] * CALLS,
        ),
        "Registration": (large, round_of(lambda: fleet.worker(workers + next(_numbers)))),
        "etcd put with a lease": (
            other,
            round_of(
                lambda: api.PutRequest(
                    key=b"new/%d" % next(_numbers), value=registration, lease=lease()
                )
            ),
        ),
        "Reserve": (large, reserves(1000)),
        "etcd transaction": (other, round_of(claim)),
    }
    await large.add_snapshots(range(1000))
    cost = await compare(loads, 64)
    figures.operations(cost, 64)
    for ours, theirs, goal in (
        ("Heartbeat, streamed", "Empty call", 0.5),
        ("Heartbeat, streamed", "etcd lease keep-alive", None),
        ("Registration", "etcd put with a lease", None),
        ("Reserve", "etcd transaction", None),
        ("Reserve", "Empty call", 4),
    ):
        figures.ratio(
            f"{ours} / {theirs} (64 calling)",
            with_store(cost[ours]),
            with_store(cost[theirs]),
            goal,
        )
    rate = median(each.per_second for each in cost["Reserve"])
    figures.add("Reserves a second (64 calling)", f"{rate:,.0f}", 1000, rate, at_least=True)


async def measure_alive(figures: Figures, large: Site, workers: int) -> None:
    """One whole interval, in which every worker beats once, while a scheduler keeps asking."""
    interval, streams = LeasePolicy(30, 300).scaled_to(workers).heartbeat_interval, 200
    before, latencies = large.clocks(), []

    async def beat(first: int) -> None:
        for number in range(first, workers, streams):
            await asyncio.sleep(before[2] + interval * number / workers - time.monotonic())
            await large.call(_beat(number), first)

    beating = asyncio.gather(*map(beat, range(streams)))
    while not beating.done():
        latencies += await large.send([fleet.query(chance)], 1)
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
    """Real workers each have a connection of their own."""
    before, own = small.resident_mib, [("grpc.use_local_subchannel_pool", True)]
    async with contextlib.AsyncExitStack() as opened:
        streams = []
        for number in range(CONNECTIONS):
            channel = await opened.enter_async_context(
                grpc.aio.insecure_channel(small.server.address, own)
            )
            path, headers = small.route(beat := _beat(number % 1000))
            streams.append(channel.stream_stream(path)(metadata=headers))
            await streams[-1].write(beat.SerializeToString())
            await streams[-1].read()
        each = (small.resident_mib - before) * 1024 / CONNECTIONS
    figures.add(f"Memory for a connection with its stream, of {CONNECTIONS:,}", f"{each:.0f} KiB")


def measure_start(figures: Figures, large: Site, tenth: Site) -> None:
    def start(of: Site) -> tuple[float, float]:
        began = time.monotonic()
        replica = Server(
            of.server.folder / "replica", "--lease-ttl", 86_400, redis_url=of.redis.url
        ).start()
        found = (
            (time.monotonic() - began) * 1000,
            psutil.Process(replica.popen.pid).memory_info().rss / 2**20,
        )
        replica.stop()
        return found

    many, few = zip(*((start(large), start(tenth)) for _ in range(3)), strict=True)
    for index, (what, unit) in enumerate((("start", "ms"), ("memory", "MiB"))):
        pair = ([each[index] for each in side] for side in (many, few))
        figures.ratio(f"A replica's {what}: large fleet / a tenth of it", *pair, 10, unit=unit)
    used = large.redis.client.info("memory")["used_memory"] / 2**20
    figures.add("Redis's memory for the large fleet", f"{used:,.0f} MiB")


async def measure_runtimes(figures: Figures, large: Site, workers: int) -> None:
    """The two cannot take turns, so each is counted in empty calls of its own moment."""

    async def in_empty_calls(runtimes: list[pb.SandboxRuntime]) -> float:
        await large.send((fleet.query(chance, among=[each]) for each in runtimes), 8)
        cost = await compare(
            {"empty": (large, empty_calls), "query": (large, queries(among=runtimes))}, 1
        )
        return median(
            a / b for a, b in zip(server(cost["query"]), server(cost["empty"]), strict=True)
        )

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
        await measure_alive(figures, large, workers)
        async with etcd.running(folder / "etcd") as other:
            listed = [*map(_listed, range(workers))]
            await other.fill(each.SerializeToString() for each in listed)
            await measure_queries(figures, large, other, listed)
            del listed
            await measure_writes(figures, large, other, workers)
        await measure_runtimes(figures, large, workers)
