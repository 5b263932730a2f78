"""Finds violations in a history with real workers. It is pure, and shares no product code.

Only the machine's processes show whether a launch runs. The API shows what was promised.
"""

from dataclasses import dataclass
from itertools import combinations
from math import inf

from tests.chaos.checker import Violation


@dataclass
class Launch:
    launch_id: str
    sandbox_id: str
    requested_by: float
    """The latest time at which the launch can have been requested."""
    requested_after: float = -inf
    """The earliest time at which the launch can have been requested."""
    running_by: float = inf
    """When a CreateSandbox first reported the launch as running."""
    last_seen: float = -inf

    def is_older_than(self, other):
        return self.requested_by < other.requested_after

    def __str__(self):
        return f"launch {self.launch_id} of {self.sandbox_id}"


def check(history):
    launches = launches_in(history)
    violations = [*_confirmed_stops(history, launches), *_lost_launches(history, launches)]
    for event in history.named("settled"):
        violations += overdue(history, event.start, event["launches"])
    findings = {
        "work-lost": _lost_marks(history),
        "unrestorable": _unrestorable(history),
        "lost-write": [*_missing_snapshots(history), *_undeleted_snapshots(history)],
        "leaked-files": _leaked_files(history),
    }
    return violations + [
        Violation(kind, detail) for kind, details in findings.items() for detail in details
    ]


def launches_in(history):
    launches, creates = {}, history.group_by("sandbox_id", "create_sandbox")
    for event in history.succeeded("processes", "create_sandbox"):
        if event.name == "processes":
            for names in event["launches"].items():
                launches.setdefault(names[0], Launch(*names, event.end)).last_seen = event.start
            continue
        sandbox = event.response["sandbox"]
        names = sandbox["launch_id"], sandbox["sandbox_id"]
        launch = launches.setdefault(names[0], Launch(*names, event.end))
        if launch.running_by == inf and sandbox["state"] == "SANDBOX_STATE_RUNNING":
            # The response may describe a launch that an earlier attempt created.
            attempts = (call for call in creates[launch.sandbox_id] if call.is_unknown)
            same = [call for call in attempts if call["request_id"] == event["request_id"]]
            launch.requested_after = min(call.start for call in (event, *same))
            launch.running_by = event.end
    return launches


def overdue(history, since, running):
    """Return the violations among the `running` launches, if all workers were up since `since`."""
    launches, stops = launches_in(history), history.group_by("sandbox_id", "stop_sandbox")
    losses = [loss for loss in history.named("loss") if loss.start < since]
    violations, unstopped = [], []
    live = [launches[launch_id] for launch_id in running]
    for launch in (launch for launch in live if launch.requested_by < since):
        if any(
            stop.is_stop_stored
            and launch.requested_by < stop.start
            and stop.end < since
            and not any(_can_undo(loss, stop) for loss in losses)
            for stop in stops.get(launch.sandbox_id, ())
        ):
            violations.append(Violation("stopped-runs", f"{launch} ran on after {since:.2f}"))
        else:
            unstopped.append(launch)
    return violations + [
        Violation("duplicate-left", f"{one} ran on beside {other} after {since:.2f}")
        for one, other in combinations(unstopped, 2)
        if one.sandbox_id == other.sandbox_id
    ]


def _can_undo(loss, write):
    return loss["since"] < write.end and write.start < loss.end


def _confirmed_stops(history, launches):
    """Yield launches that ran after StopSandbox reported their end. No loss excuses that."""
    for stop in history.succeeded("stop_sandbox"):
        sandbox = stop.response.get("sandbox", {})
        launch = launches.get(sandbox.get("launch_id"))
        if launch and sandbox["state"] == "SANDBOX_STATE_STOPPED" and launch.last_seen > stop.end:
            yield Violation("stopped-runs", f"{launch} ran after its end at {stop.end:.2f}")


def _lost_launches(history, launches):
    """Yield launches that ended without a stop, a snapshot or a later launch."""
    polls, saved = history.named("processes"), _saved_snapshots(history)
    calls = history.group_by("sandbox_id", "stop_sandbox", "checkpoint_sandbox")

    def could_end(call, launch):
        if call.name == "stop_sandbox":
            return call.end > launch.requested_after or not call.is_stop_stored
        ends = not call.fields.get("leave_running") and call["snapshot_id"] in saved
        return ends and (call.end > launch.requested_after or call.is_unknown)

    for launch in launches.values():
        alive_at = max(launch.running_by, launch.last_seen)
        gone_by = next((poll.end for poll in polls if poll.start > alive_at), None)
        if gone_by is None or any(
            call.start < gone_by and could_end(call, launch)
            for call in calls.get(launch.sandbox_id, ())
        ):
            continue
        same_id = (other for other in launches.values() if other.sandbox_id == launch.sandbox_id)
        rivals = [
            other for other in same_id if other is not launch and other.requested_by <= gone_by
        ]
        if not all(other.is_older_than(launch) for other in rivals):
            continue
        if winner := next((other for other in rivals if other.last_seen > launch.running_by), None):
            yield Violation(
                "newer-lost", f"{launch} ended by {gone_by:.2f}, for the older {winner}"
            )
        else:
            yield Violation(
                "work-lost", f"{launch} ended by {gone_by:.2f}, without a stop or a snapshot"
            )


def _saved_snapshots(history):
    """Return the snapshots that are known to have been in the catalogue."""
    listed = (name for event in history.named("catalogue") for name in event["snapshot_ids"])
    return {*listed, *(event["snapshot_id"] for event in history.succeeded("checkpoint_sandbox"))}


def _lost_marks(history):
    for survivor in history.named("survivor"):
        mark, marks = survivor["mark"], survivor["marks"]
        if marks is None or mark not in (None, *marks):
            yield f"{survivor['sandbox_id']} should have had {mark}, and had {marks}"


def _unrestorable(history):
    checkpoints = history.group_by("snapshot_id", "checkpoint_sandbox")
    marks = history.group_by("sandbox_id", "mark")
    for audit in history.named("restores"):
        name = audit["snapshot_id"]
        attempts = checkpoints.get(name, ())
        # Once an attempt has succeeded, the memory of a failed attempt must not be restored.
        failures_count = not any(event.outcome == "OK" for event in attempts)
        possible = [call for call in attempts if failures_count or call.response or call.is_unknown]
        written = marks.get(possible[0]["sandbox_id"], ()) if possible else ()
        wanted = {event["mark"] for event in written if event.end < possible[0].start}
        if not audit["results"]:
            yield f"{name} had no candidate"
        for result in audit["results"]:
            if result["marks"] is None:
                yield f"{name} did not run on {result['worker_id']}: {result['error']}"
            elif missing := wanted - set(result["marks"]):
                yield f"{name} came back on {result['worker_id']} without {sorted(missing)}"


def _missing_snapshots(history):
    """Yield snapshots that a listing lacks. Each follows a reindex, so no loss excuses that."""
    deletes = history.group_by("snapshot_id", "delete_snapshot")
    for listing in history.named("catalogue"):
        for call in history.succeeded("checkpoint_sandbox"):
            name = call["snapshot_id"]
            is_deleted = any(delete.start < listing.end for delete in deletes.get(name, ()))
            if call.end < listing.start and not is_deleted and name not in listing["snapshot_ids"]:
                yield f"the catalogue at {listing.start:.2f} lacked {name}"


def _undeleted_snapshots(history):
    """Yield deleted snapshots that returned. A loss excuses that only if their files remained."""
    losses = history.named("loss")
    for call in history.succeeded("delete_snapshot"):
        name = call["snapshot_id"]
        undoing = (loss for loss in losses if _can_undo(loss, call) and name in loss["stored"])
        kept_until = min((loss.start for loss in undoing), default=inf)
        for listing in history.named("catalogue") if call.response.get("deleted") else ():
            if call.end < listing.start < kept_until and name in listing["snapshot_ids"]:
                yield f"the catalogue at {listing.start:.2f} had the deleted {name}"


def _leaked_files(history):
    for audit in history.named("files"):
        for name in sorted(set(audit["stored"]) - set(audit["catalogued"])):
            yield f"{name} had files at {audit.end:.2f}, and was not in the catalogue"
