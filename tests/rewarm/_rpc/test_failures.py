from structlog.testing import capture_logs

from rewarm._rpc import failures
from rewarm.errors import NotFound, Unavailable


def test_a_flood_of_one_failure_is_rate_limited_and_hides_no_other():
    failure_log, limit = failures.FailureLog(), failures.MAX_LINES_PER_SECOND
    with capture_logs() as lines:
        for _ in range(limit + 7):
            failure_log.record("Heartbeat", Unavailable("STORE_UNAVAILABLE", "away"), now=1.1)
        failure_log.record("Heartbeat", NotFound("WORKER_NOT_FOUND", "unknown"), now=1.9)
        failure_log.record("Heartbeat", Unavailable("STORE_UNAVAILABLE", "away"), now=2.0)
    logged = [
        (line["code"], line.get("skipped_before")) for line in lines if line["log_level"] == "info"
    ]
    assert logged == [*[("UNAVAILABLE", None)] * limit, ("NOT_FOUND", None), ("UNAVAILABLE", 7)]
