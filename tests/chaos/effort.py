"""Whether a run did enough for a clean history to mean anything."""

from tests.chaos import checker


def tally(history):
    """For each thing that must have happened: how often it did, and the least that will do."""
    planned, faults = history.named("plan")[0]["faults"], history.by("kind", "fault")
    reserves, losses = history.named("reserve"), len(history.named("loss"))
    repeats = history.by("sandbox_id", "reserve").values()
    queries = history.done("find_restore_candidates")
    counts = {
        "queries with candidates": (sum("candidates" in each.answer for each in queries), 10),
        "snapshots": (len(history.done("create_snapshot")), 20),
        "reservations": (len(history.done("reserve")), 20),
        "refusals for room": (sum(each.outcome == "RESOURCE_EXHAUSTED" for each in reserves), 3),
        "ids granted twice": (sum(sum(bool(it.answer) for it in each) > 1 for each in repeats), 2),
        "enrollments": (len(history.named("redeemed")), 10),
        "unknown outcomes": (sum(each.is_unknown for each in history), 5),
        "audits": (len(history.named("thunder")), 1),
    }
    if "flush" in planned:
        twins = checker.on_two_workers(checker.runs_in(history))
        full = [each for each in history.named("refusal") if each["reason"] == "HOST_FULL"]
        counts["sandboxes on two workers"] = len(twins), max(2, 2 * losses)
        counts["launches refused by a full worker"] = len(full), max(1, losses)
    return counts | {kind: (len(faults.get(kind, ())), 1) for kind in planned}


def shortfalls(tallied):
    return [
        checker.Violation("too-little", f"{count} {what}, and {least} are needed")
        for what, (count, least) in tallied.items()
        if count < least
    ]
