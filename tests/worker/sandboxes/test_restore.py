"""Warm restores, under both real builds of runsc."""

from rewarm import v1 as pb
from tests.conftest import require_program
from tests.support.builders import count_rejections, refused
from tests.support.processes import eventually
from tests.support.sandboxes import (
    COUNTER,
    NEW_RUNSC,
    OLD_RUNSC,
    execute,
    logs,
    sandbox_state,
    wait_for_count,
    wait_until_ended,
)
from tests.support.snapshots import checkpoint, restore, snapshot_dir


def test_memory_survives_moves_between_workers(client, borrow_worker, create, build):
    first, second = borrow_worker(build), borrow_worker(build)
    original = create(worker_id=first.id, env={"KEY": "value"})
    number, _ = wait_for_count(client, "box")
    execute(client, "box", "echo kept >/tmp/file")
    for hop, target in enumerate((second.id, first.id)):
        snapshot = checkpoint(client, f"s{hop}")
        assert sandbox_state(client, "box") == "CHECKPOINTED"
        assert snapshot.runtime_id == original.runtime_id
        assert checkpoint(client, f"s{hop}") == snapshot
        _, last = wait_for_count(client, "box")
        moved = restore(client, f"s{hop}", worker_id=target)
        assert moved.start == pb.START_KIND_WARM
        assert moved.resources == original.resources
        wait_for_count(client, "box", last + 1)
        # Nothing is skipped, and nothing is done twice.
        assert logs(client, "box").splitlines()[0] == f"{number} {last + 1}"
        assert execute(client, "box", "cat /tmp/file; echo $KEY") == ("kept\nvalue\n", 0)
    eventually(
        lambda: (
            client.get_snapshot(snapshot_id="s0").snapshot.holder_worker_ids
            == sorted([first.id, second.id])
        )
    )
    twin = restore(client, "s0", "twin", spec={"resources": {"cpu_millis": 250}})
    assert twin.resources.cpu_millis == 250
    assert wait_for_count(client, "twin")[0] == number
    assert "Traceback" not in first.log


def test_a_repeated_restore_finds_its_sandbox_after_the_snapshot_is_deleted(
    client, borrow_worker, create
):
    borrow_worker()
    create()
    checkpoint(client)
    request = {"sandbox_id": "twin", "snapshot_id": "s", "request_id": "r1"}
    first = client.create_sandbox(**request).sandbox
    eventually(lambda: sandbox_state(client, "twin") == "RUNNING")
    client.delete_snapshot(snapshot_id="s")
    for request_id, created in (("r1", True), ("r2", False)):
        again = client.create_sandbox(**request | {"request_id": request_id})
        assert (again.sandbox.launch_id, again.created) == (first.launch_id, created)
    for other in ({"sandbox_id": "new"}, {"metadata": {"a": "b"}}):
        with refused("NOT_FOUND", "SNAPSHOT_NOT_FOUND"):
            client.create_sandbox(**request | other)


def test_a_local_only_snapshot_restores_only_on_its_holder(
    client, new_worker, borrow_worker, create, build
):
    worker, other = new_worker("w1", runsc=build), borrow_worker(build)
    create(worker_id="w1")
    number, _ = wait_for_count(client, "box")
    snapshot = checkpoint(client, leave_running=True)
    assert snapshot.local_only
    assert sandbox_state(client, "box") == "RUNNING"
    assert wait_for_count(client, "box", wait_for_count(client, "box")[1])[0] == number
    with refused("ALREADY_EXISTS"):
        checkpoint(client)
    with refused("FAILED_PRECONDITION") as caught:
        restore(client, "s", "twin", worker_id=other.id)
    assert count_rejections(caught.value.rejections) == {"NOT_HOLDER": 1}
    assert restore(client, "s", "twin").worker_id == "w1"
    # The only copy is deleted even if its worker is away at the time.
    worker.kill()
    client.delete_snapshot(snapshot_id="s")
    worker.restart()
    eventually(lambda: not list(worker.worker_dir.glob("snapshots/*")), 60)


def test_snapshots_of_the_old_build_survive_a_rollout_of_the_new(
    client, new_worker, borrow_worker, create, store_flags
):
    worker = new_worker("w1", *store_flags, runsc=OLD_RUNSC)
    number, _ = wait_for_count(client, create().sandbox_id)
    create("stays")
    old = checkpoint(client)
    new_only = borrow_worker(NEW_RUNSC)
    with refused("FAILED_PRECONDITION") as caught:
        restore(client, worker_id=new_only.id)
    assert "gvisor_asset_hash" in str(caught.value)

    worker.env["REWARM_RUNSC"] = require_program(NEW_RUNSC)
    worker.command += ["--restorable-runsc", require_program(OLD_RUNSC)]
    worker.restart()
    assert restore(client).worker_id == "w1"
    assert wait_for_count(client, "box")[0] == number
    create("fresh", worker_id="w1")
    stamps = [
        checkpoint(client, sandbox_id, sandbox_id).runtime_id
        for sandbox_id in ("box", "stays", "fresh")
    ]
    default = client.get_worker(worker_id="w1").worker.default_runtime_id
    assert stamps == [old.runtime_id, old.runtime_id, default]


def test_a_restore_skips_a_dead_holder(client, new_worker, borrow_worker, create, store_flags):
    holder, other = new_worker("w1", *store_flags), borrow_worker()
    number, _ = wait_for_count(client, create(worker_id="w1").sandbox_id)
    checkpoint(client)
    holder.kill()
    restored = restore(client)
    assert restored.worker_id == other.id
    assert restored.generation == 2
    assert wait_for_count(client, "box")[0] == number


def test_a_restore_with_too_little_memory_does_not_lower_the_workers_rank(
    client, new_worker, borrow_worker, create, store_flags
):
    borrow_worker()
    create(
        script=f"head -c 60000000 /dev/urandom >/tmp/ballast; {COUNTER}",
        resources={"cpu_millis": 2000},
    )
    wait_for_count(client, "box")
    (holder,) = checkpoint(client).holder_worker_ids
    new_worker("other", *store_flags)
    for attempt in range(3):
        with refused("FAILED_PRECONDITION", "RESTORE_FAILED"):
            cramped = {"resources": {"memory_bytes": 32 * 2**20}}
            restore(client, "s", f"cramped{attempt}", spec=cramped, worker_id=holder)
    ranked = client.find_restore_candidates(snapshot_id="s").candidates
    assert [candidate.worker_id for candidate in ranked] == [holder, "other"]


def test_files_are_deleted_with_their_snapshot_and_the_cache_is_bounded(
    client, new_worker, create, store_flags
):
    worker = new_worker("w1", *store_flags, "--snapshot-cache-size", "1B")
    create()
    kept = checkpoint(client, "kept", leave_running=True)
    eventually(lambda: not client.get_snapshot(snapshot_id="kept").snapshot.holder_worker_ids)
    assert list(worker.worker_dir.glob("snapshot-cache/*")) == []
    restore(client, "kept", "twin")

    client.create_snapshot(snapshot_id="claims-them", runtime=kept.runtime, location=kept.location)
    client.delete_snapshot(snapshot_id="claims-them")
    brief = checkpoint(client, "brief", ttl={"seconds": 5})
    eventually(lambda: not snapshot_dir(brief).parent.exists())
    assert (snapshot_dir(kept) / "manifest.json").exists()
    client.delete_snapshot(snapshot_id="kept")
    eventually(lambda: not snapshot_dir(kept).parent.exists())


def test_a_restored_command_that_fails_at_once_is_not_run_again(
    client, borrow_worker, create, tmp_path
):
    borrow_worker()
    (data := tmp_path / "shared").mkdir()
    script = "until [ -e /data/go ]; do :; done; echo ran >>/data/ran; exit 3"
    create(script=script, mounts=[{"source": str(data), "target": "/data"}])
    checkpoint(client)
    (data / "go").touch()
    assert restore(client, allow_cold_start=True).start == pb.START_KIND_WARM
    assert wait_until_ended(client, "box").exit_code == 3
    assert (data / "ran").read_text() == "ran\n"
