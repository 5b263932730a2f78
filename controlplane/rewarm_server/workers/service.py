"""The handlers of WorkerService."""

from collections.abc import AsyncIterator, Iterable, Iterator
from functools import lru_cache
from typing import TypeVar

from rewarm import v1 as pb
from rewarm._values.times import duration, timestamp
from rewarm.errors import Unavailable
from rewarm_server.fleet.feed import Change
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.rpc.call import Call
from rewarm_server.rpc.paging import Pager
from rewarm_server.store.edit import Edit
from rewarm_server.workers import drains, duplicates, registration, views
from rewarm_server.workers.liveness import Terms
from rewarm_server.workers.reports import Beat

BeatResponse = TypeVar("BeatResponse", pb.HeartbeatResponse, pb.StreamHeartbeatsResponse)

# Small enough that building one does not hold up queries.
_WATCH_MESSAGE_BYTES = 32 * 1024


async def register_worker(
    request: pb.RegisterWorkerRequest, call: Call
) -> pb.RegisterWorkerResponse:
    mirror, terms = call.mirror, call.namespace.terms
    await mirror.transact(
        lambda fleet: (
            registration.register(fleet, request, call.caller, terms.lease, mirror.now()),
            None,
        )
    )
    if (worker := mirror.view.workers.get(request.worker_id)) is None:
        raise Unavailable("CONTENTION", "the worker was deleted as it registered; try again")
    return pb.RegisterWorkerResponse(
        worker=views.whole(mirror.view, worker),
        lease_ttl=duration(terms.lease),
        heartbeat_interval=duration(terms.heartbeat_interval),
    )


async def heartbeat(request: pb.HeartbeatRequest, call: Call) -> pb.HeartbeatResponse:
    return await _beat(request, call, pb.HeartbeatResponse())


async def stream_heartbeats(
    request: pb.StreamHeartbeatsRequest, call: Call
) -> pb.StreamHeartbeatsResponse:
    return await _beat(request, call, pb.StreamHeartbeatsResponse())


async def _beat(request: Beat, call: Call, response: BeatResponse) -> BeatResponse:
    terms, mirror = call.namespace.terms, call.mirror

    def decide(fleet: Fleet) -> tuple[Edit, Worker]:
        return registration.heartbeat(fleet, request, call.caller, terms.lease, mirror.now())

    edit, worker = await mirror.decide(decide)
    is_plain = not (edit.writes or request.report_sequence or request.sandboxes)
    if not (is_plain and await call.namespace.renewals.submit((worker, terms.lease))):
        worker = await mirror.transact(decide)
    response.MergeFromString(_encoded(terms))
    response.report_sequence = mirror.view.report(worker.id).sequence
    response.register_time.CopyFrom(timestamp(worker.register_time))
    response.duplicate_sandbox_ids.extend(duplicates.to_stop(mirror.view, worker))
    return response


@lru_cache(16)
def _encoded(terms: Terms) -> bytes:
    lease, interval = duration(terms.lease), duration(terms.heartbeat_interval)
    return pb.HeartbeatResponse(lease_ttl=lease, heartbeat_interval=interval).SerializeToString()


async def get_worker(request: pb.GetWorkerRequest, call: Call) -> pb.GetWorkerResponse:
    call.caller.check_worker(request.worker_id, None)
    fleet = await call.mirror.latest()
    worker = fleet.worker(request.worker_id)
    call.caller.check_worker(worker.id, worker.pool)
    return pb.GetWorkerResponse(worker=views.whole(fleet, worker))


async def list_workers(request: pb.ListWorkersRequest, call: Call) -> pb.ListWorkersResponse:
    pager = Pager(request, call.namespace.name)
    fleet = await call.mirror.latest()
    workers = fleet.workers.in_order(request.pool, pager.after)
    page, token = pager.take((worker.id, views.listed(fleet, worker)) for worker in workers)
    return pb.ListWorkersResponse(workers=page, next_page_token=token)


async def delete_worker(request: pb.DeleteWorkerRequest, call: Call) -> pb.DeleteWorkerResponse:
    deleted = await call.mirror.transact(
        lambda fleet: registration.deregister(fleet, request, call.caller)
    )
    return pb.DeleteWorkerResponse(deleted=deleted)


async def watch_workers(
    request: pb.WatchWorkersRequest, call: Call
) -> AsyncIterator[pb.WatchWorkersResponse]:
    fleet = await call.mirror.latest()
    with fleet.feed.subscribe() as position:
        # Taken with no `await` since subscribing, so the feed continues exactly from here.
        standing = (Change(*each) for each in fleet.workers.as_they_stand())
        for message in _messages(standing, synced=True):
            yield message
        while True:
            changes = await fleet.feed.read(position)
            position += len(changes)
            for message in _messages(changes):
                yield message


def _messages(changes: Iterable[Change], synced: bool = False) -> Iterator[pb.WatchWorkersResponse]:
    message, size = pb.WatchWorkersResponse(), 0
    for worker, status, deleted in changes:
        if size > _WATCH_MESSAGE_BYTES:
            yield message
            message, size = pb.WatchWorkersResponse(), 0
        size += message.changes.add(
            worker=views.watched(worker, status), deleted=deleted
        ).ByteSize()
    message.synced = synced
    yield message


async def drain_worker(request: pb.DrainWorkerRequest, call: Call) -> pb.DrainWorkerResponse:
    return await call.mirror.transact(lambda fleet: drains.drain(fleet, request, call.mirror.now()))


async def resume_worker(request: pb.ResumeWorkerRequest, call: Call) -> pb.ResumeWorkerResponse:
    return await call.mirror.transact(lambda fleet: drains.resume(fleet, request))


async def list_drains(request: pb.ListDrainsRequest, call: Call) -> pb.ListDrainsResponse:
    pager = Pager(request, call.namespace.name)
    page, token = pager.take_sorted((await call.mirror.latest()).drains)
    return pb.ListDrainsResponse(drains=page, next_page_token=token)
