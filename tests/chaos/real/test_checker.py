"""What the checker must excuse, beside the nearest history that it must not."""

import pytest

from tests.chaos.history import Event, History
from tests.chaos.real import checker

UNKNOWN, REFUSED = "DEADLINE_EXCEEDED", "FAILED_PRECONDITION"


def note(name, at, **facts):
    return Event(name, at, at + 0.1, facts)


def call(name, at, outcome, answer, took=1, **facts):
    facts = {"sandbox_id": "box", "snapshot_id": "s"} | facts
    return Event(name, at, at + took, facts, outcome, answer if outcome == "OK" else None)


def shown(launch_id, state):
    sandbox = {"sandbox_id": "box", "launch_id": launch_id, "state": f"SANDBOX_STATE_{state}"}
    return {"sandbox": sandbox}


def create(at, launch_id, outcome="OK", took=1):
    answer = shown(launch_id, "RUNNING")
    return call("create_sandbox", at, outcome, answer, took, request_id=launch_id)


def stop(at, state="LOST", outcome="OK", reason=""):
    event = call("stop_sandbox", at, outcome, shown("a", state))
    event.reason = reason
    return event


def checkpoint(at, outcome="OK", **facts):
    return call("checkpoint_sandbox", at, outcome, {"snapshot": {}}, **facts)


def delete(at):
    return call("delete_snapshot", at, "OK", {"deleted": True})


def running(at, launch_ids):
    """A poll of the processes, at a time when all should have settled."""
    launches = dict.fromkeys(launch_ids, "box")
    return [note("processes", at, launches=launches), note("calm", at, launches=launches)]


def loss(at, since=0, stored=()):
    return note("loss", at, since=since, stored=stored)


def catalogue(at, *snapshot_ids):
    return note("catalogue", at, snapshot_ids=snapshot_ids)


def mark(at, text):
    return note("mark", at, sandbox_id="box", mark=text)


def restores(*marks):
    trials = [{"worker_id": "w1", "error": "", "marks": each} for each in marks]
    return note("restores", 20, snapshot_id="s", trials=trials)


A, B = create(0, "a"), create(4, "b")
ONLY_A, ONLY_B, NONE = running(9, "a"), running(9, "b"), running(9, "")
UNREACHABLE = stop(2, outcome="UNAVAILABLE", reason="WORKER_UNREACHABLE")
CASES = {
    "stopped, and runs": ([A, stop(2), *ONLY_A], "stopped-runs"),
    "stopped, and gone": ([A, stop(2), *NONE], None),
    "a stop that missed its worker counts": ([A, UNREACHABLE, *ONLY_A], "stopped-runs"),
    "an unknown stop may fail": ([A, stop(2, outcome=UNKNOWN), *ONLY_A], None),
    "a loss may undo a stop": ([A, stop(2), loss(5), *ONLY_A], None),
    "but not a confirmed one": ([A, stop(2, "STOPPED"), loss(5), *ONLY_A], "stopped-runs"),
    "nor one that its copy had": ([A, stop(2), loss(5, since=4), *ONLY_A], "stopped-runs"),
    "nor a later one": ([A, loss(1), stop(2), *ONLY_A], "stopped-runs"),
    "an id is free after its stop": ([A, stop(2), B, *ONLY_B], None),
    "an earlier stop excuses no end": ([A, UNREACHABLE, B, *NONE], "work-lost"),
    "an unknown stop may come late": ([A, stop(2, outcome=UNKNOWN), B, *NONE], None),
    "the newer stays": ([A, B, *ONLY_B], None),
    "the older stays": ([A, B, *ONLY_A], "newer-lost"),
    "either may be newer": ([B, create(0, "a", took=6), *ONLY_A], None),
    "an unknown attempt may be older": ([create(0, "b", UNKNOWN), A, B, *ONLY_A], None),
    "both stay": ([A, B, *running(9, "ab")], "duplicate-left"),
    "gone unasked": ([A, *NONE], "work-lost"),
    "gone into a snapshot": ([A, checkpoint(2), *NONE], None),
    "gone though left running": ([A, checkpoint(2, leave_running=True), *NONE], "work-lost"),
    "gone into no snapshot": ([A, checkpoint(2, UNKNOWN), *NONE, catalogue(10)], "work-lost"),
    "gone into a late snapshot": ([A, checkpoint(2, UNKNOWN), *NONE, catalogue(10, "s")], None),
    "a write is missing": ([note("survivor", 0, sandbox_id="b", mark="m", marks=[])], "work-lost"),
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
    "but not one that was done": ([delete(0), loss(2), catalogue(5, "s")], "lost-write"),
    "files without an entry": ([note("files", 0, stored=["s"], catalogued=[])], "leaked-files"),
}


@pytest.mark.parametrize(("events", "expected"), CASES.values(), ids=CASES)
def test_only_what_is_certain_counts(events, expected):
    assert {each.kind for each in checker.check(History(events))} == {expected} - {None}
