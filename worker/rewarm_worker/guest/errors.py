"""API errors for what init reports. Init sends numbers, so no message holds a sandbox's text."""

import enum
import errno
import os
from dataclasses import dataclass

from rewarm._values.text import quote
from rewarm.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    RewarmError,
    Unavailable,
)

_MAX_ID = 2**32 - 2


class ConnectionLost(Unavailable):
    """The connection to init has ended. A call in progress may or may not have taken effect."""

    def __init__(self, detail: str) -> None:
        super().__init__("SANDBOX_CONNECTION_LOST", f"lost the connection to the sandbox: {detail}")
        self.detail = detail


class ProtocolError(ConnectionLost):
    """The sandbox broke the protocol, which ends the connection."""


class Cause(enum.IntEnum):
    UNSUPPORTED = 1
    SYSTEM = 2
    FILE = 3
    NOT_REGULAR = 4
    PROGRAM = 5
    WORKING_DIR = 6
    USER = 7
    NO_PROCESS = 8
    TOO_MANY_PROCESSES = 9
    STDIN_CLOSED = 10
    NO_TERMINAL = 11
    OFFSET = 12
    PORT_CLOSED = 13


@dataclass(frozen=True)
class CallContext:
    """The parts of a request that its errors name."""

    action: str
    """What the call does, such as `read "/etc/hosts"`."""
    working_dir: str = ""
    user: str = ""


# A sandbox's refusal is never PERMISSION_DENIED, which is about the caller's token.
_FILE_ERRORS: dict[int, tuple[type[RewarmError], str]] = {
    errno.ENOENT: (NotFound, "FILE_NOT_FOUND"),
    errno.EEXIST: (AlreadyExists, "FILE_EXISTS"),
    errno.ENOTDIR: (FailedPrecondition, "NOT_A_DIRECTORY"),
    errno.EISDIR: (FailedPrecondition, "IS_A_DIRECTORY"),
    errno.ENOTEMPTY: (FailedPrecondition, "DIRECTORY_NOT_EMPTY"),
    errno.EXDEV: (FailedPrecondition, "CROSS_DEVICE_MOVE"),
    errno.EROFS: (FailedPrecondition, "READ_ONLY_FILE_SYSTEM"),
    errno.EACCES: (FailedPrecondition, "FILE_ACCESS_DENIED"),
    errno.EPERM: (FailedPrecondition, "FILE_ACCESS_DENIED"),
    errno.EBUSY: (FailedPrecondition, "FILE_BUSY"),
    errno.ELOOP: (FailedPrecondition, "SYMLINK_LOOP"),
    errno.ENAMETOOLONG: (InvalidArgument, "INVALID_PATH"),
    errno.EINVAL: (InvalidArgument, "INVALID_PATH"),
    errno.ENOSPC: (ResourceExhausted, "NO_SPACE"),
    errno.EDQUOT: (ResourceExhausted, "NO_SPACE"),
    errno.EFBIG: (ResourceExhausted, "NO_SPACE"),
}
_LIMIT_ERRNOS = {errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC}
_FIXED_ERRORS: dict[int, tuple[type[RewarmError], str, str]] = {
    Cause.UNSUPPORTED: (
        FailedPrecondition,
        "INIT_TOO_OLD",
        "the sandbox's init does not support this call; start a new sandbox",
    ),
    Cause.NOT_REGULAR: (
        FailedPrecondition,
        "NOT_A_REGULAR_FILE",
        "it is a device, a socket or a named pipe",
    ),
    Cause.NO_PROCESS: (
        NotFound,
        "PROCESS_NOT_FOUND",
        "the sandbox has no such process; a reboot forgets every process, and otherwise only the "
        "last 64 that have ended are kept",
    ),
    Cause.TOO_MANY_PROCESSES: (
        ResourceExhausted,
        "TOO_MANY_PROCESSES",
        "the sandbox already runs 256 execs and processes; end one first",
    ),
    Cause.PORT_CLOSED: (FailedPrecondition, "PORT_CLOSED", "nothing listens there"),
    Cause.STDIN_CLOSED: (FailedPrecondition, "STDIN_CLOSED", "its standard input is closed"),
    Cause.NO_TERMINAL: (
        FailedPrecondition,
        "PROCESS_HAS_NO_TTY",
        "it has no terminal; set tty when you start it",
    ),
    Cause.OFFSET: (
        InvalidArgument,
        "INVALID_OFFSET",
        "the offset is beyond the end of its output; use a next_offset, or 0",
    ),
}


def to_api_error(cause: int, number: int, context: CallContext) -> RewarmError:
    """Return the error for an ERROR frame's cause and errno."""
    error_type, reason, detail = _explain(cause, number, context)
    return error_type(reason, f"cannot {context.action}: {detail}")


def _explain(cause: int, number: int, context: CallContext) -> tuple[type[RewarmError], str, str]:
    description = os.strerror(number).lower()
    if cause in _FIXED_ERRORS:
        return _FIXED_ERRORS[cause]
    if cause == Cause.USER:
        user = f"the user {quote(context.user)}" if context.user else "the image's user"
        has_number = any(part.isdecimal() for part in context.user.split(":"))
        advice = f"use a name or a number up to {_MAX_ID}" if has_number else "use a number instead"
        detail = f"{user} is not in the sandbox's /etc/passwd and /etc/group; {advice}"
        return FailedPrecondition, "USER_NOT_FOUND", detail
    if cause == Cause.WORKING_DIR:
        name = quote(context.working_dir) if context.working_dir else "of the sandbox"
        detail = f"cannot enter the working directory {name}: {description}"
        return FailedPrecondition, "INVALID_WORKING_DIR", detail
    if cause == Cause.FILE and number in _FILE_ERRORS:
        return *_FILE_ERRORS[number], description
    if number in _LIMIT_ERRNOS:
        detail = f"the sandbox is at its limit of processes, memory or open files ({description})"
        return ResourceExhausted, "SANDBOX_LIMIT_REACHED", detail
    if cause == Cause.PROGRAM and number == errno.ENOENT:
        detail = "the program or its interpreter was not found; check its path and PATH"
        return FailedPrecondition, "COMMAND_NOT_FOUND", detail
    if cause == Cause.PROGRAM:
        return FailedPrecondition, "COMMAND_NOT_EXECUTABLE", description
    return FailedPrecondition, "SANDBOX_CALL_FAILED", description
