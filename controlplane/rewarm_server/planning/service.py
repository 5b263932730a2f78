"""The handlers of FleetService."""

from rewarm import v1 as pb
from rewarm.errors import NotFound
from rewarm_server.fleet import runtimes
from rewarm_server.fleet.model import DEFAULT_POOL
from rewarm_server.pace import paced
from rewarm_server.planning import baseline, blocks, coverage, events, sandboxes, summary
from rewarm_server.rpc.call import Call
from rewarm_server.rpc.paging import Pager


async def get_fleet_summary(
    request: pb.GetFleetSummaryRequest, call: Call
) -> pb.GetFleetSummaryResponse:
    return summary.summarise(await call.mirror.latest())


async def get_coverage(request: pb.GetCoverageRequest, call: Call) -> pb.GetCoverageResponse:
    stocks = await call.namespace.catalog.stocks()
    fleet = await call.mirror.latest()
    return coverage.total(await paced(coverage.of_stock(fleet, each) for each in stocks))


async def plan_change(request: pb.PlanChangeRequest, call: Call) -> pb.PlanChangeResponse:
    # Sandboxes first: one that ends with a checkpoint meanwhile is in the catalogue by then.
    response = sandboxes.plan(await paced(sandboxes.hits(await call.mirror.latest(), request)))
    stocks = await call.namespace.catalog.stocks()
    impacts = coverage.impacts(await call.mirror.latest(), stocks, request)
    response.MergeFrom(coverage.plan(await paced(impacts)))
    return response


async def get_cpu_baseline(
    request: pb.GetCpuBaselineRequest, call: Call
) -> pb.GetCpuBaselineResponse:
    fleet = await call.mirror.latest()
    live = fleet.pool_members(request.pool or DEFAULT_POOL) - fleet.workers.lost
    return pb.GetCpuBaselineResponse(baselines=baseline.baselines(fleet.workers.among(live)))


async def get_runtime(request: pb.GetRuntimeRequest, call: Call) -> pb.GetRuntimeResponse:
    if runtime := await call.namespace.runtime(request.runtime_id):
        return pb.GetRuntimeResponse(runtime=runtime.to_proto())
    message = f"no worker has the runtime {request.runtime_id}, and no snapshot needs it"
    raise NotFound("RUNTIME_NOT_FOUND", message)


async def list_runtimes(request: pb.ListRuntimesRequest, call: Call) -> pb.ListRuntimesResponse:
    pager = Pager(request, call.namespace.name)
    page, token = pager.take(summary.offered(await call.mirror.latest(), pager.after))
    return pb.ListRuntimesResponse(runtimes=page, next_page_token=token)


async def find_needed_runtimes(
    request: pb.FindNeededRuntimesRequest, call: Call
) -> pb.FindNeededRuntimesResponse:
    offered, fleet = map(runtimes.parse, request.runtimes), await call.mirror.recent()
    needed = await call.namespace.runtime_needs.among(offered, fleet)
    return pb.FindNeededRuntimesResponse(runtime_ids=needed)


async def block_runtime(request: pb.BlockRuntimeRequest, call: Call) -> pb.BlockRuntimeResponse:
    return await call.mirror.transact(lambda fleet: blocks.block(fleet, request, call.mirror.now()))


async def unblock_runtime(
    request: pb.UnblockRuntimeRequest, call: Call
) -> pb.UnblockRuntimeResponse:
    return await call.mirror.transact(
        lambda fleet: blocks.unblock(fleet, request, call.mirror.now())
    )


async def list_runtime_blocks(
    request: pb.ListRuntimeBlocksRequest, call: Call
) -> pb.ListRuntimeBlocksResponse:
    fleet = await call.mirror.latest()
    return pb.ListRuntimeBlocksResponse(blocks=fleet.runtimes.blocks.values())


async def list_events(request: pb.ListEventsRequest, call: Call) -> pb.ListEventsResponse:
    pager = Pager(request, call.namespace.name)
    found = events.matching((await call.mirror.latest()).history, request, pager.after)
    if request.group_by_pool or request.group_by_attribute:
        return pb.ListEventsResponse(groups=events.groups((event for _, event in found), request))
    page, token = pager.take(found)
    return pb.ListEventsResponse(events=page, next_page_token=token)
