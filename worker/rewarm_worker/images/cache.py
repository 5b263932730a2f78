"""The cache of root file systems. Nothing writes to an entry once it is filled.

An OCI image is pulled by skopeo, unpacked by umoci, and kept by the digest of its manifest. A copy
of a user's folder, or a tree that came with a snapshot, is kept by the digest of its files.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from rewarm import v1 as pb
from rewarm._system import commands, tasks
from rewarm._system.machine import boot_id
from rewarm.errors import FailedPrecondition
from rewarm_worker.driver import RootFs
from rewarm_worker.images import pulls, trees
from rewarm_worker.system import env_file, records
from rewarm_worker.system.cache import Cache, remove_tree, tree_size
from rewarm_worker.system.disk import Disk, full_error
from rewarm_worker.v1 import Recipe

_UNPACK_SECONDS, _PROGRESS_INTERVAL = 3600, 0.25
# An unpacked image is seldom more than this many times the size of its layers.
_UNPACKED_RATIO = 4
_DIGEST = "tree-digest"

# A function that creates a tree at a path that does not exist yet.
Fill = Callable[[Path], Awaitable[None]]


class ImageCache:
    def __init__(self, folder: Path, limit: int, disk: Disk) -> None:
        self._cache = Cache(folder, limit, disk)

    async def fetch(self, image: str, owner: str, progress: pb.Progress) -> RootFs:
        """Return the image's root, pulling it if needed. A cached digest needs no registry."""
        digest, total = image.partition("@")[2], 0
        if not digest:
            inspect = ["skopeo", "inspect", "--raw", *_tls_flags(image, "--"), f"docker://{image}"]
            manifest = await pulls.run(inspect, image, progress)
            digest = f"sha256:{hashlib.sha256(manifest.encode()).hexdigest()}"
            total = _layers_size(manifest)
        pinned = f"{pulls.repository(image)}@{digest}"
        progress.CopyFrom(pb.Progress(step="pulling the image", total_bytes=total))
        entry = await self._cache.get(_key(digest), owner, partial(_pull, pinned, progress))
        process = json.loads((entry / "config.json").read_bytes())["process"]
        return RootFs(
            path=entry / "rootfs",
            digest=digest,
            pinned_image=pinned,
            command=json.loads((entry / "command.json").read_bytes()),
            # umoci adds TERM, though there is no terminal.
            env=env_file.parse(each for each in process.get("env", ()) if each != "TERM=xterm"),
            working_dir=process["cwd"],
            user=process["user"],
        )

    async def copy(self, rootfs: Path, owner: str, progress: pb.Progress) -> RootFs:
        """Copy a user's folder, so that later changes to it reach no sandbox and no snapshot."""
        progress.step = "reading the root file system"
        digest = await asyncio.to_thread(trees.digest, rootfs)

        async def fill(tree: Path) -> None:
            progress.step = "copying the root file system"
            await trees.copy(rootfs, tree)
            if await asyncio.to_thread(trees.digest, tree) != digest:
                message = f"the files in {rootfs} changed as they were copied; try again"
                raise FailedPrecondition("ROOTFS_DIFFERS", message)

        return RootFs(await self._get_tree(digest, owner, fill), digest, tree_digest=digest)

    async def find_tree(self, recipe: Recipe, owner: str, fill: Fill) -> Path:
        """Return the tree that the recipe names. If it is not cached, `fill` creates it."""
        self.hold(recipe, owner)
        digest = recipe.root.tree_digest
        image = self._cache.find(_key(recipe.rootfs_digest)) if recipe.spec.image else None
        if image and await cached_digest(image / "rootfs") == digest:
            return image / "rootfs"
        return await self._get_tree(digest, owner, fill)

    def hold(self, recipe: Recipe, owner: str) -> None:
        for digest in (recipe.rootfs_digest, recipe.root.tree_digest):
            self._cache.hold(_key(digest), owner)

    def hold_tree(self, tree: Path, owner: str) -> None:
        self._cache.hold(tree.parent.name, owner)

    async def release(self, owner: str) -> None:
        await self._cache.release(owner)

    async def _get_tree(self, digest: str, owner: str, fill: Fill) -> Path:
        async def fill_entry(draft: Path) -> None:
            await fill(draft / "rootfs")
            _record_digest(draft / "rootfs", digest)

        tree = await self._cache.get(_key(digest), owner, fill_entry) / "rootfs"
        if await cached_digest(tree) != digest:
            await self._cache.drop(_key(digest))
            await self._cache.get(_key(digest), owner, fill_entry)
        return tree


async def cached_digest(tree: Path) -> str:
    """Return a cached tree's digest, recomputed once per boot in case a crash damaged it."""
    with contextlib.suppress(FileNotFoundError):
        boot, _, digest = tree.with_name(_DIGEST).read_text().partition(" ")
        if boot == boot_id():
            return digest
    _record_digest(tree, digest := await asyncio.to_thread(trees.digest, tree))
    return digest


def _record_digest(tree: Path, digest: str) -> None:
    records.replace(tree.with_name(_DIGEST), f"{boot_id()} {digest}".encode())


async def _pull(image: str, progress: pb.Progress, draft: Path) -> None:
    async def watch() -> None:
        while True:
            progress.done_bytes = await asyncio.to_thread(tree_size, layout)
            await asyncio.sleep(_PROGRESS_INTERVAL)

    # The path is relative, since both programs would split an absolute one at any colon.
    layout, tagged = draft / "layout", "layout:image"
    copy = ["skopeo", "copy", "--quiet", "--remove-signatures", *_tls_flags(image, "--src-")]
    copy += [f"docker://{image}", f"oci:{tagged}"]
    await tasks.race(pulls.run(copy, image, progress, draft), watch())
    inspect = ["skopeo", "inspect", "--config", f"oci:{tagged}"]
    config = await pulls.run(inspect, image, progress, draft)
    command = pulls.default_command(json.loads(config).get("config") or {})
    (draft / "command.json").write_text(json.dumps(command))
    progress.CopyFrom(pb.Progress(step="unpacking the image"))
    flags = ["--image", tagged, *(["--rootless"] if os.geteuid() else [])]
    for step in (
        ["umoci", "raw", "unpack", *flags, "rootfs"],
        ["umoci", "raw", "runtime-config", *flags, "--rootfs", "rootfs", "config.json"],
        # These files are never verified again, so flush them before the entry becomes visible.
        ["sync", "--file-system", "."],
    ):
        outcome = await commands.run(step, _UNPACK_SECONDS, cwd=draft)
        # umoci can crash on a full disk without saying why, and after deleting what it unpacked.
        needed = tree_size(layout) * _UNPACKED_RATIO if "panic:" in outcome.stderr else 0
        if outcome.status and shutil.disk_usage(draft).free < max(needed, 2**20):
            raise full_error(f"unpack {image}")
        pulls.check_result(outcome, step[0], f"unpack {image}")
    await asyncio.to_thread(remove_tree, layout)


def _tls_flags(image: str, prefix: str) -> list[str]:
    return [f"{prefix}tls-verify=false"] if pulls.is_on_loopback(image) else []


def _key(digest: str) -> str:
    """Hash the digest into a safe file name, since it is unvalidated user input."""
    return hashlib.sha256(digest.encode()).hexdigest()[:32]


def _layers_size(manifest: str) -> int:
    """Return the total size of the layers, or 0 for an image index, which lists none."""
    try:
        return sum(int(layer["size"]) for layer in json.loads(manifest)["layers"])
    except (ValueError, KeyError, TypeError):
        return 0
