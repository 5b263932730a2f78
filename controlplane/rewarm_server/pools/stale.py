"""Finds stale registrations: those of workers that the orchestrator does not list."""

import re

from rewarm import v1 as pb
from rewarm._values.text import format_list
from rewarm._values.times import seconds
from rewarm.errors import FailedPrecondition
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.workers.registration import HEARTBEAT_TTL, REPEAT_TTL

# A punctual heartbeat arrives one round trip after its interval has ended.
_LATE_FACTOR = 1.1


def check_list_matches(fleet: Fleet, request: pb.ReconcilePoolRequest) -> None:
    """Raise if the list names none of the pool's workers: it probably lists something else."""
    members = list(fleet.workers.in_order(request.pool))
    if request.force or not members or not request.live_worker_ids:
        return
    if _live_ids(request).isdisjoint(worker.id.lower() for worker in members):
        raise FailedPrecondition(
            "LIST_MATCHES_NO_WORKER",
            f"live_worker_ids ({format_list(request.live_worker_ids, 3)}) names no worker of pool "
            f'"{request.pool}" ({format_list([worker.id for worker in members], 3)}); list them by '
            "their worker ids, or set force (--force) if all of them are gone",
        )


def find_unlisted(fleet: Fleet, request: pb.ReconcilePoolRequest) -> list[Worker]:
    """Return the pool's workers that the list omits although they registered before it."""
    template = fleet.pools.get(request.pool, pb.Pool()).hostname_template
    live_ids, list_time = _live_ids(request), _list_time(request)
    return [
        worker
        for worker in fleet.workers.in_order(request.pool)
        if worker.id.lower() not in live_ids
        and worker.register_time < list_time
        and matches_template(template, worker.id)
    ]


def has_registered_again(repeat_deadline: float | None, request: pb.ReconcilePoolRequest) -> bool:
    """Return whether a worker has repeated its registration since the list was made.

    A recreated pod can register exactly as before, which leaves register_time unchanged.
    """
    return repeat_deadline is not None and repeat_deadline - REPEAT_TTL >= _list_time(request)


def has_recent_heartbeat(deadline: float | None, interval: float, now: float) -> bool:
    return deadline is not None and now - (deadline - HEARTBEAT_TTL) <= interval * _LATE_FACTOR


def _live_ids(request: pb.ReconcilePoolRequest) -> set[str]:
    # Host names are case-insensitive, and a stale registration does less harm than a lost worker.
    return {worker_id.lower() for worker_id in request.live_worker_ids}


def _list_time(request: pb.ReconcilePoolRequest) -> float:
    return seconds(request.list_time) if request.HasField("list_time") else float("inf")


def matches_template(template: str, worker_id: str) -> bool:
    """Return whether the id is the hostname template plus a number, or the template is empty."""
    return not template or bool(re.fullmatch(re.escape(template) + "[0-9]+", worker_id))
