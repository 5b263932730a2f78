"""Ghosts: registrations whose workers the orchestrator no longer knows."""

import re
from collections.abc import Iterable

from rewarm import v1 as pb
from rewarm.times import seconds
from rewarm_server.fleet.model import Worker
from rewarm_server.workers.registration import REPEATS_REMEMBERED_FOR


def select(
    members: Iterable[Worker], template: str, request: pb.ReconcilePoolRequest
) -> list[Worker]:
    # Host names know no case, and sparing a ghost does less harm than deleting a worker.
    alive = {worker_id.lower() for worker_id in request.live_worker_ids}
    listed_at = _listed_at(request)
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


def _listed_at(request: pb.ReconcilePoolRequest) -> float:
    return seconds(request.list_time) if request.HasField("list_time") else float("inf")


def follows(template: str, worker_id: str) -> bool:
    """Whether the id is the template and an ordinal. Every id follows the empty template."""
    return not template or bool(re.fullmatch(re.escape(template) + "[0-9]+", worker_id))
