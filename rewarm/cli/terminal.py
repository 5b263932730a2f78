"""The CLI's own standard input and terminal, as an exec uses them."""

import contextlib
import fcntl
import os
import queue
import re
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from pathlib import Path

from rewarm.cli import signals

_STDIN = 0
_CHUNK_BYTES = 2**20
# The arguments of a shell that reads its commands from standard input, as /proc shows them.
_SHELL_WITHOUT_SCRIPT = re.compile(rb"([^\0]*/)?(ba|da)?sh\0(-[elsuvx]+\0)*")
_FORKED_WITHOUT_EXEC = 0x40
# While a redirection is in force, a shell keeps the original at this descriptor or above.
_FIRST_SAVED_DESCRIPTOR = 10


def is_piped() -> bool:
    """Return whether standard input is something other than a terminal or /dev/null."""
    if sys.stdin.fileno() != _STDIN or os.isatty(_STDIN):
        return False
    # nohup leaves standard input open only for writing.
    is_readable = fcntl.fcntl(_STDIN, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
    return is_readable and not os.path.samestat(os.fstat(_STDIN), os.stat(os.devnull))  # noqa: PTH116


def is_shell_script() -> bool:
    """Return whether standard input is the calling shell's own script, as in `cat FILE | bash`.

    The answer is False when in doubt, and on systems without Linux's /proc.
    """
    try:
        shell = Path("/proc", str(os.getppid()))
        while _SHELL_WITHOUT_SCRIPT.fullmatch((shell / "cmdline").read_bytes()):
            _, parent, _, _, _, _, flags, *_ = (
                (shell / "stat").read_text().rpartition(")")[2].split()
            )
            if not int(flags) & _FORKED_WITHOUT_EXEC:
                highest = max(int(path.name) for path in (shell / "fd").iterdir())
                is_shared = os.path.samestat(os.fstat(_STDIN), (shell / "fd/0").stat())
                return is_shared and highest < _FIRST_SAVED_DESCRIPTOR
            # This is a subshell, whose input may be a pipe inside the script.
            shell = Path("/proc", parent)
    except OSError:
        pass
    return False


def has_pending_input() -> bool:
    """Return whether standard input has bytes ready, without taking any."""
    try:
        return any(fcntl.ioctl(_STDIN, termios.FIONREAD, bytes(4)))
    except OSError:
        return True


def read_input() -> Iterator[bytes]:
    """Yield standard input as it arrives. A read of `sys.stdin` would block Python's exit."""
    # The select is for an inherited descriptor that is non-blocking.
    while select.select([_STDIN], [], []) and (chunk := os.read(_STDIN, _CHUNK_BYTES)):
        yield chunk


def get_size() -> tuple[int, int]:
    """Return the terminal's rows and columns, or zeros if there is none."""
    for descriptor in (1, 0, 2):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            return rows, columns
    return 0, 0


@contextlib.contextmanager
def raw_mode() -> Iterator[None]:
    """Pass every key on, Ctrl-C included. The terminal is restored also after a fatal signal."""
    modes = termios.tcgetattr(_STDIN)
    with signals.exiting_cleanly():
        try:
            # The default would discard what the user has typed ahead.
            tty.setraw(_STDIN, termios.TCSANOW)
            yield
        finally:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(_STDIN, termios.TCSANOW, modes)


@contextlib.contextmanager
def following_size(size: tuple[int, int], resize: Callable[[int, int], None]) -> Iterator[None]:
    """Call `resize`, on a thread of its own, whenever the terminal changes from `size`."""
    # Unlike an Event, this queue is safe to use in a signal handler.
    changes = queue.SimpleQueue[bool]()

    def follow() -> None:
        last = size
        while changes.get():
            if (current := get_size()) != last:
                resize(*(last := current))

    threading.Thread(target=follow, daemon=True).start()
    with signals.handling(signal.SIGWINCH, lambda *_: changes.put(True)):
        changes.put(True)
        try:
            yield
        finally:
            changes.put(False)
