"""`rewarm up`, the README and the examples, as a newcomer meets them."""

import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.builders import states, worker
from tests.support.processes import BIN, Process, eventually, free_port, has_ended

ROOT = Path(__file__).parents[2]
README_SCRIPTS = re.findall(r"```bash\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


@pytest.fixture
def up(running, tmp_path):
    def start(*flags, env=None):
        address = f"127.0.0.1:{free_port()}"
        process = running(
            Process([BIN / "rewarm", "up", "--listen", address, *flags], tmp_path, "up", env)
        )
        process.wait_for_log("Ctrl-C stops it")
        process.address = address
        return process

    return start


def shell(process, script, **env):
    command = ["bash", "-euo", "pipefail", "-c", script]
    done = subprocess.run(command, cwd=ROOT, env=process.env | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readmes_warm_restore(up, rootfs):
    process = up("--allow-path", rootfs)
    printed = shell(
        process,
        README_SCRIPTS[0].replace(".tools/rootfs", str(rootfs)),
        REWARM_SERVER=process.address,
    )
    assert int(re.search(r"warm\.\n(\d+)\n", printed)[1]) > 1


@pytest.mark.usefixtures("runsc", "grpcurl", "root")
def test_the_readmes_grpcurl_examples(up):
    process, script = up(), README_SCRIPTS[1]
    printed = shell(
        process, script.replace("127.0.0.1:7411", process.address), REWARM_SERVER=process.address
    )
    listed, created, found, missed = (
        json.loads(each) for each in re.findall(r"^{.*?^}", printed, re.DOTALL | re.M)
    )
    (this_host,) = listed["workers"]
    assert created["snapshot"]["runtime_id"] == this_host["default_runtime_id"]
    assert [each["worker_id"] for each in found["candidates"]] == [socket.gethostname()]
    assert "riscv64" in missed["rejections"][0]["detail"]
    assert "1 ON ONE WORKER" in printed


@pytest.mark.usefixtures("runsc", "grpcurl")
@pytest.mark.parametrize("flags", [["--data-dir", "a folder's name"], ["--no-auth"]], ids=str)
def test_each_printed_line_works_when_pasted_and_ctrl_c_ends_everything(up, flags):
    process = up("--demo", *flags)
    lines = [line for line in process.log.splitlines() if line.startswith("  ")]
    # A terminal that knows nothing of the project.
    printed = [shell(process, line, PATH="/usr/bin:/bin") for line in lines]
    assert "grpcurl" in lines[0]
    workers = json.loads(printed[0])["workers"]
    simulated = [each["worker_id"] for each in workers if "rewarm/simulated" in each["labels"]]
    assert (len(workers), len(simulated)) == (13, 12)
    children = psutil.Process(process.popen.pid).children()
    assert len(children) == 2
    assert process.stop(signal.SIGINT) == 0
    assert not any(child.is_running() for child in children)
    process.command.remove("--demo")
    process.start().wait_for_log("Ctrl-C stops it", times=2)
    assert len(json.loads(shell(process, lines[0]))["workers"]) == 1


def test_without_runsc_it_says_so_and_still_serves(up, run):
    process = up(env={"PATH": ""})
    assert ("runsc is not on PATH" if sys.platform == "linux" else "need Linux") in process.log
    assert run("rewarm", "worker", "list", "--server", process.address).returncode == 0
    second = run("rewarm", "up", "--listen", process.address)
    assert (second.returncode, "already in use" in second.stderr) == (1, True)
    same_folder = run("rewarm", "up", "--listen", "127.0.0.1:0")
    assert (same_folder.returncode, "another server is using" in same_folder.stderr) == (1, True)


def test_the_examples(start_server, running, run, tmp_path):
    server = start_server()
    client = server.client()
    command = [sys.executable, ROOT / "examples/own_worker.py", "mine", "--server", server.address]
    process = running(Process(command, tmp_path, "example"))
    eventually(lambda: [each.sandbox_count for each in client.iter_workers()] == [1])
    client.register_worker(worker("other"))
    client.create_snapshot(snapshot_id="s", worker_id="mine")
    placed = run("python", ROOT / "examples/scheduler.py", "box", "s", "--server", server.address)
    assert placed.stdout == "start box warm on mine\n"
    assert process.stop(signal.SIGINT) == 0
    assert list(states(client)) == ["other"]


@pytest.mark.usefixtures("runsc")
def test_the_daemons_end_even_if_up_is_killed_and_only_the_server_sees_thunders_token(up, thunder):
    process = up(env=thunder.settings)
    children = psutil.Process(process.popen.pid).children()
    holders = [child.cmdline()[3] for child in children if "THUNDER_API_TOKEN" in child.environ()]
    assert holders == ["rewarm_server"]
    process.kill()
    eventually(lambda: all(has_ended(child.pid) for child in children))
