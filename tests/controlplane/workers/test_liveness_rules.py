"""Leases, on a clock that the test moves."""

import pytest

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition, NotFound
from rewarm_server.fleet import history
from rewarm_server.store.edit import Edit
from tests.support.builders import runtime, worker
from tests.support.core import POLICY, Core


def fleet_of(size):
    core = Core()
    for number in range(size):
        core.register(worker(f"w{number}"))
    return core


def live_on(core, seconds, beating):
    for _ in range(int(seconds) // 10):
        for worker_id in beating:
            core.heartbeat(worker_id)
        core.pass_time(10)


def test_lost_after_one_lease_and_back_with_one_heartbeat():
    core, query = fleet_of(1), pb.FindRestoreCandidatesRequest(runtime=runtime())
    core.pass_time(POLICY.lease - 0.01)
    assert core.find(query).candidates
    core.pass_time(0.02)
    assert not core.find(query).candidates
    assert core.heartbeat("w0").writes
    assert core.find(query).candidates
    assert not core.heartbeat("w0").writes


def test_purged_after_the_grace_period():
    core = fleet_of(1)
    core.pass_time(POLICY.lease)
    core.pass_time(POLICY.purge_after - 1)
    assert core.lost() == {"w0"}
    core.pass_time(1)
    assert core.keys_but_events() == set()


def test_after_an_outage_everything_gets_one_full_term():
    core = fleet_of(2)
    core.reserve(pb.ReserveRequest(sandbox_id="box", worker_id="w0", ttl={"seconds": 50}))
    core.outage(3600)
    core.pass_time(POLICY.lease - 1)
    assert core.lost() == set()
    core.heartbeat("w0")
    core.pass_time(20)
    assert core.lost() == {"w1"}
    assert list(core.fleet.reservations) == ["box"]
    core.pass_time(1)
    assert not core.fleet.reservations
    core.outage(3600)
    assert core.lost() == {"w1"}


@pytest.mark.parametrize(
    ("size", "silent", "paused"), [(15, 5, True), (16, 5, False), (4, 4, False), (5, 5, True)]
)
def test_purging_pauses_when_a_large_share_falls_silent_at_once(size, silent, paused):
    core = fleet_of(size)
    live_on(core, POLICY.purge_after * 3, [f"w{number}" for number in range(silent, size)])
    assert len(core.lost()) == (silent if paused else 0)
    assert len(core.notices) == paused


def test_a_pause_spares_only_the_crowd_and_ends_when_most_return():
    core, crowd = fleet_of(10), [f"w{number}" for number in range(6)]
    live_on(core, 200, ["w6", "w7", "w8", "w9"])
    live_on(core, 400, ["w7", "w8", "w9"])
    assert core.lost() == set(crowd)
    assert core.fleet.workers.get("w6") is None
    live_on(core, 400, [*crowd[1:], "w7", "w8", "w9"])
    assert core.lost() == set()
    assert len(core.fleet.workers) == 8


def test_a_superseded_instance_returns_once_the_owner_is_lost():
    core = Core()
    core.register(worker(instance_id="a"))
    core.register(worker(instance_id="b"))
    core.pass_time(POLICY.lease)
    with pytest.raises(NotFound):
        core.heartbeat("w1", instance_id="a")
    core.register(worker(instance_id="a"))
    with pytest.raises(FailedPrecondition):
        core.register(worker(instance_id="b"))


def test_the_history_is_bounded_for_each_kind(monkeypatch):
    monkeypatch.setattr(history, "EVENTS_PER_KIND", 3)
    core = Core()
    for number, kind in enumerate([pb.EVENT_KIND_RUNTIME_CHANGED] + [pb.EVENT_KIND_COLD_START] * 9):
        history.record(edit := Edit(), core.now + number, pb.Event(kind=kind, detail=str(number)))
        core.commit(edit)
    core.pass_time(0)
    assert [event.detail for _, event in core.fleet.history.newest_first()] == ["9", "8", "7", "0"]


def test_short_stalls_do_not_keep_the_dead_alive():
    core = fleet_of(1)
    for _ in range(5):
        core.outage(1.5)
        core.pass_time(8)
    assert core.lost() == {"w0"}


def test_ghosts_of_an_earlier_pause_do_not_hide_a_later_crowd():
    core = fleet_of(28)
    live_on(core, 1000, [f"w{number}" for number in range(8)])
    live_on(core, 1000, [])
    assert len(core.lost()) == 28
    assert [each.split()[0] for each in core.notices] == ["20", "8"]
