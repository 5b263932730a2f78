"""The first page: the fleet's totals, the grid, and the worst pools and templates."""

from sortedcontainers import SortedList

from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.worker_index import LOST_IN_MASS_LOSS
from rewarm_server.planning import summary
from rewarm_server.templates import status
from rewarm_server.time_slicing import TimeSlicer, collect_in_slices
from rewarm_server.web import grid
from rewarm_server.web.paging import Page
from rewarm_server.web.visit import Context, Visit

POOLS_PER_PAGE = 10
TEMPLATES_PER_PAGE = 10
GROUPS_PER_PAGE = 25
RUNTIMES_PER_PAGE = 6


async def load(visit: Visit) -> Context:
    coverage = await visit.coverage_cache.recent(visit.namespace)
    fleet, params, slicer = visit.fleet, visit.params, TimeSlicer()
    needed = [row for row in coverage.runtimes if row.counts.runtime.id.startswith(params.runtime)]
    runtimes = Page(needed, params.runtimes_page, RUNTIMES_PER_PAGE)
    focus = needed[0].counts.runtime if params.runtime and len(needed) == 1 else None
    all_groups = await grid.group_workers(fleet, params.pool, focus, slicer)
    groups = Page(all_groups, params.groups_page, GROUPS_PER_PAGE)
    columns = [await grid.build_column(fleet, row.counts, slicer) for row in runtimes.shown]
    rows = [await grid.build_row(fleet, group, columns, slicer) for group in groups.shown]
    for cell in (cell for row in rows for cell in row.cells):
        cell.rejections[:] = map(visit.redacted, cell.rejections)
    pools = Page(await _rank_pools(fleet, slicer), params.pools_page, POOLS_PER_PAGE)
    covered = (status.cover(fleet, template) for template in list(fleet.templates.by_id.values()))
    templates = sorted(await collect_in_slices(covered), key=status.worst_first)
    await slicer.pause()
    return {
        "coverage": coverage,
        "fleet": fleet,
        "total": summary.tally(fleet, fleet.workers.all_slots),
        "is_purge_paused": LOST_IN_MASS_LOSS in fleet.workers.by_status,
        "pools": pools,
        "tallies": [summary.tally(fleet, fleet.workers.by_pool.of(it), it) for it in pools.shown],
        "templates": Page(templates, params.templates_page, TEMPLATES_PER_PAGE),
        "columns": runtimes,
        "focus": focus,
        "groups": groups,
        "rows": rows,
    }


async def _rank_pools(fleet: Fleet, slicer: TimeSlicer) -> list[str]:
    ranked: SortedList[tuple[tuple[int, int], str]] = SortedList()
    for pool in list(fleet.workers.by_pool):
        await slicer.pause()
        ranked.add((summary.worst_first(fleet, fleet.workers.by_pool.of(pool)), pool))
    return [pool for _, pool in ranked]
