"""Why not: each worker that does not fit, counted once under the first reason that applies."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.text import count, enum_word, quote, shorten
from rewarm.compat import Mismatch, Runtime
from rewarm_server.fleet.bitmaps import Slots, union
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.runtime_index import CompatibleWorkers
from rewarm_server.fleet.state import Fleet
from rewarm_server.scheduling.selection import Query, compatible_workers, filters

CAUSES_PER_REASON = 5
_STATES = {
    pb.WORKER_STATE_LOST: pb.REJECTION_REASON_LOST,
    pb.WORKER_STATE_DRAINING: pb.REJECTION_REASON_DRAINING,
    pb.WORKER_STATE_UNHEALTHY: pb.REJECTION_REASON_UNHEALTHY,
}
_mismatch = lru_cache(65_536)(compat.mismatch)


class _Cause(NamedTuple):
    reason: pb.RejectionReason.ValueType
    detail: str
    slots: Slots
    attribute: str = ""


def explain(fleet: Fleet, query: Query, reach: CompatibleWorkers) -> list[pb.Rejection]:
    workers = fleet.workers
    if not workers:
        return [
            pb.Rejection(reason=pb.REJECTION_REASON_EMPTY_FLEET, detail="no worker is registered")
        ]
    if query.worker_id:
        worker = workers.get(query.worker_id)
        return among(fleet, query, workers.named([worker.id]), worker) if worker else []
    if reach.rejections is None:
        offered = fleet.runtimes.by_id.values()
        causes = _runtime_causes(fleet, query, reach, workers.everyone, offered)
        reach.rejections = _condense(fleet, causes)
    return reach.rejections + _condense(fleet, _other_causes(fleet, query, reach.workers))


def among(fleet: Fleet, query: Query, scope: Slots, example: Worker) -> list[pb.Rejection]:
    """For some of the workers. Of the runtimes that do not match, only the example's are told."""
    reach, offered = compatible_workers(fleet, query), (each.runtime for each in example.runtimes)
    unsuited = _condense(fleet, _runtime_causes(fleet, query, reach, scope, offered))
    return unsuited + _condense(fleet, _other_causes(fleet, query, scope & reach.workers))


def word(reason: pb.RejectionReason.ValueType) -> str:
    return enum_word(pb.RejectionReason, reason)


def summarise(rejections: Sequence[pb.Rejection]) -> str:
    """One line, with the workers that came nearest first."""
    parts = []
    for each in sorted(rejections, key=lambda each: (-each.reason, -each.worker_count))[:3]:
        who = f"{count(each.worker_count, 'worker')} ({word(each.reason)}): "
        parts.append((who if each.worker_count else "") + shorten(each.detail, 300))
    return "; ".join(parts) + ("; and more" if len(rejections) > len(parts) else "")


def closest(need: Runtime, offered: Iterable[Runtime]) -> Mismatch | None:
    """What keeps the nearest of a worker's runtimes from matching, or None if one matches."""
    misses = [_mismatch(need, runtime) for runtime in offered]
    return min(filter(None, misses), key=lambda miss: miss.distance) if all(misses) else None


def _runtime_causes(
    fleet: Fleet, query: Query, reach: CompatibleWorkers, scope: Slots, offered: Iterable[Runtime]
) -> Iterator[_Cause]:
    left = scope - reach.workers
    for (key, value), slots in reach.blocked.items():
        why = fleet.runtimes.blocks[key, value].reason
        detail = f"runtimes with {key}={quote(value)} are blocked" + (f": {why}" if why else "")
        yield _Cause(pb.REJECTION_REASON_BLOCKED, detail, left & slots, key)
        left -= slots
    for why, slots in reach.cold_only.items():
        yield _Cause(pb.REJECTION_REASON_COLD_ONLY, why, left & slots)
        left -= slots
    # Nearest first, so that each worker is claimed by the closest of its runtimes.
    for miss, slots in sorted(
        _misses(fleet, query, offered), key=lambda each: (each[0].distance, each[0].detail)
    ):
        yield _Cause(miss.reason, miss.detail, left & slots, miss.attribute)
        left -= slots


def _misses(
    fleet: Fleet, query: Query, offered: Iterable[Runtime]
) -> Iterator[tuple[Mismatch, Slots]]:
    index = fleet.runtimes
    for runtime in offered:
        if query.need:
            if miss := _mismatch(query.need, runtime):
                yield miss, index.offering.of(runtime.id)
        elif query.sandbox_class not in ("", runtime.sandbox_class):
            detail = (
                f'sandbox_class: "{query.sandbox_class}" wanted, '
                f'and the default runtime is "{runtime.sandbox_class}"'
            )
            yield (
                Mismatch(pb.REJECTION_REASON_SANDBOX_CLASS, detail),
                index.defaulting.of(runtime.id),
            )


def _other_causes(fleet: Fleet, query: Query, suited: Slots) -> Iterator[_Cause]:
    workers = fleet.workers
    if unready := suited - workers.ready:
        for status, slots in workers.by_status.items():
            if unready.intersect(slots):
                yield _Cause(_STATES[status.state], status.reason, unready & slots)
    left = suited & workers.ready
    for reason, passing, describe in filters(fleet, query):
        if failing := left - passing:
            yield _Cause(reason, describe(workers.by_slot[failing.min()]), failing)
            left &= passing


def _condense(fleet: Fleet, causes: Iterable[_Cause]) -> list[pb.Rejection]:
    """Merge equal causes, and fold each reason's rarest ones into one entry."""
    by_reason: dict[pb.RejectionReason.ValueType, dict[str, _Cause]] = {}
    for cause in causes:
        if cause.slots:
            alike = by_reason.setdefault(cause.reason, {})
            if same := alike.get(cause.detail):
                cause = cause._replace(slots=same.slots | cause.slots)
            alike[cause.detail] = cause
    rejections = []
    for reason, alike in sorted(by_reason.items()):
        shown = sorted(alike.values(), key=lambda cause: -len(cause.slots))
        if len(rest := shown[CAUSES_PER_REASON:]) > 1:
            slots = union(cause.slots for cause in rest)
            shown[CAUSES_PER_REASON:] = [_Cause(reason, count(len(rest), "other cause"), slots)]
        rejections += [
            pb.Rejection(
                reason=reason,
                detail=cause.detail,
                attribute=cause.attribute,
                worker_count=len(cause.slots),
                worker_ids=fleet.workers.sample_ids(cause.slots),
            )
            for cause in shown
        ]
    return rejections
