"""A RewarmError on its way through gRPC: out of a server, and into a client."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from urllib.parse import quote as percent_encode

import grpc
import structlog
from google.rpc import error_details_pb2, status_pb2

from rewarm import request_ids
from rewarm.errors import Internal, RewarmError
from rewarm.text import shorten, without_credentials

_STATUS_TRAILER = "grpc-status-details-bin"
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


async def abort(
    context: "grpc.aio.ServicerContext[Any, Any]", rpc: str, error: Exception
) -> NoReturn:
    error = answerable(rpc, error)
    status = error.to_status()
    status.details.add().Pack(error_details_pb2.RequestInfo(request_id=request_ids.current()))
    status.message = status.message.encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    room = _TRAILER_BYTES - len(percent_encode(status.message, safe=" "))
    while status.ByteSize() > room and len(status.details) > 2:
        # The ErrorInfo and the RequestInfo stay. Rejections come least telling first.
        del status.details[1]
    await context.abort(
        error.code, status.message, ((_STATUS_TRAILER, status.SerializeToString()),)
    )


@contextmanager
def typed_errors(peer: object, request_id: str) -> Iterator[None]:
    """`request_id` is the one sent, so that even a call that got no answer can be looked up."""
    try:
        yield
    except grpc.RpcError as error:
        metadata: Any = error.trailing_metadata() or ()
        if isinstance(encoded := dict(iter(metadata)).get(_STATUS_TRAILER), bytes):
            status = status_pb2.Status.FromString(encoded)
        else:
            message = f"the call to {peer} failed: {error.details()}"
            # We cancel no call that we still wait for: a server that is stopping has dropped it.
            dropped = error.code() == grpc.StatusCode.CANCELLED
            code = grpc.StatusCode.UNAVAILABLE if dropped else error.code()
            status = status_pb2.Status(code=code.value[0], message=message)
        typed = RewarmError.from_status(status)
        typed.request_id = request_id
        raise typed from None
