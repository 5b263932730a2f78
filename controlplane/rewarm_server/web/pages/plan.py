"""The answer to "what if I remove this?", which is that of `rewarm plan`."""

from rewarm import v1 as pb
from rewarm_server.fleet.runtimes import build_of
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations import plans
from rewarm_server.time_slicing import collect_in_slices
from rewarm_server.web.paging import ROWS_PER_PAGE
from rewarm_server.web.visit import Context, Visit


async def load(visit: Visit) -> Context:
    params = visit.params
    if not (params.worker or params.pool or params.runtime):
        return {"plan": None}
    change = pb.PlanChangeRequest(
        remove_worker_ids=filter(None, [params.worker]),
        remove_pools=filter(None, [params.pool]),
        retire_runtime_ids=await _expand(visit.fleet, params.runtime) if params.runtime else [],
    )
    plan = visit.redacted(await plans.plan_change(visit.namespace, change))
    stuck_first = sorted(plan.sandboxes, key=lambda it: it.outcome != pb.PLAN_OUTCOME_STUCK)
    return {
        "plan": plan,
        "build_size": len(change.retire_runtime_ids),
        "sandboxes": stuck_first[:ROWS_PER_PAGE],
        "max_rows": ROWS_PER_PAGE,
    }


async def _expand(fleet: Fleet, runtime_id: str) -> set[str]:
    """Return all runtimes of this one's build, since a retirement applies to a whole build."""
    build, offered = fleet.runtimes.find_build(runtime_id), list(fleet.runtimes.by_id.values())
    builds = await collect_in_slices((runtime.id, build_of(runtime)) for runtime in offered)
    return {runtime_id, *(other_id for other_id, other in builds if other == build)}
