"""Converts a worker to its API message, at three levels of detail.

Each function fills in an empty message and returns it, so that a response needs no copy of it.
"""

from functools import lru_cache

from rewarm import v1 as pb
from rewarm._values.times import set_timestamp
from rewarm_server.fleet.model import Resources, Worker
from rewarm_server.fleet.runtimes import CACHED_RUNTIMES, NamedRuntime
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.worker_index import Status


def for_watch(worker: Worker, status: Status, message: pb.Worker) -> pb.Worker:
    # Merging the fields that many workers have in common is several times faster than setting them.
    offer = worker.capacity, worker.max_sandboxes, worker.capabilities, worker.snapshot_formats
    message.MergeFromString(_encode_runtimes(worker.runtimes) + _encode_offer(*offer))
    message.worker_id = worker.id
    message.pool = worker.pool
    message.sandbox_class = worker.sandbox_class
    message.address = worker.address
    message.machine_id = worker.machine_id
    message.instance_id = worker.instance_id
    message.state, message.state_reason = status
    message.revision = worker.revision
    message.cold_only_reason = worker.cold_only_reason
    message.hosts_sandboxes = bool(worker.access_digest)
    message.snapshot_store = worker.snapshot_store
    set_timestamp(message.register_time, worker.register_time)
    labels = message.labels
    for key, value in worker.labels:
        labels[key] = value
    return message


def for_list(fleet: Fleet, worker: Worker, message: pb.Worker) -> pb.Worker:
    for_watch(worker, fleet.workers.status(worker.id), message)
    fleet.capacity.free(worker).fill(message.free)
    message.sandbox_count = fleet.capacity.sandbox_count(worker)
    return message


def for_get(fleet: Fleet, worker: Worker, message: pb.Worker) -> pb.Worker:
    for_list(fleet, worker, message)
    message.default_runtime.CopyFrom(worker.runtimes[0].to_proto())
    for named in worker.runtimes[1:]:
        message.restorable_runtimes.append(named.to_proto())
    for sandbox_id, reported in sorted(fleet.report(worker.id).sandboxes.items()):
        sandbox = message.sandboxes.add(sandbox_id=sandbox_id, runtime_id=reported.runtime_id)
        reported.resources.fill(sandbox.resources)
        set_timestamp(sandbox.create_time, reported.since)
    return message


@lru_cache(CACHED_RUNTIMES)
def _encode_runtimes(runtimes: tuple[NamedRuntime, ...]) -> bytes:
    default, name = runtimes[0]
    return pb.Worker(
        default_runtime=pb.SandboxRuntime(sandbox_class=default.sandbox_class, name=name),
        default_runtime_id=default.id,
        restorable_runtime_ids=[named.runtime.id for named in runtimes[1:]],
    ).SerializeToString()


@lru_cache(1024)
def _encode_offer(
    capacity: Resources, max_sandboxes: int, capabilities: tuple[str, ...], formats: tuple[int, ...]
) -> bytes:
    return pb.Worker(
        capacity=pb.Capacity(**capacity._asdict(), max_sandboxes=max_sandboxes),
        capabilities=capabilities,
        snapshot_formats=formats,
    ).SerializeToString()
