"""Selects the workers that fit a query, and ranks them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._values.text import format_list, quote
from rewarm.compat import Runtime
from rewarm_server.fleet import zone_capacity
from rewarm_server.fleet.bitmaps import NO_SLOTS, Slots
from rewarm_server.fleet.capacity_index import gpu_model
from rewarm_server.fleet.model import Resources, SnapshotFiles, Worker
from rewarm_server.fleet.runtime_index import CompatibleWorkers
from rewarm_server.fleet.runtimes import build_of
from rewarm_server.fleet.state import Fleet


class Query(NamedTuple):
    runtime: Runtime | None
    """This is the runtime to restore, or None for a cold start."""
    resources: Resources = Resources()
    pool: str = ""
    labels: Sequence[tuple[str, str]] = ()
    excluded: Sequence[str] = ()
    holders: Sequence[str] = ()
    local_only: bool = False
    files: SnapshotFiles | None = None
    sandbox_class: str = ""
    """This is the class for a cold start, or empty for any class."""
    worker_id: str = ""
    """If this is set, no other worker is considered."""
    is_launch: bool = False
    """The control plane will call the worker, which must be a rewarm-worker."""
    capabilities: Sequence[str] = ()
    why_excluded: str = "excluded by the request"
    held_zone_ids: tuple[str, ...] = ()
    """The sandbox already holds its virtual GPUs in these zones."""
    allow_retired: bool = False
    """The start continues earlier work, so it may use a retired runtime."""
    architecture: str = ""
    """This is the architecture for a cold start, or empty for any."""
    replaces_on: str = ""
    """The launch replaces one on this worker, so it needs no free capacity there."""
    variant_filters: Sequence["Filter"] = ()
    """For a template, these decide who can restore it, and `runtime` is None."""
    preferred: Slots = NO_SLOTS
    """These workers rank as holders do."""

    @property
    def is_restore(self) -> bool:
        return bool(self.runtime or self.variant_filters)

    def frozen(self) -> "Query":
        """Return the query in a form that can be hashed."""
        return self._replace(
            labels=tuple(self.labels),
            excluded=tuple(self.excluded),
            holders=tuple(self.holders),
            capabilities=tuple(self.capabilities),
        )


# A filter has a rejection reason, the workers that pass, and a detail for those that fail.
# A detail that is costly to format, or that names the worker, is a function of the worker.
Filter = tuple[pb.RejectionReason.ValueType, Slots, str | Callable[[Worker], str]]


def compatible_workers(fleet: Fleet, query: Query) -> CompatibleWorkers:
    index = fleet.runtimes
    return (
        index.for_restore(query.runtime)
        if query.runtime
        else index.for_cold_start(query.sandbox_class)
    )


def find_fitting(fleet: Fleet, query: Query, compatible: CompatibleWorkers) -> Slots:
    slots = fleet.workers.ready
    if query.worker_id:
        slots = slots & fleet.workers.slots_of([query.worker_id])
    fleet_size = len(fleet.workers)
    for _, passing, _ in filters(fleet, query):
        if len(passing) < fleet_size:
            slots = slots & passing
    # Do this last: dense sets intersect several times faster than a sparse and a dense one.
    return slots & compatible.workers


def filter_readers(fleet: Fleet, query: Query, slots: Slots) -> Slots:
    """Narrow these workers to those that can read the snapshot's files, as `find_fitting` does."""
    for _, passing, _ in _file_filters(fleet, query):
        slots = slots & passing
    return slots


def rank(fleet: Fleet, query: Query, slots: Slots, limit: int, tie_breaker: float) -> list[int]:
    """Rank holders first and failing workers last. `tie_breaker`, in [0, 1), rotates ties."""
    chosen: list[int] = []
    for tier in _tiers(fleet, query, slots):
        if tier:
            start = tier.iter_equal_or_larger(tier[int(tie_breaker * len(tier))])
            chosen += islice(chain(start, tier), min(limit - len(chosen), len(tier)))
        if len(chosen) == limit:
            break
    return chosen


def _tiers(fleet: Fleet, query: Query, slots: Slots) -> Iterator[Slots]:
    holders = query.preferred or (fleet.workers.slots_of(query.holders) if query.holders else None)
    for tier in (slots - fleet.failing, slots & fleet.failing) if fleet.failing else (slots,):
        if holders:
            yield tier & holders
        yield tier - holders if holders else tier


def filters(fleet: Fleet, query: Query) -> Iterator[Filter]:
    """Yield the filters that a ready, compatible worker must pass, in the order of reasons."""
    workers, selector = fleet.workers, pb.REJECTION_REASON_SELECTOR
    if query.pool:
        yield selector, workers.by_pool.of(query.pool), f'not in pool "{query.pool}"'
    for label in query.labels:
        yield selector, workers.by_label.of(label), _lacks_label(*label)
    if query.is_launch:
        detail = "takes no calls from the control plane, so Rewarm cannot run sandboxes on it"
        yield selector, workers.managed, detail
    if query.architecture or (fleet.runtimes.retirements and not query.allow_retired):
        yield from _runtime_filters(fleet, query)
    if query.local_only or query.files:
        yield from _file_filters(fleet, query)
    for capability in _list_capabilities(query):
        passing = workers.by_capability.of(capability)
        # Only a microVM's request needs MOUNTS, and an upgrade would not provide it.
        why = (
            ", as every microVM worker does"
            if capability == protocol.MOUNTS
            else "; upgrade rewarm-worker"
        )
        yield pb.REJECTION_REASON_CAPABILITY, passing, f"lacks {capability}{why}"
    yield from query.variant_filters
    if query.excluded:
        others = workers.all_slots - workers.slots_of(query.excluded)
        yield pb.REJECTION_REASON_EXCLUDED, others, query.why_excluded
    yield from _all_capacity_filters(fleet, query)


def _all_capacity_filters(fleet: Fleet, query: Query) -> Iterator[Filter]:
    """Yield the filters on a worker's free capacity, and on that of its zone at Thunder."""
    workers = fleet.workers
    capacity = _capacity_filters(fleet, query.resources)
    if query.replaces_on:
        own = workers.slots_of([query.replaces_on])
        capacity = ((reason, passing | own, why) for reason, passing, why in capacity)
    yield from capacity
    if query.resources.gpu_virtualized:
        for slots, why in zone_capacity.iter_refusals(fleet, query.resources, query.held_zone_ids):
            yield pb.REJECTION_REASON_NO_ROOM, workers.all_slots - slots, why


def _runtime_filters(fleet: Fleet, query: Query) -> Iterator[Filter]:
    index, required = fleet.runtimes, query.runtime

    def describe(worker: Worker) -> str:
        runtime = required or worker.default_runtime
        reason = index.retirements[build_of(runtime)].reason
        whose = "the snapshot's" if required else "its default"
        return f"{whose} runtime {runtime.id} is retired" + (f": {reason}" if reason else "")

    if required is None:
        yield pb.REJECTION_REASON_RETIRED, index.with_usable_default(), describe
    elif index.is_retired(required):
        yield pb.REJECTION_REASON_RETIRED, NO_SLOTS, describe
    if query.architecture:
        passing = index.with_usable_default(query.architecture)
        yield pb.REJECTION_REASON_ATTRIBUTE, passing, f"architecture: {query.architecture} wanted"


def _list_capabilities(query: Query) -> Sequence[str]:
    if query.is_launch and query.resources.gpu_virtualized:
        return [*query.capabilities, protocol.THUNDER_NODES]
    return query.capabilities


def _file_filters(fleet: Fleet, query: Query) -> Iterator[Filter]:
    """Yield the filters on access to the snapshot's files. External workers fetch their own."""
    workers, files, reason = fleet.workers, query.files, pb.REJECTION_REASON_NOT_HOLDER
    if query.local_only:
        local_store_id = files.store_id if files and not files.store else ""
        yield (
            reason,
            workers.current_holders(query.holders, local_store_id),
            _not_holder(query.holders),
        )
    elif files:
        passing = workers.unmanaged | workers.with_snapshot_store(files.store, files.store_id)
        yield reason, passing, _other_store(files)
    if files:
        for folder in files.mount_roots:
            yield reason, workers.unmanaged | workers.allowing_mount(folder), _not_allowed(folder)
        passing = workers.unmanaged | workers.by_snapshot_format.of(files.format)
        detail = f"does not read snapshots of format {files.format}; upgrade rewarm-worker"
        yield pb.REJECTION_REASON_CAPABILITY, passing, detail
        if files.has_virtual_gpus:
            passing = workers.unmanaged | fleet.capacity.virtual_gpus
            yield (
                pb.REJECTION_REASON_CAPABILITY,
                passing,
                "cannot attach the snapshot's virtual GPUs",
            )


def _not_holder(holders: Sequence[str]) -> Callable[[Worker], str]:
    return lambda worker: (
        f"the snapshot is local_only, and {worker.id} has lost the --data-dir that held it"
        if worker.id in holders
        else f"the snapshot is local_only, and held by {format_list(holders, 5) or 'nobody'}"
    )


def _other_store(files: SnapshotFiles) -> Callable[[Worker], str]:
    same_url = ", or is another folder at that path" if files.store_id else ""
    return lambda _: f"its --snapshot-store is not {quote(files.store)}{same_url}"


def _not_allowed(folder: str) -> Callable[[Worker], str]:
    return lambda _: f"the snapshot has a mount in {quote(folder)}, which its --allow-path lacks"


def _capacity_filters(fleet: Fleet, request: Resources) -> Iterator[Filter]:
    free, reason = fleet.capacity, pb.REJECTION_REASON_NO_ROOM
    if request.gpu_virtualized:
        yield reason, free.virtual_gpus, "gpu_virtualized: cannot attach virtual GPUs"
    else:
        if gpu_type := request.gpu_type:
            passing = free.by_gpu_model.of(gpu_model(gpu_type))
            yield reason, passing, lambda _: f"gpu_type: has no GPUs of type {quote(gpu_type)}"
        if request.gpu_count:
            passing = free.gpu_count.at_least(request.gpu_count)
            yield reason, passing, _insufficient(fleet, request, "gpu_count")
    if request.cpu_millis:
        passing = free.cpu_millis.at_least(request.cpu_millis)
        yield reason, passing, _insufficient(fleet, request, "cpu_millis")
    if request.memory_bytes:
        passing = free.memory_bytes.at_least(request.memory_bytes)
        yield reason, passing, _insufficient(fleet, request, "memory_bytes")
    yield reason, free.with_free_slot, _no_slot


def _lacks_label(key: str, value: str) -> Callable[[Worker], str]:
    return lambda _: f"lacks the label {key}={quote(value)}"


def _insufficient(fleet: Fleet, request: Resources, field: str) -> Callable[[Worker], str]:
    return lambda worker: (
        f"{field}: {getattr(request, field)} wanted, "
        f"and {worker.id} has {getattr(fleet.capacity.free(worker), field)} free"
    )


def _no_slot(worker: Worker) -> str:
    return f"max_sandboxes: no free sandbox slot; {worker.id} has {worker.max_sandboxes} in all"
