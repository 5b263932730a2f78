"""A restored sandbox gets its own id and env, and runs on_restore before it counts as started."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rewarm import v1 as pb
from tests.support.builders import refused
from tests.support.guests import Guest
from tests.support.processes import eventually
from tests.support.sandboxes import logs, sandbox_state
from tests.support.snapshots import checkpoint, restore

IDLE = "exec sleep 9999"
RECORD = ["sh", "-c", "echo $(cat /run/rewarm/sandbox_id) $A $B >>/tmp/restores"]


@pytest.fixture
def gate(tmp_path):
    """A folder, and a spec whose on_restore marks its start there and waits for the file `open`."""
    (folder := tmp_path / "gate").mkdir()
    script = "touch /gate/entered; until [ -e /gate/open ]; do sleep 0.05; done; echo ran >/tmp/f"
    mounts = [{"source": str(folder), "target": "/gate"}]
    return folder, {"on_restore": ["sh", "-c", script], "mounts": mounts}


def test_each_clone_has_its_own_id_and_env_when_on_restore_runs(client, borrow_worker, create):
    borrow_worker()
    create(script=IDLE, env={"A": "1", "B": "1"}, on_restore=RECORD)
    checkpoint(client)
    restore(client, sandbox_id="left", spec={"env": {"B": "2", "HOME": "/left"}})
    restore(client, sandbox_id="right", metadata={"side": "right"})
    assert Guest(client, "left").output("cat /tmp/restores; echo $HOME") == "left 1 2\n/left"
    assert Guest(client, "right").output("cat /tmp/restores") == "right 1 1"
    assert client.get_sandbox(sandbox_id="right").sandbox.metadata == {"side": "right"}


def test_a_restores_env_passes_to_later_snapshots_and_their_cold_starts(
    client, borrow_worker, create
):
    worker = borrow_worker()
    create(script=IDLE, env={"A": "1"})
    checkpoint(client)
    restore(client, spec={"env": {"B": "2"}})
    checkpoint(client, "later")
    assert restore(client, "later", "warm").start == pb.START_KIND_WARM
    assert Guest(client, "warm").output("echo $A $B") == "1 2"

    client.drain_worker(worker_id=worker.id)
    borrow_worker("runsc-20221219")
    cold = restore(client, "later", "cold", allow_cold_start=True, spec={"env": {"C": "3"}})
    assert cold.start == pb.START_KIND_COLD
    assert Guest(client, "cold").output("echo $A $B $C $(hostname)") == "1 2 3 cold"


def test_a_resume_after_a_checkpoint_is_no_restore(client, borrow_worker, create, build):
    borrow_worker(build)
    create(script=IDLE, on_restore=RECORD)
    checkpoint(client, leave_running=True)
    assert Guest(client).names("/tmp") == []


def test_a_failed_on_restore_fails_the_launch_with_its_output(client, borrow_worker, create):
    borrow_worker()
    script = "seq 5000; echo the key $KEY is wrong >&2; exit 3"
    create(script=IDLE, env={"KEY": "hunter2"}, on_restore=["sh", "-c", script])
    checkpoint(client)
    with refused("FAILED_PRECONDITION", "ON_RESTORE_FAILED") as caught:
        restore(client, sandbox_id="clone")
    assert "exited with 3" in str(caught.value)
    assert "the key *** is wrong" in str(caught.value)
    # Viewers can read a sandbox's status and the events.
    assert "is wrong" not in str([*client.iter_sandboxes(), *client.iter_events()])


def test_on_restores_output_is_redacted_whole_and_escaped(client, borrow_worker, create):
    borrow_worker()
    script = r'printf "\033[2J%s" "$KEY"; exit 3'
    create(script=IDLE, env={"KEY": "hunter2\n"}, on_restore=["sh", "-c", script])
    checkpoint(client)
    with refused("FAILED_PRECONDITION", "ON_RESTORE_FAILED") as caught:
        restore(client)
    assert r"ends with: \x1b[2J***" in str(caught.value)


def test_an_on_restore_that_cannot_start_fails_the_launch(client, borrow_worker, create):
    borrow_worker()
    create(script=IDLE, on_restore=["no-such-program"])
    checkpoint(client)
    with refused("FAILED_PRECONDITION", "ON_RESTORE_FAILED") as caught:
        restore(client)
    assert "no-such-program" in str(caught.value)


def test_a_call_waits_for_on_restore(client, borrow_worker, create, gate):
    folder, spec = gate
    worker = borrow_worker()
    create(script=IDLE, **spec)
    checkpoint(client)
    with ThreadPoolExecutor() as pool:
        restoring = pool.submit(restore, client)
        eventually((folder / "entered").exists)
        times = worker.log.count('"executing"') + 1
        reading = pool.submit(Guest(client).output, "cat /tmp/f")
        worker.wait_for_log('"executing"', times)
        assert sandbox_state(client, "box") == "STARTING"
        (folder / "open").touch()
        assert restoring.result().state == pb.SANDBOX_STATE_RUNNING
        assert reading.result() == "ran"


def test_a_restarted_worker_runs_an_interrupted_on_restore_again(
    client, borrow_worker, create, gate
):
    folder, spec = gate
    worker = borrow_worker()
    create(script=IDLE, **spec)
    checkpoint(client)
    with ThreadPoolExecutor() as pool:
        pool.submit(restore, client)
        eventually((folder / "entered").exists)
        worker.kill()
        (folder / "entered").unlink()
        worker.restart()
        eventually((folder / "entered").exists)
        assert sandbox_state(client, "box") == "STARTING"
        (folder / "open").touch()
        assert Guest(client).output("cat /tmp/f") == "ran"


def test_a_sandbox_can_be_stopped_during_on_restore(client, borrow_worker, create, gate):
    folder, spec = gate
    borrow_worker()
    create(script=IDLE, **spec)
    checkpoint(client)
    with ThreadPoolExecutor() as pool:
        pool.submit(restore, client)
        eventually((folder / "entered").exists)
        assert client.stop_sandbox(sandbox_id="box").sandbox.state == pb.SANDBOX_STATE_STOPPED


def test_a_snapshot_with_a_full_process_table_restores(client, borrow_worker, create, build):
    borrow_worker(build)
    script = f"(while :; do sleep 600 & done); echo full; {IDLE}"
    create(script=script, max_processes=16, on_restore=["true"])
    eventually(lambda: logs(client, "box"))
    # These take the places of the subshell and of the bridge.
    for _ in range(2):
        Guest(client).start(IDLE)
    checkpoint(client)
    restore(client, sandbox_id="clone")
    assert Guest(client, "clone").read("/run/rewarm/sandbox_id") == b"clone"


def test_a_restores_env_and_the_snapshots_have_one_limit(client, borrow_worker, create):
    borrow_worker()
    create(script=IDLE, env={f"A{number}": "a" * 100_000 for number in range(6)})
    checkpoint(client)
    with refused("INVALID_ARGUMENT") as caught:
        restore(client, spec={"env": {f"B{number}": "b" * 100_000 for number in range(6)}})
    assert "spec.env" in str(caught.value)
