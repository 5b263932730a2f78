"""The check for leftovers reports each kind of resource that a test run can leak."""

import contextlib
import secrets
import sys
from pathlib import Path

import psutil
import pytest

from tests.conftest import require_program
from tests.support.processes import Process
from tests.support.sandboxes import LinuxNamespaces

CONFTEST = "from tests.conftest import pytest_configure"
LEAKY_TEST = """
import os, subprocess

def test_leak(tmp_path):
    (launch := tmp_path / "sandboxes" / os.environ["LAUNCH"]).mkdir(parents=True)
    (launch / "record.json").write_text('{"address": "10.211.0.2"}')
    script = '''
        env -i setsid sleep 600 </dev/null >/dev/null 2>&1 &
        echo $! >"$PID_FILE"
        mkdir disk "$CGROUPS/rewarm-$LAUNCH"
        mount -t tmpfs none disk
        ip netns add "rewarm-$LAUNCH"
        ip link add rewarm0ad30002 type veth peer name eth0 netns "rewarm-$LAUNCH"
        nft add table inet rewarm
    '''
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
"""


@pytest.mark.usefixtures("root")
def test_a_run_fails_for_its_own_leftovers_and_no_others(start_process, tmp_path):
    require_program("nft")
    root = Path("/sys/fs/cgroup")
    cgroups = root / "memory" if (root / "memory").is_dir() else root
    own, foreign, pid_file = secrets.token_hex(8), secrets.token_hex(8), tmp_path / "pid"
    machine = start_process(LinuxNamespaces(tmp_path / "machine"))
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_leak.py").write_text(LEAKY_TEST)
    command = [*machine.prefix, f"--wd={tmp_path}", sys.executable, "-m", "pytest", "-n1"]
    env = {
        "PYTHONPATH": Path(__file__).parents[2],
        "CGROUPS": cgroups,
        "LAUNCH": own,
        "PID_FILE": pid_file,
        "PYTEST_ADDOPTS": "",
    }
    try:
        run = start_process(Process([*command, f"--basetemp={tmp_path}/run"], tmp_path, "run", env))
        run.wait_for_log("test session starts")
        (cgroups / f"rewarm-{foreign}").mkdir()
        assert machine.run(f"ip netns add rewarm-{foreign}").returncode == 0
        start_process(Process(["sleep", "700"], tmp_path, "foreign"))
        assert run.popen.wait(120) == 1, run.log
        assert "1 passed" in run.log, run.log
    finally:
        with contextlib.suppress(FileNotFoundError):
            psutil.Process(int(pid_file.read_text())).kill()
        for launch_id in (own, foreign):
            with contextlib.suppress(FileNotFoundError):
                (cgroups / f"rewarm-{launch_id}").rmdir()

    listed = run.log.partition("left these behind")[2].splitlines()[1:-1]
    kinds = ["process", "mount", "mount", "cgroup", "link", "nft"]
    assert [line.split()[0] for line in listed] == kinds, run.log
    assert listed[0].endswith("sleep 600")
    assert foreign not in run.log
