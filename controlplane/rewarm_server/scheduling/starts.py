"""Classifies a start as warm or cold, with a short reason that can be a metric's label."""

from typing import Generic, NamedTuple, TypeVar

from rewarm import v1 as pb
from rewarm_server.fleet.model import Reservation
from rewarm_server.fleet.state import Fleet
from rewarm_server.scheduling import rejections, selection
from rewarm_server.scheduling.reservations import ReserveSpec
from rewarm_server.store.edit import Edit

T = TypeVar("T")

FITS, NO_SNAPSHOT, RESTORE_FAILED, REBOOT = "fits", "no-snapshot", "restore-failed", "reboot"


class Start(NamedTuple):
    pool: str
    reason: str
    """This is one of the constants above, or the name of a RejectionReason."""

    @property
    def kind(self) -> str:
        return {FITS: "warm", REBOOT: "files"}.get(self.reason, "cold")

    @property
    def is_fallback(self) -> bool:
        """Return whether the sandbox starts cold although a restore was requested."""
        return self.reason not in (FITS, NO_SNAPSHOT, REBOOT)


class Placement(NamedTuple, Generic[T]):
    """A decision to put a sandbox on a worker."""

    edit: Edit
    worker_id: str
    start: Start | None
    """This is None if an earlier call made the reservation."""
    result: T


def classify(fleet: Fleet, spec: ReserveSpec, reservation: Reservation) -> Start | None:
    """Classify a new reservation, or return None for a renewal. `fleet` is the state before it."""
    if reservation.sandbox_id in fleet.reservations:
        return None
    worker = fleet.worker(reservation.worker_id)
    if not reservation.cold_reason:
        return Start(worker.pool, FITS)
    if not (spec.requirements or spec.request.template_id):
        return Start(worker.pool, NO_SNAPSHOT)
    if spec.cold_only_worker_ids:
        return Start(worker.pool, RESTORE_FAILED)
    # Use the closest miss among the selected workers. Those of other pools are irrelevant.
    query, _ = spec.variant_query(fleet)
    scope = (
        fleet.workers.slots_of([query.worker_id]) if query.worker_id else fleet.workers.all_slots
    )
    for reason, passing, _ in selection.filters(fleet, query):
        if reason == pb.REJECTION_REASON_SELECTOR:
            scope = scope & passing
    closest, *_ = rejections.closest_first(rejections.explain_among(fleet, query, scope, worker))
    return Start(worker.pool, rejections.reason_name(closest.reason))
