"""Physical GPUs under real podman. NVML is faked."""

import json
import secrets
from functools import partial

import pytest

from rewarm_worker.admission import claims
from tests.support.builders import refused
from tests.support.processes import eventually
from tests.support.sandboxes import LinuxNamespaces, execute, free_capacity

FAKE_NVML = """
class NVMLError(Exception): ...
nvmlInit = nvmlShutdown = lambda: None
nvmlDeviceGetCount = lambda: 3
nvmlDeviceGetHandleByIndex = lambda index: index
nvmlDeviceGetName = lambda index: "NVIDIA L40S" if index < 2 else "NVIDIA T400"
nvmlDeviceGetUUID = lambda index: f"GPU-{index}"
"""


@pytest.fixture
def gpu_worker(start_process, new_worker, tmp_path):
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
    private = start_process(LinuxNamespaces(tmp_path / "private", network=False))
    described = json.dumps({"cdiVersion": "0.3.0", "kind": "nvidia.com/gpu", "devices": devices})
    assert private.run(f"mkdir /run/cdi; echo '{described}' >/run/cdi/fake.json").returncode == 0
    return new_worker(
        "w1", "--sandbox-class", "container", env={"PYTHONPATH": tmp_path}, prefix=private.prefix
    )


def test_physical_gpus_are_locked_attached_and_freed(client, gpu_worker, create):
    start = partial(
        create, script="sleep 600", sandbox_class="container", env={"NVIDIA_VISIBLE_DEVICES": "all"}
    )
    capacity = client.get_worker(worker_id="w1").worker.capacity
    assert capacity.gpu_count == 2
    assert capacity.gpu_type == "l40s"
    for index in range(2):
        assert start(f"box{index}", resources={"gpu_count": 1}).gpu_ids == [f"GPU-{index}"]
        seen = execute(client, f"box{index}", "echo /dev/nvidia* $NVIDIA_VISIBLE_DEVICES")[0]
        assert seen == f"/dev/nvidia{index} GPU-{index}\n"
    with refused("RESOURCE_EXHAUSTED"):
        start("third", resources={"gpu_count": 1})
    gpu_worker.restart()
    client.stop_sandbox(sandbox_id="box1", grace_period={})
    assert start("third", resources={"gpu_count": 1}).gpu_ids == ["GPU-1"]


def test_adopted_sandboxes_own_only_what_was_locked_for_them(client, gpu_worker, create, rootfs):
    first = create("first", "sleep 600", sandbox_class="container", resources={"gpu_count": 1})
    label = gpu_worker.records()[first.launch_id]["claim"] | {"format": 1}
    gpu_worker.kill()
    for sandbox_id, gpu_ids, year in (
        ("second", ["GPU-0", "GPU-of-another-host"], 2999),
        ("first", ["GPU-1"], 2001),
    ):
        launch_id = secrets.token_hex(8)
        label |= {"launch_id": launch_id, "sandbox_id": sandbox_id, "gpu_ids": gpu_ids}
        label["create_time"] = f"{year}-01-01T00:00:00Z"
        flags = (
            f"--name=rewarm-{launch_id}",
            f"--cgroup-parent=/rewarm-{launch_id}",
            "--cgroups=no-conmon",
            "--network=none",
            "--ulimit=nofile=1024:1024",
            "--ulimit=nproc=1024:1024",
        )
        labels = (
            f"--label=rewarm.host={gpu_worker.host_dir}",
            f"--label={claims.LABEL}={json.dumps(label)}",
        )
        gpu_worker.run(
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

    gpu_worker.restart()
    shown = {sandbox.sandbox_id: sandbox for sandbox in client.iter_sandboxes()}
    assert {key: list(each.gpu_ids) for key, each in shown.items()} == {
        "first": ["GPU-0"],
        "second": [],
    }
    assert all("GPU conflict: GPU-0" in sandbox.warnings[-1] for sandbox in shown.values())

    eventually(lambda: len(gpu_worker.run("podman", "ps", "--all", "--quiet").split()) == 2)
    client.stop_sandbox(sandbox_id="first", grace_period={})
    third = create("third", "sleep 600", sandbox_class="container", resources={"gpu_count": 1})
    assert third.gpu_ids == ["GPU-1"]
    assert free_capacity(client, "w1").gpu_count == 0
    client.stop_sandbox(sandbox_id="second", grace_period={})
    assert free_capacity(client, "w1").gpu_count == 1
