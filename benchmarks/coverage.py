"""Measures coverage and plans over runtimes that differ only in CPU features."""

import asyncio
import random
from pathlib import Path
from statistics import median

from benchmarks import fleet
from benchmarks.calls import cpu_seconds
from benchmarks.figures import Figures
from benchmarks.site import EMPTY, Site, site
from rewarm import compat
from rewarm import v1 as pb

ROUNDS, FEW, MANY = 7, 100, 1000


def _runtime(number: int) -> pb.SandboxRuntime:
    """Return a runtime with 100 common features, and a random subset of 40 more."""
    rng = random.Random(number)
    features = [f"feature{n}" for n in range(140) if n < 100 or rng.random() < 0.8]
    attributes = {"architecture": "amd64", "cpu_features": ",".join(features)}
    return compat.build("gvisor", "v2", attributes)


def _worker(number: int) -> pb.RegisterWorkerRequest:
    return pb.RegisterWorkerRequest(
        worker_id=f"worker-{number}", default_runtime=_runtime(number), pool=fleet.POOL
    )


async def _round(target: Site, request, number: int) -> tuple[float, float]:
    """Return the server's CPU for the call, and the longest wait of a concurrent call, in ms."""
    costs, waits = [], []
    for is_watched in (False, True):
        # A changed runtime empties the index's caches.
        changed = _worker(MANY + 2 * number + is_watched)
        changed.worker_id = "changing"
        await target.call(changed)
        before = cpu_seconds(target.server.popen.pid)
        task = asyncio.create_task(target.call(request))
        while is_watched and not task.done():
            waits += await target.send([EMPTY], 1)
        await task
        costs.append(cpu_seconds(target.server.popen.pid) - before)
    return costs[0] * 1000, max(waits) / 1000


async def measure(figures: Figures, folder: Path) -> None:
    async with site(folder / "few", 0) as few, site(folder / "many", 0) as many:
        for target, count in ((few, FEW), (many, MANY)):
            await target.register(map(_worker, range(count)))
            snapshots = (
                pb.CreateSnapshotRequest(snapshot_id=f"s-{number}", runtime=_runtime(number))
                for number in range(count)
            )
            await target.send(snapshots, 64)
        for what, request in (
            ("Coverage", pb.GetCoverageRequest()),
            ("A plan", pb.PlanChangeRequest(remove_pools=[fleet.POOL])),
        ):
            rounds = [
                (*await _round(many, request, number), *await _round(few, request, number))
                for number in range(ROUNDS)
            ]
            costs, waits, baseline, _ = zip(*rounds, strict=True)
            figures.ratio(f"{what}: {MANY:,} runtimes / {FEW}", costs, baseline, 10, unit="ms")
            figures.add(f"{what}: the longest wait of another call", f"{median(waits):,.0f} ms")
