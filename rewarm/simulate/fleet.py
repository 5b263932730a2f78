"""A mixed fleet of fake workers. Their digests are made up, so no real snapshot matches them."""

import asyncio
import hashlib
import random
from collections.abc import Awaitable, Callable, Iterable

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values import labels
from rewarm.client.clients import AsyncClient
from rewarm.client.registration import Registration

_X86 = "fpu sse sse2 ssse3 sse4_1 sse4_2 popcnt aes avx avx2 fma bmi1 bmi2 xsave rdrand hypervisor"
# A newer CPU's features are not a superset: Ice Lake dropped mpx, and Rome lacks erms.
_CPUS = {
    "skylake": ("amd64", f"{_X86} erms mpx avx512f avx512bw"),
    "icelake": ("amd64", f"{_X86} erms avx512f avx512bw avx512_vnni sha_ni"),
    "sapphire-rapids": ("amd64", f"{_X86} erms avx512f avx512bw avx512_vnni sha_ni amx_tile"),
    "rome": ("amd64", f"{_X86} sha_ni sse4a"),
    "graviton3": ("arm64", "fp asimd aes sha2 crc32 atomics sve"),
}
_CONCURRENT_STARTS = 200


def _digest(name: str) -> str:
    return hashlib.sha256(f"simulated {name}".encode()).hexdigest()


def _runtime(sandbox_class: str, cpu: str, build: str) -> pb.SandboxRuntime:
    architecture, features = _CPUS[cpu]
    attributes = {compat.ARCHITECTURE: architecture, compat.CPU_FEATURES: features}
    if sandbox_class == "gvisor":
        attributes |= {
            "gvisor_asset_hash": _digest(build),
            "platform": "systrap",
            "spec_version": "1",
        }
    else:
        attributes |= {"cpu_vendor": "simulated", "cpu_model": cpu, "host_kernel": "6.1"}
        attributes |= {f"{part}_digest": _digest(part) for part in ("vmm", "kernel", "rootfs")}
    return compat.build(sandbox_class, "v2", attributes, name=f"simulated {build} on {cpu}")


def build_worker(number: int, prefix: str = "sim") -> pb.RegisterWorkerRequest:
    """Build a worker, always the same for one number. The gvisor ones are mid-rollout."""
    cpu = list(_CPUS)[number % len(_CPUS)]
    kind = ("old", "upgraded", "upgraded", "microvm")[number % 4]
    if kind == "microvm":
        offered = [_runtime("microvm", cpu, "firecracker")]
    else:
        builds = ["runsc-old"] if kind == "old" else ["runsc-new", "runsc-old"]
        offered = [_runtime("gvisor", cpu, build) for build in builds]
    cores = random.Random(number).choice((8, 16, 32, 64))
    capacity = pb.Capacity(
        cpu_millis=cores * 1000, memory_bytes=cores * 4 * 2**30, max_sandboxes=100
    )
    if number % 6 == 1:
        capacity.gpu_count, capacity.gpu_type = 4, "a100"
    worker_id = f"{prefix}-{number}"
    return pb.RegisterWorkerRequest(
        worker_id=worker_id,
        default_runtime=offered[0],
        restorable_runtimes=offered[1:],
        sandbox_class=offered[0].sandbox_class,
        pool=f"{prefix}-{offered[0].sandbox_class}",
        capacity=capacity,
        address=f"{worker_id}.invalid:7412",
        labels={labels.SIMULATED: "true", labels.CPU_MODEL: cpu, "zone": "abc"[number % 3]},
    )


def build_snapshots(prefix: str = "sim") -> list[pb.CreateSnapshotRequest]:
    """Build the demo's snapshots: two that fit widely, one local, and one stranded."""
    cases = {
        "notebook": pb.CreateSnapshotRequest(runtime=_runtime("gvisor", "icelake", "runsc-old")),
        "browser": pb.CreateSnapshotRequest(runtime=_runtime("gvisor", "skylake", "runsc-new")),
        "local": pb.CreateSnapshotRequest(worker_id=f"{prefix}-1", local_only=True),
        "stranded": pb.CreateSnapshotRequest(runtime=_runtime("gvisor", "rome", "runsc-ancient")),
    }
    for name, request in cases.items():
        request.snapshot_id, request.size_bytes = f"{prefix}-{name}", 160 * 2**20
        request.labels[labels.SIMULATED] = "true"
    return list(cases.values())


async def keep_alive(
    client: AsyncClient,
    requests: Iterable[pb.RegisterWorkerRequest],
    on_registered: Callable[[], Awaitable[None]],
) -> None:
    """Run each worker's real loop until cancelled, which deregisters them."""
    registrations = [Registration(client, request) for request in requests]
    try:
        async with asyncio.TaskGroup() as group:
            for number, registration in enumerate(registrations):
                group.create_task(registration.run())
                if number >= _CONCURRENT_STARTS:
                    await registrations[number - _CONCURRENT_STARTS].registered.wait()
            for registration in registrations:
                await registration.registered.wait()
            await on_registered()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
