"""Checks that a run with real workers did enough for a clean history to be meaningful."""

from collections import Counter

from tests.chaos.real.sandboxes import BALLAST_BYTES


def tally(history):
    """Return each required kind of event with its count and its minimum."""
    planned, faults = history.named("plan")[0]["faults"], history.group_by("kind", "fault")
    stops, checkpoints = history.named("stop_sandbox"), history.named("checkpoint_sandbox")
    interrupted = {event["snapshot_id"] for event in history.named("interrupted")}
    cut_off = [
        call for call in checkpoints if call["snapshot_id"] in interrupted and not call.response
    ]
    polls = (Counter(poll["launches"].values()) for poll in history.named("processes"))
    duplicated = {name for poll in polls for name, count in poll.items() if count > 1}
    pages = (call.response.get("events", ()) for call in history.succeeded("list_events"))
    saved = {event.get("snapshot_id") for page in pages for event in page} - {None}
    results = [result for audit in history.named("restores") for result in audit["results"]]
    counts = {
        "sandboxes started": (len(history.succeeded("create_sandbox")), 10),
        "checkpoints": (len(history.succeeded("checkpoint_sandbox")), 3),
        "deltas": (sum(map(_is_delta, history.succeeded("checkpoint_sandbox"))), 1),
        "checkpoints cut off": (len(cut_off), 1),
        "stops without their worker": (sum(map(_missed_its_worker, stops)), 2),
        "ids with two launches": (len(duplicated), 2),
        "superseded launches saved": (len(saved), 1),
        "restores on a candidate": (len(results), 6),
    }
    return counts | {kind: (len(faults.get(kind, ())), 1) for kind in (*planned, *faults)}


def _is_delta(checkpoint):
    snapshot = checkpoint.response["snapshot"]
    return int(snapshot["stored_bytes"]) < BALLAST_BYTES < int(snapshot["size_bytes"])


def _missed_its_worker(stop):
    if stop.response is None:
        return stop.is_stop_stored
    return stop.response.get("sandbox", {}).get("state") == "SANDBOX_STATE_LOST"
