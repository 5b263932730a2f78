"""The handlers of PoolService."""

from rewarm import v1 as pb
from rewarm.errors import NotFound
from rewarm_server.api.paging import Pager
from rewarm_server.fleet import keys
from rewarm_server.operations import reconcile
from rewarm_server.pools import settings
from rewarm_server.rpc.call import Call
from rewarm_server.store.edit import Edit


async def apply_pool(request: pb.ApplyPoolRequest, call: Call) -> pb.ApplyPoolResponse:
    await call.mirror.latest()
    await call.mirror.write(lambda fleet: settings.apply(fleet, request.pool))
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
    return await reconcile.reconcile_pool(call.namespace, request)
