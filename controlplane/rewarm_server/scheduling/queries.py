"""From a request to a query, and from a query to its answer."""

from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm_server.fleet.model import Resources
from rewarm_server.fleet.state import Fleet
from rewarm_server.scheduling import rejections, selection
from rewarm_server.scheduling.selection import Query
from rewarm_server.snapshots.entries import RestoreRequirements, Storage

DEFAULT_LIMIT = 10

Asking = pb.FindRestoreCandidatesRequest | pb.ReserveRequest


def from_request(request: Asking, need: RestoreRequirements | None) -> Query:
    labels = request.labels
    return Query(
        need.stamp.runtime if need else None,
        Resources.from_proto(request.resources),
        request.pool,
        sorted([(key, labels[key]) for key in labels]) if labels else (),
        request.exclude_worker_ids,
        need.holders if need else (),
        need.local_only if need else False,
        need.files if need else None,
        worker_id=request.worker_id,
    )


def from_storage(runtime: Runtime, storage: Storage) -> Query:
    """Build the query for any snapshot that is counted under this runtime and storage."""
    local_only, holders, files = storage
    return Query(runtime, holders=holders, local_only=local_only, files=files)


def answer(
    fleet: Fleet,
    request: pb.FindRestoreCandidatesRequest,
    need: RestoreRequirements,
    chance: float,
    into: pb.FindRestoreCandidatesResponse | pb.QueryResult,
) -> int:
    """Fill in the answer, and give its size in bytes."""
    query = from_request(request, need)
    reach = selection.compatible_workers(fleet, query)
    slots = selection.fitting(fleet, query, reach)
    best = selection.ranked(fleet, query, slots, request.limit or DEFAULT_LIMIT, chance)
    size = into.MergeFromString(fleet.candidates.encode(best, reach))
    if best and not request.explain:
        return size
    into.rejections.extend(rejections.explain(fleet, query, reach))
    return into.ByteSize()
