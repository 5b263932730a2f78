"""Describes the snapshots that this worker can read, for a reindex."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm.errors import RewarmError
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.snapshots import manifests, markers, saved_templates
from rewarm_worker.snapshots.handovers import HandoverSnapshot

ManifestStream = AsyncGenerator[calls.ManifestsResponse]

_CONCURRENT_READS = 32


async def describe_all(context: WorkerContext, request: calls.ManifestsRequest) -> ManifestStream:
    """Yield the templates, the deletion markers, and then the other complete snapshots."""
    snapshots, namespace = context.snapshots, request.namespace
    if request.include_store:
        store, url = snapshots.store, snapshots.store_url
    else:
        store, url = snapshots.local_store, ""
    if request.include_templates:
        async for response in saved_templates.describe_all(store, namespace):
            yield response
    if request.include_store:
        locations = await snapshots.list_stored(namespace)
    else:
        locations = snapshots.list_local_only(namespace)
    unfinished = await context.uploads.list_unfinished(store, namespace)
    deleted = {marked async for marked in markers.list_deleted(store, url, namespace)}
    for location in deleted if request.include_deleted else ():
        yield calls.ManifestsResponse(deleted_location=str(location))
    for location in deleted.intersection(locations):
        await snapshots.discard(location)
    kept = [location for location in locations if location not in deleted]
    async for response in _describe_finished(context, kept, unfinished):
        yield response
    # These come last, so that local-only snapshots are found while the snapshot store is down.
    if not request.include_store and (cached := await snapshots.list_cached(namespace)):
        # Only this worker's uploads matter, since it caches others' snapshots once they finish.
        own_id = context.worker_id
        unfinished = await context.uploads.list_unfinished(snapshots.store, namespace, own_id)
        async for response in _describe_finished(context, cached, unfinished):
            yield response


async def describe_one(context: WorkerContext, location: Location) -> calls.ManifestsResponse:
    """Describe a finished snapshot, or report it as deleted. Raise if its store is unreachable."""
    snapshots = context.snapshots
    is_marked = await snapshots.store_of(location).has(markers.deleted_key(location))
    if is_marked or not await snapshots.exists(location):
        return calls.ManifestsResponse(deleted_location=str(location))
    return await _describe(context, location)


async def _describe_finished(
    context: WorkerContext, locations: Sequence[Location], unfinished: set[str]
) -> ManifestStream:
    finished = [location for location in locations if str(location) not in unfinished]
    for first in range(0, len(finished), _CONCURRENT_READS):
        batch = finished[first : first + _CONCURRENT_READS]
        for response in await asyncio.gather(*(_describe(context, each) for each in batch)):
            yield response


async def _describe(context: WorkerContext, location: Location) -> calls.ManifestsResponse:
    snapshots, suspended = context.snapshots, None
    try:
        manifest = (await snapshots.read(location)).manifest
        if protocol.HANDOVER_LABEL in manifest.labels:
            suspended = await HandoverSnapshot(snapshots, location).load_suspension()
    except RewarmError as error:
        # An outage fails the whole call, so that the control plane asks again.
        if error.reason != "SNAPSHOT_DAMAGED":
            raise
        return calls.ManifestsResponse(problem=str(error))
    entry = manifests.catalogue_entry(location, manifest, snapshots.store_of(location).id)
    entry.ClearField("ttl")
    entry.runtime.CopyFrom(manifest.recipe.runtime)
    if snapshots.has_copy(location):
        entry.holder_worker_ids.append(context.worker_id)
    return calls.ManifestsResponse(
        snapshot=entry,
        create_time=manifest.create_time,
        expire_time=manifest.expire_time if manifest.HasField("expire_time") else None,
        worker_id=manifest.worker_id,
        sandbox_id=manifest.sandbox_id,
        suspended=suspended,
    )
