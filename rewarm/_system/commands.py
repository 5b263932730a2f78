"""Running external programs, with a timeout and without our secrets. Linux only."""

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

_CANNOT_EXECUTE, NOT_FOUND = 126, 127
_MAX_OUTPUT_BYTES, _SHOWN_CHARACTERS = 2**20, 800
_LIBC, _SYS_PIDFD_OPEN = ctypes.CDLL(None, use_errno=True), 434
# The second read returns only when the pipe closes, which happens when this process dies.
_GUARD_SCRIPT = 'read -r group && { read -r _; kill -s KILL -- "-$group"; }'


class CommandResult(NamedTuple):
    status: int | None
    """The exit status, or None after a timeout."""
    stdout: str
    stderr: str = ""

    def describe_error(self, name: str, secret: str = "") -> str:
        """Describe the failure, with the end of the output. Return "" after a success."""
        if self.status == 0:
            return ""
        output = self.stdout + self.stderr
        text = " ".join((output.replace(secret, "***") if secret else output).split())
        ending = "ran out of time" if self.status is None else f"exited with {self.status}"
        return f"{name[-150:]} {ending}" + (f": {text[-_SHOWN_CHARACTERS:]}" if text else "")


def child_env() -> dict[str, str]:
    """Return this process's environment without Rewarm's settings and Thunder's token."""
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
) -> CommandResult:
    """Run a program for at most `limit` seconds. If `tethered`, it dies with this process."""
    # Use files, not pipes: if the program leaves a daemon behind, a pipe would never reach its end.
    with (
        TemporaryFile() as input_file,
        TemporaryFile() as stdout,
        TemporaryFile() as stderr,
        _guard() if tethered else contextlib.nullcontext() as guard,
    ):
        os.pwrite(input_file.fileno(), stdin.encode(), 0)
        try:
            # asyncio's subprocess would copy this whole process first.
            process = subprocess.Popen(  # noqa: ASYNC220
                command,
                stdin=input_file,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd,
                env=child_env() | dict(env or {}),
                umask=0o022,
                start_new_session=True,
            )
        except OSError as error:
            code = NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE
            return CommandResult(code, "", str(error))
        status = None
        try:
            if guard:
                guard.write(b"%d\n" % process.pid)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(limit):
                    status = await wait_for_exit(process)
        finally:
            if status is None:
                # Kill the whole group, or a hanging program's children would survive.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return CommandResult(status, _tail(stdout), _tail(stderr))


async def wait_for_exit(process: "subprocess.Popen[bytes]") -> int:
    """Wait for the exit status. If the wait is cancelled, the process is still reaped."""
    loop, descriptor = asyncio.get_running_loop(), _open_pidfd(process.pid)
    status: asyncio.Future[int] = loop.create_future()

    def reap() -> None:
        loop.remove_reader(descriptor)
        os.close(descriptor)
        status.set_result(process.wait())

    loop.add_reader(descriptor, reap)
    return await asyncio.shield(status)


async def wait_readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


class ProcessHandle:
    """A pidfd for any process, child or not. Raises ProcessLookupError if there is none."""

    def __init__(self, pid: int) -> None:
        try:
            self.descriptor = _open_pidfd(pid)
        except OSError as error:
            # These errors mean that the pid has been reused for a thread.
            if error.errno in (errno.EINVAL, errno.ENOENT):
                raise ProcessLookupError from None
            raise
        weakref.finalize(self, os.close, self.descriptor)


def find_exited(processes: Iterable[ProcessHandle]) -> set[ProcessHandle]:
    """Return the processes that have exited, zombies included, in one system call."""
    poller, by_descriptor = select.poll(), {process.descriptor: process for process in processes}
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    return {by_descriptor[descriptor] for descriptor, _ in poller.poll(0)}


def is_running(pid: int) -> bool:
    try:
        return not find_exited([ProcessHandle(pid)])
    except OSError as error:
        return not isinstance(error, ProcessLookupError)


def _open_pidfd(pid: int) -> int:
    """Call pidfd_open directly: Pythons built for old systems, such as conda's, lack it."""
    if (descriptor := int(_LIBC.syscall(_SYS_PIDFD_OPEN, pid, 0))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@contextlib.contextmanager
def _guard() -> Iterator[IO[bytes] | None]:
    """Start a guard that kills a process group if we die. Yield the pipe for that group's id.

    PR_SET_PDEATHSIG would kill only the program, and not its children.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD_SCRIPT],
        bufsize=0,
        stdin=subprocess.PIPE,
        env={},
        start_new_session=True,
    ) as guard:
        try:
            yield guard.stdin
        finally:
            guard.kill()


def _tail(stream: IO[bytes]) -> str:
    stream.seek(max(0, os.fstat(stream.fileno()).st_size - _MAX_OUTPUT_BYTES))
    return stream.read(_MAX_OUTPUT_BYTES).decode(errors="replace")
