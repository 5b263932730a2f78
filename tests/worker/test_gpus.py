"""GPUs under real runsc and podman. NVML is faked, and Thunder is simulated."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from rewarm_worker.accounts import claims
from tests.support.builders import refused
from tests.support.processes import eventually
from tests.support.sandboxes import Namespaces, execute, free, logs, state
from tests.support.thunder import API_TOKEN

FAKE_NVML = """
class NVMLError(Exception): ...
nvmlInit = nvmlShutdown = lambda: None
nvmlDeviceGetCount = lambda: 3
nvmlDeviceGetHandleByIndex = lambda index: index
nvmlDeviceGetName = lambda index: "NVIDIA L40S" if index < 2 else "NVIDIA T400"
nvmlDeviceGetUUID = lambda index: f"GPU-{index}"
"""
VIRTUAL = {"gpu_count": 2, "gpu_type": "L40S", "gpu_virtualized": True}


@pytest.fixture
def gpu_host(running, hosting, tmp_path):
    """A worker whose podman finds two GPUs through CDI, in a /run of its own."""
    (tmp_path / "pynvml.py").write_text(FAKE_NVML)
    devices = [
        {
            "name": f"GPU-{index}",
            "containerEdits": {
                "deviceNodes": [
                    {"path": f"/dev/nvidia{index}", "type": "c", "major": 1, "minor": 3}
                ]
            },
        }
        for index in range(2)
    ]
    private = running(Namespaces(tmp_path / "private", network=False))
    described = json.dumps({"cdiVersion": "0.3.0", "kind": "nvidia.com/gpu", "devices": devices})
    assert private.run(f"mkdir /run/cdi; echo '{described}' >/run/cdi/fake.json").returncode == 0
    return hosting(
        "w1", "--sandbox-class", "container", env={"PYTHONPATH": tmp_path}, prefix=private.prefix
    )


def test_physical_gpus_are_locked_attached_and_freed(client, gpu_host, create):
    start = partial(
        create, script="sleep 600", sandbox_class="container", env={"NVIDIA_VISIBLE_DEVICES": "all"}
    )
    capacity = client.get_worker(worker_id="w1").worker.capacity
    assert (capacity.gpu_count, capacity.gpu_type) == (2, "l40s")
    for index in range(2):
        assert start(f"box{index}", resources={"gpu_count": 1}).gpu_ids == [f"GPU-{index}"]
        seen = execute(client, f"box{index}", "echo /dev/nvidia* $NVIDIA_VISIBLE_DEVICES")[0]
        assert seen == f"/dev/nvidia{index} GPU-{index}\n"
    with refused("RESOURCE_EXHAUSTED"):
        start("third", resources={"gpu_count": 1})
    gpu_host.restart()
    client.stop_sandbox(sandbox_id="box1", grace_period={})
    assert start("third", resources={"gpu_count": 1}).gpu_ids == ["GPU-1"]


def test_adopted_sandboxes_own_only_what_was_locked_for_them(client, gpu_host, create, rootfs):
    first = create("first", "sleep 600", sandbox_class="container", resources={"gpu_count": 1})
    label = gpu_host.records()[first.launch_id]["claim"] | {"format": 1}
    gpu_host.kill()
    for sandbox_id, gpu_ids in (("second", ["GPU-0", "GPU-of-another-host"]), ("first", ["GPU-1"])):
        launch_id = secrets.token_hex(8)
        label |= {"launch_id": launch_id, "sandbox_id": sandbox_id, "gpu_ids": gpu_ids}
        label["create_time"] = "2999-01-01T00:00:00Z"
        flags = (
            f"--name=rewarm-{launch_id}",
            "--network=none",
            "--ulimit=nofile=1024:1024",
            "--ulimit=nproc=1024:1024",
        )
        labels = (
            f"--label=rewarm.host={gpu_host.host_dir}",
            f"--label={claims.LABEL}={json.dumps(label)}",
        )
        gpu_host.run(
            "podman",
            "--runtime=runc",
            "run",
            "-d",
            *flags,
            *labels,
            "--rootfs",
            f"{rootfs}:O",
            "sleep",
            "600",
        )

    gpu_host.restart().wait_for_log("has the same id")
    shown = {each.sandbox_id: each for each in client.iter_sandboxes()}
    assert {key: list(each.gpu_ids) for key, each in shown.items()} == {
        "first": ["GPU-0"],
        "second": [],
    }
    assert all("GPU conflict: GPU-0" in each.warnings[-1] for each in shown.values())

    eventually(lambda: len(gpu_host.run("podman", "ps", "--all", "--quiet").split()) == 2)
    client.stop_sandbox(sandbox_id="first", grace_period={})
    third = create("third", "sleep 600", sandbox_class="container", resources={"gpu_count": 1})
    assert (third.gpu_ids, free(client, "w1").gpu_count) == (["GPU-1"], 0)
    client.stop_sandbox(sandbox_id="second", grace_period={})
    assert free(client, "w1").gpu_count == 1


@pytest.fixture
def site(start_server, redis, thunder, hosting, namespace, tmp_path):
    for name in (
        "bin/nvidia-smi",
        "lib/x86_64-linux-gnu/libcuda.so.1",
        "lib/x86_64-linux-gnu/libnvidia-ml.so.1",
    ):
        (path := tmp_path / "nvidia/usr" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("#!/bin/sh\necho a stand-in\n")
        path.chmod(0o755)
    server = start_server(
        "--lease-ttl", 3, "--thunder-reap-interval", 1, redis_url=redis.url, env=thunder.settings
    )
    flags = "--thunder-installer", f"{thunder.url}/install.sh", "--nvidia-root", tmp_path / "nvidia"
    server.start_worker = lambda worker_id="w1", *more: hosting(worker_id, *flags, *more, on=server)
    server.admin = server.client(namespace=namespace)
    return server


def credential(client, sandbox_id):
    return json.loads(execute(client, sandbox_id, "cat /etc/thunder/config.json")[0])


@pytest.mark.parametrize("sandbox_class", ["gvisor", "container"])
def test_a_virtual_gpu_sandbox_from_run_to_revocation(
    site, thunder, run, start_registry, namespace, sandbox_class
):
    client, process = site.admin, site.start_worker("w1", "--sandbox-class", sandbox_class)
    flags = "--server", site.address, "--namespace", namespace, "--sandbox-class", sandbox_class
    flags += "--image", start_registry().image, "--gpus", 2, "--gpu-type", "L40S", "--virtual-gpus"
    script = "wc -c </etc/thunder/config.json; nvidia-smi; echo $LD_PRELOAD; sleep 600"
    for each in ("a", "b"):
        done = run("rewarm", "sandbox", "run", each, *flags, "--", "sh", "-c", script)
        assert done.returncode == 0, done.stderr
    size, said, preload = eventually(
        lambda: (lines := logs(client, "a").splitlines())[2:] and lines
    )
    assert (int(size) > 0, said, preload) == (
        True,
        "a stand-in",
        "/own.so:/etc/thunder/libthunder.so",
    )
    a, b = credential(client, "a"), credential(client, "b")
    assert ({a["clientId"], b["clientId"]}, a["gpuCount"]) == (thunder.live(), 2)
    everything = execute(client, "a", "env; cat /etc/thunder/*.json")[0]
    assert not [each for each in (b["authToken"], API_TOKEN, "tr_") if each in everything]
    assert a["authToken"] not in process.log + site.log + str(process.records())
    with refused("FAILED_PRECONDITION") as caught:
        client.checkpoint_sandbox(sandbox_id="a", snapshot_id="s")
    assert "takes no snapshots" in str(caught.value)
    client.stop_sandbox(sandbox_id="a", grace_period={})
    eventually(lambda: thunder.live() == {b["clientId"]})


def test_a_hanging_thunder_delays_nothing_else_and_a_stop_ends_the_wait(site, thunder, create):
    client, _ = site.admin, site.start_worker()
    create("enrolled", via=client, resources=VIRTUAL)
    thunder.fail("*", kind="hang", times=None)
    with ThreadPoolExecutor() as pool:
        mints = len(thunder.calls("mint"))
        waiters = [pool.submit(create, "hanging", via=client, resources=VIRTUAL)]
        eventually(lambda: len(thunder.calls("mint")) > mints)
        waiters.append(pool.submit(execute, client, "hanging", "true"))
        client.stop_sandbox(sandbox_id="enrolled")
        create("plain", via=client)
        assert (state(client, "hanging"), any(each.done() for each in waiters)) == (
            "STARTING",
            False,
        )
        client.stop_sandbox(sandbox_id="hanging")
        assert {each.exception(30).reason for each in waiters} == {"SANDBOX_NOT_RUNNING"}
    thunder.control(faults=[])
    eventually(lambda: not thunder.live(), 60)


def test_nothing_leaks_and_nothing_is_cut_off(site, redis, thunder, create):
    client, process = site.admin, site.start_worker()
    thunder.fail("redeem", kind="reset", after=True, times=1)
    sandbox = create(via=client, resources=VIRTUAL)
    own = {credential(client, "box")["clientId"]}
    eventually(lambda: thunder.live() == own)

    thunder.control(switches={"jwt": "wrong-gpus"})
    with refused("FAILED_PRECONDITION", "GPU_SETUP_FAILED"):
        create("short-changed", via=client, resources=VIRTUAL)
    eventually(lambda: thunder.live() == own)

    redis.client.flushall()
    process.wait_for_log('"registered"', times=2)
    eventually(lambda: {each.member_id for each in client.iter_enrollments()} == own)

    # With the control plane away, the teardown fails, and keeps its record.
    site.kill()
    for each in process.leftovers()[0]:
        if "runsc-sandbox" in each.info["cmdline"][0]:
            each.kill()
    process.wait_for_log("could not tear down")
    assert process.records()[sandbox.launch_id]["enrollment_token_id"]
    site.start()
    eventually(
        lambda: process.records()[sandbox.launch_id].get("torn_down") and not thunder.live(), 60
    )


def test_no_virtual_gpus_are_offered_without_the_files(site, thunder, tmp_path):
    for position in ("wrong-digest", "truncated", "no-digest", "right"):
        thunder.control(switches={"library": position})
        if position == "right":
            (tmp_path / "nvidia/usr/bin/nvidia-smi").unlink()
        assert "offering no virtual GPUs" in site.start_worker(position).log
    assert not any(each.capacity.gpu_virtualized for each in site.admin.iter_workers())
