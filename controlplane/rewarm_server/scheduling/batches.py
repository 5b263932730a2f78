"""Decides several Reserve requests as one edit, with the answers that they would get one by one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rewarm.errors import RewarmError
from rewarm_server.fleet.model import Reservation
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.zone_capacity import NoRoomForVirtualGpus
from rewarm_server.scheduling import reservations, starts
from rewarm_server.scheduling.reservations import ReserveSpec
from rewarm_server.scheduling.starts import Placement, Start
from rewarm_server.store.edit import Edit


class Answer(NamedTuple):
    result: Reservation | RewarmError
    start: Start | None = None


def place_one(
    fleet: Fleet, spec: ReserveSpec, now: float, tie_breaker: float, prefer: str
) -> Placement[Reservation]:
    edit, reservation = reservations.reserve(fleet, spec, now, tie_breaker, prefer)
    start = starts.classify(fleet, spec, reservation)
    return Placement(edit, reservation.worker_id, start, reservation)


def place_run(
    fleet: Fleet,
    specs: Sequence[ReserveSpec],
    now: float,
    tie_breaker: Callable[[], float],
    prefer: str,
    has_fresh_zones: bool,
) -> Placement[list[Answer]]:
    """Answer a run of the first specs, each as if the earlier ones were already committed.

    `prefer` applies to the first reservation, whose worker is the placement's. Unless
    `has_fresh_zones`, a refusal of virtual GPUs ends the run, so that Thunder can be asked again.
    """
    edit, answers = Edit(), list[Answer]()
    first: Placement[Reservation] | None = None
    with fleet.what_if() as assume:
        for spec in specs:
            try:
                placed = place_one(fleet, spec, now, tie_breaker(), "" if first else prefer)
            except RewarmError as refusal:
                if isinstance(refusal, NoRoomForVirtualGpus) and not has_fresh_zones:
                    if answers:
                        break
                    raise
                answers.append(Answer(refusal.with_traceback(None)))
                continue
            first = first or placed
            # Never mix renewals with new reservations, since a full store takes only renewals.
            if (placed.start is None) != (first.start is None):
                break
            edit.merge(placed.edit)
            assume(placed.result if placed.start else placed.result._replace(ttl=spec.ttl))
            answers.append(Answer(placed.result, placed.start))
    return Placement(edit, first.worker_id if first else "", None, answers)
