"""The handlers of PoolService."""

import asyncio

from rewarm import v1 as pb
from rewarm.errors import NotFound
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.pools import ghosts, settings
from rewarm_server.rpc.call import Call
from rewarm_server.rpc.paging import Pager
from rewarm_server.store.base import GRACE_FACTOR
from rewarm_server.store.edit import Conflict, Edit, until_settled
from rewarm_server.workers import registration


async def apply_pool(request: pb.ApplyPoolRequest, call: Call) -> pb.ApplyPoolResponse:
    await call.mirror.latest()
    await call.mirror.transact(lambda fleet: (settings.apply(fleet, request.pool), None))
    return pb.ApplyPoolResponse(pool=settings.describe(call.mirror.view, request.pool.name))


async def get_pool(request: pb.GetPoolRequest, call: Call) -> pb.GetPoolResponse:
    fleet = await call.mirror.latest()
    if request.name not in fleet.pools and request.name not in fleet.workers.by_pool:
        raise NotFound("POOL_NOT_FOUND", f'pool "{request.name}" has neither settings nor workers')
    return pb.GetPoolResponse(pool=settings.describe(fleet, request.name))


async def list_pools(request: pb.ListPoolsRequest, call: Call) -> pb.ListPoolsResponse:
    pager = Pager(request, call.namespace.name)
    fleet = await call.mirror.latest()
    names = sorted(name for name in {*fleet.pools, *fleet.workers.by_pool} if name > pager.after)
    page, token = pager.take((name, settings.describe(fleet, name)) for name in names)
    return pb.ListPoolsResponse(pools=page, next_page_token=token)


async def delete_pool(request: pb.DeletePoolRequest, call: Call) -> pb.DeletePoolResponse:
    deleted = await call.mirror.transact(
        lambda fleet: (Edit().delete(keys.POOLS + request.name), request.name in fleet.pools)
    )
    return pb.DeletePoolResponse(deleted=deleted)


async def reconcile_pool(request: pb.ReconcilePoolRequest, call: Call) -> pb.ReconcilePoolResponse:
    mirror, deleted, spared = call.mirror, list[str](), set[str]()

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
            spared.update(await _beating([each for each, _ in suspects], call))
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

    await until_settled(attempt)
    return pb.ReconcilePoolResponse(
        deleted_worker_ids=sorted(deleted), spared_worker_ids=sorted(spared.difference(deleted))
    )


async def _beating(worker_ids: list[str], call: Call) -> list[str]:
    """Those of the workers that have sent a heartbeat within their last interval."""
    terms, clock = call.namespace.terms, await call.namespace.clock()
    interval, now = terms.heartbeat_interval, clock.now
    # No heartbeat could arrive during an outage, so the last one before it counts.
    if clock.grace_left(terms.lease) > 0:
        outage = (clock.grace_until - clock.up_since) / GRACE_FACTOR
        now = clock.up_since - outage
    deadlines = await call.mirror.deadlines([keys.HEARTBEATS + each for each in worker_ids])
    return [
        worker_id
        for worker_id, deadline in zip(worker_ids, deadlines, strict=True)
        if ghosts.is_beating(deadline, interval, now)
    ]
