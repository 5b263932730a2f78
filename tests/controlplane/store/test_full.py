"""A Redis at its maxmemory."""

import asyncio
import os

import pytest

from rewarm import v1 as pb
from rewarm_server.store.base import Partition, StoreFull, Transaction
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.store.redis import RedisStore
from rewarm_server.transfer.exporting import RawView
from tests.support.builders import refused, runtime, status_of, worker, worker_states
from tests.support.processes import eventually

P = Partition("p")


@pytest.mark.parametrize("kind", ["redis-8", "redis-7.0", "valkey"])
async def test_a_full_redis_refuses_only_the_additions_in_a_batch(shared_redis, kind):
    redis = shared_redis(kind)
    mirror = Mirror(store := RedisStore(redis.url), P, RawView, stale_after=0)
    await mirror.latest()
    await mirror.commit(Edit().put("old", b"").put("leased", b""))
    redis.client.config_set("maxmemory", 1)
    edits = Edit().lease("leased", 0), Edit().put("new", b""), Edit().delete("old").put("note", b"")
    renewed, added, deleted = await asyncio.gather(
        *map(mirror.submit, edits), return_exceptions=True
    )
    assert renewed is True
    assert deleted is True
    assert isinstance(added, StoreFull)
    assert set(mirror.view) == {"leased", "note"}
    await store.close()


def test_a_redis_filled_by_the_log_recovers_by_itself(start_server, redis):
    async def fill():
        store, rewrite = RedisStore(redis.url), Transaction(writes={"filler": os.urandom(2**17)})
        # One commit of all 25 MiB could outlast the store's timeout on a busy machine.
        for _ in range(40):
            await store.commit(Partition("default/fleet"), [rewrite] * 5)
        await store.close()

    asyncio.run(fill())
    redis.client.config_set("maxmemory", "16mb")
    client = start_server(redis_url=redis.url).client(retry=False)
    eventually(lambda: status_of(client.register_worker, worker()) == "OK")


def test_a_full_redis_refuses_new_data_but_accepts_deletions_and_essential_writes(
    start_server, redis
):
    server = start_server(redis_url=redis.url, auth=True)
    client = server.client(retry=False)
    client.register_worker(worker())
    client.reserve(sandbox_id="box")
    client.create_snapshot(snapshot_id="s", runtime=runtime())
    token = client.issue_token(role=pb.ROLE_VIEWER).token
    redis.client.config_set("maxmemory", 1)
    with refused("UNAVAILABLE", "STORE_UNAVAILABLE") as caught:
        client.register_worker(worker("w2"))
    assert "maxmemory" in str(caught.value)
    assert status_of(client.create_snapshot, snapshot_id="t", runtime=runtime()) == "UNAVAILABLE"
    renewal, new = {"sandbox_id": "box"}, {"sandbox_id": "new"}
    results = client.batch_reserve(requests=[new, renewal, new, new, renewal]).results
    assert [result.HasField("reservation") for result in results] == [0, 1, 0, 0, 1]
    assert "maxmemory" in results[0].error.message
    client.heartbeat(worker_id="w1", report_sequence=1, sandboxes=[{"sandbox_id": "reported"}])
    client.register_worker(worker(instance_id="restarted"))
    client.stop_sandbox(sandbox_id="other")
    client.block_runtime(attribute={"key": "gvisor_asset_hash", "value": "bad"})
    client.drain_worker(worker_id="w1")
    assert client.release(sandbox_id="box").released
    assert client.delete_snapshot(snapshot_id="s").deleted
    assert client.revoke_token(token_id=token.token_id).revoked
    assert client.delete_worker(worker_id="w1").deleted
    assert list(client.export_store())
    assert server.health() == "SERVING"


def test_leases_expire_in_a_full_redis_even_under_a_new_leader(start_server, redis):
    first = start_server("--lease-ttl", 3, redis_url=redis.url)
    first.client().register_worker(worker())
    first.client().create_snapshot(snapshot_id="s", runtime=runtime(), ttl={"seconds": 3})
    redis.client.config_set("maxmemory", 1)
    first.kill()
    client = start_server("--lease-ttl", 1, "--purge-after", 1, redis_url=redis.url).client()
    eventually(lambda: worker_states(client) == {})
    eventually(lambda: not redis.client.keys("*/snapshots/*:records"))
