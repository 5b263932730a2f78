"""Finds the reported and reserved sandboxes that a planned change would affect."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm_server.fleet.state import Fleet
from rewarm_server.planning import changes

MAX_LISTED = 1000


class AffectedSandbox(NamedTuple):
    worker_id: str
    sandbox_id: str
    reason: str


def summarise_affected(by_worker: Iterable[list[AffectedSandbox]]) -> pb.PlanChangeResponse:
    """Return a response that counts all affected sandboxes, and lists the first MAX_LISTED."""
    affected = chain.from_iterable(by_worker)
    listed = [
        pb.SandboxImpact(**sandbox._asdict(), outcome=pb.PLAN_OUTCOME_STUCK)
        for sandbox in sorted(islice(affected, MAX_LISTED))
    ]
    stuck_count = len(listed) + sum(1 for _ in affected)
    return pb.PlanChangeResponse(sandboxes=listed, stuck_count=stuck_count)


def iter_affected(fleet: Fleet, change: pb.PlanChangeRequest) -> Iterator[list[AffectedSandbox]]:
    """Yield each worker's affected sandboxes. The fleet may change between two items."""
    removed = changes.removed_workers(fleet, change)
    retired = changes.retired_runtime_ids(fleet, change)

    # Caching pays because a fleet has few distinct pairs of worker runtimes and sandbox runtime.
    @cache
    def cached_reason(runtime_ids: str, runtime_id: str, runtime: Runtime | None) -> str:
        offered = [fleet.runtimes.by_id[offered_id] for offered_id in runtime_ids.split()]
        return _retirement_reason(offered, retired, runtime_id, runtime)

    def explain(slot: int, worker_id: str, sandbox_id: str) -> str:
        if slot in removed:
            return "its worker would be removed"
        runtime_id, runtime = _find_runtime(fleet, worker_id, sandbox_id)
        return cached_reason(fleet.runtimes.runtime_lists[slot], runtime_id, runtime)

    for slot in chain(removed, fleet.workers.all_slots - removed if retired else ()):
        if worker := fleet.workers.by_slot.get(slot):
            yield [
                AffectedSandbox(worker.id, sandbox_id, reason)
                for sandbox_id in fleet.capacity.sandbox_ids(worker.id)
                if (reason := explain(slot, worker.id, sandbox_id))
            ]


def _find_runtime(fleet: Fleet, worker_id: str, sandbox_id: str) -> tuple[str, Runtime | None]:
    """Return a sandbox's runtime id, and the runtime itself if the fleet knows it."""
    if reservation := fleet.reservation_on(worker_id, sandbox_id):
        return reservation.sandbox_runtime.runtime.id, reservation.sandbox_runtime.runtime
    report = fleet.report(worker_id)
    runtime_id = report.sandboxes[sandbox_id].runtime_id
    named = report.runtimes.get(runtime_id)
    return runtime_id, named.runtime if named else fleet.runtimes.by_id.get(runtime_id)


def _retirement_reason(
    offered: list[Runtime], retired: set[str], runtime_id: str, runtime: Runtime | None
) -> str:
    """Return why retiring runtimes affects a sandbox on a worker with `offered`, or "" if not.

    A restored sandbox runs under its snapshot's runtime, which its worker need not offer itself.
    """
    if runtime is None:
        if any(offer.id in retired for offer in offered):
            return "its runtime is unknown, and its worker would lose one"
        return ""
    usable = {offer.id for offer in offered if offer.restores(runtime)} or {runtime_id}
    return f"it needs runtime {min(usable)}, which would be retired" if usable <= retired else ""
