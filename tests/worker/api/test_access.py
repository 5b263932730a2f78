"""Who may call a worker, and what happens when the control plane cannot."""

import json
import secrets

import grpc
import pytest

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from tests.support.builders import refused, worker
from tests.support.guests import Guest
from tests.support.sandboxes import is_all_free


def connect(client, worker):
    """Return a channel to the worker's own port, and the headers that the worker accepts."""
    identity = json.loads((worker.worker_dir / "identity.json").read_text())
    trust = grpc.ssl_channel_credentials(identity["certificate"].encode())
    address = client.get_worker(worker_id=worker.id).worker.address
    options = [("grpc.ssl_target_name_override", protocol.TLS_NAME)]
    headers = [("authorization", f"Bearer {identity['secret']}")]
    return grpc.secure_channel(address, trust, options), headers


def test_only_the_control_plane_may_call_a_worker(client, borrow_worker):
    worker = borrow_worker()
    channel, headers = connect(client, worker)
    with channel:
        ping = channel.unary_unary("/rewarm.host.v1.HostService/Ping")
        for secret in ("", worker.env["REWARM_TOKEN"]):
            with pytest.raises(grpc.RpcError) as caught:
                ping(b"", metadata=[("authorization", f"Bearer {secret}")], timeout=30)
            assert caught.value.code().name == "UNAUTHENTICATED"
        assert ping(b"", metadata=headers) == b""


@pytest.mark.parametrize("state", [pb.SANDBOX_STATE_RUNNING, pb.SANDBOX_STATE_CHECKPOINTING])
def test_an_unknown_launch_is_started_whatever_state_it_arrives_in(client, borrow_worker, state):
    channel, headers = connect(client, borrow_worker())
    sandbox = pb.Sandbox(sandbox_id="box", launch_id=secrets.token_hex(8), state=state)
    request = calls.LaunchRequest(sandbox=sandbox, runtime_id="0" * 20)
    launch = channel.unary_unary("/rewarm.host.v1.HostService/Launch")
    with channel, pytest.raises(grpc.RpcError) as caught:
        launch(request.SerializeToString(), metadata=headers, timeout=30)
    # The call waited for the start, which failed for the unknown runtime.
    assert caught.value.code().name == "FAILED_PRECONDITION"


def test_an_unreachable_worker_is_skipped_and_named(client, new_worker, borrow_worker, create):
    client.register_worker(worker("foreign"))
    with refused("FAILED_PRECONDITION") as caught:
        create()
    assert "takes no calls" in str(caught.value)
    new_worker("astray", "--advertise", "127.0.0.1:1")
    with refused("UNAVAILABLE", "WORKER_UNREACHABLE") as caught:
        create(via=client.with_options(retry=False))
    assert 'cannot reach worker "astray" at "127.0.0.1:1"' in str(caught.value)
    assert is_all_free(client, "astray")
    good = borrow_worker()
    assert {
        create(f"box{number}", "sleep 600", resources={"cpu_millis": 250}).worker_id
        for number in range(4)
    } == {good.id}


def test_a_write_without_a_commit_writes_nothing(client, borrow_worker, create):
    channel, headers = connect(client, borrow_worker())
    file = pb.WriteFileRequest(path="/tmp/a", data=b"half")
    request = calls.WriteRequest(launch_id=create().launch_id, request=file)
    write = channel.stream_unary("/rewarm.host.v1.HostService/Write")
    with channel, pytest.raises(grpc.RpcError) as caught:
        write(iter([request.SerializeToString()]), metadata=headers, timeout=30)
    assert caught.value.code().name == "ABORTED"
    assert Guest(client).names("/tmp") == []
