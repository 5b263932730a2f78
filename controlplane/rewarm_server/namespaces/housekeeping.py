"""The leader's decisions: what to do about each lease that has run out."""

from collections.abc import Iterator, Sequence

from rewarm import v1 as pb
from rewarm_server.fleet import history, keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.machines import reports as machines
from rewarm_server.scheduling import reservations
from rewarm_server.store.base import Clock
from rewarm_server.store.edit import Edit
from rewarm_server.workers import liveness
from rewarm_server.workers.liveness import Silence, Terms

# Another replica takes over this long after the leader's last sign of life.
LEADER_LEASE = 2.0


def campaign(fleet: Fleet, replica: str) -> Edit:
    """Renew this replica's leadership, or take it if it is free."""
    edit = Edit(keys.LEADER).lease(keys.LEADER, LEADER_LEASE)
    if fleet.leader != replica:
        edit.put(keys.LEADER, replica.encode())
        if fleet.leader:
            edit.if_due(keys.LEADER)
    return edit


def sweep(fleet: Fleet, due: Sequence[str], clock: Clock, terms: Terms) -> tuple[list[Edit], str]:
    """The edits, and a notice if purging pauses now.

    Each edit rests on the leader's record and on its lease still being due. So one from a leader
    that was paused and replaced is refused, as is one that a heartbeat has overtaken.
    """
    silence, of_machines = Silence.of_workers(fleet, terms), machines.silence(fleet, terms)
    edits = [
        _expire(fleet, key, clock, terms, silence, of_machines).if_due(key)
        for key in due
        if key != keys.LEADER
    ]
    if excess := fleet.history.excess():
        edits.append(Edit())
        for key in excess:
            edits[-1].delete(key)
    if notice := liveness.pause_notice(
        fleet, list(_workers_due(fleet, due, clock, terms)), silence
    ):
        edits.append(Edit())
        history.record(
            edits[-1], clock.now, pb.Event(kind=pb.EVENT_KIND_PURGE_PAUSED, detail=notice)
        )
    return [edit.read(keys.LEADER) for edit in edits], notice


def _expire(
    fleet: Fleet, key: str, clock: Clock, terms: Terms, silence: Silence, of_machines: Silence
) -> Edit:
    table, name = keys.split(key)
    if table == keys.WORKERS and (worker := fleet.workers.get(name)):
        if owed := _owed(clock, terms.of(worker.lost_time)):
            return Edit().lease(key, owed)
        return liveness.expire(fleet, worker, silence, terms, clock.now)
    if table == keys.MACHINES and (machine := fleet.machines.get(name)):
        if owed := _owed(clock, terms.of(machine.lost_time)):
            return Edit().lease(key, owed)
        return machines.expire(fleet, machine, of_machines, terms, clock.now)
    if table == keys.RESERVATIONS and (reservation := fleet.reservations.get(name)):
        if owed := _owed(clock, reservation.ttl):
            return Edit().lease(key, owed)
        return reservations.lapse(fleet, reservation)
    return Edit().delete(key).lease(key, None)


def _owed(clock: Clock, term: float) -> float:
    """What is left of a lease's grace after an outage: one full term, unless that was short."""
    return max(0, min(clock.up_since + term, clock.grace_until) - clock.now)


def _workers_due(fleet: Fleet, due: Sequence[str], clock: Clock, terms: Terms) -> Iterator[Worker]:
    for table, name in map(keys.split, due):
        worker = fleet.workers.get(name) if table == keys.WORKERS else None
        if worker and not _owed(clock, terms.of(worker.lost_time)):
            yield worker
