"""How a daemon fails a call: what it logs, and what its caller is told."""

import time
from collections import Counter
from typing import Any, NoReturn
from urllib.parse import quote as percent_encode

import grpc
import structlog
from google.rpc import error_details_pb2

from rewarm._rpc import request_ids, statuses
from rewarm._values.text import shorten, without_credentials
from rewarm.errors import Internal, InvalidArgument, RewarmError

# Clients drop trailers of more than 8 KiB, and with them the whole error.
_TRAILER_BYTES, _MESSAGE_BYTES = 7000, 1400
# For each RPC and code. An outage fails every call, and must not also fill the disk.
REFUSALS_LOGGED_A_SECOND = 5

log = structlog.get_logger()


class Refusals:
    """The log lines of calls that failed. Past the limit they are for the level debug alone."""

    def __init__(self) -> None:
        self._second = 0
        self._logged = Counter[tuple[str, str]]()
        self._skipped = Counter[tuple[str, str]]()

    def note(self, rpc: str, error: RewarmError, now: float) -> None:
        if int(now) != self._second:
            self._second = int(now)
            self._logged.clear()
        kind = rpc, error.code.name
        line = {"rpc": rpc, "code": error.code.name, "reason": error.reason}
        if self._logged[kind] == REFUSALS_LOGGED_A_SECOND:
            self._skipped[kind] += 1
            log.debug("refused", **line)
            return
        self._logged[kind] += 1
        skipped = {"skipped_before": self._skipped.pop(kind)} if kind in self._skipped else {}
        told = shorten(without_credentials(error.message[:_MESSAGE_BYTES]), 500)
        log.info("refused", **line, error=told, **skipped)


_refusals = Refusals()


def code_of(error: BaseException | None) -> str:
    """The name of the status code of a call that ends so."""
    if error is None:
        return "OK"
    if isinstance(error, RewarmError):
        return error.code.name
    return "INTERNAL" if isinstance(error, Exception) else "CANCELLED"


def answerable(rpc: str, error: Exception) -> RewarmError:
    """Log a call's failure, and give what its caller may be told."""
    if not isinstance(error, RewarmError):
        log.error("a call failed unexpectedly", rpc=rpc, exc_info=error)
        error = Internal("INTERNAL", "an internal error; the daemon's log has the details")
    _refusals.note(rpc, error, time.monotonic())
    return error


async def read_request(context: "grpc.aio.ServicerContext[bytes, Any]") -> bytes:
    """Read a call's one request. Until then, gRPC takes in only its first few KiB.

    The handler must be registered as one that takes a stream, which is the same on the wire.
    """
    if not isinstance(encoded := await context.read(), bytes):
        raise InvalidArgument.of([("", "the call has no request")])
    return encoded


def drop_tracebacks(error: BaseException | None) -> None:
    """Free the frames that an error has passed through, and the requests and calls in them.

    gRPC and asyncio keep errors in reference cycles. The garbage collector goes by the number of
    objects, not their size, so gigabytes could wait for it.
    """
    while error:
        error.__traceback__ = None
        error = error.__context__


async def abort(
    context: "grpc.aio.ServicerContext[Any, Any]", rpc: str, error: Exception
) -> NoReturn:
    """End the call with this error. The caller's own frame must hold nothing large."""
    raised, error = error, answerable(rpc, error)
    drop_tracebacks(raised)
    status = statuses.encode(error)
    status.details.add().Pack(error_details_pb2.RequestInfo(request_id=request_ids.current()))
    status.message = status.message.encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    room = _TRAILER_BYTES - len(percent_encode(status.message, safe=" "))
    while status.ByteSize() > room and len(status.details) > 2:
        # The ErrorInfo and the RequestInfo stay. Rejections come least telling first.
        del status.details[1]
    await context.abort(
        error.code, status.message, ((statuses.TRAILER, status.SerializeToString()),)
    )
