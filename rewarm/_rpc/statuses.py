"""A RewarmError as a google.rpc.Status, and back."""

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
# What gRPC says before it comes to the cause.
_PREAMBLE = re.compile(r"^failed to connect to all addresses; last error: [A-Z_]+: (ipv[46]:\S+ )?")


def encode(error: RewarmError) -> status_pb2.Status:
    status = status_pb2.Status(code=error.code.value[0], message=error.message)
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN)
    for detail in (info, *error.details):
        status.details.add().Pack(detail)
    return status


def decode(status: status_pb2.Status) -> RewarmError:
    kinds = {kind.code.value[0]: kind for kind in RewarmError.__subclasses__()}
    kind = kinds.get(status.code, RewarmError)
    # gRPC's own errors carry no ErrorInfo, and so keep their code's name as the reason.
    info = error_details_pb2.ErrorInfo(reason=kind.code.name)
    details: list[Message] = []
    for packed in status.details:
        packed.Unpack(info)
        known = (pb.Rejection(), error_details_pb2.BadRequest())
        details += [detail for detail in known if packed.Unpack(detail)]
    return kind(info.reason, status.message, details)


def retold(error: RewarmError, message: str) -> RewarmError:
    """The same code and reason, in other words."""
    status = encode(error)
    status.message = message
    return decode(status)


@contextmanager
def typed_errors(peer: object, request_id: str) -> Iterator[None]:
    """`request_id` is the one sent, so that even a call that got no answer can be looked up."""
    try:
        yield
    except grpc.RpcError as error:
        metadata: Any = error.trailing_metadata() or ()
        if isinstance(encoded := dict(iter(metadata)).get(TRAILER), bytes):
            status = status_pb2.Status.FromString(encoded)
        else:
            message = f"the call to {peer} failed: {_PREAMBLE.sub('', error.details() or '')}"
            # We cancel no call that we still wait for: a server that is stopping has dropped it.
            dropped = error.code() == grpc.StatusCode.CANCELLED
            code = grpc.StatusCode.UNAVAILABLE if dropped else error.code()
            status = status_pb2.Status(code=code.value[0], message=message)
        typed = decode(status)
        typed.request_id = request_id
        raise typed from None
