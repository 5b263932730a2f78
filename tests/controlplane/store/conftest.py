import pytest

from rewarm_server.store.redis import RedisStore
from rewarm_server.store.sqlite import SqliteStore
from tests.conftest import program
from tests.support.processes import Redis
from tests.support.redis_sets import Cluster, Sentinels

STORES = {
    "redis-8": Redis,
    "redis-7.0": lambda folder: Redis(folder, program=program("redis-server-7.0")),
    "valkey": lambda folder: Redis(folder, program=program("valkey-server")),
    "sentinel": Sentinels,
    "cluster": Cluster,
}


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    """Starts each kind of Redis once, since a set takes seconds to form."""
    program("redis-server"), program("redis-cli")
    started = {}

    def find(kind):
        if kind not in started:
            started[kind] = STORES[kind](tmp_path_factory.mktemp("store"))
            started[kind].start()
        return started[kind]

    yield find
    for each in started.values():
        each.stop()


@pytest.fixture(params=[*STORES, "sqlite"])
async def store(request, tmp_path):
    if request.param == "sqlite":
        opened = SqliteStore(tmp_path / "store.sqlite3")
    else:
        found = request.getfixturevalue("standing")(request.param)
        for master in found.masters() if hasattr(found, "masters") else [found]:
            master.client.flushall()
        opened = RedisStore(found.url)
    yield opened
    await opened.close()
