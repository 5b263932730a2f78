"""Limits on the memory that callers can make a replica use."""

import asyncio
import contextlib
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2

from rewarm import v1 as pb
from rewarm.errors import ResourceExhausted
from rewarm_server.rpc import streams
from tests.support.builders import refused, status_of, worker
from tests.support.processes import eventually

MIB = 2**20
LARGE = "x" * 16 * MIB


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.register_worker(worker(address=LARGE)),
        lambda client: list(client.stream_logs(sandbox_id=LARGE)),
        lambda client: list(
            client.stream_heartbeats(iter([pb.StreamHeartbeatsRequest(worker_id=LARGE)]))
        ),
    ],
    ids=["unary", "stream", "heartbeats"],
)
@pytest.mark.parametrize("code", ["UNAUTHENTICATED", "INVALID_ARGUMENT"])
def test_refused_requests_are_not_kept(server, namespace, call, code):
    token = "wrong" if code == "UNAUTHENTICATED" else server.admin_token
    client, before = server.client(token=token, namespace=namespace), server.resident_bytes
    assert {status_of(call, client) for _ in range(25)} == {code}
    assert server.resident_bytes - before < 150 * MIB


@pytest.mark.parametrize(
    "path",
    [
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
def test_large_requests_that_need_no_token_are_not_kept(server, path):
    request = health_pb2.HealthCheckRequest(service=LARGE).SerializeToString()
    before = server.resident_bytes
    with grpc.insecure_channel(server.address) as channel:
        for _ in range(25):
            with pytest.raises(grpc.RpcError) as caught:
                next(channel.unary_stream(path)(request))
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert server.resident_bytes - before < 150 * MIB


def test_a_caller_is_refused_before_its_request_is_read(server):
    done = threading.Event()
    with grpc.insecure_channel(server.address) as channel:
        call = channel.stream_unary("/rewarm.v1.WorkerService/ListWorkers")
        with pytest.raises(grpc.RpcError) as caught:
            call(iter(done.wait, True), timeout=30)
        done.set()
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


async def test_one_token_cannot_take_all_streams(start_server):
    server = start_server(auth=True)
    other = server.client().issue_token(role=pb.ROLE_VIEWER).secret
    async with server.async_client() as greedy, server.async_client(token=other) as second:
        watches = [greedy.watch_workers() for _ in range(streams.MAX_STREAMS // 3)]
        for start in range(0, len(watches), 50):
            await asyncio.gather(*map(anext, watches[start : start + 50]))
        with refused("RESOURCE_EXHAUSTED", "OVERLOADED"):
            await anext(greedy.watch_workers())
        assert (await anext(second.watch_workers())).synced
        for watch in watches:
            await watch.aclose()
    eventually(lambda: status_of(next, server.client().watch_workers()) == "OK")


def open_until_refused(limit, stack, namespace, token_id, request_bytes=0):
    """Open streams until one is refused, and return how many were opened."""
    count = 0
    with contextlib.suppress(ResourceExhausted):
        while True:
            stack.enter_context(limit.acquire(namespace, token_id, request_bytes))
            count += 1
    return count


def test_the_heartbeats_of_the_largest_fleet_fit_under_one_token():
    with contextlib.ExitStack() as stack:
        assert (
            open_until_refused(streams.StreamLimit(streams.MAX_HEARTBEAT_STREAMS), stack, "a", "t")
            > 100_000
        )


def test_a_namespace_gets_at_most_half_however_many_tokens_it_has():
    limit = streams.StreamLimit(600)
    with contextlib.ExitStack() as stack:
        assert sum(open_until_refused(limit, stack, "a", str(token)) for token in range(100)) == 300
        assert open_until_refused(limit, stack, "b", "t") == 100


def test_a_stream_with_a_large_request_counts_as_several():
    with contextlib.ExitStack() as stack:
        assert open_until_refused(streams.StreamLimit(600), stack, "a", "t", MIB) == 40


async def test_calls_that_send_no_request_exhaust_only_their_own_tokens_limit(
    start_server, tmp_path
):
    lower_limits = (
        "from rewarm_server.rpc import shedding, streams\n"
        "shedding.MAX_CALLS, streams.MAX_UNREAD = 20, 90"
    )
    (tmp_path / "sitecustomize.py").write_text(lower_limits)
    server = start_server(auth=True, env={"PYTHONPATH": str(tmp_path)})
    token = server.client(namespace="other").issue_token(role=pb.ROLE_VIEWER).secret
    viewer, calls = server.client(token=token, retry=False), []
    async with grpc.aio.insecure_channel(str(server.address)) as channel:
        send_nothing = channel.stream_unary("/rewarm.v1.WorkerService/ListWorkers")
        while len(calls) < 100 and await asyncio.to_thread(status_of, viewer.list_pools) == "OK":
            calls.append(send_nothing(metadata=(("authorization", f"Bearer {token}"),)))
        assert 30 <= len(calls) < 100
        assert await asyncio.to_thread(status_of, server.client(retry=False).list_pools) == "OK"
