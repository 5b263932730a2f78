"""A RewarmError on its way through gRPC: out of a server, and into a client."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from urllib.parse import quote as percent_encode

import grpc
import structlog
from google.rpc import status_pb2

from rewarm.errors import Internal, RewarmError

_STATUS_TRAILER = "grpc-status-details-bin"
# Clients drop trailers of more than 8 KiB, and with them the whole error.
_TRAILER_BYTES, _MESSAGE_BYTES = 7000, 1400


async def abort(
    context: "grpc.aio.ServicerContext[Any, Any]", rpc: str, error: Exception
) -> NoReturn:
    log = structlog.get_logger()
    if not isinstance(error, RewarmError):
        log.error("a call failed unexpectedly", rpc=rpc, exc_info=error)
        error = Internal("INTERNAL", "an internal error; the daemon's log has the details")
    log.debug("refused", rpc=rpc, code=error.code.name, reason=error.reason)
    status = error.to_status()
    status.message = status.message.encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    room = _TRAILER_BYTES - len(percent_encode(status.message, safe=" "))
    while status.ByteSize() > room and len(status.details) > 1:
        # The ErrorInfo stays. Rejections come least telling first.
        del status.details[1]
    await context.abort(
        error.code, status.message, ((_STATUS_TRAILER, status.SerializeToString()),)
    )


@contextmanager
def typed_errors(peer: object) -> Iterator[None]:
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
        raise RewarmError.from_status(status) from None
