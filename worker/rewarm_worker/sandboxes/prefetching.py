"""Caches variants and root file systems in advance, so that a launch waits for no download."""

import secrets
from functools import partial
from pathlib import Path

import structlog

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._values.ids import ID_RULE, is_id
from rewarm.errors import InvalidArgument, RewarmError
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.handover import parse_location
from rewarm_worker.snapshots.roots import StoredRoot
from rewarm_worker.v1 import Recipe, Root

log = structlog.get_logger()

# Variants take about this much of the snapshot cache and of the image cache, at most.
_MAX_SHARE = 0.5


async def prefetch_root(context: WorkerContext, namespace: str, root: calls.RootId) -> None:
    """Cache a root file system from the snapshot store, for a launch that is about to come."""
    if not is_id(root.tree_digest):
        raise InvalidArgument.of([("root.tree_digest", ID_RULE)])
    recipe = Recipe(rootfs_digest=root.image_digest, root=Root(tree_digest=root.tree_digest))
    recipe.spec.image = root.image_digest
    stored = StoredRoot(context.snapshots.store, namespace, root.tree_digest)
    owner = secrets.token_hex(8)
    try:
        await context.images.find_tree(recipe, owner, partial(stored.download, pb.Progress()))
    finally:
        await context.images.release(owner)


async def prefetch_variants(
    context: WorkerContext, request: calls.PrefetchRequest
) -> calls.PrefetchResponse:
    """Cache the variants in order, as far as their share of the caches allows."""
    await context.snapshots.evict(request.namespace, set(request.unneeded_snapshot_ids))
    prefetcher, response = _Prefetcher(context), calls.PrefetchResponse()
    try:
        for location in map(parse_location, request.locations):
            try:
                is_fetched = await prefetcher.fetch(location)
            except RewarmError as error:
                log.warning("could not prefetch", location=str(location), error=str(error))
                is_lost = not (location.store_url or context.snapshots.has_copy(location))
                if is_lost or error.reason == "SNAPSHOT_DAMAGED":
                    response.damaged[location.snapshot_id] = str(error)
                if error.reason != "DISK_FULL":
                    continue
                is_fetched = False
            ids = response.fetched_snapshot_ids if is_fetched else response.skipped_snapshot_ids
            ids.append(location.snapshot_id)
    finally:
        await prefetcher.release()
    return response


class _Prefetcher:
    """Holds what it has fetched until it is released, so that no variant evicts an earlier one."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._owner = secrets.token_hex(8)
        self._snapshot_share = 0.0
        self._root_shares: dict[Path, float] = {}

    async def fetch(self, location: Location) -> bool:
        """Cache a variant and its root file system. Return False if there is no capacity."""
        snapshots, images = self._context.snapshots, self._context.images
        loaded = await snapshots.read(location)
        share = self._snapshot_share + snapshots.share_of(loaded)
        if max(share, sum(self._root_shares.values())) > _MAX_SHARE or self._context.disk.problem:
            return False
        self._snapshot_share = share
        await snapshots.prefetch(loaded, self._owner)
        download = partial(snapshots.fetch_root, loaded, pb.Progress())
        tree = await images.find_tree(loaded.manifest.recipe, self._owner, download)
        self._root_shares[tree] = images.share_of(tree)
        return True

    async def release(self) -> None:
        await self._context.snapshots.release(self._owner)
        await self._context.images.release(self._owner)
