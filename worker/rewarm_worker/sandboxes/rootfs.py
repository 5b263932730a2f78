"""Finds a sandbox's root file system, and records it for the sandbox's snapshots."""

import asyncio
import signal
from functools import partial
from pathlib import Path
from typing import Any

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm.errors import FailedPrecondition
from rewarm_worker import v1
from rewarm_worker.driver import RootFs
from rewarm_worker.images import trees
from rewarm_worker.images.cache import cached_digest
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.snapshots.manager import LoadedSnapshot
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.roots import StoredRoot


async def fetch_from_spec(sandbox: Sandbox, rootfs: Path | None) -> RootFs:
    """Have the driver prepare the folder `rootfs`, or else the spec's image."""
    recipe, driver = sandbox.folder.record.recipe, sandbox.context.driver
    # A recipe of format 1 has only a digest, so the user's folder must be unchanged.
    digest = recipe.rootfs_digest
    if rootfs and digest and digest != await asyncio.to_thread(trees.format_1_digest, rootfs):
        message = f"the files in {recipe.spec.rootfs} are not those that the sandbox started on"
        raise FailedPrecondition("ROOTFS_DIFFERS", message)
    root = await driver.fetch_root(sandbox.folder.path, recipe.spec, rootfs, sandbox.progress)
    if root.tree_digest:
        recipe.root.CopyFrom(_to_proto(root, root.tree_digest))
    return root


async def resolve(context: WorkerContext, request: calls.ResolveRootRequest) -> str:
    """Return the present digest of an image or a folder."""
    if not request.rootfs:
        return await context.images.resolve(request.image)
    return await asyncio.to_thread(trees.digest, find_folder(context, request.rootfs))


def find_folder(context: WorkerContext, rootfs: str) -> Path:
    path = context.allowed_paths.resolve("spec.rootfs", rootfs)
    if not path.is_dir():
        raise FailedPrecondition("PATH_NOT_FOUND", "spec.rootfs: is a file, not a folder")
    return path


async def fetch_pinned_folder(sandbox: Sandbox, digest: str) -> RootFs:
    """Return the files that a template's rootfs had when it was applied.

    They come from the folder if it is unchanged, and otherwise from an earlier variant.
    """
    context, record = sandbox.context, sandbox.folder.record
    try:
        root = await fetch_from_spec(sandbox, find_folder(context, record.recipe.spec.rootfs))
        if root.digest in ("", digest):
            return root
        problem = f"the files in {record.recipe.spec.rootfs} have changed since the template"
        error = FailedPrecondition("ROOTFS_DIFFERS", f"{problem} was applied; apply it again")
    except FailedPrecondition as unreadable:
        error = unreadable
    record.recipe.root.CopyFrom(_to_proto(RootFs(None), digest))
    stored = StoredRoot(context.snapshots.store, record.namespace, digest)
    try:
        download = partial(stored.download, sandbox.progress)
        tree = await context.images.find_tree(record.recipe, sandbox.launch_id, download)
    except FailedPrecondition as missing:
        raise (error if missing.reason == "SNAPSHOT_DAMAGED" else missing) from None
    return await fetch_from_spec(sandbox, tree)


async def fetch_from_snapshot(sandbox: Sandbox, snapshot: LoadedSnapshot) -> RootFs:
    """Return the root file system that the snapshot was taken on, downloading it if necessary."""
    recipe, root = sandbox.folder.record.recipe, sandbox.folder.record.recipe.root
    download = partial(sandbox.context.snapshots.fetch_root, snapshot, sandbox.progress)
    user: dict[str, Any] = {"uid": root.uid, "gid": root.gid}
    if root.additional_gids:
        user["additionalGids"] = list(root.additional_gids)
    return RootFs(
        path=await sandbox.context.images.find_tree(recipe, sandbox.launch_id, download),
        digest=recipe.rootfs_digest,
        command=list(root.command),
        env=dict(root.env),
        working_dir=root.working_dir,
        user=user,
        user_name=root.user_name,
        stop_signal=root.stop_signal or signal.SIGTERM,
        volumes=list(root.volumes),
        fifos=list(root.fifos),
    )


async def find_tree(sandbox: Sandbox) -> Path:
    """Return a running sandbox's cached tree, and add it to the recipe if it is not there."""
    recipe = sandbox.folder.record.recipe
    if recipe.HasField("root"):
        return await sandbox.context.images.find_tree(recipe, sandbox.launch_id, _raise_evicted)
    rootfs = Path(recipe.spec.rootfs).resolve() if recipe.spec.rootfs else None
    root = await fetch_from_spec(sandbox, rootfs)
    assert root.path
    sandbox.progress.CopyFrom(pb.Progress(step="reading the root file system"))
    recipe.root.CopyFrom(_to_proto(root, await cached_digest(root.path)))
    return root.path


async def keep_stored(sandbox: Sandbox, store: ObjectStore) -> calls.RootId:
    """Keep a running sandbox's root file system in a snapshot store, until the launch ends."""
    uploads, record = sandbox.context.uploads, sandbox.folder.record
    tree, recipe = await find_tree(sandbox), record.recipe
    await uploads.hold_root(
        store, record.namespace, recipe.root.tree_digest, tree, sandbox.folder.path
    )
    if sandbox.is_gone:
        uploads.release_holds(sandbox.launch_id)
    image_digest = recipe.rootfs_digest if recipe.spec.image else ""
    return calls.RootId(tree_digest=recipe.root.tree_digest, image_digest=image_digest)


async def _raise_evicted(tree: Path) -> None:
    message = "the sandbox's root file system has been deleted from the worker's image cache"
    raise FailedPrecondition("ROOTFS_DIFFERS", message)


def _to_proto(root: RootFs, tree_digest: str) -> v1.Root:
    return v1.Root(
        tree_digest=tree_digest,
        command=root.command,
        env=root.env,
        working_dir=root.working_dir,
        uid=root.user["uid"],
        gid=root.user["gid"],
        additional_gids=root.user.get("additionalGids"),
        user_name=root.user_name,
        stop_signal=root.stop_signal,
        volumes=root.volumes,
        fifos=root.fifos,
    )
