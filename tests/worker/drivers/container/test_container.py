"""The class container, under real podman."""

from functools import partial
from pathlib import Path

import psutil
import pytest

from rewarm import v1 as pb
from tests.support.builders import refused
from tests.support.processes import eventually
from tests.support.sandboxes import (
    execute,
    is_all_free,
    logs,
    sandbox_state,
    wait_for_count,
    wait_until_ended,
)

SECRET = "hunter2 of $the 'tenant'"


@pytest.fixture
def create(create):
    return partial(create, sandbox_class="container")


def test_a_container_runs_execs_is_adopted_and_stops(
    client, borrow_worker, create, start_registry, tmp_path
):
    image, worker = start_registry().image, borrow_worker(sandbox_class="container")
    create("default", image=image, command=[])
    assert wait_until_ended(client, "default").exit_code == 0
    assert logs(client, "default") == "from the image\n"

    (shared := tmp_path / 'a,b "c').mkdir(mode=0o755)
    (shared / "file").write_text("mounted")
    mounts = [{"source": str(shared), "target": "/in", "read_only": True}]
    sandbox = create(image=image, env={"KEY": SECRET, "CUDA_VISIBLE_DEVICES": "0"}, mounts=mounts)
    number, _ = wait_for_count(client, "box")
    script = 'echo "$KEY $(cat /in/file) $NVIDIA_VISIBLE_DEVICES [${CUDA_VISIBLE_DEVICES-?}]"'
    script += "; exit 3"
    assert execute(client, "box", script) == (f"{SECRET} mounted void []\n", 3)
    assert not any(
        SECRET in " ".join(proc.info["cmdline"] or ()) for proc in psutil.process_iter(["cmdline"])
    )
    assert not (worker.worker_dir / "sandboxes" / sandbox.launch_id / "env-file").exists()
    shown = "--format={{.HostConfig.Memory}} {{.HostConfig.NanoCpus}} {{.State.Pid}}"
    memory, cpus, pid = worker.run(
        "podman", "inspect", shown, f"rewarm-{sandbox.launch_id}"
    ).split()
    assert memory == str(256 * 2**20)
    assert cpus == "500000000"
    # podman's own parent would stay for good.
    assert "libpod_parent" not in Path(f"/proc/{pid}/cgroup").read_text()
    with refused("FAILED_PRECONDITION", "CLASS_TAKES_NO_SNAPSHOTS"):
        client.checkpoint_sandbox(sandbox_id="box", snapshot_id="s")

    worker.restart()
    assert wait_for_count(client, "box", wait_for_count(client, "box")[1])[0] == number
    assert client.stop_sandbox(sandbox_id="box", grace_period={"nanos": 1}).sandbox.exit_code == 137
    assert is_all_free(client, worker.id)
    assert worker.run("podman", "ps", "--all", "--quiet") == ""
    assert worker.leftovers()[1] == []


def test_each_kind_of_failure_is_reported_as_itself(client, borrow_worker, create):
    worker = borrow_worker(sandbox_class="container")
    create("hog", "x=x; while :; do x=$x$x; done", resources={"memory_bytes": 32 * 2**20})
    create("own-127", "exit 127")
    assert wait_until_ended(client, "hog").state == pb.SANDBOX_STATE_OUT_OF_MEMORY
    assert wait_until_ended(client, "own-127").exit_code == 127
    assert sandbox_state(client, "own-127") == "EXITED"
    with refused("FAILED_PRECONDITION", "START_FAILED") as caught:
        create(command=["no-such-program"])
    assert "no-such-program" in str(caught.value)
    with refused("INVALID_ARGUMENT") as caught:
        create(env={"KEY": "one\nOTHER=two"})
    assert "spec.env.KEY" in str(caught.value)
    eventually(
        lambda: (
            is_all_free(client, worker.id) and not worker.run("podman", "ps", "--all", "--quiet")
        )
    )
