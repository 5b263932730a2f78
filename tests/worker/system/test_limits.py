"""The limits on a sandbox's processes, CPU and memory."""

import pytest

from rewarm_worker.system.cgroup import Cgroup
from tests.support.leftovers import cgroups
from tests.support.processes import eventually
from tests.support.sandboxes import NEW_RUNSC, OLD_RUNSC, execute, logs, sandbox_state
from tests.support.snapshots import checkpoint, restore

FORKS = "for i in $(seq 40); do sleep 600 >/dev/null 2>&1 & done"


@pytest.mark.parametrize(
    "kind", [{"runsc": OLD_RUNSC}, {"runsc": NEW_RUNSC}, {"sandbox_class": "container"}], ids=str
)
def test_a_sandbox_gets_no_more_processes_than_its_limit(client, borrow_worker, create, kind):
    borrow_worker(**kind)
    spec = {"sandbox_class": kind.get("sandbox_class", "gvisor"), "resources": {"cpu_millis": 1000}}
    create("few", f"({FORKS}); echo over; exec sleep 600", max_processes=20, **spec)
    eventually(lambda: logs(client, "few"))
    assert b"can't fork" in b"".join(piece.stderr for piece in client.stream_logs(sandbox_id="few"))
    assert sandbox_state(client, "few") == "RUNNING"


def test_an_exec_starts_at_the_limit_on_processes_but_cannot_fork(client, borrow_worker, create):
    borrow_worker()
    create(script="(while :; do sleep 600 & done); echo full; exec sleep 600", max_processes=16)
    eventually(lambda: logs(client, "box"))
    output, _ = execute(client, "box", "echo started; sleep 0 & wait")
    assert output.startswith("started\n")
    assert "can't fork" in output


def test_the_limit_on_processes_has_a_default_and_survives_a_restore(client, borrow_worker, create):
    borrow_worker()
    create()
    checkpoint(client)
    launch_id = restore(client).launch_id
    assert execute(client, "box", "ulimit -Hu") == ("2048\n", 0)
    (limit,) = (
        it for group in cgroups() if launch_id in group.name for it in group.glob("pids.max")
    )
    assert limit.read_text().strip().isdigit()


def test_a_gvisor_sandbox_runs_within_its_cpu_and_memory(borrow_worker, create, limits_of):
    borrow_worker()
    launch_id = create(resources={"cpu_millis": 750, "memory_bytes": 2**28}).launch_id
    assert set(map(limits_of, Cgroup(launch_id).pids())) == {(750, 2**28)}
