"""How often the shards are polled for expired leases."""

from collections import Counter

import pytest

from rewarm_server.snapshots.catalog import SHARDS, Catalog
from rewarm_server.snapshots.sweep_schedule import VISIT_INTERVAL
from rewarm_server.store.base import Transaction
from rewarm_server.store.sqlite import SqliteStore


class CountingStore(SqliteStore):
    polls: Counter

    async def due(self, partition, limit):
        self.polls[partition] += 1
        return await super().due(partition, limit)


@pytest.fixture
async def store(tmp_path):
    opened = CountingStore(tmp_path / "store.sqlite3")
    yield opened
    await opened.close()


async def count_polls(store, catalog, seconds):
    """Return how often each shard is polled in this many seconds."""
    store.polls = Counter()
    for _ in range(round(seconds / VISIT_INTERVAL)):
        await catalog.expire()
    return list(store.polls.values())


async def test_shards_are_polled_often_only_for_a_minute_after_a_lease_is_set(store):
    catalog = Catalog(store, "n", float)
    await catalog.commit("s", Transaction(leases={"snapshots/s": None}))
    assert await count_polls(store, catalog, 16) == [1] * SHARDS
    await catalog.commit("s", Transaction(leases={"snapshots/s": 3600}))
    assert await count_polls(store, catalog, 60) == [15] * SHARDS
    assert await count_polls(store, catalog, 16) == [1] * SHARDS


async def test_finding_another_replicas_expired_lease_speeds_up_polling(store):
    leader, other = (Catalog(store, "n", float) for _ in range(2))
    await other.commit("s", Transaction(leases={"garbage/s/digest": 0}))
    await count_polls(store, leader, 16)
    assert await count_polls(store, leader, 4) == [1] * SHARDS
