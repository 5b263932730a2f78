"""The trimming of the system partition's log."""

import asyncio

from rewarm_server.access.directory import SYSTEM
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.store import base
from rewarm_server.store.base import Transaction
from rewarm_server.store.sqlite import SqliteStore
from tests.support.core import POLICY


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
