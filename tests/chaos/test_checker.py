"""Histories that the checker must accept, each next to a similar one that it must reject."""

import pytest

from tests.chaos import checker
from tests.chaos.calls import to_dict
from tests.chaos.history import Event, History
from tests.support.builders import runtime, worker

UNKNOWN = "DEADLINE_EXCEEDED"


def reserve(at, name, worker_id="w1", outcome="OK", took=1):
    fields = {"sandbox_id": name, "resources": {"cpu_millis": "3000"}, "ttl": "20s"}
    response = {"reservation": {"worker_id": worker_id}} if outcome == "OK" else None
    return Event("reserve", at, at + took, fields, outcome, response)


def release(at, name, outcome):
    return Event("release", at, at + 1, {"sandbox_id": name}, outcome)


def snapshot(verb, at, outcome="OK", took=1):
    fields = {"snapshot_id": "s", "runtime": to_dict(runtime())}
    return Event(f"{verb}_snapshot", at, at + took, fields, outcome)


def loss(at):
    return Event("loss", at, at + 0.1, {"markers": {}})


CREATED, MISSING = snapshot("create", 0), snapshot("get", 8, "NOT_FOUND")
DELETED, FOUND = [snapshot("create", 2), snapshot("delete", 4)], snapshot("get", 8)
CASES = {
    "two that do not fit": ([reserve(0, "a"), reserve(4, "b")], "overbooked"),
    "a repeat counts once": ([reserve(0, "a"), reserve(4, "a")], None),
    "an unknown reserve holds nothing": ([reserve(0, "a", outcome=UNKNOWN), reserve(4, "b")], None),
    "an unknown release may free": (
        [reserve(0, "a"), release(2, "a", UNKNOWN), reserve(4, "b")],
        None,
    ),
    "a later release excuses nothing": (
        [reserve(0, "a"), reserve(4, "b"), release(6, "a", UNKNOWN)],
        "overbooked",
    ),
    "a ttl runs from the request": ([reserve(0, "a", took=5), reserve(20, "b")], None),
    "two workers": ([reserve(0, "a"), reserve(4, "a", "w2")], "placed-twice"),
    "two workers across a loss": ([reserve(0, "a"), loss(2), reserve(4, "a", "w2")], None),
    "a call that spans a loss": ([loss(2), reserve(0, "a", took=3), reserve(4, "a", "w2")], None),
    "two workers after a loss": ([loss(0), reserve(1, "a"), reserve(4, "a", "w2")], "placed-twice"),
    "a missing snapshot": ([CREATED, MISSING], "lost-write"),
    "missing after a loss": ([CREATED, loss(2), MISSING], None),
    "missing during its create": ([snapshot("create", 0, took=8.5), MISSING], None),
    "an unknown create may fail": ([snapshot("create", 0, UNKNOWN), MISSING], None),
    "an unknown delete may work": ([CREATED, snapshot("delete", 2, UNKNOWN), MISSING], None),
    "back after its delete": ([*DELETED, FOUND], "lost-write"),
    "an unknown create may come late": ([snapshot("create", 0, UNKNOWN), *DELETED, FOUND], None),
}


@pytest.mark.parametrize(("events", "expected"), CASES.values(), ids=CASES)
def test_only_certain_violations_are_reported(events, expected):
    plan = Event("plan", 0, 0, {"replicas": 1, "heartbeat_interval": 3})
    workers = [Event("worker", 0, 0, to_dict(worker(name))) for name in ("w1", "w2")]
    # These histories have no polls of the workers, so ignore slow recoveries.
    found = {violation.kind for violation in checker.check(History([plan, *workers, *events]))}
    assert found - {"slow-recovery"} == {expected} - {None}
