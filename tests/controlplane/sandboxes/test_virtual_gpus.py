"""The server's decisions about sandboxes with virtual GPUs, without I/O."""

import asyncio

import pytest

from rewarm import compat
from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm.errors import FailedPrecondition
from rewarm_server.access.caller import ROOT
from rewarm_server.fleet.model import SnapshotFiles
from rewarm_server.planning import sandboxes
from rewarm_server.sandboxes import launch_plan, lifecycles, specs
from rewarm_server.scheduling import queries, selection
from rewarm_server.snapshots.entries import Storage
from rewarm_server.store.edit import Edit
from rewarm_server.thunder import enrollments, inventory
from rewarm_server.v1.records_pb2 import INTENT_CAUSE_TERMINATION, InventoryRecord
from tests.support.builders import host_access_fields, runtime, worker
from tests.support.core import InMemoryCore

GPUS = {"gpu_count": 1, "gpu_type": "l40s", "gpu_virtualized": True}
ENROLL = pb.CreateClientEnrollmentRequest(worker_id="w1", sandbox_id="box")


def register(core, worker_id, *launches, has_gpus=True, capabilities=protocol.CAPABILITIES):
    fields = ("sandbox_id", "resources", "runtime_id")
    request = worker(
        worker_id,
        capacity={"gpu_virtualized": has_gpus},
        sandboxes=[{field: getattr(launch, field) for field in fields} for launch in launches],
        sandbox_details=launches,
        report_sequence=1,
        **host_access_fields("s3://one"),
    )
    request.capabilities[:] = capabilities
    core.register(request)


@pytest.fixture
def core():
    return InMemoryCore()


@pytest.fixture
def launch(core):
    """A launch on w1 that the server has placed, and that has no reservation."""
    launch = pb.Sandbox(
        sandbox_id="box",
        worker_id="w1",
        state=pb.SANDBOX_STATE_RUNNING,
        runtime_id=compat.runtime_id(runtime()),
        resources=GPUS,
        create_time={"seconds": 1},
    )
    launch.uid = launch.launch_id = core.fleet.launch_ids.sign(launch)
    return launch


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ({}, 'moves it to worker "w2"'),
        ({"has_gpus": False}, "cannot attach virtual GPUs"),
        ({"capabilities": [protocol.HANDOVERS]}, "lacks thunder-nodes"),
    ],
)
def test_a_move_needs_a_current_worker_with_virtual_gpus(core, launch, target, reason):
    register(core, "w1", launch)
    register(core, "w2", **target)
    assert reason in plan_move(core)


def plan_move(core):
    request = pb.PlanChangeRequest(remove_worker_ids=["w1"])
    return asyncio.run(sandboxes.plan(core.fleet, request)).sandboxes[0].reason


def test_a_move_is_refused_while_thunder_is_known_to_be_down(core, launch):
    def survey(seconds_later, **fields):
        new = InventoryRecord(list_time=core.now + seconds_later, **fields)
        core.commit(inventory.store(core.fleet, new, []))

    register(core, "w1", launch)
    register(core, "w2")
    survey(0, list_error="Thunder could not be reached")
    assert "could get no others: Thunder could not be reached" in plan_move(core)
    survey(1)
    assert "moves it" in plan_move(core)

    core.commit(inventory.record_mint_failure(core.fleet, core.now))
    survey(59)
    assert "could get no others: Thunder mints no tokens" in plan_move(core)
    survey(60)
    assert "moves it" in plan_move(core)

    core.commit(inventory.record_mint_failure(core.fleet, core.now))
    inventory.clear_mint_failure(edit := Edit(), core.fleet)
    core.commit(edit)
    assert "moves it" in plan_move(core)


@pytest.mark.parametrize(("node", "cause"), [("10.0.0.7", 0), ("", INTENT_CAUSE_TERMINATION)])
def test_a_shutdown_keeps_its_one_move_for_when_the_gpus_are_unused(core, launch, node, cause):
    launch.leave_reason, launch.constraints.gpu_connection = pb.LEAVE_REASON_TERMINATING, node
    register(core, "w1", launch)
    assert lifecycles.why_leave(core.fleet, core.fleet.sandboxes.get("box"), core.now) == cause


def test_only_a_worker_with_virtual_gpus_covers_a_snapshot_with_them(core):
    register(core, "w1")
    register(core, "w2", has_gpus=False)
    stored = Storage(files=SnapshotFiles("s3://one", "", 1, has_virtual_gpus=True)).encode()
    query = queries.from_storage(compat.Runtime.from_proto(runtime()), Storage.decode(stored))
    readers = selection.filter_readers(core.fleet, query, core.fleet.workers.all_slots)
    assert [reader.id for reader in core.fleet.workers.in_slots(readers)] == ["w1"]


def test_a_variant_that_its_template_has_dropped_does_not_restore_without_gpus(core):
    source = launch_plan.RestoreSource(None, None, pb.Resources(**GPUS | {"gpu_count": 0}))
    request = pb.CreateSandboxRequest(sandbox_id="box", snapshot_id="py.1")
    with pytest.raises(FailedPrecondition, match="start from the template"):
        launch_plan.place(core.fleet, launch_plan.LaunchPlan(request, source, []), core.now, 0)


def test_a_worker_cannot_raise_the_gpus_that_its_launch_may_enroll(core, launch):
    register(core, "w1", launch)
    launch.resources.gpu_count = 8
    register(core, "w1", launch)
    assert enrollments.sandbox_entitlement(core.fleet, ENROLL, ROOT)[1].gpu_count == 1


def test_a_launch_that_the_server_did_not_place_may_not_enroll(core, launch):
    launch.uid = launch.launch_id = "0" * 16
    register(core, "w1", launch)
    with pytest.raises(FailedPrecondition, match="not reserved"):
        enrollments.sandbox_entitlement(core.fleet, ENROLL, ROOT)


@pytest.mark.parametrize(("is_virtual", "fields"), [(True, []), (False, ["lifecycle"])])
def test_only_virtual_gpus_allow_an_idle_timeout(is_virtual, fields):
    spec = {"image": "model", "resources": GPUS | {"gpu_virtualized": is_virtual}}
    request = pb.CreateSandboxRequest(spec=spec, lifecycle={"idle_timeout": {"seconds": 60}})
    assert [field for field, _ in specs.faults(request)] == fields
