"""A worker keeps its host usable: processes, memory and the disk."""

import contextlib
import json
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition
from rewarm_worker.settings import Settings
from rewarm_worker.system import logs as log_files
from rewarm_worker.system import shim
from tests.support.builders import refused, worker_states
from tests.support.leftovers import cgroups
from tests.support.processes import eventually
from tests.support.sandboxes import (
    NEW_RUNSC,
    OLD_RUNSC,
    execute,
    logs,
    sandbox_state,
    wait_until_ended,
)
from tests.support.snapshots import checkpoint, restore, small_disk

MIB = 2**20
FORKS = "for i in $(seq 40); do sleep 600 >/dev/null 2>&1 & done"


@pytest.mark.parametrize(
    "kind", [{"runsc": OLD_RUNSC}, {"runsc": NEW_RUNSC}, {"sandbox_class": "container"}], ids=str
)
def test_a_sandbox_gets_no_more_processes_than_its_limit(client, borrow, create, kind):
    borrow(**kind)
    spec = {"sandbox_class": kind.get("sandbox_class", "gvisor"), "resources": {"cpu_millis": 1000}}
    create("few", f"({FORKS}); echo over; exec sleep 600", max_processes=20, **spec)
    eventually(lambda: logs(client, "few"))
    assert b"can't fork" in b"".join(each.stderr for each in client.stream_logs(sandbox_id="few"))
    assert sandbox_state(client, "few") == "RUNNING"


def test_an_exec_beyond_the_limit_on_processes_names_the_limit(client, borrow, create):
    borrow()
    create(script="sleep 600 & " * 15 + "echo full; wait", max_processes=16)
    eventually(lambda: logs(client, "box"))
    with refused("FAILED_PRECONDITION", "TOO_MANY_PROCESSES"):
        execute(client, "box", "true")


def test_the_limit_on_processes_has_a_default_and_survives_a_restore(client, borrow, create):
    borrow()
    create()
    checkpoint(client)
    launch_id = restore(client).launch_id
    assert execute(client, "box", "ulimit -Hu") == ("2048\n", 0)
    (limit,) = (it for each in cgroups() if launch_id in each.name for it in each.glob("pids.max"))
    assert limit.read_text().strip().isdigit()


@pytest.mark.parametrize(
    ("host", "offered"), [(256, 128), (1024, 768), (10_240, 9216), (MIB, MIB - 16_384)]
)
def test_some_memory_is_kept_back_for_the_host(host, offered):
    assert Settings(sandbox_class="gvisor").allocatable(1000, host * MIB) == (1000, offered * MIB)


@pytest.fixture
def cramped(hosting, store):
    """A worker whose own folder is a disk of 96 MiB."""
    process = hosting("w1", *store)
    process.kill()
    with small_disk(process.worker_dir, "96m"):
        try:
            yield process.restart()
        finally:
            process.stop()


@contextlib.contextmanager
def full(folder):
    with contextlib.suppress(OSError), (folder / "filler").open("wb", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass
    try:
        yield
    finally:
        (folder / "filler").unlink()


def test_unused_images_make_room_for_new_ones(
    client, cramped, create, start_registry, image_layout, tmp_path
):
    registry = start_registry()
    layout = shutil.copytree(image_layout.removesuffix(":v1"), tmp_path / "layout")
    for number in range(7):
        (tmp_path / "ballast").write_bytes(os.urandom(12 * MIB))
        insert = [
            "umoci",
            "insert",
            "--image",
            f"{layout}:v1",
            "--tag",
            "big",
            tmp_path / "ballast",
            "/ballast",
        ]
        subprocess.run(insert, check=True)
        create(f"job{number}", "true", image=registry.push(f"{layout}:big"))
        assert wait_until_ended(client, f"job{number}").exit_code == 0


def test_an_ended_sandboxs_log_makes_room_and_says_so(client, cramped, create):
    for name in ("older", "newer"):
        create(name, f"head -c {25 * MIB} /dev/zero", resources={"cpu_millis": 2000})
        wait_until_ended(client, name)
    create()
    checkpoint(client)
    assert list(client.stream_logs(sandbox_id="older")) == [
        pb.StreamLogsResponse(lost_bytes=25 * MIB)
    ]
    assert wait_until_ended(client, "older").exit_code == 0


def test_a_checkpoint_that_cannot_fit_costs_no_log(client, cramped, create):
    create("job", "head -c 100000 /dev/zero")
    wait_until_ended(client, "job")
    script = f"head -c {120 * MIB} /dev/zero >/tmp/big; echo ready; sleep 600"
    create(script=script, resources={"memory_bytes": 400 * MIB, "cpu_millis": 1000})
    eventually(lambda: logs(client, "box"))
    with refused("FAILED_PRECONDITION", "DISK_FULL"):
        checkpoint(client)
    assert len(logs(client, "job")) == 100_000


class FullRegistry(BaseHTTPRequestHandler):
    def do_GET(self):
        error = {"code": "UNKNOWN", "message": "write /var/lib/registry: no space left on device"}
        self.send_response(200 if self.path == "/v2/" else 400)
        self.end_headers()
        self.wfile.write(json.dumps({"errors": [error]}).encode())


def test_a_registrys_full_disk_is_not_the_workers(borrow, create):
    borrow()
    with HTTPServer(("127.0.0.1", 0), FullRegistry) as registry:
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        with refused("FAILED_PRECONDITION", "IMAGE_PULL_FAILED") as caught:
            create(image=f"127.0.0.1:{registry.server_port}/any@sha256:{'0' * 64}")
        registry.shutdown()
    assert "no space left on device" in str(caught.value)


def test_a_sandbox_whose_record_is_lost_keeps_its_root(client, cramped, create, rootfs, tmp_path):
    own = shutil.copytree(rootfs, tmp_path / "own", symlinks=True)
    (own / "model").write_text("weights")
    launch_id = create(rootfs=str(own)).launch_id
    cramped.kill()
    (cramped.worker_dir / "sandboxes" / launch_id / "record.json").write_text("junk")
    cramped.restart()
    eventually(lambda: client.get_sandbox(sandbox_id="box").sandbox.warnings)
    create("job", "head -c 100000 /dev/zero")
    wait_until_ended(client, "job")
    with full(cramped.worker_dir):
        # The log is the last to have been used, and so the last to go.
        eventually(lambda: not logs(client, "job"))
    assert execute(client, "box", "cat /model") == ("weights", 0)


def test_an_engine_loses_only_the_unused_images_that_the_worker_pulled(
    client, hosting, create, start_registry, rootfs, tmp_path
):
    def images():
        return set(process.run("podman", "images", "--format={{.Repository}}").split())

    image, process = start_registry().image, hosting("w1", "--sandbox-class", "container")
    process.run("podman", "import", shutil.make_archive(tmp_path / "own", "tar", rootfs), "own")
    process.kill()
    with small_disk(process.worker_dir, "32m"):
        process.restart()
        create(image=image, sandbox_class="container")
        with full(process.worker_dir):
            eventually(lambda: worker_states(client) == {"w1": "UNHEALTHY"})
            assert images() == {"localhost/own", image.removesuffix(":v1")}
            client.stop_sandbox(sandbox_id="box", grace_period={"nanos": 1})
        with full(process.worker_dir):
            eventually(lambda: images() == {"localhost/own"})
        process.stop()


def test_a_full_worker_keeps_exit_codes_restarts_and_stops(client, cramped, create, tmp_path):
    (data := tmp_path / "shared").mkdir()
    mounts = [{"source": str(data), "target": "/data", "read_only": True}]
    create(
        "job", "until [ -e /data/go ]; do sleep 0.05; done; echo last words; exit 7", mounts=mounts
    )
    create()
    checkpoint(client, "cached", leave_running=True)
    eventually(lambda: not shutil.rmtree(next(cramped.worker_dir.glob("snapshot-cache/*"))))
    with full(cramped.worker_dir):
        eventually(lambda: worker_states(client) == {"w1": "UNHEALTHY"})
        (data / "go").touch()
        assert wait_until_ended(client, "job").exit_code == 7
        assert list(client.stream_logs(sandbox_id="job")) == [pb.StreamLogsResponse(lost_bytes=11)]
        assert execute(client, "box", "echo still here") == ("still here\n", 0)
    with full(cramped.worker_dir):
        cramped.restart()
        assert "is full" in client.get_worker(worker_id="w1").worker.state_reason
        assert client.stop_sandbox(sandbox_id="box").sandbox.exit_code == 143
        cramped.restart()
        assert wait_until_ended(client, "job").exit_code == 7
        assert sandbox_state(client, "box") == "STOPPED"
    eventually(lambda: worker_states(client) == {"w1": "READY"})
    assert restore(client, "cached").start == pb.START_KIND_WARM


def test_a_worker_whose_log_is_on_the_full_disk_says_what_is_wrong(
    client, hosting, create, tmp_path
):
    process = hosting()
    process.kill()
    with small_disk(tmp_path / "logs", "64k"):
        process.log_path = tmp_path / "logs/worker.out"
        process.log_path.touch()
        process.restart()
        with full(tmp_path / "logs"):
            for number in range(8):
                create(f"job{number}", "exit 3")
                assert wait_until_ended(client, f"job{number}").exit_code == 3
        process.kill()
    process.log_path = tmp_path / "worker.out"


def test_a_start_moves_on_from_a_host_that_fails(client, hosting, create, store):
    broken, _ = hosting("broken", *store), hosting("good", *store)
    next(broken.worker_dir.glob("runsc/*/runsc")).write_text("#!/bin/sh\nkill -9 $PPID\n")
    landed = {
        create(f"box{number}", "sleep 600", resources={"cpu_millis": 200}).worker_id
        for number in range(8)
    }
    assert landed == {"good"}


def test_an_image_that_does_not_fit_names_the_disk(client, cramped, create, rootfs, tmp_path):
    big = shutil.copytree(rootfs, tmp_path / "big", symlinks=True)
    (big / "ballast").write_bytes(os.urandom(80 * MIB))
    with refused("FAILED_PRECONDITION", "DISK_FULL"):
        create(rootfs=str(big))
    assert create().state == pb.SANDBOX_STATE_RUNNING


def test_a_stop_during_an_exec_is_no_output_of_the_command(client, borrow, create, build):
    borrow(build)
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


async def test_a_reader_that_falls_behind_is_told_how_much_it_has_lost(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shim, "LOG_BYTES", 10)
    log, (pipe, command), is_running = shim.Log(), os.pipe(), True

    def write(*lines):
        for line in lines:
            os.write(command, line)
            log.copy(pipe, 1)

    write(b"first line")
    following = log_files.read(tmp_path, lambda: is_running)
    assert (await anext(following)).stdout == b"first line"
    write(b"lost", b"lost too", b"third line", b"last")
    is_running = False
    rest = [each.lost_bytes or each.stdout async for each in following]
    assert rest == [12, b"third line", b"last"]
