"""Failed uploads and deleted snapshots never come back, even after Redis is lost."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm_worker.snapshots import markers
from rewarm_worker.snapshots.layers import LayerStore
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.pages import PagedFiles
from rewarm_worker.snapshots.uploads import UploadEntry, UploadTracker, expire_abandoned
from rewarm_worker.v1 import File, Upload
from tests.support.builders import refused, runtime, worker, worker_states
from tests.support.processes import eventually
from tests.support.sandboxes import execute, tripwire
from tests.support.snapshots import checkpoint, restore, snapshot_dir, stored_files

UPLOADING = r"open .*/snapshot-cache/.*/manifest.json', 'r'"


@pytest.fixture
def server(start_server, redis):
    """A server with its own Redis and a short lease."""
    return start_server("--lease-ttl", 6, redis_url=redis.url)


def lose_redis(redis, client, *worker_ids):
    redis.client.flushall()
    eventually(lambda: set(worker_ids) <= worker_states(client).keys())


def lose_catalogue(redis):
    """Lose only the snapshots' shards, as a Cluster can. The server does not notice that."""
    redis.client.delete(*redis.client.scan_iter("*/snapshots/*"))


@pytest.mark.parametrize("has_store", [True, False], ids=["stored", "local"])
def test_a_failed_attempt_never_comes_back(
    client, redis, new_worker, create, store_flags, has_store
):
    worker = new_worker("w1", *(store_flags if has_store else ()))
    create()
    execute(client, "box", "echo older >/tmp/work")
    worker.send(signal.SIGSTOP)
    checkpointing = ThreadPoolExecutor().submit(checkpoint, client.with_options(retry=False))
    redis.client.config_set("maxmemory", 1)
    worker.send(signal.SIGCONT)
    assert checkpointing.exception(90).reason == "CHECKPOINT_FAILED"
    redis.client.config_set("maxmemory", 0)
    execute(client, "box", "echo newer >/tmp/work")
    checkpoint(client)
    lose_redis(redis, client, "w1")
    eventually(lambda: list(client.iter_snapshots()))
    assert client.reindex_snapshots() == pb.ReindexSnapshotsResponse(worker_count=1)
    restore(client)
    assert execute(client, "box", "cat /tmp/work") == ("newer\n", 0)
    eventually(lambda: len(list(worker.worker_dir.glob("snapshot*/b3-*"))) == 1)


def test_a_reindex_skips_a_complete_upload_that_never_succeeded(
    client, redis, new_worker, create, store_flags
):
    dying = new_worker("w1", *store_flags, env=tripwire(UPLOADING, r"open .*/snapshot-cache', "))
    create()
    with refused("UNAVAILABLE"):
        checkpoint(client.with_options(retry=False))
    dying.wait_for_tripwire()
    assert "manifest.json" in stored_files(store_flags[1])
    new_worker("w2", *store_flags)
    client.reindex_snapshots()
    assert list(client.iter_snapshots()) == []


def test_another_worker_deletes_what_a_dead_one_left(client, new_worker, create, store_flags):
    dying = new_worker("w1", *store_flags, env=tripwire(UPLOADING))
    new_worker("w2", *store_flags)
    create(worker_id="w1")
    with refused("UNAVAILABLE"):
        checkpoint(client.with_options(retry=False))
    dying.wait_for_tripwire()
    assert {"environment", "root.tar.zst"} <= set(stored_files(store_flags[1]))
    eventually(lambda: not stored_files(store_flags[1]))


def test_an_upload_is_settled_once_and_for_all(client, namespace):
    access = {"secret": "s" * 32, "certificate": "none", "snapshot_store": "s3://bucket"}
    for worker_id in ("w1", "w2"):
        client.register_worker(worker(worker_id, host_access=access))
    taken, late = (f"s3://bucket/{namespace}/{each}/b3-{'0' * 32}" for each in ("taken", "late"))
    client.create_snapshot(snapshot_id="taken", runtime=runtime(), location=taken)

    def settle(location, owner="w1"):
        return client.settle_upload(
            worker_id="w1", owner_worker_id=owner, location=location
        ).outcome

    assert settle(late, "w2") == pb.UPLOAD_OUTCOME_UNDER_WAY
    assert settle(taken) == pb.UPLOAD_OUTCOME_CATALOGUED
    assert settle(late) == pb.UPLOAD_OUTCOME_ABANDONED
    with refused("FAILED_PRECONDITION", "UPLOAD_ABANDONED"):
        client.create_snapshot(snapshot_id="late", runtime=runtime(), location=late)
    with refused("INVALID_ARGUMENT"):
        settle(late.replace("bucket", "theirs"))


@pytest.mark.parametrize("other_is_up", [True, False], ids=["beside another", "alone"])
def test_a_snapshot_deleted_while_its_worker_restarts_stays_deleted(
    client, redis, new_worker, create, store_flags, other_is_up
):
    holder = new_worker("w1", *store_flags)
    create(env={"KEY": "secret"})
    checkpoint(client)
    if other_is_up:
        new_worker("w2", *store_flags)
    holder.stop()
    client.delete_snapshot(snapshot_id="s")
    holder.restart()
    eventually(lambda: not stored_files(store_flags[1]))
    lose_redis(redis, client, "w1")
    client.reindex_snapshots()
    assert list(client.iter_snapshots()) == []
    assert list(holder.worker_dir.glob("snapshot-cache/*")) == []


def test_a_purged_worker_drops_its_copy_of_a_deleted_snapshot_when_it_returns(
    client, new_worker, create, store_flags
):
    holder = new_worker("w1", *store_flags)
    create()
    checkpoint(client)
    new_worker("w2", *store_flags)
    holder.send(signal.SIGSTOP)
    client.delete_worker(worker_id="w1")
    client.delete_snapshot(snapshot_id="s")
    eventually(lambda: not stored_files(store_flags[1]))
    assert any(holder.worker_dir.glob("snapshot-cache/*"))

    holder.send(signal.SIGCONT)

    eventually(lambda: not any(holder.worker_dir.glob("snapshot-cache/*")))


@pytest.mark.parametrize("has_store", [True, False], ids=["stored", "local"])
def test_a_reindex_removes_what_a_rollback_brought_back(
    client, new_worker, create, store_flags, has_store
):
    worker = new_worker("w1", *(store_flags if has_store else ()))
    create()
    checkpoint(client)
    backup = [part.records for part in client.export_store()]
    client.delete_snapshot(snapshot_id="s")
    eventually(lambda: not stored_files(store_flags[1]) + stored_files(worker.worker_dir / "store"))
    for records in backup:
        records.ClearField("export_id")
        client.import_store(records=records)
    assert len(list(client.iter_snapshots())) == 1
    assert client.reindex_snapshots().removed_count == 1
    assert list(client.iter_snapshots()) == []


def test_a_reindex_keeps_the_latest_manifest_of_an_id(
    client, redis, new_worker, create, store_flags
):
    new_worker("w1", *store_flags, "--snapshot-cache-size", "1B")
    create()
    for _ in range(4):
        latest = checkpoint(client, leave_running=True)
        lose_catalogue(redis)
    assert len(client.reindex_snapshots().problems) == 3
    assert snapshot_dir(client.get_snapshot(snapshot_id="s").snapshot) == snapshot_dir(latest)


@pytest.mark.parametrize("has_store", [True, False])
def test_a_deleted_snapshot_is_not_replaced_by_an_earlier_one_of_its_id(
    client, redis, new_worker, create, store_flags, has_store
):
    worker = new_worker("w1", *(store_flags if has_store else ()))
    create()
    checkpoint(client, leave_running=True)
    lose_catalogue(redis)
    checkpoint(client, leave_running=True)
    client.delete_snapshot(snapshot_id="s")
    worker.wait_for_log("discarded a snapshot's files")
    client.reindex_snapshots()
    assert list(client.iter_snapshots()) == []


async def test_an_old_marker_expires_once_its_files_are_gone(tmp_path):
    store = ObjectStore(tmp_path.as_uri())
    locations = {
        name: Location(store.url, "ns", name, f"b3-{'0' * 32}") for name in ("old", "new", "half")
    }
    for location in locations.values():
        await store.put(markers.deleted_key(location))
    await store.put(f"{locations['half'].prefix}/environment")
    for name in ("old", "half"):
        os.utime(tmp_path / markers.deleted_key(locations[name]), (0, 0))
    await markers.expire(store, "ns")
    left = {each.snapshot_id async for each in markers.list_deleted(store, store.url, "ns")}
    assert left == {"new", "half"}


@pytest.mark.parametrize("commits", [False, True], ids=["killed", "committed meanwhile"])
async def test_what_an_upload_stores_after_its_cleanup_goes_with_its_marker(tmp_path, commits):
    store = ObjectStore((tmp_path / "store").as_uri())
    await (entry := UploadEntry(store, "n", "lost", "u1")).write(Upload(id="u1"))

    async def settle_upload(**_):
        if commits:
            await store.delete(entry.key)
        return pb.SettleUploadResponse(outcome=pb.UPLOAD_OUTCOME_ABANDONED)

    client = SimpleNamespace(with_options=lambda **_: SimpleNamespace(settle_upload=settle_upload))
    await UploadTracker(None, client, "w1").settle_all(store, "n")
    (tmp_path / "memory").write_bytes(b"secret")
    files = PagedFiles(tmp_path, [File(name="memory", size_bytes=6)])
    await LayerStore(store, "n").write("u1", files, None, None, pb.Progress())
    os.utime(store.folder / entry.marker, (0, 0))

    await expire_abandoned(store, "n")

    assert stored_files(store.url) == (["0", "table", "u1"] if commits else [])
    assert not await store.has(entry.marker)


async def test_listing_unfinished_uploads_reads_no_held_root_and_no_other_workers_entry(tmp_path):
    (tree := tmp_path / "tree").mkdir()
    store, keys = ObjectStore((tmp_path / "store").as_uri()), []
    store.identify(tmp_path / "store")
    uploads = UploadTracker(None, SimpleNamespace(with_options=dict), "w1")
    await uploads.hold_root(store, "n", "digest", tree, tmp_path)
    for worker_id in ("w1", "w2"):
        await UploadEntry(store, "n", worker_id, "a").write(Upload(location=worker_id))
    read = store.read
    store.read = lambda key: keys.append(key) or read(key)

    assert await uploads.list_unfinished(store, "n", "w1") == {"w1"}

    assert keys == ["n/.unfinished/w1/a"]
