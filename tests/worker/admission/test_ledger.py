"""The host's ledger, with real workers, real runsc and real podman."""

import itertools
import json
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from rewarm_worker.admission import claims
from rewarm_worker.daemon import open_ledger
from rewarm_worker.v1 import Claim
from tests.support.builders import refused, status_of, worker_states
from tests.support.processes import Process, eventually
from tests.support.sandboxes import free_capacity, is_all_free, sandbox_state, tripwire

ONE_CPU = "--allocatable-cpu", "1", "--allocatable-memory", "2Gi"
CONTAINER = "--sandbox-class", "container"


def claim(sandbox_id="box", launch_id=None, **resources):
    return Claim(
        launch_id=launch_id or secrets.token_hex(8),
        sandbox_id=sandbox_id,
        resources={"cpu_millis": 100} | resources,
    )


# Four processes request 40 GPUs of 13, and hold what they get until their parent exits.
RACE = """
import functools, os, pathlib, secrets, signal, sys
from rewarm import RewarmError
from rewarm_worker.admission import claims
from rewarm_worker.admission.ledger import Ledger
from rewarm_worker.v1 import Claim

capacity = claims.Capacity(0, 0, tuple("abcdefghijklm"))
(go, going), (end, ending) = os.pipe(), os.pipe()
if all(os.fork() for _ in range(4)):
    os.close(going)
    signal.pause()
for each in (going, ending):
    os.close(each)
ledger = Ledger(pathlib.Path(sys.argv[1]), [])
os.read(go, 1)
for _ in range(10):
    name = secrets.token_hex(8)
    request = Claim(launch_id=name, sandbox_id=name, resources={"gpu_count": 1})
    try:
        intent = ledger.admit(functools.partial(claims.admit, capacity, 0, request))
        gpu_id = intent.claim.gpu_ids[0]
    except RewarmError:
        gpu_id = ""
    os.write(1, f"{gpu_id}\\n".encode())
os.read(end, 1)
"""


def test_racing_processes_never_overcommit_and_dead_ones_hold_nothing(start_process, tmp_path):
    ledger = open_ledger(tmp_path / "host")
    race = start_process(Process([sys.executable, "-c", RACE, ledger.folder], tmp_path, "race"))
    race.wait_for_log("\n", times=40)
    assert "".join(sorted(race.log.split())) == "abcdefghijklm"
    assert len(ledger.read().claims) == 13

    def files():
        return {path: path.stat().st_ctime_ns for path in ledger.folder.rglob("*")}

    before = files()
    race.kill()
    eventually(lambda: not ledger.read().claims)
    assert files() == before
    ledger.admit(lambda _: claim())
    assert len(list(ledger.folder.glob("intents/*"))) == 1


def test_workers_of_both_classes_race_for_one_host(client, new_worker, create, tmp_path):
    shared = {"REWARM_HOST_DIR": tmp_path / "host"}
    for worker_id, flags in (("g1", ()), ("g2", ()), ("c1", CONTAINER)):
        new_worker(worker_id, *ONE_CPU, *flags, env=shared)

    def attempt(number):
        sandbox_class = ("gvisor", "container")[number % 3 == 0]
        return status_of(
            create,
            f"box{number}",
            "sleep 600",
            sandbox_class=sandbox_class,
            resources={"cpu_millis": 300},
        )

    with ThreadPoolExecutor(9) as pool:
        assert sorted(pool.map(attempt, range(9))) == ["OK"] * 3 + ["RESOURCE_EXHAUSTED"] * 6
    eventually(
        lambda: (
            [free_capacity(client, worker_id).cpu_millis for worker_id in ("g1", "g2", "c1")]
            == [100] * 3
        )
    )
    for sandbox in client.iter_sandboxes():
        client.stop_sandbox(sandbox_id=sandbox.sandbox_id, grace_period={})
    eventually(lambda: all(is_all_free(client, worker_id) for worker_id in ("g1", "g2", "c1")))


def test_when_a_host_refuses_the_next_worker_is_tried(client, borrow_worker, create):
    stale, other = borrow_worker(), borrow_worker()
    whole = client.get_worker(worker_id=stale.id).worker.capacity.cpu_millis
    with refused("RESOURCE_EXHAUSTED"):
        create("huge", resources={"cpu_millis": whole + 1})
    client.drain_worker(worker_id=other.id)
    launches = []

    def overtake(_):
        """Claim the whole host while the ledger is locked, so the worker cannot report it."""
        launches.append(ThreadPoolExecutor().submit(create, "overtaken"))
        eventually(lambda: [sandbox.worker_id for sandbox in client.iter_sandboxes()] == [stale.id])
        client.resume_worker(worker_id=other.id)
        return claim("unheard-of", cpu_millis=whole)

    intent = open_ledger(stale.host_dir).admit(overtake)
    try:
        assert launches[0].result(60).worker_id == other.id
    finally:
        intent.release()
    assert "too little free" in stale.log
    eventually(lambda: is_all_free(client, stale.id))


ADMITTED = r"os.rename .*/intents/"
# The last step that a launch has taken when its worker is killed, and whether it then runs.
STEPS = {
    "intent": ((ADMITTED, r"os.mkdir .*/sandboxes/"), False),
    "record": ((ADMITTED, r"os.rename .*/environment"), False),
    "created": ((ADMITTED, r"subprocess.Popen .*\), 'shim'"), False),
    "shim": ((ADMITTED, r"subprocess.Popen .*\), 'shim'", r"open .*/alive"), True),
    "running": ((ADMITTED, r"os.remove .*/intents/", r"os.rename .*/record.json"), True),
}


@pytest.mark.parametrize("sandbox_class", ["gvisor", "container"])
def test_a_worker_recovers_from_sigkill_at_each_step_of_a_launch(
    client, new_worker, create, sandbox_class, monkeypatch
):
    worker = new_worker("w1", "--sandbox-class", sandbox_class, env=tripwire(*STEPS["intent"][0]))
    for name in ("CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF"):
        monkeypatch.setenv(name, worker.env[name])
    start = partial(create, sandbox_class=sandbox_class, via=client.with_options(retry=False))
    for step, following in itertools.pairwise([*STEPS, None]):
        with refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
            start(step, "sleep 600")
        worker.wait_for_tripwire()
        worker.env |= tripwire(*STEPS[following][0] if following else ())
        worker.restart()
        if step == "intent":
            # The reservation would otherwise take a minute to expire.
            client.stop_sandbox(sandbox_id=step)

        runs = STEPS[step][1]
        settled = eventually(lambda step=step: {sandbox_state(client, step)} - {"STARTING"})
        assert settled == {"RUNNING" if runs else "FAILED"}, step
        eventually(lambda runs=runs: len(open_ledger(worker.host_dir).read().claims) == runs)
        eventually(lambda runs=runs: is_all_free(client, "w1") != runs)
        eventually(lambda runs=runs: [bool(each) for each in worker.leftovers()] == [runs, runs])
        client.stop_sandbox(sandbox_id=step, grace_period={})


def wait_until_unhealthy(client, create, worker_id="w1"):
    """Wait until the worker is unhealthy and admits nothing, and return its reason."""
    eventually(lambda: worker_states(client)[worker_id] == "UNHEALTHY")
    with refused("FAILED_PRECONDITION"):
        create("refused")
    assert free_capacity(client, worker_id).cpu_millis == 0
    return client.get_worker(worker_id=worker_id).worker.state_reason


def test_an_unreadable_ledger_admits_nothing_and_names_the_fix(client, new_worker, create):
    worker = new_worker()
    sandbox = create()
    for path, content, remedy in (
        ("intents/torn.json", '{"format": 1, "launch', "delete it"),
        ("intents/later.json", '{"format": 99}', "upgrade Rewarm"),
        ("engines/gone.json", '{"format": 1, "path": "/bin/false"}', "if the engine is gone"),
        ("runsc/x_sandbox:x.state", "{", "counts as the whole host"),
    ):
        (worker.host_dir / path).write_text(content)
        reason = wait_until_unhealthy(client, create)
        assert remedy in reason
        assert str(worker.host_dir / path) in reason
        (worker.host_dir / path).unlink()
        eventually(lambda: worker_states(client) == {"w1": "READY"})

    worker.kill()
    (state_file,) = worker.host_dir.glob("runsc/*.state")
    described = json.loads(state_file.read_text())
    described["spec"]["annotations"][claims.LABEL] = "garbled"
    state_file.write_text(json.dumps(described))
    worker.restart()
    assert f"delete --force {sandbox.launch_id}" in wait_until_unhealthy(client, create)
    client.stop_sandbox(sandbox_id="box")
    eventually(lambda: worker_states(client) == {"w1": "READY"} and is_all_free(client, "w1"))
