"""Each file in examples/ works when it is run as its header says."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rewarm import v1 as pb
from tests.conftest import require_program
from tests.support.builders import worker, worker_states
from tests.support.processes import BIN, Process, environment, eventually, free_port
from tests.support.sandboxes import NEW_RUNSC, OLD_RUNSC, copy_runsc, sandbox_state

EXAMPLES = Path(__file__).parents[2] / "examples"


def check_scheduler_example(python, examples, server, client, running, tmp_path):
    """Run scheduler.py against own_worker.py and a dead worker, and check what the server saw."""

    def start(name, *words, **role):
        command = [python, examples / name, *words, "--server", server.address]
        token = {"REWARM_TOKEN": client.issue_token(**role).secret}
        return running(Process(command, tmp_path, name, token))

    def sandbox_counts():
        return {each.worker_id: each.sandbox_count for each in client.iter_workers()}

    own_worker = start("own_worker.py", "mine", role=pb.ROLE_WORKER, pool="default")
    own_worker.wait_until(lambda: "mine" in worker_states(client))
    runtime = client.get_worker(worker_id="mine").worker.default_runtime
    client.register_worker(worker("dead", runtime, address=f"127.0.0.1:{free_port()}"))
    # The dead worker holds the snapshot, so the scheduler tries it first.
    client.create_snapshot(snapshot_id="nightly", worker_id="dead")

    scheduler = start("scheduler.py", "box", "nightly", role=pb.ROLE_SCHEDULER)
    assert scheduler.popen.wait(60) == 0
    assert scheduler.log == "box-1 runs on mine\n"
    assert "restoring nightly" in own_worker.log
    failures = client.iter_events(kind=pb.EVENT_KIND_RESTORE_FAILED)
    assert [(each.worker_id, each.sandbox_id) for each in failures] == [("dead", "box-0")]
    (reported,) = eventually(lambda: client.get_worker(worker_id="mine").worker.sandboxes)
    assert reported.sandbox_id == "box-1"
    assert reported.resources.cpu_millis == 500
    assert sandbox_counts() == {"dead": 0, "mine": 1}

    (sandbox,) = psutil.Process(own_worker.popen.pid).children()
    sandbox.kill()
    eventually(lambda: sandbox_counts() == {"dead": 0, "mine": 0})
    own_worker.stop(signal.SIGINT)
    assert "Traceback" not in own_worker.log
    assert list(worker_states(client)) == ["dead"]


def run_rollout(examples, rootfs, tmp_path, old=OLD_RUNSC, port=None):
    env = environment(tmp_path)
    return subprocess.run(
        [
            examples / "runsc_rollout.sh",
            require_program(str(old)),
            require_program(NEW_RUNSC),
            rootfs,
            str(port or free_port()),
        ],
        env=env | {"PATH": f"{BIN}:{env['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_the_scheduler_skips_a_dead_worker_and_restores_on_the_example_worker(
    server, client, start_process, tmp_path
):
    check_scheduler_example(sys.executable, EXAMPLES, server, client, start_process, tmp_path)


@pytest.mark.timeout(600)
def test_the_rollout_ends_with_one_build_every_file_and_only_warm_starts(rootfs, tmp_path):
    with (old := copy_runsc(require_program(NEW_RUNSC), tmp_path)).open("ab") as stream:
        stream.write(b"\n")
    result = run_rollout(EXAMPLES, rootfs, tmp_path, old)
    assert result.returncode == 0, result.stdout
    *_, forecast, retirement, in_the_end = result.stdout.split("\n== ")
    assert set(re.findall(r"^(\w+) .* FILES ", forecast, re.MULTILINE)) >= {
        *("first", "second", "asleep")
    }
    assert "would be stranded" not in forecast
    assert "retired" not in retirement.partition("The old build was gone")[2]
    *files, load = in_the_end.splitlines()[1:]
    assert files == [f"{name} installed library link" for name in ("first", "second", "asleep")]
    assert re.match(r"\d+ warm starts, none failed", load)


def test_the_rollout_spares_another_server_on_its_port(
    start_server, start_fake_worker, rootfs, tmp_path
):
    server = start_server("--lease-ttl", 3600)
    start_fake_worker(client := server.client())
    client.create_sandbox(sandbox_id="box", spec={"image": "a"})
    assert run_rollout(EXAMPLES, rootfs, tmp_path, port=server.port).returncode == 1
    assert sandbox_state(client, "box") == "RUNNING"


def test_the_code_interpreter_keeps_its_variables_on_another_worker(
    cluster, python_rootfs, tmp_path
):
    result = subprocess.run(
        [sys.executable, EXAMPLES / "code_interpreter.py", "--rootfs", python_rootfs],
        env=environment(tmp_path, **cluster.settings),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    before, error, moved, after = result.stdout.splitlines()
    assert re.fullmatch(r"0\.\d+", before)
    assert error == "ZeroDivisionError: division by zero"
    assert moved in ("Moved from w1 to w2.", "Moved from w2 to w1.")
    assert after == before
    assert cluster.sandbox_ids() == []
