"""Handles a registration or a heartbeat, with its report of the launches that the worker runs.

One edit changes the worker's record, its report, reservations, sandboxes and enrollments.
"""

from rewarm import v1 as pb
from rewarm._values.sandboxes import has_ended
from rewarm._values.times import seconds
from rewarm.errors import Unavailable
from rewarm_server.access.caller import Caller
from rewarm_server.fleet import keys
from rewarm_server.fleet.capacity_index import Usage
from rewarm_server.fleet.model import Report, ReportedSandbox, Reservation, Resources, Worker
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations.context import Namespace
from rewarm_server.sandboxes import ownership, records
from rewarm_server.scheduling import reservations
from rewarm_server.store.edit import Edit
from rewarm_server.workers import registration
from rewarm_server.workers.registration import Heartbeat

_Request = pb.RegisterWorkerRequest | Heartbeat


async def register_worker(
    namespace: Namespace, request: pb.RegisterWorkerRequest, caller: Caller
) -> Worker:
    """Register a worker, and return it as it is stored."""
    mirror, lease = namespace.mirror, namespace.policy.lease
    await mirror.transact(lambda fleet: on_register(fleet, request, caller, lease, mirror.now()))
    if (worker := mirror.view.workers.get(request.worker_id)) is None:
        raise Unavailable("CONTENTION", "the worker was deleted as it registered; try again")
    return worker


async def handle_heartbeat(namespace: Namespace, request: Heartbeat, caller: Caller) -> Worker:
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
        _apply_report(edit, fleet, worker, request, now)
    else:
        # A new process restarts its sequence. The stored report stays until it sends one.
        _put_report(edit, fleet, worker, fleet.report(worker.id)._replace(sequence=0))
    return edit, worker


def on_heartbeat(
    fleet: Fleet, request: Heartbeat, caller: Caller, lease: float, now: float
) -> tuple[Edit, Worker]:
    edit, worker = registration.heartbeat(fleet, request, caller, lease)
    # Calls can arrive out of order. A report without a sequence number is always accepted.
    is_outdated = 0 < request.report_sequence <= fleet.report(worker.id).sequence
    if _has_report(request) and not is_outdated:
        _apply_report(edit, fleet, worker, request, now)
    return edit, worker


def _has_report(request: _Request) -> bool:
    return bool(request.report_sequence or request.sandboxes)


def _apply_report(edit: Edit, fleet: Fleet, worker: Worker, request: _Request, now: float) -> None:
    """Store a report, and free the reservations of the sandboxes that have ended."""
    old = fleet.report(worker.id)
    by_id = {named.runtime.id: named for named in reversed(worker.runtimes)} | dict(old.runtimes)
    sandboxes, runtimes = {}, {}
    for entry in request.sandboxes:
        runtime_id, previous = entry.runtime_id, old.sandboxes.get(entry.sandbox_id)
        if reservation := _find_reservation(fleet, worker, entry):
            runtime_id = reservation.sandbox_runtime.runtime.id
            by_id[runtime_id] = reservation.sandbox_runtime
        elif not runtime_id:
            runtime_id = previous.runtime_id if previous else worker.default_runtime.id
        if runtime_id in by_id:
            runtimes[runtime_id] = by_id[runtime_id]
        elif runtime_id in fleet.runtimes.by_id:
            runtimes[runtime_id] = NamedRuntime(fleet.runtimes.by_id[runtime_id], "")
        reported_time = seconds(entry.create_time)
        sandboxes[entry.sandbox_id] = ReportedSandbox(
            Resources.from_proto(entry.resources),
            runtime_id,
            since=reported_time or (previous.since if previous else now),
            # Prefer the store's clock to the time that the worker reports.
            launch_time=(reservation.create_time if reservation else 0)
            or reported_time
            or (previous.launch_time if previous else 0),
        )
    # Keep the runtime of a reboot's frozen source. It is not in `sandboxes`, but may be thawed.
    frozen = (it for it in request.sandbox_details if it.HasField("handover") and not has_ended(it))
    runtimes |= {it.runtime_id: by_id[it.runtime_id] for it in frozen if it.runtime_id in by_id}
    for sandbox_id in sandboxes.keys() ^ old.sandboxes.keys():
        edit.read(keys.RESERVATIONS + sandbox_id)
        if sandbox_id not in sandboxes:
            reservations.free_sandbox(edit, fleet, worker.id, sandbox_id)
        elif not fleet.reservation_on(worker.id, sandbox_id):
            edit.touch(keys.mark("sandbox", sandbox_id))
    for detail in request.sandbox_details:
        _apply_detail(edit, fleet, worker, detail, now, is_listed=detail.sandbox_id in sandboxes)
    # Every registration resets the sequence, even if its report has no number.
    default_sequence = 0 if isinstance(request, pb.RegisterWorkerRequest) else old.sequence
    sequence = request.report_sequence or default_sequence
    report = Report(sequence, sandboxes, runtimes, _withheld(worker, request))
    _put_report(edit, fleet, worker, report)


def _find_reservation(
    fleet: Fleet, worker: Worker, entry: pb.ReportedSandbox
) -> Reservation | None:
    """Return the launch's reservation, ignoring a later one that is for its reboot."""
    found = fleet.reservation_on(worker.id, entry.sandbox_id)
    is_later = found and worker.access_digest and 0 < seconds(entry.create_time) < found.create_time
    return None if is_later else found


def _apply_detail(
    edit: Edit, fleet: Fleet, worker: Worker, detail: pb.Sandbox, now: float, *, is_listed: bool
) -> None:
    ownership.apply_report(edit, fleet, worker, detail, now)
    # A launch that began and ended between two reports was never listed, but has a reservation.
    stored = fleet.sandboxes.get(detail.sandbox_id)
    if is_listed or not stored or stored.sandbox.launch_id != detail.launch_id:
        return
    if has_ended(detail) and records.is_live(fleet, stored.sandbox):
        edit.read(keys.RESERVATIONS + detail.sandbox_id)
        reservations.free_sandbox(edit, fleet, worker.id, detail.sandbox_id)


def _withheld(worker: Worker, request: _Request) -> Resources:
    """Return the capacity that is neither free nor used by the worker's own sandboxes."""
    if not request.HasField("free"):
        return Resources()
    capacity, free = worker.capacity, request.free
    used = [Usage.of(Resources.from_proto(sandbox.resources)) for sandbox in request.sandboxes]
    return Resources(
        max(0, capacity.cpu_millis - free.cpu_millis - sum(usage.cpu_millis for usage in used)),
        max(
            0, capacity.memory_bytes - free.memory_bytes - sum(usage.memory_bytes for usage in used)
        ),
        max(0, capacity.gpu_count - free.gpu_count - sum(usage.gpu_count for usage in used)),
    )


def _put_report(edit: Edit, fleet: Fleet, worker: Worker, report: Report) -> None:
    if report != fleet.report(worker.id):
        edit.put(keys.REPORTS + worker.id, report.to_record())
