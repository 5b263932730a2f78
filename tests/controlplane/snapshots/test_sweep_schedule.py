"""How often the shards are asked for what has expired."""

from collections import Counter

import pytest

from rewarm_server.snapshots.catalog import SHARDS, Catalog
from rewarm_server.snapshots.sweep_schedule import VISIT_INTERVAL
from rewarm_server.store.base import Transaction
from rewarm_server.store.sqlite import SqliteStore


class Watched(SqliteStore):
    asked: Counter

    async def due(self, partition, limit):
        self.asked[partition] += 1
        return await super().due(partition, limit)


@pytest.fixture
async def store(tmp_path):
    opened = Watched(tmp_path / "store.sqlite3")
    yield opened
    await opened.close()


async def visits(store, catalog, seconds):
    """How often each shard is asked in this time."""
    store.asked = Counter()
    for _ in range(round(seconds / VISIT_INTERVAL)):
        await catalog.expire()
    return list(store.asked.values())


async def test_shards_are_asked_often_only_for_a_minute_after_a_lease_is_set(store):
    catalog = Catalog(store, "n", float)
    await catalog.commit("s", Transaction(leases={"snapshots/s": None}))
    assert await visits(store, catalog, 16) == [1] * SHARDS
    await catalog.commit("s", Transaction(leases={"snapshots/s": 3600}))
    assert await visits(store, catalog, 60) == [15] * SHARDS
    assert await visits(store, catalog, 16) == [1] * SHARDS


async def test_what_another_replica_has_left_due_is_found_and_quickens_the_visits(store):
    leader, other = (Catalog(store, "n", float) for _ in range(2))
    await other.commit("s", Transaction(leases={"garbage/s/digest": 0}))
    await visits(store, leader, 16)
    assert await visits(store, leader, 4) == [1] * SHARDS
