"""Measures the status page, a scrape and the CLI on a large, varied fleet."""

import asyncio
import time
from itertools import chain, islice
from pathlib import Path
from statistics import median, quantiles

import httpx

from benchmarks import cli, fleet, suspended
from benchmarks.figures import Figures
from benchmarks.scheduling import rng
from benchmarks.site import Site, site
from benchmarks.templates import built_template
from rewarm import compat
from rewarm import v1 as pb
from rewarm_server.fleet import history, keys
from rewarm_server.store.base import FORMAT, Transaction
from rewarm_server.store.edit import Edit
from rewarm_server.store.redis import RedisStore
from rewarm_server.templates.rollout import fewest_runtimes

LOADS, BUILDS = 11, 250
SNAPSHOTS_OF_EACH = 4
SUSPENDED, TEMPLATES = 50_000, 10


async def _load(figures: Figures, large: Site, what: str, path: str, loads: int = LOADS) -> None:
    """Measure loads of a page, and the latency of a repeated query meanwhile."""
    query, times, waits = fleet.query(rng), [], []
    await large.call(query)
    async with httpx.AsyncClient(
        auth=("", large.server.admin_token), trust_env=False, timeout=600
    ) as browser:
        for _ in range(loads):
            start = time.monotonic()
            loading = asyncio.create_task(browser.get(large.server.url + path))
            while not loading.done():
                waits += await large.send([query], 1)
                await asyncio.sleep(0.005)
            times.append(time.monotonic() - start)
            size = len(loading.result().raise_for_status().content)
    p99 = quantiles(waits, n=100, method="inclusive")[98]
    figures.add(
        what,
        f"{median(times) * 1000:,.0f} ms, {size / 1024:,.0f} KiB; "
        f"queries meanwhile: p99 {p99 / 1000:,.0f} ms, at worst {max(waits) / 1000:,.0f}",
    )


def _event(number: int) -> Transaction:
    kinds, edit = pb.EventKind.values()[1:], Edit()
    event = pb.Event(kind=kinds[number % len(kinds)], detail="it had been suspended on a worker")
    event.worker_id, event.sandbox_id = f"worker-{number}", f"sandbox-{number:012x}"
    history.record(edit, time.time(), event)
    return Transaction(writes=edit.to_transaction({}).writes)


async def _fill_lists(large: Site) -> None:
    """Add suspended sandboxes, a full history of events, and templates."""
    events = map(_event, range(history.EVENTS_PER_KIND * len(pb.EventKind.values()[1:])))
    pending = chain(map(suspended.build_record, range(SUSPENDED)), events)
    store = RedisStore(large.redis.url)
    while batch := list(islice(pending, 1000)):
        assert all(await store.commit(keys.partition("default"), batch))
    await store.close()
    covering = fewest_runtimes(map(compat.Runtime.from_proto, fleet.RUNTIMES))
    records = [built_template(f"template-{number}", covering) for number in range(TEMPLATES)]
    large.server.client(timeout=300).import_store(
        records={"format": FORMAT, "namespace": "default", "records": records}
    )


async def measure(figures: Figures, folder: Path, workers: int) -> None:
    runtimes = fleet.runtimes(BUILDS)
    async with site(folder, 0) as large:
        await large.register(fleet.worker(number, among=runtimes) for number in range(workers))
        snapshots = (
            pb.CreateSnapshotRequest(snapshot_id=f"s-{number}", runtime=runtime)
            for number, runtime in enumerate(runtimes * SNAPSHOTS_OF_EACH)
        )
        await large.send(snapshots, 64)
        await _fill_lists(large)
        # The page shows a cached count, so wait until it includes all the snapshots.
        while large.server.samples("rewarm_snapshots").get("") != len(runtimes) * SNAPSHOTS_OF_EACH:  # noqa: ASYNC110
            await asyncio.sleep(1)
        runtime_id = compat.runtime_id(runtimes[-1])
        for what, path in (
            ("The overview", "/"),
            ("The same, for one runtime", f"/?runtime={runtime_id}"),
            ("Workers", "/workers"),
            ("The same, with a filter that matches none", "/workers?state=lost"),
            ("One worker", "/worker?id=worker-1"),
            ("Sandboxes", "/sandboxes"),
            ("The same, with a filter that matches none", "/sandboxes?state=failed"),
            ("One sandbox", f"/sandbox?id=sandbox-{1:012x}"),
            ("Templates", "/templates"),
            ("Events", "/events"),
            ("A scrape", "/metrics"),
        ):
            await _load(figures, large, what, path)
        for what, query in (
            ("a worker", "worker=worker-1"),
            ("a runtime", f"runtime={runtime_id}"),
            ("every worker", f"pool={fleet.POOL}"),
        ):
            await _load(figures, large, f"What if I remove {what}", f"/plan?{query}", loads=3)
        env = large.server.env | {"REWARM_TOKEN": large.server.admin_token}
        words = ["rewarm", "status", "--server", large.server.address]
        figures.add("rewarm status", f"{cli.seconds(words, 3, env):.1f} s")
        large.server.client(timeout=300).drain_worker(pool=fleet.POOL, evacuate=True)
        await _load(figures, large, "An evacuation of every worker", "/evacuations")
