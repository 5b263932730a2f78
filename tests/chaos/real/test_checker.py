"""Histories that the checker must accept, each next to a similar one that it must reject."""

import pytest

from tests.chaos.history import Event, History
from tests.chaos.real import checker

UNKNOWN, REFUSED = "DEADLINE_EXCEEDED", "FAILED_PRECONDITION"


def action(name, at, **fields):
    return Event(name, at, at + 0.1, fields)


def call(name, at, outcome, response, took=1, **fields):
    fields = {"sandbox_id": "box", "snapshot_id": "s"} | fields
    return Event(name, at, at + took, fields, outcome, response if outcome == "OK" else None)


def sandbox_response(launch_id, state):
    sandbox = {"sandbox_id": "box", "launch_id": launch_id, "state": f"SANDBOX_STATE_{state}"}
    return {"sandbox": sandbox}


def create(at, launch_id, outcome="OK", took=1):
    response = sandbox_response(launch_id, "RUNNING")
    return call("create_sandbox", at, outcome, response, took, request_id=launch_id)


def stop(at, state="LOST", outcome="OK", reason=""):
    event = call("stop_sandbox", at, outcome, sandbox_response("a", state))
    event.reason = reason
    return event


def checkpoint(at, outcome="OK", **fields):
    return call("checkpoint_sandbox", at, outcome, {"snapshot": {}}, **fields)


def delete(at):
    return call("delete_snapshot", at, "OK", {"deleted": True})


def running(at, launch_ids):
    """Return a poll of the processes, at a time when everything should have settled."""
    launches = dict.fromkeys(launch_ids, "box")
    return [action("processes", at, launches=launches), action("settled", at, launches=launches)]


def loss(at, since=0, stored=()):
    return action("loss", at, since=since, stored=stored)


def catalogue(at, *snapshot_ids):
    return action("catalogue", at, snapshot_ids=snapshot_ids)


def mark(at, text):
    return action("mark", at, sandbox_id="box", mark=text)


def restores(*marks):
    results = [{"worker_id": "w1", "error": "", "marks": found} for found in marks]
    return action("restores", 20, snapshot_id="s", results=results)


A, B = create(0, "a"), create(4, "b")
ONLY_A, ONLY_B, NONE = running(9, "a"), running(9, "b"), running(9, "")
UNREACHABLE = stop(2, outcome="UNAVAILABLE", reason="WORKER_UNREACHABLE")
CASES = {
    "stopped, and runs": ([A, stop(2), *ONLY_A], "stopped-runs"),
    "stopped, and gone": ([A, stop(2), *NONE], None),
    "a stop that missed its worker counts": ([A, UNREACHABLE, *ONLY_A], "stopped-runs"),
    "an unknown stop may fail": ([A, stop(2, outcome=UNKNOWN), *ONLY_A], None),
    "a loss may undo a stop": ([A, stop(2), loss(5), *ONLY_A], None),
    "a loss cannot undo a confirmed stop": (
        [A, stop(2, "STOPPED"), loss(5), *ONLY_A],
        "stopped-runs",
    ),
    "a loss cannot undo a stop that its backup had": (
        [A, stop(2), loss(5, since=4), *ONLY_A],
        "stopped-runs",
    ),
    "a loss cannot undo a later stop": ([A, loss(1), stop(2), *ONLY_A], "stopped-runs"),
    "an id is free after its stop": ([A, stop(2), B, *ONLY_B], None),
    "an earlier stop excuses no end": ([A, UNREACHABLE, B, *NONE], "work-lost"),
    "an unknown stop may come late": ([A, stop(2, outcome=UNKNOWN), B, *NONE], None),
    "the newer stays": ([A, B, *ONLY_B], None),
    "the older stays": ([A, B, *ONLY_A], "newer-lost"),
    "either may be newer": ([B, create(0, "a", took=6), *ONLY_A], None),
    "an unknown attempt may be older": ([create(0, "b", UNKNOWN), A, B, *ONLY_A], None),
    "both stay": ([A, B, *running(9, "ab")], "duplicate-left"),
    "gone without a stop": ([A, *NONE], "work-lost"),
    "gone into a snapshot": ([A, checkpoint(2), *NONE], None),
    "gone though left running": ([A, checkpoint(2, leave_running=True), *NONE], "work-lost"),
    "gone into no snapshot": ([A, checkpoint(2, UNKNOWN), *NONE, catalogue(10)], "work-lost"),
    "gone into a late snapshot": ([A, checkpoint(2, UNKNOWN), *NONE, catalogue(10, "s")], None),
    "a write is missing": (
        [action("survivor", 0, sandbox_id="b", mark="m", marks=[])],
        "work-lost",
    ),
    "restores everywhere": ([mark(0, "m"), checkpoint(1), restores(["m"], ["m"])], None),
    "fails on one": ([mark(0, "m"), checkpoint(1), restores(["m"], None)], "unrestorable"),
    "has no candidate": ([restores()], "unrestorable"),
    "a failed attempt's memory": (
        [checkpoint(0, REFUSED), mark(2, "m"), checkpoint(3), restores([])],
        "unrestorable",
    ),
    "an unknown attempt's memory": (
        [checkpoint(0, UNKNOWN), mark(2, "m"), checkpoint(3), restores([])],
        None,
    ),
    "missing after a reindex": ([checkpoint(0), loss(2), catalogue(5)], "lost-write"),
    "back after its delete": ([delete(0), catalogue(5, "s")], "lost-write"),
    "a loss may undo a delete": ([delete(0), loss(2, stored=["s"]), catalogue(5, "s")], None),
    "a loss cannot undo a completed delete": (
        [delete(0), loss(2), catalogue(5, "s")],
        "lost-write",
    ),
    "files without an entry": ([action("files", 0, stored=["s"], catalogued=[])], "leaked-files"),
}


@pytest.mark.parametrize(("events", "expected"), CASES.values(), ids=CASES)
def test_only_certain_violations_are_reported(events, expected):
    assert {violation.kind for violation in checker.check(History(events))} == {expected} - {None}
