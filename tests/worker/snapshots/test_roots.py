"""A snapshot keeps its root file system, and nothing writes to a shared one."""

import asyncio
import itertools
import os
import random
import shutil

import pytest

from rewarm import v1 as pb
from rewarm_worker.images import trees
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.roots import StoredRoot
from tests.support.builders import refused
from tests.support.processes import eventually
from tests.support.sandboxes import COUNTER, execute, wait_for_count
from tests.support.snapshots import Interleaved, checkpoint, flip_a_byte, restore, stored_files


@pytest.fixture
def own_rootfs(rootfs, tmp_path):
    folder = shutil.copytree(rootfs, tmp_path / "own", symlinks=True)
    (folder / "version").write_text(str(tmp_path))
    return folder


def listing(folder):
    return {path: path.lstat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_a_snapshot_restores_after_its_rootfs_is_changed_or_deleted(
    client, borrow_worker, create, own_rootfs, tmp_path
):
    first, second = borrow_worker(), borrow_worker()
    number, _ = wait_for_count(
        client, create(rootfs=str(own_rootfs), worker_id=first.id).sandbox_id
    )
    (own_rootfs / "version").write_text("changed under it")
    checkpoint(client)
    shutil.rmtree(own_rootfs)
    for worker in (first, second):
        restore(client, "s", worker.id, worker_id=worker.id)
        assert wait_for_count(client, worker.id)[0] == number
        assert execute(client, worker.id, "cat /version")[0] == str(tmp_path)


def test_a_root_stays_cached_while_it_runs_and_a_local_snapshot_outlives_it(
    client, new_worker, create, own_rootfs
):
    worker = new_worker("w1", "--image-cache-size", "1B")
    number, _ = wait_for_count(client, create(rootfs=str(own_rootfs)).sandbox_id)
    (root,) = worker.worker_dir.glob("images/*")
    worker.restart()
    assert root.exists(), "the restart evicted the root of a running sandbox"
    checkpoint(client)
    shutil.rmtree(own_rootfs)
    assert list(worker.worker_dir.glob("images/*")) == []
    assert wait_for_count(client, restore(client).sandbox_id)[0] == number
    client.delete_snapshot(snapshot_id="s")
    eventually(lambda: not stored_files(worker.worker_dir / "store"))


def test_a_root_stays_cached_although_its_sandboxs_record_is_lost(client, new_worker, create):
    worker = new_worker("w1", "--image-cache-size", "1B")
    launch_id = create().launch_id
    (root,) = worker.worker_dir.glob("images/*")
    worker.kill()
    (worker.worker_dir / "sandboxes" / launch_id / "record.json").write_text("{")
    worker.restart()
    assert root.exists()


def test_a_snapshot_restores_without_its_registry(
    client, borrow_worker, new_worker, create, start_registry, store_flags
):
    first, registry = borrow_worker(), start_registry()
    create(image=registry.image, worker_id=first.id)
    facts = "id -u; pwd; echo $MOTTO; ls -l /bin/busybox"
    before = execute(client, "box", facts)
    checkpoint(client)
    registry.kill()
    new_worker("fresh", *store_flags)
    restore(client, worker_id="fresh")
    assert execute(client, "box", facts) == before


def test_nothing_writes_to_a_rootfs(client, borrow_worker, create, own_rootfs, tmp_path, build):
    borrow_worker(build)
    before = listing(own_rootfs)
    mounts = [{"source": str(own_rootfs / "bin"), "target": "/new/deep", "read_only": True}]
    create(rootfs=str(own_rootfs), working_dir="/app", mounts=mounts)
    assert execute(client, "box", "pwd; ls /new") == ("/app\ndeep\n", 0)
    assert listing(own_rootfs) == before


def test_a_root_stays_cached_although_its_sandboxs_record_cannot_be_opened(
    new_worker, create, own_rootfs
):
    worker = new_worker("w1", "--image-cache-size", "1B")
    launch = create(rootfs=str(own_rootfs))
    (root,) = worker.worker_dir.glob("images/*")
    worker.kill()
    record = worker.worker_dir / "sandboxes" / launch.launch_id / "record.json"
    record.unlink()
    record.symlink_to(record)
    worker.restart()
    assert root.exists()


def test_one_sandboxs_folders_never_show_in_another(client, borrow_worker, create, start_registry):
    first, image = borrow_worker(), start_registry().image
    create("one", image=image, working_dir="/app", worker_id=first.id)
    create("two", image=image, worker_id=first.id)
    assert execute(client, "two", "test -e /app")[1] == 1


def test_a_folder_that_another_sandbox_had_restores_anywhere(
    client, borrow_worker, create, own_rootfs
):
    first, second = borrow_worker(), borrow_worker()
    create("one", rootfs=str(own_rootfs), working_dir="/app", worker_id=first.id)
    create("two", f"mkdir -p /app; cd /app; {COUNTER}", rootfs=str(own_rootfs), worker_id=first.id)
    number, _ = wait_for_count(client, "two")
    checkpoint(client, "s", "two")
    assert wait_for_count(client, restore(client, worker_id=second.id).sandbox_id)[0] == number


def test_a_root_is_stored_once_and_deleted_with_its_last_snapshot(
    client, new_worker, create, store_flags
):
    for worker_id in ("w1", "w2"):
        new_worker(worker_id, *store_flags)
        checkpoint(client, worker_id, create(worker_id=worker_id).sandbox_id)
    assert stored_files(store_flags[1]).count("root.tar.zst") == 1
    client.delete_snapshot(snapshot_id="w1")
    eventually(lambda: stored_files(store_flags[1]).count("manifest.json") == 1)
    assert stored_files(store_flags[1]).count("root.tar.zst") == 1
    client.delete_snapshot(snapshot_id="w2")
    eventually(lambda: not stored_files(store_flags[1]))


def test_a_damaged_root_is_refused_and_the_next_checkpoint_fixes_it(
    client, new_worker, create, store_flags, tmp_path
):
    for worker_id in ("w1", "w2"):
        new_worker(worker_id, *store_flags)
    create(worker_id="w1")
    checkpoint(client, leave_running=True)
    (archive,) = (tmp_path / "store").rglob("root.tar.zst")
    flip_a_byte(archive)
    with refused("FAILED_PRECONDITION", "SNAPSHOT_DAMAGED"):
        restore(client, "s", "twin", worker_id="w2")
    checkpoint(client, "later")
    assert restore(client, "s", "twin", worker_id="w2").start == pb.START_KIND_WARM


def test_a_checkpoint_never_relies_on_a_truncated_root(
    client, new_worker, create, store_flags, tmp_path
):
    for worker_id in ("w1", "w2"):
        new_worker(worker_id, *store_flags)
    create(worker_id="w1")
    checkpoint(client, "first", leave_running=True)
    os.truncate(next((tmp_path / "store").rglob("root.tar.zst")), 1000)
    checkpoint(client)
    assert restore(client, worker_id="w2").start == pb.START_KIND_WARM


async def test_a_root_that_is_pinned_as_its_last_pin_goes_is_never_lost(sample_tree, tmp_path):
    store, digest = ObjectStore((tmp_path / "store").as_uri()), trees.digest(sample_tree)
    await StoredRoot(store, "ns", digest).pin("u0", sample_tree, tmp_path, pb.Progress())
    for old, new in itertools.pairwise(f"u{seed}" for seed in range(60)):
        racing = StoredRoot(Interleaved(store, random.Random(new)), "ns", digest)
        await asyncio.gather(
            racing.unpin(old), racing.pin(new, sample_tree, tmp_path, pb.Progress())
        )
        assert stored_files(store.url).count("root.tar.zst") == 1, new
    await StoredRoot(store, "ns", digest).unpin(new)
    assert stored_files(store.url) == []
