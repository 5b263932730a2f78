"""Conversions between the API's messages and the fields of init's protocol, without I/O."""

import base64
import math
import re
import shlex
import stat
from collections.abc import Mapping

from google.protobuf.timestamp_pb2 import Timestamp

from rewarm import v1 as pb
from rewarm.errors import InvalidArgument
from rewarm_worker.guest.errors import ProtocolError
from rewarm_worker.guest.protocol import MAX_NUMBER, Field, Payload

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000

_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 4095
_MAX_COMMAND_LINE = 256
_MAX_LISTED_PROCESSES = 2048
_MAX_UINT32 = 2**32 - 1
# A Timestamp holds the years 1 to 9999, and a file's time can be anything.
_MIN_SECONDS, _MAX_SECONDS = -62_135_596_800, 253_402_300_799
_PROCESS_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_FILE_TYPES = {
    stat.S_IFREG: pb.FILE_TYPE_REGULAR,
    stat.S_IFDIR: pb.FILE_TYPE_DIRECTORY,
    stat.S_IFLNK: pb.FILE_TYPE_SYMLINK,
}


def env_entries(env: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in sorted(env.items())]


def terminal_size(terminal: pb.Terminal) -> tuple[int, int]:
    return terminal.rows or 24, terminal.columns or 80


def start_fields(
    request: pb.ExecSandboxRequest | pb.StartProcessRequest,
    process_id: str,
    request_id: str,
    keep_stdin: bool,
) -> list[Field]:
    if not request.command:
        raise InvalidArgument.of([("command", "must name a program")])
    return [
        process_id,
        request_id,
        shlex.join(request.command)[:_MAX_COMMAND_LINE],
        list(request.command),
        env_entries(request.env),
        request.working_dir,
        request.user,
        math.ceil(request.timeout.ToNanoseconds() / 1e6),
        keep_stdin,
        *(terminal_size(request.tty) if request.HasField("tty") else (0, 0)),
    ]


def mode_field(request: pb.WriteFileRequest | pb.MakeDirectoryRequest) -> int:
    return request.mode if request.HasField("mode") else -1


def write_fields(request: pb.WriteFileRequest) -> list[Field]:
    if not request.path:
        raise InvalidArgument.of([("path", "is required in the first message")])
    time = request.modify_time
    return [
        request.path,
        mode_field(request),
        request.user,
        request.symlink_target,
        time.seconds,
        time.nanos if request.HasField("modify_time") else -1,
    ]


def decode_cursor(cursor: str) -> bytes:
    """Return the name after which a page starts."""
    try:
        name = base64.b64decode(cursor, altchars=b"-_", validate=True)
    except ValueError:
        name = None
    if name is None or len(name) > _MAX_NAME_BYTES or b"\0" in name:
        raise InvalidArgument.of([("page_token", "is not the next_page_token of a ListFiles call")])
    return name


def _parse_time(payload: Payload) -> Timestamp:
    seconds = payload.take_number(minimum=-MAX_NUMBER - 1)
    nanos = payload.take_number(999_999_999)
    return Timestamp(seconds=min(max(seconds, _MIN_SECONDS), _MAX_SECONDS), nanos=nanos)


def parse_process(payload: Payload) -> pb.Process:
    process = pb.Process(
        process_id=payload.take_text(64),
        command_line=payload.take_text(4 * _MAX_COMMAND_LINE)[:_MAX_COMMAND_LINE],
        pid=payload.take_number(2**31 - 1),
        has_tty=payload.take_flag(),
        start_time=_parse_time(payload),
    )
    if not _PROCESS_ID.fullmatch(process.process_id):
        raise ProtocolError("a process has an invalid id")
    if (exit_code := payload.take_number(255, minimum=-1)) >= 0:
        process.exit_code = exit_code
    process.timed_out = payload.take_flag()
    return process


def parse_ended_process(payload: Payload) -> pb.Process:
    process = parse_process(payload)
    if not process.HasField("exit_code"):
        raise ProtocolError("a process has ended without an exit code")
    return process


def parse_processes(payload: Payload) -> pb.ListProcessesResponse:
    count = payload.take_number(_MAX_LISTED_PROCESSES)
    return pb.ListProcessesResponse(processes=[parse_process(payload) for _ in range(count)])


def _decode_name(encoded: bytes) -> tuple[str, bool]:
    """Return the text, and whether any bytes had to be replaced with U+FFFD."""
    text = encoded.decode(errors="replace")
    return text, text.encode() != encoded


def parse_file(payload: Payload) -> pb.FileInfo:
    name, non_utf8_name = _decode_name(payload.take_string(_MAX_NAME_BYTES))
    target, non_utf8_target = _decode_name(payload.take_string(_MAX_PATH_BYTES))
    if "/" in name:
        raise ProtocolError("a file's name contains a slash")
    mode = payload.take_number(0o177777)
    return pb.FileInfo(
        name=name,
        symlink_target=target,
        non_utf8_name=non_utf8_name,
        non_utf8_symlink_target=non_utf8_target,
        type=_FILE_TYPES.get(stat.S_IFMT(mode), pb.FILE_TYPE_OTHER),
        mode=stat.S_IMODE(mode),
        size_bytes=payload.take_number(),
        uid=payload.take_number(_MAX_UINT32),
        gid=payload.take_number(_MAX_UINT32),
        modify_time=_parse_time(payload),
    )


def parse_page(payload: Payload, after: bytes, page_size: int) -> pb.ListFilesResponse:
    """Return a page whose names are safe to join to a path, and whose cursor moves forwards."""
    last = payload.take_string(_MAX_NAME_BYTES)
    if last and last <= after:
        raise ProtocolError("a directory's listing does not advance")
    files = [parse_file(payload) for _ in range(payload.take_number(page_size))]
    if any(file.name in ("", ".", "..") for file in files):
        raise ProtocolError("a directory's entry has an invalid name")
    cursor = base64.urlsafe_b64encode(last).decode()
    return pb.ListFilesResponse(files=files, next_page_token=cursor)
