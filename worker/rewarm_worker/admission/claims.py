"""Adds up the claims on a host, and decides whether one more fits. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import product
from pathlib import PurePosixPath
from typing import NamedTuple

from rewarm._values.text import quote
from rewarm._values.times import seconds
from rewarm._values.units import format_bytes, format_cpus
from rewarm.errors import AlreadyExists, FailedPrecondition, ResourceExhausted
from rewarm_worker.system import records
from rewarm_worker.v1 import Claim, WritableMount

# The annotation or label in which a sandbox carries its claim.
LABEL = "rewarm.claim"
# The scope that marks a standby's claim. Admission ignores these, since standbys can be evicted.
STANDBY_SCOPE = "standby"


class Capacity(NamedTuple):
    cpu_millis: int = 0
    memory_bytes: int = 0
    gpu_ids: tuple[str, ...] = ()


class ObservedSandbox(NamedTuple):
    """A live Rewarm sandbox, as a driver's inventory reports it."""

    launch_id: str
    claim: Claim | None
    """The claim in its label, or None if the label is unreadable."""
    remedy: str
    """The command that removes the sandbox."""


@dataclass(frozen=True)
class HostUsage:
    """What the sandboxes of all workers on a host have claimed."""

    claims: Mapping[str, Claim] = field(default_factory=dict)
    """The claims by launch id."""
    problem: str = ""
    """Why nothing can be admitted, and how to repair that."""
    standbys: Sequence[Claim] = ()
    """The unclaimed standbys, the oldest first. They are not in `claims`."""
    original_ids: Mapping[str, str] = field(default_factory=dict)
    """For each launch that has claimed a standby, that standby's id."""


def parse(text: str | bytes) -> Claim:
    claim = records.loads(Claim, text)
    resources = claim.resources
    is_complete = claim.launch_id and claim.sandbox_id and claim.HasField("resources")
    if not is_complete or min(resources.cpu_millis, resources.memory_bytes) < 0:
        raise records.Unreadable("is damaged (it lacks its ids or amounts)")
    return claim


def parse_label(label: str) -> Claim | None:
    try:
        return parse(label)
    except records.Unreadable:
        return None


def compute_usage(
    intents: Iterable[Claim], observed: Iterable[ObservedSandbox], claimed: Mapping[str, Claim]
) -> HostUsage:
    """Merge intents and observed sandboxes, counting a launch that is in both only once.

    `claimed` maps each claimed standby's id to its launch's claim, which replaces its label.
    """
    claims, problem = {intent.launch_id: intent for intent in intents}, ""
    original_ids = {}
    for launch_id, claim, remedy in observed:
        if later := claimed.get(launch_id):
            claims[later.launch_id], original_ids[later.launch_id] = later, launch_id
        elif claim:
            claims[launch_id] = claim
        elif launch_id not in claims:
            problem = (
                f"the labels of sandbox {launch_id} are damaged or from a later Rewarm, so it "
                f"counts as the whole host; wait for it to end, or run: {remedy}"
            )
    standbys = [claims.pop(key) for key, it in list(claims.items()) if it.scope == STANDBY_SCOPE]
    return HostUsage(claims, problem, tuple(sorted(standbys, key=age_key)), original_ids)


def free_capacity(host: Capacity, usage: HostUsage) -> Capacity:
    if usage.problem:
        return Capacity()
    cpu, memory, taken = host.cpu_millis, host.memory_bytes, set[str]()
    for claim in usage.claims.values():
        resources = claim.resources
        cpu, memory = cpu - resources.cpu_millis, memory - resources.memory_bytes
        if host.gpu_ids:
            taken.update(claim.gpu_ids)
    return Capacity(max(0, cpu), max(0, memory), tuple(g for g in host.gpu_ids if g not in taken))


def check_size(host: Capacity, request: Claim) -> None:
    """Raise HOST_TOO_SMALL if the claim would not fit even on an empty host."""
    if shortage := _describe_shortage(host, request):
        raise FailedPrecondition("HOST_TOO_SMALL", f"it needs more than the whole host: {shortage}")


def admit(
    host: Capacity,
    max_sandboxes: int,
    request: Claim,
    usage: HostUsage,
    source_launch_id: str = "",
    *,
    replaces_source: bool = False,
) -> Claim:
    """Return the claim with its GPUs assigned, or raise if the host cannot take it.

    The source of a move has the same sandbox id, and may belong to another worker on this host.
    A reboot `replaces_source`: only one of the two runs, so they share capacity and mounts.
    """
    if usage.problem:
        raise FailedPrecondition("HOST_UNFIT", usage.problem)
    if replaces_source:
        usage = HostUsage({key: it for key, it in usage.claims.items() if key != source_launch_id})
    others, sandbox_id = usage.claims.values(), request.sandbox_id
    rivals = (other for other in others if other.launch_id != source_launch_id)
    if any(other.sandbox_id == sandbox_id and other.scope == request.scope for other in rivals):
        raise AlreadyExists("SANDBOX_EXISTS", f'this host already runs a sandbox "{sandbox_id}"')
    _check_mounts(request, others)
    if max_sandboxes and sum(other.owner == request.owner for other in others) >= max_sandboxes:
        raise ResourceExhausted("HOST_FULL", f"the worker has its {max_sandboxes} sandboxes")
    free = free_capacity(host, usage)
    if shortage := _describe_shortage(free, request):
        raise ResourceExhausted("HOST_FULL", f"the host has too little free: {shortage}")
    granted = copy(request)
    granted.gpu_ids[:] = free.gpu_ids[: _count_physical_gpus(request)]
    return granted


def free_memory_for_standbys(
    host: Capacity, max_sandboxes: int, owner: str, usage: HostUsage
) -> int:
    """Return the bytes of memory that one more standby of this worker may take."""
    held = [*usage.claims.values(), *usage.standbys]
    if max_sandboxes and sum(claim.owner == owner for claim in held) >= max_sandboxes:
        return 0
    standby_bytes = sum(claim.resources.memory_bytes for claim in usage.standbys)
    return free_capacity(host, usage).memory_bytes - standby_bytes


def find_surplus(host: Capacity, max_sandboxes: int, owner: str, usage: HostUsage) -> list[str]:
    """List this worker's standbys that no longer fit on the host. Older standbys have priority."""
    free_bytes, surplus = free_capacity(host, usage).memory_bytes, []
    count = sum(claim.owner == owner for claim in usage.claims.values())
    for claim in usage.standbys:
        is_own, size = claim.owner == owner, claim.resources.memory_bytes
        if size <= free_bytes and not (is_own and 0 < max_sandboxes <= count):
            free_bytes, count = free_bytes - size, count + is_own
        elif is_own:
            surplus.append(claim.launch_id)
    return surplus


def gpu_claimants(usage: HostUsage) -> dict[str, list[Claim]]:
    """Map each claimed GPU to its claims, oldest first. The oldest claim owns the GPU."""
    claimants: dict[str, list[Claim]] = {}
    with_gpus = (claim for claim in usage.claims.values() if claim.gpu_ids)
    for claim in sorted(with_gpus, key=age_key):
        for gpu_id in claim.gpu_ids:
            claimants.setdefault(gpu_id, []).append(claim)
    return claimants


def age_key(claim: Claim) -> tuple[float, str]:
    """Return a sort key that puts the oldest claim first."""
    return seconds(claim.create_time), claim.launch_id


def _check_mounts(request: Claim, others: Iterable[Claim]) -> None:
    """Refuse a second writer of a path, unless its mount says that it is shared."""
    exclusive = [mount for mount in request.writable_mounts if not mount.shared]
    for other in others if exclusive else ():
        for mount, existing in product(exclusive, other.writable_mounts):
            if _overlap(mount, existing) and not (mount.has_host_locks and existing.has_host_locks):
                # Do not reveal another tenant's sandbox ids.
                is_same_tenant = other.scope == request.scope
                name = f'sandbox "{other.sandbox_id}"' if is_same_tenant else "another sandbox"
                raise FailedPrecondition(
                    "MOUNT_IN_USE",
                    f"spec.mounts: {name} on this host can write to {quote(mount.path)}, and file "
                    "locks are not shared, so two writers would corrupt a database there; "
                    "mount it read-only, or mark the mount as shared",
                )


def _overlap(one: WritableMount, other: WritableMount) -> bool:
    first, second = PurePosixPath(one.path), PurePosixPath(other.path)
    is_nested = first.is_relative_to(second) or second.is_relative_to(first)
    return is_nested or one.file_id == other.file_id


def _count_physical_gpus(claim: Claim) -> int:
    return 0 if claim.resources.gpu_virtualized else claim.resources.gpu_count


def _describe_shortage(capacity: Capacity, claim: Claim) -> str:
    request = claim.resources
    if request.cpu_millis > capacity.cpu_millis:
        amounts = format_cpus(request.cpu_millis), format_cpus(capacity.cpu_millis)
        return "{} CPUs wanted, of {}".format(*amounts)
    if request.memory_bytes > capacity.memory_bytes:
        amounts = format_bytes(request.memory_bytes), format_bytes(capacity.memory_bytes)
        return "{} of memory wanted, of {}".format(*amounts)
    if _count_physical_gpus(claim) > len(capacity.gpu_ids):
        return f"{request.gpu_count} GPUs wanted, of {len(capacity.gpu_ids)}"
    return ""
