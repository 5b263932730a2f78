import grpc
import pytest

import rewarm
from rewarm import v1 as pb
from rewarm._values.text import snake_case
from rewarm_server.rpc.rules import RULES
from rewarm_server.server import SERVICES
from tests.support.builders import refused, runtime, status_of, worker, worker_states

PROTO_FILES = {value.DESCRIPTOR.file for value in vars(pb).values() if isinstance(value, type)}
METHODS = [
    method
    for file in PROTO_FILES
    for service in file.services_by_name.values()
    for method in service.methods
]
RPCS = {method.name for method in METHODS}
SANDBOX_CONTENT = {rpc for rpc in RPCS if "Process" in rpc or "File" in rpc} | {
    "MakeDirectory",
    "GetSandboxUrl",
}
READS = {
    rpc for rpc in RPCS if rpc.startswith(("Get", "List", "Watch", "Find", "BatchFind", "Plan"))
} - SANDBOX_CONTENT
SNAPSHOT_WRITES = {"CreateSnapshot", "UpdateSnapshotHolders", "ReportRestore"}
ALLOWED = {
    pb.ROLE_ADMIN: RPCS,
    pb.ROLE_VIEWER: READS - {"ListTokens"},
    pb.ROLE_SCHEDULER: READS - {"ListTokens"}
    | SNAPSHOT_WRITES
    | SANDBOX_CONTENT
    | {"Reserve", "BatchReserve", "Release", "DeleteSnapshot", "ApplyTemplate", "DeleteTemplate"}
    | {"CreateSandbox", "ExecSandbox", "StreamLogs", "CheckpointSandbox", "StopSandbox"}
    | {"SuspendSandbox", "ResumeSandbox", "MoveSandbox", "UpdateSandbox"},
    pb.ROLE_WORKER: SNAPSHOT_WRITES
    | {"SettleUpload", "FindNeededRuntimes", "PollClientEnrollments"}
    | {"RegisterWorker", "Heartbeat", "StreamHeartbeats", "GetWorker", "DeleteWorker", "GetCaller"}
    | {"CreateClientEnrollment", "DeleteClientEnrollment", "ConfirmEnrollment"},
    pb.ROLE_AGENT: {"CreateNodeEnrollment", "DeleteNodeEnrollment", "ConfirmEnrollment"}
    | {"ReportMachine", "DeleteMachine", "GetCaller"},
}


def test_every_service_is_served():
    assert {method.containing_service.full_name for method in METHODS} == set(SERVICES)


def test_every_rpc_has_a_rule():
    assert set(RULES) == RPCS


def test_every_rpc_has_a_client_method():
    assert [rpc for rpc in RPCS if not hasattr(rewarm.Client, snake_case(rpc))] == []


def status_codes(server, secret):
    """Return each RPC's code for a malformed request. INVALID_ARGUMENT means that auth passed."""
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
def test_a_role_may_call_only_its_allowed_rpcs(server, client, role):
    pool = "p" if role in (pb.ROLE_WORKER, pb.ROLE_AGENT) else ""
    secret = client.issue_token(role=role, pool=pool).secret
    expected = {
        rpc: "INVALID_ARGUMENT" if rpc in ALLOWED[role] else "PERMISSION_DENIED" for rpc in RPCS
    }
    assert status_codes(server, secret) == expected


@pytest.mark.parametrize("secret", [None, "wrong", "rewarm_" + "0" * 64])
def test_a_call_without_a_valid_token_is_refused_before_validation(server, secret):
    assert set(status_codes(server, secret).values()) == {"UNAUTHENTICATED"}
    assert server.health() == "SERVING"


@pytest.mark.parametrize(
    "scope", [{"pool": "ours"}, {"pool": "theirs", "subject_id": "mine"}], ids=str
)
def test_a_worker_token_acts_only_within_its_scope(server, client, scope):
    client.register_worker(worker("other", pool="theirs"))
    client.create_snapshot(snapshot_id="s", worker_id="other")
    client.reserve(sandbox_id="box", snapshot_id="s")
    worker_before = client.get_worker(worker_id="other")
    snapshot_before = client.get_snapshot(snapshot_id="s")
    scoped = server.client(token=client.issue_token(role=pb.ROLE_WORKER, **scope).secret)
    scoped.register_worker(worker("mine", pool=scope["pool"]))
    scoped.create_snapshot(snapshot_id="mine", worker_id="mine")
    attempts = [
        status_of(scoped.register_worker, worker("mine", pool="third")),
        status_of(scoped.register_worker, worker("other", pool=scope["pool"])),
        status_of(scoped.heartbeat, worker_id="other", unhealthy_reason="x"),
        status_of(scoped.get_worker, worker_id="other"),
        status_of(scoped.delete_worker, worker_id="other"),
        status_of(scoped.create_snapshot, snapshot_id="t", worker_id="other"),
        status_of(scoped.create_snapshot, snapshot_id="t", runtime=runtime()),
        status_of(
            scoped.create_snapshot, snapshot_id="t", worker_id="mine", holder_worker_ids=["other"]
        ),
        status_of(scoped.update_snapshot_holders, snapshot_id="s", remove_worker_ids=["other"]),
        status_of(scoped.report_restore, sandbox_id="box", outcome=pb.RESTORE_OUTCOME_FAILED),
    ]
    assert attempts == ["PERMISSION_DENIED"] * len(attempts)
    assert client.get_worker(worker_id="other") == worker_before
    assert client.get_snapshot(snapshot_id="s") == snapshot_before
    assert scoped.delete_worker(worker_id="mine").deleted
    assert list(worker_states(client)) == ["other"]


@pytest.mark.parametrize(
    "fields", [{"role": pb.ROLE_WORKER}, {"role": pb.ROLE_VIEWER, "pool": "p"}, {}]
)
def test_a_token_needs_a_role_and_a_pool_that_suits_the_role(client, fields):
    with refused("INVALID_ARGUMENT"):
        client.issue_token(**fields)


def test_a_worker_token_cannot_read_or_claim_another_pools_snapshot(server, client):
    for pool in ("ours", "theirs"):
        client.register_worker(worker(pool, pool=pool))
    for snapshot_id in ("shared", "local"):
        client.create_snapshot(
            snapshot_id=snapshot_id, worker_id="theirs", local_only=snapshot_id == "local"
        )
    scoped = server.client(token=client.issue_token(role=pb.ROLE_WORKER, pool="ours").secret)
    response = scoped.update_snapshot_holders(snapshot_id="shared", add_worker_ids=["ours"])
    assert response.snapshot == pb.Snapshot(snapshot_id="shared")
    with refused("PERMISSION_DENIED"):
        scoped.update_snapshot_holders(snapshot_id="local", add_worker_ids=["ours"])
