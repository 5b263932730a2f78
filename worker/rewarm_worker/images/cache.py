"""The cache of root file systems. Nothing writes to an entry once it is filled.

An OCI image is pulled by skopeo, unpacked by umoci, and kept by the digest of its manifest. A copy
of a user's folder, or a tree that came with a snapshot, is kept by the digest of its files.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import platform
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from rewarm import v1 as pb
from rewarm._system import commands
from rewarm._system.machine import boot_id
from rewarm.errors import FailedPrecondition
from rewarm_worker.driver import RootFs
from rewarm_worker.images import config, disks, layers, manifests, pulls, skopeo, tags, trees
from rewarm_worker.images.references import Reference, strip_version
from rewarm_worker.system import env_file, file_ops
from rewarm_worker.system.cache import Cache
from rewarm_worker.system.disk import Disk
from rewarm_worker.v1 import Recipe

_SYNC_SECONDS = 3600
_DIGEST, _IMAGE_CONFIG, _FIFOS = "tree-digest", "image.json", "fifos.json"
# Beside a tree: the digest of the disk image that was made from it.
_DISK_DIGEST = "disk-digest"

# A function that creates a tree at a path that does not exist yet.
Fill = Callable[[Path], Awaitable[None]]


class _Resolved(NamedTuple):
    digest: str
    manifest: str = ""
    """The manifest or index, if resolving has fetched it."""
    warning: str = ""


class ImageCache:
    def __init__(self, folder: Path, limit: int, disk: Disk) -> None:
        self._cache = Cache(folder, limit, disk)
        self._tags = tags.KnownTags(folder.with_name("image-tags.json"), self._is_cached)
        self._disk_locks: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()

    async def fetch(self, image: str, owner: str, progress: pb.Progress) -> RootFs:
        """Return the image's root, pulling it if needed. A cached digest needs no registry."""
        reference = Reference.parse(image)
        progress.CopyFrom(pb.Progress(step="pulling the image"))
        digest, manifest, warning = await self._resolve(reference, owner, progress)
        pinned = reference.pin(digest)
        pull = partial(_pull, pinned, manifest, progress)
        try:
            entry = await self._cache.get(_key(digest), owner, pull)
        except layers.TooLargeError:
            # Convert it only here: on DISK_FULL, the cache would evict everything in vain.
            problem = "its layers decompress to more than half of the worker's disk"
            raise FailedPrecondition("DISK_FULL", f"cannot unpack {image}: {problem}") from None
        if not reference.digest:
            self._tags.record(reference, digest)
        pinned_image = f"{strip_version(image)}@{digest}"
        root = RootFs(entry / "rootfs", digest, pinned_image, warning=warning)
        return await _apply_config(entry, pinned, root)

    async def resolve(self, image: str) -> str:
        """Return the digest that the image's name has now."""
        owner = secrets.token_hex(8)
        try:
            return (await self._resolve(Reference.parse(image), owner, pb.Progress())).digest
        finally:
            await self.release(owner)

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

    async def to_disk(self, root: RootFs, owner: str, progress: pb.Progress) -> RootFs:
        """Return a cached root as a disk image, which is built once."""
        assert root.path
        note = root.path.with_name(_DISK_DIGEST)
        async with self._disk_locks.setdefault(note, asyncio.Lock()):
            digest = note.read_text(errors="replace") if note.exists() else ""
            self._cache.hold(_key(digest), owner)
            entry = self._cache.find(_key(digest))
            if entry and await cached_digest(entry / "rootfs") == digest:
                os.utime(entry)
                return replace(root, path=entry / "rootfs", tree_digest=digest)
            progress.CopyFrom(pb.Progress(step="building the disk image"))
            tree, digest = await self._build_disk(root.path, owner)
            file_ops.replace(note, digest.encode())
        return replace(root, path=tree, tree_digest=digest)

    async def find_tree(self, recipe: Recipe, owner: str, fill: Fill) -> Path:
        """Return the tree that the recipe names. If it is not cached, `fill` creates it."""
        self.hold(recipe, owner)
        digest = recipe.root.tree_digest
        image = self._cache.find(_key(recipe.rootfs_digest)) if recipe.spec.image else None
        if (
            image
            and not self._is_cached(digest)
            and await cached_digest(image / "rootfs") == digest
        ):
            return image / "rootfs"
        return await self._get_tree(digest, owner, fill)

    def hold(self, recipe: Recipe, owner: str) -> None:
        for digest in (recipe.rootfs_digest, recipe.root.tree_digest):
            self._cache.hold(_key(digest), owner)

    def share_of(self, tree: Path) -> float:
        """Return the fraction of the cache's limit that a cached tree takes."""
        return self._cache.share_of(tree.parent.name)

    def hold_all(self, owner: str) -> None:
        for entry in self._cache.entries():
            self._cache.hold(entry.name, owner)

    def hold_tree(self, tree: Path, owner: str) -> None:
        self._cache.hold(tree.parent.name, owner)

    async def release(self, owner: str) -> None:
        await self._cache.release(owner)

    async def _resolve(self, image: Reference, owner: str, progress: pb.Progress) -> _Resolved:
        """Find a tag's digest. A cached tag keeps its last one while its registry is down."""
        if image.digest:
            return _Resolved(image.digest)
        if known := self._tags.find(image):
            self._cache.hold(_key(known), owner)
            digest, outage = await tags.check(image)
            if digest and self._is_cached(digest):
                return _Resolved(digest)
            if not (digest or outage):
                outcome = await skopeo.inspect_once(image, "--raw")
                if outcome.status == 0:
                    return _Resolved(skopeo.manifest_digest(outcome.stdout), outcome.stdout)
                outage = "it is unreachable" if pulls.is_registry_down(outcome) else ""
            if outage:
                warning = f"it runs the cached {image}, which may be out of date"
                return _Resolved(known, warning=f"{warning}; the registry is down: {outage}")
            # The tag has moved, is gone or is denied, so a later outage must not bring it back.
            self._tags.record(image, "")
        manifest = await skopeo.fetch_manifest(image, progress)
        return _Resolved(skopeo.manifest_digest(manifest), manifest)

    def _is_cached(self, digest: str) -> bool:
        return self._cache.find(_key(digest)) is not None

    async def _build_disk(self, source: Path, owner: str) -> tuple[Path, str]:
        """Build a disk under a temporary key, since its digest is known only afterwards."""
        key = _key(secrets.token_hex(8))
        try:
            entry = await self._cache.get(key, owner, lambda it: disks.build(source, it / "rootfs"))
            digest = await asyncio.to_thread(trees.digest, entry / "rootfs")

            async def move(tree: Path) -> None:
                (entry / "rootfs").rename(tree)

            return await self._get_tree(digest, owner, move), digest
        finally:
            await self._cache.drop(key)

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
        version, _, digest = tree.with_name(_DIGEST).read_text().partition(" ")
        if version == _version(tree):
            return digest
    _record_digest(tree, digest := await asyncio.to_thread(trees.digest, tree))
    return digest


def _record_digest(tree: Path, digest: str) -> None:
    file_ops.replace(tree.with_name(_DIGEST), f"{_version(tree)} {digest}".encode())


def _version(tree: Path) -> str:
    """Return the stamp that a recorded digest must match: the boot, and a disk image's ctime."""
    with contextlib.suppress(OSError):
        return f"{boot_id()}/{(tree / disks.NAME).lstat().st_ctime_ns}"
    return boot_id()


async def _pull(image: Reference, manifest: str, progress: pb.Progress, draft: Path) -> None:
    try:
        await skopeo.download(image, manifest, draft, progress)
        progress.CopyFrom(pb.Progress(step="unpacking the image"))
        image_config = await layers.unpack(draft, str(image))
        config.apply(image_config.get("config") or {}, RootFs(None))
    except ValueError as error:
        raise pulls.pull_error(f"pull {image}", str(error)) from None
    except (KeyError, TypeError, AttributeError, FileNotFoundError) as error:
        problem = f"its manifest or config is malformed: {error!r}"
        raise pulls.pull_error(f"pull {image}", problem) from None
    (draft / _IMAGE_CONFIG).write_text(json.dumps(image_config))
    fifos = await asyncio.to_thread(trees.list_fifos, draft / "rootfs")
    (draft / _FIFOS).write_text(json.dumps(fifos))
    await asyncio.to_thread(file_ops.remove_tree, draft / layers.LAYOUT)
    # These files are never verified again, so flush them before the entry becomes visible.
    outcome = await commands.run(["sync", "--file-system", draft], _SYNC_SECONDS)
    pulls.check_result(outcome, "sync", f"unpack {image}")


async def _apply_config(entry: Path, image: Reference, root: RootFs) -> RootFs:
    """Add the image's settings to its root.

    An entry from release 0.1 has only umoci's version of them, which lacks some and overrides HOME.
    That version serves until the registry has supplied the image's own.
    """
    path, process = entry / _IMAGE_CONFIG, {}
    with contextlib.suppress(FileNotFoundError):
        process = json.loads((entry / layers.RUNTIME_CONFIG).read_bytes())["process"]
        root = replace(root, user=process["user"])
    with contextlib.suppress(FileNotFoundError):
        root = replace(root, fifos=json.loads((entry / _FIFOS).read_bytes()))
    if not path.exists() and (outcome := await skopeo.inspect_once(image, "--config")).status == 0:
        file_ops.replace(path, outcome.stdout.encode())
    if path.exists():
        image_config = json.loads(path.read_bytes())
        warnings = root.warning, manifests.describe_mismatch(image_config, platform.machine())
        root = replace(root, warning="; ".join(filter(None, warnings)))
        return config.apply(image_config.get("config") or {}, root)
    return replace(
        root,
        command=json.loads((entry / "command.json").read_bytes()),
        env=env_file.parse(each for each in process.get("env", ()) if each != "TERM=xterm"),
        working_dir=process["cwd"],
    )


def _key(digest: str) -> str:
    """Hash the digest into a safe file name, since it is unvalidated user input."""
    return hashlib.sha256(digest.encode()).hexdigest()[:32]
