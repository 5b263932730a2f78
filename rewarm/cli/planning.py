"""rewarm coverage, plan and baseline"""

from __future__ import annotations

import sys

from rewarm._app.flags import Words
from rewarm._app.program import Exit
from rewarm._setup_errors import UsageError
from rewarm._values.text import count, format_enum, format_list
from rewarm.cli import following, output, retirement
from rewarm.cli.common import Common
from rewarm.cli.lazy import pb
from rewarm.cli.listing import ListFlags, Listing
from rewarm.cli.output import Cell


def coverage(*, flags: ListFlags = ListFlags()) -> None:
    """Show how many workers can restore each runtime's snapshots, and start each template.

    $ rewarm coverage --watch
    """
    headers = ("RUNTIME", "CLASS", "SNAPSHOTS", "WORKERS", "RISK")
    listing = Listing("runtimes", headers, _row, lambda row: row.runtime_id, "No snapshots.")
    if flags.watch:
        listing.show(flags, lambda client: client.get_coverage().runtimes)
        return
    response = flags.connect().get_coverage()
    if flags.json:
        output.print_json(response)
        return
    listing.print(response.runtimes)
    if response.snapshot_count:
        output.echo(
            f"{count(response.snapshot_count, 'snapshot')}: {response.stranded_count:,} stranded, "
            f"{response.single_worker_count:,} down to one worker."
        )
    if response.templates:
        output.echo()
        output.table(("TEMPLATE", "WARM WORKERS", "RISK"), map(_template_row, response.templates))


def _template_row(row: pb.TemplateCoverage) -> tuple[Cell, ...]:
    cold = row.worker_count - row.warm_worker_count
    risks = [f"{cold:,} NOT WARM"] if cold else [] if row.worker_count else ["NO WORKER"]
    risks += ["BUILD FAILING"] if row.is_failing else []
    styled = output.Styled(", ".join(risks), "warning" if row.warm_worker_count else "bad")
    return row.template_id, f"{row.warm_worker_count:,} of {row.worker_count:,}", styled


def _row(row: pb.RuntimeCoverage) -> tuple[Cell, ...]:
    return row.runtime_id, row.sandbox_class, row.snapshot_count, row.worker_count, _risk(row)


def _risk(row: pb.RuntimeCoverage) -> Cell:
    counts = {"STRANDED": row.stranded_count, "ON ONE WORKER": row.single_worker_count}
    words = ", ".join(f"{number:,} {word}" for word, number in counts.items() if number)
    return output.Styled(words, "bad" if row.stranded_count else "warning")


def plan(
    *,
    remove_worker: Words = (),
    remove_pool: Words = (),
    retire_runtime: Words = (),
    common: Common = Common(),
) -> None:
    """Show which snapshots a change would strand, and where each sandbox would move or reboot.

    This changes nothing, and exits with 3 if a snapshot would be stranded or a sandbox is in the
    way, even one that can move.

    $ rewarm plan --remove-pool old --remove-worker gpu-3

    Args:
        remove_worker: A worker to remove. Repeatable.
        remove_pool: A pool to remove. Repeatable.
        retire_runtime: A build to retire, or the id of any of its runtimes. Repeatable.
    """
    if not (remove_worker or remove_pool or retire_runtime):
        raise UsageError("give --remove-worker, --remove-pool or --retire-runtime")
    client = common.connect()
    runtime_ids = [retirement.resolve_build(client, text) for text in retire_runtime]
    response = client.plan_change(
        remove_worker_ids=remove_worker,
        remove_pools=remove_pool,
        retire_runtime_ids=retirement.expand_to_builds(client, runtime_ids),
    )
    if common.json:
        output.print_json(response)
    else:
        targets = [*remove_worker, *(f"--pool {pool}" for pool in remove_pool)]
        _show_plan(response, targets)
    if not _is_safe(response):
        sys.exit(Exit.ANSWER_IS_NO)


def _is_safe(response: pb.PlanChangeResponse) -> bool:
    is_interrupted = any(impact.is_interrupted for impact in response.templates)
    return not (response.stranded_count or following.count_remaining(response) or is_interrupted)


def _show_plan(response: pb.PlanChangeResponse, targets: list[str]) -> None:
    rows = (
        (
            impact.runtime_id,
            impact.snapshot_count,
            f"{impact.workers_before} -> {impact.workers_after}",
            output.highlight(impact.stranded_count, "bad"),
            format_list(impact.last_holder_worker_ids, 5),
        )
        for impact in response.runtimes
    )
    headers = ("RUNTIME", "SNAPSHOTS", "WORKERS", "STRANDED", "LAST HOLDERS")
    output.table(headers, rows, "No snapshot would lose a worker.")
    if response.templates:
        output.echo()
        output.table(("TEMPLATE", "WARM WORKERS", "NOTE"), map(_impact_row, response.templates))
    if response.sandboxes:
        output.echo()
        columns = ("SANDBOX", "WORKER", "OUTCOME", "TARGET", "REASON")
        output.table(columns, map(_sandbox_row, response.sandboxes))
        if unlisted := following.count_remaining(response) - len(response.sandboxes):
            output.echo(f"and {unlisted:,} more")
    if response.stranded_count:
        stranded = count(response.stranded_count, "snapshot")
        runtime_id = next((it.runtime_id for it in response.runtimes if it.stranded_count), "ID")
        command = f"rewarm snapshot list --runtime-id {runtime_id}"
        output.echo(f"Not safe: {stranded} would be stranded; see `{command}`.")
    if response.stuck_count:
        output.echo(f"Not safe: {count(response.stuck_count, 'sandbox')} would be stuck.")
    if response.warm_count:
        commands = format_list([f"`rewarm worker drain {it} --evacuate`" for it in targets], 3)
        warm = count(response.warm_count, "sandbox")
        output.echo(f"Not safe yet: {warm} can move. Evacuate first, with {commands}.")
    if response.files_count:
        files = count(response.files_count, "sandbox")
        output.echo(f"Not safe yet: {files} can reboot. `rewarm runtime retire` does that.")
    if interrupted := [it.template_id for it in response.templates if it.is_interrupted]:
        output.echo(f"Not safe yet: wait for the new variants of {format_list(interrupted, 3)}.")
    if _is_safe(response):
        output.echo("Safe: no snapshot would be stranded, and no sandbox is in the way.")


def _impact_row(impact: pb.TemplateImpact) -> tuple[Cell, ...]:
    note = "" if impact.workers_after else "it would not start warm until a new variant is built"
    change = f"{impact.workers_before} -> {impact.workers_after}"
    return impact.template_id, change, output.Styled(note, "warning")


def _sandbox_row(impact: pb.SandboxImpact) -> tuple[Cell, ...]:
    outcome = format_enum(pb.PlanOutcome, impact.outcome).upper()
    is_stuck = impact.outcome == pb.PLAN_OUTCOME_STUCK
    styled = output.Styled(outcome, "bad" if is_stuck else "good")
    reason = impact.reason if is_stuck else ""
    return impact.sandbox_id, impact.worker_id, styled, impact.target_worker_id, reason


def baseline(pool: str = "default", /, *, common: Common = Common()) -> None:
    """Show the CPU features common to a pool's workers.

    $ rewarm baseline gpu

    Args:
        pool: The pool's name.
    """
    response = common.connect().get_cpu_baseline(pool=pool)
    if common.json:
        output.print_json(response)
        return
    if not response.baselines:
        output.warn(f"Pool {pool} has no live gvisor workers that report CPU features.")
    for group in response.baselines:
        output.echo(
            f"runsc {group.gvisor_asset_hash} on {group.architecture}: "
            f"{count(group.worker_count, 'worker')} share {len(group.cpu_features)} features"
        )
        output.echo(",".join(group.cpu_features))
        rows = (
            (
                cpu.name or format_list(cpu.worker_ids, 3),
                cpu.worker_count,
                " ".join(cpu.lost_features),
            )
            for cpu in group.models
        )
        output.table(("CPU", "WORKERS", "GIVES UP"), rows)
        output.echo()
