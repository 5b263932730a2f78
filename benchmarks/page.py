"""Measures the status page, a scrape and the CLI on a large, varied fleet."""

import asyncio
import time
from pathlib import Path
from statistics import median, quantiles

import httpx

from benchmarks import cli, fleet
from benchmarks.figures import Figures
from benchmarks.scheduling import rng
from benchmarks.site import Site, site
from rewarm import compat
from rewarm import v1 as pb

LOADS, BUILDS = 11, 250
SNAPSHOTS_OF_EACH = 4


async def _load(figures: Figures, large: Site, what: str, path: str) -> None:
    """Measure loads of a page, and the latency of a repeated query meanwhile."""
    query, times, waits = fleet.query(rng), [], []
    await large.call(query)
    async with httpx.AsyncClient(
        auth=("", large.server.admin_token), trust_env=False, timeout=600
    ) as browser:
        for _ in range(LOADS):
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


async def measure(figures: Figures, folder: Path, workers: int) -> None:
    runtimes = fleet.runtimes(BUILDS)
    async with site(folder, 0) as large:
        await large.register(fleet.worker(number, among=runtimes) for number in range(workers))
        snapshots = (
            pb.CreateSnapshotRequest(snapshot_id=f"s-{number}", runtime=runtime)
            for number, runtime in enumerate(runtimes * SNAPSHOTS_OF_EACH)
        )
        await large.send(snapshots, 64)
        # The page shows a cached count, so wait until it includes all the snapshots.
        while large.server.samples("rewarm_snapshots").get("") != len(runtimes) * SNAPSHOTS_OF_EACH:  # noqa: ASYNC110
            await asyncio.sleep(1)
        await _load(figures, large, "The status page", "/")
        focus = f"/?runtime={compat.runtime_id(runtimes[-1])}"
        await _load(figures, large, "The same, for one runtime", focus)
        await _load(figures, large, "A scrape", "/metrics")
        env = large.server.env | {"REWARM_TOKEN": large.server.admin_token}
        words = ["rewarm", "status", "--server", large.server.address]
        figures.add("rewarm status", f"{cli.seconds(words, 3, env):.1f} s")
