"""Clients that are revoked, nodes that go, and members that nobody owns."""

import pytest

from rewarm import v1 as pb
from rewarm.errors import InvalidArgument
from rewarm_server.thunder import clients
from rewarm_server.thunder.enrollments import MAX_RECOVERIES
from tests.support.builders import refused
from tests.support.processes import eventually
from tests.support.thunder import create_enrollment, enroll, enroll_node, gpu_worker
from tests.support.web import WebServer


@pytest.fixture
def server(start_process, tmp_path, thunder):
    flags = "--lease-ttl", 3600, "--thunder-reap-interval", 1
    return start_process(WebServer(tmp_path, *flags, env=thunder.settings))


@pytest.fixture
def client(server, thunder):
    connected = server.client(timeout=30)
    connected.register_worker(gpu_worker())
    enroll_node(connected, thunder)
    connected.report_machine(machine_id="m1", pool="default", thunder_status="enrolled at here")
    return connected


@pytest.fixture
def cli(server, run):
    return lambda words: run("rewarm", *words.split(), "--server", server.address).stdout


def poll(client):
    return client.poll_client_enrollments(worker_id="w1").clients[0]


def event_kinds(client):
    kinds = (pb.EventKind.Name(event.kind) for event in client.iter_events())
    return [kind.removeprefix("EVENT_KIND_GPUS_") for kind in kinds][::-1]


def test_a_client_revoked_at_thunder_is_replaced_but_not_for_ever(client, thunder):
    for number in range(MAX_RECOVERIES + 1):
        _, client_id = enroll(client, thunder)
        assert not poll(client).problem
        thunder.api("POST", f"/clients/{client_id}/revoke").raise_for_status()
        eventually(lambda: poll(client).problem)
        assert poll(client).enroll_again == (number < MAX_RECOVERIES)
    assert "keep being revoked" in poll(client).problem
    with refused("FAILED_PRECONDITION", "CLIENT_REVOKED"):
        create_enrollment(client)
    assert event_kinds(client) == ["LOST", "RECOVERED"] * MAX_RECOVERIES + ["LOST"]


def test_a_client_that_an_admin_revokes_stays_revoked_for_its_launch(client, thunder, cli):
    created, client_id = enroll(client, thunder)
    assert "the client of sandbox box" in cli(f"thunder revoke {client_id}")
    assert client_id not in thunder.live()
    assert "an admin revoked" in poll(client).problem
    assert not poll(client).enroll_again
    token_id = created.enrollment_token_id
    client.delete_client_enrollment(worker_id="w1", sandbox_id="box", enrollment_token_id=token_id)
    with refused("FAILED_PRECONDITION", "CLIENT_REVOKED"):
        create_enrollment(client)
    client.release(sandbox_id="box")
    enroll(client, thunder)


def test_a_sandbox_is_warned_while_its_zone_lacks_nodes(server, client, thunder, cli):
    (host_id,) = thunder.live()
    enroll(client, thunder)
    running = {"sandbox_id": "box", "state": pb.SANDBOX_STATE_RUNNING, "launch_id": "1" * 16}
    report = {"sandboxes": [{"sandbox_id": "box"}], "sandbox_details": [running]}
    client.heartbeat(worker_id="w1", report_sequence=1, **report)

    def after(**change):
        thunder.control(update_host={"hostId": host_id} | change)
        client.list_zones()
        return client.get_machine(machine_id="m1").machine.thunder_status

    def warnings():
        return "".join(client.get_sandbox(sandbox_id="box").sandbox.warnings)

    assert after(configurations={"cordoned": True}) == "cordoned at here"
    assert not warnings()
    assert after(status="offline", configurations=None) == "offline at here"
    eventually(lambda: "no l40s node online" in warnings())
    assert not poll(client).enroll_again
    assert "1 GPU client impaired" in cli("status")
    assert "no l40s node online" in cli("events --kind gpus-lost")
    assert after(status="active", gpuCount=1) == "enrolled at here"
    eventually(lambda: "fewer l40s online than in use" in warnings())
    after(gpuCount=4)
    eventually(lambda: not warnings())
    assert event_kinds(client)[-1] == "RECOVERED"
    assert after(revokedAt="now") == "not listed by Thunder; was at here"


def test_an_unaccounted_client_has_a_name_an_age_and_a_metric_until_it_is_revoked(
    server, client, thunder, cli
):
    (host_id,) = thunder.live()
    (zone,) = client.list_zones().zones
    stray = {"displayName": "laptop\x1b", "gpuType": "L40S", "gpuCount": 3}
    thunder.control(advance_clock=-3.5 * 3600, add_client=stray | {"zoneId": zone.zone_id})
    (client_id,) = thunder.state()["clients"]
    rows = [line.split() for line in cli("thunder list").splitlines()]
    assert [client_id, "client", "laptop", zone.zone_id, "3", "l40s", "3h"] in rows
    assert "1 Thunder client unaccounted" in cli("status")
    assert server.samples("rewarm_unaccounted_clients", "namespace") == {"default": 1}
    assert server.samples("rewarm_virtual_gpus_free", "zone", "gpu_type") == {
        f"{zone.name} l40s": 1
    }

    with refused("NOT_FOUND", "MEMBER_NOT_FOUND"):
        server.client(namespace="other").revoke_member(member_id=client_id)
    with refused("FAILED_PRECONDITION", "NODE_HAS_OWNER"):
        client.revoke_member(member_id=host_id)
    assert client.revoke_member(member_id=client_id).sandbox_id == ""
    assert thunder.live() == {host_id}
    assert client.get_fleet_summary().virtual_gpus.free == 4


def test_a_drain_cuts_off_no_client_and_outlives_its_machine(client, thunder, cli):
    enroll(client, thunder)
    assert "capacity is now 0 l40s, with 2 held." in cli("machine drain m1 --reason driver")
    assert "m1 draining default enrolled at here driver" in " ".join(cli("machine list").split())
    client.list_zones()
    assert not poll(client).problem
    client.delete_machine(machine_id="m1")
    client.report_machine(machine_id="m1", pool="default")
    cli("machine drain m1")
    assert client.get_machine(machine_id="m1").machine.drain.reason == "driver"
    client.delete_machine(machine_id="m1")
    assert "Drained" in cli("machine drain m1")
    assert "Resumed" in cli("machine resume m1")
    with refused("NOT_FOUND", "MACHINE_NOT_FOUND"):
        client.drain_machine(machine_id="misspelt")


@pytest.mark.parametrize(
    "address",
    ["169.254.0.1", "168.63.129.16", "0.0.0.1", "192.0.0.8", "224.0.0.1", "255.255.255.255", "a"],
)
def test_an_endpoint_that_no_node_can_have_is_refused(address):
    with pytest.raises(InvalidArgument):
        clients.check_endpoint(pb.NodeEndpoint(address=address))
