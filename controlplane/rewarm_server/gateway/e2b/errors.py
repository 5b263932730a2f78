"""E2B's own errors, and the conversion of any error to E2B's REST or Connect format."""

import contextlib
from collections.abc import Iterator

from aiohttp import web
from grpc import StatusCode

from rewarm._rpc.failures import to_public_error
from rewarm.errors import RewarmError, Unavailable

_STATUS_BY_CODE = {
    StatusCode.INVALID_ARGUMENT: 400,
    # Not 409, which the SDK reads as "already paused", and so would hide a failed pause.
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_STATUS_BY_REASON = {"NOT_RUNNING": 502, "NO_SPACE": 507}


class NotServed(RewarmError):
    """The request is valid in E2B's protocol, but Rewarm has no equivalent."""

    code = StatusCode.UNIMPLEMENTED

    def __init__(self, what: str) -> None:
        super().__init__("NOT_SERVED", f"Rewarm does not serve {what}")


def not_running_error() -> Unavailable:
    """Return the error of a call into a sandbox. The SDK looks for the words "was not found"."""
    return Unavailable(
        "NOT_RUNNING",
        "the sandbox was not found running: it is paused, or the sandbox was killed or reached "
        "its end of life",
    )


def _status(error: RewarmError) -> int:
    return _STATUS_BY_REASON.get(error.reason) or _STATUS_BY_CODE.get(error.code, 500)


def to_rest(error: RewarmError) -> dict[str, object]:
    return {"code": _status(error), "message": error.message}


def to_connect(error: RewarmError) -> dict[str, object]:
    return {"code": error.code.name.lower(), "message": error.message}


def respond(error: RewarmError, *, is_connect: bool) -> web.Response:
    body = to_connect(error) if is_connect else to_rest(error)
    return web.json_response(body, status=_status(error))


@contextlib.contextmanager
def inside_sandbox() -> Iterator[None]:
    """Translate the errors of calls into a sandbox that has been paused or killed meanwhile."""
    try:
        yield
    except RewarmError as error:
        if error.reason in ("SANDBOX_NOT_RUNNING", "SANDBOX_NOT_FOUND", "SANDBOX_REPLACED"):
            raise not_running_error() from None
        if error.reason == "WORKER_UNREACHABLE":
            # Log the worker's address, but hide it: end users may hold a sandbox's token.
            to_public_error("e2b", error)
            raise Unavailable(error.reason, "the sandbox's worker does not answer") from None
        raise
