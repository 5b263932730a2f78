"""The leader's decisions: what to do about each lease that has run out."""

from collections.abc import Sequence

from rewarm import v1 as pb
from rewarm_server.fleet import history, keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.machines import reports as machines
from rewarm_server.sandboxes import records as sandboxes
from rewarm_server.scheduling import reservations
from rewarm_server.store.base import Clock
from rewarm_server.store.edit import Edit
from rewarm_server.workers import liveness
from rewarm_server.workers.liveness import LeasePolicy, LossTimes

# Another replica takes over this long after the leader's last sign of life.
LEADER_LEASE = 2.0


def campaign(fleet: Fleet, replica: str) -> Edit:
    """Renew this replica's leadership, or take it if it is free."""
    edit = Edit(keys.LEADER).lease(keys.LEADER, LEADER_LEASE).essential()
    if fleet.leader != replica:
        edit.put(keys.LEADER, replica.encode())
        if fleet.leader:
            edit.if_due(keys.LEADER)
    return edit


def sweep(
    fleet: Fleet, due: Sequence[str], clock: Clock, policy: LeasePolicy
) -> tuple[list[Edit], str]:
    """The edits, and a notice if purging pauses now.

    Each edit rests on the leader's record and on its lease still being due. So one from a leader
    that was paused and replaced is refused, as is one that a heartbeat has overtaken.
    """
    this = _Sweep(fleet, clock, policy)
    edits = [this.expire(key).if_due(key) for key in due if key != keys.LEADER]
    notice = liveness.pause_notice(fleet, this.overdue_workers, this.worker_silence)
    if history_edit := _tend_history(fleet, notice, clock.now):
        edits.append(history_edit)
    return [edit.read(keys.LEADER).essential() for edit in edits], notice


class _Sweep:
    def __init__(self, fleet: Fleet, clock: Clock, policy: LeasePolicy) -> None:
        self._fleet, self._clock, self._policy = fleet, clock, policy
        self._machine_silence = machines.silence(fleet, policy)
        self.worker_silence = LossTimes.of_workers(fleet, policy)
        self.overdue_workers: list[Worker] = []

    def expire(self, key: str) -> Edit:
        fleet, policy, now = self._fleet, self._policy, self._clock.now
        table, name = keys.split(key)
        if table == keys.WORKERS and (worker := fleet.workers.get(name)):
            if grace := self._grace(key, policy.of(worker.lost_time)):
                return grace
            self.overdue_workers.append(worker)
            return liveness.expire(fleet, worker, self.worker_silence, policy, now)
        if table == keys.MACHINES and (machine := fleet.machines.get(name)):
            grace = self._grace(key, policy.of(machine.lost_time))
            return grace or machines.expire(fleet, machine, self._machine_silence, policy, now)
        if table == keys.RESERVATIONS and (reservation := fleet.reservations.get(name)):
            return self._grace(key, reservation.ttl) or reservations.expire(fleet, reservation)
        if table == keys.SANDBOXES and (record := fleet.sandboxes.get(name)):
            return sandboxes.expire(fleet, record)
        return Edit().delete(key).lease(key, None)

    def _grace(self, key: str, term: float) -> Edit | None:
        left = self._clock.grace_left(term)
        return Edit().lease(key, left) if left > 0 else None


def _tend_history(fleet: Fleet, notice: str, now: float) -> Edit | None:
    edit = Edit()
    for key in fleet.history.excess() + fleet.sandboxes.excess():
        edit.delete(key)
    if notice:
        history.record(edit, now, pb.Event(kind=pb.EVENT_KIND_PURGE_PAUSED, detail=notice))
    return edit if edit.writes else None
