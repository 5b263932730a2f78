"""Checkpoints and warm restores, under both real builds of runsc."""

import contextlib
import itertools
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from rewarm import RewarmError
from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm_worker.snapshots import manifests
from tests.conftest import require_program
from tests.support.builders import candidate_ids, count_rejections, refused
from tests.support.processes import Process, eventually, free_port
from tests.support.sandboxes import (
    COUNTER,
    NEW_RUNSC,
    OLD_RUNSC,
    execute,
    is_all_free,
    logs,
    sandbox_state,
    tripwire,
    wait_for_count,
    wait_until_ended,
)
from tests.support.snapshots import (
    checkpoint,
    flip_a_byte,
    restore,
    small_disk,
    snapshot_dir,
    stored_files,
)


def test_memory_survives_moves_between_workers(client, borrow, create, build):
    first, second = borrow(build), borrow(build)
    born = create(worker_id=first.id, env={"KEY": "value"})
    number, _ = wait_for_count(client, "box")
    execute(client, "box", "echo kept >/tmp/file")
    for hop, target in enumerate((second.id, first.id)):
        snapshot = checkpoint(client, f"s{hop}")
        assert sandbox_state(client, "box") == "CHECKPOINTED"
        assert snapshot.runtime_id == born.runtime_id
        assert checkpoint(client, f"s{hop}") == snapshot
        _, last = wait_for_count(client, "box")
        moved = restore(client, f"s{hop}", worker_id=target)
        assert moved.start == pb.START_KIND_WARM
        assert moved.resources == born.resources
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


def test_leave_running_and_local_only(client, hosting, borrow, create, build):
    process, other = hosting("w1", runsc=build), borrow(build)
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
    process.kill()
    client.delete_snapshot(snapshot_id="s")
    process.restart()
    eventually(lambda: not list(process.worker_dir.glob("snapshots/*")), 60)


def test_a_rollout_from_the_old_build_to_the_new(client, hosting, borrow, create, store):
    process = hosting("w1", *store, runsc=OLD_RUNSC)
    number, _ = wait_for_count(client, create().sandbox_id)
    create("stays")
    old = checkpoint(client)
    new_only = borrow(NEW_RUNSC)
    with refused("FAILED_PRECONDITION") as caught:
        restore(client, worker_id=new_only.id)
    assert "gvisor_asset_hash" in str(caught.value)

    process.env["REWARM_RUNSC"] = require_program(NEW_RUNSC)
    process.command += ["--restorable-runsc", require_program(OLD_RUNSC)]
    process.restart()
    assert restore(client).worker_id == "w1"
    assert wait_for_count(client, "box")[0] == number
    create("fresh", worker_id="w1")
    stamps = [checkpoint(client, each, each).runtime_id for each in ("box", "stays", "fresh")]
    default = client.get_worker(worker_id="w1").worker.default_runtime_id
    assert stamps == [old.runtime_id, old.runtime_id, default]


def test_a_flipped_byte_is_never_restored(client, borrow, create):
    holder, other = borrow(), borrow()
    number, _ = wait_for_count(client, create(worker_id=holder.id).sandbox_id)
    stored = snapshot_dir(checkpoint(client, "flips"))
    cached = holder.worker_dir / "snapshot-cache" / stored.name / "pages.img"

    flip_a_byte(cached)
    restore(client, "flips", "mended", worker_id=holder.id)
    assert wait_for_count(client, "mended")[0] == number

    flip_a_byte(stored / "pages.img")
    with refused("FAILED_PRECONDITION", "SNAPSHOT_DAMAGED") as caught:
        restore(client, "flips", worker_id=other.id)
    assert "pages.img is damaged" in str(caught.value)

    flip_a_byte(cached)
    with refused("FAILED_PRECONDITION", "SNAPSHOT_DAMAGED") as caught:
        restore(client, "flips")
    assert all(f'"{each.id}"' in str(caught.value) for each in (holder, other))
    cold = restore(client, "flips", allow_cold_start=True)
    assert cold.start == pb.START_KIND_COLD
    assert "damaged" in cold.cold_reason
    assert wait_for_count(client, "box")[0] != number
    events = {each.kind for each in client.iter_events() if each.snapshot_id == "flips"}
    assert events == {pb.EVENT_KIND_RESTORE_FAILED, pb.EVENT_KIND_COLD_START}


def republish(client, snapshot, snapshot_id, change):
    """A copy of a snapshot, with a changed manifest that has the right digest."""
    manifest = json.loads((snapshot_dir(snapshot) / "manifest.json").read_text())
    change(manifest)
    encoded = json.dumps(manifest | {"snapshot_id": snapshot_id}).encode()
    location = Location.parse(snapshot.location)._replace(
        snapshot_id=snapshot_id, digest=manifests.digest(encoded)
    )
    copy = client.create_snapshot(
        snapshot_id=snapshot_id, runtime=snapshot.runtime, location=str(location)
    ).snapshot
    shutil.copytree(snapshot_dir(snapshot), snapshot_dir(copy))
    (snapshot_dir(copy) / "manifest.json").write_bytes(encoded)
    return copy


def test_a_manifest_that_cannot_be_trusted_is_refused(client, borrow, create):
    process = borrow()
    create()
    snapshot = checkpoint(client)
    for name, change, cause in (
        ("missing", lambda manifest: manifest["recipe"].pop("spec"), "no spec"),
        ("empty", lambda manifest: manifest["recipe"]["spec"].clear(), "no spec"),
        ("future", lambda manifest: manifest.update(format=99), "upgrade Rewarm"),
        ("escape", lambda manifest: manifest["files"][0].update(name="../x"), "list of files"),
    ):
        republish(client, snapshot, name, change)
        with refused("FAILED_PRECONDITION", "SNAPSHOT_DAMAGED") as caught:
            restore(client, name)
        assert cause in str(caught.value)
    flip_a_byte(snapshot_dir(republish(client, snapshot, "flipped", len)) / "manifest.json")
    with refused("FAILED_PRECONDITION", "SNAPSHOT_DAMAGED"):
        restore(client, "flipped", allow_cold_start=True)
    assert is_all_free(client, process.id)


def test_exit_0_is_no_proof(client, hosting, borrow, create, store):
    """Under another platform, runsc restores happily, and then the sandbox dies."""
    borrow()
    create()
    snapshot = checkpoint(client)
    hosting("ptrace", *store, "--platform", "ptrace")
    snapshot.runtime.CopyFrom(client.get_worker(worker_id="ptrace").worker.default_runtime)

    def lie(manifest):
        for entry in manifest["recipe"]["runtime"]["compat_version"]["attributes"]:
            entry["value"] = entry["value"].replace("systrap", "ptrace")

    republish(client, snapshot, "lie", lie)
    with refused("FAILED_PRECONDITION", "RESTORE_FAILED"):
        restore(client, "lie")
    assert is_all_free(client, "ptrace")


def test_a_restore_passes_over_a_dead_holder(client, hosting, borrow, create, store):
    holder, other = hosting("w1", *store), borrow()
    number, _ = wait_for_count(client, create(worker_id="w1").sandbox_id)
    checkpoint(client)
    holder.kill()
    restored = restore(client)
    assert restored.worker_id == other.id
    assert restored.generation == 2
    assert wait_for_count(client, "box")[0] == number


def test_the_old_build_takes_no_checkpoints_unasked_and_still_restores(client, hosting, create):
    process = hosting("w1", runsc=OLD_RUNSC)
    number, _ = wait_for_count(client, create().sandbox_id)
    checkpoint(client)
    process.command.remove("--allow-lossy-checkpoints")
    process.restart()
    assert wait_for_count(client, restore(client).sandbox_id)[0] == number
    with refused("FAILED_PRECONDITION", "RUNSC_TOO_OLD") as caught:
        checkpoint(client, "t")
    assert "--allow-lossy-checkpoints" in str(caught.value)
    assert sandbox_state(client, "box") == "RUNNING"


def test_too_little_memory_is_not_held_against_the_worker(client, hosting, borrow, create, store):
    borrow()
    create(
        script=f"head -c 60000000 /dev/urandom >/tmp/ballast; {COUNTER}",
        resources={"cpu_millis": 2000},
    )
    wait_for_count(client, "box")
    (holder,) = checkpoint(client).holder_worker_ids
    hosting("other", *store)
    for attempt in range(3):
        with refused("FAILED_PRECONDITION", "RESTORE_FAILED"):
            cramped = {"resources": {"memory_bytes": 32 * 2**20}}
            restore(client, "s", f"cramped{attempt}", spec=cramped, worker_id=holder)
    ranked = client.find_restore_candidates(snapshot_id="s").candidates
    assert [each.worker_id for each in ranked] == [holder, "other"]


def test_an_image_on_a_tmpfs_is_not_charged_to_its_sandbox(client, hosting, create):
    process = hosting()
    process.kill()
    with small_disk(process.worker_dir, "900m"):
        process.restart()
        script = f"head -c {430 * 2**20} /dev/zero | tr '\\0' x >/tmp/ballast; {COUNTER}"
        limits = {"cpu_millis": 2000, "memory_bytes": 512 * 2**20}
        try:
            number, _ = wait_for_count(client, create(script=script, resources=limits).sandbox_id)
            checkpoint(client, leave_running=True)
            assert wait_for_count(client, "box", wait_for_count(client, "box")[1])[0] == number
            assert execute(client, "box", "head -c 10000000 /dev/urandom >/tmp/more")[1] == 0
            # Its limit holds again.
            with contextlib.suppress(RewarmError):
                execute(client, "box", "cp /tmp/ballast /tmp/twice")
            assert wait_until_ended(client, "box").state == pb.SANDBOX_STATE_OUT_OF_MEMORY
        finally:
            process.stop()


def test_a_failed_checkpoint_or_upload_loses_nothing(
    client, hosting, create, build, store, tmp_path, namespace
):
    process = hosting("w1", *store, runsc=build)
    with small_disk(process.worker_dir / "sandboxes", "1m"):
        number, _ = wait_for_count(client, create("cramped").sandbox_id)
        with refused("FAILED_PRECONDITION", "DISK_FULL"):
            checkpoint(client, "s", "cramped")
        assert wait_for_count(client, "cramped", wait_for_count(client, "cramped")[1])[0] == number
        client.stop_sandbox(sandbox_id="cramped")

    number, _ = wait_for_count(client, create().sandbox_id)
    # The root file system fits, and the memory does not.
    execute(client, "box", "head -c 4000000 /dev/urandom >/tmp/ballast")
    with small_disk(tmp_path / "store" / namespace, "3m"):
        with refused("FAILED_PRECONDITION", "SNAPSHOT_UNREACHABLE"):
            checkpoint(client)
        eventually(lambda: not stored_files(store[1]))
    assert sandbox_state(client, "box") == "RUNNING"
    assert list(client.iter_snapshots()) == []
    assert wait_for_count(client, "box", wait_for_count(client, "box")[1])[0] == number

    # A process with an exec's descriptors would make an image that nothing can restore.
    sleeper, _ = execute(client, "box", "sleep 600 & echo $!")
    with refused("FAILED_PRECONDITION", "EXEC_RUNNING"):
        checkpoint(client)
    execute(client, "box", f"kill -9 {sleeper.strip()}")
    execute(client, "box", "sh -c 'exec </dev/null >/dev/null 2>&1; sleep 700 &'")
    checkpoint(client)
    restore(client)
    assert wait_for_count(client, "box")[0] == number


WRITING = r"subprocess.Popen .*'checkpoint', .*/sandboxes/[0-9a-f]{16}"
# Each snapshot is named for the step at which its worker is killed.
STEPS = {
    "writing": (WRITING, r"open .*/checkpoint/alive"),
    "uploading": (WRITING, r"open .*/snapshot-cache/.*/manifest.json', 'r'"),
    "stored": (WRITING, r"open .*/snapshot-cache', "),
}


def test_sigkill_of_the_worker_in_mid_checkpoint(client, hosting, create, build, store):
    process = hosting("w1", *store, runsc=build, env=tripwire(*STEPS["writing"]))
    number, _ = wait_for_count(client, create().sandbox_id)
    stored = Path(store[1].removeprefix("file://"))
    for step, following in itertools.pairwise([*STEPS, None]):
        with refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
            checkpoint(client.with_options(retry=False), step)
        process.wait_for_tripwire()
        assert any(stored.glob("*/*/*/checkpoint.img")) == (step != "writing")
        process.env |= tripwire(*STEPS.get(following, ()))
        process.restart()
        eventually(lambda: sandbox_state(client, "box") == "RUNNING")
        assert wait_for_count(client, "box", wait_for_count(client, "box")[1])[0] == number
        eventually(lambda: not stored_files(stored))
        assert list(client.iter_snapshots()) == []
    checkpoint(client, "stored")
    assert wait_for_count(client, restore(client, "stored").sandbox_id)[0] == number


def test_files_go_with_their_snapshot_and_the_cache_is_bounded(client, hosting, create, store):
    process = hosting("w1", *store, "--snapshot-cache-size", "1")
    create()
    kept = checkpoint(client, "kept", leave_running=True)
    eventually(lambda: not client.get_snapshot(snapshot_id="kept").snapshot.holder_worker_ids)
    assert list(process.worker_dir.glob("snapshot-cache/*")) == []
    restore(client, "kept", "twin")

    client.create_snapshot(snapshot_id="claims-them", runtime=kept.runtime, location=kept.location)
    client.delete_snapshot(snapshot_id="claims-them")
    brief = checkpoint(client, "brief", ttl={"seconds": 5})
    eventually(lambda: not snapshot_dir(brief).parent.exists())
    assert (snapshot_dir(kept) / "manifest.json").exists()
    client.delete_snapshot(snapshot_id="kept")
    eventually(lambda: not snapshot_dir(kept).parent.exists())


@pytest.fixture
def s3(start_process, tmp_path):
    """The settings for a bucket on a real S3 server."""
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    command = [
        require_program("weed"),
        "server",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-dir=.",
        "-s3",
    ]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"]
    for name, port in ports.items():
        command += [f"-{name}.port={port}", f"-{name}.port.grpc={free_port()}"]
    keys = {"AWS_ACCESS_KEY_ID": "rewarm", "AWS_SECRET_ACCESS_KEY": "the-secret-of-the-bucket"}
    server = start_process(Process(command, tmp_path / "s3", "weed", keys))
    server.wait_for_log("Start Seaweed S3 API Server")
    httpx.post(
        f"http://127.0.0.1:{ports['filer']}/buckets/snapshots/", trust_env=False
    ).raise_for_status()
    yield keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3']}"}
    server.kill()


def test_a_worker_that_the_bucket_refuses_is_no_candidate(client, hosting, create, s3):
    flags = "--snapshot-store", "s3://snapshots"
    hosting("w1", *flags, env=s3)
    hosting("wrong-key", *flags, env=s3 | {"AWS_SECRET_ACCESS_KEY": "mistyped"})
    create(worker_id="w1")
    checkpoint(client)
    eventually(lambda: candidate_ids(client, snapshot_id="s") == ["w1"])
    assert "403" in client.get_worker(worker_id="wrong-key").worker.cold_only_reason


def test_s3_and_reindexing_after_redis_is_lost(start_server, redis, hosting, create, namespace, s3):
    server = start_server("--lease-ttl", 6, redis_url=redis.url)
    client = server.client(namespace=namespace)
    flags = "--snapshot-store", "s3://snapshots/some/prefix"
    workers = [hosting(each, *flags, env=s3, on=server) for each in ("w1", "w2")]
    workers.append(hosting("alone", on=server))
    create(
        script=f"head -c 40000000 /dev/urandom >/tmp/ballast; {COUNTER}",
        via=client,
        worker_id="w1",
        resources={"cpu_millis": 2000},
    )
    number, _ = wait_for_count(client, "box")
    create("local", via=client, worker_id="alone")
    checkpoint(client, "deleted", leave_running=True)
    client.delete_snapshot(snapshot_id="deleted")
    before = [
        checkpoint(client, "l", "local", leave_running=True),
        checkpoint(client, ttl={"seconds": 3600}, labels={"a": "b"}),
    ]
    eventually(
        lambda: (
            not [
                key
                for key in redis.client.scan_iter("*snapshots*records")
                if any(b"garbage" in each for each in redis.client.hkeys(key))
            ]
        )
    )

    redis.client.flushall()
    for each in workers:
        each.wait_for_log('"registered"', times=2)
    assert sandbox_state(client, "local") == "RUNNING"
    assert list(client.iter_snapshots()) == []
    answer = client.reindex_snapshots()
    assert answer.added_count == 2
    assert answer.problems == []
    assert client.reindex_snapshots().added_count == 0
    for old in before:
        new = client.get_snapshot(snapshot_id=old.snapshot_id).snapshot
        assert abs(new.expire_time.seconds - old.expire_time.seconds) < 60
        for each in (old, new):
            each.ClearField("create_time")
            each.ClearField("expire_time")
        assert new == old
    restore(client, worker_id="w2")
    assert wait_for_count(client, "box")[0] == number
    assert s3["AWS_SECRET_ACCESS_KEY"] not in workers[0].log + redis.contents().decode()


def test_a_restored_command_that_fails_at_once_is_not_run_again(client, borrow, create, tmp_path):
    borrow()
    (data := tmp_path / "shared").mkdir()
    script = "until [ -e /data/go ]; do :; done; echo ran >>/data/ran; exit 3"
    create(script=script, mounts=[{"source": str(data), "target": "/data"}])
    checkpoint(client)
    (data / "go").touch()
    assert restore(client, allow_cold_start=True).start == pb.START_KIND_WARM
    assert wait_until_ended(client, "box").exit_code == 3
    assert (data / "ran").read_text() == "ran\n"


def test_the_old_build_keeps_trying_to_resume(client, borrow, create, tmp_path):
    borrow(OLD_RUNSC)
    (data := tmp_path / "shared").mkdir()
    mounts = [{"source": str(data), "target": "/data"}]
    number, _ = wait_for_count(
        client, create("box", f"exec 3>/data/log; {COUNTER}", mounts=mounts).sandbox_id
    )
    (data / "log").rename(data / "rotated")
    with refused("FAILED_PRECONDITION", "RESTORE_FAILED"):
        checkpoint(client, leave_running=True)
    (data / "rotated").rename(data / "log")
    eventually(lambda: sandbox_state(client, "box") == "RUNNING")
    assert wait_for_count(client, "box", wait_for_count(client, "box")[1])[0] == number

    client.stop_sandbox(sandbox_id="box")
    with refused("ALREADY_EXISTS"):
        checkpoint(client)


def test_a_stalled_upload_shows_progress_and_yields_to_a_stop(client, hosting, create):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        env |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        hosting("w1", "--snapshot-store", "s3://bucket", env=env)
        create()
        taking = ThreadPoolExecutor().submit(checkpoint, client)
        eventually(
            lambda: "uploading" in client.get_sandbox(sandbox_id="box").sandbox.progress.step
        )
        with refused("FAILED_PRECONDITION", "SANDBOX_NOT_RUNNING"):
            checkpoint(client, leave_running=True)
        assert (
            client.with_options(timeout=30).stop_sandbox(sandbox_id="box").sandbox.exit_code == 143
        )
        assert taking.exception(30).reason == "SANDBOX_NOT_RUNNING"


def test_a_sandbox_that_ends_while_its_root_is_stored_keeps_its_exit_code(
    client, hosting, create, tmp_path
):
    (data := tmp_path / "shared").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as bucket:
        env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{bucket.getsockname()[1]}"}
        env |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        process = hosting("w1", "--snapshot-store", "s3://bucket", env=env)
        script = "until [ -e /data/go ]; do sleep 0.05; done; exit 3"
        launch_id = create(
            script=script, mounts=[{"source": str(data), "target": "/data"}]
        ).launch_id
        taking = ThreadPoolExecutor().submit(checkpoint, client)
        eventually(lambda: sandbox_state(client, "box") == "CHECKPOINTING")
        (data / "go").touch()
        eventually(
            lambda: (process.worker_dir / "sandboxes" / launch_id / "exit").read_text().strip()
        )
    assert taking.exception(90).reason == "SNAPSHOT_UNREACHABLE"
    assert wait_until_ended(client, "box").state == pb.SANDBOX_STATE_EXITED
    assert wait_until_ended(client, "box").exit_code == 3
