"""The API's errors: the server raises them, and the client raises the same ones again."""

from collections.abc import Sequence
from typing import ClassVar

from google.protobuf.message import Message
from google.rpc import error_details_pb2
from grpc import StatusCode

from rewarm import v1 as pb
from rewarm._setup_errors import SetupError as SetupError

DOMAIN = "rewarm"
# This reason marks the only RESOURCE_EXHAUSTED that is worth retrying unchanged.
OVERLOADED = "OVERLOADED"


class RewarmError(Exception):
    """A call failed. `code` is the gRPC status, and `reason` a stable word to branch on."""

    code: ClassVar[StatusCode] = StatusCode.UNKNOWN

    def __init__(self, reason: str, message: str, details: Sequence[Message] = ()) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message
        self.details = details
        self.request_id = ""
        """The id to search for in the server's and the worker's logs. The client sets it."""

    def __str__(self) -> str:
        return self.message

    @property
    def rejections(self) -> list[pb.Rejection]:
        """The reasons why Reserve rejected the workers."""
        return [detail for detail in self.details if isinstance(detail, pb.Rejection)]


class InvalidArgument(RewarmError):
    """The request is malformed."""

    code = StatusCode.INVALID_ARGUMENT

    @classmethod
    def of(cls, violations: Sequence[tuple[str, str]]) -> "InvalidArgument":
        """Build the error from (field, problem) pairs. The field "" means the whole request."""
        details = error_details_pb2.BadRequest()
        for field, problem in violations:
            details.field_violations.add(field=field, description=problem)
        message = "; ".join(f"{field}: {text}" if field else text for field, text in violations)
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
    """There is no free capacity, or a limit has been reached."""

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
    """The server, its store or a worker cannot be reached. Retry a call that is safe to repeat."""

    code = StatusCode.UNAVAILABLE


class DeadlineExceeded(RewarmError):
    """No response came in time. The call may or may not have taken effect."""

    code = StatusCode.DEADLINE_EXCEEDED


class Internal(RewarmError):
    """The server failed unexpectedly. Its log has the details."""

    code = StatusCode.INTERNAL
