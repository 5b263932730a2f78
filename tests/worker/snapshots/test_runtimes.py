"""The runtimes that a worker's cached copies of snapshots keep in use."""

from unittest import mock

from rewarm import compat
from rewarm._host.locations import Location
from rewarm_worker.snapshots import manifests, markers
from rewarm_worker.snapshots.manager import SnapshotManager
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.system import records
from rewarm_worker.system.disk import Disk
from rewarm_worker.v1 import Manifest

COPIES = 5


async def test_a_runtime_in_use_costs_one_call_to_the_store_however_many_copies_it_has(tmp_path):
    store = ObjectStore((tmp_path / "shared").as_uri())
    snapshots = SnapshotManager(tmp_path, store, 2**20, Disk(tmp_path), holders=None)
    deleted_counts = {"live": 0, "one-left": COPIES - 1, "deleted": COPIES}
    for name, deleted_count in deleted_counts.items():
        runtime = compat.build("gvisor", "v2", {"build": name}, name=name)
        for number in range(COPIES):
            manifest = Manifest(snapshot_id=f"{name}-{number}", recipe={"runtime": runtime})
            digest = manifests.digest(encoded := records.dumps(manifest).encode())
            location = Location(store.url, "n", manifest.snapshot_id, digest)
            (copy := tmp_path / "snapshot-cache" / digest).mkdir()
            (copy / manifests.NAME).write_bytes(encoded)
            (copy / ".location").write_text(str(location))
            if number < deleted_count:
                await store.put(markers.deleted_key(location))

    await snapshots.drop_deleted_runtimes()
    assert {it.name for it in await snapshots.list_runtimes()} == {"live", "one-left"}

    with mock.patch.object(store, "has", wraps=store.has) as has:
        await snapshots.drop_deleted_runtimes()
    assert has.call_count == 2
