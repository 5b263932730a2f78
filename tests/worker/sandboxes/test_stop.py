"""Stopping a sandbox that ignores SIGTERM, or survives SIGKILL."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from rewarm._system import commands
from tests.support.builders import refused, worker_states
from tests.support.processes import Process, eventually
from tests.support.sandboxes import is_all_free, sandbox_state, wait_for_count


def test_a_process_that_only_waits_to_be_reaped_has_ended():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert commands.is_running(child.pid)
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert not commands.is_running(child.pid)


# Holds a process at its exit, whatever the cause, with PTRACE_SEIZE and PTRACE_O_TRACEEXIT.
HOLD_AT_EXIT = """
import ctypes, signal, sys
assert ctypes.CDLL(None).ptrace(0x4206, int(sys.argv[1]), None, 0x40) == 0
print("holding", flush=True)
signal.pause()
"""


@contextlib.contextmanager
def unkillable(worker, sandbox, folder):
    """Keep a sandbox from dying. Unlike the freezer, this survives SIGKILL in cgroups v1 and v2."""
    (state_file,) = worker.host_dir.glob(f"runsc/{sandbox.launch_id}*.state")
    pid = json.loads(state_file.read_text())["sandbox"]["pid"]
    tracer = Process([sys.executable, "-c", HOLD_AT_EXIT, pid], folder, "holder").start()
    try:
        tracer.wait_until(lambda: "holding" in tracer.log)
        yield
    finally:
        tracer.kill()


def test_a_stop_escalates_and_a_survivor_keeps_its_capacity(
    client, borrow_worker, create, tmp_path
):
    worker = borrow_worker()
    wait_for_count(client, create("deaf", "trap '' TERM; echo 1 1; sleep 600").sandbox_id)
    patient = ThreadPoolExecutor().submit(
        client.stop_sandbox, sandbox_id="deaf", grace_period={"seconds": 600}
    )
    eventually(lambda: sandbox_state(client, "deaf") == "STOPPING")
    stopped = client.stop_sandbox(sandbox_id="deaf", grace_period={"nanos": 300_000_000})
    assert stopped.sandbox.exit_code == 137
    assert patient.result(30) == stopped
    with unkillable(worker, create(), tmp_path):
        with refused("FAILED_PRECONDITION", "SANDBOX_UNKILLABLE"):
            client.stop_sandbox(sandbox_id="box", grace_period={"nanos": 1})
        eventually(lambda: worker_states(client)[worker.id] == "UNHEALTHY")
        assert sandbox_state(client, "box") == "STOPPING"
        assert not is_all_free(client, worker.id)
    eventually(
        lambda: worker_states(client)[worker.id] == "READY" and is_all_free(client, worker.id)
    )
    assert sandbox_state(client, "box") == "STOPPED"
