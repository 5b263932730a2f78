"""What the claims on a host add up to, and whether one more fits. No I/O."""

from collections.abc import Iterable, Mapping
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


class Capacity(NamedTuple):
    cpu_millis: int = 0
    memory_bytes: int = 0
    gpu_ids: tuple[str, ...] = ()


class ObservedSandbox(NamedTuple):
    """A sandbox of ours that exists, and has not ended."""

    launch_id: str
    claim: Claim | None
    """None if its label cannot be read."""
    remedy: str
    """The command that gets rid of it."""


@dataclass(frozen=True)
class HostUsage:
    claims: Mapping[str, Claim] = field(default_factory=dict)
    """By launch id."""
    problem: str = ""
    """Why nothing can be admitted, and how to repair that."""


def parse(text: str | bytes) -> Claim:
    claim = records.loads(Claim, text)
    resources = claim.resources
    whole = claim.launch_id and claim.sandbox_id and claim.HasField("resources")
    if not whole or min(resources.cpu_millis, resources.memory_bytes) < 0:
        raise records.Unreadable("is damaged (it lacks its ids or amounts)")
    return claim


def parse_label(label: str) -> Claim | None:
    try:
        return parse(label)
    except records.Unreadable:
        return None


def tally(intents: Iterable[Claim], observed: Iterable[ObservedSandbox]) -> HostUsage:
    """A launch counts once, whether it is intended, seen or both."""
    claims, problem = {intent.launch_id: intent for intent in intents}, ""
    for launch_id, claim, remedy in observed:
        if claim:
            claims[launch_id] = claim
        elif launch_id not in claims:
            problem = (
                f"the labels of sandbox {launch_id} are damaged or from a later Rewarm, so it "
                f"counts as the whole host; wait for it to end, or run: {remedy}"
            )
    return HostUsage(claims, problem)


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


def check_size(host: Capacity, wanted: Claim) -> None:
    """No wait would make room for it, so this needs no accounts."""
    if short := _shortage(host, wanted):
        raise FailedPrecondition("HOST_TOO_SMALL", f"it needs more than the whole host: {short}")


def admit(host: Capacity, max_sandboxes: int, wanted: Claim, usage: HostUsage) -> Claim:
    """The claim, with its GPUs chosen."""
    if usage.problem:
        raise FailedPrecondition("HOST_UNFIT", usage.problem)
    others, sandbox_id = usage.claims.values(), wanted.sandbox_id
    if any(each.sandbox_id == sandbox_id and each.scope == wanted.scope for each in others):
        raise AlreadyExists("SANDBOX_EXISTS", f'this host already runs a sandbox "{sandbox_id}"')
    _check_mounts(wanted, others)
    if max_sandboxes and sum(each.owner == wanted.owner for each in others) >= max_sandboxes:
        raise ResourceExhausted("HOST_FULL", f"the worker has its {max_sandboxes} sandboxes")
    left = free_capacity(host, usage)
    if short := _shortage(left, wanted):
        raise ResourceExhausted("HOST_FULL", f"the host has too little free: {short}")
    granted = copy(wanted)
    granted.gpu_ids[:] = left.gpu_ids[: _physical_gpus(wanted)]
    return granted


def gpu_claimants(usage: HostUsage) -> dict[str, list[Claim]]:
    """For each claimed GPU, first its owner, and then any that claim it in conflict."""
    holders: dict[str, list[Claim]] = {}
    with_gpus = (claim for claim in usage.claims.values() if claim.gpu_ids)
    for claim in sorted(with_gpus, key=age_key):
        for gpu_id in claim.gpu_ids:
            holders.setdefault(gpu_id, []).append(claim)
    return holders


def age_key(claim: Claim) -> tuple[float, str]:
    """Sorts the oldest first."""
    return seconds(claim.create_time), claim.launch_id


def _check_mounts(wanted: Claim, others: Iterable[Claim]) -> None:
    """Refuse a second writer of a path, unless its mount says that it is shared."""
    exclusive = [mount for mount in wanted.writable_mounts if not mount.shared]
    for other in others if exclusive else ():
        for ours, theirs in product(exclusive, other.writable_mounts):
            if _overlap(ours, theirs) and not (ours.has_host_locks and theirs.has_host_locks):
                # Another tenant's ids are not this one's to see.
                is_same_tenant = other.scope == wanted.scope
                name = f'sandbox "{other.sandbox_id}"' if is_same_tenant else "another sandbox"
                raise FailedPrecondition(
                    "MOUNT_IN_USE",
                    f"spec.mounts: {name} on this host can write to {quote(ours.path)}, and file "
                    "locks are not shared, so two writers would corrupt a database there; "
                    "mount it read-only, or mark the mount as shared",
                )


def _overlap(one: WritableMount, other: WritableMount) -> bool:
    first, second = PurePosixPath(one.path), PurePosixPath(other.path)
    is_nested = first.is_relative_to(second) or second.is_relative_to(first)
    return is_nested or one.file_id == other.file_id


def _physical_gpus(claim: Claim) -> int:
    return 0 if claim.resources.gpu_virtualized else claim.resources.gpu_count


def _shortage(capacity: Capacity, claim: Claim) -> str:
    wanted = claim.resources
    if wanted.cpu_millis > capacity.cpu_millis:
        amounts = format_cpus(wanted.cpu_millis), format_cpus(capacity.cpu_millis)
        return "{} CPUs wanted, of {}".format(*amounts)
    if wanted.memory_bytes > capacity.memory_bytes:
        amounts = format_bytes(wanted.memory_bytes), format_bytes(capacity.memory_bytes)
        return "{} of memory wanted, of {}".format(*amounts)
    if _physical_gpus(claim) > len(capacity.gpu_ids):
        return f"{wanted.gpu_count} GPUs wanted, of {len(capacity.gpu_ids)}"
    return ""
