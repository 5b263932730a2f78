import time

import pytest

from rewarm import BackgroundRegistration
from rewarm import v1 as pb
from rewarm_server.access.caller import ROOT
from rewarm_server.fleet.state import Fleet
from rewarm_server.pools import settings, stale
from rewarm_server.store.base import Partition
from rewarm_server.store.mirror import Mirror
from rewarm_server.store.redis import RedisStore
from rewarm_server.workers import registration
from tests.support.builders import outcome, refused, runtime, states, worker
from tests.support.processes import eventually


def test_a_pool_needs_no_record_until_it_has_settings(client):
    assert outcome(client.get_pool, name="p") == "NOT_FOUND"
    client.register_worker(worker(pool="p"))
    client.apply_pool(pool={"name": "q", "hostname_template": "gpu-"})
    assert list(client.iter_pools(page_size=1)) == [
        pb.Pool(name="p", worker_count=1, ready_worker_count=1),
        pb.Pool(name="q", hostname_template="gpu-"),
    ]
    assert [client.delete_pool(name=name).deleted for name in "pq"] == [False, True]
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


@pytest.mark.parametrize(
    ("template", "worker_id", "follows"),
    [
        ("gpu-", "gpu-0", True),
        ("gpu-", "gpu-12", True),
        ("gpu-", "gpu-big-0", False),
        ("gpu-", "gpu-", False),
        ("gpu-", "gpu-1a", False),
        ("gpu-", "my-gpu-1", False),
        ("gpu.", "gpux1", False),
        ("", "anything", True),
    ],
)
def test_hostname_templates(template, worker_id, follows):
    assert stale.matches_template(template, worker_id) is follows


def test_reconciling_deletes_only_the_pools_ghosts(client):
    client.apply_pool(pool={"name": "p", "hostname_template": "gpu-"})
    for worker_id in ("gpu-0", "gpu-1", "gpu-2", "gpu-big-0"):
        client.register_worker(worker(worker_id, pool="p"))
    client.register_worker(worker("gpu-9", pool="other"))
    asked = {"pool": "p", "live_worker_ids": ["GPU-0", "not-registered"]}
    assert client.reconcile_pool(dry_run=True, **asked).deleted_worker_ids == ["gpu-1", "gpu-2"]
    assert client.reconcile_pool(**asked).deleted_worker_ids == ["gpu-1", "gpu-2"]
    assert client.reconcile_pool(**asked).deleted_worker_ids == []
    assert list(states(client)) == ["gpu-0", "gpu-9", "gpu-big-0"]


def test_an_empty_list_needs_its_flag_and_later_workers_are_spared(client):
    client.register_worker(worker("ghost"))
    between = client.drain_worker(pool="clock").drain.create_time
    client.register_worker(worker("newcomer"))
    assert outcome(client.reconcile_pool, pool="default") == "INVALID_ARGUMENT"
    done = client.reconcile_pool(pool="default", allow_empty=True, list_time=between)
    assert done.deleted_worker_ids == ["ghost"]


@pytest.mark.parametrize("more", [{}, {"dry_run": True}, {"allow_empty": True}], ids=str)
def test_a_list_that_matches_no_worker_of_the_pool_is_refused(client, more):
    client.register_worker(worker("node-1"))
    client.register_worker(worker("some-name", pool="other"))
    with refused("FAILED_PRECONDITION", "LIST_MATCHES_NO_WORKER"):
        client.reconcile_pool(pool="default", live_worker_ids=["some-name"], **more)
    assert "node-1" in states(client)


def test_a_pool_without_workers_takes_any_list(client):
    assert outcome(client.reconcile_pool, pool="p", live_worker_ids=["not-yet"]) == "OK"


@pytest.mark.parametrize("heartbeat", [{}, {"report_sequence": 1}], ids=["plain", "report"])
@pytest.mark.parametrize(
    "asked",
    [
        {"live_worker_ids": ["listed"]},
        {"allow_empty": True},
        {"allow_empty": True, "dry_run": True},
    ],
    ids=str,
)
def test_a_heartbeat_spares_a_worker_and_a_lease_does_not(client, asked, heartbeat):
    for worker_id in ("beating", "ghost", "listed"):
        client.register_worker(worker(worker_id))
    client.heartbeat(worker_id="beating", **heartbeat)
    done = client.reconcile_pool(pool="default", **asked)
    assert done.spared_worker_ids == ["beating"]
    assert "ghost" in done.deleted_worker_ids
    assert "beating" not in done.deleted_worker_ids
    assert "beating" in states(client)


def test_an_outage_of_the_server_makes_no_worker_a_ghost(start_server):
    server = start_server("--lease-ttl", 12)
    client = server.client()
    client.register_worker(worker())
    client.heartbeat(worker_id="w1")
    overdue = time.monotonic() + 5
    server.kill()
    eventually(lambda: time.monotonic() > overdue)
    server.start()
    assert client.reconcile_pool(pool="default", allow_empty=True).spared_worker_ids == ["w1"]


def test_force_trusts_the_list(client):
    client.register_worker(worker())
    client.heartbeat(worker_id="w1")
    done = client.reconcile_pool(pool="default", live_worker_ids=["some-name"], force=True)
    assert done.deleted_worker_ids == ["w1"]
    assert outcome(client.reconcile_pool, pool="default", force=True) == "INVALID_ARGUMENT"


def test_a_worker_that_falls_silent_is_a_ghost_before_its_lease_ends(start_server):
    client = start_server("--lease-ttl", 9).client()
    client.register_worker(worker())
    client.heartbeat(worker_id="w1")
    asked = {"pool": "default", "allow_empty": True, "dry_run": True}
    assert client.reconcile_pool(**asked).spared_worker_ids == ["w1"]
    eventually(lambda: client.reconcile_pool(**asked).deleted_worker_ids)
    assert states(client) == {"w1": "READY"}


def test_a_daemon_is_spared_without_waiting_an_interval_for_its_first_heartbeat(
    server, namespace, client
):
    options = {"token": server.admin_token, "namespace": namespace}
    asked = {"pool": "default", "allow_empty": True, "dry_run": True}
    with BackgroundRegistration(server.address, worker(), **options):
        eventually(lambda: client.reconcile_pool(**asked).spared_worker_ids == ["w1"])


def test_reconciling_decides_on_fresh_state(start_server, redis):
    one, other = (start_server(redis_url=redis.url).client() for _ in range(2))
    for number in range(10):
        one.register_worker(worker(f"ghost{number}"))
        assert other.reconcile_pool(pool="default", allow_empty=True).deleted_worker_ids == [
            f"ghost{number}"
        ]


def test_a_worker_that_registered_again_unchanged_is_spared(client):
    for worker_id in ("ghost", "ghost", "recreated"):
        client.register_worker(worker(worker_id))
    between = client.drain_worker(pool="clock").drain.create_time
    client.register_worker(worker("recreated"))
    done = client.reconcile_pool(pool="default", allow_empty=True, list_time=between)
    assert done.deleted_worker_ids == ["ghost"]


async def test_a_class_cannot_be_fixed_past_a_worker_that_joins_at_the_same_moment(redis):
    store = RedisStore(redis.url)
    one, other = (Mirror(store, Partition("p"), Fleet, stale_after=3600) for _ in range(2))
    fixing = settings.apply(await one.latest(), pb.Pool(name="default", sandbox_class="microvm"))
    await other.commit(registration.register(await other.latest(), worker(), ROOT, 30, now=1)[0])
    assert not await one.submit(fixing)
    await store.close()
