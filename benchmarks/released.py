"""Measures a replica's start and memory, and `rewarm worker list`, beside those of the release."""

import contextlib
import resource
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import fleet
from benchmarks.calls import cpu_seconds
from benchmarks.figures import Figures
from benchmarks.site import LEASE, write_workers
from scripts import release
from tests.support.processes import BIN, Redis, Server
from tests.support.release import install_release

ROUNDS = 3


class Sample(NamedTuple):
    start: float
    start_cpu: float
    memory: float
    listing: float
    listing_cpu: float


_ROWS = (
    ("A replica's start", "ms", 0.5),
    ("A replica's start, in its CPU time", "ms", None),
    ("A replica's memory", "MiB", 0.6),
    ("rewarm worker list", "ms", 0.3),
    ("rewarm worker list, in both sides' CPU time", "ms", None),
)


def _cpu_seconds(server: Server) -> float:
    """Return the CPU time of the server, plus that of this process's ended children."""
    return cpu_seconds(server.popen.pid) + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _sample(programs: Path, folder: Path, redis: Redis, workers: int) -> Sample:
    # The release refuses a later format, though these workers' records are the same in both.
    for meta in redis.client.scan_iter("rewarm:*:meta"):
        redis.client.hset(meta, "format", 1)
    server = Server(folder, "--lease-ttl", LEASE, redis_url=redis.url, auth=True)
    server.command[0] = str(programs / "rewarm-server")
    began = time.monotonic()
    with contextlib.ExitStack() as running:
        running.callback(server.stop)
        server.start()
        start, start_cpu = time.monotonic() - began, cpu_seconds(server.popen.pid)
        memory = server.resident_bytes / 2**20
        command = [programs / "rewarm", "worker", "list", "--server", server.address]
        env = server.env | {"REWARM_TOKEN": server.admin_token}
        began, cpu_before = time.monotonic(), _cpu_seconds(server)
        table = subprocess.check_output(command, env=env)
        listing, listing_cpu = time.monotonic() - began, _cpu_seconds(server) - cpu_before
    assert table.count(b"\n") == workers + 1
    return Sample(start * 1000, start_cpu * 1000, memory, listing * 1000, listing_cpu * 1000)


async def measure(figures: Figures, folder: Path, workers: int) -> None:
    sides = (BIN, folder / "today"), (install_release(), folder / "released")
    with contextlib.ExitStack() as running:
        redis = Redis(folder, "--auto-aof-rewrite-percentage", "0").start()
        running.callback(redis.kill)
        await write_workers(redis, map(fleet.worker, range(workers)))
        rounds = [[_sample(*side, redis, workers) for side in sides] for _ in range(ROUNDS)]
    for index, (title, unit, goal) in enumerate(_ROWS):
        ours, theirs = ([samples[side][index] for samples in rounds] for side in (0, 1))
        figures.ratio(f"{title} / {release.VERSION}'s", ours, theirs, goal, unit=unit)
