"""A viewer reads no command and no program's output, through any RPC or the status page."""

import pytest

from rewarm import v1 as pb
from rewarm._values.text import snake_case
from rewarm_server.rpc import redaction
from rewarm_server.rpc.rules import RULES
from rewarm_server.sandboxes.launch_plan import LaunchFailure, LaunchPlan
from tests.support.builders import runtime, worker

SECRET = "hunter2"
QUERY = {"runtime": runtime()}
REQUESTS = {
    "GetWorker": {"worker_id": "sick"},
    "GetMachine": {"machine_id": "m"},
    "GetSandbox": {"sandbox_id": "box"},
    "GetSnapshot": {"snapshot_id": "s"},
    "GetPool": {"name": "default"},
    "ListSandboxes": {"include_ended": True},
    "FindRestoreCandidates": QUERY,
    "BatchFindRestoreCandidates": {"requests": [QUERY]},
    "PlanChange": {"remove_worker_ids": ["other"]},
}
# These need Thunder, or answer only with runtimes.
UNASKED = {"ListZones", "ListEnrollments", "GetRuntime", "FindNeededRuntimes"}


@pytest.fixture
def scene(client):
    client.report_machine(
        machine_id="m",
        pool="default",
        unhealthy_reason=f"the health check exited with 1: {SECRET}",
        thunder_status=f"enrollment failed: {SECRET}",
    )
    client.register_worker(worker("sick", machine_id="m"))
    client.register_worker(worker("ill", unhealthy_reason=SECRET))
    client.create_snapshot(snapshot_id="s", runtime=runtime())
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


def telling(server, token):
    """Find the RPCs that viewers may call, and whose answers to this token have the secret."""
    caller, answers = server.client(token=token), {}
    for rpc, rule in RULES.items():
        if pb.ROLE_VIEWER in rule.roles and rpc not in UNASKED:
            answer = getattr(caller, snake_case(rpc))(**REQUESTS.get(rpc, {}))
            answers[rpc] = str(next(answer) if rpc.startswith("Watch") else answer)
    answers["page"] = server.get(auth=("", token)).raise_for_status().text
    return {rpc for rpc, text in answers.items() if SECRET in text}


@pytest.mark.usefixtures("scene")
def test_a_viewer_reads_none_of_what_a_scheduler_does(server, client):
    assert telling(server, client.issue_token(role=pb.ROLE_VIEWER).secret) == set()
    assert telling(server, client.issue_token(role=pb.ROLE_SCHEDULER).secret) == {
        *("GetWorker", "ListWorkers", "WatchWorkers", "GetMachine", "ListMachines"),
        *("GetSandbox", "ListSandboxes", "FindRestoreCandidates", "BatchFindRestoreCandidates"),
        *("ListEvents", "page"),
    }


def test_the_reason_for_a_cold_start_loses_the_error_of_a_restore():
    failures = [LaunchFailure(pb.Sandbox(worker_id="w1"), ValueError(f"it died:\n{SECRET}"))]
    redaction.redact(
        sandbox := pb.Sandbox(cold_reason=LaunchPlan(None, None, failures).describe_failures())
    )
    assert sandbox.cold_reason == f'on worker "w1": {redaction.HIDDEN}'


def test_the_event_of_a_superseded_launch_loses_the_error_of_its_checkpoint():
    redaction.redact(event := pb.Event(detail=f"its work could not be saved: {SECRET}"))
    assert event.detail == f"its work could not be saved: {redaction.HIDDEN}"
