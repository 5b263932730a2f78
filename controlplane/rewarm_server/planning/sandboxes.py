"""Which sandboxes a planned change would hit: those that are reported, and those reserved."""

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


def plan(by_worker: Iterable[list[AffectedSandbox]]) -> pb.PlanChangeResponse:
    """List the first sandboxes that are hit, and count all."""
    found = chain.from_iterable(by_worker)
    listed = [
        pb.SandboxImpact(
            sandbox_id=sandbox_id, worker_id=worker_id, outcome=pb.PLAN_OUTCOME_STUCK, reason=reason
        )
        for worker_id, sandbox_id, reason in sorted(islice(found, MAX_LISTED))
    ]
    return pb.PlanChangeResponse(sandboxes=listed, stuck_count=len(listed) + sum(1 for _ in found))


def hits(fleet: Fleet, change: pb.PlanChangeRequest) -> Iterator[list[AffectedSandbox]]:
    """Yield once for each worker. The fleet may change in between."""
    removed = changes.removed_workers(fleet, change)
    retired = changes.retired_runtime_ids(fleet, change)

    # A fleet has few distinct pairs of a worker's runtimes and a sandbox's.
    @cache
    def reason_for(lineup: str, runtime_id: str, runtime: Runtime | None) -> str:
        offered = [fleet.runtimes.by_id[each] for each in lineup.split()]
        return _retirement(offered, retired, runtime_id, runtime)

    def reason(slot: int, worker_id: str, sandbox_id: str) -> str:
        if slot in removed:
            return "its worker would be removed"
        return reason_for(fleet.runtimes.lineups[slot], *_runs_under(fleet, worker_id, sandbox_id))

    for slot in chain(removed, fleet.workers.everyone - removed if retired else ()):
        if worker := fleet.workers.by_slot.get(slot):
            yield [
                AffectedSandbox(worker.id, sandbox_id, why)
                for sandbox_id in fleet.capacity.sandbox_ids(worker.id)
                if (why := reason(slot, worker.id, sandbox_id))
            ]


def _runs_under(fleet: Fleet, worker_id: str, sandbox_id: str) -> tuple[str, Runtime | None]:
    """Give the id of a sandbox's runtime, and that runtime unless the fleet has only its id."""
    if reservation := fleet.reservation_on(worker_id, sandbox_id):
        return reservation.runs_under.runtime.id, reservation.runs_under.runtime
    report = fleet.report(worker_id)
    runtime_id = report.sandboxes[sandbox_id].runtime_id
    named = report.runtimes.get(runtime_id)
    return runtime_id, named.runtime if named else fleet.runtimes.by_id.get(runtime_id)


def _retirement(
    offered: list[Runtime], retired: set[str], runtime_id: str, runtime: Runtime | None
) -> str:
    """Say why a retirement hits a sandbox whose worker offers these runtimes, or nothing.

    A restored sandbox runs under its snapshot's runtime, which its worker need not offer itself.
    """
    if runtime is None:
        if any(each.id in retired for each in offered):
            return "its runtime is unknown, and its worker would lose one"
        return ""
    serving = {each.id for each in offered if each.restores(runtime)} or {runtime_id}
    return f"it needs runtime {min(serving)}, which would be retired" if serving <= retired else ""
