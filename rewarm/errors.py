"""The API's errors: the server raises them, and the client raises the same ones again."""

from collections.abc import Sequence
from typing import ClassVar

from google.protobuf.message import Message
from google.rpc import error_details_pb2
from grpc import StatusCode

from rewarm import v1 as pb
from rewarm._setup_errors import SetupError as SetupError

DOMAIN = "rewarm"
# The reason of the one RESOURCE_EXHAUSTED that is worth retrying as it is.
OVERLOADED = "OVERLOADED"


class RewarmError(Exception):
    """A call failed. `code` says how; `reason` is a stable word for programs to test."""

    code: ClassVar[StatusCode] = StatusCode.UNKNOWN

    def __init__(self, reason: str, message: str, details: Sequence[Message] = ()) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message
        self.details = details
        self.request_id = ""
        """What to look for in the logs of the server and the worker. The client fills it in."""

    def __str__(self) -> str:
        return self.message

    @property
    def rejections(self) -> list[pb.Rejection]:
        """Why Reserve turned each worker away."""
        return [detail for detail in self.details if isinstance(detail, pb.Rejection)]


class InvalidArgument(RewarmError):
    """The request is malformed."""

    code = StatusCode.INVALID_ARGUMENT

    @classmethod
    def of(cls, faults: Sequence[tuple[str, str]]) -> "InvalidArgument":
        """From pairs of a field, or "" for the whole request, and what is wrong with it."""
        details = error_details_pb2.BadRequest()
        for field, fault in faults:
            details.field_violations.add(field=field, description=fault)
        message = "; ".join(f"{field}: {fault}" if field else fault for field, fault in faults)
        return cls("INVALID_REQUEST", message, [details])


class FailedPrecondition(RewarmError):
    """The request contradicts stored state."""

    code = StatusCode.FAILED_PRECONDITION


class NotFound(RewarmError):
    """The id is unknown."""

    code = StatusCode.NOT_FOUND


class AlreadyExists(RewarmError):
    """A different request has taken the id."""

    code = StatusCode.ALREADY_EXISTS


class ResourceExhausted(RewarmError):
    """There is no room now, or a limit has been reached."""

    code = StatusCode.RESOURCE_EXHAUSTED


class Aborted(RewarmError):
    """A watch has a gap, and must start again."""

    code = StatusCode.ABORTED


class Unauthenticated(RewarmError):
    """The token is missing, unknown, revoked or expired."""

    code = StatusCode.UNAUTHENTICATED


class PermissionDenied(RewarmError):
    """The call is outside the token's role, namespace, pool or worker."""

    code = StatusCode.PERMISSION_DENIED


class Unavailable(RewarmError):
    """The server or its store cannot be reached. Safe to retry."""

    code = StatusCode.UNAVAILABLE


class DeadlineExceeded(RewarmError):
    """No answer came in time. The call may or may not have taken effect."""

    code = StatusCode.DEADLINE_EXCEEDED


class Internal(RewarmError):
    """A fault in the server, whose log has the details."""

    code = StatusCode.INTERNAL
