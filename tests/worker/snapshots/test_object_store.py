"""A snapshot store that is unmounted or replaced, and the workers that cannot use it."""

import random
import re
import shutil
from pathlib import Path

import pytest

from rewarm import v1 as pb
from rewarm_worker.snapshots import folder_copies
from rewarm_worker.snapshots.object_store import ObjectStore
from tests.support.builders import candidate_ids, refused
from tests.support.processes import eventually
from tests.support.sandboxes import logs, sandbox_state
from tests.support.snapshots import checkpoint, restore, small_disk, stored_files


@pytest.fixture
def server(start_server, redis):
    """A server with its own Redis and a short lease."""
    return start_server("--lease-ttl", 6, redis_url=redis.url)


def test_an_unmounted_store_takes_no_checkpoint(client, new_worker, create, store_flags, tmp_path):
    with small_disk(tmp_path / "store", "64m"):
        worker = new_worker("w1", *store_flags)
        create()
        checkpoint(client, "before", leave_running=True)
    for _ in ("as it runs", "and after a restart"):
        with refused("FAILED_PRECONDITION", "SNAPSHOT_UNREACHABLE") as caught:
            checkpoint(client)
        assert "is not mounted" in str(caught.value)
        eventually(lambda: candidate_ids(client, snapshot_id="before") == [])
        assert client.plan_change(remove_worker_ids=["w1"]).stranded_count == 1
        worker.restart()
    assert sandbox_state(client, "box") == "RUNNING"
    assert list((tmp_path / "store").iterdir()) == []


def test_a_restart_does_not_take_the_mount_point_for_the_store(
    client, new_worker, create, store_flags, tmp_path
):
    with small_disk(tmp_path / "store", "64m"):
        worker = new_worker("w1", *store_flags)
    new_worker("new", *store_flags)
    worker.restart()
    create(worker_id="w1")
    with refused("FAILED_PRECONDITION", "SNAPSHOT_UNREACHABLE"):
        checkpoint(client)


def test_a_store_that_has_lost_its_id_is_fixed_as_the_error_says(
    client, new_worker, create, store_flags, tmp_path
):
    # Without a cached copy, only a worker with the store's id is asked to delete a snapshot.
    worker = new_worker("w1", *store_flags, "--snapshot-cache-size", "1B")
    create()
    checkpoint(client)
    create("asleep", "echo kept; sleep 9999")
    eventually(lambda: logs(client, "asleep"))
    client.suspend_sandbox(sandbox_id="asleep")
    client.suspend_sandbox(sandbox_id=create("stopped").sandbox_id)
    (tmp_path / "store/.rewarm-store").unlink()
    (tmp_path / "store" / client.get_caller().token.namespace / ".unfinished").mkdir(exist_ok=True)
    (next((tmp_path / "store").glob("*/.unfinished")) / "a stray file").touch()
    reason = eventually(lambda: client.get_worker(worker_id="w1").worker.cold_only_reason)
    Path(re.search(r"delete (\S+),", reason)[1]).unlink()
    worker.restart()
    client.stop_sandbox(sandbox_id="stopped")
    assert stored_files(store_flags[1]).count("manifest.json") == 3
    assert client.reindex_snapshots().problems == []
    eventually(lambda: stored_files(store_flags[1]).count("manifest.json") == 2)
    assert restore(client).start == pb.START_KIND_WARM
    assert logs(client, "asleep") == "kept\n"


def test_a_worker_that_has_lost_its_folder_holds_nothing(client, new_worker, create):
    worker = new_worker()
    create()
    checkpoint(client)
    worker.stop()
    shutil.rmtree(worker.worker_dir)
    worker.restart()
    (rejection,) = client.find_restore_candidates(snapshot_id="s").rejections
    assert "has lost the --data-dir" in rejection.detail
    assert client.get_coverage().stranded_count == 1


def test_a_worker_that_does_not_allow_a_mount_is_no_candidate(
    client, new_worker, create, store_flags, tmp_path
):
    (tmp_path / "data/inner").mkdir(parents=True)
    new_worker("w1", *store_flags)
    for worker_id, allowed in (("narrow", [tmp_path / "data"]), ("closed", [])):
        worker = new_worker(worker_id, *store_flags)
        at = worker.command.index("--allow-path")
        worker.command[at : at + 4] = [f"--allow-path={each}" for each in allowed]
        worker.restart()
    create(mounts=[{"source": f"{tmp_path}/data/inner", "target": "/m"}], worker_id="w1")
    checkpoint(client)
    assert candidate_ids(client, snapshot_id="s") == ["narrow", "w1"]
    assert client.plan_change(remove_worker_ids=["narrow", "w1"]).stranded_count == 1
    assert restore(client, worker_id="narrow").start == pb.START_KIND_WARM


def test_a_store_that_is_mounted_again_works_again(
    client, new_worker, create, store_flags, tmp_path
):
    new_worker("w1", *store_flags)
    create()
    checkpoint(client)
    (tmp_path / "store").rename(tmp_path / "away")
    client.delete_snapshot(snapshot_id="s")
    (tmp_path / "away").rename(tmp_path / "store")
    eventually(lambda: not stored_files(store_flags[1]))
    eventually(lambda: not client.get_worker(worker_id="w1").worker.cold_only_reason)


def test_another_folder_under_the_same_url_is_another_store(
    client, new_worker, create, store_flags, tmp_path
):
    holder = new_worker("w1", *store_flags)
    create()
    checkpoint(client)
    holder.stop()
    with small_disk(tmp_path / "store", "1m"):
        new_worker("w2", *store_flags)
        (rejection,) = client.find_restore_candidates(snapshot_id="s").rejections
    assert "another folder" in rejection.detail


async def test_a_large_file_goes_through_a_folder_whole(tmp_path):
    store, progress = ObjectStore((tmp_path / "store").as_uri()), pb.Progress()
    content = random.Random(1).randbytes(2 * folder_copies.STEP_BYTES + 1)
    (tmp_path / "sent").write_bytes(content)

    await store.upload("ns/large", tmp_path / "sent", progress)
    assert await store.download("ns/large", tmp_path / "received", progress)

    assert (tmp_path / "received").read_bytes() == content
    assert progress.done_bytes == 2 * len(content)
    assert [path.name for path in (tmp_path / "store/ns").iterdir()] == ["large"]
