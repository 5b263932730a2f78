"""Handles a worker whose lease has expired: it is first marked LOST, and later purged."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from rewarm import v1 as pb
from rewarm_server.fleet import history, keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.worker_index import LOST_IN_MASS_LOSS
from rewarm_server.store.edit import Edit
from rewarm_server.workers import registration

# When this many are lost together, a network failure is likelier than so many dead hosts.
MASS_LOSS_SHARE = 1 / 3
MASS_LOSS_MINIMUM = 5
# Above this many workers the lease grows, so that the total heartbeat rate stays constant.
LEASE_SCALING_THRESHOLD = 20_000


@dataclass(frozen=True)
class LeasePolicy:
    """The seconds until a silent worker is LOST, and from then until it is purged."""

    lease: float
    purge_after: float

    @property
    def heartbeat_interval(self) -> float:
        return self.lease / 3

    def scaled_to(self, workers: int) -> "LeasePolicy":
        if workers <= LEASE_SCALING_THRESHOLD:
            return self
        lease = self.lease * workers / LEASE_SCALING_THRESHOLD
        return LeasePolicy(lease, max(self.purge_after, lease))

    def current_lease(self, lost_time: float) -> float:
        return self.purge_after if lost_time else self.lease


class LossTimes:
    """The times at which workers or machines were lost. They are read only when needed."""

    def __init__(self, lost_times: Iterable[float], population: int, policy: LeasePolicy) -> None:
        self._lost_times = lost_times
        self._population = population
        self.window = policy.lease

    @classmethod
    def of_workers(cls, fleet: Fleet, policy: LeasePolicy) -> "LossTimes":
        lost = fleet.workers.in_slots(fleet.workers.lost)
        return cls((worker.lost_time for worker in lost), len(fleet.workers), policy)

    @cached_property
    def _times(self) -> list[float]:
        return sorted(self._lost_times)

    def mass_loss_size(self, lost_time: float) -> int:
        """Return how many were lost within a lease of this time, or 0 if that is no mass loss."""
        first = bisect_left(self._times, lost_time - self.window)
        size = bisect_right(self._times, lost_time + self.window) - first
        # Those that were lost earlier do not count towards the population.
        threshold = max(MASS_LOSS_MINIMUM, MASS_LOSS_SHARE * (self._population - first))
        return size if size >= threshold else 0


def expire(
    fleet: Fleet, worker: Worker, losses: LossTimes, policy: LeasePolicy, now: float
) -> Edit:
    key = keys.WORKERS + worker.id
    if not worker.lost_time:
        edit = Edit().put(key, replace(worker, lost_time=now).to_record())
        detail = f"no heartbeat for {policy.lease:g} s"
        event = pb.Event(
            kind=pb.EVENT_KIND_WORKER_LOST, worker_id=worker.id, pool=worker.pool, detail=detail
        )
        history.record(edit, now, event)
        return edit.lease(key, policy.purge_after)
    if not losses.mass_loss_size(worker.lost_time):
        return registration.remove(fleet, worker)
    edit = Edit().lease(key, policy.purge_after)
    if not worker.purge_paused:
        edit.put(key, replace(worker, purge_paused=True).to_record())
    return edit


def pause_notice(fleet: Fleet, due: list[Worker], losses: LossTimes) -> str:
    """Return a notice if these workers are the first of a mass loss to be spared from purging."""
    times = (worker.lost_time for worker in due if worker.lost_time and not worker.purge_paused)
    size, lost_time = max(((losses.mass_loss_size(time), time) for time in times), default=(0, 0))
    spared = fleet.workers.in_slots(fleet.workers.by_status.of(LOST_IN_MASS_LOSS))
    if not size or any(abs(worker.lost_time - lost_time) <= losses.window for worker in spared):
        return ""
    return (
        f"{size:,} of {len(fleet.workers):,} workers were lost at once, so purging them is "
        "paused; if they are really gone, delete them or reconcile their pools"
    )
