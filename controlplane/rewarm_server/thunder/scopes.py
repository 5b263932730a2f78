"""Probes which scopes the Thunder API token has."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from rewarm import v1 as pb
from rewarm.errors import RewarmError
from rewarm_server.thunder.api import ThunderApi
from rewarm_server.thunder.errors import ThunderRejected, with_retries

_NO_SUCH_ID = "rewarm-check"


async def probe_scopes(api: ThunderApi, retry_seconds: float) -> Sequence[pb.ScopeCheck]:
    """Probe each scope. Every call but the first names an unknown id, so nothing changes."""

    async def check(scope: str, probe: Callable[[], Awaitable[object]]) -> pb.ScopeCheck:
        try:
            await with_retries(retry_seconds, probe)
        except RewarmError as error:
            if scope == "zones:read" or not isinstance(error, ThunderRejected):
                return pb.ScopeCheck(scope=scope, problem=str(error))
        return pb.ScopeCheck(scope=scope)

    return await asyncio.gather(
        check("zones:read", api.list_zones),
        check("client_enrollment_tokens:create", lambda: api.mint(_NO_SUCH_ID, 1, "t4", 1)),
        check("server_enrollment_tokens:create", lambda: api.mint(_NO_SUCH_ID, 1)),
        check("clients:read", lambda: api.list_members("client", _NO_SUCH_ID)),
        check("hosts:read", lambda: api.list_members("host", _NO_SUCH_ID)),
        check("clients:revoke", lambda: api.revoke("client", _NO_SUCH_ID)),
        check("hosts:revoke", lambda: api.revoke("host", _NO_SUCH_ID)),
    )
