"""Deletes the registrations of a pool's workers that its orchestrator no longer knows."""

import asyncio

from rewarm import v1 as pb
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations.context import Namespace
from rewarm_server.pools import ghosts
from rewarm_server.store.base import GRACE_FACTOR
from rewarm_server.store.edit import Conflict, retry_on_conflict
from rewarm_server.workers import registration


async def reconcile_pool(
    namespace: Namespace, request: pb.ReconcilePoolRequest
) -> pb.ReconcilePoolResponse:
    mirror, deleted, spared = namespace.mirror, list[str](), set[str]()

    def find(fleet: Fleet) -> list[Worker]:
        template = fleet.pools.get(request.pool, pb.Pool()).hostname_template
        return ghosts.select(fleet.workers.in_order(request.pool), template, request)

    fleet = await mirror.latest()
    ghosts.check_matches(list(fleet.workers.in_order(request.pool)), request)
    found = find(fleet)
    found = ghosts.not_repeated(
        found, await mirror.deadlines([keys.REPEATS + each.id for each in found]), request
    )
    # A worker that registers while this runs is newer than any list, whatever list_time says.
    suspects = {(worker.id, worker.register_time) for worker in found}

    async def attempt() -> None:
        # A heartbeat changes no record, so no commit can rest on it. It is read last instead.
        if not request.force:
            spared.update(await _beating(namespace, [each for each, _ in suspects]))
        fleet = mirror.view
        doomed = [
            each
            for each in find(fleet)
            if (each.id, each.register_time) in suspects and each.id not in spared
        ]
        if request.dry_run:
            deleted.extend(each.id for each in doomed)
            return
        edits = (
            registration.remove(fleet, each).read(keys.POOLS + request.pool) for each in doomed
        )
        done = await asyncio.gather(*map(mirror.submit, edits))
        deleted.extend(worker.id for worker, ok in zip(doomed, done, strict=True) if ok)
        if not all(done):
            raise Conflict

    await retry_on_conflict(attempt)
    return pb.ReconcilePoolResponse(
        deleted_worker_ids=sorted(deleted), spared_worker_ids=sorted(spared.difference(deleted))
    )


async def _beating(namespace: Namespace, worker_ids: list[str]) -> list[str]:
    """Those of the workers that have sent a heartbeat within their last interval."""
    policy, clock = namespace.policy, await namespace.read_clock()
    interval, now = policy.heartbeat_interval, clock.now
    # No heartbeat could arrive during an outage, so the last one before it counts.
    if clock.grace_left(policy.lease) > 0:
        outage = (clock.grace_until - clock.up_since) / GRACE_FACTOR
        now = clock.up_since - outage
    deadlines = await namespace.mirror.deadlines([keys.HEARTBEATS + each for each in worker_ids])
    return [
        worker_id
        for worker_id, deadline in zip(worker_ids, deadlines, strict=True)
        if ghosts.has_recent_heartbeat(deadline, interval, now)
    ]
