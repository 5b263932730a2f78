"""The files in which a shim keeps a command's output and exit code. It is worker/init/shim.c.

A worker adopts the sandboxes of earlier releases' shims, so this format must not change.
"""

from pathlib import Path

LOG, OLDER_LOG, PID, EXIT = "log", "log.1", "pid", "exit"
# This file gets the total output length when a write fails, since the log may be unwritable.
PRINTED = "printed"
# The log is a series of frames: 1 for stdout or 2 for stderr, a 3-byte length, and the bytes.
HEADER_BYTES, PIECE_BYTES = 4, 2**16
# A frame of this kind follows a rotation or a failed write. It counts all output before it.
POSITION = 3


def frame(kind: int, content: bytes) -> bytes:
    return bytes([kind]) + len(content).to_bytes(HEADER_BYTES - 1) + content


def position_frame(position: int) -> bytes:
    return frame(POSITION, position.to_bytes(8))


def read_number(path: Path) -> int | None:
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return None
