"""What a history with real workers must never show. Pure, and it shares no rule with the product.

Whether a launch runs is judged by the machine's processes. The API only says what was promised.
"""

from dataclasses import dataclass
from itertools import combinations
from math import inf

from tests.chaos.checker import Violation


@dataclass
class Launch:
    launch_id: str
    sandbox_id: str
    asked_by: float
    """It had certainly been asked for by then."""
    asked_after: float = -inf
    """It had certainly not been asked for before."""
    running_by: float = inf
    """When a CreateSandbox said that it runs."""
    last_seen: float = -inf

    def is_older_than(self, other):
        return self.asked_by < other.asked_after

    def __str__(self):
        return f"launch {self.launch_id} of {self.sandbox_id}"


def check(history):
    launches = launches_in(history)
    found = [*_confirmed_stops(history, launches), *_lost_launches(history, launches)]
    for calm in history.named("calm"):
        found += overdue(history, calm.start, calm["launches"])
    findings = {
        "work-lost": _lost_marks(history),
        "unrestorable": _unrestorable(history),
        "lost-write": [*_missing_snapshots(history), *_undeleted_snapshots(history)],
        "leaked-files": _leaked_files(history),
    }
    return found + [Violation(kind, it) for kind, details in findings.items() for it in details]


def launches_in(history):
    launches, creates = {}, history.by("sandbox_id", "create_sandbox")
    for event in history.done("processes", "create_sandbox"):
        if event.name == "processes":
            for names in event["launches"].items():
                launches.setdefault(names[0], Launch(*names, event.end)).last_seen = event.start
            continue
        sandbox = event.answer["sandbox"]
        names = sandbox["launch_id"], sandbox["sandbox_id"]
        launch = launches.setdefault(names[0], Launch(*names, event.end))
        if launch.running_by == inf and sandbox["state"] == "SANDBOX_STATE_RUNNING":
            # The answer may be about the launch that an earlier attempt has made.
            attempts = (each for each in creates[launch.sandbox_id] if each.is_unknown)
            same = [each for each in attempts if each["request_id"] == event["request_id"]]
            launch.asked_after = min(each.start for each in (event, *same))
            launch.running_by = event.end
    return launches


def overdue(history, since, running):
    """What is wrong with these launches still running, if every worker has been up since then."""
    launches, stops = launches_in(history), history.by("sandbox_id", "stop_sandbox")
    losses = [each for each in history.named("loss") if each.start < since]
    found, unstopped = [], []
    for launch in (launches[each] for each in running if launches[each].asked_by < since):
        if any(
            stop.is_taken
            and launch.asked_by < stop.start
            and stop.end < since
            and not any(_can_undo(loss, stop) for loss in losses)
            for stop in stops.get(launch.sandbox_id, ())
        ):
            found.append(Violation("stopped-runs", f"{launch} ran on after {since:.2f}"))
        else:
            unstopped.append(launch)
    return found + [
        Violation("duplicate-left", f"{one} ran on beside {other} after {since:.2f}")
        for one, other in combinations(unstopped, 2)
        if one.sandbox_id == other.sandbox_id
    ]


def _can_undo(loss, write):
    return loss["since"] < write.end and write.start < loss.end


def _confirmed_stops(history, launches):
    """No loss excuses a launch that runs after a StopSandbox has said that it has ended."""
    for stop in history.done("stop_sandbox"):
        sandbox = stop.answer.get("sandbox", {})
        launch = launches.get(sandbox.get("launch_id"))
        if launch and sandbox["state"] == "SANDBOX_STATE_STOPPED" and launch.last_seen > stop.end:
            yield Violation("stopped-runs", f"{launch} ran after its end at {stop.end:.2f}")


def _lost_launches(history, launches):
    """A launch runs until it is stopped, saved in a snapshot, or followed by a later launch."""
    polls, saved = history.named("processes"), _saved(history)
    calls = history.by("sandbox_id", "stop_sandbox", "checkpoint_sandbox")

    def could_end(call, launch):
        if call.name == "stop_sandbox":
            return call.end > launch.asked_after or not call.is_taken
        ends = not call.facts.get("leave_running") and call["snapshot_id"] in saved
        return ends and (call.end > launch.asked_after or call.is_unknown)

    for launch in launches.values():
        alive_at = max(launch.running_by, launch.last_seen)
        gone_by = next((each.end for each in polls if each.start > alive_at), None)
        if gone_by is None or any(
            call.start < gone_by and could_end(call, launch)
            for call in calls.get(launch.sandbox_id, ())
        ):
            continue
        same_id = (each for each in launches.values() if each.sandbox_id == launch.sandbox_id)
        rivals = [each for each in same_id if each is not launch and each.asked_by <= gone_by]
        if not all(each.is_older_than(launch) for each in rivals):
            continue
        if winner := next((each for each in rivals if each.last_seen > launch.running_by), None):
            yield Violation(
                "newer-lost", f"{launch} ended by {gone_by:.2f}, for the older {winner}"
            )
        else:
            yield Violation("work-lost", f"{launch} ended by {gone_by:.2f}, unasked and unsaved")


def _saved(history):
    """The snapshots that are known to have been in the catalogue."""
    listed = (name for each in history.named("catalogue") for name in each["snapshot_ids"])
    return {*listed, *(each["snapshot_id"] for each in history.done("checkpoint_sandbox"))}


def _lost_marks(history):
    for each in history.named("survivor"):
        if each["marks"] is None or each["mark"] not in (None, *each["marks"]):
            yield f"{each['sandbox_id']} should have had {each['mark']}, and had {each['marks']}"


def _unrestorable(history):
    checkpoints = history.by("snapshot_id", "checkpoint_sandbox")
    marks = history.by("sandbox_id", "mark")
    for audit in history.named("restores"):
        name = audit["snapshot_id"]
        attempts = checkpoints.get(name, ())
        # Once one has succeeded, the memory of an attempt that failed must not come back.
        failures_count = not any(each.outcome == "OK" for each in attempts)
        possible = [it for it in attempts if failures_count or it.answer or it.is_unknown]
        written = marks.get(possible[0]["sandbox_id"], ()) if possible else ()
        wanted = {each["mark"] for each in written if each.end < possible[0].start}
        if not audit["trials"]:
            yield f"{name} had no candidate"
        for trial in audit["trials"]:
            if trial["marks"] is None:
                yield f"{name} did not run on {trial['worker_id']}: {trial['error']}"
            elif missing := wanted - set(trial["marks"]):
                yield f"{name} came back on {trial['worker_id']} without {sorted(missing)}"


def _missing_snapshots(history):
    """Each listing follows a reindex, so no loss excuses a snapshot that it lacks."""
    deletes = history.by("snapshot_id", "delete_snapshot")
    for listing in history.named("catalogue"):
        for call in history.done("checkpoint_sandbox"):
            name = call["snapshot_id"]
            is_deleted = any(each.start < listing.end for each in deletes.get(name, ()))
            if call.end < listing.start and not is_deleted and name not in listing["snapshot_ids"]:
                yield f"the catalogue at {listing.start:.2f} lacked {name}"


def _undeleted_snapshots(history):
    """A loss may undo a deletion only while no worker has carried it out."""
    losses = history.named("loss")
    for call in history.done("delete_snapshot"):
        name = call["snapshot_id"]
        undoing = (each for each in losses if _can_undo(each, call) and name in each["stored"])
        kept_until = min((each.start for each in undoing), default=inf)
        for listing in history.named("catalogue") if call.answer.get("deleted") else ():
            if call.end < listing.start < kept_until and name in listing["snapshot_ids"]:
                yield f"the catalogue at {listing.start:.2f} had the deleted {name}"


def _leaked_files(history):
    for audit in history.named("files"):
        for name in sorted(set(audit["stored"]) - set(audit["catalogued"])):
            yield f"{name} had files at {audit.end:.2f}, and was not in the catalogue"
