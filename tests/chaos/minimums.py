"""Checks that a run did enough for a clean history to be meaningful."""

from tests.chaos import checker


def tally(history):
    """Return each required kind of event with its count and its minimum."""
    planned, faults = history.named("plan")[0]["faults"], history.group_by("kind", "fault")
    reserves, losses = history.named("reserve"), len(history.named("loss"))
    repeats = history.group_by("sandbox_id", "reserve").values()
    queries = history.succeeded("find_restore_candidates")
    refusals = [call for call in reserves if call.outcome == "RESOURCE_EXHAUSTED"]
    grants = (sum(bool(call.response) for call in calls) for calls in repeats)
    counts = {
        "queries with candidates": (sum("candidates" in event.response for event in queries), 10),
        "snapshots": (len(history.succeeded("create_snapshot")), 20),
        "reservations": (len(history.succeeded("reserve")), 20),
        "refusals for capacity": (len(refusals), 3),
        "ids granted twice": (sum(count > 1 for count in grants), 2),
        "enrollments": (len(history.named("redeemed")), 10),
        "unknown outcomes": (sum(event.is_unknown for event in history), 5),
        "audits": (len(history.named("thunder")), 1),
    }
    if "flush" in planned:
        duplicates = checker.on_two_workers(checker.runs_in(history))
        full = [event for event in history.named("refusal") if event["reason"] == "HOST_FULL"]
        counts["sandboxes on two workers"] = len(duplicates), max(2, 2 * losses)
        counts["launches refused by a full worker"] = len(full), max(1, losses)
    return counts | {kind: (len(faults.get(kind, ())), 1) for kind in planned}


def shortfalls(counts):
    return [
        checker.Violation("too-little", f"{count} {what}, and {minimum} are needed")
        for what, (count, minimum) in counts.items()
        if count < minimum
    ]
