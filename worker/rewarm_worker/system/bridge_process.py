"""Runs the host command that starts a bridge in a sandbox, and holds the pipes to it."""

import asyncio
import contextlib
import fcntl
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Self

import uvloop

from rewarm._system import commands, tasks
from rewarm_worker.system import execs

# The pipes are named FIFOs, so that a driver can tell whether a sandbox still has one.
STDIO_PREFIX = "bridge-stdio-"
_BUFFER_BYTES = 2**20
_EXIT_SECONDS = 5
# Large pipes speed up a transfer, since each read and write is expensive under gVisor. Only a few
# bridges get them, since all of a user's processes on the host share 64 MiB for pipes.
_MAX_WITH_LARGE_PIPES = 8
_with_large_pipes: set[asyncio.StreamReader] = set()


class BridgeProcess:
    def __init__(
        self,
        process: "subprocess.Popen[bytes]",
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        read_transport: asyncio.ReadTransport,
    ) -> None:
        self.reader = reader
        self.writer = writer
        self._process = process
        self._read_transport = read_transport
        self._exited = asyncio.ensure_future(commands.wait_for_exit(process))

    @classmethod
    async def start(cls, command: Sequence[str], folder: Path) -> Self:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_BUFFER_BYTES)
        with contextlib.ExitStack() as pipes, contextlib.ExitStack() as on_failure:
            stdin, requests = execs.open_fifo(folder, STDIO_PREFIX, pipes, pipes)
            responses, stdout = execs.open_fifo(folder, STDIO_PREFIX, pipes, pipes)
            os.set_blocking(stdin, True)
            if len(_with_large_pipes) < _MAX_WITH_LARGE_PIPES:
                with contextlib.suppress(PermissionError):
                    for pipe in (requests, responses):
                        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _BUFFER_BYTES)
                _with_large_pipes.add(reader)
                on_failure.callback(_with_large_pipes.discard, reader)
            read_transport, _ = await loop.connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(reader), _open_for_transport(responses, "rb")
            )
            on_failure.callback(read_transport.close)
            write_transport, protocol = await loop.connect_write_pipe(
                asyncio.streams.FlowControlMixin, _open_for_transport(requests, "wb")
            )
            on_failure.callback(write_transport.abort)
            process = subprocess.Popen(  # noqa: ASYNC220
                command,
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.DEVNULL,
                env=commands.child_env(),
                start_new_session=True,
            )
            on_failure.pop_all()
        writer = asyncio.StreamWriter(write_transport, protocol, None, loop)
        return cls(process, reader, writer, read_transport)

    async def close(self) -> bool:
        """End the bridge's input, and return whether it has exited and closed its output."""
        if not self.writer.is_closing():
            self.writer.transport.abort()
        try:
            return await tasks.finishes_within(_EXIT_SECONDS, self._wait_ended())
        finally:
            _with_large_pipes.discard(self.reader)
            self._read_transport.close()
            if not self._exited.done():
                self._process.kill()

    async def _wait_ended(self) -> None:
        # A stream takes one reader at a time, and a cancelled one leaves on the loop's next turn.
        await asyncio.sleep(0)
        with contextlib.suppress(OSError):
            while await self.reader.read(_BUFFER_BYTES):
                pass
        await asyncio.shield(self._exited)


def _open_for_transport(descriptor: int, mode: str) -> IO[bytes]:
    """Return a copy of a pipe for a transport to own.

    uvloop closes the descriptor, and then the file. That second close must do nothing, since
    another thread may have been given the same number in between.
    """
    is_uvloop = isinstance(asyncio.get_running_loop(), uvloop.Loop)
    return os.fdopen(os.dup(descriptor), mode, 0, closefd=not is_uvloop)
