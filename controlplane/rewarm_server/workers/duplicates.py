"""A sandbox that two workers report, as after the store has lost a reservation."""

from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet


def to_stop(fleet: Fleet, worker: Worker) -> list[str]:
    """Those of its sandboxes that another worker keeps."""
    if not fleet.duplicated:
        return []
    own = fleet.duplicated.intersection(fleet.report(worker.id).sandboxes)
    return sorted(each for each in own if _keeper(fleet, each) not in ("", worker.id))


def _keeper(fleet: Fleet, sandbox_id: str) -> str:
    """The first to start it, of those that are alive and in the pool that has the id."""
    record, reservation = fleet.sandboxes.get(sandbox_id), fleet.reservations.get(sandbox_id)
    holder_id = record.sandbox.worker_id if record else reservation.worker_id if reservation else ""
    holder = fleet.workers.get(holder_id)

    def rank(worker: Worker) -> tuple[bool, float, str]:
        is_outsider = holder is not None and holder.pool != worker.pool
        return is_outsider, fleet.report(worker.id).sandboxes[sandbox_id].since, worker.id

    reporters = map(fleet.workers.get, fleet.reporters[sandbox_id])
    alive = [worker for worker in reporters if worker and not worker.lost_time]
    return min(alive, key=rank).id if alive else ""
