"""rewarm status"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from rewarm._values.text import count, format_enum
from rewarm._values.units import format_bytes, format_cpus
from rewarm.cli import output
from rewarm.cli.common import Common
from rewarm.cli.lazy import pb, times
from rewarm.cli.listing import PAGE_SIZE
from rewarm.cli.output import Cell, Styled

# With these limits, the output has at most 24 lines.
_MAX_POOLS, _MAX_PROBLEMS = 5, 6
_RECENT_SECONDS = 3600
_POOL_HEADERS = ("POOL", "READY", "DRAINING", "UNHEALTHY", "LOST", "FREE CPUS", "MEMORY", "GPUS")


def status(*, common: Common = Common()) -> None:
    """Show workers, capacity, sandboxes, snapshots and templates, and what needs attention.

    The output fits on one screen, with the most serious problems first.

    $ rewarm status
    """
    client = common.connect()
    caller = client.get_caller()
    fleet, coverage = client.get_fleet_summary(), client.get_coverage()
    retired = [each for each in client.iter_runtimes(page_size=PAGE_SIZE) if each.retired]
    since = times.timestamp(caller.server_time.seconds - _RECENT_SECONDS)
    groups = client.list_events(since_time=since, group_by_pool=True).groups
    recent = Counter[str]()
    for group in groups:
        recent[format_enum(pb.EventKind, group.kind)] += group.event_count
    if common.json:
        snapshots = output.to_dict(coverage)
        del snapshots["runtimes"], snapshots["templates"]
        about = {"namespace": caller.token.namespace, "server_version": caller.server_version}
        totals = {"fleet": fleet, "snapshots": snapshots, "last_hour": recent}
        lists = {"templates": list(coverage.templates), "retired_runtimes": retired}
        output.print_json(about | totals | lists)
        return
    where = f"{common.server}, version {caller.server_version}, namespace {caller.token.namespace}"
    print_screen(where, fleet, coverage, recent, retired)


def print_screen(
    server: str,
    fleet: pb.GetFleetSummaryResponse,
    coverage: pb.GetCoverageResponse,
    recent: Counter[str],
    retired: Sequence[pb.OfferedRuntime],
) -> None:
    """Print the totals, the first pools, and the most serious problems."""
    output.fields([("server", server), *_totals(fleet, coverage)])
    if pools := fleet.pools[:_MAX_POOLS]:
        output.echo()
        output.table(_POOL_HEADERS, map(_pool_row, pools), wrap=0)
        if fleet.pool_count > len(pools):
            output.echo(f"and {fleet.pool_count - len(pools):,} more; see `rewarm pool list`")
    output.echo()
    if problems := list(_find_problems(fleet, coverage, recent, retired)):
        shown = f" ({_MAX_PROBLEMS} OF {len(problems)})" if len(problems) > _MAX_PROBLEMS else ""
        output.table((f"NEEDS ATTENTION{shown}", "SEE"), problems[:_MAX_PROBLEMS])
    else:
        output.echo(Styled("Nothing needs attention.", "good"))


def _totals(
    fleet: pb.GetFleetSummaryResponse, coverage: pb.GetCoverageResponse
) -> list[tuple[str, Cell]]:
    total = fleet.total
    spread = f"{count(fleet.pool_count, 'pool')}, with {count(fleet.runtime_count, 'runtime')}"
    cpus, memory, gpus = _free_capacity(total)
    zones = fleet.virtual_gpus
    has_zones = zones.capacity or zones.held
    suspended = f" on workers, {fleet.suspended_count:,} suspended" if fleet.suspended_count else ""
    return [
        ("workers", f"{total.ready_count:,} of {total.worker_count:,} ready, in {spread}"),
        ("free", f"{cpus} CPUs, {memory} of memory, {gpus} GPUs"),
        ("virtual GPUs", f"{zones.free:,} of {zones.capacity:,} free" if has_zones else ""),
        ("sandboxes", f"{fleet.sandbox_count:,}{suspended}"),
        ("snapshots", f"{coverage.snapshot_count:,}"),
        ("templates", f"{len(coverage.templates):,}" if coverage.templates else ""),
        ("machines", f"{fleet.machine_count:,}" if fleet.machine_count else ""),
    ]


def _pool_row(tally: pb.WorkerTally) -> tuple[Cell, ...]:
    draining = output.highlight(tally.draining_count, "warning")
    unhealthy = output.highlight(tally.unhealthy_count, "warning")
    lost = output.highlight(tally.lost_count, "bad")
    return tally.pool, tally.ready_count, draining, unhealthy, lost, *_free_capacity(tally)


def _free_capacity(tally: pb.WorkerTally) -> tuple[str, str, int]:
    cpus, memory = format_cpus(tally.free_cpu_millis), format_bytes(tally.free_memory_bytes)
    return cpus, memory, tally.free_gpu_count


def _find_problems(
    fleet: pb.GetFleetSummaryResponse,
    coverage: pb.GetCoverageResponse,
    recent: Counter[str],
    retired: Sequence[pb.OfferedRuntime],
) -> Iterator[tuple[Cell, str]]:
    """Yield the problems, most serious first, each with the command that shows more."""
    total, gpus = fleet.total, fleet.virtual_gpus
    if not total.worker_count:
        text = Styled("no worker is registered in this namespace", "bad")
        yield text, "rewarm doctor, on a worker's host"
    lost = "lost; purging is paused" if fleet.purge_paused else "lost"
    failing = sum(template.is_failing for template in coverage.templates)
    not_warm = sum(
        bool(it.worker_count) and not (it.warm_worker_count or it.is_failing)
        for it in coverage.templates
    )
    not_upgraded = sum(each.default_worker_count for each in retired)
    last_hour = "in the last hour", "events --since 1h"
    serious = [
        (coverage.stranded_count, "snapshot", "stranded", "coverage"),
        (failing, "template", "failing to build", "template list"),
        (total.lost_count, "worker", lost, "worker list"),
        (not_upgraded, "worker", "with a retired default runtime", "runtime list"),
        (gpus.impaired_sandbox_count, "GPU client", "impaired", "thunder list"),
        (recent["restore-failed"], "failed restore", *last_hour),
    ]
    minor = [
        (not_warm, "template", "not yet warm on any worker", "template list"),
        (total.unhealthy_count, "worker", "unhealthy", "worker list"),
        (fleet.pending_revocation_count, "revocation", "pending at Thunder", "thunder list"),
        (gpus.stale_zone_count, "zone", "not listed by Thunder", "thunder list"),
        (gpus.unaccounted_client_count, "Thunder client", "unaccounted", "thunder list"),
        (recent["handover-failed"], "failed handover", *last_hour),
        (recent["cold-start"], "unwanted cold start", *last_hour),
        (coverage.single_worker_count, "snapshot", "down to one worker", "coverage"),
        (len({it.build for it in retired}), "retired build", "still on workers", "runtime list"),
        (fleet.block_count, "block", "active", "runtime blocks"),
        (fleet.evacuation_count, "evacuation", "active", "worker drains"),
        (fleet.drain_count - fleet.evacuation_count, "drain", "active", "worker drains"),
        (gpus.drained_machine_count, "machine", "drained", "machine list"),
    ]
    for problem in (*serious, *minor):
        number, noun, state, command = problem
        if number:
            style: output.Style = "bad" if problem in serious else "warning"
            yield Styled(f"{count(number, noun)} {state}", style), f"rewarm {command}"
