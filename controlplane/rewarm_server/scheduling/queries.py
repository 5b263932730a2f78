"""From a request to a query, and from a query to its answer."""

from rewarm import v1 as pb
from rewarm_server.fleet.model import Resources
from rewarm_server.fleet.state import Fleet
from rewarm_server.scheduling import rejections, selection
from rewarm_server.scheduling.selection import Query
from rewarm_server.snapshots.entries import Need

DEFAULT_LIMIT = 10

Asking = pb.FindRestoreCandidatesRequest | pb.ReserveRequest


def from_request(request: Asking, need: Need | None) -> Query:
    labels = request.labels
    return Query(
        need.stamp.runtime if need else None,
        Resources.from_proto(request.resources),
        request.pool,
        sorted([(key, labels[key]) for key in labels]) if labels else (),
        request.exclude_worker_ids,
        need.holders if need else (),
        need.local_only if need else False,
    )


def answer(
    fleet: Fleet,
    request: pb.FindRestoreCandidatesRequest,
    need: Need,
    chance: float,
    into: pb.FindRestoreCandidatesResponse | pb.QueryResult,
) -> None:
    query = from_request(request, need)
    reach = selection.reach_of(fleet, query)
    slots = selection.fitting(fleet, query, reach)
    add = into.candidates.add
    for worker in selection.ranked(fleet, query, slots, request.limit or DEFAULT_LIMIT, chance):
        runtime_id = selection.matched_runtime_id(worker, reach)
        add(worker_id=worker.id, address=worker.address, runtime_id=runtime_id)
    if request.explain or not slots:
        into.rejections.extend(rejections.explain(fleet, query, reach))
