"""Decides who keeps a sandbox that two workers report: the one whose launch was asked for last."""

from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet


def to_stop(fleet: Fleet, worker: Worker) -> list[str]:
    """List the sandboxes that this worker must stop, since another keeps them.

    A rewarm-worker gets none: the leader checkpoints its sandboxes before it ends them.
    """
    if not fleet.duplicated or worker.access_digest:
        return []
    own = fleet.duplicated.intersection(fleet.report(worker.id).sandboxes)
    return sorted(each for each in own if keeper(fleet, each) not in (None, worker))


def keeper(fleet: Fleet, sandbox_id: str) -> Worker | None:
    """Choose among the reporters that are alive, and first those in the pool that has the id."""
    record, reservation = fleet.sandboxes.get(sandbox_id), fleet.reservations.get(sandbox_id)
    holder_id = reservation.worker_id if reservation else record.sandbox.worker_id if record else ""
    holder = fleet.workers.get(holder_id)

    def rank(worker: Worker) -> tuple[bool, float, float, str]:
        is_outsider = holder is not None and holder.pool != worker.pool
        running = fleet.report(worker.id).sandboxes[sandbox_id]
        return is_outsider, -running.launch_time, running.since, worker.id

    reporters = map(fleet.workers.get, fleet.reporters[sandbox_id])
    return min((each for each in reporters if each and not each.lost_time), key=rank, default=None)
