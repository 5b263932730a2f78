import asyncio
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from rewarm.errors import SetupError
from rewarm_worker import daemon
from rewarm_worker.drivers.gvisor.builds import build_digest, probe
from rewarm_worker.main import app
from rewarm_worker.system.host import probe_host
from tests.support.builders import candidate_ids, worker_states
from tests.support.processes import BIN, Process, Server, environment, eventually
from tests.support.sandboxes import wait_for_count


def attributes(runtime):
    return {entry.key: entry.value for entry in runtime.compat_version.attributes}


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@pytest.fixture
def token_env(server, namespace):
    return {"REWARM_TOKEN": server.admin_token, "REWARM_NAMESPACE": namespace}


@pytest.mark.usefixtures("root")
def test_a_worker_registers_its_host_and_deregisters_on_sigterm(
    server, client, start_worker, token_env, runsc, tmp_path
):
    other = tmp_path / "other-runsc"
    shutil.copy(runsc, other)
    with other.open("ab") as stream:
        stream.write(b"another build")
    process = start_worker(
        server, "--restorable-runsc", other, "--attribute", "rack=a=1", "--pool", "p", env=token_env
    )
    process.wait_for_log('"registered"')
    worker = client.get_worker(worker_id="w1").worker
    default = attributes(worker.default_runtime)
    restorable = list(map(attributes, worker.restorable_runtimes))
    assert set(default) == {
        "architecture",
        "cpu_features",
        "gvisor_asset_hash",
        "platform",
        "spec_version",
        "rack",
    }
    assert default["gvisor_asset_hash"] == build_digest(Path(runsc).resolve())
    assert default["rack"] == "a=1"
    assert default | {"gvisor_asset_hash": sha256(other)} in restorable
    every_flag = ",".join(sorted(probe(Path(runsc)).cpu_features or probe_host().cpu.features))
    assert default | {"spec_version": "1", "cpu_features": every_flag} in restorable
    assert set(default["cpu_features"].split(",")) & set(Path("/proc/cpuinfo").read_text().split())
    assert 0 < worker.capacity.cpu_millis <= 1000 * os.cpu_count()
    assert 0 < worker.capacity.memory_bytes <= psutil.virtual_memory().total
    assert candidate_ids(client, worker.restorable_runtimes[0], pool="p") == ["w1"]

    process.kill()
    process.start().wait_for_log('"registered"', times=2)
    assert client.get_worker(worker_id="w1").worker == worker
    assert process.stop() == 0
    assert worker_states(client) == {}


def test_a_worker_waits_for_the_server_and_registers_again_after_deletion(
    start_process, start_worker, tmp_path
):
    server = Server(tmp_path, "--lease-ttl", 2)
    worker = start_worker(server)
    worker.wait_for_log("report failed; retrying")
    start_process(server)
    worker.wait_for_log('"registered"')
    server.client().delete_worker(worker_id="w1")
    worker.wait_for_log('"registered"', times=2)
    server.kill()
    assert worker.stop() == 0


@pytest.mark.usefixtures("runsc")
def test_a_microvm_worker_reports_the_digests_of_its_files(
    server, client, token_env, start_process, tmp_path
):
    flags = []
    for part in ("vmm", "kernel", "rootfs"):
        (tmp_path / part).write_text(part)
        flags += [f"--{part}", tmp_path / part]
    command = [BIN / "rewarm-worker", "--server", server.address, "--worker-id", "vm"]
    worker = start_process(
        Process([*command, "--sandbox-class", "microvm", *flags], tmp_path, "worker", token_env)
    )
    worker.wait_for_log('"registered"')
    found = attributes(client.get_worker(worker_id="vm").worker.default_runtime)
    digests = {f"{part}_digest": sha256(tmp_path / part) for part in ("vmm", "kernel", "rootfs")}
    assert set(found) == {
        "architecture",
        "cpu_features",
        "cpu_vendor",
        "cpu_model",
        "host_kernel",
        *digests,
    }
    assert digests.items() <= found.items()


GVISOR = ["--sandbox-class", "gvisor"]


@pytest.mark.usefixtures("runsc")
@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        ([*GVISOR, "--runsc", "absent"], {}, "cannot read runsc"),
        ([*GVISOR, "--runsc", "true"], {}, "is not runsc"),
        ([*GVISOR, "--restorable-runsc", "absent"], {}, "cannot read runsc"),
        ([*GVISOR, "--attribute", "platform=kvm"], {}, "cannot set platform"),
        ([*GVISOR, "--attribute", "rack"], {}, "KEY=VALUE"),
        ([*GVISOR, "--worker-id", "a b"], {}, "worker_id: must be"),
        ([*GVISOR, "--token-file", "absent"], {}, "cannot read the token file"),
        ([*GVISOR, "--allocatable-cpu", "1"], {}, "both --allocatable-cpu and"),
        (
            [*GVISOR, "--allocatable-cpu", "9999", "--allocatable-memory", "1G"],
            {},
            "within the host",
        ),
        ([*GVISOR, "--runsc", "runsc-20240729", "--cpu-mask", "sse"], {}, "20250820 or later"),
        ([*GVISOR, "--snapshot-store", "/a/folder"], {}, "takes file:///FOLDER or s3://"),
        ([*GVISOR, "--allow-path", "absent"], {}, "is not a folder"),
        ([*GVISOR, "--sandbox-subnet", "10.0.0.1/8"], {}, "--sandbox-subnet"),
        ([*GVISOR, "--allow-egress", "example.com"], {}, "--allow-egress"),
        (["--sandbox-class", "microvm", "--vmm", "x"], {}, "needs --kernel, --rootfs"),
        (["--sandbox-class", "container"], {"PATH": ""}, "podman or docker"),
    ],
    ids=str,
)
async def test_a_wrong_setting_is_named(tmp_path, monkeypatch, flags, env, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", environment(tmp_path, **env))
    monkeypatch.setattr(daemon, "_prepare_process", lambda: None)
    _, bound, _ = app.parse_args([*flags, "--server", "127.0.0.1:1"], exit_on_error=False)
    with pytest.raises(SetupError) as caught:
        await daemon.serve(bound.kwargs["settings"], asyncio.Event())
    (line,) = str(caught.value).splitlines()
    assert cause in line


@pytest.mark.usefixtures("runsc")
@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        ([], {}, "--sandbox-class"),
        (GVISOR, {"PATH": ""}, "runsc is not on PATH"),
        (GVISOR, {"REWARM_TOKEN": ""}, "no token"),
    ],
    ids=str,
)
def test_a_misconfigured_worker_exits_with_a_one_line_error(run, server, flags, env, cause):
    result = run(
        "rewarm-worker",
        "--server",
        server.address,
        *flags,
        env={"REWARM_TOKEN": server.admin_token} | env,
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0
    assert cause in line


@pytest.mark.usefixtures("root")
def test_runsc_works_with_a_private_tmpdir(new_worker, client, build, tmp_path):
    (tmp_path / "tmp").mkdir(mode=0o700)
    new_worker(runsc=build, env={"TMPDIR": tmp_path / "tmp"})
    worker = client.get_worker(worker_id="w1").worker
    assert worker.state_reason == ""
    assert worker.cold_only_reason == ""


def test_a_second_worker_on_one_data_folder_is_refused(client, borrow_worker, create):
    first = borrow_worker()
    number, count = wait_for_count(client, create().sandbox_id)
    second = subprocess.run(
        first.command, env=first.env, capture_output=True, text=True, timeout=60
    )
    (line,) = second.stderr.splitlines()
    assert second.returncode == 1
    assert str(first.folder / "data") in line
    assert "another worker with this id" in line
    assert wait_for_count(client, "box", count)[0] == number


def test_a_flag_that_would_strand_a_sandbox_is_refused(client, new_worker, create, tmp_path):
    worker = new_worker()
    number, count = wait_for_count(client, create().sandbox_id)
    worker.kill()
    other_host_dir = ["--host-dir", str(tmp_path / "other")]
    for flag, value in (other_host_dir, ["--sandbox-class", "container"]):
        command = [*worker.command, flag, value]
        ended = subprocess.run(command, env=worker.env, capture_output=True, text=True, timeout=60)
        assert ended.returncode == 1
        assert f'{flag} is {value}, but sandbox "box" was started with' in ended.stderr
    worker.restart()
    assert wait_for_count(client, "box", count)[0] == number
    client.stop_sandbox(sandbox_id="box", grace_period={})
    eventually(lambda: all(record.get("torn_down") for record in worker.records().values()))
    worker.command += other_host_dir
    worker.restart()
