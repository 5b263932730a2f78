"""The fleet that is measured: 200 distinct runtimes of a realistic size."""

import hashlib
import random

from rewarm import compat
from rewarm import v1 as pb

BUILDS, CPUS = 10, 20
POOL = "measured"
CORES, MEMORY = 64, 256 * 2**30
# One worker in this many has the rare label, and keeps room when the fleet is filled.
RARE = 1000
_COMMON_FEATURES = [f"feature{number}" for number in range(100)]


def runtime(build: int, cpu: int) -> pb.SandboxRuntime:
    """Four lines of CPUs, in each of which a later one has the features of the earlier ones."""
    own = [f"line{cpu % 4}step{step}" for step in range(cpu // 4 + 1)]
    attributes = {
        "architecture": "amd64",
        "cpu_features": ",".join(_COMMON_FEATURES + own),
        "gvisor_asset_hash": hashlib.sha256(str(build).encode()).hexdigest(),
        "platform": "systrap",
        "spec_version": "1",
    }
    return compat.build("gvisor", "v2", attributes, name=f"runsc {build}")


def runtimes(builds: int) -> list[pb.SandboxRuntime]:
    return [runtime(build, cpu) for build in range(builds) for cpu in range(CPUS)]


RUNTIMES = runtimes(BUILDS)
IDS = {each.SerializeToString(): compat.runtime_id(each) for each in RUNTIMES}


def worker(
    number: int, *, full: bool = False, among: list[pb.SandboxRuntime] = RUNTIMES
) -> pb.RegisterWorkerRequest:
    """It also restores the build before its own. Free room differs from worker to worker."""
    chance, builds = random.Random(number), len(among) // CPUS
    build, cpu = chance.randrange(builds), chance.randrange(CPUS)
    rare = number % RARE == 0
    if rare:
        # The newest CPU of a line, so that each query under the rare label has an answer.
        build, cpu = number // RARE % BUILDS, CPUS - 1 - number // RARE // BUILDS % 4
    share = 1 if full and not rare else chance.uniform(0, 0.8)
    taken = pb.Resources(cpu_millis=int(CORES * 1000 * share), memory_bytes=int(MEMORY * share))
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
        sandboxes=[pb.ReportedSandbox(sandbox_id=f"running-{number}", resources=taken)],
        report_sequence=1 + full,
    )


def resources(chance: random.Random) -> pb.Resources:
    cpus = chance.choice((250, 500, 1000, 2000, 4000))
    return pb.Resources(cpu_millis=cpus, memory_bytes=chance.choice((1, 2, 4, 8)) * 2**29)


def query(
    chance: random.Random, snapshots: int = 0, among: list[pb.SandboxRuntime] = RUNTIMES, **fields
) -> pb.FindRestoreCandidatesRequest:
    """By a random snapshot if there are any, or else by a random runtime."""
    if snapshots:
        fields["snapshot_id"] = snapshot(chance.randrange(snapshots)).snapshot_id
    else:
        fields["runtime"] = chance.choice(among)
    return pb.FindRestoreCandidatesRequest(resources=resources(chance), **fields)


def snapshot(number: int) -> pb.CreateSnapshotRequest:
    return pb.CreateSnapshotRequest(
        snapshot_id=f"snapshot-{number}",
        runtime=RUNTIMES[number % len(RUNTIMES)],
        holder_worker_ids=[f"worker-{number % 1000}"],
        size_bytes=160 * 2**20,
        location=f"s3://snapshots/{number}",
    )
