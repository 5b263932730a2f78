"""Explains why workers do not fit. Each is counted once, under the first reason that applies."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.text import count, format_enum, quote, shorten
from rewarm.compat import Mismatch, Runtime
from rewarm_server.fleet.bitmaps import Slots, union
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.runtime_index import CompatibleWorkers
from rewarm_server.fleet.state import Fleet
from rewarm_server.scheduling.selection import Query, compatible_workers, filters

CAUSES_PER_REASON = 5
_REASON_BY_STATE = {
    pb.WORKER_STATE_LOST: pb.REJECTION_REASON_LOST,
    pb.WORKER_STATE_DRAINING: pb.REJECTION_REASON_DRAINING,
    pb.WORKER_STATE_UNHEALTHY: pb.REJECTION_REASON_UNHEALTHY,
}
# The reasons in the order of their checks. A worker that fails a later one came closer to fitting.
_IN_ORDER = (
    *range(pb.REJECTION_REASON_SELECTOR + 1),
    pb.REJECTION_REASON_RETIRED,
    pb.REJECTION_REASON_NOT_HOLDER,
    pb.REJECTION_REASON_CAPABILITY,
    pb.REJECTION_REASON_NO_VARIANT,
    pb.REJECTION_REASON_EXCLUDED,
    pb.REJECTION_REASON_NO_ROOM,
    pb.REJECTION_REASON_EMPTY_FLEET,
)
_mismatch = lru_cache(65_536)(compat.mismatch)


class _Cause(NamedTuple):
    reason: pb.RejectionReason.ValueType
    detail: str
    slots: Slots
    attribute: str = ""


def explain(fleet: Fleet, query: Query, compatible: CompatibleWorkers) -> list[pb.Rejection]:
    workers = fleet.workers
    if not workers:
        detail = "no worker is registered"
        return [pb.Rejection(reason=pb.REJECTION_REASON_EMPTY_FLEET, detail=detail)]
    if query.worker_id:
        worker = workers.get(query.worker_id)
        return explain_among(fleet, query, workers.slots_of([worker.id]), worker) if worker else []
    if compatible.rejections is None:
        offered = fleet.runtimes.by_id.values()
        causes = _runtime_causes(fleet, query, workers.all_slots, offered)
        compatible.rejections = _merge_causes(fleet, causes)
    causes = _other_causes(fleet, query, compatible.workers)
    return compatible.rejections + _merge_causes(fleet, causes)


def explain_among(fleet: Fleet, query: Query, scope: Slots, example: Worker) -> list[pb.Rejection]:
    """Explain the rejections within `scope`, comparing only the example's runtimes."""
    offered = (named.runtime for named in example.runtimes)
    mismatched = _merge_causes(fleet, _runtime_causes(fleet, query, scope, offered))
    compatible = scope & compatible_workers(fleet, query).workers
    return mismatched + _merge_causes(fleet, _other_causes(fleet, query, compatible))


def reason_name(reason: pb.RejectionReason.ValueType) -> str:
    return format_enum(pb.RejectionReason, reason)


def closest_first(rejections: Iterable[pb.Rejection]) -> list[pb.Rejection]:
    """Sort the rejections by how close their workers came to fitting, and then by their number."""
    return sorted(rejections, key=lambda it: (-_IN_ORDER.index(it.reason), -it.worker_count))


def summarise(rejections: Sequence[pb.Rejection]) -> str:
    """Summarise the rejections in one line, starting with the workers that came closest."""
    parts = []
    for entry in closest_first(rejections)[:3]:
        prefix = f"{count(entry.worker_count, 'worker')} ({reason_name(entry.reason)}): "
        parts.append((prefix if entry.worker_count else "") + shorten(entry.detail, 300))
    return "; ".join(parts) + ("; and more" if len(rejections) > len(parts) else "")


def closest_mismatch(required: Runtime, offered: Iterable[Runtime]) -> Mismatch | None:
    """Return the mismatch of the closest offered runtime, or None if any of them matches."""
    results = [_mismatch(required, runtime) for runtime in offered]
    return min(filter(None, results), key=lambda miss: miss.distance) if all(results) else None


def _runtime_causes(
    fleet: Fleet, query: Query, scope: Slots, offered: Iterable[Runtime]
) -> Iterator[_Cause]:
    compatible = compatible_workers(fleet, query)
    remaining = scope - compatible.workers
    for (key, value), slots in compatible.blocked.items():
        reason = fleet.runtimes.blocks[key, value].reason
        suffix = f": {reason}" if reason else ""
        detail = f"runtimes with {key}={quote(value)} are blocked{suffix}"
        yield _Cause(pb.REJECTION_REASON_BLOCKED, detail, remaining & slots, key)
        remaining -= slots
    for reason, slots in compatible.cold_only.items():
        yield _Cause(pb.REJECTION_REASON_COLD_ONLY, reason, remaining & slots)
        remaining -= slots
    # Sort by distance, so that each worker is counted under the closest of its runtimes.
    mismatches = _mismatches(fleet, query, offered)
    for mismatch, slots in sorted(mismatches, key=lambda pair: (pair[0].distance, pair[0].detail)):
        yield _Cause(mismatch.reason, mismatch.detail, remaining & slots, mismatch.attribute)
        remaining -= slots


def _mismatches(
    fleet: Fleet, query: Query, offered: Iterable[Runtime]
) -> Iterator[tuple[Mismatch, Slots]]:
    index = fleet.runtimes
    for runtime in offered:
        if query.runtime:
            if mismatch := _mismatch(query.runtime, runtime):
                yield mismatch, index.by_runtime.of(runtime.id)
        elif query.sandbox_class not in ("", runtime.sandbox_class):
            detail = (
                f'sandbox_class: "{query.sandbox_class}" wanted, '
                f'and the default runtime is "{runtime.sandbox_class}"'
            )
            slots = index.by_default.of(runtime.id)
            yield Mismatch(pb.REJECTION_REASON_SANDBOX_CLASS, detail), slots


def _other_causes(fleet: Fleet, query: Query, compatible: Slots) -> Iterator[_Cause]:
    workers = fleet.workers
    if unready := compatible - workers.ready:
        for status, slots in workers.by_status.items():
            if unready.intersect(slots):
                yield _Cause(_REASON_BY_STATE[status.state], status.reason, unready & slots)
    remaining = compatible & workers.ready
    for reason, passing, detail in filters(fleet, query):
        if failing := remaining - passing:
            example = workers.by_slot[failing.min()]
            yield _Cause(reason, detail if isinstance(detail, str) else detail(example), failing)
            remaining &= passing


def _merge_causes(fleet: Fleet, causes: Iterable[_Cause]) -> list[pb.Rejection]:
    """Merge equal causes, and fold each reason's rarest ones into one entry."""
    by_reason: dict[pb.RejectionReason.ValueType, dict[str, _Cause]] = {}
    for cause in causes:
        if cause.slots:
            by_detail = by_reason.setdefault(cause.reason, {})
            if existing := by_detail.get(cause.detail):
                cause = cause._replace(slots=existing.slots | cause.slots)
            by_detail[cause.detail] = cause
    rejections = []
    for reason, by_detail in sorted(by_reason.items()):
        shown = sorted(by_detail.values(), key=lambda cause: -len(cause.slots))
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
