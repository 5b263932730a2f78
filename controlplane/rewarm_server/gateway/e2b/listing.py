"""The API's list of sandboxes, by their time of creation."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import datetime
from urllib.parse import parse_qsl, unquote

from aiohttp import web

from rewarm import v1 as pb
from rewarm_server.gateway.e2b import identity, views
from rewarm_server.gateway.e2b.access import ApiCall
from rewarm_server.gateway.e2b.fields import Fields
from rewarm_server.gateway.e2b.identity import Options
from rewarm_server.sandboxes import queries, records

MAX_PAGE_SIZE = 100
# A list reads this many sandboxes at a time, so that it delays no other call.
_BATCH_SIZE = 200
_STATES = {"running", "paused"}


def read_page_size(query: Fields) -> int:
    return query.number("limit", MAX_PAGE_SIZE, low=1, high=MAX_PAGE_SIZE)


def respond_with_page(entries: list[views.Json], next_token: str) -> web.Response:
    return web.json_response(entries, headers={"X-Next-Token": next_token} if next_token else {})


def _read_filter(query: Fields) -> Callable[[pb.Sandbox], bool]:
    states = set(filter(None, query.text("state").split(","))) or _STATES
    if not states <= _STATES:
        raise query.invalid("state", 'must be "running", "paused" or both')
    template, after = query.text("template"), query.text("startedAfter")
    try:
        earliest = datetime.fromisoformat(after).timestamp() if after else 0
    except ValueError:
        raise query.invalid("startedAfter", "must be a time in ISO 8601") from None
    return lambda sandbox: (
        views.state(sandbox) in states
        and template in ("", Options.of(sandbox).template)
        and identity.start_time(sandbox.sandbox_id) + 0.0005 >= earliest
    )


async def _newest_first(
    call: ApiCall, metadata: Mapping[str, str], after: str
) -> AsyncIterator[pb.Sandbox]:
    await call.namespace.mirror.latest()
    while after.startswith(identity.PREFIX):
        fleet = call.namespace.mirror.view
        names, after = queries.scan(fleet, metadata, after, _BATCH_SIZE, include_ended=False)
        for sandbox in filter(None, [records.get(fleet, name) for name in names]):
            if identity.is_served(sandbox) and queries.matches(
                sandbox, metadata, include_ended=False
            ):
                yield sandbox
        await asyncio.sleep(0)


async def list_sandboxes(call: ApiCall) -> web.Response:
    with Fields(call.request.query) as query:
        # The SDK encodes each key and value, and then the query that it makes of them.
        pairs = parse_qsl(query.text("metadata"), keep_blank_values=True)
        metadata = {unquote(key): unquote(value) for key, value in pairs}
        is_wanted, size, cursor = (
            _read_filter(query),
            read_page_size(query),
            query.text("nextToken"),
        )
        if (order := query.text("order") or "desc") not in ("asc", "desc"):
            raise query.invalid("order", 'must be "asc" or "desc"')
        if cursor and not cursor.startswith(identity.PREFIX):
            raise query.invalid("nextToken", "is not from this list")
    # Collect one more than a page, to learn whether another page follows.
    found, is_oldest_first = deque[pb.Sandbox](maxlen=size + 1), order == "asc"
    start = cursor if cursor and not is_oldest_first else identity.PREFIX
    async for sandbox in _newest_first(call, metadata, start):
        if ("" < cursor <= sandbox.sandbox_id) if is_oldest_first else len(found) > size:
            break
        if is_wanted(sandbox):
            found.append(sandbox)
    page = list(reversed(found) if is_oldest_first else found)[:size]
    next_token = page[-1].sandbox_id if len(found) > size else ""
    return respond_with_page([views.describe(call, sandbox) for sandbox in page], next_token)
