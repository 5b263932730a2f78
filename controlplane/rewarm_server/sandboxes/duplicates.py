"""Decides which worker keeps a sandbox that several report. The latest requested launch wins."""

from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet


def ids_to_stop(fleet: Fleet, worker: Worker) -> list[str]:
    """Return the ids of the sandboxes that this worker must stop, since another keeps them.

    The list is empty for a rewarm-worker: the leader checkpoints and stops its duplicates.
    """
    if not fleet.duplicated or worker.access_digest:
        return []
    duplicated = fleet.duplicated.intersection(fleet.report(worker.id).sandboxes)
    return sorted(key for key in duplicated if choose_winner(fleet, key) not in (None, worker))


def choose_winner(fleet: Fleet, sandbox_id: str) -> Worker | None:
    """Return the live worker that keeps the sandbox, preferring the current launch's pool."""
    record, reservation = fleet.sandboxes.get(sandbox_id), fleet.reservations.get(sandbox_id)
    owner_id = reservation.worker_id if reservation else record.sandbox.worker_id if record else ""
    owner = fleet.workers.get(owner_id)

    def rank(worker: Worker) -> tuple[bool, float, float, str]:
        is_in_other_pool = owner is not None and owner.pool != worker.pool
        running = fleet.report(worker.id).sandboxes[sandbox_id]
        return is_in_other_pool, -running.launch_time, running.since, worker.id

    reporters = map(fleet.workers.get, fleet.reporters[sandbox_id])
    live = (worker for worker in reporters if worker and not worker.lost_time)
    return min(live, key=rank, default=None)
