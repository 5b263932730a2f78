"""A leader's edits against a real store, held back until the world has moved on."""

import asyncio

import pytest

from rewarm import v1 as pb
from rewarm_server.access.caller import ROOT
from rewarm_server.access.directory import SYSTEM
from rewarm_server.controllers import expiry
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.store import base
from rewarm_server.store.base import Clock, Partition, Transaction
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.store.redis import RedisStore
from rewarm_server.store.sqlite import SqliteStore
from rewarm_server.workers import registration
from tests.support.builders import worker
from tests.support.core import POLICY


@pytest.mark.parametrize(
    ("meanwhile", "applies"), [("nothing", True), ("heartbeat", False), ("new leader", False)]
)
async def test_a_paused_leaders_edit_applies_only_if_nothing_has_changed(redis, meanwhile, applies):
    store = RedisStore(redis.url)
    old, new = (Mirror(store, Partition("p"), Fleet, stale_after=3600) for _ in range(2))
    await old.commit(expiry.campaign(await old.latest(), "old").lease(keys.LEADER, 3600))
    assert not await new.submit(expiry.campaign(await new.latest(), "new"))
    await old.commit(registration.register(old.view, worker(), ROOT, lease=0, now=1)[0])
    (held_back,), _ = expiry.sweep(old.view, ["workers/w1"], Clock(99, 0, 0), POLICY)

    if meanwhile == "heartbeat":
        beat = pb.HeartbeatRequest(worker_id="w1")
        await new.transact(lambda fleet: registration.heartbeat(fleet, beat, ROOT, 3600))
    elif meanwhile == "new leader":
        await new.commit(Edit().lease(keys.LEADER, 0))
        await new.commit(expiry.campaign(new.view, "new"))

    assert await old.submit(held_back) is applies
    assert bool((await new.latest()).workers.lost) is applies
    await store.close()


async def test_the_directorys_log_is_trimmed_too(tmp_path, monkeypatch):
    """It holds the hash of every token, revoked or not, and nothing else would bound it."""
    store = SqliteStore(tmp_path / "store.sqlite3")
    await store.commit(SYSTEM, [Transaction(writes={"namespaces/default": b""})])
    monkeypatch.setattr(base, "LOG_SECONDS", 0)
    namespaces = Namespaces(store, POLICY, only="", thunder=None)
    await namespaces.start()
    try:
        async with asyncio.timeout(30):
            while (await store.changes(SYSTEM, 0)).commits:
                await namespaces.directory.latest()
    finally:
        await namespaces.stop()
        await store.close()
    assert namespaces.directory.view.namespaces == {"default"}
