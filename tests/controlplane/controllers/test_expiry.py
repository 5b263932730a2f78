"""The leader's expiry sweep, including edits that are delayed until the state has changed."""

import pytest

from rewarm import v1 as pb
from rewarm_server.access.caller import ROOT
from rewarm_server.controllers import expiry
from rewarm_server.fleet import history, keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.base import Clock, Partition
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.store.redis import RedisStore
from rewarm_server.workers import registration
from tests.support.builders import worker
from tests.support.core import POLICY, InMemoryCore


@pytest.mark.parametrize(
    ("meanwhile", "applies"), [("nothing", True), ("heartbeat", False), ("new leader", False)]
)
async def test_a_paused_leaders_edit_applies_only_if_nothing_has_changed(redis, meanwhile, applies):
    store = RedisStore(redis.url)
    old, new = (Mirror(store, Partition("p"), Fleet, stale_after=3600) for _ in range(2))
    await old.commit(expiry.campaign(await old.latest(), "old").lease(keys.LEADER, 3600))
    assert not await new.submit(expiry.campaign(await new.latest(), "new"))
    await old.commit(registration.register(old.view, worker(), ROOT, lease=0, now=1)[0])
    (delayed,), _ = expiry.sweep(old.view, ["workers/w1"], Clock(99, 0, 0), POLICY)

    if meanwhile == "heartbeat":
        heartbeat = pb.HeartbeatRequest(worker_id="w1")
        await new.transact(lambda fleet: registration.heartbeat(fleet, heartbeat, ROOT, 3600))
    elif meanwhile == "new leader":
        await new.commit(Edit().lease(keys.LEADER, 0))
        await new.commit(expiry.campaign(new.view, "new"))

    assert await old.submit(delayed) is applies
    assert bool((await new.latest()).workers.lost) is applies
    await store.close()


def test_the_history_is_bounded_for_each_kind(monkeypatch):
    monkeypatch.setattr(history, "EVENTS_PER_KIND", 3)
    core = InMemoryCore()
    for number, kind in enumerate([pb.EVENT_KIND_RUNTIME_CHANGED] + [pb.EVENT_KIND_COLD_START] * 9):
        history.record(edit := Edit(), core.now + number, pb.Event(kind=kind, detail=str(number)))
        core.commit(edit)
    core.advance_clock(0)
    assert [event.detail for _, event in core.fleet.history.newest_first()] == ["9", "8", "7", "0"]
