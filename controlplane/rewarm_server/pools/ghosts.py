"""Ghosts: registrations whose workers the orchestrator no longer knows."""

import re
from collections.abc import Iterable, Sequence

from rewarm import v1 as pb
from rewarm._values.text import some
from rewarm._values.times import seconds
from rewarm.errors import FailedPrecondition
from rewarm_server.fleet.model import Worker
from rewarm_server.workers.registration import HEARTBEATS_REMEMBERED_FOR, REPEATS_REMEMBERED_FOR

# A heartbeat that is sent on time arrives a round trip after its interval.
_LATE_FACTOR = 1.1


def check_matches(members: Sequence[Worker], request: pb.ReconcilePoolRequest) -> None:
    """Refuse a list that names none of the pool's workers: it probably lists something else."""
    if request.force or not members or not request.live_worker_ids:
        return
    if _alive(request).isdisjoint(worker.id.lower() for worker in members):
        raise FailedPrecondition(
            "LIST_MATCHES_NO_WORKER",
            f"live_worker_ids ({some(request.live_worker_ids, 3)}) names no worker of pool "
            f'"{request.pool}" ({some([worker.id for worker in members], 3)}); list them by '
            "their worker ids, or set force (--force) if all of them are gone",
        )


def select(
    members: Iterable[Worker], template: str, request: pb.ReconcilePoolRequest
) -> list[Worker]:
    alive, listed_at = _alive(request), _listed_at(request)
    return [
        worker
        for worker in members
        if worker.id.lower() not in alive
        and worker.register_time < listed_at
        and follows(template, worker.id)
    ]


def not_repeated(
    suspects: Iterable[Worker],
    repeat_deadlines: Iterable[float | None],
    request: pb.ReconcilePoolRequest,
) -> list[Worker]:
    """A pod that is made anew can register exactly as before, which writes no register_time."""
    return [
        worker
        for worker, deadline in zip(suspects, repeat_deadlines, strict=True)
        if deadline is None or deadline - REPEATS_REMEMBERED_FOR < _listed_at(request)
    ]


def has_recent_heartbeat(heartbeat_deadline: float | None, interval: float, now: float) -> bool:
    """Whether a worker has sent a heartbeat within its last interval."""
    if heartbeat_deadline is None:
        return False
    return now - (heartbeat_deadline - HEARTBEATS_REMEMBERED_FOR) <= interval * _LATE_FACTOR


def _alive(request: pb.ReconcilePoolRequest) -> set[str]:
    # Host names know no case, and sparing a ghost does less harm than deleting a worker.
    return {worker_id.lower() for worker_id in request.live_worker_ids}


def _listed_at(request: pb.ReconcilePoolRequest) -> float:
    return seconds(request.list_time) if request.HasField("list_time") else float("inf")


def follows(template: str, worker_id: str) -> bool:
    """Whether the id is the template and an ordinal. Every id follows the empty template."""
    return not template or bool(re.fullmatch(re.escape(template) + "[0-9]+", worker_id))
