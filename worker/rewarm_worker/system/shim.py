"""Runs one command in the current folder, and keeps its output and its exit code there.

The shim is a separate process, so that a sandbox outlives the worker. Its startup is part of
every restore, so it imports almost nothing. It keeps its inherited descriptors open until it
exits: they show that it is alive, and reserve the sandbox's capacity and ports.
"""

import ctypes
import os
import select
import sys

# At most two files of this size are kept: the log and its predecessor.
LOG_BYTES = 32 * 2**20
LOG, OLDER_LOG, PID, EXIT = "log", "log.1", "pid", "exit"
# This file gets the total output length when a write fails, since the log may be unwritable.
PRINTED = "printed"
# The log is a series of frames: 1 for stdout or 2 for stderr, a 3-byte length, and the bytes.
HEADER_BYTES, PIECE_BYTES = 4, 2**16
# A frame of this kind follows a rotation or a failed write. It counts all output before it.
POSITION = 3
_PR_SET_PDEATHSIG, _SIGKILL, _SYS_PIDFD_OPEN = 1, 9, 434


def frame(kind: int, content: bytes) -> bytes:
    return bytes([kind]) + len(content).to_bytes(HEADER_BYTES - 1) + content


def position_frame(position: int) -> bytes:
    return frame(POSITION, position.to_bytes(8))


class Log:
    def __init__(self) -> None:
        self._file = self._open()
        self._position = 0
        self._needs_position = False

    def copy(self, pipe: int, stream: int) -> bool:
        """Copy one read from the pipe to the log. Return False at end of file."""
        if piece := os.read(pipe, PIECE_BYTES):
            self._append(frame(stream, piece))
            self._position += len(piece)
            if self._needs_position:
                _write_number(PRINTED, self._position)
        return bool(piece)

    def _append(self, frames: bytes) -> None:
        size = os.fstat(self._file).st_size
        try:
            if size >= LOG_BYTES:
                os.replace(LOG, OLDER_LOG)
                older, self._file, size = self._file, self._open(), 0
                os.close(older)
                self._needs_position = True
            if self._needs_position:
                frames = position_frame(self._position) + frames
            self._needs_position = os.write(self._file, frames) < len(frames)
            if self._needs_position:
                os.ftruncate(self._file, size)
        except OSError:
            # On a full disk, drop the output and keep the sandbox running.
            self._needs_position = True

    @staticmethod
    def _open() -> int:
        return os.open(LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def _write_number(name: str, number: int) -> None:
    """Overwrite the blanks that the worker has written, which works on a full disk too."""
    try:
        with open(name, "r+") as stream:
            stream.write(str(number))
    except OSError:
        return


def read_number(path: os.PathLike[str]) -> int | None:
    try:
        with open(path) as stream:
            return int(stream.read())
    except (OSError, ValueError):
        return None


def _start(command: list[str], outputs: list[int]) -> int:
    if child := os.fork():
        return child
    try:
        # Kill the command if the shim dies, since nothing else holds its claim or reads its output.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)
        for stream, pipe in enumerate(outputs, 1):
            os.dup2(pipe, stream)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        # The runtime creates the missing mount points, and every user must be able to enter them.
        os.umask(0o022)
        os.execvp(command[0], command)
    except OSError as error:
        os.write(2, f"cannot run {command[0]}: {error.strerror}\n".encode())
    os._exit(127)


def main(command: list[str]) -> None:
    if os.fork():
        os._exit(0)
    log, pipes = Log(), [os.pipe(), os.pipe()]
    child = _start(command, [write for _, write in pipes])
    _write_number(PID, child)
    streams, poll = {}, select.poll()
    for stream, (read, write) in enumerate(pipes, 1):
        os.close(write)
        streams[read] = stream
        poll.register(read, select.POLLIN)
    # Use the raw system call, since conda's Pythons lack os.pidfd_open.
    poll.register(ended := ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, child, 0), select.POLLIN)
    # Drain the pipes before reaping: once the command has exited, all its output is in them.
    while readable := [fd for fd, _ in poll.poll() if fd != ended]:
        for pipe in readable:
            if not log.copy(pipe, streams[pipe]):
                poll.unregister(pipe)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    _write_number(EXIT, code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main(sys.argv[1:])
