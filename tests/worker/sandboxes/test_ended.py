"""What a worker keeps of the sandboxes that have ended."""

from rewarm._values.sandboxes import MAX_RETAINED
from tests.support.builders import status_of
from tests.support.processes import eventually


def test_a_worker_keeps_the_last_ended_sandboxes_and_little_else(new_worker, create, tmp_path):
    worker = new_worker()
    before = worker.resident_bytes
    for number in range(MAX_RETAINED + 20):
        failing = status_of(create, f"box-{number}", rootfs=f"{tmp_path}/absent")
        assert failing == "FAILED_PRECONDITION"
    assert worker.resident_bytes - before < 100 * 2**20
    eventually(lambda: len(list(worker.worker_dir.glob("sandboxes/*"))) == MAX_RETAINED)
    kept = {record["sandbox"]["sandbox_id"] for record in worker.records().values()}
    assert kept == {f"box-{number + 20}" for number in range(MAX_RETAINED)}
