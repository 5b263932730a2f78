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
    mirror, deleted = call.mirror, list[str]()

    def find(fleet: Fleet) -> list[Worker]:
        template = fleet.pools.get(request.pool, pb.Pool()).hostname_template
        return ghosts.select(fleet.workers.in_order(request.pool), template, request)

    found = find(await mirror.latest())
    found = ghosts.not_repeated(
        found, await mirror.deadlines([keys.REPEATS + each.id for each in found]), request
    )
    # A worker that registers while this runs is newer than any list, whatever list_time says.
    suspects = {(worker.id, worker.register_time) for worker in found}
    if request.dry_run:
        return pb.ReconcilePoolResponse(deleted_worker_ids=sorted(each for each, _ in suspects))

    async def attempt() -> None:
        fleet = mirror.view
        doomed = [each for each in find(fleet) if (each.id, each.register_time) in suspects]
        edits = (
            registration.remove(fleet, each).read(keys.POOLS + request.pool) for each in doomed
        )
        done = await asyncio.gather(*map(mirror.submit, edits))
        deleted.extend(worker.id for worker, ok in zip(doomed, done, strict=True) if ok)
        if not all(done):
            raise Conflict

    await until_settled(attempt)
    return pb.ReconcilePoolResponse(deleted_worker_ids=sorted(deleted))
