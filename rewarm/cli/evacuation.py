"""Follows a drain until its sandboxes have left, by polling the plan to remove its workers."""

from __future__ import annotations

from typing import NamedTuple

from rewarm._setup_errors import SetupError
from rewarm._values.text import count
from rewarm.cli import following, output
from rewarm.cli.lazy import clients, pb
from rewarm.cli.listing import PAGE_SIZE


class Target(NamedTuple):
    """A worker or a pool."""

    worker_id: str
    pool: str

    def __str__(self) -> str:
        return self.worker_id or f"pool {self.pool}"

    def plan(self, client: clients.Client) -> pb.PlanChangeResponse:
        if self.pool:
            return client.plan_change(remove_pools=[self.pool])
        return client.plan_change(remove_worker_ids=[self.worker_id])

    def find_drain(self, client: clients.Client) -> pb.Drain | None:
        drains = client.iter_drains(page_size=PAGE_SIZE)
        return next((drain for drain in drains if (drain.worker_id, drain.pool) == self), None)


def follow(
    client: clients.Client, drain: pb.Drain, first_plan: pb.PlanChangeResponse, *, wait: bool
) -> pb.PlanChangeResponse:
    """Return the plan once no sandbox can move, or with `wait`, once none is left."""
    target, what = Target(drain.worker_id, drain.pool), "evacuation" if drain.evacuate else "drain"

    def fetch_plan() -> pb.PlanChangeResponse:
        plan, current = target.plan(client), target.find_drain(client)
        if current is None or (drain.evacuate and not current.evacuate):
            raise SetupError(f"the {what} of {target} has been ended; run this command again")
        return plan

    try:
        return following.follow(fetch_plan, first_plan, wait=wait, warns=drain.evacuate)
    except KeyboardInterrupt:
        argument = drain.worker_id or f"--pool {drain.pool}"
        output.warn(f"The {what} continues; `rewarm worker resume {argument}` ends it.")
        raise


def warn_stranded(target: Target, plan: pb.PlanChangeResponse) -> None:
    if plan.stranded_count:
        flag = f"--remove-pool {target.pool}" if target.pool else f"--remove-worker {target}"
        output.warn(
            f"Warning: removing {target} would strand {count(plan.stranded_count, 'snapshot')}, "
            f"counting those of suspended sandboxes; see `rewarm plan {flag}`."
        )
