"""The handlers of SchedulerService."""

import asyncio
from collections.abc import Sequence
from random import random

from rewarm import v1 as pb
from rewarm.errors import ResourceExhausted, RewarmError
from rewarm_server import metrics
from rewarm_server.fleet.model import Reservation
from rewarm_server.fleet.runtimes import Named
from rewarm_server.fleet.state import Fleet
from rewarm_server.rpc.call import Call
from rewarm_server.scheduling import outcomes, queries, reservations, starts
from rewarm_server.snapshots.entries import Need, not_found
from rewarm_server.store.edit import Edit, until_settled

MAX_BATCH_BYTES = 16 * 2**20
# A batch lets other calls in after this many queries.
_QUERIES_PER_TURN = 100


async def find_restore_candidates(
    request: pb.FindRestoreCandidatesRequest, call: Call
) -> pb.FindRestoreCandidatesResponse:
    fleet = await call.mirror.recent()
    (need,) = await _needs([request], call)
    if need is None:
        raise not_found(request.snapshot_id)
    response = pb.FindRestoreCandidatesResponse()
    queries.answer(fleet, request, need, random(), response)
    return response


async def batch_find_restore_candidates(
    request: pb.BatchFindRestoreCandidatesRequest, call: Call
) -> pb.BatchFindRestoreCandidatesResponse:
    fleet = await call.mirror.recent()
    asked = list(request.requests)
    response, size = pb.BatchFindRestoreCandidatesResponse(), 0
    for number, (query, need) in enumerate(zip(asked, await _needs(asked, call), strict=True), 1):
        result = response.results.add()
        if size > MAX_BATCH_BYTES:
            message = "the batch's answers have passed 16 MiB; send the rest in another"
            _fail(result, ResourceExhausted("BATCH_TOO_LARGE", message))
        elif need is None:
            _fail(result, not_found(query.snapshot_id))
        else:
            size += queries.answer(fleet, query, need, random(), result)
        if number % _QUERIES_PER_TURN == 0:
            await asyncio.sleep(0)
    return response


async def reserve(request: pb.ReserveRequest, call: Call) -> pb.ReserveResponse:
    mirror = call.mirror
    await mirror.recent()
    (need,) = await _needs([request], call)
    order = reservations.Order(request, need)

    def place(fleet: Fleet, prefer: str = "") -> tuple[Edit, Reservation]:
        return reservations.reserve(fleet, order, mirror.now(), random(), prefer)

    async def attempt() -> Reservation:
        edit, reservation = await mirror.decide(place)
        if need and reservation.cold_reason:
            # Like a refusal, a fall back to cold stands only on the latest state.
            edit, reservation = place(await mirror.latest())
        worker_id = reservation.worker_id
        async with call.namespace.turns.take(worker_id) as waited:
            if waited:
                edit, reservation = await mirror.decide(lambda fleet: place(fleet, worker_id))
            start = starts.classify(mirror.view, order, reservation)
            await mirror.commit(edit)
        if start:
            metrics.count_start(call.namespace.name, start)
        return reservation

    return pb.ReserveResponse(reservation=(await until_settled(attempt)).to_proto())


async def release(request: pb.ReleaseRequest, call: Call) -> pb.ReleaseResponse:
    released = await call.mirror.transact(
        lambda fleet: reservations.release(fleet, request.sandbox_id)
    )
    return pb.ReleaseResponse(released=released)


async def report_restore(request: pb.ReportRestoreRequest, call: Call) -> pb.ReportRestoreResponse:
    await note_outcome(request, call)
    return pb.ReportRestoreResponse()


async def note_outcome(
    request: pb.ReportRestoreRequest,
    call: Call,
    snapshot_id: str = "",
    *,
    blames_worker: bool = True,
) -> None:
    news = await call.mirror.transact(
        lambda fleet: outcomes.report(
            fleet, request, call.caller, call.mirror.now(), snapshot_id, blames_worker=blames_worker
        )
    )
    if news.has_failed:
        metrics.count_failed_restore(call.namespace.name, news.pool)
    if news.has_started_cold:
        metrics.count_start(call.namespace.name, starts.Start(news.pool, starts.RESTORE_FAILED))


async def _needs(requests: Sequence[queries.Asking], call: Call) -> list[Need | None]:
    """What each request wants restored. This is a query's only read from the store."""
    snapshot_ids = {request.snapshot_id for request in requests} - {""}
    stored = await call.namespace.catalog.needs(snapshot_ids) if snapshot_ids else {}
    return [
        Need(Named.from_proto(request.runtime))
        if request.HasField("runtime")
        else stored.get(request.snapshot_id)
        for request in requests
    ]


def _fail(result: pb.QueryResult, error: RewarmError) -> None:
    code = error.code.value[0]
    result.error.CopyFrom(pb.QueryError(code=code, reason=error.reason, message=error.message))
