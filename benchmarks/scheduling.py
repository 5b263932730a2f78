"""Measures a query's cost to the server as the fleet and the catalogue change."""

import contextlib
import itertools
import random
from collections.abc import Callable
from pathlib import Path

from google.protobuf.message import Message

from benchmarks import fleet
from benchmarks.calls import CALLS, compare, server_cpu, total_cpu
from benchmarks.figures import Figures, ratio
from benchmarks.site import EMPTY, Site, site
from rewarm import v1 as pb

BATCH, RESERVE_BATCH = 1000, 100
rng = random.Random(1)
sandbox_numbers = itertools.count()


def empty_calls() -> list[Message]:
    return [EMPTY] * CALLS


def queries(**fields) -> Callable[[], list[Message]]:
    return lambda: [fleet.query(rng, **fields) for _ in range(CALLS)]


def batches(**fields) -> Callable[[], list[Message]]:
    def batch() -> Message:
        requests = [fleet.query(rng, **fields) for _ in range(BATCH)]
        return pb.BatchFindRestoreCandidatesRequest(requests=requests)

    return lambda: [batch() for _ in range(2)]


def reserves(snapshots: int) -> Callable[[], list[Message]]:
    def reserve() -> Message:
        return pb.ReserveRequest(
            sandbox_id=f"sandbox-{next(sandbox_numbers)}",
            snapshot_id=fleet.snapshot(rng.randrange(snapshots)).snapshot_id,
            resources=fleet.resources(rng),
            ttl={"seconds": 86_400},
        )

    return lambda: [reserve() for _ in range(CALLS)]


def reserve_batches(snapshots: int) -> Callable[[], list[Message]]:
    def batches_of_round() -> list[Message]:
        requests = reserves(snapshots)()
        return [
            pb.BatchReserveRequest(requests=requests[first : first + RESERVE_BATCH])
            for first in range(0, CALLS, RESERVE_BATCH)
        ]

    return batches_of_round


async def measure_queries(
    figures: Figures, small: Site, large: Site, no_auth: Site, callers: int
) -> None:
    loads = {
        "empty": (large, empty_calls),
        "small": (small, queries()),
        "large": (large, queries()),
        "no auth": (no_auth, queries()),
        "rare": (large, queries(labels={"rare": "True"})),
        "batch": (large, batches()),
    }
    cpu = {name: server_cpu(rounds) for name, rounds in (await compare(loads, callers)).items()}
    suffix = f" ({callers} calling)"
    figures.ratio("Query: large fleet / small fleet" + suffix, cpu["large"], cpu["small"], 1.3)
    goal = 1.3 if callers == 1 else 1.5
    figures.ratio("Query / empty call" + suffix, cpu["large"], cpu["empty"], goal)
    figures.ratio("Query: with a token / --no-auth" + suffix, cpu["small"], cpu["no auth"], 1.1)
    figures.ratio("Query: rare label / usual" + suffix, cpu["rare"], cpu["large"], 2)
    figures.ratio(
        "Batched query / empty call" + suffix,
        [batch_cpu / BATCH for batch_cpu in cpu["batch"]],
        cpu["empty"],
        0.2,
    )


async def measure_snapshots(figures: Figures, few: Site, many: Site, snapshots: int) -> None:
    await few.add_snapshots(range(1000))
    await many.add_snapshots(range(snapshots))
    loads = {"few": (few, queries(snapshots=1000)), "many": (many, queries(snapshots=snapshots))}
    cost = await compare(loads, 1)
    figures.ratio(
        "Query by snapshot, with Redis: many / 1,000",
        total_cpu(cost["many"]),
        total_cpu(cost["few"]),
        1.1,
    )
    cost = await compare(
        {"empty": (many, empty_calls), "batch": (many, batches(snapshots=snapshots))}, 1
    )
    title = "Batched query by snapshot / empty call (1 calling)"
    figures.ratio(title, server_cpu(cost["batch"], BATCH), server_cpu(cost["empty"]), 0.2)


async def measure_full_fleet(figures: Figures, large: Site, workers: int) -> None:
    """Compare a full fleet with the usual. They cannot alternate, so the unit is an empty call."""

    async def in_empty_calls() -> float:
        cost = await compare({"empty": (large, empty_calls), "query": (large, queries())}, 1)
        return ratio(server_cpu(cost["query"]), server_cpu(cost["empty"]))

    usual = await in_empty_calls()
    await large.register(fleet.worker(number, full=True) for number in range(workers))
    full = await in_empty_calls()
    shown = f"{full / usual:.2f} ({full:.2f} / {usual:.2f} empty calls)"
    figures.add("Query: fleet 99.9% full / usual (1 calling)", shown, 2, full / usual)


async def measure(figures: Figures, folder: Path, workers: int, snapshots: int) -> None:
    async with contextlib.AsyncExitStack() as running:
        small = await running.enter_async_context(site(folder / "small", 1000))
        no_auth = await running.enter_async_context(site(folder / "open", 1000, auth=False))
        large = await running.enter_async_context(site(folder / "large", workers))
        memory = large.resident_mib
        figures.add(f"Server's memory with {workers:,} workers", f"{memory:.0f} MiB", 500, memory)
        for callers in (1, 64):
            await measure_queries(figures, small, large, no_auth, callers)
        await measure_full_fleet(figures, large, workers)
        many = await running.enter_async_context(site(folder / "many", 1000))
        await measure_snapshots(figures, small, many, snapshots)
