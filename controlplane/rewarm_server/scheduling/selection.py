"""Which workers fit a query, and in what order."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._values.text import quote, some
from rewarm.compat import Runtime
from rewarm_server.fleet.bitmaps import Slots
from rewarm_server.fleet.capacity_index import gpu_model
from rewarm_server.fleet.model import Resources, SnapshotFiles, Worker
from rewarm_server.fleet.runtime_index import CompatibleWorkers
from rewarm_server.fleet.state import Fleet


class LaunchRequirements(NamedTuple):
    """The control plane itself will call the worker."""

    capabilities: Sequence[str] = ()
    """Those that the spec needs."""


class Query(NamedTuple):
    need: Runtime | None
    """None asks for a cold start."""
    resources: Resources = Resources()
    pool: str = ""
    labels: Sequence[tuple[str, str]] = ()
    excluded: Sequence[str] = ()
    holders: Sequence[str] = ()
    local_only: bool = False
    files: SnapshotFiles | None = None
    sandbox_class: str = ""
    """Of a cold start; empty for any."""
    worker_id: str = ""
    """The only worker to consider, if the caller has chosen."""
    hosting: LaunchRequirements | None = None


# One test of a query: its reason, who passes it, and how to tell of one who does not.
Filter = tuple[pb.RejectionReason.ValueType, Slots, Callable[[Worker], str]]


def compatible_workers(fleet: Fleet, query: Query) -> CompatibleWorkers:
    return (
        fleet.runtimes.warm(query.need) if query.need else fleet.runtimes.cold(query.sandbox_class)
    )


def fitting(fleet: Fleet, query: Query, reach: CompatibleWorkers) -> Slots:
    slots = fleet.workers.ready
    if query.worker_id:
        slots = slots & fleet.workers.named([query.worker_id])
    everyone = len(fleet.workers)
    for _, passing, _ in filters(fleet, query):
        if len(passing) < everyone:
            slots = slots & passing
    # Last, since two dense sets intersect several times faster than a sparse and a dense one.
    return slots & reach.workers


def readers(fleet: Fleet, query: Query, slots: Slots) -> Slots:
    """Narrow these workers to those that can read the snapshot's files, as `fitting` does."""
    for _, passing, _ in _file_filters(fleet, query):
        slots = slots & passing
    return slots


def ranked(fleet: Fleet, query: Query, slots: Slots, limit: int, chance: float) -> list[int]:
    """Holders first and failing workers last. `chance`, from 0 to 1, says where ties start."""
    tiers = [slots - fleet.failing, slots & fleet.failing] if fleet.failing else [slots]
    if query.holders:
        holders = fleet.workers.named(query.holders)
        tiers = [part for tier in tiers for part in (tier & holders, tier - holders)]
    chosen: list[int] = []
    for tier in tiers:
        if tier and len(chosen) < limit:
            start = tier.iter_equal_or_larger(tier[int(chance * len(tier))])
            chosen += islice(chain(start, tier), min(limit - len(chosen), len(tier)))
    return chosen


def filters(fleet: Fleet, query: Query) -> Iterator[Filter]:
    """What a ready worker with the right runtime has yet to pass, in the order of the reasons."""
    workers = fleet.workers
    if query.pool:
        yield (
            pb.REJECTION_REASON_SELECTOR,
            workers.by_pool.of(query.pool),
            lambda _: f'not in pool "{query.pool}"',
        )
    for label in query.labels:
        yield pb.REJECTION_REASON_SELECTOR, workers.by_label.of(label), _lacks_label(*label)
    if query.hosting:
        why = "takes no calls from the control plane: it is no rewarm-worker that runs sandboxes"
        yield pb.REJECTION_REASON_SELECTOR, workers.hosting, lambda _: why
    if query.local_only or query.files:
        yield from _file_filters(fleet, query)
    for capability in query.hosting.capabilities if query.hosting else ():
        passing = workers.by_capability.of(capability)
        yield pb.REJECTION_REASON_CAPABILITY, passing, _too_old(f"lacks {capability}")
    if query.excluded:
        others = workers.everyone - workers.named(query.excluded)
        yield pb.REJECTION_REASON_EXCLUDED, others, lambda _: "excluded by the request"
    yield from _capacity_filters(fleet, query.resources)


def _file_filters(fleet: Fleet, query: Query) -> Iterator[Filter]:
    """Test who can read the snapshot. A worker of someone else's is trusted to fetch the files."""
    workers, files, reason = fleet.workers, query.files, pb.REJECTION_REASON_NOT_HOLDER
    if query.local_only:
        local_store_id = files.store_id if files and not files.store else ""
        yield reason, workers.holding(query.holders, local_store_id), _not_holder(query.holders)
    elif files:
        passing = workers.foreign | workers.with_store(files.store, files.store_id)
        yield reason, passing, _other_store(files)
    if files:
        for folder in files.mount_roots:
            yield reason, workers.foreign | workers.allowing(folder), _not_allowed(folder)
        passing = workers.foreign | workers.by_snapshot_format.of(files.format)
        lack = f"does not read snapshots of format {files.format}"
        yield pb.REJECTION_REASON_CAPABILITY, passing, _too_old(lack)


def _not_holder(holders: Sequence[str]) -> Callable[[Worker], str]:
    return lambda worker: (
        f"the snapshot is local_only, and {worker.id} has lost the --data-dir that held it"
        if worker.id in holders
        else f"the snapshot is local_only, and held by {some(holders, 5) or 'nobody'}"
    )


def _other_store(files: SnapshotFiles) -> Callable[[Worker], str]:
    same_url = ", or is another folder at that path" if files.store_id else ""
    return lambda _: f"its --snapshot-store is not {quote(files.store)}{same_url}"


def _not_allowed(folder: str) -> Callable[[Worker], str]:
    return lambda _: f"the snapshot has a mount in {quote(folder)}, which its --allow-path lacks"


def _too_old(lack: str) -> Callable[[Worker], str]:
    return lambda _: f"{lack}; upgrade rewarm-worker"


def _capacity_filters(fleet: Fleet, wanted: Resources) -> Iterator[Filter]:
    room, reason = fleet.capacity, pb.REJECTION_REASON_NO_ROOM
    if wanted.gpu_virtualized:
        yield reason, room.virtual_gpus, lambda _: "gpu_virtualized: cannot attach virtual GPUs"
    else:
        if wanted.gpu_type:
            passing = room.by_gpu_model.of(gpu_model(wanted.gpu_type))
            yield (
                reason,
                passing,
                lambda _: f"gpu_type: has no GPUs of type {quote(wanted.gpu_type)}",
            )
        if wanted.gpu_count:
            yield (
                reason,
                room.gpu_count.at_least(wanted.gpu_count),
                _short(fleet, wanted, "gpu_count"),
            )
    if wanted.cpu_millis:
        yield (
            reason,
            room.cpu_millis.at_least(wanted.cpu_millis),
            _short(fleet, wanted, "cpu_millis"),
        )
    if wanted.memory_bytes:
        passing = room.memory_bytes.at_least(wanted.memory_bytes)
        yield reason, passing, _short(fleet, wanted, "memory_bytes")
    yield reason, room.with_free_slot, _no_slot


def _lacks_label(key: str, value: str) -> Callable[[Worker], str]:
    return lambda _: f"lacks the label {key}={quote(value)}"


def _short(fleet: Fleet, wanted: Resources, field: str) -> Callable[[Worker], str]:
    return lambda worker: (
        f"{field}: {getattr(wanted, field)} wanted, "
        f"and {worker.id} has {getattr(fleet.capacity.free(worker), field)} free"
    )


def _no_slot(worker: Worker) -> str:
    return f"max_sandboxes: no free sandbox slot; {worker.id} has {worker.max_sandboxes} in all"
