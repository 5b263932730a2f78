"""The handlers of SchedulerService."""

import asyncio
from collections.abc import Sequence
from random import random

from rewarm import v1 as pb
from rewarm.errors import ResourceExhausted, RewarmError
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations import placement
from rewarm_server.rpc.call import Call
from rewarm_server.scheduling import queries, reservations
from rewarm_server.snapshots.entries import RestoreRequirements, not_found

MAX_BATCH_BYTES = 16 * 2**20
# A batch yields to other calls after this many queries.
_QUERIES_PER_YIELD = 100
# Each refusal is cut to this size, so that a batch of them stays within a few MiB.
_REJECTION_BYTES = 4000


async def find_restore_candidates(
    request: pb.FindRestoreCandidatesRequest, call: Call
) -> pb.FindRestoreCandidatesResponse:
    fleet = await call.mirror.recent()
    (need,) = await _load_needs([request], call)
    if request.template_id and request.template_id not in fleet.templates.by_id:
        fleet = await call.mirror.latest()
    response = pb.FindRestoreCandidatesResponse()
    _answer(fleet, request, need, response)
    return response


async def batch_find_restore_candidates(
    request: pb.BatchFindRestoreCandidatesRequest, call: Call
) -> pb.BatchFindRestoreCandidatesResponse:
    fleet = await call.mirror.recent()
    batch = list(request.requests)
    requirements = await _load_needs(batch, call)
    if any(it.template_id and it.template_id not in fleet.templates.by_id for it in batch):
        fleet = await call.mirror.latest()
    response, size = pb.BatchFindRestoreCandidatesResponse(), 0
    for number, (query, need) in enumerate(zip(batch, requirements, strict=True), 1):
        result = response.results.add()
        if size > MAX_BATCH_BYTES:
            message = "the batch's results exceed 16 MiB; send the rest in another batch"
            _set_error(result, ResourceExhausted("BATCH_TOO_LARGE", message))
        else:
            try:
                size += _answer(fleet, query, need, result)
            except RewarmError as error:
                _set_error(result, error)
        if number % _QUERIES_PER_YIELD == 0:
            await asyncio.sleep(0)
    return response


async def reserve(request: pb.ReserveRequest, call: Call) -> pb.ReserveResponse:
    await call.mirror.recent()
    (need,) = await _load_needs([request], call)
    reservation = await placement.reserve(call.namespace, reservations.ReserveSpec(request, need))
    return pb.ReserveResponse(reservation=reservation.to_proto())


async def batch_reserve(request: pb.BatchReserveRequest, call: Call) -> pb.BatchReserveResponse:
    await call.mirror.recent()
    batch = list(request.requests)
    specs = list(map(reservations.ReserveSpec, batch, await _load_needs(batch, call)))
    response = pb.BatchReserveResponse()
    async for answer in placement.reserve_batch(call.namespace, specs):
        result = response.results.add()
        if isinstance(answer, RewarmError):
            _set_error(result, answer)
            result.rejections.extend(answer.rejections)
            while result.rejections and result.ByteSize() > _REJECTION_BYTES:
                del result.rejections[0]
        else:
            answer.fill(result.reservation)
    return response


async def release(request: pb.ReleaseRequest, call: Call) -> pb.ReleaseResponse:
    released = await call.mirror.transact(
        lambda fleet: reservations.release(fleet, request.sandbox_id, call.mirror.now())
    )
    return pb.ReleaseResponse(released=released)


async def report_restore(request: pb.ReportRestoreRequest, call: Call) -> pb.ReportRestoreResponse:
    await placement.report_restore(call.namespace, request, call.caller)
    return pb.ReportRestoreResponse()


def _answer(
    fleet: Fleet,
    request: pb.FindRestoreCandidatesRequest,
    need: RestoreRequirements | None,
    response: pb.FindRestoreCandidatesResponse | pb.QueryResult,
) -> int:
    if need:
        return queries.fill_response(fleet, request, need, random(), response)
    if not request.template_id:
        raise not_found(request.snapshot_id)
    template = fleet.templates.find(request.template_id)
    return queries.fill_for_template(fleet, request, template, random(), response)


async def _load_needs(
    requests: Sequence[queries.QueryRequest], call: Call
) -> list[RestoreRequirements | None]:
    """Read each request's restore requirements at once. None means no known snapshot or runtime."""
    snapshot_ids = {request.snapshot_id for request in requests} - {""}
    stored = await call.namespace.catalog.get_requirements(snapshot_ids) if snapshot_ids else {}
    return [
        RestoreRequirements(NamedRuntime.from_proto(request.runtime))
        if request.HasField("runtime")
        else stored.get(request.snapshot_id)
        for request in requests
    ]


def _set_error(result: pb.QueryResult | pb.ReserveResult, error: RewarmError) -> None:
    code = error.code.value[0]
    result.error.CopyFrom(pb.QueryError(code=code, reason=error.reason, message=error.message))
