"""The handlers of StoreService."""

import asyncio
from collections.abc import AsyncIterator

from rewarm import v1 as pb
from rewarm.errors import PermissionDenied
from rewarm_server.rpc.call import Call
from rewarm_server.transfer import exporting, importing


async def export_store(
    request: pb.ExportStoreRequest, call: Call
) -> AsyncIterator[pb.ExportStoreResponse]:
    _check_root(call)
    async for records in exporting.everything(call.namespaces.store, call.namespaces.only):
        yield pb.ExportStoreResponse(records=records)


async def import_store(request: pb.ImportStoreRequest, call: Call) -> pb.ImportStoreResponse:
    _check_root(call)
    given, only = request.records, call.namespaces.only
    names = {
        given.namespace or each.key.partition("/")[2].partition("/")[0] for each in given.records
    }
    if only and names - {only}:
        raise PermissionDenied("NAMESPACE_NOT_SERVED", f'this server serves "{only}" alone')
    await call.mirror.recent()
    wanted = importing.transactions(given, call.mirror.now())
    done = await asyncio.gather(*(call.namespaces.store.commit(*each) for each in wanted.items()))
    added = sum(revision is not None for revisions in done for revision in revisions)
    return pb.ImportStoreResponse(added_count=added, skipped_count=len(given.records) - added)


def _check_root(call: Call) -> None:
    if call.caller.namespace:
        message = "only the root admin, whose token is admin.token, may export or import the store"
        raise PermissionDenied("ROLE_NOT_ALLOWED", message)
