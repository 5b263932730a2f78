"""The election of a namespace's leader."""

import asyncio

from structlog.testing import capture_logs

from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.store.base import StoreUnavailable
from rewarm_server.store.sqlite import SqliteStore
from tests.support.core import POLICY


class StoreThatFailsOnceThereIsALeader(SqliteStore):
    has_failed = False

    async def tick(self, partition, shortest_outage):
        if not self.has_failed and await self.get([(partition, "leader")]) != [None]:
            self.has_failed = True
            raise StoreUnavailable("the store did not answer")
        return await super().tick(partition, shortest_outage)


async def test_an_election_is_logged_although_the_store_fails_just_after_it(tmp_path):
    store = StoreThatFailsOnceThereIsALeader(tmp_path / "store.sqlite3")
    namespaces = Namespaces(store, POLICY, only="", thunder=None)
    with capture_logs() as lines:
        await namespaces.start()
        try:
            await namespaces.ensure_open("default")
            async with asyncio.timeout(30):
                while not any(line["event"] == "elected leader" for line in lines):
                    await namespaces.get("default").mirror.latest()
        finally:
            await namespaces.stop()
            await store.close()
    assert store.has_failed
