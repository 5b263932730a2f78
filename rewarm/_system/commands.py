"""Running other people's programs: with a time limit, and without our own secrets. Linux only."""

import asyncio
import contextlib
import ctypes
import errno
import os
import select
import signal
import subprocess
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

NOT_FOUND = 127
_KEPT_BYTES, _SHOWN_CHARACTERS = 2**20, 800
_LIBC, _SYS_PIDFD_OPEN = ctypes.CDLL(None, use_errno=True), 434
# The second read ends only when the pipe closes, which is when we have died.
_GUARD = 'read -r group && { read -r _; kill -s KILL -- "-$group"; }'


class Outcome(NamedTuple):
    status: int | None
    """None if the time ran out."""
    stdout: str
    stderr: str = ""

    def problem(self, what: str, secret: str = "") -> str:
        """What went wrong, with the end of the output; or nothing."""
        if self.status == 0:
            return ""
        output = self.stdout + self.stderr
        said = " ".join((output.replace(secret, "***") if secret else output).split())
        how = "ran out of time" if self.status is None else f"exited with {self.status}"
        return f"{what[-150:]} {how}" + (f": {said[-_SHOWN_CHARACTERS:]}" if said else "")


def environment() -> dict[str, str]:
    private = ("REWARM_", "THUNDER_API_TOKEN")
    return {key: value for key, value in os.environ.items() if not key.startswith(private)}


async def run(
    command: Sequence[str | Path],
    limit: float,
    env: Mapping[str, str] | None = None,
    *,
    cwd: Path | None = None,
    stdin: str = "",
    tethered: bool = False,
) -> Outcome:
    """A `tethered` program that is still running when we are killed is killed too."""
    # Files, since a daemon that the program leaves running would hold a pipe open for ever.
    with (
        TemporaryFile() as given,
        TemporaryFile() as stdout,
        TemporaryFile() as stderr,
        _guard() if tethered else contextlib.nullcontext() as guard,
    ):
        os.pwrite(given.fileno(), stdin.encode(), 0)
        try:
            # Not asyncio's own, which copies this whole process first.
            process = subprocess.Popen(  # noqa: ASYNC220
                command,
                stdin=given,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd,
                env=environment() | dict(env or {}),
                umask=0o022,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(
                NOT_FOUND if isinstance(error, FileNotFoundError) else 126, "", str(error)
            )
        status = None
        try:
            if guard:
                guard.write(b"%d\n" % process.pid)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(limit):
                    status = await ended(process)
        finally:
            if status is None:
                # The whole group, or a hanging program's children would live on.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return Outcome(status, _tail(stdout), _tail(stderr))


async def ended(process: "subprocess.Popen[bytes]") -> int:
    """Its status. If the wait is cancelled, the process is still reaped once it has ended."""
    loop, descriptor = asyncio.get_running_loop(), _open_pidfd(process.pid)
    status: asyncio.Future[int] = loop.create_future()

    def reap() -> None:
        loop.remove_reader(descriptor)
        os.close(descriptor)
        status.set_result(process.wait())

    loop.add_reader(descriptor, reap)
    return await asyncio.shield(status)


async def readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


class Watched:
    """A process that need not be our child. Raises ProcessLookupError if there is none."""

    def __init__(self, pid: int) -> None:
        try:
            self.descriptor = _open_pidfd(pid)
        except OSError as error:
            # These are for a number that a thread has by now.
            if error.errno in (errno.EINVAL, errno.ENOENT):
                raise ProcessLookupError from None
            raise
        weakref.finalize(self, os.close, self.descriptor)


def have_ended(processes: Iterable[Watched]) -> set[Watched]:
    """Find those that have ended, in one system call. One that only waits to be reaped has."""
    ending, by_descriptor = select.poll(), {each.descriptor: each for each in processes}
    for descriptor in by_descriptor:
        ending.register(descriptor, select.POLLIN)
    return {by_descriptor[descriptor] for descriptor, _ in ending.poll(0)}


def is_running(pid: int) -> bool:
    try:
        return not have_ended([Watched(pid)])
    except OSError as error:
        return not isinstance(error, ProcessLookupError)


def _open_pidfd(pid: int) -> int:
    """Pythons that are built for old systems, such as conda's, lack os.pidfd_open."""
    if (descriptor := int(_LIBC.syscall(_SYS_PIDFD_OPEN, pid, 0))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@contextlib.contextmanager
def _guard() -> Iterator[IO[bytes] | None]:
    """Takes the id of a group to kill if we die. PR_SET_PDEATHSIG would spare its children."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD], bufsize=0, stdin=subprocess.PIPE, env={}, start_new_session=True
    ) as guard:
        try:
            yield guard.stdin
        finally:
            guard.kill()


def _tail(stream: IO[bytes]) -> str:
    stream.seek(max(0, os.fstat(stream.fileno()).st_size - _KEPT_BYTES))
    return stream.read(_KEPT_BYTES).decode(errors="replace")
