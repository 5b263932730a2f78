"""Shows the progress of an evacuation or a retirement, by polling PlanChange."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

from rewarm._values.text import count
from rewarm.cli import output
from rewarm.cli.lazy import errors, pb
from rewarm.cli.listing import poll


def follow(
    fetch_plan: Callable[[], pb.PlanChangeResponse],
    first_plan: pb.PlanChangeResponse,
    *,
    wait: bool,
    warns: bool,
) -> pb.PlanChangeResponse:
    """Return the plan once only stuck sandboxes are left, or with `wait`, once none is.

    With `warns`, a wait prints the reason of each sandbox that is stuck.
    """
    plan, reasons = first_plan, dict[str, str]()
    with _show_progress(count_remaining(plan)) as show:
        for plan in _poll_plans(fetch_plan):
            show(plan)
            if count_remaining(plan) == (0 if wait else plan.stuck_count):
                break
            if wait and warns:
                reasons = _warn_newly_stuck(plan, reasons)
    return plan


def show_result(plan: pb.PlanChangeResponse, place: str, work: str) -> None:
    if not plan.stuck_count:
        output.echo(f"No sandbox is left on {place}.")
        return
    rows = ((impact.sandbox_id, impact.worker_id, impact.reason) for impact in plan.sandboxes)
    output.table(("SANDBOX", "WORKER", "STUCK BECAUSE"), rows)
    listed = len(plan.sandboxes)
    note = f"; {listed:,} are listed" if listed < plan.stuck_count else ""
    output.echo(
        f"Stuck on {place}: {count(plan.stuck_count, 'sandbox')}{note}. "
        f"The {work} keeps trying, and --wait waits for it."
    )


def count_remaining(plan: pb.PlanChangeResponse) -> int:
    return plan.warm_count + plan.files_count + plan.stuck_count


def _poll_plans(fetch_plan: Callable[[], pb.PlanChangeResponse]) -> Iterator[pb.PlanChangeResponse]:
    """Yield a plan about every second, through outages."""
    from rewarm.client.replicas import is_retryable

    is_connected = True

    def fetch() -> list[pb.PlanChangeResponse]:
        nonlocal is_connected
        try:
            plan = fetch_plan()
        except errors.RewarmError as error:
            if not is_retryable(error):
                raise
            if is_connected:
                output.warn(f"Trying again: {error}")
            is_connected = False
            return []
        is_connected = True
        return [plan]

    for update in poll(fetch):
        yield from update.present


def _warn_newly_stuck(plan: pb.PlanChangeResponse, known: dict[str, str]) -> dict[str, str]:
    """Print each sandbox whose reason for being stuck is new, and return all known reasons."""
    stuck = (impact for impact in plan.sandboxes if impact.outcome == pb.PLAN_OUTCOME_STUCK)
    reasons = {impact.sandbox_id: impact.reason for impact in stuck}
    for sandbox_id, reason in reasons.items():
        if known.get(sandbox_id) != reason:
            output.warn(f"{sandbox_id} is stuck: {reason}")
    return known | reasons


@contextlib.contextmanager
def _show_progress(total: int) -> Iterator[Callable[[pb.PlanChangeResponse], None]]:
    """Yield a function that shows a plan: as a bar on a terminal, and otherwise as a line."""
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.TextColumn("{task.description}")
    bar = progress.Progress(*columns, progress.TimeElapsedColumn(), console=Console(stderr=True))
    task, is_terminal, last_line = bar.add_task("", total=total), os.isatty(2), ""

    def show(plan: pb.PlanChangeResponse) -> None:
        nonlocal total, last_line
        total = max(total, remaining := count_remaining(plan))
        line = (
            f"{total - remaining:,} of {count(total, 'sandbox')} done, {plan.stuck_count:,} stuck"
        )
        bar.update(task, description=line, total=total, completed=total - remaining)
        if total and not is_terminal and line != last_line:
            output.warn(line)
        last_line = line

    with bar if is_terminal and total else contextlib.nullcontext():
        yield show
