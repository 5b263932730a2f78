import pytest

from rewarm_server.store.redis import RedisStore
from rewarm_server.store.sqlite import SqliteStore
from tests.conftest import require_program
from tests.support.processes import Redis
from tests.support.redis_sets import Cluster, Sentinels

STORES = {
    "redis-8": Redis,
    "redis-7.0": lambda folder: Redis(folder, program=require_program("redis-server-7.0")),
    "valkey": lambda folder: Redis(folder, program=require_program("valkey-server")),
    "sentinel": Sentinels,
    "cluster": Cluster,
}


@pytest.fixture(scope="module")
def shared_redis(tmp_path_factory):
    """Return a getter that starts each kind of Redis once, since a set takes seconds to form."""
    require_program("redis-server")
    require_program("redis-cli")
    started = {}

    def get(kind):
        if kind not in started:
            started[kind] = STORES[kind](tmp_path_factory.mktemp("store"))
            started[kind].start()
        return started[kind]

    yield get
    for redis in started.values():
        redis.stop()


@pytest.fixture(params=[*STORES, "sqlite"])
async def store(request, tmp_path):
    if request.param == "sqlite":
        opened = SqliteStore(tmp_path / "store.sqlite3")
    else:
        redis = request.getfixturevalue("shared_redis")(request.param)
        for master in redis.masters() if hasattr(redis, "masters") else [redis]:
            master.client.flushall()
        opened = RedisStore(redis.url)
    yield opened
    await opened.close()
