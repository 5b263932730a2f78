"""How a daemon fails a call: what it logs, and what the caller receives."""

import time
from collections import Counter
from typing import Any, NoReturn
from urllib.parse import quote as percent_encode

import grpc
import structlog
from google.rpc import error_details_pb2

from rewarm._rpc import request_ids, statuses
from rewarm._values.text import redact_secrets, shorten
from rewarm.errors import Internal, InvalidArgument, RewarmError

# Clients drop trailers of more than 8 KiB, and with them the whole error.
_TRAILER_BYTES, _MESSAGE_BYTES = 7000, 1400
# The limit is per RPC and code. An outage fails every call, and must not also fill the disk.
MAX_LINES_PER_SECOND = 5

log = structlog.get_logger()


class FailureLog:
    """Logs failed calls. Past the rate limit, it logs them at debug level only."""

    def __init__(self) -> None:
        self._second = 0
        self._logged = Counter[tuple[str, str]]()
        self._skipped = Counter[tuple[str, str]]()

    def record(self, rpc: str, error: RewarmError, now: float) -> None:
        if int(now) != self._second:
            self._second = int(now)
            self._logged.clear()
        key = rpc, error.code.name
        line = {"rpc": rpc, "code": error.code.name, "reason": error.reason}
        if self._logged[key] == MAX_LINES_PER_SECOND:
            self._skipped[key] += 1
            log.debug("refused", **line)
            return
        self._logged[key] += 1
        skipped = {"skipped_before": self._skipped.pop(key)} if key in self._skipped else {}
        message = shorten(redact_secrets(error.message[:_MESSAGE_BYTES]), 500)
        log.info("refused", **line, error=message, **skipped)


_failure_log = FailureLog()


def status_name(error: BaseException | None) -> str:
    """Return the name of the status code for a call that ended with this error, or none."""
    if error is None:
        return "OK"
    if isinstance(error, RewarmError):
        return error.code.name
    return "INTERNAL" if isinstance(error, Exception) else "CANCELLED"


def to_public_error(rpc: str, error: Exception) -> RewarmError:
    """Log a call's failure, and return the error that is safe to send to the caller."""
    if not isinstance(error, RewarmError):
        log.error("a call failed unexpectedly", rpc=rpc, exc_info=error)
        error = Internal("INTERNAL", "an internal error; the daemon's log has the details")
    _failure_log.record(rpc, error, time.monotonic())
    return error


async def read_request(context: "grpc.aio.ServicerContext[bytes, Any]") -> bytes:
    """Read a call's single request. Until then, gRPC buffers only its first few KiB.

    The handler must be registered as client-streaming, which is the same on the wire.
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
    """End the call with this error.

    gRPC's exception keeps the calling frame alive, so that frame must hold nothing large.
    """
    raised, error = error, to_public_error(rpc, error)
    drop_tracebacks(raised)
    status = statuses.encode(error)
    status.details.add().Pack(error_details_pb2.RequestInfo(request_id=request_ids.current()))
    status.message = status.message.encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    budget = _TRAILER_BYTES - len(percent_encode(status.message, safe=" "))
    while status.ByteSize() > budget and len(status.details) > 2:
        # The ErrorInfo and the RequestInfo stay. The least informative rejections come first.
        del status.details[1]
    trailer = statuses.TRAILER, status.SerializeToString()
    await context.abort(error.code, status.message, (trailer,))
