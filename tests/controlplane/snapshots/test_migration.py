"""The migration that counts release 0.1's snapshots by where their files are."""

import asyncio
import contextlib
import sqlite3
from collections import Counter
from itertools import count, islice

import pytest

from rewarm import v1 as pb
from rewarm._values.times import timestamp
from rewarm.errors import Unavailable
from rewarm_server.fleet import runtimes
from rewarm_server.fleet.model import SnapshotFiles
from rewarm_server.snapshots import catalog as catalogs
from rewarm_server.snapshots import entries, migration
from rewarm_server.snapshots.catalog import Catalog
from rewarm_server.snapshots.entries import ANYWHERE, Storage
from rewarm_server.store import base
from rewarm_server.store.base import StoreUnavailable, Transaction
from rewarm_server.store.redis import RedisStore
from rewarm_server.store.sqlite import SqliteStore
from rewarm_server.v1.records_pb2 import SnapshotRecord
from tests.promises import states
from tests.support.builders import host_access_fields, runtime, snapshot_location, worker
from tests.support.processes import Server, eventually

RUNTIME, OURS = runtimes.parse(runtime()), "s3://ours"
SHARD = catalogs.shards("default")[0]
# These ids are all in one shard, so they share their counts.
_IDS = (f"s{number}" for number in count() if catalogs.shard_number(f"s{number}") == 0)
SHARED, TWIN, LOCAL, OPAQUE = islice(_IDS, 4)
FIELDS = {
    SHARED: {"location": snapshot_location(OURS, SHARED)},
    TWIN: {"location": snapshot_location(OURS, TWIN)},
    LOCAL: {"location": snapshot_location("", LOCAL), "local_only": True},
    OPAQUE: {"location": "s3://theirs/snapshot"},
}
STORAGES = {
    SHARED: Storage(files=SnapshotFiles(OURS, "", 1)),
    TWIN: Storage(files=SnapshotFiles(OURS, "", 1)),
    LOCAL: Storage(True, ("w0",), SnapshotFiles("", "", 1)),
    OPAQUE: ANYWHERE,
}


def old_record(snapshot_id):
    snapshot = pb.Snapshot(
        snapshot_id=snapshot_id,
        runtime_id=RUNTIME.id,
        holder_worker_ids=["w0"],
        create_time=timestamp(1),
        **FIELDS[snapshot_id],
    )
    return SnapshotRecord(snapshot=snapshot).SerializeToString()


async def store_as_format_1(store):
    writes = {f"runtimes/{RUNTIME.id}": runtimes.encode(RUNTIME)}
    for each in FIELDS:
        writes |= {f"snapshots/{each}": old_record(each), f"by-runtime/{RUNTIME.id}/{each}": b""}
    counts = {f"runtimes/{RUNTIME.id}": len(FIELDS), f"local/{RUNTIME.id}/w0": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "FORMAT", 1)
        await store.commit(SHARD, [Transaction(writes=writes, counts=counts)])


class Interrupted:
    """Wraps a real store, and awaits `interrupt` before its nth commit."""

    def __init__(self, store, nth, interrupt):
        self._store, self._commits, self._interrupt = store, count(-nth), interrupt

    def __getattr__(self, name):
        return getattr(self._store, name)

    async def commit(self, *args):
        if next(self._commits) == 0:
            await self._interrupt()
        return await self._store.commit(*args)


def catalog_on(store):
    return Catalog(store, "default", lambda: 0)


async def read_counts(store):
    (counts,) = await catalog_on(store).snapshot_counts()
    return counts.by_storage


async def delete(store, snapshot_id):
    catalog = catalog_on(store)
    await catalog.remove((await catalog.get_entries([snapshot_id]))[snapshot_id])


def all_but(*snapshot_ids):
    return Counter(storage for key, storage in STORAGES.items() if key not in snapshot_ids)


@pytest.fixture(params=["redis", "sqlite"])
async def store(request, tmp_path, monkeypatch):
    monkeypatch.setattr(migration, "_RECORDS_PER_COMMIT", 1)
    is_redis = request.param == "redis"
    path = tmp_path / "store.sqlite3"
    opened = RedisStore(request.getfixturevalue("redis").url) if is_redis else SqliteStore(path)
    await store_as_format_1(opened)
    yield opened
    await opened.close()


async def test_replicas_that_migrate_at_once_count_each_snapshot_once(store):
    assert await asyncio.gather(read_counts(store), read_counts(store)) == [all_but()] * 2


@pytest.mark.parametrize("deleted", FIELDS)
async def test_a_deletion_before_the_migration_leaves_no_count_behind(store, deleted):
    await delete(store, deleted)
    assert min((await store.counts(SHARD)).values()) > 0
    assert await read_counts(store) == all_but(deleted)
    for snapshot_id in FIELDS.keys() - {deleted}:
        await delete(store, snapshot_id)
    assert await store.counts(SHARD) == {}


@pytest.mark.parametrize("nth", range(len(FIELDS)))
async def test_a_deletion_during_the_migration_keeps_the_counts_right(store, nth):
    assert await read_counts(Interrupted(store, nth, lambda: delete(store, LOCAL))) == all_but(
        LOCAL
    )
    assert min((await store.counts(SHARD)).values()) > 0


async def test_a_change_of_holders_before_the_migration_is_counted_once(store):
    old = (await catalog_on(store).get_entries([LOCAL]))[LOCAL]
    new = SnapshotRecord.FromString(old_record(LOCAL))
    new.snapshot.holder_worker_ids.append("w1")
    await store.commit(SHARD, [entries.build_replace("default", old, new)])
    moved = STORAGES[LOCAL]._replace(holders=("w0", "w1"))
    assert await read_counts(store) == all_but(LOCAL) + Counter([moved])


async def test_the_migration_resumes_after_a_crash(store):
    async def crash():
        raise StoreUnavailable("crashed")

    with pytest.raises(StoreUnavailable):
        await read_counts(Interrupted(store, 2, crash))
    assert entries.count_unmigrated(await store.counts(SHARD)) == 2
    assert await read_counts(store) == all_but()


async def test_counts_are_unavailable_until_the_migration_ends(store, monkeypatch):
    resume = asyncio.Event()
    catalog = catalog_on(Interrupted(store, 0, resume.wait))
    with monkeypatch.context() as patch:
        patch.setattr(migration, "_WAIT_SECONDS", 0)
        with pytest.raises(Unavailable, match="4 snapshots to go"):
            await catalog.snapshot_counts()
    resume.set()
    assert [counts.by_storage for counts in await catalog.snapshot_counts()] == [all_but()]


def check_plans(client):
    client.register_worker(worker("w0", **host_access_fields(OURS)))
    client.register_worker(worker("w1", **host_access_fields("s3://other")))
    assert client.plan_change(remove_worker_ids=["w0"]).stranded_count == 3


async def test_a_server_migrates_again_when_redis_is_rolled_back(redis, start_server):
    await store_as_format_1(store := RedisStore(redis.url))
    await store.close()
    backup = {key: redis.client.dump(key) for key in redis.client.scan_iter()}
    client = start_server(redis_url=redis.url).client()
    check_plans(client)
    client.delete_snapshot(snapshot_id=TWIN)
    rollback = redis.client.pipeline().flushall()
    for key, dumped in backup.items():
        rollback.restore(key, 0, dumped)
    rollback.execute()
    check_plans(client)


async def test_a_server_migrates_its_embedded_store(start_process, tmp_path):
    server = Server(tmp_path)
    server.data_dir.mkdir()
    store = SqliteStore(server.data_dir / "store.sqlite3")
    await store_as_format_1(store)
    await store.close()
    check_plans(start_process(server).client())


def test_an_export_of_format_1_is_counted_as_it_is_imported(start_server):
    client, body = start_server().client(), runtimes.encode(RUNTIME)
    records = [
        {"key": f"snapshots/{it}", "value": old_record(it), "runtime": body} for it in FIELDS
    ]
    client.import_store(records={"format": 1, "namespace": "default", "records": records})
    check_plans(client)


@pytest.mark.parametrize("partition", ["system", "default/fleet"])
def test_a_server_raises_the_format_in_redis_to_exclude_older_servers(
    redis, start_server, partition
):
    states.load_redis(states.FOLDER / "0.1.0", redis.client)
    start_server(redis_url=redis.url)
    meta = f"rewarm:{{{partition}}}:meta"
    eventually(lambda: int(redis.client.hget(meta, "format")) == base.FORMAT > 1)


async def test_opening_the_embedded_store_raises_its_format_to_exclude_older_servers(tmp_path):
    path = states.load_sqlite(states.FOLDER / "0.1.0", tmp_path / "data")
    await SqliteStore(path).close()
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA user_version").fetchone()[0] == base.FORMAT > 1
