"""Whether a run with real workers did enough for a clean history to mean anything."""

from collections import Counter


def tally(history):
    """For each thing that must have happened: how often it did, and the least that will do."""
    planned, faults = history.named("plan")[0]["faults"], history.by("kind", "fault")
    stops, checkpoints = history.named("stop_sandbox"), history.named("checkpoint_sandbox")
    struck = {each["snapshot_id"] for each in history.named("struck")}
    polls = (Counter(each["launches"].values()) for each in history.named("processes"))
    events = (it for each in history.done("list_events") for it in each.answer.get("events", ()))
    trials = [it for each in history.named("restores") for it in each["trials"]]
    counts = {
        "sandboxes started": (len(history.done("create_sandbox")), 10),
        "checkpoints": (len(history.done("checkpoint_sandbox")), 3),
        "checkpoints cut off": (
            sum(each["snapshot_id"] in struck and not each.answer for each in checkpoints),
            1,
        ),
        "stops without their worker": (sum(map(_missed_its_worker, stops)), 2),
        "ids with two launches": (len({it for each in polls for it in each if each[it] > 1}), 2),
        "superseded launches saved": (len({it.get("snapshot_id") for it in events} - {None}), 1),
        "restores on a candidate": (len(trials), 6),
    }
    return counts | {kind: (len(faults.get(kind, ())), 1) for kind in (*planned, *faults)}


def _missed_its_worker(stop):
    if stop.answer is None:
        return stop.is_taken
    return stop.answer.get("sandbox", {}).get("state") == "SANDBOX_STATE_LOST"
