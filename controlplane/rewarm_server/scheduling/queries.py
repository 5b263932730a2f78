"""Builds a query from a request, and answers it with candidates and rejections."""

from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm_server.fleet.model import Resources
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.templates import Template
from rewarm_server.scheduling import rejections, selection
from rewarm_server.scheduling.selection import Query
from rewarm_server.scheduling.variants import VariantChoices
from rewarm_server.snapshots.entries import RestoreRequirements, Storage

DEFAULT_LIMIT = 10

QueryRequest = pb.FindRestoreCandidatesRequest | pb.ReserveRequest


def from_request(request: QueryRequest, requirements: RestoreRequirements | None) -> Query:
    labels = request.labels
    return Query(
        requirements.stamp.runtime if requirements else None,
        Resources.from_proto(request.resources),
        request.pool,
        sorted([(key, labels[key]) for key in labels]) if labels else (),
        request.exclude_worker_ids[:],
        requirements.holders if requirements else (),
        requirements.local_only if requirements else False,
        requirements.files if requirements else None,
        worker_id=request.worker_id,
    )


def from_storage(runtime: Runtime, storage: Storage) -> Query:
    """Build the query for any snapshot that is counted under this runtime and storage."""
    local_only, holders, files = storage
    return Query(runtime, holders=holders, local_only=local_only, files=files)


def fill_for_template(
    fleet: Fleet,
    request: pb.FindRestoreCandidatesRequest,
    template: Template,
    tie_breaker: float,
    response: pb.FindRestoreCandidatesResponse | pb.QueryResult,
) -> int:
    """Fill in the response with each candidate's variant, and return its size in bytes."""
    choices = VariantChoices.of(fleet, template)
    query = choices.narrow(from_request(request, None))
    compatible = selection.compatible_workers(fleet, query)
    slots = selection.find_fitting(fleet, query, compatible)
    for slot in selection.rank(fleet, query, slots, request.limit or DEFAULT_LIMIT, tie_breaker):
        worker, (variant, runtime_id) = fleet.workers.by_slot[slot], choices.choose(slot)
        response.candidates.add(
            worker_id=worker.id,
            address=worker.address,
            runtime_id=runtime_id,
            snapshot_id=variant.snapshot_id,
        )
    if request.explain or not slots:
        response.rejections.extend(rejections.explain(fleet, query, compatible))
    return response.ByteSize()


def fill_response(
    fleet: Fleet,
    request: pb.FindRestoreCandidatesRequest,
    requirements: RestoreRequirements,
    tie_breaker: float,
    response: pb.FindRestoreCandidatesResponse | pb.QueryResult,
) -> int:
    """Fill in the response, and return its size in bytes."""
    query = from_request(request, requirements)
    compatible = selection.compatible_workers(fleet, query)
    slots = selection.find_fitting(fleet, query, compatible)
    best = selection.rank(fleet, query, slots, request.limit or DEFAULT_LIMIT, tie_breaker)
    size = response.MergeFromString(fleet.candidates.encode(best, compatible))
    if best and not request.explain:
        return size
    response.rejections.extend(rejections.explain(fleet, query, compatible))
    return response.ByteSize()
