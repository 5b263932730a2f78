"""A pool's settings."""

from rewarm import v1 as pb
from rewarm_server.access.caller import ROOT
from rewarm_server.fleet.state import Fleet
from rewarm_server.pools import settings
from rewarm_server.store.base import Partition
from rewarm_server.store.mirror import Mirror
from rewarm_server.store.redis import RedisStore
from rewarm_server.workers import registration
from tests.support.builders import refused, runtime, status_of, worker


def test_a_pool_needs_no_record_until_it_has_settings(client):
    assert status_of(client.get_pool, name="p") == "NOT_FOUND"
    client.register_worker(worker(pool="p"))
    client.apply_pool(pool={"name": "q", "hostname_template": "gpu-"})
    assert list(client.iter_pools(page_size=1)) == [
        pb.Pool(name="p", worker_count=1, ready_worker_count=1),
        pb.Pool(name="q", hostname_template="gpu-"),
    ]
    assert not client.delete_pool(name="p").deleted
    assert client.delete_pool(name="q").deleted
    assert [pool.name for pool in client.iter_pools()] == ["p"]


def test_a_pool_fixes_its_workers_class(client):
    client.register_worker(worker(pool="p"))
    with refused("FAILED_PRECONDITION", "POOL_CLASS_MISMATCH"):
        client.apply_pool(pool={"name": "p", "sandbox_class": "microvm"})
    client.apply_pool(pool={"name": "p", "sandbox_class": "gvisor"})
    with refused("FAILED_PRECONDITION", "POOL_CLASS_MISMATCH"):
        client.register_worker(
            worker("w2", restorable=[runtime(sandbox_class="microvm")], pool="p")
        )


async def test_setting_a_class_conflicts_with_a_worker_that_joins_concurrently(redis):
    store = RedisStore(redis.url)
    one, other = (Mirror(store, Partition("p"), Fleet, stale_after=3600) for _ in range(2))
    edit = settings.apply(await one.latest(), pb.Pool(name="default", sandbox_class="microvm"))
    await other.commit(registration.register(await other.latest(), worker(), ROOT, 30, now=1)[0])
    assert not await one.submit(edit)
    await store.close()
