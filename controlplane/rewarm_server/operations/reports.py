"""Takes a registration or a heartbeat, with its report of the launches that the worker runs.

One edit changes the worker's record, its report, reservations, sandboxes and enrollments.
"""

from rewarm import v1 as pb
from rewarm._values.sandboxes import has_ended
from rewarm._values.times import seconds
from rewarm.errors import Unavailable
from rewarm_server.access.caller import Caller
from rewarm_server.fleet import keys
from rewarm_server.fleet.capacity_index import Usage
from rewarm_server.fleet.model import Report, ReportedSandbox, Resources, Worker
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations.context import Namespace
from rewarm_server.sandboxes import ownership, records
from rewarm_server.scheduling import reservations
from rewarm_server.store.edit import Edit
from rewarm_server.workers import registration
from rewarm_server.workers.registration import Heartbeat

Reporting = pb.RegisterWorkerRequest | Heartbeat


async def register_worker(
    namespace: Namespace, request: pb.RegisterWorkerRequest, caller: Caller
) -> Worker:
    """Register a worker, and return it as it is stored."""
    mirror, lease = namespace.mirror, namespace.policy.lease
    await mirror.transact(lambda fleet: on_register(fleet, request, caller, lease, mirror.now()))
    if (worker := mirror.view.workers.get(request.worker_id)) is None:
        raise Unavailable("CONTENTION", "the worker was deleted as it registered; try again")
    return worker


async def take_heartbeat(namespace: Namespace, request: Heartbeat, caller: Caller) -> Worker:
    """Renew a worker's lease. Heartbeats that change nothing else share one transaction."""
    mirror, lease = namespace.mirror, namespace.policy.lease

    def decide(fleet: Fleet) -> tuple[Edit, Worker]:
        return on_heartbeat(fleet, request, caller, lease, mirror.now())

    edit, worker = await mirror.decide(decide)
    only_renews = not (edit.writes or _has_report(request))
    if only_renews and await namespace.renewals.submit((worker, lease)):
        return worker
    return await mirror.transact(decide)


def on_register(
    fleet: Fleet, request: pb.RegisterWorkerRequest, caller: Caller, lease: float, now: float
) -> tuple[Edit, Worker]:
    edit, worker = registration.register(fleet, request, caller, lease, now)
    if _has_report(request):
        _accept(edit, fleet, worker, request, now)
    else:
        # A new process numbers its reports from the start. Until its first, the last one stands.
        _store(edit, fleet, worker, fleet.report(worker.id)._replace(sequence=0))
    return edit, worker


def on_heartbeat(
    fleet: Fleet, request: Heartbeat, caller: Caller, lease: float, now: float
) -> tuple[Edit, Worker]:
    edit, worker = registration.heartbeat(fleet, request, caller, lease)
    # Calls can overtake each other. Reports without a sequence number are taken as they come.
    is_outdated = 0 < request.report_sequence <= fleet.report(worker.id).sequence
    if _has_report(request) and not is_outdated:
        _accept(edit, fleet, worker, request, now)
    return edit, worker


def _has_report(request: Reporting) -> bool:
    return bool(request.report_sequence or request.sandboxes)


def _accept(edit: Edit, fleet: Fleet, worker: Worker, request: Reporting, now: float) -> None:
    """Store a report, and free the reservations of the sandboxes that have ended."""
    old = fleet.report(worker.id)
    known = {named.runtime.id: named for named in reversed(worker.runtimes)} | dict(old.runtimes)
    sandboxes, runtimes = {}, {}
    for entry in request.sandboxes:
        runtime_id, earlier = entry.runtime_id, old.sandboxes.get(entry.sandbox_id)
        if reservation := fleet.reservation_on(worker.id, entry.sandbox_id):
            runtime_id = reservation.runs_under.runtime.id
            known[runtime_id] = reservation.runs_under
        elif not runtime_id:
            runtime_id = earlier.runtime_id if earlier else worker.default_runtime.id
        if runtime_id in known:
            runtimes[runtime_id] = known[runtime_id]
        elif runtime_id in fleet.runtimes.by_id:
            runtimes[runtime_id] = NamedRuntime(fleet.runtimes.by_id[runtime_id], "")
        claimed = seconds(entry.create_time)
        sandboxes[entry.sandbox_id] = ReportedSandbox(
            Resources.from_proto(entry.resources),
            runtime_id,
            since=claimed or (earlier.since if earlier else now),
            # The store's clock counts before the worker's word.
            launch_time=(reservation.create_time if reservation else 0)
            or claimed
            or (earlier.launch_time if earlier else 0),
        )
    for sandbox_id in sandboxes.keys() ^ old.sandboxes.keys():
        edit.read(keys.RESERVATIONS + sandbox_id)
        if sandbox_id not in sandboxes:
            reservations.free_sandbox(edit, fleet, worker.id, sandbox_id)
        elif not fleet.reservation_on(worker.id, sandbox_id):
            edit.touch(keys.mark("sandbox", sandbox_id))
    for detail in request.sandbox_details:
        _accept_detail(edit, fleet, worker, detail, now, is_listed=detail.sandbox_id in sandboxes)
    # Every registration starts the count anew, even one whose list has no number.
    unnumbered = 0 if isinstance(request, pb.RegisterWorkerRequest) else old.sequence
    sequence = request.report_sequence or unnumbered
    _store(edit, fleet, worker, Report(sequence, sandboxes, runtimes, _withheld(worker, request)))


def _accept_detail(
    edit: Edit, fleet: Fleet, worker: Worker, detail: pb.Sandbox, now: float, *, is_listed: bool
) -> None:
    ownership.take_report(edit, fleet, worker, detail, now)
    # One that began and ended between two reports was never listed, and yet holds a reservation.
    stored = fleet.sandboxes.get(detail.sandbox_id)
    was_live = (
        stored
        and stored.sandbox.launch_id == detail.launch_id
        and records.is_live(fleet, stored.sandbox)
    )
    if was_live and has_ended(detail) and not is_listed:
        edit.read(keys.RESERVATIONS + detail.sandbox_id)
        reservations.free_sandbox(edit, fleet, worker.id, detail.sandbox_id)


def _withheld(worker: Worker, request: Reporting) -> Resources:
    """What is neither free nor taken by its own sandboxes."""
    if not request.HasField("free"):
        return Resources()
    capacity, free = worker.capacity, request.free
    own = [Usage.of(Resources.from_proto(each.resources)) for each in request.sandboxes]
    return Resources(
        max(0, capacity.cpu_millis - free.cpu_millis - sum(it.cpu_millis for it in own)),
        max(0, capacity.memory_bytes - free.memory_bytes - sum(it.memory_bytes for it in own)),
        max(0, capacity.gpu_count - free.gpu_count - sum(it.gpu_count for it in own)),
    )


def _store(edit: Edit, fleet: Fleet, worker: Worker, report: Report) -> None:
    if report != fleet.report(worker.id):
        edit.put(keys.REPORTS + worker.id, report.to_record())
