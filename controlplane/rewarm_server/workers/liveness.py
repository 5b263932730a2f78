"""What becomes of a worker whose lease has run out: first it is LOST, and later purged."""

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

# When this many fall silent together, a broken network is likelier than so many dead machines.
CROWD_SHARE = 1 / 3
CROWD_WORKERS = 5
# A larger fleet gets a longer lease, so that its heartbeats come no more often than this one's.
LEASE_SCALING_THRESHOLD = 20_000


@dataclass(frozen=True)
class LeasePolicy:
    """In seconds."""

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

    def of(self, lost_time: float) -> float:
        return self.purge_after if lost_time else self.lease


class LossTimes:
    """When those of a population that are lost fell silent. The times are read only if needed."""

    def __init__(self, lost_times: Iterable[float], population: int, policy: LeasePolicy) -> None:
        self._lost_times = lost_times
        self._population = population
        self.window = policy.lease

    @classmethod
    def of_workers(cls, fleet: Fleet, policy: LeasePolicy) -> "LossTimes":
        lost = fleet.workers.among(fleet.workers.lost)
        return cls((worker.lost_time for worker in lost), len(fleet.workers), policy)

    @cached_property
    def _times(self) -> list[float]:
        return sorted(self._lost_times)

    def mass_loss_size(self, lost_time: float) -> int:
        """How many were lost within a lease of this time, or 0 if they are no large share."""
        first = bisect_left(self._times, lost_time - self.window)
        size = bisect_right(self._times, lost_time + self.window) - first
        # Those lost earlier were no part of the fleet that fell silent.
        return size if size >= max(CROWD_WORKERS, CROWD_SHARE * (self._population - first)) else 0


def expire(
    fleet: Fleet, worker: Worker, silence: LossTimes, policy: LeasePolicy, now: float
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
    if not silence.mass_loss_size(worker.lost_time):
        return registration.remove(fleet, worker)
    edit = Edit().lease(key, policy.purge_after)
    if not worker.purge_paused:
        edit.put(key, replace(worker, purge_paused=True).to_record())
    return edit


def pause_notice(fleet: Fleet, due: list[Worker], silence: LossTimes) -> str:
    """What to say if these are the first of their crowd to be spared, or else nothing."""
    fresh = (each.lost_time for each in due if each.lost_time and not each.purge_paused)
    crowd, lost_time = max(((silence.mass_loss_size(each), each) for each in fresh), default=(0, 0))
    spared = fleet.workers.among(fleet.workers.by_status.of(LOST_IN_MASS_LOSS))
    if not crowd or any(abs(each.lost_time - lost_time) <= silence.window for each in spared):
        return ""
    return (
        f"{crowd:,} of {len(fleet.workers):,} workers fell silent at once, so purging them is "
        "paused; if they are really gone, delete them or reconcile their pools"
    )
