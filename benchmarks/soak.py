"""Measures whether a worker and a server grow or slow down as sandboxes come and go."""

import contextlib
import shutil
import subprocess
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.calls import cpu_seconds
from benchmarks.figures import Figures
from rewarm import Client
from rewarm.cli import output
from rewarm.errors import FailedPrecondition
from tests.support.processes import Process, Redis, Server
from tests.support.sandboxes import NEW_RUNSC, SMALL_RESOURCES, Worker, make_rootfs

# The run has this many equal phases. The last is compared with the one that ends at 30%.
PHASES, BASELINE_PHASE = 10, 3
MAX_GROWTH = 1.1


def _cycle(client: Client, rootfs: Path, number: int) -> float:
    """Start a sandbox, read its log and stop it. Return the start's duration in milliseconds."""
    sandbox_id, spec = f"box-{number}", {"rootfs": str(rootfs), "resources": SMALL_RESOURCES}
    start = time.perf_counter()
    client.create_sandbox(sandbox_id=sandbox_id, spec=spec | {"command": ["echo", "hello"]})
    took = time.perf_counter() - start
    list(client.stream_logs(sandbox_id=sandbox_id))
    client.stop_sandbox(sandbox_id=sandbox_id, grace_period={})
    if number % 10 == 0:
        with contextlib.suppress(FailedPrecondition):
            client.create_sandbox(sandbox_id=f"bad-{number}", spec=spec | {"command": ["/absent"]})
    return took * 1000


def _run_phase(
    client: Client, rootfs: Path, numbers: range, daemons: dict[str, Process]
) -> dict[tuple[str, str], float]:
    """Run some sandboxes, and return the figures by name and unit."""
    before = {name: cpu_seconds(daemon.popen.pid) for name, daemon in daemons.items()}
    results = {("A start", "ms"): median(_cycle(client, rootfs, number) for number in numbers)}
    for name, daemon in daemons.items():
        spent = cpu_seconds(daemon.popen.pid) - before[name]
        results[f"{name}'s CPU for a sandbox", "ms"] = spent / len(numbers) * 1000
        results[f"{name}'s memory", "MiB"] = daemon.resident_bytes / 2**20
        results[f"{name}'s descriptors", "open"] = psutil.Process(daemon.popen.pid).num_fds()
    # du fails if the worker drops an ended sandbox meanwhile, but still prints the total.
    command = ["du", "-sk", daemons["The worker"].worker_dir]
    used = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
    return results | {("The worker's folder", "MiB"): int(used.split()[0]) / 1024}


def measure(figures: Figures, folder: Path, sandboxes: int) -> None:
    rootfs = make_rootfs(folder / "rootfs", shutil.which("busybox-static"))
    with contextlib.ExitStack() as cleanup:

        def started(process):
            cleanup.callback(process.stop)
            return process.start()

        redis = started(Redis(folder))
        server = started(Server(folder, redis_url=redis.url, auth=True))
        flags = "--runsc", shutil.which(NEW_RUNSC), "--allow-path", rootfs
        worker = started(
            Worker(folder / "w", server, "w", *flags, env={"REWARM_TOKEN": server.admin_token})
        )
        worker.wait_for_log('"registered"')
        client, daemons = server.client(), {"The worker": worker, "The server": server}
        length, phases, stored = sandboxes // PHASES, [], []
        for first in range(0, length * PHASES, length):
            phases.append(_run_phase(client, rootfs, range(first, first + length), daemons))
            stored.append(redis.client.info("memory")["used_memory"])
            shown = ", ".join(f"{name} {value:,.1f}" for (name, _), value in phases[-1].items())
            output.warn(f"After {first + length:,}: {shown}")
    baseline, between = (
        phases[BASELINE_PHASE - 1],
        f"{length * PHASES:,} / {length * BASELINE_PHASE:,}",
    )
    for (name, unit), last in phases[-1].items():
        figures.ratio(f"{name}: {between}", [last], [baseline[name, unit]], MAX_GROWTH, unit=unit)
    # The records of ended sandboxes are kept by design, for a day or up to 100,000.
    growth = (stored[-1] - stored[BASELINE_PHASE - 1]) / (length * (PHASES - BASELINE_PHASE))
    figures.add("Redis's growth for each sandbox", f"{growth:,.0f} bytes")
