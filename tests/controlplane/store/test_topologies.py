"""Failovers and resharding under load, with no restart of the server."""

import asyncio
import contextlib
import signal
from functools import partial

import pytest
import tenacity

from rewarm_server.store import redis_masters
from rewarm_server.store.base import Partition, StoreUnavailable, Transaction
from rewarm_server.store.redis import RedisStore
from tests.support.builders import refused, runtime, worker, worker_states
from tests.support.load import background_writes
from tests.support.processes import eventually, free_port
from tests.support.redis_sets import Cluster, Sentinels


def has_snapshots(client, written):
    return set(written) <= {each.snapshot_id for each in client.iter_snapshots(page_size=1000)}


def test_writes_survive_resharding_and_failover_in_a_cluster(start_process, start_server, tmp_path):
    cluster = start_process(Cluster(tmp_path))
    client = start_server("--lease-ttl", 3600, redis_url=cluster.url).client(timeout=60)
    client.register_worker(worker())
    first, second, _ = cluster.masters()
    # Retries are off, because moving a slot must not fail any call.
    with background_writes(client.with_options(retry=False)) as load:
        load.wait_for(300)
        assert all(each.client.keys("*snapshots*") for each in cluster.masters())
        owner = next(each for each in cluster.masters() if each.client.keys("*fleet*"))
        target = first if owner is not first else second
        source_id, target_id = (each.client.cluster("myid").decode() for each in (owner, target))
        reshard_flags = (
            "--cluster-from",
            source_id,
            "--cluster-to",
            target_id,
            "--cluster-slots",
            400,
        )
        cluster.cli("reshard", f"127.0.0.1:{first.port}", *reshard_flags)
        cluster.move_slot("default/fleet", target)
        load.wait_for(100)
    assert target.client.keys("*fleet*") != []
    assert has_snapshots(client, load.written)

    with background_writes(client, "later") as later:
        later.wait_for(50)
        target.kill()
        later.wait_for(200)
    assert worker_states(client) == {"w1": "READY"}
    assert has_snapshots(client, load.written)


async def test_a_read_of_several_partitions_follows_a_slot_that_has_moved(shared_redis):
    cluster, keys = shared_redis("cluster"), [(Partition(name), "key") for name in ("p", "q")]
    async with contextlib.AsyncExitStack() as opened:
        opened.push_async_callback((store := RedisStore(cluster.url)).close)
        for partition, key in keys:
            await store.commit(partition, [Transaction(writes={key: partition.name.encode()})])
        target = next(each for each in cluster.masters() if not each.client.keys("*{q}*"))
        cluster.move_slot("q", target)
        assert [record.value for record in await store.get(keys)] == [b"p", b"q"]


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGSTOP], ids=lambda sig: sig.name)
def test_the_server_reloads_after_a_sentinel_failover_that_loses_writes(
    start_process, start_server, start_worker, tmp_path, stop_signal
):
    sentinels = start_process(Sentinels(tmp_path))
    server = start_server("--lease-ttl", 6, redis_url=sentinels.url)
    client, (master, replica) = server.client(timeout=60), sentinels.nodes
    client.apply_pool(pool={"name": "replicated"})
    eventually(lambda: replica.client.hexists("rewarm:{default/fleet}:records", "pools/replicated"))

    # Stop replication, so that the failover loses the next writes.
    master.client.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
    master.client.client_kill_filter(_type="replica")
    client.apply_pool(pool={"name": "lost"})
    start_worker(server).wait_for_log('"registered"')
    master.send(stop_signal)

    server.wait_for_log("reloading")
    assert [each.name for each in client.iter_pools() if each.name != "default"] == ["replicated"]
    eventually(lambda: worker_states(client) == {"w1": "READY"})


def test_a_write_can_wait_for_a_replica(start_redis, start_server):
    master = start_redis("--repl-diskless-sync-delay", 0)
    replica = start_redis("--replicaof", "127.0.0.1", master.port)
    eventually(lambda: master.client.execute_command("WAIT", 1, 100))
    server = start_server("--redis-wait-replicas", 1, redis_url=master.url)
    client = server.client()
    client.register_worker(worker())
    assert replica.client.hexists("rewarm:{default/fleet}:records", "workers/w1")
    replica.send(signal.SIGSTOP)
    # A repeated call finds its write on the master, but must still wait for the replica.
    no_retry = client.with_options(retry=False)
    drain = partial(no_retry.drain_worker, worker_id="w1")
    create = partial(no_retry.create_snapshot, snapshot_id="s", runtime=runtime())
    for call in (drain, drain, create, create):
        with refused("UNAVAILABLE") as caught:
            call()
        assert "acknowledged" in str(caught.value)
    replica.send(signal.SIGCONT)
    assert client.drain_worker(worker_id="w1").worker_count == 1


async def test_a_write_whose_reply_is_lost_is_applied_once(redis, start_server):
    cuts = []

    async def relay(from_server, to_server):
        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", redis.port)

        async def pump(source, sink):
            while chunk := await source.read(2**16):
                sink.write(chunk)
                if b"reservations/box" in chunk and sink is to_redis and not cuts:
                    cuts.append(to_server.transport.abort())

        await asyncio.gather(
            pump(from_server, to_redis), pump(from_redis, to_server), return_exceptions=True
        )

    proxy = await asyncio.start_server(relay, "127.0.0.1", port := free_port())
    server = await asyncio.to_thread(
        start_server, "--lease-ttl", 3600, redis_url=f"redis://127.0.0.1:{port}"
    )
    async with server.async_client() as client:
        for each in ("w1", "w2"):
            await client.register_worker(worker(each))
        with refused("UNAVAILABLE"):
            await client.with_options(retry=False).reserve(sandbox_id="box")
        before = (await client.list_workers()).workers
        (owner,) = (each.worker_id for each in before if each.sandbox_count)
        assert (await client.reserve(sandbox_id="box")).reservation.worker_id == owner
        assert (await client.list_workers()).workers == before
    await asyncio.to_thread(server.stop)
    proxy.close()


@pytest.fixture
async def master_and_slotless_node(start_redis):
    """Yield a Cluster's only master, a node without slots, and a function that opens stores."""
    master, other = (
        start_redis("--cluster-enabled", "yes", "--cluster-port", free_port()) for _ in range(2)
    )
    master.client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
    eventually(lambda: master.client.cluster("info")["cluster_state"] == "ok")
    async with contextlib.AsyncExitStack() as stack:

        def open_store(url):
            stack.push_async_callback((store := RedisStore(url)).close)
            return store

        yield master, other, open_store


async def test_a_node_that_has_left_its_cluster_is_ignored(master_and_slotless_node, monkeypatch):
    """`redis-cli --cluster del-node` leaves the node running, with no slots."""
    master, removed, open_store = master_and_slotless_node
    monkeypatch.setattr(redis_masters, "_REFRESH_INTERVAL", 0)
    store = open_store(f"{master.url},127.0.0.1:{removed.port}")
    while removed.client.info("commandstats").get("cmdstat_cluster|slots", {}).get("calls", 0) < 3:
        assert await store.counts(Partition("p")) == {}


async def test_a_user_that_may_not_list_cluster_slots_gets_a_clear_error(master_and_slotless_node):
    master, other, open_store = master_and_slotless_node
    bus_port = master.client.config_get("cluster-port")["cluster-port"]
    other.client.execute_command("CLUSTER MEET", "127.0.0.1", master.port, bus_port)
    eventually(lambda: other.client.cluster("info")["cluster_state"] == "ok")
    other.client.execute_command("ACL", "SETUSER", "default", "-cluster")
    store = open_store(other.url)
    with pytest.raises(StoreUnavailable, match="refused CLUSTER SLOTS"):
        await store.counts(Partition("p"))
    other.client.execute_command("ACL", "SETUSER", "default", "+cluster")
    async for attempt in tenacity.AsyncRetrying(stop=tenacity.stop_after_delay(30)):
        with attempt:
            await store.counts(Partition("p"))
