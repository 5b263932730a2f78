"""The host's own accounts, with real workers, real runsc and real podman."""

import json
import multiprocessing
import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from rewarm import RewarmError
from rewarm_worker.accounts import claims
from rewarm_worker.accounts.claims import Room
from rewarm_worker.accounts.ledger import Ledger
from rewarm_worker.v1 import Claim
from tests.support.builders import outcome, refused, states
from tests.support.processes import eventually
from tests.support.sandboxes import free, is_all_free, state

ONE_CPU = "--allocatable-cpu", "1", "--allocatable-memory", "2Gi"
CONTAINER = "--sandbox-class", "container"


def claim(sandbox_id="box", launch_id=None, **resources):
    return Claim(
        launch_id=launch_id or secrets.token_hex(8),
        sandbox_id=sandbox_id,
        resources={"cpu_millis": 100} | resources,
    )


def grab(folder, number, barrier, granted, done):
    ledger = Ledger(folder)
    barrier.wait()
    for attempt in range(10):
        wanted = claim(f"{number}-{attempt}", gpu_count=1)
        try:
            intent = ledger.admit(
                partial(claims.admit, Room(10_000, 0, tuple("abcdefghijklm")), 0, wanted)
            )
            granted.put(intent.claim.gpu_ids[0])
        except RewarmError:
            granted.put("")
    done.wait()


def test_processes_that_race_never_oversell_and_the_dead_hold_nothing(tmp_path):
    context = multiprocessing.get_context("spawn")
    barrier, granted, done = context.Barrier(4), context.Queue(), context.Event()
    racers = [
        context.Process(target=grab, args=(tmp_path, number, barrier, granted, done))
        for number in range(4)
    ]
    for racer in racers:
        racer.start()
    try:
        assert "".join(sorted(granted.get(timeout=60) for _ in range(40))) == "abcdefghijklm"
        ledger = Ledger(tmp_path)
        assert len(ledger.read().claims) == 13
    finally:
        for racer in racers:
            racer.kill()
            racer.join()

    def files():
        return {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*")}

    before = files()
    assert (ledger.read().claims, files()) == ({}, before)
    ledger.admit(lambda _: claim())
    assert len(list(tmp_path.glob("intents/*"))) == 1


def test_workers_of_both_classes_race_for_one_host(client, hosting, create, tmp_path):
    shared = {"REWARM_HOST_DIR": tmp_path / "host"}
    for worker_id, flags in (("g1", ()), ("g2", ()), ("c1", CONTAINER)):
        hosting(worker_id, *ONE_CPU, *flags, env=shared)

    def attempt(number):
        sandbox_class = ("gvisor", "container")[number % 3 == 0]
        return outcome(
            create,
            f"box{number}",
            "sleep 600",
            sandbox_class=sandbox_class,
            resources={"cpu_millis": 300},
        )

    with ThreadPoolExecutor(9) as pool:
        assert sorted(pool.map(attempt, range(9))) == ["OK"] * 3 + ["RESOURCE_EXHAUSTED"] * 6
    eventually(lambda: [free(client, each).cpu_millis for each in ("g1", "g2", "c1")] == [100] * 3)
    for sandbox in client.iter_sandboxes():
        client.stop_sandbox(sandbox_id=sandbox.sandbox_id, grace_period={})
    eventually(lambda: all(is_all_free(client, each) for each in ("g1", "g2", "c1")))


def test_when_a_host_refuses_the_next_worker_is_tried(client, hosting, create):
    stale, _ = hosting("stale", *ONE_CPU), hosting("other", *ONE_CPU)
    ledger, answers = Ledger(stale.host_dir), []
    for number in range(8):
        eventually(lambda: is_all_free(client, "stale"))
        intent = ledger.admit(lambda _: claim("unheard-of", cpu_millis=1000))
        answers.append(create(f"box{number}", "true", resources={"cpu_millis": 100}).worker_id)
        intent.settle()
    assert set(answers) == {"other"}
    assert "too little free" in stale.log
    with refused("RESOURCE_EXHAUSTED"):
        create("huge", resources={"cpu_millis": 1001})


STEPS = {
    "intent": lambda worker: any(worker.host_dir.glob("intents/*")),
    "record": lambda worker: any(worker.own.glob("sandboxes/*/environment")),
    "created": lambda worker: any(worker.own.glob("sandboxes/*/[ce][on][nv][f-]*")),
    "shim": lambda worker: any(worker.own.glob("sandboxes/*/pid")),
    "running": lambda worker: "RUNNING" in str(worker.records()),
}


@pytest.mark.parametrize("sandbox_class", ["gvisor", "container"])
def test_sigkill_at_each_step_of_a_launch(client, hosting, create, sandbox_class, monkeypatch):
    process = hosting("w1", "--sandbox-class", sandbox_class)
    for name in ("CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF"):
        monkeypatch.setenv(name, process.env[name])
    results = {}
    for step, is_reached in STEPS.items():
        spec = {"sandbox_class": sandbox_class, "via": client.with_options(retry=False)}
        launching = ThreadPoolExecutor().submit(create, step, "sleep 600", **spec)
        while not (is_reached(process) or launching.done()):
            pass
        process.kill()
        launching.exception(60)
        process.restart()
        # Its reservation would lapse by itself, in a minute.
        if not process.records():
            client.stop_sandbox(sandbox_id=step)
        results[step] = eventually(lambda step=step: {state(client, step)} - {"STARTING"}).pop()

        runs = results[step] == "RUNNING"
        eventually(lambda runs=runs: len(Ledger(process.host_dir).read().claims) == runs)
        eventually(lambda runs=runs: is_all_free(client, "w1") != runs)
        eventually(lambda runs=runs: bool(process.leftovers()[0]) == runs)
        client.stop_sandbox(sandbox_id=step, grace_period={})
        process.kill()
        for folder in process.own.glob("sandboxes/*"):
            folder.rename(process.own / f"done-{folder.name}")
        process.restart()
    assert (results["shim"], results["running"]) == ("RUNNING", "RUNNING")
    assert "FAILED" in results.values()


def refusal(client, create, worker_id="w1"):
    """Waits until the worker is unhealthy, and gives the reason."""
    eventually(lambda: states(client)[worker_id] == "UNHEALTHY")
    with refused("FAILED_PRECONDITION"):
        create("refused")
    assert free(client, worker_id).cpu_millis == 0
    return client.get_worker(worker_id=worker_id).worker.state_reason


def test_what_cannot_be_read_admits_nothing_and_says_how_to_repair_it(client, hosting, create):
    process = hosting()
    sandbox = create()
    for path, content, remedy in (
        ("intents/torn.json", '{"format": 1, "launch', "delete it"),
        ("intents/later.json", '{"format": 2}', "upgrade Rewarm"),
        ("engines/gone.json", '{"format": 1, "path": "/bin/false"}', "if the engine is gone"),
        ("runsc/x_sandbox:x.state", "{", "counts as the whole host"),
    ):
        (process.host_dir / path).write_text(content)
        reason = refusal(client, create)
        assert (remedy in reason, str(process.host_dir / path) in reason) == (True, True)
        (process.host_dir / path).unlink()
        eventually(lambda: states(client) == {"w1": "READY"})

    process.kill()
    (state_file,) = process.host_dir.glob("runsc/*.state")
    described = json.loads(state_file.read_text())
    described["spec"]["annotations"][claims.LABEL] = "garbled"
    state_file.write_text(json.dumps(described))
    process.restart()
    assert f"delete --force {sandbox.launch_id}" in refusal(client, create)
    client.stop_sandbox(sandbox_id="box")
    eventually(lambda: states(client) == {"w1": "READY"} and is_all_free(client, "w1"))


def test_a_sandbox_on_two_workers_is_stopped_on_the_later(
    start_server, redis, hosting, create, namespace
):
    server = start_server("--lease-ttl", 2, redis_url=redis.url)
    client = server.client(namespace=namespace)
    first, second = hosting("first", on=server), hosting("second", on=server)
    original = create(via=client, worker_id="first")
    first.kill()
    redis.client.flushall()
    second.wait_for_log('"registered"', times=2)
    assert create(via=client).worker_id == "second"
    first.restart()
    second.wait_for_log("running it for longer")
    eventually(lambda: is_all_free(client, "second"))
    kept = client.get_sandbox(sandbox_id="box").sandbox
    assert (kept.launch_id, state(client, "box")) == (original.launch_id, "RUNNING")
