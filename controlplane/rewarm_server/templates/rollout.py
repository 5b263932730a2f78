"""Decides which variants a template needs, which it no longer does, and which version serves."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from copy import copy
from itertools import islice
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._values.text import quote
from rewarm._values.times import seconds
from rewarm.compat import Runtime
from rewarm.errors import FailedPrecondition
from rewarm_server.fleet.bitmaps import Slots, union
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.templates import StoreRef, Template, Variant
from rewarm_server.scheduling import variants
from rewarm_server.store.edit import Edit
from rewarm_server.templates import builds, copies, versions
from rewarm_server.v1.records_pb2 import TemplateRecord, VariantRecord

# The limit is per version, so that the serving version's variants cannot block a new version's.
MAX_VARIANTS = 256
# A variant that no worker can restore is kept this long, since its workers may be restarting.
IDLE_SECONDS = 600
# One decision considers at most this many kinds of worker. The next one takes the rest.
_MAX_KINDS = 4096
_BUILDING, _READY = pb.VARIANT_STATE_BUILDING, pb.VARIANT_STATE_READY
_WAITING = pb.VARIANT_STATE_FAILED, pb.VARIANT_STATE_PENDING


class WorkerKind(NamedTuple):
    """Workers of one kind would build the same variant."""

    store: StoreRef
    runtime: Runtime


def fewest_runtimes(runtimes: Iterable[Runtime]) -> list[Runtime]:
    """Return the fewest of these runtimes whose snapshots, together, restore on all of them.

    Those are the ones that restore no other's snapshots: the oldest CPUs. None can be left out,
    since a snapshot from any other runtime does not restore on it.
    """
    chosen: list[Runtime] = []
    for runtime in sorted(set(runtimes), key=lambda it: (len(it.cpu_features), it.id)):
        if not any(runtime.restores(older) for older in chosen):
            chosen.append(runtime)
    return chosen


def find_targets(fleet: Fleet, template: Template, version: pb.Template) -> Slots:
    """Return the workers on which a version should start warm, and which could build it."""
    workers, index = fleet.workers, fleet.runtimes
    slots = variants.find_scope(fleet, template, version) & workers.ready
    slots = slots & workers.by_capability.of(protocol.TEMPLATES) & index.with_usable_default()
    slots = slots & workers.by_capability.of(protocol.CHECKPOINTS)
    if version.spec.mounts:
        slots = slots & workers.by_capability.of(protocol.MOUNTS)
    for mount in version.spec.mounts:
        slots = slots & workers.allowing_mount(mount.source)
    if version.spec.resources.gpu_virtualized:
        slots = slots & fleet.capacity.virtual_gpus
    return slots - union(index.cold_only.values())


def check_mounts(fleet: Fleet, template: Template) -> None:
    """Raise if the pool has suitable workers, but none of them allows the template's mounts."""
    allowing = find_targets(fleet, template, pb.Template())
    for index, mount in enumerate(template.wanted.spec.mounts if allowing else ()):
        if not (allowing := allowing & fleet.workers.allowing_mount(mount.source)):
            problem = f"{quote(mount.source)} is under the --allow-path of none of its workers"
            raise FailedPrecondition("PATH_NOT_ALLOWED", f"spec.mounts[{index}]: {problem}")


def reconcile(
    fleet: Fleet, template: Template, now: float, tie_breaker: float, new_token: Callable[[], str]
) -> Edit | None:
    """Return the next change to the template, or None if it needs none."""
    record = copy(template.record)
    if _can_take_over(fleet, template):
        record.ClearField("serving")
        old = (it for it in template.variants if it.version != record.wanted.version)
        _drop_variants(record, {variant.snapshot_id for variant in old})
        return versions.put(Edit(), fleet, record, now)
    for version in template.versions:
        _drop_unused(fleet, template, version, record, now)
    if record == template.record:
        for version in template.versions:
            retried = set()
            for slots, earlier in _choose_builds(fleet, template, version, now):
                entry = builds.begin(fleet, version, slots, earlier, now, tie_breaker)
                entry.variant.snapshot_id = copies.snapshot_prefix(template.id) + new_token()
                record.variants.append(entry)
                retried.add(earlier.variant.snapshot_id)
            _drop_variants(record, retried)
    return None if record == template.record else versions.put(Edit(), fleet, record, now)


def _can_take_over(fleet: Fleet, template: Template) -> bool:
    """Return whether the wanted version starts on every ready worker where the serving one does."""
    if template.serving is template.wanted:
        return False
    if len(template.find_variants(template.wanted, _READY)) >= MAX_VARIANTS:
        return True
    new, old = (
        union(it.workers for it in variants.assign(fleet, template, version))
        for version in (template.wanted, template.serving)
    )
    targets = find_targets(fleet, template, template.wanted)
    return new.intersect(targets) and not (old & targets) - new


def _drop_unused(
    fleet: Fleet, template: Template, version: pb.Template, record: TemplateRecord, now: float
) -> None:
    """Drop the variants that others have displaced, and the failures that no longer matter."""
    assigned, scope = (
        variants.assign(fleet, template, version),
        variants.find_scope(fleet, template, version),
    )
    is_serving, dropped = any(it.workers for it in assigned), set()
    entries = {entry.variant.snapshot_id: entry for entry in record.variants}
    for variant, workers, _ in assigned:
        entry = entries[variant.snapshot_id]
        # While no variant has a worker, as in a pool that is scaled to zero, all of them stay.
        entry.idle_time = (entry.idle_time or now) if is_serving and not workers else 0
        if entry.idle_time and (
            variants.find_readers(fleet, variant, scope).workers
            or variant.is_damaged
            or fleet.runtimes.is_retired(variant.stamp.runtime)
            or now > entry.idle_time + IDLE_SECONDS
        ):
            dropped.add(variant.snapshot_id)
    uncovered = find_targets(fleet, template, version) - union(it.on_default for it in assigned)
    for variant in template.find_variants(version, *_WAITING):
        if not _of_kind(fleet, _kind_of(variant)).intersect(uncovered):
            dropped.add(variant.snapshot_id)
    _drop_variants(record, dropped)


def _choose_builds(
    fleet: Fleet, template: Template, version: pb.Template, now: float
) -> Iterator[tuple[Slots, VariantRecord]]:
    """Yield the fewest builds that give each target a variant.

    Each item is the possible builders, and the earlier attempt's record or an empty one. A build
    that is waiting for a retry covers only its own kind of worker, so that it holds up no others.
    """
    uncovered, free = find_targets(fleet, template, version), MAX_VARIANTS
    retries: dict[WorkerKind, VariantRecord] = {}
    for variant, entry in zip(template.variants, template.record.variants, strict=True):
        if variant.version != version.version:
            continue
        free -= 1
        if variant.state not in _WAITING:
            uncovered = uncovered - variants.find_readers(fleet, variant, uncovered).on_default
        elif seconds(entry.variant.retry_time) > now:
            uncovered = uncovered - _of_kind(fleet, _kind_of(variant))
        else:
            retries[_kind_of(variant)] = entry
    if free <= 0:
        uncovered = uncovered & union(_of_kind(fleet, kind) for kind in retries)
    for kind in _fewest_kinds(fleet, uncovered):
        if kind in retries:
            yield _of_kind(fleet, kind) & uncovered, retries[kind]
        elif free > 0:
            free -= 1
            yield _of_kind(fleet, kind) & uncovered, VariantRecord()


def _fewest_kinds(fleet: Fleet, slots: Slots) -> list[WorkerKind]:
    by_store = defaultdict[StoreRef, list[Runtime]](list)
    for store, runtime in islice(_iter_kinds(fleet, slots), _MAX_KINDS):
        by_store[store].append(runtime)
    return [WorkerKind(store, it) for store, own in by_store.items() for it in fewest_runtimes(own)]


def _iter_kinds(fleet: Fleet, slots: Slots) -> Iterator[WorkerKind]:
    while slots:
        worker = fleet.workers.by_slot[slots.min()]
        yield (kind := WorkerKind(StoreRef.shared_or_own(worker), worker.default_runtime))
        slots = slots - _of_kind(fleet, kind)


def _of_kind(fleet: Fleet, kind: WorkerKind) -> Slots:
    return fleet.runtimes.by_default.of(kind.runtime.id) & kind.store.find_workers(fleet.workers)


def _kind_of(variant: Variant) -> WorkerKind:
    return WorkerKind(variant.store, variant.stamp.runtime)


def _drop_variants(record: TemplateRecord, snapshot_ids: Container[str]) -> None:
    for index in reversed(range(len(record.variants))):
        if record.variants[index].variant.snapshot_id in snapshot_ids:
            del record.variants[index]
