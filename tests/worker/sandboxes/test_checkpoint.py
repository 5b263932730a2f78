"""Checkpoints that fail, stall or are interrupted, under both real builds of runsc."""

import contextlib
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rewarm import RewarmError
from rewarm import v1 as pb
from tests.support.builders import refused
from tests.support.processes import eventually
from tests.support.sandboxes import (
    COUNTER,
    OLD_RUNSC,
    execute,
    sandbox_state,
    tripwire,
    wait_for_count,
    wait_until_ended,
)
from tests.support.snapshots import checkpoint, restore, small_disk, stored_files


def test_the_old_build_needs_a_flag_to_checkpoint_but_not_to_restore(client, new_worker, create):
    worker = new_worker("w1", runsc=OLD_RUNSC)
    number, _ = wait_for_count(client, create().sandbox_id)
    checkpoint(client)
    worker.command.remove("--allow-lossy-checkpoints")
    worker.restart()
    assert wait_for_count(client, restore(client).sandbox_id)[0] == number
    with refused("FAILED_PRECONDITION", "RUNSC_TOO_OLD") as caught:
        checkpoint(client, "t")
    assert "--allow-lossy-checkpoints" in str(caught.value)
    assert sandbox_state(client, "box") == "RUNNING"


def test_checkpoint_files_on_a_tmpfs_are_not_charged_to_the_sandbox(client, new_worker, create):
    worker = new_worker()
    worker.kill()
    with small_disk(worker.worker_dir, "900m"):
        worker.restart()
        script = f"head -c {430 * 2**20} /dev/zero | tr '\\0' x >/tmp/ballast; {COUNTER}"
        limits = {"cpu_millis": 2000, "memory_bytes": 512 * 2**20}
        try:
            number, _ = wait_for_count(client, create(script=script, resources=limits).sandbox_id)
            checkpoint(client, leave_running=True)
            assert wait_for_count(client, "box", wait_for_count(client, "box")[1])[0] == number
            assert execute(client, "box", "head -c 10000000 /dev/urandom >/tmp/more")[1] == 0
            # The memory limit applies again.
            with contextlib.suppress(RewarmError):
                execute(client, "box", "cp /tmp/ballast /tmp/twice")
            assert wait_until_ended(client, "box").state == pb.SANDBOX_STATE_OUT_OF_MEMORY
        finally:
            worker.stop()


def test_a_failed_checkpoint_or_upload_loses_nothing(
    client, new_worker, create, build, store_flags, tmp_path, namespace
):
    worker = new_worker("w1", *store_flags, runsc=build)
    with small_disk(worker.worker_dir / "sandboxes", "1m"):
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
        eventually(lambda: not stored_files(store_flags[1]))
    assert sandbox_state(client, "box") == "RUNNING"
    assert list(client.iter_snapshots()) == []
    assert wait_for_count(client, "box", wait_for_count(client, "box")[1])[0] == number

    checkpoint(client)
    restore(client)
    assert wait_for_count(client, "box")[0] == number


WRITING = r"subprocess.Popen .*'checkpoint', .*/sandboxes/[0-9a-f]{16}"
# Each snapshot is named for the step at which its worker is killed.
STEPS = {
    "writing": (WRITING, r"open .*/checkpoint/alive"),
    "packing": (WRITING, r"open .*/.pages/copies/\w+/0', "),
    "uploading": (WRITING, r"open .*/snapshot-cache/.*/manifest.json', 'r'"),
    "stored": (WRITING, r"open .*/snapshot-cache', "),
}


def test_a_sandbox_survives_sigkill_of_its_worker_during_a_checkpoint(
    client, new_worker, create, build, store_flags
):
    worker = new_worker("w1", *store_flags, runsc=build, env=tripwire(*STEPS["writing"]))
    number, _ = wait_for_count(client, create().sandbox_id)
    stored = Path(store_flags[1].removeprefix("file://"))
    for step, following in itertools.pairwise([*STEPS, None]):
        with refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
            checkpoint(client.with_options(retry=False), step)
        worker.wait_for_tripwire()
        assert any(stored.glob("*/.pages/copies/*/0")) == (step != "writing")
        worker.env |= tripwire(*STEPS.get(following, ()))
        worker.restart()
        eventually(lambda: sandbox_state(client, "box") == "RUNNING")
        assert wait_for_count(client, "box", wait_for_count(client, "box")[1])[0] == number
        eventually(lambda: not stored_files(stored))
        assert list(client.iter_snapshots()) == []
    checkpoint(client, "stored")
    assert wait_for_count(client, restore(client, "stored").sandbox_id)[0] == number


def test_the_old_build_keeps_trying_to_resume(client, borrow_worker, create, tmp_path):
    borrow_worker(OLD_RUNSC)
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


def test_a_stalled_upload_shows_progress_and_yields_to_a_stop(client, new_worker, create):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        env |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        new_worker("w1", "--snapshot-store", "s3://bucket", env=env)
        create()
        checkpointing = ThreadPoolExecutor().submit(checkpoint, client)
        eventually(
            lambda: "uploading" in client.get_sandbox(sandbox_id="box").sandbox.progress.step
        )
        with refused("FAILED_PRECONDITION", "SANDBOX_NOT_RUNNING"):
            checkpoint(client, leave_running=True)
        assert (
            client.with_options(timeout=30).stop_sandbox(sandbox_id="box").sandbox.exit_code == 143
        )
        assert checkpointing.exception(30).reason == "SANDBOX_NOT_RUNNING"


def test_a_sandbox_that_ends_while_its_root_is_stored_keeps_its_exit_code(
    client, new_worker, create, tmp_path
):
    (data := tmp_path / "shared").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as bucket:
        env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{bucket.getsockname()[1]}"}
        env |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        worker = new_worker("w1", "--snapshot-store", "s3://bucket", env=env)
        script = "until [ -e /data/go ]; do sleep 0.05; done; exit 3"
        launch_id = create(
            script=script, mounts=[{"source": str(data), "target": "/data"}]
        ).launch_id
        checkpointing = ThreadPoolExecutor().submit(checkpoint, client)
        eventually(lambda: sandbox_state(client, "box") == "CHECKPOINTING")
        (data / "go").touch()
        eventually(
            lambda: (worker.worker_dir / "sandboxes" / launch_id / "exit").read_text().strip()
        )
    assert checkpointing.exception(90).reason == "SNAPSHOT_UNREACHABLE"
    assert wait_until_ended(client, "box").state == pb.SANDBOX_STATE_EXITED
    assert wait_until_ended(client, "box").exit_code == 3
