"""`rewarm up` starts the daemons, prints commands that work, and stops cleanly."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from rewarm.cli import supervisor
from rewarm.errors import AlreadyExists
from tests.support.builders import runtime
from tests.support.processes import BIN, Process, eventually, free_port, has_ended

ROOT = Path(__file__).parents[2]


@pytest.fixture
def up(start_process, tmp_path):
    def start(*flags, env=None):
        address = f"127.0.0.1:{free_port()}"
        process = start_process(
            Process([BIN / "rewarm", "up", "--listen", address, *flags], tmp_path, "up", env)
        )
        process.wait_for_log("Ctrl-C stops it")
        process.address = address
        return process

    return start


def run_shell(process, script, **env):
    command = ["bash", "-euo", "pipefail", "-c", script]
    result = subprocess.run(
        command, cwd=ROOT, env=process.env | env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.usefixtures("runsc", "grpcurl")
@pytest.mark.parametrize("flags", [["--data-dir", "a folder's name"], ["--no-auth"]], ids=str)
def test_each_printed_line_works_when_pasted_and_ctrl_c_ends_everything(up, flags, rootfs):
    process = up("--demo", "--allow-path", rootfs, *flags)
    lines = [line for line in process.log.splitlines() if line.startswith("  ")]
    # The commands must work without the project's programs on the PATH.
    printed = [run_shell(process, line, PATH="/usr/bin:/bin") for line in lines]
    assert "grpcurl" in lines[0]
    workers = json.loads(printed[0])["workers"]
    simulated = [worker for worker in workers if "rewarm/simulated" in worker["labels"]]
    assert len(workers) == 13
    assert len(simulated) == 12
    children = psutil.Process(process.popen.pid).children()
    assert len(children) == 3
    assert "1 simulated l40s" in printed[-6]
    assert "team=vision" in printed[-4]
    variables = run_shell(process, "\n".join([*lines[-2:], 'echo "$E2B_API_URL $E2B_API_KEY"']))
    url, key = variables.split()
    assert (
        httpx.get(f"{url}/v2/sandboxes", headers={"X-API-Key": key}, trust_env=False).json() == []
    )
    link = process.log.partition("status page is at ")[2].split()[0]
    assert "sim-gvisor" in httpx.get(link, trust_env=False, follow_redirects=True).text
    simulator = process.log.partition("simulator is at ")[2].partition(",")[0]
    assert len(httpx.get(f"{simulator}/sim/state", trust_env=False).json()["hosts"]) == 1
    assert process.stop(signal.SIGINT) == 0
    assert not any(child.is_running() for child in children)
    process.command.remove("--demo")
    process.start().wait_for_log("Ctrl-C stops it", times=2)
    assert len(json.loads(run_shell(process, lines[0]))["workers"]) == 1
    assert "sim-gpu" not in run_shell(process, lines[2].replace("worker list", "machine list"))


def test_the_demo_simulates_no_thunder_beside_one_that_is_configured(up, thunder):
    process = up("--demo", "--deployment", "real", env=thunder.settings)
    assert "no simulated GPUs, since THUNDER_API_TOKEN is set" in process.log
    assert thunder.calls("mint") == []


def test_without_runsc_it_says_so_and_still_serves(up, run):
    process = up(env={"PATH": ""})
    assert ("runsc is not on PATH" if sys.platform == "linux" else "need Linux") in process.log
    assert run("rewarm", "worker", "list", "--server", process.address).returncode == 0
    second = run("rewarm", "up", "--listen", process.address)
    assert second.returncode == 1
    assert "already in use" in second.stderr
    same_folder = run("rewarm", "up", "--listen", "127.0.0.1:0")
    assert same_folder.returncode == 1
    assert "another server is using" in same_folder.stderr


@pytest.mark.usefixtures("runsc")
def test_the_daemons_end_even_if_up_is_killed_and_only_the_server_sees_thunders_token(up, thunder):
    process = up(env=thunder.settings)
    children = psutil.Process(process.popen.pid).children()
    with_token = [
        child.cmdline()[3] for child in children if "THUNDER_API_TOKEN" in child.environ()
    ]
    assert with_token == ["rewarm_server"]
    process.kill()
    eventually(lambda: all(has_ended(child.pid) for child in children))


async def test_the_demo_deletes_only_the_snapshots_that_it_made(server, namespace, client):
    client.create_snapshot(snapshot_id="sim-browser", runtime=runtime())
    async with server.async_client(namespace=namespace) as async_client:
        with pytest.raises(AlreadyExists):
            await supervisor._run_demo(async_client, on_ready=None)
    assert [snapshot.snapshot_id for snapshot in client.iter_snapshots()] == ["sim-browser"]
