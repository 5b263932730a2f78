"""What reports and snapshot stores can and cannot do to a suspended sandbox, without I/O."""

import itertools
from copy import copy

import pytest

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host.locations import Location
from rewarm._values.sandboxes import RETENTION_SECONDS
from rewarm.errors import ResourceExhausted
from rewarm_server.fleet.launch_ids import LaunchIds
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.sandboxes import intents, lifecycles, ownership, records, suspensions
from rewarm_server.sandboxes.intents import Step
from rewarm_server.store.edit import Edit
from rewarm_server.v1 import records_pb2 as stored
from tests.support.builders import host_access_fields, runtime, snapshot_location, worker
from tests.support.core import InMemoryCore

STORE = "s3://snapshots"


@pytest.fixture
def core():
    core = InMemoryCore()
    core.fleet.launch_ids = LaunchIds(b"key", "default")
    return core


def launch(core, generation, state, *, handed_over="", sandbox_id="box", uid="uid"):
    """Return a launch on the worker that has its generation's number."""
    result = pb.Sandbox(
        sandbox_id=sandbox_id,
        worker_id=f"w{generation}",
        state=f"SANDBOX_STATE_{state}",
        create_time={"seconds": generation},
        uid=uid,
        generation=generation,
    )
    result.launch_id = core.fleet.launch_ids.sign(result)
    if generation > 1:
        result.resumed_snapshot_id = suspensions.new_snapshot_id(sandbox_id, str(generation - 1))
    if handed_over:
        snapshot_id = suspensions.new_snapshot_id(sandbox_id, str(generation))
        result.handover.snapshot_id = snapshot_id
        result.handover.location = snapshot_location(STORE, snapshot_id)
        result.handover.is_suspend = handed_over == "suspend"
    return result


def report(core, detail, pool="default"):
    listed = [{"sandbox_id": detail.sandbox_id}] * (detail.state < pb.SANDBOX_STATE_EXITED)
    fields = {"sandboxes": listed, "sandbox_details": [detail], "report_sequence": 1}
    core.register(worker(detail.worker_id, pool=pool, **fields, **host_access_fields(STORE)))


def recover(core, generation, **fields):
    saved = launch(core, generation, "SUSPENDED", handed_over="suspend", **fields)
    read(core, saved)
    return saved


def read(core, saved, pool="default", is_new=False):
    """Have a worker of this pool read the saved record from its snapshot store."""
    core.register(worker("reader", pool=pool, **host_access_fields(STORE)))
    reader = core.fleet.worker("reader")
    core.commit(
        ownership.recover_suspended(core.fleet, copy(saved), reader, core.now, is_new=is_new)
    )


def events(core, kind):
    found = (event for _, event in core.fleet.history.newest_first())
    return [event for event in found if event.kind == pb.EventKind.Value(f"EVENT_KIND_{kind}")]


def shown(core, sandbox_id="box"):
    sandbox = records.get(core.fleet, sandbox_id)
    return sandbox and (pb.SandboxState.Name(sandbox.state)[14:], sandbox.generation)


def next_step(core):
    return intents.next_step(core.fleet, core.fleet.sandboxes.get("box"))


def test_the_report_of_an_old_suspend_counts_only_once_the_snapshot_store_confirms_it(core):
    report(core, launch(core, 1, "CHECKPOINTED", handed_over="suspend"))
    assert shown(core) is None
    assert next_step(core) is Step.CHECK

    recover(core, 1)

    assert shown(core) == ("SUSPENDED", 1)
    assert next_step(core) is None


def test_a_resume_that_waits_for_capacity_is_recorded_but_not_at_each_retry(core):
    recover(core, 1)
    error = ResourceExhausted("NO_ROOM", "no worker has capacity")
    counts = []

    for waited in (0, 1, 29, 30):
        record = core.fleet.sandboxes.get("box")
        core.commit(intents.refuse_resume(core.fleet, record, error, core.now + waited))
        counts.append(core.fleet.sandboxes.get("box").failure.count)

    assert counts == [1, 1, 1, 2]
    assert records.get(core.fleet, "box").warnings == ["its resume failed: no worker has capacity"]
    assert next_step(core) is None


def test_a_worker_cannot_declare_a_sandbox_suspended(core):
    report(core, launch(core, 1, "SUSPENDED", handed_over="suspend"))

    assert shown(core) is None


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_the_latest_suspend_wins_in_whichever_order_the_news_arrives(core, order):
    news = [
        lambda: recover(core, 1),
        lambda: report(core, launch(core, 2, "CHECKPOINTED", handed_over="move")),
        lambda: report(core, launch(core, 3, "CHECKPOINTED", handed_over="suspend")),
        lambda: recover(core, 3),
    ]
    for index in order:
        news[index]()

    assert shown(core) == ("SUSPENDED", 3)


@pytest.mark.parametrize("state", ["STARTING", "FAILED"])
def test_a_resume_that_has_not_started_leaves_the_sandbox_suspended(core, state):
    recover(core, 1)

    report(core, launch(core, 2, state))

    assert shown(core) == ("SUSPENDED", 1)


@pytest.mark.parametrize("is_source_first", [True, False])
def test_a_frozen_source_is_ended_without_a_checkpoint_once_its_target_runs(core, is_source_first):
    launches = [launch(core, 1, "CHECKPOINTING", handed_over="move"), launch(core, 2, "RUNNING")]
    for each in launches if is_source_first else reversed(launches):
        report(core, each)

    (stop,) = core.fleet.stops.of_sandbox("box")
    assert shown(core) == ("RUNNING", 2)
    assert stop.sandbox.worker_id == "w1"
    assert not stop.is_superseded


def test_a_frozen_source_without_an_intent_is_thawed_or_once_its_worker_is_gone_suspended(core):
    report(core, launch(core, 1, "CHECKPOINTING", handed_over="move"))
    assert next_step(core) is Step.THAW

    core.delete("w1")
    assert next_step(core) is Step.ABANDON
    core.commit(intents.abandon(core.fleet, core.fleet.sandboxes.get("box"), core.now))
    assert shown(core) == ("SUSPENDED", 1)

    # The worker had thawed it after all.
    report(core, launch(core, 1, "RUNNING"))
    assert shown(core) == ("RUNNING", 1)


@pytest.mark.parametrize("is_known", [True, False])
def test_a_stopped_sandbox_is_not_brought_back_and_its_snapshot_is_discarded(core, is_known):
    if is_known:
        recover(core, 1)
    core.decide(ownership.request_stop, "box", 0, core.now)

    saved = recover(core, 1)

    assert shown(core) == (("STOPPED", 1) if is_known else None)
    assert core.fleet.discards.keys() == {saved.handover.snapshot_id}


def test_a_later_sandbox_takes_the_id_and_an_event_names_the_suspended_ones_snapshot(core):
    saved = recover(core, 1)

    report(core, launch(core, 2, "RUNNING", uid="other"))

    (superseded,) = events(core, "SANDBOX_SUPERSEDED")
    assert superseded.snapshot_id == saved.handover.snapshot_id
    assert not core.fleet.discards


@pytest.mark.parametrize("sandbox_id", ["box", "a.handover.b", "x" * 200, "x" * 253])
def test_a_deletion_marker_drops_a_suspension_that_a_rollback_brought_back(core, sandbox_id):
    saved = recover(core, 1, sandbox_id=sandbox_id)

    core.commit(suspensions.forget(core.fleet, Location.parse(saved.handover.location)))

    assert shown(core, sandbox_id) is None
    assert core.fleet.sandboxes.suspended_count == 0


def test_a_suspended_sandbox_never_expires(core):
    recover(core, 1)

    core.advance_clock(10 * RETENTION_SECONDS)

    assert shown(core) == ("SUSPENDED", 1)


def test_one_event_names_the_snapshot_of_a_sandbox_whose_id_was_taken_before_the_reindex(core):
    report(core, launch(core, 2, "RUNNING", uid="other"))
    saved = launch(core, 1, "SUSPENDED", handed_over="suspend")

    read(core, saved, is_new=True)
    read(core, saved)

    (superseded,) = events(core, "SANDBOX_SUPERSEDED")
    assert superseded.snapshot_id == saved.handover.snapshot_id
    assert shown(core) == ("RUNNING", 2)


@pytest.mark.parametrize(("pool", "expected"), [("a", "SUSPENDED"), ("b", "RUNNING")])
def test_an_unsigned_suspension_takes_an_id_only_within_the_pool_that_read_it(core, pool, expected):
    report(core, launch(core, 1, "RUNNING"), pool="a")
    saved = launch(core, 2, "SUSPENDED", handed_over="suspend")
    saved.worker_id = "w1"

    read(core, saved, pool)

    assert shown(core)[0] == expected


def test_a_resume_counts_although_the_admin_token_has_changed_since_it_began(core):
    recover(core, 1)
    record, target = core.fleet.sandboxes.get("box"), launch(core, 2, "RUNNING")
    record.intent.kind = intents.RESUME
    record.intent.target.CopyFrom(target)
    core.commit(records.put(Edit(), record))
    core.fleet.launch_ids = LaunchIds(b"another key", "default")

    report(core, target)

    assert shown(core) == ("RUNNING", 2)
    assert not list(core.fleet.stops.of_sandbox("box"))


def test_a_refused_suspend_that_no_caller_asked_for_is_a_warning_and_backs_off(core):
    idle = launch(core, 1, "RUNNING")
    idle.leave_reason = pb.LEAVE_REASON_IDLE
    report(core, idle)
    record = core.fleet.sandboxes.get("box")
    record.intent.cause = lifecycles.why_leave(core.fleet, record, core.now)
    record.intent.kind = intents.SUSPEND

    core.commit(intents.begin_suspend(core.fleet, record, core.now))

    (warning,) = records.get(core.fleet, "box").warnings
    assert "upgrade rewarm-worker" in warning
    assert not lifecycles.why_leave(core.fleet, core.fleet.sandboxes.get("box"), core.now + 1)


def test_a_snapshot_that_a_dead_host_failed_to_delete_does_not_revive_a_stopped_sandbox(core):
    recover(core, 1)
    report(core, launch(core, 2, "RUNNING"))
    core.delete("w2")
    core.decide(ownership.request_stop, "box", 0, core.now)
    core.advance_clock(2 * RETENTION_SECONDS)
    assert core.fleet.sandboxes.get("box") is None

    saved = recover(core, 1)

    assert shown(core) is None
    assert core.fleet.discards.keys() == {saved.handover.snapshot_id}


def timed_out_record(core, seconds_to_failure):
    """Return a record whose ninth evacuation failed this long after its timeout."""
    report(core, launch(core, 1, "RUNNING"))
    record = core.fleet.sandboxes.get("box")
    record.sandbox.timeout_time.seconds = timeout_time = int(core.now) - 1
    record.failure.cause, record.failure.count = stored.INTENT_CAUSE_EVACUATION, 9
    record.failure.time = timeout_time + seconds_to_failure
    return record


@pytest.mark.parametrize(("seconds_to_failure", "is_due"), [(-1, True), (1, False)])
def test_a_timeout_waits_for_no_earlier_failure(core, seconds_to_failure, is_due):
    record = timed_out_record(core, seconds_to_failure)
    cause = lifecycles.why_leave(core.fleet, record, core.now)
    assert cause == (stored.INTENT_CAUSE_TIMEOUT if is_due else stored.INTENT_CAUSE_UNSPECIFIED)


def test_a_microvm_that_was_allowed_to_reboot_can_still_resume(core):
    saved = launch(core, 1, "SUSPENDED", handed_over="suspend")
    saved.lifecycle.allow_reboot = True
    needs = {}
    for kind in ("gvisor", "microvm"):
        stamp = NamedRuntime.from_proto(runtime(sandbox_class=kind))
        requirements = suspensions.requirements_of(core.fleet, saved, stamp)
        spec = intents.reserve_spec(saved, stored.Intent(), requirements, [])
        needs[kind] = protocol.REBOOTS in spec.capabilities
    assert needs == {"gvisor": True, "microvm": False}


@pytest.mark.parametrize(("seconds_to_failure", "count"), [(-1, 1), (1, 10)])
def test_a_timeout_restarts_the_backoff_once(core, seconds_to_failure, count):
    record = timed_out_record(core, seconds_to_failure)
    record.intent.MergeFrom(stored.Intent(kind=intents.SUSPEND, cause=stored.INTENT_CAUSE_TIMEOUT))
    core.commit(intents.fail(core.fleet, record, ResourceExhausted("NO_ROOM", "full"), core.now))
    assert core.fleet.sandboxes.get("box").failure.count == count


def test_a_report_cannot_drop_the_pool_and_labels_that_confine_a_sandbox():
    confined = pb.Constraints(pool="secure", labels={"region": "eu"})
    records.keep_assigned_fields(reported := pb.Sandbox(), pb.Sandbox(constraints=confined))
    assert reported.constraints == confined
