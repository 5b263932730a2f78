"""Snapshot manifests. A location ends in the manifest's digest, which covers every file."""

import mmap
import re
from pathlib import Path

from blake3 import blake3

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm._values.times import duration, seconds
from rewarm.errors import FailedPrecondition
from rewarm_worker.snapshots.layers import StoredLayers
from rewarm_worker.snapshots.pages import MAX_PAGES, PagedFiles
from rewarm_worker.system import env_file, logs, records
from rewarm_worker.v1 import File, Layer, Manifest

NAME = "manifest.json"
_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
# These files are read on their own, and must be deleted with the snapshot, even if its base stays.
_NEVER_IN_LAYERS = env_file.NAME, logs.INHERITED
_DIGEST_STEP_BYTES = 32 * 2**20


def damaged(location: Location, fault: str) -> FailedPrecondition:
    message = f'snapshot "{location.snapshot_id}" is refused: {fault}'
    return FailedPrecondition("SNAPSHOT_DAMAGED", message)


def digest(encoded: bytes) -> str:
    return f"b3-{blake3(encoded).hexdigest(16)}"


def describe_file(path: Path) -> File:
    """Return a file's size and BLAKE3 digest. It blocks. SHA-256 would outlast the restore."""
    content, size = blake3(max_threads=blake3.AUTO), path.stat().st_size
    with path.open("rb") as stream:
        # All that is mapped counts as the worker's memory, so map a large file in steps.
        for start in range(0, size, _DIGEST_STEP_BYTES):
            length = min(_DIGEST_STEP_BYTES, size - start)
            with mmap.mmap(stream.fileno(), length, prot=mmap.PROT_READ, offset=start) as mapped:
                content.update(mapped)
    return File(name=path.name, size_bytes=size, blake3=content.hexdigest())


def paged_files(manifest: Manifest, folder: Path) -> PagedFiles:
    """Return the files that a snapshot store keeps in layers."""
    return PagedFiles(folder, (it for it in manifest.files if it.name not in _NEVER_IN_LAYERS))


def plain_files(manifest: Manifest) -> list[File]:
    """Return the files that are stored as they are, beside the manifest."""
    is_layered = manifest.HasField("base")
    return [file for file in manifest.files if file.name in _NEVER_IN_LAYERS or not is_layered]


def layers_of(manifest: Manifest) -> StoredLayers:
    return StoredLayers(manifest.base, manifest.delta if manifest.HasField("delta") else None)


def next_base(location: Location, manifest: Manifest) -> Layer:
    """Return the base for the deltas that follow this snapshot. Without one, its id is empty."""
    if not manifest.HasField("base"):
        return manifest.earlier_base
    base = Layer(origin_digest=location.digest)
    base.MergeFrom(manifest.base)
    return base


def parse(location: Location, encoded: bytes) -> Manifest:
    if digest(encoded) != location.digest:
        raise damaged(location, "its manifest is damaged (it has another digest)")
    try:
        manifest = records.loads(Manifest, encoded)
    except records.Unreadable as error:
        raise damaged(location, f"its manifest {error}") from None
    spec, names = manifest.recipe.spec, [file.name for file in manifest.files]
    has_source = spec.image or (spec.rootfs and (spec.command or spec.no_command))
    if not (has_source and manifest.recipe.HasField("runtime")):
        raise damaged(location, "its manifest has no spec, or no runtime")
    if env_file.NAME not in names or NAME in names or not all(map(_FILE_NAME.fullmatch, names)):
        raise damaged(location, "its manifest has no proper list of files")
    names_in_keys = manifest.upload_id, manifest.recipe.root.tree_digest
    if any(names_in_keys) and not all(map(_FILE_NAME.fullmatch, names_in_keys)):
        raise damaged(location, "its manifest names no proper root file system")
    layers = manifest.base, manifest.delta, manifest.earlier_base
    layer_names = (name for layer in layers for name in (layer.id, layer.origin_digest))
    if not all(map(_FILE_NAME.fullmatch, filter(None, layer_names))):
        raise damaged(location, "its manifest names no proper layers")
    sizes = [file.size_bytes for file in manifest.files]
    page_counts = [layer.page_count for layer in layers]
    if manifest.HasField("base"):
        page_counts.append(paged_files(manifest, Path()).page_count)
    if min(sizes) < 0 or sum(sizes) >= 2**63 or max(page_counts) > MAX_PAGES:
        raise damaged(location, "its manifest has impossible sizes")
    if (manifest.namespace, manifest.snapshot_id) != (location.namespace, location.snapshot_id):
        raise damaged(location, "its manifest is another snapshot's")
    return manifest


def check_files(location: Location, manifest: Manifest, folder: Path) -> None:
    """Raise if a file is damaged, since a restore would not notice a flipped byte. Blocks."""
    for expected in manifest.files:
        if not (path := folder / expected.name).is_file():
            raise damaged(location, f"{expected.name} is missing")
        if describe_file(path) != expected:
            raise damaged(location, f"{expected.name} is damaged (it has another digest)")


def check_content(location: Location, manifest: Manifest, name: str, content: bytes) -> None:
    if blake3(content).hexdigest() not in (
        file.blake3 for file in manifest.files if file.name == name
    ):
        raise damaged(location, f"{name} is damaged (it has another digest)")


def catalogue_entry(
    location: Location, manifest: Manifest, store_id: str
) -> pb.CreateSnapshotRequest:
    """Build the request that catalogues the snapshot, without its stamp and holders."""
    ttl = seconds(manifest.expire_time) - seconds(manifest.create_time)
    own_layer = manifest.delta if manifest.HasField("delta") else manifest.base
    return pb.CreateSnapshotRequest(
        snapshot_id=manifest.snapshot_id,
        local_only=not location.store_url,
        ttl=duration(ttl) if ttl > 0 else None,
        size_bytes=sum(file.size_bytes for file in manifest.files),
        stored_bytes=own_layer.stored_bytes + sum(it.size_bytes for it in plain_files(manifest)),
        labels=manifest.labels,
        location=str(location),
        resources=manifest.recipe.spec.resources,
        format=2 if manifest.upload_id else 1,
        store_id=store_id,
        mount_roots=manifest.mount_roots,
    )
