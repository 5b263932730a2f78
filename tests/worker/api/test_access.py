"""Who may call a worker, and what happens when the control plane cannot."""

import json

import grpc
import pytest

from rewarm._host import protocol
from tests.support.builders import refused, worker
from tests.support.sandboxes import (
    is_all_free,
)


def test_only_the_control_plane_may_call_a_worker(client, borrow_worker):
    worker = borrow_worker()
    identity = json.loads((worker.worker_dir / "identity.json").read_text())
    trust = grpc.ssl_channel_credentials(identity["certificate"].encode())
    address = client.get_worker(worker_id=worker.id).worker.address
    with grpc.secure_channel(
        address, trust, [("grpc.ssl_target_name_override", protocol.TLS_NAME)]
    ) as channel:
        ping = channel.unary_unary("/rewarm.host.v1.HostService/Ping")
        for secret in ("", worker.env["REWARM_TOKEN"]):
            with pytest.raises(grpc.RpcError) as caught:
                ping(b"", metadata=[("authorization", f"Bearer {secret}")], timeout=30)
            assert caught.value.code().name == "UNAUTHENTICATED"
        assert ping(b"", metadata=[("authorization", f"Bearer {identity['secret']}")]) == b""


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
