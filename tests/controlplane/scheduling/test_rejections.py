"""Which rejected workers came closest to fitting."""

from rewarm import v1 as pb
from rewarm_server.scheduling import rejections


def test_the_summary_begins_with_the_reasons_that_are_checked_last():
    reasons = pb.RejectionReason.values()
    entries = [pb.Rejection(reason=reason, worker_count=1, detail="why") for reason in reasons]
    entries.pop(reasons.index(pb.REJECTION_REASON_EMPTY_FLEET))
    assert rejections.summarise(entries) == (
        "1 worker (no-room): why; 1 worker (excluded): why; 1 worker (no-variant): why; and more"
    )
