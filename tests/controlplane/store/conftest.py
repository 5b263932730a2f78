import pytest

from rewarm_server.store.redis import RedisStore
from rewarm_server.store.sqlite import SqliteStore


@pytest.fixture(params=["redis", "sqlite"])
async def store(request, tmp_path):
    if request.param == "redis":
        opened = RedisStore(request.getfixturevalue("redis").url)
    else:
        opened = SqliteStore(tmp_path / "store.sqlite3")
    yield opened
    await opened.close()
