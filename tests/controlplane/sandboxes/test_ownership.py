"""Which launch has an id, on the pure core."""

import itertools

import pytest

from rewarm import v1 as pb
from rewarm_server.sandboxes import duplicates, ownership, records
from rewarm_server.sandboxes.ownership import Step
from tests.support.builders import sandbox, worker
from tests.support.core import Core

RUNNING, STARTING = pb.SANDBOX_STATE_RUNNING, pb.SANDBOX_STATE_STARTING
ACCESS = {"secret": "s" * 32, "certificate": "none"}


@pytest.fixture
def core():
    return Core()


def report(core, worker_id, asked_at, state=RUNNING, is_signed=True, **fields):
    """Register a rewarm-worker that has one launch of "box"."""
    when = {"seconds": asked_at}
    detail = pb.Sandbox(sandbox_id="box", launch_id=worker_id, state=state, create_time=when)
    detail.worker_id = worker_id
    if is_signed:
        detail.launch_id = core.fleet.launch_ids.of(detail)
    listed = [{"sandbox_id": "box", "create_time": when}] if state < pb.SANDBOX_STATE_EXITED else []
    fields |= {"sandboxes": listed, "sandbox_details": [detail], "report_sequence": 1}
    core.register(worker(worker_id, host_access=ACCESS, **fields))


def holder(core):
    return records.find(core.fleet, "box").worker_id


def steps(core):
    pending = core.fleet.stops.of_sandbox("box")
    return {each.sandbox.worker_id: ownership.next_step(core.fleet, each) for each in pending}


@pytest.mark.parametrize("order", list(itertools.permutations([("a", 1), ("b", 2), ("c", 3)])))
def test_the_latest_launch_wins_in_whichever_order_they_are_reported(core, order):
    for worker_id, asked_at in order:
        report(core, worker_id, asked_at)
    core.restart()
    assert holder(core) == "c"
    assert steps(core) == {"a": Step.END, "b": Step.END}


def test_the_earlier_launch_waits_for_the_later_to_start_or_fail(core):
    report(core, "a", 1)
    report(core, "b", 2, STARTING)
    assert steps(core) == {"a": Step.WAIT}
    report(core, "b", 2, pb.SANDBOX_STATE_FAILED)
    assert steps(core) == {"a": Step.REINSTATE}
    (stop,) = core.fleet.stops.of_sandbox("box")
    core.commit(ownership.reinstate(core.fleet, stop.sandbox))
    assert holder(core) == "a"
    assert steps(core) == {}


def test_a_stop_of_the_id_also_ends_a_launch_that_was_waiting(core):
    report(core, "a", 1)
    report(core, "b", 2, pb.SANDBOX_STATE_STARTING)
    core.decide(ownership.request_stop, "box", 0, core.now)
    report(core, "b", 2, pb.SANDBOX_STATE_FAILED)
    assert steps(core) == {"a": Step.END}


@pytest.mark.parametrize(
    "order", list(itertools.permutations([("a", 1), ("b", 2, pb.SANDBOX_STATE_STOPPED)]))
)
def test_an_ended_launch_that_never_replaced_a_running_one_does_not_end_it(core, order):
    """As release 0.1 left a duplicate, of which it stopped the later."""
    for launch in order:
        report(core, *launch, is_signed=False)
    assert holder(core) == "a"
    assert steps(core) == {}


@pytest.mark.parametrize("first", "ab")
@pytest.mark.parametrize(
    ("state", "winner"),
    [("RUNNING", "b"), ("STOPPED", "b"), ("CHECKPOINTED", "b"), ("EXITED", "b"), ("FAILED", "a")],
)
def test_a_later_launch_that_has_run_wins_in_any_pool_and_state(core, first, state, winner):
    launches = {"a": (1, RUNNING), "b": (2, pb.SandboxState.Value(f"SANDBOX_STATE_{state}"))}
    for worker_id in sorted(launches, key=lambda each: each != first):
        report(core, worker_id, *launches[worker_id], pool=f"pool-{worker_id}")
    assert holder(core) == winner
    assert steps(core) == ({"a": Step.END} if winner == "b" else {})


def test_a_launch_that_never_arrived_gives_way_until_it_does(core):
    report(core, "b", 2, STARTING)
    core.heartbeat("b", report_sequence=2)
    report(core, "a", 1)
    assert holder(core) == "a"
    assert steps(core) == {}
    report(core, "b", 2)
    assert holder(core) == "b"
    assert steps(core) == {"a": Step.END}


def test_a_stop_of_a_forgotten_sandbox_is_remembered(core):
    core.decide(ownership.request_stop, "box", 0, core.now)
    core.pass_time(30 * 86_400)
    report(core, "a", 1)
    assert steps(core) == {"a": Step.END}


def test_another_pools_unsigned_word_takes_no_id(core):
    report(core, "ours", 1)
    report(core, "theirs", 2, pool="other", is_signed=False)
    assert holder(core) == "ours"
    assert steps(core) == {"theirs": Step.END}


def test_a_stop_outlasts_its_worker_and_the_record(core):
    report(core, "a", 1)
    core.delete("a")
    core.decide(ownership.request_stop, "box", 0, core.now)
    core.pass_time(30 * 86_400)
    assert core.fleet.sandboxes.get("box") is None
    report(core, "a", 1)
    assert steps(core) == {"a": Step.END}
    report(core, "a", 1, pb.SANDBOX_STATE_STOPPED)
    assert steps(core) == {}


def test_a_stop_spares_a_launch_that_is_asked_for_later(core):
    core.decide(ownership.request_stop, "box", 0, core.now)
    report(core, "a", round(core.now) + 1)
    assert steps(core) == {}


def test_a_foreign_workers_later_launch_wins_too(core):
    report(core, "a", 1)
    core.delete("a")
    core.register(worker("foreign"))
    core.reserve(pb.ReserveRequest(sandbox_id="box"))
    core.heartbeat("foreign", sandboxes=[sandbox("box")])
    report(core, "a", 1)
    for edit in list(ownership.supersede_for_external_workers(core.fleet)):
        core.commit(edit)
    assert steps(core) == {"a": Step.END}
    assert duplicates.to_stop(core.fleet, core.fleet.worker("foreign")) == []


def test_a_foreign_worker_that_returns_without_a_stamp_loses_to_a_reservation(core):
    core.register(worker("b"))
    core.reserve(pb.ReserveRequest(sandbox_id="box"))
    core.heartbeat("b", sandboxes=[sandbox("box")])
    core.pass_time(1)
    core.register(worker("a", sandboxes=[sandbox("box")]))
    told = {each: duplicates.to_stop(core.fleet, core.fleet.worker(each)) for each in "ab"}
    assert told == {"a": ["box"], "b": []}
