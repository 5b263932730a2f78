import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

import rewarm
from rewarm import v1 as pb
from tests.support.builders import refused
from tests.support.processes import free_port


def log_lines(process, request_id):
    return [json.loads(line) for line in process.log.splitlines() if request_id in line]


def fail_raw_call(server, namespace, *headers):
    """Make a failing call with plain gRPC, and return its status code and request id."""
    headers += ("authorization", f"Bearer {server.admin_token}"), ("rewarm-namespace", namespace)
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/rewarm.v1.WorkerService/GetWorker")(
            pb.GetWorkerRequest(worker_id="unknown").SerializeToString(), metadata=headers
        )
    info = error_details_pb2.RequestInfo()
    assert rpc_status.from_call(caught.value).details[-1].Unpack(info)
    return caught.value.code().name, info.request_id


def test_an_errors_request_id_is_in_its_audit_and_refusal_log_lines(server, client):
    with refused("NOT_FOUND") as caught:
        client.drain_worker(worker_id="unknown")
    audit, refusal = log_lines(server, caught.value.request_id)
    assert audit["event"] == "audit"
    assert audit["rpc"] == "DrainWorker"
    assert refusal["reason"] == caught.value.reason
    assert refusal["error"] == str(caught.value)


def test_a_caller_may_set_the_request_id(server, namespace):
    code, request_id = fail_raw_call(server, namespace, ("x-request-id", "mine"))
    assert code == "NOT_FOUND"
    assert request_id == "mine"


def test_a_call_without_a_request_id_gets_a_unique_one(server, namespace):
    request_ids = {fail_raw_call(server, namespace)[1] for _ in range(2)}
    assert [len(request_id) for request_id in request_ids] == [32, 32]


@pytest.mark.parametrize("malformed", ["two words", "x" * 254])
def test_a_malformed_request_id_is_refused_and_logged_under_a_new_one(server, namespace, malformed):
    code, request_id = fail_raw_call(server, namespace, ("x-request-id", malformed))
    assert code == "INVALID_ARGUMENT"
    assert log_lines(server, request_id)[0]["error"].startswith("x-request-id: must be")
    assert malformed not in server.log


def test_the_attempts_of_a_call_share_an_id_and_two_calls_do_not():
    received = []

    def fail_twice(_, context):
        received.append(dict(context.invocation_metadata())["x-request-id"])
        codes = grpc.StatusCode
        context.abort(codes.UNAVAILABLE if len(received) < 3 else codes.NOT_FOUND, "planted")

    handlers = {"GetWorker": grpc.unary_unary_rpc_method_handler(fail_twice)}
    generic = grpc.method_handlers_generic_handler("rewarm.v1.WorkerService", handlers)
    flaky = grpc.server(ThreadPoolExecutor(1), [generic])
    flaky.add_insecure_port(address := f"127.0.0.1:{free_port()}")
    flaky.start()
    reported = []
    with rewarm.Client(address, timeout=60) as client:
        for _ in range(2):
            with refused("NOT_FOUND") as caught:
                client.get_worker(worker_id="w1")
            reported.append(caught.value.request_id)
    flaky.stop(None)
    assert received == [reported[0]] * 3 + [reported[1]]
    assert reported[0] != reported[1]
