"""The handlers of WorkerService."""

from collections.abc import AsyncIterator, Iterable, Iterator
from functools import lru_cache
from typing import TypeVar

from rewarm import v1 as pb
from rewarm._values.times import duration, timestamp
from rewarm_server.api.paging import Pager
from rewarm_server.fleet.feed import Change
from rewarm_server.operations import reports
from rewarm_server.rpc.call import Call
from rewarm_server.sandboxes import duplicates
from rewarm_server.workers import drains, registration, views
from rewarm_server.workers.liveness import LeasePolicy
from rewarm_server.workers.registration import Heartbeat

Response = TypeVar("Response", pb.HeartbeatResponse, pb.StreamHeartbeatsResponse)

# A watch's messages are small, so that building one does not delay queries.
_WATCH_MESSAGE_BYTES = 32 * 1024


async def register_worker(
    request: pb.RegisterWorkerRequest, call: Call
) -> pb.RegisterWorkerResponse:
    policy = call.namespace.policy
    worker = await reports.register_worker(call.namespace, request, call.caller)
    response = pb.RegisterWorkerResponse(
        lease_ttl=duration(policy.lease), heartbeat_interval=duration(policy.heartbeat_interval)
    )
    views.for_get(call.mirror.view, worker, response.worker)
    return response


async def heartbeat(request: pb.HeartbeatRequest, call: Call) -> pb.HeartbeatResponse:
    return await _handle_heartbeat(request, call, pb.HeartbeatResponse())


async def stream_heartbeats(
    request: pb.StreamHeartbeatsRequest, call: Call
) -> pb.StreamHeartbeatsResponse:
    return await _handle_heartbeat(request, call, pb.StreamHeartbeatsResponse())


async def _handle_heartbeat(request: Heartbeat, call: Call, response: Response) -> Response:
    policy, mirror = call.namespace.policy, call.mirror
    worker = await reports.handle_heartbeat(call.namespace, request, call.caller)
    response.MergeFromString(_encode_lease_fields(policy))
    response.report_sequence = mirror.view.report(worker.id).sequence
    response.register_time.CopyFrom(timestamp(worker.register_time))
    response.duplicate_sandbox_ids.extend(duplicates.ids_to_stop(mirror.view, worker))
    return response


@lru_cache(16)
def _encode_lease_fields(policy: LeasePolicy) -> bytes:
    lease, interval = duration(policy.lease), duration(policy.heartbeat_interval)
    return pb.HeartbeatResponse(lease_ttl=lease, heartbeat_interval=interval).SerializeToString()


async def get_worker(request: pb.GetWorkerRequest, call: Call) -> pb.GetWorkerResponse:
    fleet = await call.mirror.latest()
    worker = call.caller.find_worker(fleet, request.worker_id)
    return pb.GetWorkerResponse(worker=views.for_get(fleet, worker, pb.Worker()))


async def list_workers(request: pb.ListWorkersRequest, call: Call) -> pb.ListWorkersResponse:
    pager = Pager(request, call.namespace.name)
    fleet = await call.mirror.latest()
    workers = fleet.workers.in_order(request.pool, pager.after)
    response = pb.ListWorkersResponse()
    add = response.workers.add
    entries = ((worker.id, views.for_list(fleet, worker, add())) for worker in workers)
    page, response.next_page_token = pager.take(entries)
    # The pager has looked at one more, to see whether the list goes on.
    del response.workers[len(page) :]
    return response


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
        # There is no `await` between subscribing and this copy, so no change is missed or repeated.
        initial = (Change(*entry) for entry in fleet.workers.copy_statuses())
        for message in _batches(initial, synced=True):
            yield message
        while True:
            changes = await fleet.feed.read(position)
            position += len(changes)
            for message in _batches(changes):
                yield message


def _batches(changes: Iterable[Change], synced: bool = False) -> Iterator[pb.WatchWorkersResponse]:
    message, size = pb.WatchWorkersResponse(), 0
    for worker, status, deleted in changes:
        if size > _WATCH_MESSAGE_BYTES:
            yield message
            message, size = pb.WatchWorkersResponse(), 0
        change = message.changes.add(deleted=deleted)
        views.for_watch(worker, status, change.worker)
        size += change.ByteSize()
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
