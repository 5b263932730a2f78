"""What the snapshot store holds stays true through unmounts, dead workers and a lost Redis."""

import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm_worker.snapshots import markers
from rewarm_worker.snapshots.object_store import ObjectStore
from tests.support.builders import candidate_ids, refused, runtime, worker, worker_states
from tests.support.processes import eventually
from tests.support.sandboxes import execute, sandbox_state, tripwire
from tests.support.snapshots import checkpoint, restore, small_disk, snapshot_dir, stored_files

UPLOADING = r"open .*/snapshot-cache/.*/manifest.json', 'r'"


@pytest.fixture
def server(start_server, redis):
    """One that these tests may break."""
    return start_server("--lease-ttl", 6, redis_url=redis.url)


def lose_redis(redis, client, *worker_ids):
    redis.client.flushall()
    eventually(lambda: set(worker_ids) <= worker_states(client).keys())


def test_an_unmounted_store_takes_no_checkpoint(client, hosting, create, store, tmp_path):
    with small_disk(tmp_path / "store", "64m"):
        process = hosting("w1", *store)
        create()
        checkpoint(client, "before", leave_running=True)
    for _ in ("as it runs", "and after a restart"):
        with refused("FAILED_PRECONDITION", "SNAPSHOT_UNREACHABLE") as caught:
            checkpoint(client)
        assert "is not mounted" in str(caught.value)
        eventually(lambda: candidate_ids(client, snapshot_id="before") == [])
        assert client.plan_change(remove_worker_ids=["w1"]).stranded_count == 1
        process.restart()
    assert sandbox_state(client, "box") == "RUNNING"
    assert list((tmp_path / "store").iterdir()) == []


def test_a_restart_does_not_take_the_mount_point_for_the_store(
    client, hosting, create, store, tmp_path
):
    with small_disk(tmp_path / "store", "64m"):
        process = hosting("w1", *store)
    hosting("new", *store)
    process.restart()
    create(worker_id="w1")
    with refused("FAILED_PRECONDITION", "SNAPSHOT_UNREACHABLE"):
        checkpoint(client)


def test_a_store_that_has_lost_its_id_is_mended_as_the_error_says(
    client, hosting, create, store, tmp_path
):
    process = hosting("w1", *store)
    create()
    checkpoint(client)
    (tmp_path / "store/.rewarm-store").unlink()
    (tmp_path / "store" / client.get_caller().token.namespace / ".uploads").mkdir(exist_ok=True)
    (next((tmp_path / "store").glob("*/.uploads")) / "a stray file").touch()
    reason = eventually(lambda: client.get_worker(worker_id="w1").worker.cold_only_reason)
    Path(re.search(r"delete (\S+),", reason)[1]).unlink()
    process.restart()
    assert client.reindex_snapshots().problems == []
    assert restore(client).start == pb.START_KIND_WARM


def test_a_worker_that_has_lost_its_folder_holds_nothing(client, hosting, create):
    process = hosting()
    create()
    checkpoint(client)
    process.stop()
    shutil.rmtree(process.worker_dir)
    process.restart()
    (rejection,) = client.find_restore_candidates(snapshot_id="s").rejections
    assert "has lost the --data-dir" in rejection.detail
    assert client.get_coverage().stranded_count == 1


def test_a_worker_that_does_not_allow_a_mount_is_no_candidate(
    client, hosting, create, store, tmp_path
):
    (tmp_path / "data/inner").mkdir(parents=True)
    hosting("w1", *store)
    for worker_id, allowed in (("narrow", [tmp_path / "data"]), ("closed", [])):
        process = hosting(worker_id, *store)
        at = process.command.index("--allow-path")
        process.command[at : at + 4] = [f"--allow-path={each}" for each in allowed]
        process.restart()
    create(mounts=[{"source": f"{tmp_path}/data/inner", "target": "/m"}], worker_id="w1")
    checkpoint(client)
    assert candidate_ids(client, snapshot_id="s") == ["narrow", "w1"]
    assert client.plan_change(remove_worker_ids=["narrow", "w1"]).stranded_count == 1
    assert restore(client, worker_id="narrow").start == pb.START_KIND_WARM


def test_a_store_that_is_mounted_again_works_again(client, hosting, create, store, tmp_path):
    hosting("w1", *store)
    create()
    checkpoint(client)
    (tmp_path / "store").rename(tmp_path / "away")
    client.delete_snapshot(snapshot_id="s")
    (tmp_path / "away").rename(tmp_path / "store")
    eventually(lambda: not stored_files(store[1]))
    eventually(lambda: not client.get_worker(worker_id="w1").worker.cold_only_reason)


def test_another_folder_under_the_same_url_is_another_store(
    client, hosting, create, store, tmp_path
):
    holder = hosting("w1", *store)
    create()
    checkpoint(client)
    holder.stop()
    with small_disk(tmp_path / "store", "1m"):
        hosting("w2", *store)
        (rejection,) = client.find_restore_candidates(snapshot_id="s").rejections
    assert "another folder" in rejection.detail


@pytest.mark.parametrize("has_store", [True, False], ids=["stored", "local"])
def test_a_failed_attempt_never_comes_back(client, redis, hosting, create, store, has_store):
    process = hosting("w1", *(store if has_store else ()))
    create()
    execute(client, "box", "echo older >/tmp/work")
    process.send(signal.SIGSTOP)
    taking = ThreadPoolExecutor().submit(checkpoint, client.with_options(retry=False))
    redis.client.config_set("maxmemory", 1)
    process.send(signal.SIGCONT)
    assert taking.exception(90).reason == "CHECKPOINT_FAILED"
    redis.client.config_set("maxmemory", 0)
    execute(client, "box", "echo newer >/tmp/work")
    checkpoint(client)
    lose_redis(redis, client, "w1")
    assert client.reindex_snapshots() == pb.ReindexSnapshotsResponse(added_count=1, worker_count=1)
    restore(client)
    assert execute(client, "box", "cat /tmp/work") == ("newer\n", 0)
    eventually(lambda: len(list(process.worker_dir.glob("snapshot*/b3-*"))) == 1)


def test_a_reindex_passes_over_a_whole_upload_that_never_succeeded(
    client, redis, hosting, create, store
):
    dying = hosting("w1", *store, env=tripwire(UPLOADING, r"open .*/snapshot-cache', "))
    create()
    with refused("UNAVAILABLE"):
        checkpoint(client.with_options(retry=False))
    dying.wait_for_tripwire()
    assert "manifest.json" in stored_files(store[1])
    hosting("w2", *store)
    client.reindex_snapshots()
    assert list(client.iter_snapshots()) == []


def test_another_worker_deletes_what_a_dead_one_left(client, hosting, create, store):
    dying = hosting("w1", *store, env=tripwire(UPLOADING))
    hosting("w2", *store)
    create(worker_id="w1")
    with refused("UNAVAILABLE"):
        checkpoint(client.with_options(retry=False))
    dying.wait_for_tripwire()
    assert {"environment", "root.tar.zst"} <= set(stored_files(store[1]))
    eventually(lambda: not stored_files(store[1]))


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
    client, redis, hosting, create, store, other_is_up
):
    holder = hosting("w1", *store)
    create(env={"KEY": "secret"})
    checkpoint(client)
    if other_is_up:
        hosting("w2", *store)
    holder.stop()
    client.delete_snapshot(snapshot_id="s")
    holder.restart()
    eventually(lambda: not stored_files(store[1]))
    lose_redis(redis, client, "w1")
    assert client.reindex_snapshots().added_count == 0
    assert list(holder.worker_dir.glob("snapshot-cache/*")) == []


@pytest.mark.parametrize("has_store", [True, False], ids=["stored", "local"])
def test_a_reindex_removes_what_a_rollback_brought_back(client, hosting, create, store, has_store):
    process = hosting("w1", *(store if has_store else ()))
    create()
    checkpoint(client)
    backup = [part.records for part in client.export_store()]
    client.delete_snapshot(snapshot_id="s")
    eventually(lambda: not stored_files(store[1]) + stored_files(process.worker_dir / "store"))
    for records in backup:
        records.ClearField("export_id")
        client.import_store(records=records)
    assert len(list(client.iter_snapshots())) == 1
    assert client.reindex_snapshots().removed_count == 1
    assert list(client.iter_snapshots()) == []


def test_of_two_manifests_under_one_id_the_later_counts(client, redis, hosting, create, store):
    hosting("w1", *store, "--snapshot-cache-size", "1")
    create()
    for _ in range(4):
        latest = checkpoint(client, leave_running=True)
        lose_redis(redis, client, "w1")
    assert len(client.reindex_snapshots().problems) == 3
    assert snapshot_dir(client.get_snapshot(snapshot_id="s").snapshot) == snapshot_dir(latest)


async def test_a_marker_goes_a_week_after_what_it_marks(tmp_path):
    store = ObjectStore(tmp_path.as_uri())
    places = {
        name: Location(store.url, "ns", name, f"b3-{'0' * 32}") for name in ("old", "new", "half")
    }
    for location in places.values():
        await store.put(markers.deleted(location))
    await store.put(f"{places['half'].prefix}/environment")
    for name in ("old", "half"):
        os.utime(tmp_path / markers.deleted(places[name]), (0, 0))
    await markers.expire(store, "ns")
    left = {each.snapshot_id async for each in markers.list_deleted(store, store.url, "ns")}
    assert left == {"new", "half"}
