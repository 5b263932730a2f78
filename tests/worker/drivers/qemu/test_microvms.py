"""MicroVMs through the API, on a worker with an old CPU model and one with a newer model.

A boot takes seconds, so most tests start warm from one template.
"""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import rewarm
from rewarm import v1 as pb
from tests.support.builders import candidate_ids, count_rejections, refused
from tests.support.gateway import Visitor
from tests.support.microvms import RESOURCES, microvm_flags, microvm_spec
from tests.support.network_site import HTTPD
from tests.support.processes import Server, eventually
from tests.support.sandboxes import (
    COUNTER,
    Worker,
    execute,
    is_all_free,
    sandbox_state,
    tripwire,
    wait_for_count,
    wait_until_ended,
)
from tests.support.templates import wait_ready

MAX_PROCESSES = 40


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, rootfs):
    folder = tmp_path_factory.mktemp("microvms")
    own = shutil.copytree(rootfs, folder / "rootfs", symlinks=True)
    (own / "note").touch()
    (own / "same-note").hardlink_to(own / "note")
    flags = (
        *microvm_flags(),
        "--allow-path",
        rootfs,
        "--allow-path",
        own,
        "--snapshot-store",
        f"file://{folder}/store",
    )
    with contextlib.ExitStack() as stack:
        server = Server(folder, "--lease-ttl", 3600, "--gateway-listen", "127.0.0.1:0", auth=True)
        stack.callback(server.start().stop)
        workers, token = {}, {"REWARM_TOKEN": server.admin_token}
        for name, model in (("old", "Nehalem"), ("new", "Haswell")):
            workers[name] = Worker(
                folder / name, server, name, *flags, "--cpu-model", model, env=token
            )
            stack.callback(workers[name].start().stop)
        for worker in workers.values():
            worker.wait_for_log('"registered"')
        client = server.client()
        spec = microvm_spec(own, f"({HTTPD}) & {COUNTER}", max_processes=MAX_PROCESSES)
        template = {"template_id": "vm", "spec": spec, "setup": ["echo set up >/note"]}
        client.apply_template(template=template | {"ready_command": ["wget", "-qO-", "localhost"]})
        wait_ready(client, 2, "vm")
        yield SimpleNamespace(client=client, store=folder / "store", **workers)


@pytest.fixture
def client(fleet):
    yield fleet.client
    for sandbox in fleet.client.iter_sandboxes():
        fleet.client.stop_sandbox(sandbox_id=sandbox.sandbox_id, grace_period={})


def start(client, sandbox_id="box", worker_id="old", **fields):
    client.create_sandbox(sandbox_id=sandbox_id, template_id="vm", worker_id=worker_id, **fields)
    return rewarm.Sandbox.from_id(sandbox_id, client=client)


def folder_of(worker, box):
    return worker.worker_dir / "sandboxes" / box.status().launch_id


def qemu_of(worker, box):
    return psutil.Process(int((folder_of(worker, box) / "pid").read_text()))


def flip_a_byte(path):
    with path.open("r+b") as stream:
        byte = os.pread(stream.fileno(), 1, middle := path.stat().st_size // 2)
        os.pwrite(stream.fileno(), bytes([byte[0] ^ 1]), middle)


def test_a_microvm_has_terminals_files_limits_and_a_url(client):
    box = start(client)
    assert box.status().start == pb.START_KIND_WARM
    assert (
        box.run("sh", "-c", "cat /same-note; hostname; uname -s").stdout == "set up\nbox\nLinux\n"
    )

    assert box.run("unshare", "--user", "--map-root-user", "true").exit_code == 0

    box.files.write("/data/blob", content := os.urandom(2**20))
    assert box.files.read_bytes("/data/blob") == content

    shell = box.start("sh", "-c", "read line; stty size </dev/tty; exit 4", tty=True)
    shell.resize(rows=11, columns=77)
    shell.write("go\n")
    assert "11 77" in "".join(chunk.stdout for chunk in shell.output())
    assert shell.wait() == 4

    with Visitor(client.get_sandbox_url(sandbox_id="box", port=80)) as visitor:
        assert visitor.get("/").text == box.files.read("/tmp/www/index.html")

    forks = f"for i in $(seq {MAX_PROCESSES}); do sleep 99 >/dev/null 2>&1 & done"
    assert "can't fork" in box.run("sh", "-c", forks).stderr


def test_qemu_is_confined_and_sees_no_secret_in_its_arguments(fleet, client):
    boxes = [start(client, name, spec={"env": {"KEY": "hunter2"}}) for name in ("one", "two")]
    assert boxes[0].run("sh", "-c", "echo $KEY").stdout == "hunter2\n"
    one, two = (qemu_of(fleet.old, box) for box in boxes)
    assert len({0, *one.uids(), *two.uids()}) == 3
    status = Path(f"/proc/{one.pid}/status").read_text()
    for line in ("CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"):
        assert line in status
    assert list(Path(f"/proc/{one.pid}/root").iterdir()) == []
    assert Path(f"/proc/{one.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink()
    assert "hunter2" not in repr((one.cmdline(), one.environ()))
    assert "/dev/kvm" not in repr([*map(Path.readlink, Path(f"/proc/{one.pid}/fd").iterdir())])


def test_qemu_runs_within_its_sandboxs_cpu_and_memory(fleet, client, limits_of):
    box = start(client, spec={"resources": {"cpu_millis": 750}})
    assert limits_of(qemu_of(fleet.old, box).pid) == (750, RESOURCES["memory_bytes"])


def test_a_move_to_a_newer_cpu_keeps_the_stamp_so_the_way_back_stays_open(fleet, client):
    box = start(client)
    number, count = wait_for_count(client, "box")
    stamp = box.status().runtime_id

    for worker_id in ("new", "old"):
        client.move_sandbox(sandbox_id="box", worker_id=worker_id)
        assert (box.status().worker_id, box.status().runtime_id) == (worker_id, stamp)
        assert wait_for_count(client, "box", count := count + 5)[0] == number
        arguments = qemu_of(getattr(fleet, worker_id), box).cmdline()
        features = arguments[arguments.index("-cpu") + 1].split(",")
        assert ("sse4.2=on" in features, "avx=on" in features) == (True, False)

    newer = client.get_worker(worker_id="new").worker.default_runtime
    assert candidate_ids(client, newer) == ["new"]


def test_clones_have_the_right_time_and_random_state_of_their_own(client):
    box = start(client)
    client.checkpoint_sandbox(sandbox_id=box.id, snapshot_id="parent")
    taken = time.time()
    eventually(lambda: time.time() > taken + 8)
    boot_ids = set()
    for name in ("one", "two"):
        client.create_sandbox(sandbox_id=name, snapshot_id="parent")
        before = int(time.time())
        now, boot_id = execute(client, name, "date +%s; cat /proc/sys/kernel/random/boot_id")[
            0
        ].split()
        assert before - 4 <= int(now) <= time.time()
        boot_ids.add(boot_id)
    assert len(boot_ids) == 2

    snapshot = client.get_snapshot(snapshot_id="parent").snapshot
    variant = client.get_template(template_id="vm").template.variants[0]
    assert (
        snapshot.stored_bytes
        < client.get_snapshot(snapshot_id=variant.snapshot_id).snapshot.stored_bytes / 5
    )


def test_damaged_memory_and_a_damaged_disk_are_fetched_again(fleet, client):
    box = start(client)
    box.files.write("/kept", "yes")
    disk = (folder_of(fleet.old, box) / "disk").resolve()
    original = disk.read_bytes()
    client.checkpoint_sandbox(sandbox_id="box", snapshot_id="damaged")
    newest = max(fleet.old.worker_dir.glob("snapshot-cache/*/memory"), key=os.path.getmtime)
    memory = newest.read_bytes()
    flip_a_byte(disk)
    flip_a_byte(newest)

    client.create_sandbox(sandbox_id="again", snapshot_id="damaged", worker_id="old")
    assert execute(client, "again", "cat /kept") == ("yes", 0)
    assert (disk.read_bytes() == original, newest.read_bytes() == memory) == (True, True)


def test_a_nearly_full_microvm_is_suspended_and_a_full_one_ends_and_says_so(client):
    box = start(client)
    free = "$(awk '/MemFree/ { print $2 - 12000 }' /proc/meminfo)"
    box.run("sh", "-c", f"dd if=/dev/zero of=/most bs=1024 count={free}", check=True)
    box.suspend()
    with refused("FAILED_PRECONDITION", "REBOOT_NOT_ALLOWED"):
        box.update(allow_reboot=True)
    assert box.files.stat("/most").size_bytes > 64 * 2**20
    box.start("sh", "-c", "cat /dev/zero >/fill")
    assert wait_until_ended(client, "box").state == pb.SANDBOX_STATE_OUT_OF_MEMORY
    eventually(lambda: is_all_free(client, "old") and is_all_free(client, "new"))


def test_what_a_microvm_cannot_do_is_refused_by_name(client, rootfs):
    mount = {"source": str(rootfs), "target": "/mnt", "read_only": True}
    with refused("FAILED_PRECONDITION") as caught:
        client.create_sandbox(sandbox_id="box", spec=microvm_spec(rootfs, mounts=[mount]))
    assert count_rejections(caught.value.rejections) == {"CAPABILITY": 2}

    for fields, field in (
        ({"spec": microvm_spec(rootfs), "lifecycle": {"allow_reboot": True}}, "allow_reboot"),
        ({"spec": microvm_spec(rootfs, resources={"memory_bytes": 2**27})}, "memory_bytes"),
        ({"template_id": "vm", "spec": {"resources": {"memory_bytes": 2**29}}}, "memory_bytes"),
        ({"template_id": "vm", "spec": {"resources": {"cpu_millis": 1001}}}, "cpu_millis"),
    ):
        with refused("INVALID_ARGUMENT") as caught:
            client.create_sandbox(sandbox_id="box", **fields)
        assert field in str(caught.value)


def test_an_image_boots_with_its_own_command_and_user(client, start_registry):
    spec = {"sandbox_class": "microvm", "image": start_registry().image, "resources": RESOURCES}
    spec["command"] = ["sh", "-c", "id -u; pwd; echo $MOTTO; seq 20000; exit 9"]
    client.create_sandbox(sandbox_id="box", spec=spec)
    assert wait_until_ended(client, "box").exit_code == 9
    output = b"".join(chunk.stdout for chunk in client.stream_logs(sandbox_id="box")).split()
    assert output == [b"1000", b"/bin", b"warm", *(b"%d" % it for it in range(1, 20001))]


def test_a_killed_qemu_ends_its_sandbox(fleet, client):
    qemu_of(fleet.old, start(client)).send_signal(signal.SIGKILL)
    assert wait_until_ended(client, "box").exit_code == 137
    eventually(lambda: is_all_free(client, "old"))


def test_a_worker_that_dies_in_a_checkpoint_adopts_its_microvms(fleet, client):
    worker, box = fleet.new, start(client, worker_id="new")
    process = box.start("sh", "-c", "read line; echo got $line")
    number, count = wait_for_count(client, "box")
    worker.env |= tripwire("open .*/sandboxes/.*/memory.extents")
    worker.restart()
    with pytest.raises(rewarm.errors.RewarmError):
        client.with_options(retry=False).checkpoint_sandbox(sandbox_id="box", snapshot_id="lost")
    worker.wait_for_tripwire()

    del worker.env["TRIPWIRE"], worker.env["PYTHONPATH"]
    worker.restart()
    eventually(lambda: sandbox_state(client, "box") == "RUNNING")
    assert wait_for_count(client, "box", count + 5)[0] == number
    process.write("it\n")
    assert "".join(chunk.stdout for chunk in process.output()) == "got it\n"
