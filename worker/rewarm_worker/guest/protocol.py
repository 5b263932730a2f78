"""The frames of init's protocol, without I/O. worker/init/protocol.h is the other half."""

import enum
import struct
from collections.abc import Sequence
from typing import NamedTuple

from rewarm.errors import InvalidArgument
from rewarm_worker.guest.errors import ProtocolError

MAGIC = b"rewarm-init"
VERSION = 1

MAX_REQUEST_BYTES = 2 << 20
MAX_RESPONSE_BYTES = 512 << 10
MAX_DATA_BYTES = 256 << 10
INPUT_WINDOW = 64 << 10
MAX_INPUT_WINDOW = 1 << 20
OUTPUT_WINDOW = 1 << 20
TUNNEL_WINDOW = 256 << 10
FRAME_COST = 256
MAX_NUMBER = 2**63 - 1

HEADER = struct.Struct("<IQB")
_NUMBER = struct.Struct("<q")

Field = int | str | bytes | Sequence[str]


class FrameType(enum.IntEnum):
    HELLO = 1
    OPEN = 2
    DATA = 3
    CREDIT = 4
    END = 5
    CANCEL = 6
    STARTED = 7
    DONE = 8
    ERROR = 9


class Operation(enum.IntEnum):
    SET_IDENTITY = 1
    EXEC = 2
    START_PROCESS = 3
    ATTACH_PROCESS = 4
    WRITE_PROCESS = 5
    RESIZE_PROCESS = 6
    SIGNAL_PROCESS = 7
    LIST_PROCESSES = 8
    WRITE_FILE = 9
    READ_FILE = 10
    LIST_FILES = 11
    STAT_FILE = 12
    MAKE_DIRECTORY = 13
    MOVE_FILE = 14
    REMOVE_FILE = 15
    PING = 16
    EVICT_PROC_CACHE = 17
    START_COMMAND = 18
    CONNECT = 19


class Header(NamedTuple):
    length: int
    call_id: int
    type: FrameType


class Output(NamedTuple):
    """The payload of a DATA frame from init."""

    offset: int
    is_stderr: bool
    data: bytes


def encode_frame(call_id: int, frame_type: FrameType, payload: bytes | memoryview = b"") -> bytes:
    return HEADER.pack(len(payload), call_id, frame_type) + payload


def encode_fields(*fields: Field) -> bytes:
    """Return a payload. Raise InvalidArgument if it cannot be represented."""
    payload = b"".join(map(_encode_field, fields))
    if len(payload) > MAX_REQUEST_BYTES:
        fault = f"the request has {len(payload)} bytes, and the limit is {MAX_REQUEST_BYTES}"
        raise InvalidArgument.of([("", fault)])
    return payload


def _encode_field(field: Field) -> bytes:
    if isinstance(field, int):
        return _NUMBER.pack(field)
    if isinstance(field, str):
        field = field.encode()
    if not isinstance(field, bytes):
        return _NUMBER.pack(len(field)) + b"".join(map(_encode_field, field))
    if b"\0" in field:
        raise InvalidArgument.of([("", "no path, argument or variable may contain a NUL")])
    return field + b"\0"


def parse_header(data: bytes) -> Header:
    length, call_id, frame_type = HEADER.unpack(data)
    if length > MAX_RESPONSE_BYTES:
        raise ProtocolError(f"a frame has {length} bytes, and the limit is {MAX_RESPONSE_BYTES}")
    try:
        return Header(length, call_id, FrameType(frame_type))
    except ValueError:
        raise ProtocolError(f"a frame has the unknown type {frame_type}") from None


class Payload:
    """Reads the fields of an untrusted payload, each within a limit. Extra fields are ignored."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def take_number(self, maximum: int = MAX_NUMBER, *, minimum: int = 0) -> int:
        if len(self._data) - self._position < _NUMBER.size:
            raise ProtocolError("a frame ends within a number")
        number: int = _NUMBER.unpack_from(self._data, self._position)[0]
        self._position += _NUMBER.size
        if not minimum <= number <= maximum:
            raise ProtocolError(f"the number {number} is not from {minimum} to {maximum}")
        return number

    def take_flag(self) -> bool:
        return bool(self.take_number(1))

    def take_string(self, max_bytes: int) -> bytes:
        start = self._position
        end = self._data.find(0, start, start + max_bytes + 1)
        if end < 0:
            raise ProtocolError(f"a string does not end within {max_bytes} bytes")
        self._position = end + 1
        return self._data[start:end]

    def take_text(self, max_bytes: int) -> str:
        return self.take_string(max_bytes).decode(errors="replace")

    def take_rest(self) -> bytes:
        rest, self._position = self._data[self._position :], len(self._data)
        return rest


def check_hello(header: Header, payload: Payload) -> None:
    """Raise unless this is init's greeting. Any version will do: init refuses unknown calls."""
    if header.type != FrameType.HELLO or payload.take_string(len(MAGIC)) != MAGIC:
        raise ProtocolError("the first frame is not init's greeting")
    payload.take_number(minimum=1)


def parse_output(payload: Payload) -> Output:
    offset = payload.take_number(MAX_NUMBER - MAX_DATA_BYTES)
    output = Output(offset, payload.take_flag(), payload.take_rest())
    if not 0 < len(output.data) <= MAX_DATA_BYTES:
        raise ProtocolError(f"a frame has {len(output.data)} bytes of output")
    return output
