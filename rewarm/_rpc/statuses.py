"""Conversion between RewarmError and google.rpc.Status."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2

from rewarm import v1 as pb
from rewarm.errors import DOMAIN, RewarmError

TRAILER = "grpc-status-details-bin"
# gRPC puts this before the cause of a failed connection.
_PREAMBLE = re.compile(r"^failed to connect to all addresses; last error: [A-Z_]+: (ipv[46]:\S+ )?")


def encode(error: RewarmError) -> status_pb2.Status:
    status = status_pb2.Status(code=error.code.value[0], message=error.message)
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN)
    for detail in (info, *error.details):
        status.details.add().Pack(detail)
    return status


def decode(status: status_pb2.Status) -> RewarmError:
    classes = {cls.code.value[0]: cls for cls in RewarmError.__subclasses__()}
    error_class = classes.get(status.code, RewarmError)
    # gRPC's own errors carry no ErrorInfo, and so keep their code's name as the reason.
    info = error_details_pb2.ErrorInfo(reason=error_class.code.name)
    details: list[Message] = []
    for packed in status.details:
        packed.Unpack(info)
        candidates = (pb.Rejection(), error_details_pb2.BadRequest())
        details += [detail for detail in candidates if packed.Unpack(detail)]
    return error_class(info.reason, status.message, details)


def with_message(error: RewarmError, message: str) -> RewarmError:
    """Return an error with the same code, reason and details, and another message."""
    status = encode(error)
    status.message = message
    return decode(status)


@contextmanager
def translate_errors(peer: object, request_id: str) -> Iterator[None]:
    """Raise gRPC's errors as RewarmErrors with `request_id`, even if no response came."""
    try:
        yield
    except grpc.RpcError as error:
        metadata: Any = error.trailing_metadata() or ()
        if isinstance(encoded := dict(iter(metadata)).get(TRAILER), bytes):
            status = status_pb2.Status.FromString(encoded)
        else:
            message = f"the call to {peer} failed: {_PREAMBLE.sub('', error.details() or '')}"
            # We never cancel a call that we wait for, so CANCELLED means that the server stopped.
            is_dropped = error.code() == grpc.StatusCode.CANCELLED
            code = grpc.StatusCode.UNAVAILABLE if is_dropped else error.code()
            status = status_pb2.Status(code=code.value[0], message=message)
        typed = decode(status)
        typed.request_id = request_id
        raise typed from None
