"""The handlers of StoreService."""

import asyncio
from collections.abc import AsyncIterator

from rewarm import v1 as pb
from rewarm.errors import PermissionDenied
from rewarm_server.access.directory import EXPORTS, SYSTEM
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
    given, only, store = request.records, call.namespaces.only, call.namespaces.store
    names = {
        given.namespace or each.key.partition("/")[2].partition("/")[0]
        for each in given.records
        if not each.key.startswith(EXPORTS)
    }
    if only and names - {only}:
        raise PermissionDenied("NAMESPACE_NOT_SERVED", f'this server serves "{only}" alone')
    await call.mirror.recent()
    wanted = importing.transactions(given, call.mirror.now())
    if given.export_id and any(await store.get([(SYSTEM, EXPORTS + given.export_id)])):
        # The store has had every record, so it lacks only what has been deleted since.
        wanted = {}
    done = await asyncio.gather(*(store.commit(*each) for each in wanted.items()))
    added = sum(revision is not None for revisions in done for revision in revisions)
    return pb.ImportStoreResponse(added_count=added, skipped_count=len(given.records) - added)


def _check_root(call: Call) -> None:
    if call.caller.namespace:
        message = "only the root admin, whose token is admin.token, may export or import the store"
        raise PermissionDenied("ROLE_NOT_ALLOWED", message)
