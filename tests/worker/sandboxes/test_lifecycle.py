"""Sandboxes under real runsc, through the whole stack."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._system import commands
from tests.support.builders import refused, worker, worker_states
from tests.support.leftovers import cgroups
from tests.support.processes import Process, eventually
from tests.support.sandboxes import (
    execute,
    is_all_free,
    logs,
    sandbox_state,
    wait_for_count,
    wait_until_ended,
)

SECRET = "hunter2-of-the-tenant"


def test_run_exec_logs_and_stop(client, borrow, create, build, tmp_path):
    process = borrow(build)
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
    assert sandbox.worker_id == process.id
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
    assert b"".join(each.stdout for each in (first, *following)) == b"hello\nbye\n"
    assert b"".join(each.stderr for each in client.stream_logs(sandbox_id="box")) == b"oops\n"
    assert is_all_free(client, process.id)
    assert process.leftovers() == ([], [])
    assert client.stop_sandbox(sandbox_id="box").sandbox == stopped
    assert not client.stop_sandbox(sandbox_id="never-was").HasField("sandbox")
    assert list(client.iter_sandboxes()) == []
    assert stopped in client.iter_sandboxes(include_ended=True)
    with refused("FAILED_PRECONDITION", "SANDBOX_NOT_RUNNING"):
        execute(client, "box", "true")


def test_limits_are_real(client, borrow, create, build):
    process = borrow(build)
    before = len(process.records())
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
    assert len(process.records()) == before + 2


def test_short_and_failed_commands(client, borrow, create, rootfs):
    process = borrow()
    request = {"spec": {"rootfs": str(rootfs), "command": ["sh", "-c", "echo once; exit 5"]}}
    first = client.create_sandbox(sandbox_id="job", request_id="r1", **request).sandbox
    assert wait_until_ended(client, "job").exit_code == 5
    assert logs(client, "job") == "once\n"
    retried = client.create_sandbox(sandbox_id="job", request_id="r1", **request).sandbox
    assert retried.launch_id == first.launch_id
    eventually(lambda: is_all_free(client, process.id))
    assert client.create_sandbox(sandbox_id="job", **request).sandbox.launch_id != first.launch_id
    with refused("FAILED_PRECONDITION", "START_FAILED") as caught:
        create("bad", command=["no-such-program"], env={"PATH": "/a-secret-path"})
    assert "no-such-program" in str(caught.value)
    assert "a-secret-path" not in str(caught.value) + process.log
    assert sandbox_state(client, "bad") == "FAILED"
    eventually(lambda: is_all_free(client, process.id) and process.leftovers() == ([], []))


def test_the_same_id_twice_starts_one_sandbox(client, borrow, create):
    process = borrow()
    before = set(process.records())
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: create(env={"A": "1"}), range(6)))
    (launch_id,) = set(process.records()) - before
    assert {each.launch_id for each in answers} == {launch_id}
    for other in ({"script": "sleep 1", "env": {"A": "1"}}, {"env": {"A": "2"}}):
        with refused("ALREADY_EXISTS"):
            create(**other)
    assert sandbox_state(client, "box") == "RUNNING"


def test_env_values_are_secrets(client, server, borrow, create, store):
    process = borrow()
    assert process.env["REWARM_LOG_LEVEL"] == "debug"
    create(env={"API_KEY": SECRET})
    waiting = client.exec_sandbox(
        sandbox_id="box", command=["sh", "-c", "echo $API_KEY; sleep 600"]
    )
    assert next(waiting).stdout.decode().strip() == SECRET
    for each in psutil.process_iter(["cmdline", "environ"]):
        assert SECRET not in repr((each.info["cmdline"], each.info["environ"]))
    assert any(process.host_dir.rglob("*.exec-*"))
    waiting.close()
    eventually(lambda: not any(process.host_dir.rglob("*.exec-*")))
    eventually(lambda: "sleep 600" not in execute(client, "box", "ps")[0])
    client.checkpoint_sandbox(sandbox_id="box", snapshot_id="s", leave_running=True)

    def holders():
        found = []
        for folder in (process.folder, store[1].removeprefix("file://")):
            for path in (
                Path(parent, name) for parent, _, names in os.walk(folder) for name in names
            ):
                # Files are being deleted meanwhile.
                with contextlib.suppress(FileNotFoundError):
                    if path.is_file() and SECRET.encode() in path.read_bytes():
                        found.append(path)
        return found

    assert {path.stat().st_mode & 0o777 for path in holders()} == {0o600}
    assert not {"manifest.json", "record.json", "worker.out"} & {path.name for path in holders()}
    shown = repr((list(client.iter_sandboxes()), client.get_worker(worker_id=process.id)))
    assert SECRET not in shown + server.log + server.redis.contents().decode()
    client.delete_snapshot(snapshot_id="s")
    client.stop_sandbox(sandbox_id="box")
    eventually(lambda: not holders())
    assert (
        json.loads((process.worker_dir / "identity.json").read_text())["secret"]
        not in shown + process.log
    )


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_sandboxes_outlive_their_worker(client, borrow, create, how, tmp_path):
    process = borrow()
    (tmp_path / "shared").mkdir()
    number, _ = wait_for_count(client, create().sandbox_id)
    script = "echo before; until [ -e /s/go ]; do sleep 0.05; done; echo after; exit 9"
    job = create("job", script, mounts=[{"source": f"{tmp_path}/shared", "target": "/s"}])
    process.send(how)
    process.popen.wait()
    with refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
        logs(client, "box")
    (tmp_path / "shared/go").touch()
    eventually(
        lambda: (process.worker_dir / "sandboxes" / job.launch_id / "exit").read_text().strip()
    )

    process.restart()
    assert wait_until_ended(client, "job").exit_code == 9
    assert logs(client, "job") == "before\nafter\n"
    assert wait_for_count(client, "box", wait_for_count(client, "box")[1])[0] == number
    assert execute(client, "box", "echo adopted") == ("adopted\n", 0)
    assert client.stop_sandbox(sandbox_id="box").sandbox.exit_code == 143
    eventually(lambda: is_all_free(client, process.id) and process.leftovers() == ([], []))


def test_a_sandbox_whose_record_is_lost_is_adopted_by_its_label(client, borrow, create):
    process = borrow()
    running, dead = (
        process.worker_dir / "sandboxes" / create(each).launch_id for each in ("box", "dead")
    )
    process.kill()
    os.kill(int((dead / "pid").read_text()), signal.SIGKILL)
    eventually(lambda: not any(dead.name in str(each.info) for each in process.leftovers()[0]))
    for folder in (running, dead):
        (folder / "record.json").write_text("{")
    process.restart()
    eventually(lambda: not dead.exists())
    assert [each for each in cgroups() if dead.name in each.name] == []
    assert "record was lost" in client.get_sandbox(sandbox_id="box").sandbox.warnings[0]
    assert not is_all_free(client, process.id)
    with refused("FAILED_PRECONDITION") as caught:
        client.checkpoint_sandbox(sandbox_id="box", snapshot_id="s")
    assert "record was lost" in str(caught.value)
    client.stop_sandbox(sandbox_id="box")
    assert is_all_free(client, process.id)
    assert process.leftovers() == ([], [])


def test_a_recordless_folder_is_cleared_in_the_end(client, borrow, create):
    process = borrow()
    dead = process.worker_dir / "sandboxes" / create().launch_id
    process.kill()
    os.kill(int((dead / "pid").read_text()), signal.SIGKILL)
    (dead / "record.json").write_text("{")
    # A cgroup that has a child cannot be removed.
    group = next(
        each for each in cgroups() if dead.name in each.name and list(each.glob("memory.*"))
    )
    (group / "obstacle").mkdir()
    try:
        process.restart().wait_for_log("could not clear a folder")
    finally:
        (group / "obstacle").rmdir()
    eventually(lambda: not dead.exists())
    assert [each for each in cgroups() if dead.name in each.name] == []


def test_a_process_that_only_waits_to_be_reaped_has_ended():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert commands.is_running(child.pid)
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert not commands.is_running(child.pid)


# Has the kernel hold a process at its exit, whatever the cause: PTRACE_SEIZE, PTRACE_O_TRACEEXIT.
HOLD_AT_EXIT = """
import ctypes, signal, sys
assert ctypes.CDLL(None).ptrace(0x4206, int(sys.argv[1]), None, 0x40) == 0
print("holding", flush=True)
signal.pause()
"""


@contextlib.contextmanager
def unkillable(process, sandbox, folder):
    """Unlike the freezer, this outlasts SIGKILL under either version of cgroups."""
    (state_file,) = process.host_dir.glob(f"runsc/{sandbox.launch_id}*.state")
    pid = json.loads(state_file.read_text())["sandbox"]["pid"]
    holder = Process([sys.executable, "-c", HOLD_AT_EXIT, pid], folder, "holder").start()
    try:
        holder.wait_until(lambda: "holding" in holder.log)
        yield
    finally:
        holder.kill()


def test_a_stop_escalates_and_a_survivor_keeps_its_room(client, borrow, create, tmp_path):
    process = borrow()
    wait_for_count(client, create("deaf", "trap '' TERM; echo 1 1; sleep 600").sandbox_id)
    patient = ThreadPoolExecutor().submit(
        client.stop_sandbox, sandbox_id="deaf", grace_period={"seconds": 600}
    )
    eventually(lambda: sandbox_state(client, "deaf") == "STOPPING")
    stopped = client.stop_sandbox(sandbox_id="deaf", grace_period={"nanos": 300_000_000})
    assert stopped.sandbox.exit_code == 137
    assert patient.result(30) == stopped
    with unkillable(process, create(), tmp_path):
        with refused("FAILED_PRECONDITION", "SANDBOX_UNKILLABLE"):
            client.stop_sandbox(sandbox_id="box", grace_period={"nanos": 1})
        eventually(lambda: worker_states(client)[process.id] == "UNHEALTHY")
        assert sandbox_state(client, "box") == "STOPPING"
        assert not is_all_free(client, process.id)
    eventually(
        lambda: worker_states(client)[process.id] == "READY" and is_all_free(client, process.id)
    )
    assert sandbox_state(client, "box") == "STOPPED"


def test_host_paths_open_only_under_allow_path(client, borrow, create, tmp_path):
    process = borrow()
    (tmp_path / "link").symlink_to("/etc")
    for path, reason in (
        ("/etc", "PATH_NOT_ALLOWED"),
        (f"{tmp_path}/link", "PATH_NOT_ALLOWED"),
        (f"{tmp_path.parent}-sibling", "PATH_NOT_ALLOWED"),
        (str(process.folder), "PATH_NOT_ALLOWED"),
        (f"{process.worker_dir}/sandboxes", "PATH_NOT_ALLOWED"),
        (f"{tmp_path}/absent", "PATH_NOT_FOUND"),
    ):
        for spec in ({"rootfs": path}, {"mounts": [{"source": path, "target": "/m"}]}):
            with refused("FAILED_PRECONDITION", reason):
                create(**spec)
    assert is_all_free(client, process.id)


def test_only_the_control_plane_may_call_a_worker(client, borrow):
    process = borrow()
    identity = json.loads((process.worker_dir / "identity.json").read_text())
    trust = grpc.ssl_channel_credentials(identity["certificate"].encode())
    address = client.get_worker(worker_id=process.id).worker.address
    with grpc.secure_channel(
        address, trust, [("grpc.ssl_target_name_override", protocol.TLS_NAME)]
    ) as channel:
        ping = channel.unary_unary("/rewarm.host.v1.HostService/Ping")
        for secret in ("", process.env["REWARM_TOKEN"]):
            with pytest.raises(grpc.RpcError) as caught:
                ping(b"", metadata=[("authorization", f"Bearer {secret}")], timeout=30)
            assert caught.value.code().name == "UNAUTHENTICATED"
        assert ping(b"", metadata=[("authorization", f"Bearer {identity['secret']}")]) == b""


def test_a_second_worker_on_one_data_folder_is_refused(client, borrow, create):
    first = borrow()
    number, count = wait_for_count(client, create().sandbox_id)
    second = subprocess.run(
        first.command, env=first.env, capture_output=True, text=True, timeout=60
    )
    (line,) = second.stderr.splitlines()
    assert second.returncode == 1
    assert str(first.folder / "data") in line
    assert "another worker with this id" in line
    assert wait_for_count(client, "box", count)[0] == number


def test_a_worker_that_cannot_be_called_is_passed_over_and_named(client, hosting, borrow, create):
    client.register_worker(worker("foreign"))
    with refused("FAILED_PRECONDITION") as caught:
        create()
    assert "takes no calls" in str(caught.value)
    hosting("astray", "--advertise", "127.0.0.1:1")
    with refused("UNAVAILABLE", "WORKER_UNREACHABLE") as caught:
        create(via=client.with_options(retry=False))
    assert 'cannot reach worker "astray" at "127.0.0.1:1"' in str(caught.value)
    assert is_all_free(client, "astray")
    good = borrow()
    assert {
        create(f"box{number}", "sleep 600", resources={"cpu_millis": 250}).worker_id
        for number in range(4)
    } == {good.id}


def test_the_cli(client, server, namespace, borrow, run, rootfs, tmp_path):
    worker_id = borrow().id
    env = {"REWARM_SERVER": server.address, "REWARM_TOKEN": server.admin_token}
    env |= {"REWARM_NAMESPACE": namespace, "PASSED": "on"}
    (tmp_path / "env").write_bytes(b"\xef\xbb\xbf# keys\r\nexport A = 'x y' \r\n\r\nB=1=2\r\n")

    def sandbox(*words):
        return run("rewarm", "sandbox", *words, env=env)

    flags = "--rootfs", rootfs, "--env-file", "env", "-e", "PASSED", "--memory", "128Mi"
    job = sandbox(
        "run", "job", *flags, "--attach", "--", "sh", "-c", 'echo "$A|$B|$PASSED"; exit 4'
    )
    assert job.stdout == "x y|1=2|on\n"
    assert job.returncode == 4
    assert (
        sandbox("run", "box", *flags, "--", "sleep", "600").stdout
        == f"Started box on {worker_id}: cold.\n"
    )
    saved = sandbox("checkpoint", "box", "snap", "--ttl", "7d").stdout
    assert "/store/" in saved
    assert "It expires at" in saved
    assert sandbox("restore", "snap", "box").stdout == f"Started box on {worker_id}: warm.\n"
    done = sandbox("exec", "box", "--", "sh", "-c", "echo $A; exit 3")
    assert done.stdout == "x y\n"
    assert done.returncode == 3
    assert "128Mi" in sandbox("get", "box").stdout
    listed = dict(line.split()[:2] for line in sandbox("list", "--all").stdout.splitlines()[1:])
    assert listed["box"] == "running"
    assert listed["job"] == "exited"
    assert sandbox("logs", "job").stdout == job.stdout
    assert sandbox("stop", "box").stdout == "Sandbox box: stopped (143).\n"
