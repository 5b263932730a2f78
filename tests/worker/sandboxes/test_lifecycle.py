"""Sandboxes under real runsc, through the whole stack."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition
from tests.support.builders import refused
from tests.support.leftovers import cgroups
from tests.support.processes import eventually
from tests.support.sandboxes import execute, is_all_free, logs, sandbox_state, wait_until_ended

SECRET = "hunter2-of-the-tenant"


def test_a_sandbox_runs_execs_streams_logs_and_stops(
    client, borrow_worker, create, build, tmp_path
):
    worker = borrow_worker(build)
    for name in ("in", "o,u t"):
        (tmp_path / name).mkdir()
    (tmp_path / "in/file").write_text("mounted")
    mounts = [
        {"source": f"{tmp_path}/in", "target": "/in", "read_only": True},
        {"source": f"{tmp_path}/o,u t", "target": "/out"},
    ]
    script = "trap 'echo bye; exit 3' TERM; echo hello; echo oops >&2; sleep 600 & wait"
    sandbox = create(
        "box", script, mounts=mounts, shm_size_bytes=2**20, working_dir="/in", resources={}
    )
    assert sandbox.worker_id == worker.id
    assert sandbox_state(client, "box") == "RUNNING"
    assert sandbox.resources.cpu_millis == 500
    assert sandbox.resources.memory_bytes == 512 * 2**20

    assert execute(client, "box", "cat file; echo made >/out/file; exit 7") == ("mounted", 7)
    assert (tmp_path / "o,u t/file").read_text() == "made\n"
    assert "Read-only" in execute(client, "box", "touch /in/other")[0]
    fill = "head -c {} /dev/zero >/dev/shm/x"
    assert [execute(client, "box", fill.format(size))[1] for size in (500_000, 2_000_000)] == [0, 1]
    assert "eth" not in execute(client, "box", "cat /proc/net/dev")[0]
    assert execute(client, "box", "head -c 5000000 /dev/zero") == ("\0" * 5_000_000, 0)
    assert (
        execute(client, "box", "echo a >/tmp/a; touch /bin/mine 2>/dev/null; cat /tmp/a")[0]
        == "a\n"
    )
    assert not Path(sandbox.source, "bin/mine").exists()

    following = client.stream_logs(sandbox_id="box", follow=True)
    first = next(following)
    stopped = client.stop_sandbox(sandbox_id="box").sandbox
    assert stopped.state == pb.SANDBOX_STATE_STOPPED
    assert stopped.exit_code == 3
    assert b"".join(piece.stdout for piece in (first, *following)) == b"hello\nbye\n"
    assert b"".join(piece.stderr for piece in client.stream_logs(sandbox_id="box")) == b"oops\n"
    assert is_all_free(client, worker.id)
    assert worker.leftovers() == ([], [])
    assert client.stop_sandbox(sandbox_id="box").sandbox == stopped
    assert not client.stop_sandbox(sandbox_id="never-was").HasField("sandbox")
    assert list(client.iter_sandboxes()) == []
    assert stopped in client.iter_sandboxes(include_ended=True)
    with refused("FAILED_PRECONDITION", "SANDBOX_NOT_RUNNING"):
        execute(client, "box", "true")


def test_memory_and_cpu_limits_are_enforced(client, borrow_worker, create, build):
    worker = borrow_worker(build)
    before = len(worker.records())
    create("hog", "x=x; while :; do x=$x$x; done", resources={"memory_bytes": 96 * 2**20})
    hog = wait_until_ended(client, "hog")
    assert hog.state == pb.SANDBOX_STATE_OUT_OF_MEMORY
    assert hog.exit_code == 137
    assert "96Mi" in hog.state_reason
    spinner = create("spinner", "while :; do :; done", resources={"cpu_millis": 250})
    (counts,) = (
        path
        for group in cgroups()
        if spinner.launch_id in group.name
        and (path := group / "cpu.stat").exists()
        and "nr_throttled" in path.read_text()
    )
    eventually(
        lambda: int(dict(map(str.split, counts.read_text().splitlines()))["nr_throttled"]) > 10
    )
    assert len(worker.records()) == before + 2


def test_short_and_failed_commands_release_their_capacity(client, borrow_worker, create, rootfs):
    worker = borrow_worker()
    request = {"spec": {"rootfs": str(rootfs), "command": ["sh", "-c", "echo once; exit 5"]}}
    first = client.create_sandbox(sandbox_id="job", request_id="r1", **request).sandbox
    assert wait_until_ended(client, "job").exit_code == 5
    assert logs(client, "job") == "once\n"
    retried = client.create_sandbox(sandbox_id="job", request_id="r1", **request).sandbox
    assert retried.launch_id == first.launch_id
    eventually(lambda: is_all_free(client, worker.id))
    assert client.create_sandbox(sandbox_id="job", **request).sandbox.launch_id != first.launch_id
    with refused("FAILED_PRECONDITION", "START_FAILED") as caught:
        create("bad", command=["no-such-program"], env={"PATH": "/a-secret-path"})
    assert "no-such-program" in str(caught.value)
    assert "a-secret-path" not in str(caught.value) + worker.log
    assert sandbox_state(client, "bad") == "FAILED"
    eventually(lambda: is_all_free(client, worker.id) and worker.leftovers() == ([], []))


def test_the_same_id_twice_starts_one_sandbox(client, borrow_worker, create):
    worker = borrow_worker()
    before = set(worker.records())
    with ThreadPoolExecutor(6) as pool:
        sandboxes = list(pool.map(lambda _: create(env={"A": "1"}), range(6)))
    (launch_id,) = set(worker.records()) - before
    assert {sandbox.launch_id for sandbox in sandboxes} == {launch_id}
    for other in ({"script": "sleep 1", "env": {"A": "1"}}, {"env": {"A": "2"}}):
        with refused("ALREADY_EXISTS"):
            create(**other)
    assert sandbox_state(client, "box") == "RUNNING"


def test_env_values_are_secrets(client, server, borrow_worker, create, store_flags):
    worker = borrow_worker()
    assert worker.env["REWARM_LOG_LEVEL"] == "debug"
    create(env={"API_KEY": SECRET})
    waiting = client.exec_sandbox(
        sandbox_id="box", command=["sh", "-c", "echo $API_KEY; sleep 600"]
    )
    assert next(waiting).stdout.decode().strip() == SECRET
    for proc in psutil.process_iter(["cmdline", "environ"]):
        assert SECRET not in repr((proc.info["cmdline"], proc.info["environ"]))
    waiting.close()
    eventually(lambda: "sleep 600" not in execute(client, "box", "ps")[0])
    client.checkpoint_sandbox(sandbox_id="box", snapshot_id="s", leave_running=True)

    def files_with_secret():
        found = []
        for folder in (worker.folder, store_flags[1].removeprefix("file://")):
            for path in (
                Path(parent, name) for parent, _, names in os.walk(folder) for name in names
            ):
                # Files are being deleted meanwhile.
                with contextlib.suppress(FileNotFoundError):
                    if path.is_file() and SECRET.encode() in path.read_bytes():
                        found.append(path)
        return found

    assert {path.stat().st_mode & 0o777 for path in files_with_secret()} == {0o600}
    assert not {"manifest.json", "record.json", "worker.out"} & {
        path.name for path in files_with_secret()
    }
    shown = repr((list(client.iter_sandboxes()), client.get_worker(worker_id=worker.id)))
    assert SECRET not in shown + server.log + server.redis.contents().decode()
    client.delete_snapshot(snapshot_id="s")
    client.stop_sandbox(sandbox_id="box")
    eventually(lambda: not files_with_secret())
    assert (
        json.loads((worker.worker_dir / "identity.json").read_text())["secret"]
        not in shown + worker.log
    )


def test_a_start_moves_on_from_a_worker_that_fails(client, new_worker, create, store_flags):
    broken = new_worker("broken", *store_flags, own_runsc=True)
    new_worker("good", *store_flags)
    next(broken.worker_dir.glob("runsc/*/runsc")).write_text("#!/bin/sh\nkill -9 $PPID\n")
    landed = {
        create(f"box{number}", "sleep 600", resources={"cpu_millis": 200}).worker_id
        for number in range(8)
    }
    assert landed == {"good"}


def test_a_stop_during_an_exec_is_no_output_of_the_command(client, borrow_worker, create, build):
    borrow_worker(build)
    create()
    running = client.exec_sandbox(sandbox_id="box", command=["sh", "-c", "echo up; sleep 600"])
    next(running)
    client.stop_sandbox(sandbox_id="box", grace_period={})
    try:
        last = next(running)
    except FailedPrecondition as error:
        last = error.reason
    # The command may be seen to die before its sandbox does.
    assert last in ("SANDBOX_NOT_RUNNING", pb.ExecSandboxResponse(exit_code=137))
