"""Why a start is warm or cold, in one of a few words that a metric can carry."""

from typing import Generic, NamedTuple, TypeVar

from rewarm import v1 as pb
from rewarm_server.fleet.model import Reservation
from rewarm_server.fleet.state import Fleet
from rewarm_server.scheduling import rejections, selection
from rewarm_server.scheduling.reservations import ReserveSpec
from rewarm_server.store.edit import Edit

T = TypeVar("T")

FITS, NO_SNAPSHOT, RESTORE_FAILED = "fits", "no-snapshot", "restore-failed"


class Start(NamedTuple):
    pool: str
    reason: str
    """One of the three above, or the word for a RejectionReason."""

    @property
    def kind(self) -> str:
        return "warm" if self.reason == FITS else "cold"

    @property
    def is_fallback(self) -> bool:
        """Whether the sandbox starts cold although a restore was asked for."""
        return self.reason not in (FITS, NO_SNAPSHOT)


class Placement(NamedTuple, Generic[T]):
    """A decision to put a sandbox on a worker."""

    edit: Edit
    worker_id: str
    start: Start | None
    """None if an earlier call has made the reservation."""
    result: T


def classify(fleet: Fleet, order: ReserveSpec, reservation: Reservation) -> Start | None:
    """`fleet` is what the reservation was decided on. None if that only renews it."""
    if reservation.sandbox_id in fleet.reservations:
        return None
    worker = fleet.worker(reservation.worker_id)
    if not reservation.cold_reason:
        return Start(worker.pool, FITS)
    if not order.need:
        return Start(worker.pool, NO_SNAPSHOT)
    if order.failed_on:
        return Start(worker.pool, RESTORE_FAILED)
    # Whoever came nearest, of those that were asked for. Another pool's troubles are no reason.
    query = order.query()
    asked = fleet.workers.named([query.worker_id]) if query.worker_id else fleet.workers.everyone
    for reason, passing, _ in selection.filters(fleet, query):
        if reason == pb.REJECTION_REASON_SELECTOR:
            asked = asked & passing
    against = rejections.among(fleet, query, asked, worker)
    return Start(worker.pool, rejections.word(max(each.reason for each in against)))
