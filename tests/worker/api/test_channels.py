"""The control plane's connections to a worker, and what its streams cost."""

import json
import signal

import grpc
import psutil

from rewarm import v1 as pb
from rewarm.client import channel
from tests.support import builders
from tests.support.builders import refused, status_of
from tests.support.processes import eventually
from tests.support.sandboxes import execute, logs, wait_for_count, wait_until_ended


def connection_ports(server, client, worker_id="w1"):
    """Return the local ports of the server's connections to a worker."""
    port = int(client.get_worker(worker_id=worker_id).worker.address.rpartition(":")[2])
    found = psutil.Process(server.popen.pid).net_connections("tcp")
    return {each.laddr.port for each in found if each.raddr and each.raddr.port == port}


def test_refused_calls_share_one_connection(server, client, new_worker, create):
    new_worker()
    create("box", "true")
    wait_until_ended(client, "box")
    before = connection_ports(server, client)
    assert {status_of(execute, client, "box", "true") for _ in range(20)} == {"FAILED_PRECONDITION"}
    assert len(before) == 1
    assert connection_ports(server, client) == before


def test_a_worker_that_refuses_the_secret_leaves_no_sockets(server, client, new_worker, create):
    worker = new_worker()
    identity = json.loads((worker.worker_dir / "identity.json").read_text())
    access = {"secret": "wrong" * 8, "certificate": identity["certificate"]}
    address = client.get_worker(worker_id="w1").worker.address
    client.register_worker(builders.worker("twin", address=address, host_access=access))
    once = client.with_options(retry=False)
    for number in range(20):
        assert status_of(create, f"box-{number}", via=once, worker_id="twin") == "UNAVAILABLE"
    eventually(lambda: len(connection_ports(server, client)) <= 1, timeout=5)


def test_the_connection_closes_when_the_registration_is_replaced(
    server, client, new_worker, create
):
    worker = new_worker()
    create("box")
    # This abandons a stream, which must not keep the connection open.
    wait_for_count(client, "box")
    (used,) = connection_ports(server, client)
    # A frozen worker neither closes the connection nor registers again.
    worker.send(signal.SIGSTOP)
    address = client.get_worker(worker_id="w1").worker.address
    client.register_worker(builders.worker("w1", address=address))
    eventually(lambda: used not in connection_ports(server, client))


def test_stalled_log_readers_cost_little_and_hold_up_nobody(server, client, new_worker, create):
    new_worker()
    create("box", "head -c 20000000 /dev/zero")
    wait_until_ended(client, "box")
    logs(client, "box")
    before, request = server.resident_bytes, pb.StreamLogsRequest(sandbox_id="box")
    headers = channel.headers(client._options, "stalled")
    # With the BDP probe, the client would buffer megabytes in place of the server.
    with grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as connected:
        start = connected.unary_stream("/rewarm.v1.SandboxService/StreamLogs")
        readers = [start(request.SerializeToString(), metadata=headers) for _ in range(60)]
        for reader in readers:
            next(reader)
        assert len(logs(client, "box")) == 20_000_000
        assert server.resident_bytes - before < len(readers) * 2**20


def test_an_exec_ends_at_its_timeout(client, new_worker, create):
    new_worker()
    create("box")
    with refused("DEADLINE_EXCEEDED"):
        execute(client.with_options(timeout=2), "box", "sleep 7777")
    # A checkpoint is refused for as long as the worker serves an exec.
    eventually(
        lambda: status_of(client.checkpoint_sandbox, sandbox_id="box", snapshot_id="s") == "OK"
    )


def test_an_exec_on_a_worker_that_hangs_ends(client, new_worker, create):
    worker = new_worker()
    create("box")
    command = ["sh", "-c", "echo begun; sleep 7777"]
    # The timeout is above the 20 s that pings take, and below gRPC's default of 70 s.
    output = client.with_options(timeout=55).exec_sandbox(sandbox_id="box", command=command)
    next(output)
    worker.send(signal.SIGSTOP)
    with refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
        next(output)
