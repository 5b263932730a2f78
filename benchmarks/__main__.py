"""Measure the figures of docs/benchmarks.md."""

import asyncio
import contextlib
import itertools
import random
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import cyclopts
from google.protobuf.message import Message

from benchmarks import fleet
from benchmarks.site import EMPTY, Cost, Site, site
from rewarm import v1 as pb
from rewarm.cli import output

ROUNDS, CALLS = 7, 1500
BATCH = 1000
chance = random.Random(1)
sandbox_numbers = itertools.count()

Load = tuple[Site, Callable[[], Sequence[Message]]]


def empty_calls() -> list[Message]:
    return [EMPTY] * CALLS


def queries(**fields) -> Callable[[], list[Message]]:
    return lambda: [fleet.query(chance, **fields) for _ in range(CALLS)]


def batches(**fields) -> Callable[[], list[Message]]:
    def batch() -> Message:
        asked = [fleet.query(chance, **fields) for _ in range(BATCH)]
        return pb.BatchFindRestoreCandidatesRequest(requests=asked)

    return lambda: [batch() for _ in range(5)]


def reserves(snapshots: int) -> Callable[[], list[Message]]:
    def reserve() -> Message:
        return pb.ReserveRequest(
            sandbox_id=f"sandbox-{next(sandbox_numbers)}",
            snapshot_id=fleet.snapshot(chance.randrange(snapshots)).snapshot_id,
            resources=fleet.resources(chance),
            ttl={"seconds": 86_400},
        )

    return lambda: [reserve() for _ in range(CALLS)]


async def compare(loads: Mapping[str, Load], callers: int) -> dict[str, Cost]:
    """The median of rounds in which the loads take turns, after one round of warming up."""
    costs = {name: [] for name in loads}
    for _ in range(1 + ROUNDS):
        for name, (where, make) in loads.items():
            costs[name].append(await where.cost(make(), callers))
    return {
        name: Cost(*map(statistics.median, zip(*each[1:], strict=True)))
        for name, each in costs.items()
    }


class Figures:
    def __init__(self) -> None:
        self.rows = []

    def ratio(self, what: str, cost: float, beside: float, goal: float) -> None:
        self.add(what, f"{cost:.0f} / {beside:.0f} µs = {cost / beside:.2f}", goal, cost / beside)

    def add(self, what: str, shown: str, goal: float | None = None, value: float = 0) -> None:
        verdict = "" if goal is None else f"<= {goal:g}: {'met' if value <= goal else 'MISSED'}"
        self.rows.append((what, shown, verdict))
        output.warn("  ".join(self.rows[-1]))


async def measure_queries(
    figures: Figures, small: Site, large: Site, open_: Site, callers: int
) -> None:
    loads = {
        "empty": (large, empty_calls),
        "small": (small, queries()),
        "large": (large, queries()),
        "no auth": (open_, queries()),
        "rare": (large, queries(labels={"rare": "True"})),
        "batch": (large, batches()),
    }
    cpu = {name: cost.server for name, cost in (await compare(loads, callers)).items()}
    note = f" ({callers} calling)"
    figures.ratio("Query: large fleet / small fleet" + note, cpu["large"], cpu["small"], 1.3)
    figures.ratio("Query / empty call" + note, cpu["large"], cpu["empty"], 2)
    figures.ratio("Query: with a token / --no-auth" + note, cpu["small"], cpu["no auth"], 1.1)
    figures.ratio("Query: rare label / usual" + note, cpu["rare"], cpu["large"], 2)
    figures.ratio("Batched query / empty call" + note, cpu["batch"] / BATCH, cpu["empty"], 0.2)


async def measure_snapshots(figures: Figures, few: Site, many: Site, snapshots: int) -> None:
    await few.add_snapshots(range(1000))
    await many.add_snapshots(range(snapshots))
    loads = {"few": (few, queries(snapshots=1000)), "many": (many, queries(snapshots=snapshots))}
    cost = await compare(loads, 1)
    both = {name: each.server + each.redis for name, each in cost.items()}
    figures.ratio("Query by snapshot, with Redis: many / 1,000", both["many"], both["few"], 1.1)
    cost = await compare(
        {"empty": (many, empty_calls), "batch": (many, batches(snapshots=snapshots))}, 1
    )
    what = "Batched query by snapshot / empty call (1 calling)"
    figures.ratio(what, cost["batch"].server / BATCH, cost["empty"].server, 0.2)


async def measure_reserve(figures: Figures, large: Site) -> None:
    await large.add_snapshots(range(1000))
    cost = await compare({"empty": (large, empty_calls), "reserve": (large, reserves(1000))}, 64)
    both = cost["reserve"].server + cost["reserve"].redis
    figures.ratio("Reserve, with Redis / empty call (64 calling)", both, cost["empty"].server, 4)
    figures.add("Reserves a second (64 calling)", f"{cost['reserve'].per_second:,.0f}")


async def measure_full_fleet(figures: Figures, large: Site, workers: int) -> None:
    """The two cannot take turns, so each is measured in empty calls of its own moment."""

    async def in_empty_calls() -> float:
        cost = await compare({"empty": (large, empty_calls), "query": (large, queries())}, 1)
        return cost["query"].server / cost["empty"].server

    usual = await in_empty_calls()
    await large.register(fleet.worker(number, full=True) for number in range(workers))
    full = await in_empty_calls()
    shown = f"{full:.2f} / {usual:.2f} empty calls = {full / usual:.2f}"
    figures.add("Query: fleet 99.9% full / usual (1 calling)", shown, 2, full / usual)


async def measure(folder: Path, workers: int, snapshots: int) -> Figures:
    figures = Figures()
    async with contextlib.AsyncExitStack() as running:
        small = await running.enter_async_context(site(folder / "small", 1000))
        open_ = await running.enter_async_context(site(folder / "open", 1000, auth=False))
        large = await running.enter_async_context(site(folder / "large", workers))
        memory = large.resident_mib
        figures.add(f"Server's memory with {workers:,} workers", f"{memory:.0f} MiB", 500, memory)
        for callers in (1, 64):
            await measure_queries(figures, small, large, open_, callers)
        await measure_reserve(figures, large)
        await measure_full_fleet(figures, large, workers)
        many = await running.enter_async_context(site(folder / "many", 1000))
        await measure_snapshots(figures, small, many, snapshots)
    return figures


def main(*, workers: int = 100_000, snapshots: int = 1_000_000) -> None:
    """Takes about ten minutes. Run nothing else meanwhile.

    Args:
        workers: The size of the large fleet.
        snapshots: The size of the large catalogue.
    """
    with tempfile.TemporaryDirectory() as folder:
        figures = asyncio.run(measure(Path(folder), workers, snapshots))
    output.table(("FIGURE", "MEASURED", "GOAL"), figures.rows)


if __name__ == "__main__":
    cyclopts.run(main)
