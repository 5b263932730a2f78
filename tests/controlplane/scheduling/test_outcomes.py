"""ReportRestore, and its effect on a worker's rank."""

from rewarm import v1 as pb
from tests.support.builders import runtime, sandbox, status_of, worker


def test_a_worker_whose_restores_keep_failing_ranks_last_until_one_succeeds(client):
    def first():
        return client.find_restore_candidates(snapshot_id="s").candidates[0].worker_id

    def restore(sandbox_id, result):
        client.reserve(sandbox_id=sandbox_id, snapshot_id="s", worker_id="holder")
        for _ in range(2):
            client.report_restore(sandbox_id=sandbox_id, outcome=result, detail="exit 128")

    client.register_worker(worker("holder"))
    client.register_worker(worker("other"))
    client.create_snapshot(snapshot_id="s", worker_id="holder")
    ranks = []
    for sandbox_id in "abc":
        restore(sandbox_id, pb.RESTORE_OUTCOME_FAILED)
        ranks.append(first())
    assert ranks == ["holder", "holder", "other"]
    assert [event.detail for event in client.iter_events()] == ["exit 128"] * 3
    restore("d", pb.RESTORE_OUTCOME_SUCCEEDED)
    assert first() == "holder"


def test_a_failure_counts_once_even_after_the_worker_has_dropped_the_sandbox(client):
    client.register_worker(worker())
    client.reserve(sandbox_id="box", runtime=runtime())
    client.heartbeat(worker_id="w1", report_sequence=1, sandboxes=[sandbox("box")])
    client.heartbeat(worker_id="w1", report_sequence=2)
    failed = {"sandbox_id": "box", "outcome": pb.RESTORE_OUTCOME_FAILED}
    assert status_of(client.report_restore, **failed) == "NOT_FOUND"
    for _ in range(2):
        client.report_restore(worker_id="w1", **failed)
    assert [event.kind for event in client.iter_events()] == [pb.EVENT_KIND_RESTORE_FAILED]
