"""The election of a namespace's leader."""

import asyncio
import contextlib

from structlog.testing import capture_logs

from rewarm_server.fleet import keys
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.store.base import StoreUnavailable
from rewarm_server.store.edit import Edit
from rewarm_server.store.sqlite import SqliteStore
from tests.support.core import POLICY


class StoreThatFailsOnceThereIsALeader(SqliteStore):
    has_failed = False

    async def tick(self, partition, shortest_outage):
        if not self.has_failed and await self.get([(partition, "leader")]) != [None]:
            self.has_failed = True
            raise StoreUnavailable("the store did not answer")
        return await super().tick(partition, shortest_outage)


@contextlib.asynccontextmanager
async def serving(store):
    """Yield the namespace's mirror, and a function that waits for a number of logged elections."""

    async def wait_for_elections(count):
        async with asyncio.timeout(30):
            while sum(line["event"] == "elected leader" for line in lines) < count:
                await mirror.latest()

    namespaces = Namespaces(store, POLICY, only="", thunder=None)
    with capture_logs() as lines:
        await namespaces.start()
        try:
            await namespaces.ensure_open("default")
            mirror = namespaces.get("default").mirror
            yield mirror, wait_for_elections
        finally:
            await namespaces.stop()
            await store.close()


async def test_an_election_is_logged_although_the_store_fails_just_after_it(tmp_path):
    store = StoreThatFailsOnceThereIsALeader(tmp_path / "store.sqlite3")
    async with serving(store) as (_, wait_for_elections):
        await wait_for_elections(1)
    assert store.has_failed


async def test_a_leader_that_wins_its_place_back_logs_that_election_too(tmp_path):
    async with serving(SqliteStore(tmp_path / "store.sqlite3")) as (mirror, wait_for_elections):
        await wait_for_elections(1)
        leader = mirror.view.leader
        await mirror.submit(Edit().delete(keys.LEADER))
        await wait_for_elections(2)
        assert mirror.view.leader == leader
