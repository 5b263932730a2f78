"""Downloads a snapshot's files from a snapshot store."""

from functools import partial
from pathlib import Path

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm._system import tasks
from rewarm_worker.snapshots import manifests
from rewarm_worker.snapshots.layers import DamagedLayer, LayerStore
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.pages import PagedFiles
from rewarm_worker.v1 import Manifest

_PARALLEL_JOBS = 3


async def download(
    store: ObjectStore,
    location: Location,
    manifest: Manifest,
    folder: Path,
    cached_base: PagedFiles | None,
    progress: pb.Progress,
) -> None:
    """Write the snapshot's files into the folder. The caller must check their digests."""

    async def download_plain(name: str) -> None:
        await store.download(f"{location.prefix}/{name}", folder / name, progress)

    async def download_paged() -> None:
        layers, files = manifests.layers_of(manifest), manifests.paged_files(manifest, folder)
        try:
            await LayerStore(store, location.namespace).read(layers, files, cached_base, progress)
        except DamagedLayer as error:
            raise manifests.damaged(location, str(error)) from None

    size = sum(file.size_bytes for file in manifest.files)
    progress.CopyFrom(pb.Progress(step="downloading the snapshot", total_bytes=size))
    plain = [partial(download_plain, file.name) for file in manifests.plain_files(manifest)]
    paged = [download_paged] if manifest.HasField("base") else []
    await tasks.run_limited(_PARALLEL_JOBS, [*paged, *plain])
