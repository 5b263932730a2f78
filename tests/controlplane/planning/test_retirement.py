"""What a retirement refuses, and its forecast beside the placement that follows it."""

import asyncio

import pytest

from rewarm import compat
from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm_server.fleet.runtimes import parse
from rewarm_server.planning import blocks, sandboxes
from rewarm_server.sandboxes import intents, lifecycles, records
from rewarm_server.store.edit import Edit
from rewarm_server.v1 import records_pb2 as stored
from tests.support.builders import (
    candidate_ids,
    count_rejections,
    host_access_fields,
    refused,
    runtime,
    snapshot_location,
    worker,
)
from tests.support.core import InMemoryCore

OLD, WIDER, NEW = runtime("avx", "old"), runtime("avx,avx2", "old"), runtime()
OLD_ID = compat.runtime_id(OLD)
ARM = runtime(architecture="arm64")
STORE, ONE_CPU = "s3://one", {"cpu_millis": 1000}


def test_a_retirement_covers_runtimes_of_its_build_that_it_never_named(client):
    client.register_worker(worker("old", OLD))
    assert client.retire_runtime(runtime_ids=[OLD_ID], reason="a flaw").default_worker_count == 1
    client.register_worker(worker("later", WIDER))

    with refused("FAILED_PRECONDITION", "NO_COMPATIBLE_WORKER") as caught:
        client.reserve(sandbox_id="cold")

    assert "is retired: a flaw" in str(caught.value)
    assert [each.retired for each in client.iter_runtimes()] == [True, True]
    assert count_rejections(client.find_restore_candidates(runtime=OLD).rejections) == {
        "RETIRED": 2
    }


def test_a_restore_of_a_retired_runtime_can_start_cold_on_another(client):
    client.register_worker(worker("w1", NEW, [OLD]))
    client.retire_runtime(runtime_ids=[OLD_ID])
    reservation = client.reserve(sandbox_id="box", runtime=OLD, allow_cold_start=True).reservation
    assert reservation.runtime_id == compat.runtime_id(NEW)
    assert "retired" in reservation.cold_reason


def test_any_runtime_of_the_build_reinstates_it(client):
    client.register_worker(worker("w1", OLD, [WIDER]))
    client.retire_runtime(runtime_ids=[OLD_ID])
    assert len(client.reinstate_runtime(runtime_ids=[compat.runtime_id(WIDER)]).retirements) == 1
    assert candidate_ids(client, OLD) == ["w1"]
    assert not client.reinstate_runtime(runtime_ids=[OLD_ID]).retirements


def test_an_unknown_id_retires_nothing(client):
    client.register_worker(worker("w1", OLD))
    with refused("NOT_FOUND", "RUNTIME_NOT_FOUND"):
        client.retire_runtime(runtime_ids=[OLD_ID, "0" * 20])
    assert not client.list_retirements().retirements


def test_a_retirement_can_be_planned_repeated_and_ended_once_no_worker_has_its_build(client):
    client.register_worker(worker("w1", OLD, [WIDER]))
    first = client.retire_runtime(runtime_ids=[OLD_ID], reason="a flaw").retirements
    client.register_worker(worker("w1", NEW))
    for runtime_id in OLD_ID, compat.runtime_id(WIDER):
        assert client.plan_change(retire_runtime_ids=[runtime_id]) == pb.PlanChangeResponse()
    assert client.retire_runtime(runtime_ids=[OLD_ID]).retirements == first
    assert client.reinstate_runtime(runtime_ids=[OLD_ID]).retirements == first


def test_a_runtime_without_a_digest_is_retired_on_every_cpu_and_alone(client):
    def vm(features, version):
        attributes = {"architecture": "amd64", "cpu_features": features, "vmm": version}
        return compat.build("microvm", "v2", attributes)

    for name, default in {
        "a": vm("avx", "1"),
        "b": vm("avx,mpx", "1"),
        "c": vm("avx", "2"),
    }.items():
        client.register_worker(worker(name, default))
    client.retire_runtime(runtime_ids=[compat.runtime_id(vm("avx", "1"))])
    assert candidate_ids(client, vm("avx", "1")) == []
    assert candidate_ids(client, vm("avx", "2")) == ["c"]


def build_site(home=NEW, other=None, capabilities=protocol.CAPABILITIES, **fields):
    """Return a fleet whose worker "home" is filled by a sandbox on the old build."""
    core = InMemoryCore()
    launch = pb.Sandbox(
        sandbox_id="box",
        worker_id="home",
        state=pb.SANDBOX_STATE_RUNNING,
        runtime_id=OLD_ID,
        resources=ONE_CPU,
        create_time={"seconds": 1},
        **{"lifecycle": {"allow_reboot": True}, "constraints": {"has_init": True}} | fields,
    )
    launch.uid = launch.launch_id = core.fleet.launch_ids.sign(launch)
    common = {"capacity": ONE_CPU, "snapshot_formats": [2]} | host_access_fields(STORE)
    listed = {"sandbox_id": "box", "resources": ONE_CPU, "runtime_id": OLD_ID}
    report = {"sandboxes": [listed], "sandbox_details": [launch]}
    restorable = [OLD] if home != OLD else []
    core.register(worker("home", home, restorable, capabilities=capabilities, **report, **common))
    if other:
        core.register(worker("other", other, capabilities=protocol.CAPABILITIES, **common))
    return core


def forecast(core):
    change = pb.PlanChangeRequest(retire_runtime_ids=[OLD_ID])
    (impact,) = asyncio.run(sandboxes.plan(core.fleet, change, [parse(OLD)])).sandboxes
    return impact


def retire(core):
    core.decide(blocks.retire, {OLD_ID: "old"}, "", core.now)


@pytest.mark.parametrize(
    ("site", "target"),
    [({}, "home"), ({"other": NEW}, "home"), ({"home": OLD, "other": NEW}, "other")],
)
def test_a_sandbox_reboots_where_the_plan_says(site, target):
    core = build_site(**site)
    assert forecast(core).target_worker_id == target

    retire(core)
    record = core.fleet.sandboxes.get("box")
    record.intent.kind = intents.REBOOT
    needs = intents.running_requirements(core.fleet, record.sandbox)
    core.commit(intents.place_target(core.fleet, record, needs, core.now, 0.9, ""))

    assert record.intent.target.worker_id == target
    assert record.intent.target_runtime_id == compat.runtime_id(NEW)
    assert forecast(core).outcome == pb.PLAN_OUTCOME_FILES


PINNED = {"has_init": True, "pinned_reason": "it has a writable mount"}


@pytest.mark.parametrize("is_retired", [False, True])
@pytest.mark.parametrize(
    ("site", "reason"),
    [
        ({"lifecycle": {}}, "does not have allow_reboot"),
        ({"constraints": {}}, "has no init"),
        ({"constraints": {"has_init": True, "no_checkpoint_reason": "it has GPUs"}}, "it has GPUs"),
        ({"capabilities": [protocol.HANDOVERS]}, "upgrade rewarm-worker"),
        ({"home": OLD}, "upgrade runsc"),
        ({"home": OLD, "other": ARM}, "architecture"),
        ({"home": OLD, "other": NEW, "constraints": PINNED}, "only on its worker"),
    ],
)
def test_a_sandbox_that_cannot_reboot_is_stuck_with_the_reason(site, reason, is_retired):
    core = build_site(**site)
    if is_retired:
        retire(core)
    impact = forecast(core)
    assert impact.outcome == pb.PLAN_OUTCOME_STUCK
    assert reason in impact.reason


def suspend(core):
    record = core.fleet.sandboxes.get("box")
    record.sandbox.state = pb.SANDBOX_STATE_SUSPENDED
    handover = record.sandbox.handover
    handover.snapshot_id = "box.handover.1"
    handover.location = snapshot_location(STORE, handover.snapshot_id)
    core.commit(records.put(Edit(), record))
    core.heartbeat("home", report_sequence=1)
    core.fleet.launch_ids = core.fleet.launch_ids._replace(namespace="default")


def test_a_suspended_sandbox_needs_capacity_to_resume_and_a_worker_to_reboot():
    core = build_site(home=OLD, other=NEW)
    suspend(core)
    assert forecast(core).target_worker_id == "other"
    core.reserve(pb.ReserveRequest(sandbox_id="hog", worker_id="other", resources=ONE_CPU))
    assert "no worker can reboot it" in forecast(core).reason
    core.delete("other")
    core.register(worker("home", NEW, [OLD], capacity={"cpu_millis": 10}))
    assert "no worker can resume it" in forecast(core).reason


@pytest.mark.parametrize(
    ("state", "seconds", "is_backing_off"),
    [
        ("RUNNING", 299, True),
        ("RUNNING", 301, False),
        ("SUSPENDED", 21_599, True),
        ("SUSPENDED", 21_601, False),
    ],
)
def test_a_reboot_that_keeps_failing_rarely_wakes_its_sandbox(state, seconds, is_backing_off):
    failure = {"kind": intents.REBOOT, "cause": stored.INTENT_CAUSE_RETIREMENT, "count": 99}
    record = stored.SandboxRecord(sandbox={"state": f"SANDBOX_STATE_{state}"}, failure=failure)
    assert lifecycles.is_reboot_backing_off(record, seconds) == is_backing_off
    assert not lifecycles.is_backing_off(record, seconds)


async def test_a_plan_compares_no_runtimes_for_snapshots_of_no_suspended_sandbox(monkeypatch):
    """With thousands of runtimes, comparing each pair would block the server for many seconds."""
    compared, restores = set(), compat.Runtime.restores
    monkeypatch.setattr(
        compat.Runtime, "restores", lambda offer, need: compared.add(need) or restores(offer, need)
    )
    (core := InMemoryCore()).register(worker("w", OLD))
    await sandboxes.plan(
        core.fleet, pb.PlanChangeRequest(retire_runtime_ids=[OLD_ID]), [parse(NEW)]
    )
    assert compared == set()
