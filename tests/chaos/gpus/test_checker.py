"""Histories that the checker must accept, each next to a similar one that it must reject."""

import pytest

from tests.chaos.gpus import checker, minimums
from tests.chaos.history import Event, History
from tests.chaos.minimums import shortfalls

RUNNING, SUSPENDED = checker.RUNNING, checker.SUSPENDED


def action(name, at=0, **fields):
    return Event(name, at, at + 0.5, fields)


def empty(**changes):
    state = {"listed": {}, "sessions": {}, "clients": [], "redeemable": []}
    return [action("settled", 10, **state | {"peak_gpus": 0, "capacity": 6} | changes)]


def running(**changes):
    state = {"listed": {"box": RUNNING}, "sessions": {"box": "c-1"}, "clients": ["c-1"]}
    return empty(**state | changes)


def stored(client_id, at=0):
    return [action("stored", at, folder="s", client_id=client_id)]


def sessions(*names):
    return [action("session", sandbox_id=name, client_id="c-1") for name in names]


def usage(gpu_seconds, since=0, end=150, provisional_count=0):
    """Return a comparison with one client of two GPUs, which has started at 100 s."""
    fields = {"clients": {"c-1": {"gpuCount": 2, "start": 100, "end": end}}, "until": 200}
    fields |= {"gpu_seconds": gpu_seconds, "provisional_count": provisional_count}
    return [action("usage", since=since, **fields)]


CASES = {
    "nothing remains": (empty(), None),
    "runs": (running(), None),
    "is suspended": (empty(listed={"box": SUSPENDED}), None),
    "a client outlives its sandbox": (empty(clients=["c-1"]), "leaked-client"),
    "or its suspend": (empty(listed={"box": SUSPENDED}, clients=["c-1"]), "leaked-client"),
    "or its replacement": (running(clients=["c-0", "c-1"]), "leaked-client"),
    "a token remains": (empty(redeemable=["e-1"]), "leaked-token"),
    "runs without GPUs": (running(sessions={"box": None}, clients=[]), "cut-off"),
    "never starts": (empty(listed={"box": "SANDBOX_STATE_STARTING"}), "cut-off"),
    "the zone is full": (empty(peak_gpus=6), None),
    "the zone is overbooked": (empty(peak_gpus=7), "zone-overbooked"),
    "a snapshot has a revoked credential": (stored("c-0") + running(), None),
    "a snapshot has a live one": (stored("c-1") + running(), "live-credential"),
    "a later snapshot has it": (running() + stored("c-1", at=20), None),
    "a sandbox opens two sessions": (sessions("box", "box"), None),
    "its clone uses its client": (sessions("box", "clone"), "shared-client"),
    "usage is within 1%": (usage(99.1) + usage(100.9), None),
    "usage is too low": (usage(98.9), "wrong-usage"),
    "usage is too high": (usage(101.1), "wrong-usage"),
    "usage counts from the period's start": (usage(50, since=125), None),
    "a client from before the period adds none": (usage(0, since=160), None),
    "a live client counts to the period's end": (usage(200, end=None), None),
    "usage never becomes final": (usage(100, provisional_count=1), "wrong-usage"),
}


@pytest.mark.parametrize(("events", "expected"), CASES.values(), ids=CASES)
def test_only_certain_violations_are_reported(events, expected):
    assert {violation.kind for violation in checker.check(History(events))} == {expected} - {None}


def test_a_run_that_did_nothing_misses_every_minimum():
    counts = minimums.tally(History([action("plan", faults=["outage"], each=1), *empty()]))

    assert len(shortfalls(counts)) == len(counts)
