"""Seed data that puts one record of each kind in the store, and the queries that read it back."""

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._values import tokens
from rewarm_server.fleet import keys
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.thunder import usage_history
from rewarm_server.v1.records_pb2 import (
    PrefetchRecord,
    SandboxRecord,
    StandbyRecord,
    TemplateRecord,
    TokenRecord,
    UsageSpan,
)
from tests.support.builders import GIB, runtime, sandbox, snapshot_location, worker
from tests.support.processes import eventually
from tests.support.thunder import enroll, enroll_node, gpu_worker, pending_revocations

TENANT, TENANT_TOKEN = "tenant", "not-a-secret"
NEW, OLD = runtime("avx,avx2", name="new runsc"), runtime("avx", "old", name="old runsc")
DAY, CENTURY = {"seconds": 86_400}, {"seconds": 100 * 365 * 86_400}

_CPU_WORKER = worker(
    "cpu-0",
    NEW,
    [OLD],
    sandbox_class="gvisor",
    labels={"zone": "zürich"},
    machine_id="m0",
    instance_id="second",
    report_sequence=7,
    sandboxes=[sandbox("web", cpu_millis=500)],
    free={"cpu_millis": 3000, "memory_bytes": 8 * GIB},
    sandbox_details=[
        {"sandbox_id": "web", "state": pb.SANDBOX_STATE_RUNNING, "launch_id": "0" * 16},
        {"sandbox_id": "job", "state": pb.SANDBOX_STATE_EXITED, "exit_code": 3},
    ],
    host_access={"secret": "not-a-secret-" * 3, "certificate": "none"},
)
_SNAPSHOT = pb.CreateSnapshotRequest(
    snapshot_id="nightly",
    runtime=OLD,
    ttl=CENTURY,
    size_bytes=GIB,
    labels={"team": "ml"},
    location="s3://snapshots/nightly",
    resources={"cpu_millis": 250},
)
_RESERVATION = pb.ReserveRequest(
    sandbox_id="restoring", snapshot_id="nightly", resources={"cpu_millis": 250}, ttl=DAY
)

QUERIES = [
    ("list_workers", pb.ListWorkersRequest()),
    ("get_worker", pb.GetWorkerRequest(worker_id="cpu-0")),
    ("list_drains", pb.ListDrainsRequest()),
    ("list_pools", pb.ListPoolsRequest()),
    ("list_machines", pb.ListMachinesRequest()),
    ("list_sandboxes", pb.ListSandboxesRequest(include_ended=True)),
    ("list_snapshots", pb.ListSnapshotsRequest()),
    ("get_snapshot", pb.GetSnapshotRequest(snapshot_id="nightly")),
    ("get_coverage", pb.GetCoverageRequest()),
    ("list_runtime_blocks", pb.ListRuntimeBlocksRequest()),
    ("list_templates", pb.ListTemplatesRequest()),
    ("list_events", pb.ListEventsRequest()),
    ("list_enrollments", pb.ListEnrollmentsRequest()),
    ("list_tokens", pb.ListTokensRequest()),
    ("find_restore_candidates", pb.FindRestoreCandidatesRequest(snapshot_id="local")),
    # The server must still recognise these as retries.
    ("create_snapshot", _SNAPSHOT),
    ("reserve", _RESERVATION),
]


def populate(server, thunder):
    client = server.client()
    _add_workers(client)
    _add_snapshots(client)
    _add_templates(client)
    _add_enrollments(client, thunder)
    _add_usage(client)
    client.apply_pool(pool={"name": "gpu", "hostname_template": "gpu-", "sandbox_class": "gvisor"})
    client.drain_worker(pool="gpu", reason="new drivers")
    client.drain_worker(worker_id="gpu-0", reason="burn-in")
    client.block_runtime(attribute={"key": "gvisor_asset_hash", "value": "bad"}, reason="a CVE")
    client.issue_token(role=pb.ROLE_WORKER, pool="gpu", description="for GPUs", ttl=CENTURY)
    _add_tenant(server.client(namespace=TENANT))


def _add_workers(client):
    client.register_worker(worker("cpu-0", OLD, instance_id="first"))
    for _ in range(2):
        client.register_worker(_CPU_WORKER)
    client.heartbeat(worker_id="cpu-0")
    _add_pending_stop(client)
    _add_suspended(client)
    client.report_machine(machine_id="m0", pool="default", thunder_status="not enrolled")
    client.drain_machine(machine_id="m0", reason="new driver")
    client.register_worker(worker("gone", OLD))
    client.delete_worker(worker_id="gone")


def _add_pending_stop(client):
    """Stop a sandbox whose worker is gone, so that the stop stays pending."""
    running = {"sandbox_id": "lost", "state": pb.SANDBOX_STATE_RUNNING, "launch_id": "1" * 16}
    client.register_worker(worker("away", report_sequence=1, sandbox_details=[running]))
    client.delete_worker(worker_id="away")
    client.stop_sandbox(sandbox_id="lost")


def _add_suspended(client):
    """Add two suspended sandboxes, and stop one, whose snapshot no worker is there to delete."""
    records = [pb.StoredRecord(key=keys.indexed("s3://snapshots", ""), value=b"1.5")]
    for sandbox_id in ("asleep", "discarded"):
        snapshot_id = f"{sandbox_id}.handover.0"
        location = snapshot_location("s3://snapshots", snapshot_id)
        suspended = pb.Sandbox(
            sandbox_id=sandbox_id,
            worker_id="away",
            state=pb.SANDBOX_STATE_SUSPENDED,
            launch_id="2" * 16,
            lifecycle={"idle_timeout": DAY},
            handover={"snapshot_id": snapshot_id, "location": location, "is_suspend": True},
        )
        value = SandboxRecord(sandbox=suspended).SerializeToString()
        records.append(pb.StoredRecord(key=keys.SANDBOXES + sandbox_id, value=value))
    client.import_store(records={"format": 2, "namespace": "default", "records": records})
    client.stop_sandbox(sandbox_id="discarded")


def _add_snapshots(client):
    client.create_snapshot(_SNAPSHOT)
    client.create_snapshot(snapshot_id="local", worker_id="cpu-0", local_only=True)
    client.reserve(_RESERVATION)
    client.report_restore(sandbox_id="x", worker_id="cpu-0", outcome=pb.RESTORE_OUTCOME_FAILED)
    # The holder is gone, so the deletion of the snapshot's files stays pending.
    files = {"location": f"local:/default/deleted/b3-{'0' * 32}", "holder_worker_ids": ["gone"]}
    client.create_snapshot(snapshot_id="deleted", runtime=OLD, local_only=True, **files)
    client.delete_snapshot(snapshot_id="deleted")
    cut_off = f"local:/default/cut-off/b3-{'0' * 32}"
    client.settle_upload(worker_id="cpu-0", owner_worker_id="cpu-0", location=cut_off)


def _add_templates(client):
    """Add a template with a variant that no worker is there to restore, and a deleted one."""
    wanted = {"template_id": "py", "spec": {"image": "python"}, "setup": ["true"], "version": 1}
    snapshot_id = "py.template.0"
    variant = {
        "variant": {"snapshot_id": snapshot_id, "version": 1, "state": pb.VARIANT_STATE_READY},
        "runtime": NamedRuntime.from_proto(OLD).to_record(),
        "store": {"url": "s3://snapshots"},
        "location": snapshot_location("s3://snapshots", snapshot_id),
        "format": 2,
    }
    template = TemplateRecord(wanted=wanted | {"pool": "empty"}, variants=[variant], last_version=1)
    fetched = PrefetchRecord(fetched_snapshot_ids=[snapshot_id])
    # This worker cannot be called, so the record of its standbys stays as it is.
    client.register_worker(worker("keeper", pool="standbys", capabilities=[protocol.STANDBYS]))
    kept = StandbyRecord(ready_counts={"py.template.1": 1})
    records = [
        {"key": keys.STANDBYS + "keeper", "value": kept.SerializeToString()},
        {"key": keys.TEMPLATES + "py", "value": template.SerializeToString()},
        {"key": keys.PREFETCHES + "cpu-0", "value": fetched.SerializeToString()},
        {"key": keys.UNUSED + "py.template.1", "value": b"9999999999.0"},
    ]
    client.import_store(records={"format": 2, "namespace": "default", "records": records})
    client.apply_template(template={"template_id": "deleted", "spec": {"image": "python"}})
    client.delete_template(template_id="deleted")


def _add_enrollments(client, thunder):
    client.register_worker(gpu_worker("gpu-0", pool="gpu"))
    enroll_node(client, thunder, "m1", "gpu")
    for sandbox_id in ("training", "ended"):
        enroll(client, thunder, sandbox_id, "gpu-0")
    thunder.fail("*", status=500, times=None)
    client.release(sandbox_id="ended")
    eventually(lambda: pending_revocations(client)[0].last_error)


def _add_usage(client):
    """Import a span of the usage history, since the server's next pass is an hour away."""
    span = UsageSpan(meter_id="0" * 32, start_time=4e9, end_time=4e9 + 60, gpu_count=2)
    span.MergeFrom(UsageSpan(pool="gpu", gpu_type="l40s", metadata={"team": "vision"}))
    stored = {"key": usage_history.key_of(span), "value": span.SerializeToString()}
    client.import_store(records={"format": 2, "namespace": "default", "records": [stored]})


def _add_tenant(client):
    """Add a namespace with a token whose secret is fixed, and plainly not a real one."""
    client.register_worker(worker("theirs"))
    token = client.issue_token(role=pb.ROLE_VIEWER).token
    client.revoke_token(token_id=token.token_id)
    token.token_id = (digest := tokens.digest(TENANT_TOKEN)).hex()[:16]
    record = TokenRecord(token=token, secret_digest=digest).SerializeToString()
    stored = {"key": f"tokens/{TENANT}/{token.token_id}", "value": record}
    client.import_store(records={"format": 1, "records": [stored]})
    # An export leaves a marker in the store.
    list(client.export_store())
