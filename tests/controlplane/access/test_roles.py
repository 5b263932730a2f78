import grpc
import pytest

import rewarm
from rewarm import v1 as pb
from rewarm._values.text import snake_case
from rewarm_server.rpc.rules import RULES
from rewarm_server.server import SERVICES
from tests.support.builders import outcome, refused, runtime, states, worker

API = {each.DESCRIPTOR.file for each in vars(pb).values() if isinstance(each, type)}
METHODS = [
    method
    for file in API
    for service in file.services_by_name.values()
    for method in service.methods
]
RPCS = {method.name for method in METHODS}
READS = {
    rpc for rpc in RPCS if rpc.startswith(("Get", "List", "Watch", "Find", "BatchFind", "Plan"))
}
CATALOGUE = {"CreateSnapshot", "UpdateSnapshotHolders", "ReportRestore"}
ALLOWED = {
    pb.ROLE_ADMIN: RPCS,
    pb.ROLE_VIEWER: READS - {"ListTokens"},
    pb.ROLE_SCHEDULER: READS - {"ListTokens"}
    | CATALOGUE
    | {"Reserve", "Release", "DeleteSnapshot"}
    | {"CreateSandbox", "ExecSandbox", "StreamLogs", "CheckpointSandbox", "StopSandbox"},
    pb.ROLE_WORKER: CATALOGUE
    | {"SettleUpload", "FindNeededRuntimes"}
    | {"RegisterWorker", "Heartbeat", "StreamHeartbeats", "GetWorker", "DeleteWorker", "GetCaller"}
    | {"CreateClientEnrollment", "DeleteClientEnrollment", "ConfirmEnrollment"},
    pb.ROLE_AGENT: {"CreateNodeEnrollment", "DeleteNodeEnrollment", "ConfirmEnrollment"}
    | {"ReportMachine", "DeleteMachine", "GetCaller"},
}


def test_every_rpc_is_served_and_has_a_rule_and_a_client_method():
    assert {method.containing_service.full_name for method in METHODS} == set(SERVICES)
    assert set(RULES) == RPCS
    assert [rpc for rpc in RPCS if not hasattr(rewarm.Client, snake_case(rpc))] == []


def answers(server, secret):
    """Each RPC's code for bytes that are no request, so INVALID_ARGUMENT means "let in"."""
    codes = {}
    with grpc.insecure_channel(server.address) as channel:
        for method in METHODS:
            call = channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")
            headers = [("authorization", f"Bearer {secret}")] if secret else []
            with pytest.raises(grpc.RpcError) as caught:
                list(call(b"\xff", metadata=headers, timeout=30))
            codes[method.name] = caught.value.code().name
    return codes


@pytest.mark.parametrize("role", set(pb.Role.values()) - {0}, ids=pb.Role.Name)
def test_every_role_against_every_rpc(server, client, role):
    pool = "p" if role in (pb.ROLE_WORKER, pb.ROLE_AGENT) else ""
    secret = client.issue_token(role=role, pool=pool).secret
    expected = {
        rpc: "INVALID_ARGUMENT" if rpc in ALLOWED[role] else "PERMISSION_DENIED" for rpc in RPCS
    }
    assert answers(server, secret) == expected


@pytest.mark.parametrize("secret", [None, "wrong", "rewarm_" + "0" * 64])
def test_no_valid_token_is_refused_before_all_else(server, secret):
    assert set(answers(server, secret).values()) == {"UNAUTHENTICATED"}
    assert server.health() == "SERVING"


@pytest.mark.parametrize(
    "confined", [{"pool": "ours"}, {"pool": "theirs", "subject_id": "mine"}], ids=str
)
def test_a_workers_token_speaks_only_for_its_own(server, client, confined):
    client.register_worker(worker("other", pool="theirs"))
    client.create_snapshot(snapshot_id="s", worker_id="other")
    client.reserve(sandbox_id="box", snapshot_id="s")
    before = client.get_worker(worker_id="other"), client.get_snapshot(snapshot_id="s")
    own = server.client(token=client.issue_token(role=pb.ROLE_WORKER, **confined).secret)
    own.register_worker(worker("mine", pool=confined["pool"]))
    own.create_snapshot(snapshot_id="mine", worker_id="mine")
    attempts = [
        outcome(own.register_worker, worker("mine", pool="third")),
        outcome(own.register_worker, worker("other", pool=confined["pool"])),
        outcome(own.heartbeat, worker_id="other", unhealthy_reason="x"),
        outcome(own.get_worker, worker_id="other"),
        outcome(own.delete_worker, worker_id="other"),
        outcome(own.create_snapshot, snapshot_id="t", worker_id="other"),
        outcome(own.create_snapshot, snapshot_id="t", runtime=runtime()),
        outcome(
            own.create_snapshot, snapshot_id="t", worker_id="mine", holder_worker_ids=["other"]
        ),
        outcome(own.update_snapshot_holders, snapshot_id="s", remove_worker_ids=["other"]),
        outcome(own.report_restore, sandbox_id="box", outcome=pb.RESTORE_OUTCOME_FAILED),
    ]
    assert attempts == ["PERMISSION_DENIED"] * len(attempts)
    assert (client.get_worker(worker_id="other"), client.get_snapshot(snapshot_id="s")) == before
    assert own.delete_worker(worker_id="mine").deleted
    assert list(states(client)) == ["other"]


@pytest.mark.parametrize(
    "asked", [{"role": pb.ROLE_WORKER}, {"role": pb.ROLE_VIEWER, "pool": "p"}, {}]
)
def test_a_token_cannot_seem_more_confined_than_it_is(client, asked):
    with refused("INVALID_ARGUMENT"):
        client.issue_token(**asked)


def test_a_workers_token_neither_reads_nor_takes_another_pools_snapshot(server, client):
    for pool in ("ours", "theirs"):
        client.register_worker(worker(pool, pool=pool))
    for snapshot_id in ("shared", "local"):
        client.create_snapshot(
            snapshot_id=snapshot_id, worker_id="theirs", local_only=snapshot_id == "local"
        )
    own = server.client(token=client.issue_token(role=pb.ROLE_WORKER, pool="ours").secret)
    answer = own.update_snapshot_holders(snapshot_id="shared", add_worker_ids=["ours"])
    assert answer.snapshot == pb.Snapshot(snapshot_id="shared")
    with refused("PERMISSION_DENIED"):
        own.update_snapshot_holders(snapshot_id="local", add_worker_ids=["ours"])
