"""The API's routes for snapshots. A snapshot's name is its id in Rewarm."""

import secrets

from aiohttp import web

from rewarm import v1 as pb
from rewarm._values.text import quote
from rewarm.errors import AlreadyExists, NotFound
from rewarm_server import validation
from rewarm_server.gateway.e2b import fields, identity, listing, sandboxes, views
from rewarm_server.gateway.e2b.access import ApiCall
from rewarm_server.gateway.e2b.errors import NotServed
from rewarm_server.gateway.e2b.fields import Fields

_IS_LISTED = {"e2b/snapshot": "true"}
_NAME, _SANDBOX = "e2b/name", "e2b/sandbox"


def _describe(snapshot: pb.Snapshot) -> views.Json:
    names = [snapshot.snapshot_id] if _NAME in snapshot.labels else []
    return {"snapshotID": snapshot.snapshot_id, "names": names}


async def create(call: ApiCall) -> web.Response:
    with await fields.read(call.request) as body:
        name = body.text("name")
        body.require_default("memory", default=True)
    sandbox = await sandboxes.find_running(call)
    labels = _IS_LISTED | {_SANDBOX: sandbox.sandbox_id}
    if name:
        labels[_NAME] = validation.check_id("name", name)
        if await sandboxes.is_template(call, name):
            raise AlreadyExists("TEMPLATE_EXISTS", f"a template is named {quote(name)}")
    request = pb.CheckpointSandboxRequest(
        **identity.ref(sandbox),
        snapshot_id=name or identity.PREFIX + secrets.token_hex(10),
        leave_running=True,
        labels=labels,
    )
    response = await call.rpcs.resuming().run(request, pb.CheckpointSandboxResponse)
    return web.json_response(_describe(response.snapshot), status=201)


async def list_snapshots(call: ApiCall) -> web.Response:
    with Fields(call.request.query) as query:
        request = pb.ListSnapshotsRequest(
            labels=_IS_LISTED,
            page_size=listing.read_page_size(query),
            page_token=query.text("nextToken"),
        )
        if name := query.text("name"):
            request.labels[_NAME] = name
        if sandbox_id := query.text("sandboxID"):
            request.labels[_SANDBOX], _ = identity.parse_id(sandbox_id)
    page = await call.rpcs.run(request, pb.ListSnapshotsResponse)
    return listing.respond_with_page(list(map(_describe, page.snapshots)), page.next_page_token)


async def delete(call: ApiCall) -> web.Response:
    """Delete a snapshot. E2B uses this route for templates too, which is refused."""
    name = call.request.match_info["id"]
    if await sandboxes.is_template(call, name):
        raise NotServed("deleting a template; use `rewarm template delete`")
    request = pb.DeleteSnapshotRequest(snapshot_id=name)
    if not (await call.rpcs.run(request, pb.DeleteSnapshotResponse)).deleted:
        raise NotFound("SNAPSHOT_NOT_FOUND", f"snapshot {quote(name)} is unknown")
    return web.Response(status=204)
