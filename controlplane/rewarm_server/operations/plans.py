"""Works out what a planned change would do to sandboxes, snapshots and templates."""

from collections import Counter

from rewarm import v1 as pb
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations.context import Namespace
from rewarm_server.planning import changes, coverage, retirement, sandboxes
from rewarm_server.snapshots.entries import SnapshotCounts, Storage
from rewarm_server.templates import status
from rewarm_server.time_slicing import collect_in_slices


async def plan_change(namespace: Namespace, change: pb.PlanChangeRequest) -> pb.PlanChangeResponse:
    catalog, mirror = namespace.catalog, namespace.mirror
    retires = bool(change.retire_runtime_ids)
    stamps = [counts.runtime for counts in await catalog.snapshot_counts()] if retires else []
    # Read sandboxes first: if one is checkpointed and ends meanwhile, its snapshot is counted.
    response = await sandboxes.plan(await mirror.latest(), change, stamps)
    counts = await _count_lasting(namespace, await catalog.snapshot_counts(), change)
    impacts = coverage.iter_impacts(await mirror.latest(), counts, change)
    response.MergeFrom(coverage.summarise_impacts(await collect_in_slices(impacts)))
    response.templates.extend(await _forecast_templates(mirror.view, change))
    return response


async def _count_lasting(
    namespace: Namespace, all_counts: list[SnapshotCounts], change: pb.PlanChangeRequest
) -> list[SnapshotCounts]:
    """Subtract the snapshots that will be deleted anyway: dropped variants, and after reboots."""
    fleet = namespace.mirror.view
    dropped = fleet.templates.unused.keys() - fleet.templates.owners.keys()
    temporary = (
        list((await namespace.catalog.get_requirements(dropped)).values()) if dropped else []
    )
    if not (change.remove_worker_ids or change.remove_pools):
        for counts in all_counts:
            found = await collect_in_slices(retirement.iter_rebootable(fleet, counts.runtime))
            temporary += filter(None, found)
    by_runtime = {counts.runtime: Counter(counts.by_storage) for counts in all_counts}
    for stamp, holders, local_only, files in temporary:
        storage = Storage(local_only, tuple(holders) if local_only else (), files)
        by_runtime.get(stamp.runtime, Counter())[storage] -= 1
    return [SnapshotCounts(runtime, +left) for runtime, left in by_runtime.items() if +left]


async def _forecast_templates(
    fleet: Fleet, change: pb.PlanChangeRequest
) -> list[pb.TemplateImpact]:
    removed = changes.removed_workers(fleet, change)
    dropped = changes.retired_offers(fleet, change)
    templates = list(fleet.templates.by_id.values())
    impacts = (status.forecast(fleet, template, removed, dropped) for template in templates)
    return sorted(filter(None, await collect_in_slices(impacts)), key=lambda it: it.workers_after)
