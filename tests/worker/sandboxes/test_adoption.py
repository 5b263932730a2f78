"""A restarted worker adopts its sandboxes, even when their records are lost."""

import json
import math
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.builders import refused
from tests.support.leftovers import cgroups
from tests.support.processes import eventually
from tests.support.sandboxes import execute, is_all_free, logs, wait_for_count, wait_until_ended


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_sandboxes_outlive_their_worker(client, borrow_worker, create, how, tmp_path):
    worker = borrow_worker()
    (tmp_path / "shared").mkdir()
    number, _ = wait_for_count(client, create().sandbox_id)
    script = "echo before; until [ -e /s/go ]; do sleep 0.05; done; echo after; exit 9"
    job = create("job", script, mounts=[{"source": f"{tmp_path}/shared", "target": "/s"}])
    worker.send(how)
    worker.popen.wait()
    with refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
        logs(client, "box")
    (tmp_path / "shared/go").touch()
    eventually(
        lambda: (worker.worker_dir / "sandboxes" / job.launch_id / "exit").read_text().strip()
    )

    worker.restart()
    assert wait_until_ended(client, "job").exit_code == 9
    assert logs(client, "job") == "before\nafter\n"
    assert wait_for_count(client, "box", wait_for_count(client, "box")[1])[0] == number
    assert execute(client, "box", "echo adopted") == ("adopted\n", 0)
    assert client.stop_sandbox(sandbox_id="box").sandbox.exit_code == 143
    eventually(lambda: is_all_free(client, worker.id) and worker.leftovers() == ([], []))


def test_a_sandbox_whose_record_is_lost_is_adopted_by_its_label(client, borrow_worker, create):
    worker = borrow_worker()
    running, dead = (
        worker.worker_dir / "sandboxes" / create(sandbox_id).launch_id
        for sandbox_id in ("box", "dead")
    )
    worker.kill()
    os.kill(int((dead / "pid").read_text()), signal.SIGKILL)
    eventually(lambda: not any(dead.name in str(proc.info) for proc in worker.leftovers()[0]))
    for folder in (running, dead):
        (folder / "record.json").write_text("{")
    worker.restart()
    eventually(lambda: not dead.exists())
    assert [group for group in cgroups() if dead.name in group.name] == []
    assert "record was lost" in client.get_sandbox(sandbox_id="box").sandbox.warnings[0]
    assert not is_all_free(client, worker.id)
    with refused("FAILED_PRECONDITION") as caught:
        client.checkpoint_sandbox(sandbox_id="box", snapshot_id="s")
    assert "record was lost" in str(caught.value)
    client.stop_sandbox(sandbox_id="box")
    assert is_all_free(client, worker.id)
    assert worker.leftovers() == ([], [])


def test_the_cleanup_of_a_folder_without_a_record_is_retried(client, borrow_worker, create):
    worker = borrow_worker()
    dead = worker.worker_dir / "sandboxes" / create().launch_id
    worker.kill()
    os.kill(int((dead / "pid").read_text()), signal.SIGKILL)
    (dead / "record.json").write_text("{")
    # A cgroup that has a child cannot be removed.
    group = next(
        group for group in cgroups() if dead.name in group.name and list(group.glob("memory.*"))
    )
    (group / "obstacle").mkdir()
    try:
        worker.restart().wait_for_log("could not clear a folder")
    finally:
        (group / "obstacle").rmdir()
    eventually(lambda: not dead.exists())
    assert [group for group in cgroups() if dead.name in group.name] == []


def test_a_call_waits_for_a_worker_that_restarts(server, client, borrow_worker, create):
    worker = borrow_worker()
    create(script="sleep 9999")
    worker.kill()
    with refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
        execute(client.with_options(timeout=2), "box", "echo early >> /tmp/calls")

    # An exec is never retried by the client, so only the server's wait can save this one.
    failed_pings = server.log.count('"rpc": "Ping"')
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(execute, client, "box", "echo late >> /tmp/calls; cat /tmp/calls")
        server.wait_for_log('"rpc": "Ping"', failed_pings + 1)
        worker.restart()
        assert waiting.result() == ("late\n", 0)


def test_a_stops_grace_period_outlasts_a_restart(client, borrow_worker, create):
    worker = borrow_worker()
    launch = create(script="trap 'echo saving' TERM; echo ready; while :; do sleep 1; done")
    eventually(lambda: "ready" in logs(client, "box"))
    path = worker.worker_dir / "sandboxes" / launch.launch_id / "record.json"

    def seconds_left():
        return json.loads(path.read_text()).get("kill_time", math.inf) - time.time()

    with ThreadPoolExecutor() as pool:
        stop = client.with_options(retry=False).stop_sandbox
        for grace in (600, 300):
            pool.submit(stop, sandbox_id="box", grace_period={"seconds": grace})
            eventually(lambda grace=grace: grace - 200 < seconds_left() < grace)
        worker.kill()
    worker.restart()
    assert 100 < seconds_left() < 300
    worker.kill()
    # Move the end of the grace period into the past, which only the worker's record then knows.
    path.write_text(json.dumps(json.loads(path.read_text()) | {"kill_time": 1}))
    worker.restart()
    assert wait_until_ended(client, "box").exit_code == 137
