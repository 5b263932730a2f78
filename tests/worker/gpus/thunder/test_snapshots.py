"""Checkpoints, suspends and moves of sandboxes with virtual GPUs, under real runsc."""

import hashlib
import json
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from tests.support.builders import refused
from tests.support.gpu_site import VIRTUAL
from tests.support.handovers import get, recall, remember
from tests.support.processes import eventually
from tests.support.sandboxes import execute, logs, sandbox_state, tripwire
from tests.support.snapshots import checkpoint, layer_dir, read_unpacked, snapshot_dir

LIBRARY = "/etc/thunder/libthunder.so"
# The first process keeps the credential in its memory, as the library would.
REMEMBERS = "config=$(cat /etc/thunder/config.json); sleep 600"
ON_RESTORE = ["sh", "-c", "/usr/bin/nvidia-smi >/tmp/on-restore"]


def plan(client):
    (impact,) = client.plan_change(remove_worker_ids=["w1"]).sandboxes
    return impact


def call_worker(site, rpc, request):
    """Call w1 as the control plane does, which can send what users cannot."""
    identity = json.loads((site.workers["w1"].worker_dir / "identity.json").read_text())
    trust = grpc.ssl_channel_credentials(identity["certificate"].encode())
    options = [("grpc.ssl_target_name_override", protocol.TLS_NAME)]
    headers = [("authorization", f"Bearer {identity['secret']}")]
    with grpc.secure_channel(site.relay(identity["port"]), trust, options) as channel:
        call = channel.unary_unary(f"/rewarm.host.v1.HostService/{rpc}")
        call(request.SerializeToString(), metadata=headers, timeout=120)


def launch_directly(site, sandbox_id, resources, **fields):
    reserved = site.client.reserve(sandbox_id=sandbox_id, worker_id="w1", resources=resources)
    sandbox = pb.Sandbox(
        sandbox_id=sandbox_id,
        worker_id="w1",
        launch_id=secrets.token_hex(8),
        resources=resources,
        start=pb.START_KIND_WARM if "location" in fields else pb.START_KIND_COLD,
    )
    sandbox.create_time.GetCurrentTime()
    runtime_id = reserved.reservation.runtime_id
    request = calls.LaunchRequest(
        sandbox=sandbox, namespace="default", runtime_id=runtime_id, **fields
    )
    call_worker(site, "Launch", request)


def test_a_snapshot_holds_only_a_revoked_credential_and_clones_share_none(site, client, create):
    create(script=REMEMBERS, env={"LD_PRELOAD": "/own.so"}, on_restore=ON_RESTORE)
    first = site.credential()

    snapshot = checkpoint(client, "warm", leave_running=True)
    client.create_sandbox(sandbox_id="clone", snapshot_id="warm", worker_id="w2")

    original, clone = site.use_gpus(), site.use_gpus("clone")
    assert len({first["clientId"], original, clone}) == 3
    site.wait_for_clients(original, clone)
    paths = *snapshot_dir(snapshot).iterdir(), *layer_dir(snapshot).iterdir()
    stored = b"".join(map(read_unpacked, paths))
    assert first["authToken"].encode() in stored
    assert site.credential()["authToken"].encode() not in stored
    assert execute(client, "clone", "cat /tmp/on-restore")[0].split()[-1] == clone
    assert execute(client, "clone", "echo $LD_PRELOAD")[0] == f"/own.so:{LIBRARY}\n"


def test_no_snapshot_is_stored_unless_the_revocation_is_recorded(site, client, create):
    create()
    own = site.use_gpus()
    launch_id = get(client).launch_id
    request = calls.CheckpointRequest(launch_id=launch_id, request={"snapshot_id": "none"})
    site.server.kill()
    try:
        with pytest.raises(grpc.RpcError) as caught:
            call_worker(site, "Checkpoint", request)
    finally:
        site.restart_server()

    assert "cannot revoke" in caught.value.details()
    assert not list(site.store.glob("default/none/*/*"))
    assert not list(site.store.glob("default/.pages/copies/*/*"))
    assert site.use_gpus() == own


def test_only_a_suspend_goes_on_while_thunder_leaves_a_credential_live(site, client, create):
    create(script=REMEMBERS)
    first = site.use_gpus()
    remember(client, "kept")
    site.thunder.fail("*", times=None)

    # At the second try, the sandbox has no client, but the first is still live.
    for _ in range(2):
        with refused("FAILED_PRECONDITION", "CHECKPOINT_FAILED") as caught:
            client.checkpoint_sandbox(sandbox_id="box", snapshot_id="none")
        assert "Thunder has not confirmed" in str(caught.value)
    assert not list(site.store.glob("default/none/*/*"))
    assert not list(site.store.glob("default/.pages/copies/*/*"))
    client.suspend_sandbox(sandbox_id="box")
    assert site.live_clients() == {first}

    site.thunder.control(faults=[])
    site.wait_for_clients()
    assert recall(client) == ["kept"]


def test_a_suspend_revokes_the_client_and_a_resume_enrolls_before_on_restore(site, client, create):
    create(on_restore=ON_RESTORE)
    first = site.use_gpus()
    remember(client, "kept")

    client.suspend_sandbox(sandbox_id="box")
    site.wait_for_clients()

    assert recall(client) == ["kept"]
    second = execute(client, "box", "cat /tmp/on-restore")[0].split()[-1]
    assert second != first
    assert site.live_clients() == {second}


def test_a_move_revokes_the_source_before_the_target_enrolls(site, client, create):
    create(resources=VIRTUAL | {"gpu_count": 4})
    source = site.use_gpus()
    site.thunder.fail("delete-token", kind="slow", delay=1, times=1)

    assert client.move_sandbox(sandbox_id="box").sandbox.worker_id == "w2"

    target, zone_id = site.use_gpus(), next(iter(site.thunder.state()["zones"]))
    listed = site.thunder.api("GET", "/clients", params={"zoneId": zone_id}).json()["clients"]
    by_id = {member["clientId"]: member for member in listed}
    assert by_id[source]["decommissionedAt"] <= by_id[target]["createdAt"]


def test_a_sandbox_whose_move_fails_runs_on_with_a_new_client(site, client, create):
    launch_id = create(on_restore=["false"]).launch_id
    first = site.use_gpus()

    with refused("FAILED_PRECONDITION", "ON_RESTORE_FAILED"):
        client.move_sandbox(sandbox_id="box")

    assert get(client).launch_id == launch_id
    second = site.use_gpus()
    assert second != first
    site.wait_for_clients(second)


@pytest.mark.parametrize(("route", "status"), [("redeem", 503), ("mint", 400)])
def test_a_checkpoint_during_an_outage_leaves_a_warning_until_thunder_is_back(
    site, client, create, route, status
):
    create()
    site.thunder.fail(route, status=status, times=None)

    client.checkpoint_sandbox(sandbox_id="box", snapshot_id="warm", leave_running=True)

    assert sandbox_state(client, "box") == "RUNNING"
    assert any("not attached" in warning for warning in get(client).warnings)
    eventually(lambda: client.get_fleet_summary().virtual_gpus.impaired_sandbox_count == 1, 60)
    site.thunder.control(faults=[])
    eventually(lambda: not get(client).warnings, 90)
    site.wait_for_clients(site.use_gpus())
    kinds = pb.EVENT_KIND_GPUS_RECOVERED, pb.EVENT_KIND_GPUS_LOST
    assert tuple(event.kind for event in client.iter_events() if event.kind in kinds)[:2] == kinds


def test_a_client_is_replaced_if_its_worker_never_hears_that_its_own_delete_succeeded(site, create):
    create()
    first = site.use_gpus()

    owner = {"worker_id": "w1", "sandbox_id": "box"}
    site.client.delete_client_enrollment(**owner, allow_new_enrollment=True)

    eventually(lambda: site.credential()["clientId"] != first, 60)
    site.wait_for_clients(site.use_gpus())


def test_a_purged_workers_sandbox_waits_for_gpus_that_others_have_taken(site, client, create):
    everything = VIRTUAL | {"gpu_count": 4}
    create(resources=everything)
    site.workers["w1"].send(signal.SIGSTOP)
    try:
        client.delete_worker(worker_id="w1")
        create("other", worker_id="w2", resources=everything)
    finally:
        site.workers["w1"].send(signal.SIGCONT)
    other = site.use_gpus("other")

    def warnings():
        return [text for sandbox in client.iter_sandboxes() for text in sandbox.warnings]

    eventually(lambda: "has 4 l40s" in str(warnings()) or site.live_clients() != {other}, 90)
    assert site.live_clients() == {other}

    client.stop_sandbox(sandbox_id="other", grace_period={})
    eventually(lambda: not warnings(), 90)
    site.wait_for_clients(site.use_gpus())


def test_a_connection_to_a_node_refuses_every_snapshot_while_it_lasts(site, client, create):
    create()
    own = site.use_gpus()
    site.hold_gpus()

    for call in (client.suspend_sandbox, client.move_sandbox):
        with refused("FAILED_PRECONDITION", "GPU_IN_USE"):
            call(sandbox_id="box")
    with refused("FAILED_PRECONDITION", "GPU_IN_USE") as caught:
        client.checkpoint_sandbox(sandbox_id="box", snapshot_id="warm")
    assert "a connection to the GPU node" in str(caught.value)
    assert site.live_clients() == {own}
    assert site.thunder.state()["sessions"][-1]["end"] is None
    assert plan(client).outcome == pb.PLAN_OUTCOME_STUCK
    assert "a connection to the GPU node" in plan(client).reason

    site.release_gpus()
    eventually(lambda: plan(client).outcome == pb.PLAN_OUTCOME_WARM)
    assert client.move_sandbox(sandbox_id="box").sandbox.worker_id == "w2"


def test_a_connection_that_begins_after_the_request_still_refuses_it(site, client, create):
    """A write to a process that does not read holds the checkpoint back, just before its pause."""
    script = "until [ -e /mnt/go ]; do sleep 0.1; done; /usr/bin/nvidia-smi --hold 9999"
    mount = {"source": str(site.mountable), "target": "/mnt", "read_only": True}
    create(script=script, mounts=[mount])
    sessions = len(site.thunder.state()["sessions"])
    reader = ["sh", "-c", "head -c 1 >/tmp/read; exec sleep 600"]
    started = client.start_process(sandbox_id="box", command=reader)
    process = {"sandbox_id": "box", "process_id": started.process.process_id}
    with ThreadPoolExecutor() as pool:
        pool.submit(client.write_process, **process, stdin=bytes(2**22))
        eventually(lambda: execute(client, "box", "test -s /tmp/read")[1] == 0)
        checkpoint = pool.submit(client.checkpoint_sandbox, sandbox_id="box", snapshot_id="warm")
        eventually(lambda: sandbox_state(client, "box") != "RUNNING")
        (site.mountable / "go").touch()
        error = checkpoint.exception(120)

    # On a very slow machine, the pause comes before the connection.
    if error or site.thunder.state()["sessions"][sessions:]:
        assert error.reason == "GPU_IN_USE"
        assert not list(client.iter_snapshots())


def test_an_idle_timeout_waits_for_the_connection_and_then_frees_the_gpus(site, client, create):
    create()
    create("witness", lifecycle={"idle_timeout": {"seconds": 3600}})
    site.hold_gpus()
    client.update_sandbox(sandbox_id="box", lifecycle={"idle_timeout": {"seconds": 1}})
    client.update_sandbox(sandbox_id="witness", lifecycle={"idle_timeout": {"seconds": 3}})

    eventually(lambda: sandbox_state(client, "witness") == "SUSPENDED", 60)
    assert sandbox_state(client, "box") == "RUNNING"
    assert not get(client).warnings

    site.release_gpus()
    eventually(lambda: sandbox_state(client, "box") == "SUSPENDED", 60)
    site.wait_for_clients()


def test_a_sandbox_keeps_its_files_on_a_worker_with_others_and_avoids_one_with_none(
    site, client, create, start_process, tmp_path
):
    (library := tmp_path / "libthunder.so").write_text("a later library")
    flags = "--thunder-library", library, "--nvidia-root", tmp_path / "nothing"
    flags += "--thunder-library-sha256", hashlib.sha256(library.read_bytes()).hexdigest()
    others = [site.new_worker("later", *flags, has_gpus=False)]
    others.append(site.new_worker("plain", has_gpus=False))
    for worker in [start_process(worker) for worker in others]:
        worker.wait_for_log('"registered"')
    create(
        script=f"exec 3<{LIBRARY}; until [ -e /tmp/go ]; do sleep 0.1; done; md5sum <&3; sleep 600"
    )
    before = execute(client, "box", f"md5sum <{LIBRARY}")[0]

    with refused("RESOURCE_EXHAUSTED", "NO_ROOM"):
        client.move_sandbox(sandbox_id="box", worker_id="plain")
    client.move_sandbox(sandbox_id="box", worker_id="later")

    execute(client, "box", "touch /tmp/go")
    assert eventually(lambda: logs(client, "box")) == before
    assert {site.use_gpus()} == site.live_clients()
    create("cold", worker_id="later")
    assert (
        execute(client, "cold", f"cat {LIBRARY}; ls /usr/bin/nvidia-smi 2>/dev/null")[0]
        == "a later library"
    )
    for sandbox_id in ("box", "cold"):
        client.stop_sandbox(sandbox_id=sandbox_id, grace_period={})


def test_a_launch_with_no_gpus_yet_has_no_client_and_its_clone_enrolls(site, client, rootfs):
    resources, mints = VIRTUAL | {"gpu_count": 0}, len(site.thunder.calls("mint"))
    spec = {"rootfs": str(rootfs), "no_command": True, "resources": resources}
    launch_directly(site, "build", resources, spec=spec)

    assert site.credential("build") == {}
    assert execute(client, "build", "test -s $LD_PRELOAD && ip link show eth0")[1] == 0
    snapshot = client.checkpoint_sandbox(sandbox_id="build", snapshot_id="built").snapshot
    assert len(site.thunder.calls("mint")) == mints

    launch_directly(site, "box", VIRTUAL, location=snapshot.location, on_restore=ON_RESTORE)

    session = execute(client, "box", "cat /tmp/on-restore")[0]
    assert session == f"2 simulated l40s for {site.live_clients().pop()}\n"


def test_a_worker_that_dies_after_the_revocation_enrolls_the_sandbox_again(
    site, client, create, start_process
):
    worker = site.new_worker("dying")
    worker.env |= tripwire(r"os.link .*/checkpoint/image/gpu\.")
    start_process(worker).wait_for_log('"registered"')
    create(worker_id="dying")
    first = site.use_gpus()
    with refused("UNAVAILABLE"):
        client.with_options(retry=False).checkpoint_sandbox(sandbox_id="box", snapshot_id="warm")
    worker.wait_for_tripwire()

    worker.env |= tripwire()
    worker.restart()

    eventually(lambda: sandbox_state(client, "box") == "RUNNING")
    second = site.use_gpus()
    assert second != first
    site.wait_for_clients(second)
    client.stop_sandbox(sandbox_id="box", grace_period={})
