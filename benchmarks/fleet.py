"""The fleet that is measured: 200 distinct runtimes of a realistic size."""

import hashlib
import random

from rewarm import compat
from rewarm import v1 as pb

BUILDS, CPUS = 10, 20
POOL = "measured"
CORES, MEMORY = 64, 256 * 2**30
# One worker in this many has the rare label, and keeps free capacity when the fleet is full.
RARE = 1000
_COMMON_FEATURES = [f"feature{number}" for number in range(100)]


def runtime(build: int, cpu: int) -> pb.SandboxRuntime:
    """Return a runtime. There are four CPU families, and newer CPUs add features to older ones."""
    extra = [f"line{cpu % 4}step{step}" for step in range(cpu // 4 + 1)]
    attributes = {
        "architecture": "amd64",
        "cpu_features": ",".join(_COMMON_FEATURES + extra),
        "gvisor_asset_hash": hashlib.sha256(str(build).encode()).hexdigest(),
        "platform": "systrap",
        "spec_version": "1",
    }
    return compat.build("gvisor", "v2", attributes, name=f"runsc {build}")


def runtimes(builds: int) -> list[pb.SandboxRuntime]:
    return [runtime(build, cpu) for build in range(builds) for cpu in range(CPUS)]


RUNTIMES = runtimes(BUILDS)
IDS = {entry.SerializeToString(): compat.runtime_id(entry) for entry in RUNTIMES}


def worker(
    number: int, *, full: bool = False, among: list[pb.SandboxRuntime] = RUNTIMES
) -> pb.RegisterWorkerRequest:
    """Return a worker with random free capacity, which also restores the previous build."""
    rng, builds = random.Random(number), len(among) // CPUS
    build, cpu = rng.randrange(builds), rng.randrange(CPUS)
    rare = number % RARE == 0
    if rare:
        # Use a family's newest CPU, so that every query for the rare label has a candidate.
        build, cpu = number // RARE % BUILDS, CPUS - 1 - number // RARE // BUILDS % 4
    share = 1 if full and not rare else rng.uniform(0, 0.8)
    used = pb.Resources(cpu_millis=int(CORES * 1000 * share), memory_bytes=int(MEMORY * share))
    return pb.RegisterWorkerRequest(
        worker_id=f"worker-{number}",
        default_runtime=among[build * CPUS + cpu],
        restorable_runtimes=[among[(build - 1) % builds * CPUS + cpu]],
        capacity=pb.Capacity(cpu_millis=CORES * 1000, memory_bytes=MEMORY, max_sandboxes=500),
        pool=POOL,
        labels={"zone": f"zone-{number % 3}", "host": f"host-{number}", "rare": str(rare)},
        address=f"worker-{number}.invalid:7412",
        machine_id=f"host-{number}",
        instance_id=f"{number:020x}",
        sandboxes=[pb.ReportedSandbox(sandbox_id=f"running-{number}", resources=used)],
        report_sequence=1 + full,
    )


def resources(rng: random.Random) -> pb.Resources:
    cpus = rng.choice((250, 500, 1000, 2000, 4000))
    return pb.Resources(cpu_millis=cpus, memory_bytes=rng.choice((1, 2, 4, 8)) * 2**29)


def query(
    rng: random.Random, snapshots: int = 0, among: list[pb.SandboxRuntime] = RUNTIMES, **fields
) -> pb.FindRestoreCandidatesRequest:
    """Return a query for a random snapshot if there are any, or else for a random runtime."""
    if snapshots:
        fields["snapshot_id"] = snapshot(rng.randrange(snapshots)).snapshot_id
    else:
        fields["runtime"] = rng.choice(among)
    return pb.FindRestoreCandidatesRequest(resources=resources(rng), **fields)


def snapshot(number: int) -> pb.CreateSnapshotRequest:
    return pb.CreateSnapshotRequest(
        snapshot_id=f"snapshot-{number}",
        runtime=RUNTIMES[number % len(RUNTIMES)],
        holder_worker_ids=[f"worker-{number % 1000}"],
        size_bytes=160 * 2**20,
        location=f"s3://snapshots/{number}",
    )
