"""Converts a worker to its API message, at three levels of detail."""

from rewarm import v1 as pb
from rewarm._values.times import timestamp
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.worker_index import Status


def for_watch(worker: Worker, status: Status) -> pb.Worker:
    default, name = worker.runtimes[0]
    return pb.Worker(
        worker_id=worker.id,
        default_runtime=pb.SandboxRuntime(sandbox_class=default.sandbox_class, name=name),
        default_runtime_id=default.id,
        restorable_runtime_ids=[named.runtime.id for named in worker.runtimes[1:]],
        capacity=worker.capacity_proto(),
        pool=worker.pool,
        sandbox_class=worker.sandbox_class,
        labels=dict(worker.labels),
        address=worker.address,
        machine_id=worker.machine_id,
        instance_id=worker.instance_id,
        state=status.state,
        state_reason=status.reason,
        revision=worker.revision,
        register_time=timestamp(worker.register_time),
        cold_only_reason=worker.cold_only_reason,
        hosts_sandboxes=bool(worker.access_digest),
        snapshot_store=worker.snapshot_store,
        capabilities=worker.capabilities,
        snapshot_formats=worker.snapshot_formats,
    )


def for_list(fleet: Fleet, worker: Worker) -> pb.Worker:
    message = for_watch(worker, fleet.workers.status(worker.id))
    message.free.CopyFrom(fleet.capacity.free(worker).to_proto())
    message.sandbox_count = fleet.capacity.used(worker.id).sandboxes
    return message


def for_get(fleet: Fleet, worker: Worker) -> pb.Worker:
    message = for_list(fleet, worker)
    message.default_runtime.CopyFrom(worker.runtimes[0].to_proto())
    message.restorable_runtimes.extend(named.to_proto() for named in worker.runtimes[1:])
    for sandbox_id, reported in sorted(fleet.report(worker.id).sandboxes.items()):
        message.sandboxes.add(
            sandbox_id=sandbox_id,
            resources=reported.resources.to_proto(),
            runtime_id=reported.runtime_id,
            create_time=timestamp(reported.since),
        )
    return message
