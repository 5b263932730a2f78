"""ReconcilePool deletes stale registrations, and spares live workers."""

import time

import pytest

from rewarm import BackgroundRegistration
from tests.support.builders import refused, status_of, worker, worker_states
from tests.support.processes import eventually


def test_reconciling_deletes_only_the_pools_stale_registrations(client):
    client.apply_pool(pool={"name": "p", "hostname_template": "gpu-"})
    for worker_id in ("gpu-0", "gpu-1", "gpu-2", "gpu-big-0"):
        client.register_worker(worker(worker_id, pool="p"))
    client.register_worker(worker("gpu-9", pool="other"))
    request = {"pool": "p", "live_worker_ids": ["GPU-0", "not-registered"]}
    assert client.reconcile_pool(dry_run=True, **request).deleted_worker_ids == ["gpu-1", "gpu-2"]
    assert client.reconcile_pool(**request).deleted_worker_ids == ["gpu-1", "gpu-2"]
    assert client.reconcile_pool(**request).deleted_worker_ids == []
    assert list(worker_states(client)) == ["gpu-0", "gpu-9", "gpu-big-0"]


def test_an_empty_list_needs_its_flag_and_later_workers_are_spared(client):
    client.register_worker(worker("stale"))
    between = client.drain_worker(pool="clock").drain.create_time
    client.register_worker(worker("newcomer"))
    assert status_of(client.reconcile_pool, pool="default") == "INVALID_ARGUMENT"
    response = client.reconcile_pool(pool="default", allow_empty=True, list_time=between)
    assert response.deleted_worker_ids == ["stale"]


@pytest.mark.parametrize("options", [{}, {"dry_run": True}, {"allow_empty": True}], ids=str)
def test_a_list_that_matches_no_worker_of_the_pool_is_refused(client, options):
    client.register_worker(worker("node-1"))
    client.register_worker(worker("some-name", pool="other"))
    with refused("FAILED_PRECONDITION", "LIST_MATCHES_NO_WORKER"):
        client.reconcile_pool(pool="default", live_worker_ids=["some-name"], **options)
    assert "node-1" in worker_states(client)


def test_a_pool_without_workers_accepts_any_list(client):
    assert status_of(client.reconcile_pool, pool="p", live_worker_ids=["not-yet"]) == "OK"


@pytest.mark.parametrize("heartbeat", [{}, {"report_sequence": 1}], ids=["plain", "report"])
@pytest.mark.parametrize(
    "request_fields",
    [
        {"live_worker_ids": ["listed"]},
        {"allow_empty": True},
        {"allow_empty": True, "dry_run": True},
    ],
    ids=str,
)
def test_a_heartbeat_spares_a_worker_and_a_lease_does_not(client, request_fields, heartbeat):
    for worker_id in ("beating", "stale", "listed"):
        client.register_worker(worker(worker_id))
    client.heartbeat(worker_id="beating", **heartbeat)
    response = client.reconcile_pool(pool="default", **request_fields)
    assert response.spared_worker_ids == ["beating"]
    assert "stale" in response.deleted_worker_ids
    assert "beating" not in response.deleted_worker_ids
    assert "beating" in worker_states(client)


def test_an_outage_of_the_server_makes_no_registration_stale(start_server):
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
    response = client.reconcile_pool(pool="default", live_worker_ids=["some-name"], force=True)
    assert response.deleted_worker_ids == ["w1"]
    assert status_of(client.reconcile_pool, pool="default", force=True) == "INVALID_ARGUMENT"


def test_a_worker_without_heartbeats_is_stale_before_its_lease_expires(start_server):
    client = start_server("--lease-ttl", 9).client()
    client.register_worker(worker())
    client.heartbeat(worker_id="w1")
    request = {"pool": "default", "allow_empty": True, "dry_run": True}
    assert client.reconcile_pool(**request).spared_worker_ids == ["w1"]
    eventually(lambda: client.reconcile_pool(**request).deleted_worker_ids)
    assert worker_states(client) == {"w1": "READY"}


def test_a_daemon_is_spared_without_waiting_an_interval_for_its_first_heartbeat(
    server, namespace, client
):
    options = {"token": server.admin_token, "namespace": namespace}
    request = {"pool": "default", "allow_empty": True, "dry_run": True}
    with BackgroundRegistration(server.address, worker(), **options):
        eventually(lambda: client.reconcile_pool(**request).spared_worker_ids == ["w1"])


def test_reconciling_decides_on_fresh_state(start_server, redis):
    one, other = (start_server(redis_url=redis.url).client() for _ in range(2))
    for number in range(10):
        one.register_worker(worker(f"stale{number}"))
        assert other.reconcile_pool(pool="default", allow_empty=True).deleted_worker_ids == [
            f"stale{number}"
        ]


def test_a_worker_that_registered_again_unchanged_is_spared(client):
    for worker_id in ("stale", "stale", "recreated"):
        client.register_worker(worker(worker_id))
    between = client.drain_worker(pool="clock").drain.create_time
    client.register_worker(worker("recreated"))
    response = client.reconcile_pool(pool="default", allow_empty=True, list_time=between)
    assert response.deleted_worker_ids == ["stale"]
