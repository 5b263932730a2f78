"""Takes a worker's report: the launches that it runs, and what they hold."""

from rewarm import v1 as pb
from rewarm._values.sandboxes import has_ended
from rewarm._values.times import seconds
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Report, Resources, Running, Worker
from rewarm_server.fleet.room_index import Usage
from rewarm_server.fleet.runtimes import Named
from rewarm_server.fleet.state import Fleet
from rewarm_server.sandboxes import ownership, records
from rewarm_server.store.edit import Edit
from rewarm_server.thunder import enrollments

Beat = pb.HeartbeatRequest | pb.StreamHeartbeatsRequest
Reporting = pb.RegisterWorkerRequest | Beat


def is_report(request: Reporting) -> bool:
    return bool(request.report_sequence or request.sandboxes)


def is_news(fleet: Fleet, request: Beat) -> bool:
    """Calls can overtake each other. Entries without a sequence are taken as they come."""
    if request.report_sequence:
        return request.report_sequence > fleet.report(request.worker_id).sequence
    return is_report(request)


def accept(edit: Edit, fleet: Fleet, worker: Worker, request: Reporting, now: float) -> None:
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
            runtimes[runtime_id] = Named(fleet.runtimes.by_id[runtime_id], "")
        claimed = seconds(entry.create_time)
        sandboxes[entry.sandbox_id] = Running(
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
            end_sandbox(edit, fleet, worker.id, sandbox_id)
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
        end_sandbox(edit, fleet, worker.id, detail.sandbox_id)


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


def end_sandbox(edit: Edit, fleet: Fleet, worker_id: str, sandbox_id: str) -> Edit:
    """Free what it holds on this worker: its room, and its virtual GPUs."""
    if fleet.reservation_on(worker_id, sandbox_id):
        edit.delete(keys.RESERVATIONS + sandbox_id)
    enrollments.end_client(edit, fleet, worker_id, sandbox_id)
    return edit


def restart_sequence(edit: Edit, fleet: Fleet, worker: Worker) -> None:
    """A process that registers counts from the start. Until it reports, the last list stands."""
    _store(edit, fleet, worker, fleet.report(worker.id)._replace(sequence=0))


def restamp(edit: Edit, fleet: Fleet, worker: Worker, sandbox_id: str, named: Named) -> None:
    """A sandbox turns out to run under another runtime than it was reserved for."""
    edit.read(keys.REPORTS + worker.id)
    report = fleet.report(worker.id)
    if running := report.sandboxes.get(sandbox_id):
        sandboxes = {**report.sandboxes, sandbox_id: running._replace(runtime_id=named.runtime.id)}
        runtimes = {**report.runtimes, named.runtime.id: named}
        _store(edit, fleet, worker, report._replace(sandboxes=sandboxes, runtimes=runtimes))


def _store(edit: Edit, fleet: Fleet, worker: Worker, report: Report) -> None:
    if report != fleet.report(worker.id):
        edit.put(keys.REPORTS + worker.id, report.to_record())
