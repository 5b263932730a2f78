"""A viewer cannot read commands or programs' output, through any RPC or the status page."""

import pytest

from rewarm import v1 as pb
from rewarm._values.text import snake_case
from rewarm_server.rpc import redaction
from rewarm_server.rpc.rules import RULES
from rewarm_server.sandboxes.launch_plan import LaunchFailure, LaunchPlan
from rewarm_server.web.pages import PAGES
from tests.support.builders import runtime, worker

SECRET = "hunter2"
QUERY = {"runtime": runtime()}
REQUESTS = {
    "GetWorker": {"worker_id": "sick"},
    "GetMachine": {"machine_id": "m"},
    "GetSandbox": {"sandbox_id": "box"},
    "GetSnapshot": {"snapshot_id": "s"},
    "GetTemplate": {"template_id": "py"},
    "GetPool": {"name": "default"},
    "ListSandboxes": {"include_ended": True},
    "FindRestoreCandidates": QUERY,
    "BatchFindRestoreCandidates": {"requests": [QUERY]},
    "PlanChange": {"remove_worker_ids": ["other"]},
}
QUERIES = {"worker": "id=sick", "sandbox": "id=box", "plan": "worker=other"}
# These RPCs need Thunder, or return only runtimes.
SKIPPED = {"ListZones", "ListEnrollments", "GetGpuUsage", "GetRuntime", "FindNeededRuntimes"}


@pytest.fixture
def fleet_with_secrets(client):
    client.report_machine(
        machine_id="m",
        pool="default",
        unhealthy_reason=f"the health check exited with 1: {SECRET}",
        thunder_status=f"enrollment failed: {SECRET}",
    )
    client.register_worker(worker("sick", machine_id="m"))
    client.register_worker(worker("ill", unhealthy_reason=SECRET))
    client.create_snapshot(snapshot_id="s", runtime=runtime())
    spec = {"image": "python", "command": [SECRET], "on_restore": [SECRET]}
    client.apply_template(
        template={"template_id": "py", "spec": spec, "setup": [SECRET], "ready_command": [SECRET]}
    )
    running = {"sandbox_id": "box", "state": pb.SANDBOX_STATE_RUNNING, "command_line": SECRET}
    failed = {"sandbox_id": "bad", "state": pb.SANDBOX_STATE_FAILED, "state_reason": SECRET}
    stuck = {"sandbox_id": "old", "state": pb.SANDBOX_STATE_CHECKPOINTING, "state_reason": SECRET}
    report = {"report_sequence": 1, "sandboxes": [{"sandbox_id": "box"}, {"sandbox_id": "old"}]}
    client.register_worker(
        worker("other", runtime(build="other"), sandbox_details=[running, failed, stuck], **report)
    )
    client.reserve(sandbox_id="cold", snapshot_id="s", allow_cold_start=True)
    client.report_restore(
        sandbox_id="x", worker_id="other", outcome=pb.RESTORE_OUTCOME_FAILED, detail=SECRET
    )


def rpcs_with_secret(server, token):
    """Call every RPC that viewers may call, and return those whose response has the secret."""
    caller, responses = server.client(token=token), {}
    for rpc, rule in RULES.items():
        if pb.ROLE_VIEWER in rule.roles and rpc not in SKIPPED:
            response = getattr(caller, snake_case(rpc))(**REQUESTS.get(rpc, {}))
            responses[rpc] = str(next(response) if rpc.startswith("Watch") else response)
    for page in PAGES:
        response = server.get(f"/{page}?{QUERIES.get(page, '')}", auth=("", token))
        responses[page] = response.raise_for_status().text
    return {rpc for rpc, text in responses.items() if SECRET in text}


@pytest.mark.usefixtures("fleet_with_secrets")
def test_a_viewer_cannot_read_the_secrets_that_a_scheduler_can(server, client):
    assert rpcs_with_secret(server, client.issue_token(role=pb.ROLE_VIEWER).secret) == set()
    assert rpcs_with_secret(server, client.issue_token(role=pb.ROLE_SCHEDULER).secret) == {
        *("GetWorker", "ListWorkers", "WatchWorkers", "GetMachine", "ListMachines"),
        *("GetSandbox", "ListSandboxes", "FindRestoreCandidates", "BatchFindRestoreCandidates"),
        *("WatchSandboxes", "ListEvents", "GetTemplate", "ListTemplates"),
        *("overview", "workers", "worker", "sandboxes", "sandbox", "events"),
    }


def test_the_restore_error_in_a_cold_reason_is_redacted():
    failures = [LaunchFailure(pb.Sandbox(worker_id="w1"), ValueError(f"it died:\n{SECRET}"))]
    redaction.redact(
        sandbox := pb.Sandbox(cold_reason=LaunchPlan(None, None, failures).describe_failures())
    )
    assert sandbox.cold_reason == f'on worker "w1": {redaction.HIDDEN}'


def test_the_checkpoint_error_in_a_superseded_event_is_redacted():
    redaction.redact(event := pb.Event(detail=f"its work could not be saved: {SECRET}"))
    assert event.detail == f"its work could not be saved: {redaction.HIDDEN}"


def test_a_failed_resumes_error_stays_hidden_while_the_sandbox_is_stopped():
    sandbox = pb.Sandbox(state=pb.SANDBOX_STATE_STOPPING, state_reason=f"cannot resume: {SECRET}")
    redaction.redact(sandbox)
    assert sandbox.state_reason == redaction.HIDDEN
