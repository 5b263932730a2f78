"""Worker leases, tested with a clock that the test advances."""

import pytest

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition, NotFound
from tests.support.builders import runtime, worker
from tests.support.core import POLICY, InMemoryCore


def fleet_of(size):
    core = InMemoryCore()
    for number in range(size):
        core.register(worker(f"w{number}"))
    return core


def run_for(core, seconds, live_ids):
    for _ in range(int(seconds) // 10):
        for worker_id in live_ids:
            core.heartbeat(worker_id)
        core.advance_clock(10)


def test_a_worker_is_lost_after_one_lease_and_returns_with_one_heartbeat():
    core, query = fleet_of(1), pb.FindRestoreCandidatesRequest(runtime=runtime())
    core.advance_clock(POLICY.lease - 0.01)
    assert core.find(query).candidates
    core.advance_clock(0.02)
    assert not core.find(query).candidates
    assert core.heartbeat("w0").writes
    assert core.find(query).candidates
    assert not core.heartbeat("w0").writes


def test_a_lost_worker_is_purged_after_the_grace_period():
    core = fleet_of(1)
    core.advance_clock(POLICY.lease)
    core.advance_clock(POLICY.purge_after - 1)
    assert core.lost() == {"w0"}
    core.advance_clock(1)
    assert core.keys_except_events() == set()


def test_after_a_long_outage_every_lease_is_extended_by_its_full_length():
    core = fleet_of(2)
    core.reserve(pb.ReserveRequest(sandbox_id="box", worker_id="w0", ttl={"seconds": 50}))
    core.outage(3600)
    core.advance_clock(POLICY.lease - 1)
    assert core.lost() == set()
    core.heartbeat("w0")
    core.advance_clock(20)
    assert core.lost() == {"w1"}
    assert list(core.fleet.reservations) == ["box"]
    core.advance_clock(1)
    assert not core.fleet.reservations
    core.outage(3600)
    assert core.lost() == {"w1"}


@pytest.mark.parametrize(
    ("size", "silent", "paused"), [(15, 5, True), (16, 5, False), (4, 4, False), (5, 5, True)]
)
def test_purging_pauses_when_a_large_share_is_lost_at_once(size, silent, paused):
    core = fleet_of(size)
    run_for(core, POLICY.purge_after * 3, [f"w{number}" for number in range(silent, size)])
    assert len(core.lost()) == (silent if paused else 0)
    assert len(core.notices) == paused


def test_a_pause_spares_only_the_mass_loss_and_ends_when_most_return():
    core, mass_loss = fleet_of(10), [f"w{number}" for number in range(6)]
    run_for(core, 200, ["w6", "w7", "w8", "w9"])
    run_for(core, 400, ["w7", "w8", "w9"])
    assert core.lost() == set(mass_loss)
    assert core.fleet.workers.get("w6") is None
    run_for(core, 400, [*mass_loss[1:], "w7", "w8", "w9"])
    assert core.lost() == set()
    assert len(core.fleet.workers) == 8


def test_a_superseded_instance_returns_once_the_owner_is_lost():
    core = InMemoryCore()
    core.register(worker(instance_id="a"))
    core.register(worker(instance_id="b"))
    core.advance_clock(POLICY.lease)
    with pytest.raises(NotFound):
        core.heartbeat("w1", instance_id="a")
    core.register(worker(instance_id="a"))
    with pytest.raises(FailedPrecondition):
        core.register(worker(instance_id="b"))


def test_short_outages_do_not_keep_a_dead_worker_alive():
    core = fleet_of(1)
    for _ in range(5):
        core.outage(1.5)
        core.advance_clock(8)
    assert core.lost() == {"w0"}


def test_workers_from_an_earlier_mass_loss_do_not_hide_a_later_one():
    core = fleet_of(28)
    run_for(core, 1000, [f"w{number}" for number in range(8)])
    run_for(core, 1000, [])
    assert len(core.lost()) == 28
    assert [notice.split()[0] for notice in core.notices] == ["20", "8"]
