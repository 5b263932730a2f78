"""rewarm coverage, plan and baseline"""

from __future__ import annotations

import sys

from rewarm._app.program import Exit
from rewarm._setup_errors import UsageError
from rewarm._values.text import count, enum_word, some
from rewarm.cli import output
from rewarm.cli.common import Common
from rewarm.cli.lazy import pb
from rewarm.cli.listing import ListFlags, Listing
from rewarm.cli.output import Cell


def coverage(*, flags: ListFlags = ListFlags()) -> None:
    """Count each runtime's snapshots, and who can restore them.

    $ rewarm coverage --watch
    """
    headers = ("RUNTIME", "CLASS", "SNAPSHOTS", "WORKERS", "RISK")
    listing = Listing("runtimes", headers, _row, lambda each: each.runtime_id, "No snapshots.")
    if flags.watch:
        listing.show(flags, lambda client: client.get_coverage().runtimes)
        return
    with flags.connect() as client:
        response = client.get_coverage()
    if flags.json:
        output.as_json(response)
        return
    listing.print(response.runtimes)
    if response.snapshot_count:
        output.say(
            f"{count(response.snapshot_count, 'snapshot')}: {response.stranded_count:,} stranded, "
            f"{response.single_worker_count:,} down to one worker."
        )


def _row(row: pb.RuntimeCoverage) -> tuple[Cell, ...]:
    return row.runtime_id, row.sandbox_class, row.snapshot_count, row.worker_count, _risk(row)


def _risk(row: pb.RuntimeCoverage) -> Cell:
    counts = {"STRANDED": row.stranded_count, "ON ONE WORKER": row.single_worker_count}
    words = ", ".join(f"{number:,} {word}" for word, number in counts.items() if number)
    return output.Styled(words, "bad" if row.stranded_count else "doubtful")


def plan(
    *,
    remove_worker: tuple[str, ...] = (),
    remove_pool: tuple[str, ...] = (),
    retire_runtime: tuple[str, ...] = (),
    common: Common = Common(),
) -> None:
    """Say which snapshots a change would strand, and which sandboxes are in its way.

    It changes nothing, and exits with 3 if there are any.

    $ rewarm plan --remove-pool old --remove-worker gpu-3

    Args:
        remove_worker: A worker that would go. Repeatable.
        remove_pool: A pool that would go. Repeatable.
        retire_runtime: The id of a runtime that every worker would drop. Repeatable.
    """
    if not (remove_worker or remove_pool or retire_runtime):
        raise UsageError("give --remove-worker, --remove-pool or --retire-runtime")
    with common.connect() as client:
        response = client.plan_change(
            remove_worker_ids=remove_worker,
            remove_pools=remove_pool,
            retire_runtime_ids=retire_runtime,
        )
    if common.json:
        output.as_json(response)
    else:
        _show_plan(response)
    if response.stranded_count or response.stuck_count:
        sys.exit(Exit.ANSWER_IS_NO)


def _show_plan(response: pb.PlanChangeResponse) -> None:
    rows = (
        (
            each.runtime_id,
            each.snapshot_count,
            f"{each.workers_before} -> {each.workers_after}",
            output.Styled(each.stranded_count, "bad" if each.stranded_count else ""),
            some(each.last_holder_worker_ids, 5),
        )
        for each in response.runtimes
    )
    headers = ("RUNTIME", "SNAPSHOTS", "WORKERS", "STRANDED", "LAST HOLDERS")
    output.table(headers, rows, "No snapshot would lose a worker.")
    if response.sandboxes:
        output.say()
        output.table(("SANDBOX", "WORKER", "OUTCOME", "REASON"), map(_impact, response.sandboxes))
    if response.stranded_count:
        stranded = count(response.stranded_count, "snapshot")
        output.say(f"Not safe: {stranded} would be stranded; see `snapshot list --runtime-id`.")
    if response.stuck_count:
        stuck, listed = count(response.stuck_count, "sandbox"), len(response.sandboxes)
        cut = f"; {listed:,} are listed" if listed < response.stuck_count else ""
        output.say(f"Not safe: {stuck} would be stuck{cut}.")
    if not (response.stranded_count or response.stuck_count):
        output.say("Safe: no snapshot would be stranded, and no sandbox stuck.")


def _impact(each: pb.SandboxImpact) -> tuple[Cell, ...]:
    outcome = enum_word(pb.PlanOutcome, each.outcome).upper()
    return each.sandbox_id, each.worker_id, output.Styled(outcome, "bad"), each.reason


def baseline(pool: str = "default", /, *, common: Common = Common()) -> None:
    """Show the CPU features common to a pool's workers.

    $ rewarm baseline gpu

    Args:
        pool: The pool.
    """
    with common.connect() as client:
        response = client.get_cpu_baseline(pool=pool)
    if common.json:
        output.as_json(response)
        return
    if not response.baselines:
        output.warn(f"Pool {pool} has no live gvisor workers that report CPU features.")
    for found in response.baselines:
        output.say(
            f"runsc {found.gvisor_asset_hash} on {found.architecture}: "
            f"{count(found.worker_count, 'worker')} share {len(found.cpu_features)} features"
        )
        output.say(",".join(found.cpu_features))
        rows = (
            (each.name or some(each.worker_ids, 3), each.worker_count, " ".join(each.lost_features))
            for each in found.models
        )
        output.table(("CPU", "WORKERS", "GIVES UP"), rows)
        output.say("")
