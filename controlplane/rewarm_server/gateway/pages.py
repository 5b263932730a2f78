"""The gateway's error pages.

Anyone who has a URL can read these. So a page says what is wrong with the sandbox, and never names
a worker, an address or a store. The log has those, under the request id.
"""

from aiohttp import web
from grpc import StatusCode

from rewarm._rpc import request_ids
from rewarm.errors import RewarmError
from rewarm_server.gateway.headers import REASON_HEADER

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_ENDED = 410, "the sandbox has ended"
_NO_CAPACITY = 503, "the sandbox is suspended, and no worker can take it now"
# An empty text stands for the error's own message.
_BY_REASON = {
    "UNKNOWN_HOST": (404, ""),
    "NAMESPACE_NOT_SERVED": (404, ""),
    "BAD_REQUEST": (400, ""),
    "PORT_CLOSED": (502, ""),
    "BAD_RESPONSE": (502, ""),
    "SANDBOX_STALLED": (504, ""),
    "WAKE_TIMED_OUT": (504, ""),
    "OVERLOADED": (429, "the sandbox has too many requests; retry with backoff"),
    "TOO_MANY_CONNECTIONS": (429, ""),
    "SANDBOX_LIMIT_REACHED": (503, ""),
    "SANDBOX_HAS_NO_INIT": (501, "the sandbox is from release 0.1, which has no gateway"),
    "SANDBOX_ENDED": _ENDED,
    "SANDBOX_NOT_FOUND": _ENDED,
    "SANDBOX_NOT_RUNNING": (503, "the sandbox is not running"),
    "NOT_RUNNING": (502, ""),  # E2B's error for a paused sandbox.
    "SANDBOX_CONNECTION_LOST": (502, "the connection to the sandbox was cut; try again"),
    "WORKER_UNREACHABLE": (502, "the sandbox's worker does not answer"),
    "NO_ROOM": _NO_CAPACITY,
    "NO_COMPATIBLE_WORKER": _NO_CAPACITY,
}
_BY_CODE = {StatusCode.UNAUTHENTICATED: (401, ""), StatusCode.PERMISSION_DENIED: (403, "")}
_OTHER = 503, "the sandbox cannot be reached now"


def render(error: RewarmError) -> web.Response:
    status, text = _BY_REASON.get(error.reason) or _BY_CODE.get(error.code, _OTHER)
    headers = _HEADERS | {REASON_HEADER: error.reason}
    page = f"Rewarm: {text or error.message}\n"
    if status >= 500:
        page += f"Request id: {request_ids.current()}\n"
    if status in (429, 503):
        headers["Retry-After"] = "1"
    return web.Response(status=status, text=page, headers=headers)
