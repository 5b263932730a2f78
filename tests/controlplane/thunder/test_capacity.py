"""Admission against a zone's capacity. A sandbox here takes two GPUs, and a node has four."""

import asyncio

import pytest

from rewarm import v1 as pb
from rewarm.errors import ResourceExhausted
from rewarm_server.thunder import names
from tests.support.builders import candidate_ids, refused, runtime, sandbox, status_of
from tests.support.processes import eventually
from tests.support.thunder import GPUS, enroll, enroll_node, gpu_worker, pending_revocations

NO_PASSES = "--thunder-reap-interval", 3600


@pytest.fixture
def server(start_broker, thunder):
    """A server that reads Thunder's lists only when it has a reason to."""
    return start_broker(thunder, *NO_PASSES, zone=None)


@pytest.fixture
def client(server):
    connected = server.client(timeout=30)
    connected.register_worker(gpu_worker())
    return connected


def gpus(count, gpu_type="L40S"):
    return {"gpu_count": count, "gpu_type": gpu_type, "gpu_virtualized": True}


def refusal(client, resources, **fields):
    with refused("RESOURCE_EXHAUSTED", "NO_ROOM") as error:
        client.reserve(sandbox_id="refused", resources=resources, **fields)
    return error.value.message


def amounts(client):
    """Return the capacity, the held and the free GPUs of the only zone and type."""
    (zone,) = client.list_zones().zones
    (row,) = zone.capacities
    return row.capacity, row.held, row.free


def test_a_zone_admits_its_gpus_as_soon_as_a_node_joins_and_names_them_in_a_refusal(
    client, thunder
):
    assert 'zone "default" has no node' in refusal(client, gpus(1))
    client.reserve(sandbox_id="build", resources=gpus(0))
    enroll_node(client, thunder)
    client.reserve(sandbox_id="a", resources=gpus(3, " l40S"))
    for wanted in (gpus(64), gpus(2), gpus(1, "H100"), gpus(1, "L4OS")):
        assert 'zone "default" has 1 of 4 l40s free' in refusal(client, wanted)
    assert candidate_ids(client, resources=gpus(1)) == ["w1"]
    (why,) = client.find_restore_candidates(runtime=runtime(), resources=gpus(2)).rejections
    assert "1 of 4 l40s free" in why.detail
    client.release(sandbox_id="a")
    assert amounts(client) == (4, 0, 4)


def test_a_batch_counts_its_own_gpus_against_the_zone(client, thunder):
    client.register_worker(gpu_worker("w2"))
    enroll_node(client, thunder)
    wanted = {"cpu": gpus(0), "a": gpus(3), "b": gpus(2), "c": gpus(1)}
    requests = [{"sandbox_id": key, "resources": value} for key, value in wanted.items()]
    results = client.batch_reserve(requests=requests).results
    assert [result.error.reason for result in results] == ["", "", "NO_ROOM", ""]
    assert amounts(client) == (4, 4, 0)


def test_a_sandbox_goes_to_a_pool_whose_zone_has_capacity(client, thunder):
    enroll_node(client, thunder, pool="gpu")
    client.register_worker(gpu_worker("w2", pool="gpu"))
    assert client.reserve(sandbox_id="a", resources=GPUS).reservation.worker_id == "w2"
    assert "has no node" in refusal(client, GPUS, pool="default")
    client.apply_pool(pool={"name": "default", "thunder_zone": "gpu"})
    client.reserve(sandbox_id="b", resources=GPUS, pool="default")
    assert 'zone "gpu" has 0 of 4' in refusal(client, GPUS)


def test_capacity_follows_targets_cordons_health_and_drains(client, thunder):
    host_id = enroll_node(client, thunder)
    path = f"/zones/{thunder.state()['hosts'][host_id]['zoneId']}/oversubscription-targets"
    for targets, default, capacity in (({"L40S": 1.9}, 3, 7), ({"l40s": -1, "t4": 9}, 2.5, 10)):
        listed = [{"gpuType": name, "oversubscriptionTarget": n} for name, n in targets.items()]
        body = {"oversubscriptionTargets": listed, "defaultOversubscriptionTarget": default}
        thunder.api("PUT", path, json=body).raise_for_status()
        assert amounts(client) == (capacity, 0, capacity)
    thunder.fail("get-targets", status=500, times=None)
    assert amounts(client) == (10, 0, 10)
    thunder.fail("get-targets", status=403, times=None)
    assert amounts(client) == (4, 0, 4)

    for change, word in (
        ({"status": "active", "configurations": {"cordoned": True}}, "cordoned"),
        ({"status": "who knows", "configurations": None}, "offline"),
    ):
        thunder.control(update_host={"hostId": host_id} | change)
        assert amounts(client) == (0, 0, 0)
        assert f"1 {word}" in refusal(client, GPUS)
    thunder.control(update_host={"hostId": host_id, "status": "Online"})
    assert amounts(client) == (4, 0, 4)
    client.drain_machine(machine_id="m1")
    assert "1 drained" in refusal(client, GPUS)
    assert client.resume_machine(machine_id="m1").resumed
    client.reserve(sandbox_id="a", resources=GPUS)


def test_reports_and_foreign_clients_hold_gpus_and_a_sandbox_counts_once(client, thunder):
    zone_id = thunder.add_node(gpus=8)["zoneId"]
    thunder.control(add_client={"zoneId": zone_id, "gpuType": "L40S", "gpuCount": 1})
    assert amounts(client) == (8, 1, 7)
    enroll(client, thunder)
    running = [sandbox("box", **gpus(2)), sandbox("unreserved", **gpus(3))]
    client.heartbeat(worker_id="w1", sandboxes=running, report_sequence=1)
    assert amounts(client) == (8, 6, 2)
    client.delete_worker(worker_id="w1")
    # The sandbox's client holds its GPUs until the leader has revoked it.
    eventually(lambda: amounts(client) == (8, 1, 7))


async def test_racing_replicas_admit_exactly_the_capacity(start_broker, thunder, redis):
    thunder.add_node(gpus=21)
    servers = [start_broker(thunder, redis_url=redis.url) for _ in range(2)]
    for number in range(20):
        servers[0].client().register_worker(gpu_worker(f"w{number}"))
    clients = [server.async_client(timeout=60) for server in servers]
    calls = (clients[n % 2].reserve(sandbox_id=f"s{n}", resources=GPUS) for n in range(60))
    results = await asyncio.gather(*calls, return_exceptions=True)
    await asyncio.gather(*(client.close() for client in clients))
    assert sum(isinstance(result, ResourceExhausted) for result in results) == 50
    assert amounts(servers[0].client()) == (21, 20, 1)


def test_an_emptied_redis_admits_nothing_beside_live_clients(start_broker, thunder, redis):
    thunder.add_node(gpus=4)
    client = start_broker(thunder, *NO_PASSES, redis_url=redis.url).client(timeout=30)
    client.register_worker(gpu_worker())
    created, client_id = enroll(client, thunder)
    redis.client.flushall()
    client.register_worker(gpu_worker("w2"))
    assert "2 of 4 l40s free" in refusal(client, gpus(3))

    # This report gives no resources, so only Thunder knows what the rebuilt enrollment holds.
    client.register_worker(gpu_worker(running=["box"]))
    owner = {"worker_id": "w1", "sandbox_id": "box", "client_id": client_id}
    client.confirm_enrollment(enrollment_token_id=created.enrollment_token_id, **owner)
    eventually(lambda: not client.get_fleet_summary().virtual_gpus.unaccounted_client_count)
    assert client.get_fleet_summary().virtual_gpus.held == 2


def test_a_full_zone_gets_no_new_client_until_the_old_one_is_revoked(client, thunder):
    zone_id = thunder.add_node(gpus=2)["zoneId"]
    client.list_zones()
    enroll(client, thunder, "old")
    thunder.control(switches={"used-token-delete": "leaves-live"})
    thunder.fail("revoke-client", times=None)
    client.release(sandbox_id="old")
    client.reserve(sandbox_id="box", resources=GPUS)
    with refused("UNAVAILABLE") as error:
        impatient = client.with_options(timeout=3, retry=False)
        impatient.create_client_enrollment(worker_id="w1", sandbox_id="box")
    assert "has yet to revoke" in error.value.message
    thunder.control(
        faults=[{"route": "revoke-client", "kind": "slow", "delay": 0.3, "times": None}]
    )
    client.release(sandbox_id="box")
    for _ in range(2):
        enroll(client, thunder)
    assert thunder.state()["peak_gpus"] == {zone_id: {"l40s": 2}}


def test_a_client_whose_revocation_was_lost_is_revoked_before_its_successor_enrolls(
    client, thunder
):
    zone_id = thunder.add_node(gpus=2)["zoneId"]
    client.list_zones()
    client.reserve(sandbox_id="box", resources=GPUS)
    lost = pb.Enrollment(worker_id="w1", sandbox_id="box", enrollment_token_id="lost")
    member = {"zoneId": zone_id, "gpuType": "l40s", "gpuCount": 2}
    thunder.control(add_client=member | {"displayName": names.member(lost)})
    client.list_zones()

    successor = thunder.redeem(client.create_client_enrollment(worker_id="w1", sandbox_id="box"))

    assert thunder.live() == {successor}
    assert thunder.state()["peak_gpus"] == {zone_id: {"l40s": 2}}


def test_a_sandbox_gets_no_client_while_an_unaccounted_one_has_its_gpus(client, thunder):
    zone_id = thunder.add_node(gpus=2)["zoneId"]
    client.list_zones()
    client.reserve(sandbox_id="box", resources=GPUS)
    other = pb.Enrollment(worker_id="w2", sandbox_id="box", enrollment_token_id="lost")
    member = {"zoneId": zone_id, "gpuType": "l40s", "gpuCount": 2}
    thunder.control(add_client=member | {"displayName": names.member(other)})
    client.list_zones()

    with refused("UNAVAILABLE") as error:
        impatient = client.with_options(timeout=3, retry=False)
        impatient.create_client_enrollment(worker_id="w1", sandbox_id="box")

    assert "has 2 l40s" in error.value.message
    assert len(thunder.live()) == 1


def test_an_admitted_sandbox_still_enrolls_in_a_zone_that_has_shrunk(client, thunder):
    host_id = thunder.add_node(gpus=4)["hostId"]
    client.list_zones()
    enroll(client, thunder, "other")
    client.reserve(sandbox_id="box", resources=GPUS)
    thunder.control(update_host={"hostId": host_id, "gpuCount": 2})
    assert amounts(client) == (2, 4, 0)

    assert client.create_client_enrollment(worker_id="w1", sandbox_id="box").enrollment_token


def test_an_unredeemed_token_does_not_hold_gpus_until_it_expires(client, thunder):
    thunder.add_node(gpus=2)
    client.list_zones()
    client.reserve(sandbox_id="failed", resources=GPUS)
    client.create_client_enrollment(worker_id="w1", sandbox_id="failed")
    client.release(sandbox_id="failed")
    enroll(client, thunder)
    assert len(pending_revocations(client)) == 1


def test_the_last_lists_are_used_and_named_while_thunder_gives_none(server, client, thunder, run):
    enroll_node(client, thunder)
    client.list_zones()
    thunder.fail("list-hosts", status=400, times=None)
    (zone,) = client.list_zones().zones
    assert "HTTP 400" in zone.list_error
    assert status_of(client.reserve, sandbox_id="a", resources=GPUS) == "OK"
    assert "by the last lists" in refusal(client, gpus(3))
    assert client.get_fleet_summary().virtual_gpus.stale_zone_count == 1
    listed = run("rewarm", "thunder", "list", "--server", server.address)
    assert "2 of 4 l40s free" in listed.stdout
    assert "Rewarm uses the lists from before" in listed.stderr
    thunder.control(faults=[])
    assert not client.list_zones().zones[0].list_error


def test_a_callers_short_deadline_does_not_mark_the_lists_as_failing(client, thunder):
    enroll_node(client, thunder)
    client.list_zones()
    thunder.fail("list-hosts", kind="slow", delay=3, times=None)
    (zone,) = client.with_options(timeout=2).list_zones().zones
    assert "did not give its lists within" in zone.list_error
    assert client.get_fleet_summary().virtual_gpus.stale_zone_count == 0
